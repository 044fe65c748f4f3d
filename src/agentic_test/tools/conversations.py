"""Give each of several concurrent conversations its own result for an equal call of a tool.

Such calls come in another order in replay, where the model answers at once. So each is stored with
a hash of the call that its task or thread made before it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

from agentic_test.cassette.call_log import CallRecord, Lost
from agentic_test.cassette.interactions import HttpExchange, ToolRun
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import canonical
from agentic_test.cassette.recorder import Recorder
from agentic_test.files import digest_of
from agentic_test.patching import CallPatch, Original, Patch, Patcher
from agentic_test.wire import scope


def _create_task(create_task: Original, /, *args: Any, **kwargs: Any) -> Any:
    task = create_task(*args, **kwargs)
    scope.follow_task(task)
    return task


def _task_patches(module: ModuleType) -> list[Patch]:
    return [CallPatch(module.BaseEventLoop, "create_task", _create_task)]


TASK_WATCHER = Patcher(on_import={"asyncio.base_events": _task_patches})


def _marked_runs(index: RecordingIndex, name: str) -> dict[int, ToolRun]:
    return {number: run for number, run in index.tool_runs.get(name, {}).items() if run.after}


class Conversations:
    """Stores and uses `ToolRun.after` for one cassette."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._marked_runs = cache(_marked_runs)

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Follow the tasks of a block. At its end, mark the equal calls of different strands."""
        scope.current_strand().note_call(-1)
        with TASK_WATCHER.held():
            yield
        if not self._recorder.replay_only:
            self._mark_equal_calls()

    def _mark_equal_calls(self) -> None:
        log, matcher = self._recorder.log, self._recorder.lookup.index.matcher
        equal: dict[Hashable, list[CallRecord]] = defaultdict(list)
        for call in log.calls:
            if call.request.method == "TOOL" and isinstance(run := call.outcome(), ToolRun):
                equal[matcher.key(call.request), run.call_id].append(call)
        for calls in equal.values():
            if len({call.place.strand for call in calls}) > 1:
                for call in calls:
                    call.after = self._name_of(call.place.previous, call.place.branch)

    def _name_of(self, previous: CallRecord | None, branch: tuple[int, ...]) -> str:
        """A text for a place in the run that is the same in replay."""
        while previous and previous.is_inside_recorded_tool:
            previous = previous.place.previous
        known: list[Any] = []
        if previous and not isinstance(outcome := self._recorder.log.outcome(previous), Lost):
            known = [self._recorder.lookup.index.matcher.key(outcome.request)]
            if isinstance(outcome, ToolRun):
                known.append(canonical(outcome.result))
            elif isinstance(outcome, HttpExchange) and (reply := outcome.observed().reply):
                known += [reply.id, reply.text]
        return ".".join([digest_of(*known)[:8], *map(str, branch)])

    def own_results_first(self, name: str) -> AbstractContextManager[None]:
        """During a block, hide other conversations' results where this one has an equal call."""
        index = self._recorder.lookup.index
        runs = self._marked_runs(index, name)
        marked = {n: run for n, run in runs.items() if index.is_free(n)}
        if not marked:
            return nullcontext()
        place = self._recorder.log.place()
        here = self._name_of(place.previous, place.branch)
        # For each set of equal calls: those with the same place, or else the same previous call.
        distances: dict[Hashable, dict[int, tuple[bool, bool]]] = defaultdict(dict)
        for number, run in marked.items():
            distance = run.after[:8] != here[:8], run.after != here
            distances[index.keys[number], run.call_id][number] = distance
        others: set[int] = set()
        for group in distances.values():
            nearest = min(group.values())
            others.update(number for number in group if group[number] > nearest)
        return index.without(others)
