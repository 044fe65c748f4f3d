"""The command that records a run's stale takes of one cause, and no others."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Protocol

from agentic_test.evals.results.causes import Cause
from agentic_test.evals.results.records import CaseResult
from agentic_test.project.run_stats import MIXED_EFFECTS, RERUN_TOOLS

_LONGEST_CHOICE = 600


class Run(Protocol):
    """What the command needs to know of a `RunReport`."""

    id: str
    cases: list[CaseResult]
    selection: list[str]
    variant_flags: list[str]

    @property
    def objection_kinds(self) -> Mapping[str, str]:
        """What its objections are about."""

    @property
    def model_fields_set(self) -> set[str]:
        """The fields that it was given."""


def _is_recorded(case: CaseResult) -> bool:
    """Whether the mode update would only replay it. A crash may hide a miss."""
    return case.finished and all(one.has_result and not one.traceback for one in case.attempts)


def _choices(
    cause: Cause, cases: list[CaseResult], selection: list[str] | None
) -> Iterator[list[str]]:
    """The ways to choose the cause's cases that need no saved run, and so work in any checkout."""
    stale = set(map(id, cause.cases))
    files = {case.file for case in cause.cases if case.file}
    paths = [f"./{file}" if file.startswith("-") else file for file in sorted(files)]
    if selection is not None:
        others = [case for case in cases if id(case) not in stale and not _is_recorded(case)]
        has_flags = any(entry.startswith("--") for entry in selection)
        if not has_flags and files.isdisjoint(case.file for case in others):
            yield paths
        if not others:
            yield selection
    yield [*paths, *(f"--case={case.title}" for case in cause.cases)]


def _selection_of(run: Run) -> list[str] | None:
    """The arguments that choose just the run's cases again, if there are any."""
    is_known = "selection" in run.model_fields_set  # An earlier release did not save them.
    if not is_known or "--only-failed" in run.selection:
        return None
    if "shard" in run.objection_kinds.values():  # The cases of a missing shard are unknown.
        return None
    return run.selection


def update_command(run: Run, cause: Cause) -> str:
    """The command for one cause. If its cases are too many to name, it names the saved run."""
    chosen = [f"--stale-in={run.id}:{cause.id}"]
    for choice in _choices(cause, run.cases, _selection_of(run)):
        # A page or a terminal would escape what is not printable, and so change the command.
        if len(text := " ".join(choice)) <= _LONGEST_CHOICE and text.isprintable():
            chosen = choice
            break
    if cause.text == MIXED_EFFECTS:
        chosen = [*chosen, RERUN_TOOLS]
    return shlex.join(["agentic-test", "run", "--mode", "update", *run.variant_flags, *chosen])
