"""Group stale takes and crashes, so that a report shows each cause once."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from agentic_test.evals.results.records import DID_NOT_FINISH, RAISED, CaseResult, Trial
from agentic_test.project.run_stats import Miss, ShownMisses


class Cause(NamedTuple):
    """One cause, and the first attempt that had it in each case."""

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
        misses = dict.fromkeys(Miss.of(self.text, trial.error or "") for _, trial in self.attempts)
        return [miss.sides for miss in misses if miss.sides and seen.is_new(miss)]


def exception_of(trial: Trial) -> str | None:
    """The class and the message of the exception that the agent raised, if it crashed."""
    if not (trial.traceback and trial.error):
        return None
    return trial.error.removeprefix(DID_NOT_FINISH).removeprefix(RAISED)


def _stale_cause(trial: Trial) -> str | None:
    if trial.outcome != "stale":
        return None
    return trial.cause or (trial.error or "the take is stale").partition("\n")[0]


def _grouped(cases: Iterable[CaseResult], cause_of: Callable[[Trial], str | None]) -> list[Cause]:
    groups: dict[str, dict[int, tuple[CaseResult, Trial]]] = defaultdict(dict)
    for case in cases:
        for trial in case.attempts:
            if text := cause_of(trial):
                groups[text].setdefault(id(case), (case, trial))
    causes = [Cause(text, list(group.values())) for text, group in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.attempts))


def stale_causes(cases: Iterable[CaseResult]) -> list[Cause]:
    """Why takes are stale, with the widest cause first."""
    return _grouped(cases, _stale_cause)


def crashes(cases: Iterable[CaseResult]) -> list[Cause]:
    """The exceptions that the agent raised, with the most frequent first."""
    return _grouped(cases, exception_of)
