"""The outcomes of one sweep or of several, as text, as a page and as JSON."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentic_test.branching.fault_runs import OUTCOMES, UNSAFE, FaultCause, FaultResult
from agentic_test.dialects.damage import FAULTS
from agentic_test.errors import CassetteWarning, SettingsError
from agentic_test.pages.document import Block, Table, to_terminal
from agentic_test.pages.rendering import render
from agentic_test.text import counted, for_terminal
from agentic_test.validation_messages import did_you_mean

# What the terminal's grid shows for each outcome. The unsafe ones are in capitals.
_MARKS: dict[str, str] = dict(
    zip(OUTCOMES, ("ok", "stop", "part", "CRASH", "TWICE", "ARGS", "400", "LOOP"), strict=True)
)
_STEPS_IN_A_GRID, _RUNS_NAMED = 10, 6


def as_names(given: str | Sequence[str]) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    if isinstance(given, str):
        return (given,)
    return tuple(given)


def checked_outcomes(given: str | Sequence[str]) -> tuple[str, ...]:
    """The value of `fail_on`. Raises SettingsError if it names no outcome."""
    for name in (names := as_names(given)):
        if name not in OUTCOMES:
            hint = did_you_mean(str(name), OUTCOMES) or f" Choose from {', '.join(OUTCOMES)}."
            raise SettingsError(f"fail_on: {name!r} is no outcome.{hint}")
    return names


@dataclass
class SweepFinding:
    """The runs that share a cause. `test` fails until it is fixed."""

    cause: FaultCause
    test: str
    is_accepted: bool
    fails: bool
    # Each result, after the name of its recording.
    runs: list[tuple[str, FaultResult]] = field(default_factory=list)

    @property
    def state(self) -> str:
        """What it means for the verdict."""
        if self.is_accepted:
            return "accepted"
        return "fails" if self.fails else "listed"

    def where(self) -> Iterator[str]:
        """For each recording, the faults and the steps that show it."""
        steps: dict[str, dict[str, list[str]]] = {}
        for name, result in self.runs:
            steps.setdefault(name, {}).setdefault(result.fault, []).append(str(result.step))
        for name, faults in steps.items():
            parts = (f"{fault} at step {', '.join(at)}" for fault, at in faults.items())
            yield f"{name}: {'; '.join(parts)}"


class CombinedReport:
    """The sweeps of some recordings. A cause that they share is one finding.

    `accept` has the names of known findings, or globs of them. `fail_on` has the failing outcomes.
    """

    # A sentence for each recording that should have been swept, and was not.
    gaps: Sequence[str] = ()

    def __init__(self, reports: Sequence["SweepReport"], gaps: Sequence[str] = ()) -> None:
        self.reports, self.gaps = reports, gaps

    def _results(self) -> list[FaultResult]:
        return [result for report in self.reports for result in report.results]

    def findings(
        self, *, accept: Sequence[str] = (), fail_on: Sequence[str] = UNSAFE
    ) -> list[SweepFinding]:
        """The findings, grouped by cause. Those that fail come first."""
        accept, fail_on = as_names(accept), checked_outcomes(fail_on)
        groups: dict[tuple[str, str], SweepFinding] = {}
        for report in self.reports:
            for result in report.results:
                causes = result.causes
                if result.outcome in fail_on:
                    causes = result.causes_or_ending
                for cause in causes:
                    if (key := (cause.name, cause.place)) not in groups:
                        is_accepted = any(cause.is_named(entry) for entry in accept)
                        fails = cause.outcome in fail_on and not is_accepted
                        test = report.test_for(result, cause)
                        groups[key] = SweepFinding(cause, test, is_accepted, fails)
                    groups[key].runs.append((report.name, result))
        return sorted(groups.values(), key=lambda one: (not one.fails, one.is_accepted))

    def require_safe(self, *, accept: Sequence[str] = (), fail_on: Sequence[str] = UNSAFE) -> None:
        """Raise an AssertionError with the report if a finding fails, and is not accepted."""
        __tracebackhide__ = True
        findings = self.findings(accept=accept, fail_on=fail_on)
        if any(finding.fails for finding in findings):
            text = self.to_text(accept=accept, fail_on=fail_on)
            raise AssertionError(f"{self._summary(findings)}\n{text}")
        for note in self._notes(findings, accept):
            warnings.warn(for_terminal(note), CassetteWarning, stacklevel=2)

    @property
    def counts(self) -> dict[str, int]:
        """How many runs had each outcome."""
        counts = Counter(result.outcome for result in self._results())
        return {outcome: counts[outcome] for outcome in OUTCOMES}

    def _summary(self, findings: Sequence[SweepFinding]) -> str:
        failing = counted(sum(finding.fails for finding in findings), "failing finding")
        return f"{failing} in {counted(len(self._results()), 'run')} with a fault."

    def _notes(self, findings: Sequence[SweepFinding], accept: Sequence[str]) -> Iterator[str]:
        for entry in as_names(accept):
            if not any(finding.cause.is_named(entry) for finding in findings):
                hint = did_you_mean(entry, [finding.cause.name for finding in findings])
                yield f"The accepted finding {entry} matches nothing.{hint or ' Remove it.'}"
        for report in self.reports:
            yield from (f"{report.name}: {note}" for note in report.untested)
            if cut_short := [one for one in report.results if one.refused and not one.causes]:
                first = cut_short[0]
                yield (
                    f"{report.name}: in {counted(len(cut_short), 'run')} a call with no recording "
                    "was refused, so what follows it is untested. Mock that call. After "
                    f"{first.fault} at step {first.step}: {first.refused}"
                )

    def blocks(
        self, *, accept: Sequence[str] = (), fail_on: Sequence[str] = UNSAFE
    ) -> Iterator[Block]:
        """The report as the blocks of a document."""
        findings = self.findings(accept=accept, fail_on=fail_on)
        for report in self.reports:
            steps, rows = report.grid()
            for start in range(0, len(steps), _STEPS_IN_A_GRID):
                part = slice(start, start + _STEPS_IN_A_GRID)
                cells = [
                    [fault, *(_MARKS[one.outcome] if one else "" for one in row[part])]
                    for fault, row in rows.items()
                ]
                yield Table(report.name, ["step", *map(str, steps[part])], cells)
        yield ""
        yield ", ".join(f"{n} {name} ({_MARKS[name]})" for name, n in self.counts.items() if n)
        for finding in findings:
            cause, where = finding.cause, list(finding.where())
            yield f"\n{cause.name} ({finding.state}){cause.place and f' at {cause.place}'}"
            yield from (f"  {line}" for line in (cause.detail, *where[:_RUNS_NAMED]))
            if more := where[_RUNS_NAMED:]:
                yield f"  and {counted(len(more), 'more recording')}"
            if finding.test and not finding.is_accepted:
                yield f"  This test fails until it is fixed:\n\n{finding.test}"
        yield ""
        yield from self._notes(findings, accept)
        if any(finding.fails for finding in findings):
            yield f"To accept a known finding, give its name, such as {findings[0].cause.name}."
        yield self._summary(findings)

    def to_text(self, *, accept: Sequence[str] = (), fail_on: Sequence[str] = UNSAFE) -> str:
        """The grid of steps against faults, and the findings, for a terminal."""
        return to_terminal(self.blocks(accept=accept, fail_on=fail_on))

    def __str__(self) -> str:
        return self.to_text()

    def to_html(self, *, accept: Sequence[str] = (), fail_on: Sequence[str] = UNSAFE) -> str:
        """The same as a page that needs no other file."""
        findings = self.findings(accept=accept, fail_on=fail_on)
        links: dict[tuple[str, int, str], int] = {}
        for number, finding in enumerate(findings, 1):
            for name, result in finding.runs:
                links.setdefault((name, result.step, result.fault), number)
        return render(
            "faults.html",
            sweep=self,
            findings=findings,
            links=links,
            summary=self._summary(findings),
            notes=[*self.gaps, *self._notes(findings, accept)],
        )

    def to_dict(
        self, *, accept: Sequence[str] = (), fail_on: Sequence[str] = UNSAFE
    ) -> dict[str, Any]:
        """The same as JSON data."""
        findings = self.findings(accept=accept, fail_on=fail_on)
        return {
            "version": 1,
            "passed": not any(finding.fails for finding in findings),
            "counts": self.counts,
            "results": [
                {"recording": report.name, **vars(one), "causes": [c.name for c in one.causes]}
                for report in self.reports
                for one in report.results
            ],
            "findings": [
                finding.cause._asdict()
                | {"state": finding.state, "test": finding.test}
                | {"runs": [_run(name, result) for name, result in finding.runs]}
                for finding in findings
            ],
            "notes": list(self._notes(findings, accept)),
        }


def _run(name: str, result: FaultResult) -> dict[str, object]:
    return {"recording": name, "step": result.step, "fault": result.fault}


@dataclass
class SweepReport(CombinedReport):
    """The `results` of the recording `name`, one for each fault at each step.

    `test_for` writes the ready test of a finding, redacted, from its first result. `untested`
    has a sentence for each fault that was left out.
    """

    name: str
    results: list[FaultResult] = field(repr=False)
    test_for: Callable[[FaultResult, FaultCause], str] = field(
        default=lambda *_: "", repr=False, compare=False
    )
    untested: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.reports = [self]

    def grid(self) -> tuple[list[int], dict[str, list[FaultResult | None]]]:
        """The steps, and for each fault its result at each of them, if it applies there."""
        found = {(result.fault, result.step): result for result in self.results}
        steps = sorted({result.step for result in self.results})
        rows = {str(fault): [found.get((fault, step)) for step in steps] for fault in FAULTS}
        return steps, {fault: row for fault, row in rows.items() if any(row)}
