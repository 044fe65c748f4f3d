"""The gate: whether a run's results let a change through."""

from collections.abc import Sequence

from pydantic import Field

from agentic_test.evals.results.records import CaseResult, Record
from agentic_test.evals.results.status import status_of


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


def _rate_violation(rate: float, least: float) -> str:
    digits = next((n for n in range(2, 9) if round(rate, n) < least), 9)
    return f"suite pass rate {rate:.{digits}f} < required {least:g}"


def decide(cases: Sequence[CaseResult], bounds: Bounds, *, interrupted: bool = False) -> Gate:
    """Apply the bounds. A stale take, unless it is allowed, or an interrupted run always fails."""
    gated = [case for case in cases if not case.advisory]
    failures = sum(not (case.passed or case.excused) for case in gated)
    rate = (len(gated) - failures) / len(gated) if gated else None
    least, most = bounds.suite_min_pass_rate, bounds.max_failures
    not_run = sum(case.is_open for case in gated)
    violations, failed = [], failures - not_run
    if interrupted:
        violations.append("the run was interrupted")
    stale = [case for case in gated if any(not trial.stale_allowed for trial in case.stale)]
    if stale:
        violations.append(f"{len(stale)} of {len(gated)} gated cases have a stale or missing take")
    if least is None and most is None:
        if others := failed - sum(status_of(case) == "STALE" for case in stale):
            violations.append(f"{others} of {len(gated)} gated cases failed")
        if not_run:
            violations.append(f"{not_run} of {len(gated)} gated cases did not run")
    elif rate is None:
        violations.append("a bound was asked for, and no case is gated")
    else:
        if least is not None and rate < least:
            violations.append(_rate_violation(rate, least))
        if most is not None and failures > most:
            and_not_run = f" and {not_run} that did not run" if not_run else ""
            violations.append(f"{failed} failed cases{and_not_run} > allowed {most}")
    return Gate(
        passed=not violations,
        gated=len(gated),
        gated_failures=failures,
        gated_pass_rate=rate,
        advisory_failures=sum(
            case.advisory and not (case.passed or case.is_open) for case in cases
        ),
        violations=violations,
    )
