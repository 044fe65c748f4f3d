"""Group a run's stale takes and crashes by their causes."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from agentic_test.evals.results.records import CaseResult, DifferenceRecord, Trial
from agentic_test.project.run_stats import ShownMisses
from agentic_test.text import counted

_CHANGES_IN_TERMINAL = 3
# In characters: from which size a difference is saved only once, and how much of those a run keeps.
_LONG = 1000
_ROOM_FOR_LONG = 5_000_000


class Change(NamedTuple):
    """The differences of a request from its take, and the attempts that had the same edits."""

    differences: list[DifferenceRecord]
    attempts: list[tuple[CaseResult, Trial]]


class Cause(NamedTuple):
    """One cause of stale takes or crashes, and the first attempt that had it in each case."""

    text: str
    attempts: list[tuple[CaseResult, Trial]]

    @property
    def cases(self) -> list[CaseResult]:
        """The cases that had it."""
        return [case for case, _ in self.attempts]

    @property
    def id(self) -> str:
        """A short name for it, which a command can hold."""
        return hashlib.sha256(self.text.encode(errors="replace")).hexdigest()[:8]

    @property
    def changes(self) -> list[Change]:
        """Each distinct set of edits, with the widest first. An earlier release saved none."""
        groups: dict[tuple[str, ...], Change] = {}
        for case in self.cases:
            own = {_edits(one): one for one in case.stale[::-1] if _stale_cause(one) == self.text}
            for edits, attempt in own.items():
                if edits:
                    change = groups.setdefault(edits, Change(attempt.differences, []))
                    change.attempts.append((case, attempt))
        return sorted(groups.values(), key=lambda change: -len(change.attempts))


def _edits(attempt: Trial) -> tuple[str, ...]:
    return tuple(difference.digest for difference in attempt.differences)


def is_repeat(attempt: Trial, seen: ShownMisses) -> bool:
    """Whether enough was shown of an attempt's cause. If not, it counts as shown from now on."""
    if attempt.stale_failed or not (attempt.cause and attempt.differences):
        return False
    return not seen.is_new_edit(attempt.cause, _edits(attempt))


class LongDifferences:
    """Keeps a run small, however many of its attempts have a long difference."""

    def __init__(self) -> None:
        self._kept: set[str] = set()
        self._room = _ROOM_FOR_LONG

    def drop_repeats(self, attempt: Trial) -> None:
        """Leave only the digest of a long difference, if an earlier attempt has its parts."""
        sizes = [sum(len(text) for _, text in one.parts) for one in attempt.differences]
        if sum(sizes) < _LONG:
            return
        for difference, size in zip(attempt.differences, sizes, strict=True):
            if difference.digest in self._kept or self._room <= 0:
                difference.parts = []
            else:
                self._kept.add(difference.digest)
                self._room -= size


class SavedParts:
    """Finds the parts of a difference, which another attempt of its run may hold."""

    def __init__(self, cases: Sequence[CaseResult]) -> None:
        found = (one for case in cases for attempt in case.attempts for one in attempt.differences)
        self._whole = {one.digest: one for one in found if one.parts}

    def of(self, difference: DifferenceRecord) -> DifferenceRecord:
        """The difference with its parts. It has none if the run had no room for them."""
        if difference.parts:
            return difference
        parts = self._whole.get(difference.digest, difference).parts
        return difference.model_copy(update={"parts": parts})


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


def stale_causes(cases: Sequence[CaseResult]) -> list[Cause]:
    """Each cause of stale takes once, with the widest first."""
    return _causes(cases, _stale_cause)


def stale_lines(cases: Sequence[CaseResult], command: Callable[[Cause], str]) -> Iterator[str]:
    """For a terminal: each cause of stale takes, its edits, and the command that updates them."""
    if not (causes := stale_causes(cases)):
        return
    from agentic_test.project.edits import lines_of

    saved = SavedParts(cases)
    for cause in causes:
        yield f"{counted(len(cause.attempts), 'case')}: {cause.text}"
        changes = cause.changes
        for change in changes[:_CHANGES_IN_TERMINAL]:
            for difference in map(saved.of, change.differences):
                yield from lines_of(difference.path, difference.parts)
        if more := len(changes[_CHANGES_IN_TERMINAL:]):
            yield f"  and {counted(more, 'other change')}"
        yield f"  update: {command(cause)}"


def cause_values(cases: Sequence[CaseResult]) -> dict[str, Any]:
    """What the template of the causes needs."""
    return {
        "stale": stale_causes(cases),
        "saved_parts": SavedParts(cases),
        "crashes": _causes(cases, exception_of),
    }
