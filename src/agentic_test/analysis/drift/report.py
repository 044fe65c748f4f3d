"""The result of `drift`: each step, the findings that steps share, and the totals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field, computed_field

from agentic_test.analysis.drift.steps import Skipped
from agentic_test.evals.results.record import Record
from agentic_test.pages.document import Block
from agentic_test.pages.rendering import MAX_EAGER, render
from agentic_test.text import counted, sorted_json, start_of_window, window

Kind = Literal["same", "text", "arguments", "action", "error"]
KINDS: tuple[Kind, ...] = ("same", "arguments", "action", "text", "error")
_FINDINGS_SHOWN, _WIDTH = 25, 160
_ORDER = ("action", "arguments", "error", "text", "same")
# Each value of --fail-on, with the kinds that fail the gate. An error always does.
FAILING = {
    "action": ("action",),
    "arguments": ("action", "arguments"),
    "meaning": ("action", "arguments"),
    "text": ("action", "arguments", "text"),
    "error": (),
}


class Said(Record):
    """A reply, redacted. Tokens and cost are None if they are not known."""

    text: str
    tool_calls: list[dict[str, Any]]
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None

    @property
    def line(self) -> str:
        """Its calls and its text, in one line."""
        calls = ", ".join(f"{call['name']}({call['arguments']})" for call in self.tool_calls)
        return " ".join(f"{calls} {self.text}".split())


class StepResult(Record):
    """One step. `repeats` and `recorded_model_repeats` have the kind of each answer."""

    cassette: str
    step: int
    kind: Kind
    findings: list[str]
    # True if the recorded model differs from its own recording in the same way.
    noise: bool = False
    meaning: Literal["same", "changed", "unknown"] | None = None
    redacted: bool = False
    removed_tools: list[str] = Field(default_factory=list)
    repeats: list[Kind] = Field(default_factory=list)
    recorded_model_repeats: list[Kind] = Field(default_factory=list)
    before: Said
    after: Said | None = None


class SharedFinding(Record):
    """One change, and the conversations that show it."""

    kind: Kind
    text: str
    cassettes: list[str]


class Totals(Record):
    """The sums over the answered steps. Each is None unless it is known of all."""

    input_tokens: int | None
    output_tokens: int | None
    cost: float | None

    @classmethod
    def of(cls, replies: list[Said]) -> "Totals":
        """The sums over these replies."""
        values = {name: [getattr(said, name) for said in replies] for name in cls.model_fields}
        return cls.model_validate(
            {name: None if None in v else sum(v) for name, v in values.items()}
        )

    @property
    def line(self) -> str:
        """The totals in words."""
        tokens = "tokens unknown"
        if self.input_tokens is not None:
            tokens = f"{self.input_tokens:,} tokens in, {self.output_tokens:,} out"
        if self.cost is None:
            return f"{tokens}, cost unknown"
        return f"{tokens}, ${self.cost:.4f}"


def _counts(kinds: Iterable[Kind]) -> dict[str, int]:
    counts = Counter(kinds)
    return {kind: counts[kind] for kind in KINDS}


def _in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())


class DriftReport(Record):
    """All steps of a run. `stopped` says why some were not sent, if so."""

    version: int = 1
    model: str | None
    repeats: int
    estimated_cost: float | None
    spent: float = 0
    stopped: str | None = None
    steps: list[StepResult] = Field(default_factory=list)
    skipped: list[Skipped] = Field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        """How many steps are of each kind."""
        return _counts(step.kind for step in self.steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def noise(self) -> dict[str, int]:
        """How many of those the recorded model shows too."""
        return _counts(step.kind for step in self.steps if step.noise)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def meaning(self) -> dict[str, int]:
        """With a judge: how many steps of the kind text have the same meaning, and how many not."""
        meanings = Counter(step.meaning for step in self.steps)
        return {name: meanings[name] for name in ("same", "changed", "unknown")}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[SharedFinding]:
        """The changes that are not noise, the most serious and widest first."""
        groups: dict[tuple[Kind, str], dict[str, None]] = defaultdict(dict)
        for step in self.steps:
            if not step.noise:
                for finding in step.findings:
                    groups[step.kind, finding][step.cassette] = None
        findings = [
            SharedFinding(kind=k, text=t, cassettes=list(c)) for (k, t), c in groups.items()
        ]
        return sorted(findings, key=lambda one: (_ORDER.index(one.kind), -len(one.cassettes)))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def before(self) -> Totals:
        """The recorded tokens and cost."""
        return Totals.of([step.before for step in self.steps if step.after])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def after(self) -> Totals:
        """The tokens and cost of one new answer to each of the same steps."""
        return Totals.of([step.after for step in self.steps if step.after])

    def violations(self, fail_on: Iterable[str]) -> list[str]:
        """Why the gate fails. A step without an answer may hide any change."""
        fail_on, changed = list(fail_on), [step for step in self.steps if not step.noise]
        kinds = {"error", *(kind for level in fail_on for kind in FAILING[level])}
        counts = _counts(step.kind for step in changed if step.kind in kinds)
        violations = [f"{counted(n, 'step')} of the kind {kind}" for kind, n in counts.items() if n]
        doubtful = sum(step.meaning in ("changed", "unknown") for step in changed)
        if "meaning" in fail_on and doubtful:
            violations.append(f"{counted(doubtful, 'step')} with another or an unknown meaning")
        return violations

    def _finding_lines(self) -> Iterator[str]:
        findings = self.findings
        for finding in findings[:_FINDINGS_SHOWN]:
            where = counted(len(finding.cassettes), "conversation")
            text = f"({finding.text})" if finding.kind == "error" else finding.text
            yield f"{finding.kind}: {text} in {where}"
            step = next(s for s in self.steps if finding.text in s.findings and not s.noise)
            note = " (redacted)" if step.redacted else ""
            yield f"  for example {step.cassette}, step {step.step}{note}"
            if len(step.repeats) > 1:
                yield f"    in {step.repeats.count(step.kind)} of {len(step.repeats)} answers"
            if step.after:
                before, after = step.before.line, step.after.line
                start = start_of_window(before, after, _WIDTH)
                yield f"    before: {window(before, _WIDTH, start)}"
                yield f"    after:  {window(after, _WIDTH, start)}"
        if more := findings[_FINDINGS_SHOWN:]:
            yield f"And {counted(len(more), 'more finding')}. --json has all of them."

    def blocks(self) -> Iterator[Block]:
        """The report as text."""
        yield from self._finding_lines()
        yield ""
        for reason, count in Counter(skipped.reason for skipped in self.skipped).items():
            yield f"Skipped {counted(count, 'step')}: {reason}."
        if count := sum(step.redacted for step in self.steps):
            yield f"Redacted text is in {counted(count, 'step')}, which may differ for that reason."
        for name, count in Counter(n for step in self.steps for n in step.removed_tools).items():
            yield f"Removed {name} from {counted(count, 'step')}: the provider would run it."
        yield f"{counted(len(self.steps), 'step')}: {_in_words(self.counts)}"
        if any(step.recorded_model_repeats for step in self.steps):
            noise = {kind: n for kind, n in self.noise.items() if kind not in ("same", "error")}
            yield f"Of these, noise that the recorded model shows too: {_in_words(noise)}"
        if any(self.meaning.values()):
            yield f"The meaning of the texts: {_in_words(self.meaning)}"
        if any(step.after for step in self.steps):
            yield from (f"Before: {self.before.line}", f"After:  {self.after.line}")
        if self.stopped:
            yield f"Stopped early: {self.stopped}."


def _in_full(said: Said | None) -> str:
    if said is None:
        return ""
    calls = (f"{call['name']}({sorted_json(call['arguments'])})" for call in said.tool_calls)
    return "\n".join(filter(None, [said.text, *calls]))


def drift_page(report: DriftReport, violations: list[str] | None) -> str:
    """The report as a page. `violations` are those of the gate, or None if there is no gate."""
    steps = sorted(report.steps, key=lambda step: (step.noise, _ORDER.index(step.kind)))
    examples: dict[str, int] = {}
    for number, step in enumerate(steps):
        for finding in step.findings:
            examples.setdefault(finding, number)
    return render(
        "drift.html",
        report=report,
        violations=violations,
        steps=[(step, _in_full(step.before), _in_full(step.after)) for step in steps],
        examples=examples,
        skipped=Counter(skipped.reason for skipped in report.skipped),
        lazy=len(steps) > MAX_EAGER,
    )
