"""The word by which a report says how a case stands."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, get_args

from agentic_test.evals.results.records import CaseResult

Status = Literal["FAIL", "ERROR", "STALE", "WAITING", "NOT RUN", "PASS"]
# In the order in which a report lists them.
STATUSES: tuple[Status, ...] = get_args(Status)
FAILING: tuple[Status, ...] = ("FAIL", "ERROR", "STALE")


def status_of(case: CaseResult, *, running: bool = False) -> Status:
    """A case that may still pass is waiting while its run goes on, and not run after that."""
    if case.passed:
        return "PASS"
    if case.is_open:
        return "WAITING" if running else "NOT RUN"
    worst = case.worst
    if worst and worst.outcome == "stale":
        return "STALE"
    if worst and worst.outcome == "error":
        return "ERROR"
    return "FAIL"


def count_gated(cases: Iterable[CaseResult], *, running: bool = False) -> dict[Status, int]:
    """How many of the cases that are not advisory have each status."""
    counts = Counter(status_of(case, running=running) for case in cases if not case.advisory)
    return {status: counts[status] for status in STATUSES}
