"""The gate: whether a run's results let a change through."""

from collections.abc import Iterator, Sequence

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


def _fails(case: CaseResult) -> bool:
    return not (case.passed or case.excused)


def _is_stale(case: CaseResult) -> bool:
    """Whether it has a stale take that was not allowed to answer."""
    return any(not attempt.stale_allowed for attempt in case.stale)


def _pass_rate(gated: Sequence[CaseResult]) -> float:
    return sum(not _fails(case) for case in gated) / len(gated)


def _without_bounds(gated: Sequence[CaseResult]) -> Iterator[str]:
    """The violations if every case must pass. Stale cases have a violation of their own."""
    not_run = sum(case.is_open for case in gated)
    stale = sum(_is_stale(case) and status_of(case) == "STALE" for case in gated)
    if failed := sum(map(_fails, gated)) - not_run - stale:
        yield f"{failed} of {len(gated)} gated cases failed"
    if not_run:
        yield f"{not_run} of {len(gated)} gated cases did not run"


def _beyond_bounds(gated: Sequence[CaseResult], bounds: Bounds) -> Iterator[str]:
    if not gated:
        yield "a bound was asked for, and no case is gated"
        return
    rate, least = _pass_rate(gated), bounds.suite_min_pass_rate
    if least is not None and rate < least:
        digits = next((n for n in range(2, 9) if round(rate, n) < least), 9)
        yield f"suite pass rate {rate:.{digits}f} < required {least:g}"
    failures, most = sum(map(_fails, gated)), bounds.max_failures
    if most is not None and failures > most:
        not_run = sum(case.is_open for case in gated)
        and_not_run = f" and {not_run} that did not run" if not_run else ""
        yield f"{failures - not_run} failed cases{and_not_run} > allowed {most}"


def _violations(gated: Sequence[CaseResult], bounds: Bounds, interrupted: bool) -> Iterator[str]:
    if interrupted:
        yield "the run was interrupted"
    if stale := sum(map(_is_stale, gated)):
        yield f"{stale} of {len(gated)} gated cases have a stale or missing take"
    if bounds.suite_min_pass_rate is None and bounds.max_failures is None:
        yield from _without_bounds(gated)
    else:
        yield from _beyond_bounds(gated, bounds)


def decide(
    cases: Sequence[CaseResult],
    bounds: Bounds,
    *,
    interrupted: bool = False,
    objections: Sequence[str] = (),
) -> Gate:
    """Apply the bounds. An interruption, an objection or a refused stale take always fails."""
    gated = [case for case in cases if not case.advisory]
    violations = [*_violations(gated, bounds, interrupted), *objections]
    return Gate(
        passed=not violations,
        gated=len(gated),
        gated_failures=sum(map(_fails, gated)),
        gated_pass_rate=_pass_rate(gated) if gated else None,
        advisory_failures=sum(c.advisory and not (c.passed or c.is_open) for c in cases),
        violations=violations,
    )
