"""Group a run's stale takes and crashes by their causes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.project.run_stats import Miss, ShownMisses


class Cause(NamedTuple):
    """One cause of stale takes or crashes, and the first attempt that had it in each case."""

    text: str
    attempts: list[tuple[CaseResult, Trial]]

    @property
    def cases(self) -> list[CaseResult]:
        """The cases that had it."""
        return [case for case, _ in self.attempts]

    @property
    def differences(self) -> list[tuple[str, str]]:
        """The recorded and the actual value, for each of a few distinct edits."""
        seen = ShownMisses()
        misses = dict.fromkeys(
            Miss.of(self.text, attempt.error or "") for _, attempt in self.attempts
        )
        return [miss.sides for miss in misses if miss.sides and seen.is_new(miss)]


def exception_of(attempt: Trial) -> str | None:
    """The class and the message of the exception that the agent raised, if it crashed."""
    if not attempt.traceback:
        return None
    return attempt.exception or attempt.error  # An older run has only the error.


def _stale_cause(attempt: Trial) -> str | None:
    if attempt.outcome != "stale":
        return None
    return attempt.cause or (attempt.error or "the take is stale").partition("\n")[0]


def _causes(cases: Sequence[CaseResult], cause_of: Callable[[Trial], str | None]) -> list[Cause]:
    """Each cause once, with the widest first."""
    groups: dict[str, dict[int, tuple[CaseResult, Trial]]] = defaultdict(dict)
    for case in cases:
        for attempt in case.attempts:
            if text := cause_of(attempt):
                groups[text].setdefault(id(case), (case, attempt))
    causes = [Cause(text, list(group.values())) for text, group in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.attempts))


def cause_values(cases: Sequence[CaseResult]) -> dict[str, Any]:
    """What the template of the causes needs."""
    return {"stale": _causes(cases, _stale_cause), "crashes": _causes(cases, exception_of)}
