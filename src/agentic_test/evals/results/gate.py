"""The gate: whether a run's results let a change through."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult, split_by_variant
from agentic_test.evals.results.totals import no_result_in
from agentic_test.text import figure


class Bounds(Record):
    """How many gated cases of each variant may fail. If neither limit is given, none may."""

    suite_min_pass_rate: float | None = None
    max_failures: int | None = None


class Gate(Record):
    """The decision, with the `violations` that caused a failure.

    `gated` counts the cases that are not advisory, and `gated_failures` those that did not pass,
    for any reason. `gated_pass_rate` is not the run's pass rate: it is the share that passed of
    the gated cases that passed or failed. All three are over every variant.
    """

    passed: bool
    gated: int
    gated_failures: int
    gated_pass_rate: float | None
    advisory_failures: int
    violations: list[str] = Field(default_factory=list)


def missing_results(gated: Sequence[CaseResult]) -> Iterator[str]:
    """The violations for cases with attempts that have no result. No bound allows those."""
    of_all = f"of {len(gated)} gated cases"
    if stale := sum(not all(attempt.stale_allowed for attempt in case.stale) for case in gated):
        yield f"{stale} {of_all} have a stale or missing take"
    spoiled = [case for case in gated if case.errors]
    if lost := [case for case in spoiled if any(attempt.take_lost for attempt in case.errors)]:
        yield (
            f"{len(lost)} {of_all} lost a take to an outage, and so cannot replay. "
            f"Run again to record what is missing, starting with {lost[0].title}"
        )
    if others := [case for case in spoiled if not any(t.take_lost for t in case.errors)]:
        reasons = no_result_in(others).model_copy(update={"stale_takes": 0})
        yield (
            f"{len(others)} {of_all} have an attempt with no result ({reasons}). "
            f"The first is {others[0].title}"
        )
    if not_run := sum(not (case.finished or case.has_failed) for case in gated):
        yield f"{not_run} {of_all} did not run"


def format_below(share: float, least: float) -> str:
    """A share that is below its bound, in enough digits to show that."""
    digits = next((n for n in range(2, 9) if round(share, n) < least), 9)
    return figure(share, f".{digits}f")


def for_variant(violation: str, variant: str | None) -> str:
    """A violation, after the name of the model or variant that it is about."""
    if variant is None:
        return violation
    return f"{variant}: {violation}"


def _passed_and_failed(gated: Sequence[CaseResult]) -> tuple[int, int]:
    passed = sum(case.passed or case.excused for case in gated)
    return passed, sum(case.has_failed for case in gated)


def _violations(gated: Sequence[CaseResult], bounds: Bounds) -> Iterator[str]:
    """What speaks against the gated cases of one variant."""
    least, most = bounds.suite_min_pass_rate, bounds.max_failures
    passed, failed = _passed_and_failed(gated)
    yield from missing_results(gated)
    if not failed:
        return
    if least is None and most is None:
        yield f"{failed} of {len(gated)} gated cases failed"
    if least is not None and (share := passed / (passed + failed)) < least:
        counts = f"{passed} of {passed + failed} gated cases passed"
        yield f"{counts}: {format_below(share, least)} < required {least:g}"
    if most is not None and failed > most:
        yield f"{failed} failed cases > allowed {most}"


def decide(
    cases: Sequence[CaseResult],
    bounds: Bounds,
    *,
    interrupted: bool = False,
    objections: Sequence[str] = (),
) -> Gate:
    """Apply the bounds to each variant by itself.

    An interruption, an objection or an attempt with no result always fails.
    """
    gated = [case for case in cases if not case.advisory]
    passed, failed = _passed_and_failed(gated)
    violations = []
    if interrupted:
        violations.append("the run was interrupted")
    for variant, group in split_by_variant(gated).items():
        violations += [for_variant(text, variant) for text in _violations(group, bounds)]
    if not gated and bounds != Bounds():
        violations.append("a bound was asked for, and no case is gated")
    violations += objections
    return Gate(
        passed=not violations,
        gated=len(gated),
        gated_failures=len(gated) - passed,
        gated_pass_rate=passed / (passed + failed) if passed or failed else None,
        advisory_failures=sum(c.advisory and not (c.passed or c.is_open) for c in cases),
        violations=violations,
    )
