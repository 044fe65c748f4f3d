"""The gate: whether a run's results let a change through."""

from collections.abc import Sequence

from pydantic import Field

from agentic_test.evals.results.records import CaseResult, Record, status_of


class Bounds(Record):
    """How many gated cases may fail. If neither limit is given, none may."""

    suite_min_pass_rate: float | None = None
    max_failures: int | None = None


class Gate(Record):
    """The decision, with the `violations` that caused a failure.

    `gated` counts the cases that are not advisory, and the pass rate is of those cases.
    `gated_failures` counts those that did not pass, with any that did not run.
    """

    passed: bool
    gated: int
    gated_failures: int
    gated_pass_rate: float | None
    advisory_failures: int
    violations: list[str] = Field(default_factory=list)


def lost_takes(cases: Sequence[CaseResult]) -> list[str]:
    """The violation, if a gated case has lost a take to an outage."""
    gated = [case for case in cases if not case.advisory]
    lost = [case for case in gated if any(attempt.take_lost for attempt in case.attempts)]
    if not lost:
        return []
    return [
        f"{len(lost)} of {len(gated)} gated cases lost a take to an outage, and so cannot replay. "
        f"Run again to record what is missing, starting with {lost[0].title}"
    ]


def decide(
    cases: Sequence[CaseResult],
    bounds: Bounds,
    *,
    interrupted: bool = False,
    objections: Sequence[str] = (),
) -> Gate:
    """Apply the bounds. An interruption, an objection, or a stale or lost take always fails."""
    gated = [case for case in cases if not case.advisory]
    total, least, most = len(gated), bounds.suite_min_pass_rate, bounds.max_failures
    failures = sum(not (case.passed or case.excused) for case in gated)
    not_run = sum(case.is_open for case in gated)
    stale = [case for case in gated if not all(attempt.stale_allowed for attempt in case.stale)]
    rate = (total - failures) / total if gated else None
    violations = []
    if interrupted:
        violations.append("the run was interrupted")
    if stale:
        violations.append(f"{len(stale)} of {total} gated cases have a stale or missing take")
    if least is None and most is None:
        # Every case must pass. Stale cases have a violation of their own.
        if failed := failures - not_run - sum(status_of(case) == "STALE" for case in stale):
            violations.append(f"{failed} of {total} gated cases failed")
        if not_run:
            violations.append(f"{not_run} of {total} gated cases did not run")
    elif rate is None:
        violations.append("a bound was asked for, and no case is gated")
    else:
        if least is not None and rate < least:
            digits = next((n for n in range(2, 9) if round(rate, n) < least), 9)
            violations.append(f"suite pass rate {rate:.{digits}f} < required {least:g}")
        if most is not None and failures > most:
            and_not_run = f" and {not_run} that did not run" if not_run else ""
            violations.append(f"{failures - not_run} failed cases{and_not_run} > allowed {most}")
    violations += [*objections, *lost_takes(cases)]
    return Gate(
        passed=not violations,
        gated=total,
        gated_failures=failures,
        gated_pass_rate=rate,
        advisory_failures=sum(c.advisory and not (c.passed or c.is_open) for c in cases),
        violations=violations,
    )
