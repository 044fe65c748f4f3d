"""Fail if a chosen tool has run where we cannot see it, and keep replay from running it again."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

from agentic_test.cassette.interactions import HttpExchange, ToolRun
from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.json_access import objs, text
from agentic_test.dialects.routing import route_of
from agentic_test.errors import CassetteError
from agentic_test.patching import CallPatch, Original, Patch, Patcher
from agentic_test.tools.copies import are_copies
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.tools.targets import (
    ToolSelection,
    find_import_path,
    functions_in,
    project_functions,
    suggest_import_path,
)
from agentic_test.trace.model import ModelCall, Trace
from agentic_test.trace.tool_calls import Run, ToolCall, ToolLog
from agentic_test.wire import scope
from agentic_test.wire.adapters import processes
from agentic_test.wire.collector import tick
from agentic_test.wire.messages import Request
from agentic_test.wire.tool_dispatch import ToolUse, tool_scopes

# The kind of fact that holds, for each such tool, the entry that chose it: "glob" or "function".
_FACT = "unseen_tools"

# The tick at which runpy last ran a script. We cannot see into one, as into a child process.
_last_script = -1


def _run_script(run: Original, /, *args: Any, **kwargs: Any) -> Any:
    global _last_script
    _last_script = tick()
    return run(*args, **kwargs)


def _script_patches(runpy: ModuleType) -> list[Patch]:
    return [CallPatch(runpy, name, _run_script) for name in ("run_path", "run_module")]


_SCRIPTS = Patcher(on_import={"runpy": _script_patches})


def _was_offered(name: str, call: ModelCall) -> bool:
    """Whether the application has the tool. A call of one that it lacks gets an error as result."""
    for tool in objs(call.request, "tools"):
        # OpenAI's shell, patch and computer tools have only a type.
        if "name" not in tool and text(tool, "type") in (name, f"{name}_use_preview"):
            return not text(tool, "environment", "type").startswith("container")
    return not call.tools or any(tool["name"] == name for tool in call.tools)


def _asked(trace: Trace) -> Iterator[ToolCall]:
    for call in trace.calls:
        yield from (
            tool for tool in call.tool_calls if not tool.ran and _was_offered(tool.name, call)
        )


class UnseenTools:
    """Compares the results that are sent to the model with the runs that one cassette saw."""

    def __init__(
        self, recorder: Recorder, selection: ToolSelection, functions: Collection[FunctionType]
    ) -> None:
        self._recorder, self._selection, self._functions = recorder, selection, functions
        # The tools that a framework has told us of.
        self.dispatched: set[str] = set()
        # The functions that we saw run only because something else watches them, such as a node.
        self._unrecorded: set[str] = set()

    def note_use(self, use: ToolUse) -> None:
        """Remember a function that runs without a cassette or a mock having dealt with it."""

        def note_end(result: Any, error: BaseException | None) -> None:
            if not (use.taken or use.mocked):
                self._unrecorded.add(use.name)

        if use.function and not (use.outer or tool_scopes()):
            use.listeners.append(note_end)

    def _error(self, name: str, entry: str) -> CassetteError:
        if entry == "glob":
            return CassetteError(
                f"tools= chooses {name}, but no framework that we know ran it, so replay cannot "
                "keep it from running. Name its function, as in "
                f'tools=["{suggest_import_path(name)}"], or add "!{name}".'
            )
        return CassetteError(
            f"The model was sent a result of {name}, but the function that tools= names did not "
            "run in this process, so replay cannot keep the tool from running. Name the function "
            "that your loop calls, or the one that starts the other process. If the tool was not "
            f'meant to run, add "!{name}" beside that entry, and record again.'
        )

    def _names_function(self, name: str) -> bool:
        has_name = any(function.__name__ == name for function in self._functions)
        return has_name and not self._selection.excludes(name)

    def refuse_before(self, request: Request) -> None:
        """In replay, raise before the model can ask for a tool that the recording did not see."""
        lookup = self._recorder.lookup
        if not lookup.replay_only:
            return
        for name, entry in lookup.stored_facts.get(_FACT, {}).items():
            if self._selection.matches(name) or self._names_function(name):
                raise self._recorder.fail(self._error(name, entry))
        # A cassette from before the glob was added has no such fact, so its calls must tell.
        if self.dispatched or not (self._selection.has_globs and self._unseen_in_file):
            return
        has_mocks = any(isinstance(h, NodeWatcher) and h.mocks for h in scope.owners()[0])
        if not has_mocks and (route := route_of(request)):
            for name in (tool["name"] for tool in route.dialect.tools(request.body.fields)):
                if name in self._unseen_in_file and name not in self._recorder.tool_log.reach:
                    raise self._recorder.fail(self._error(name, "glob"))

    @cached_property
    def _unseen_in_file(self) -> set[str]:
        recordings, log = self._recorder.lookup.index.recordings, ToolLog()
        log.is_in_order = False
        for run in recordings:
            if isinstance(run, ToolRun):
                log.add(Run(run.request.name, run.request.body.fields, run.call_id, True))
        calls = [r.observed() for r in recordings if isinstance(r, HttpExchange) and not r.purpose]
        asked = (tool for tool in _asked(Trace(lambda: calls, log)) if tool.is_unwatched)
        return {t.name for t in asked if t.has_result and self._selection.matches(t.name)}

    @contextmanager
    def checking(self) -> Iterator[None]:
        """At the end of a block, fail the cassette if a chosen tool has run unseen."""
        recorder = self._recorder
        unseen: dict[str, str] = {}
        if recorder.replay_only or not self._selection.import_paths:
            yield
        else:
            began = tick()
            with _SCRIPTS.held():
                yield
            ran_program = max(processes.last_start, _last_script) > began
            unseen |= dict.fromkeys(self._unseen_functions(ran_program), "function")
        if self._selection.has_globs:
            unseen |= dict.fromkeys(self._unseen_by_globs(), "glob")
        if unseen or _FACT in recorder.lookup.stored_facts:
            recorder.lookup.facts[_FACT] = unseen
        for name, entry in unseen.items():
            recorder.fail(self._error(name, entry))

    def _trace(self) -> Trace:
        return Trace(self._recorder.observed_calls, self._recorder.tool_log)

    def _unseen_by_globs(self) -> Iterator[str]:
        trace = self._trace()
        for tool in trace.tool_calls:
            if tool.asked and tool.name in self._unrecorded and self._selection.matches(tool.name):
                yield tool.name
        for tool in _asked(trace):
            is_exempt = self._recorder.tool_log.reach.get(tool.name) == "exempt"
            is_unseen = tool.is_unwatched and not is_exempt and self._selection.matches(tool.name)
            # Without a result it may only have carried structured output.
            if is_unseen and (tool.has_result or find_import_path(tool.name)):
                yield tool.name

    def _unseen_functions(self, ran_program: bool) -> Sequence[str]:
        """The named functions that got a result and never ran, if something else may have.

        Otherwise the application has answered by itself, as when a person refuses the call.
        """
        seen = self.dispatched | {run.name for run in self._recorder.tool_log.runs}
        if all(function.__name__ in seen for function in self._functions):
            return []  # That is usual, and saves reading the trace.
        answered = {tool.name for tool in _asked(self._trace()) if tool.has_result}
        names = sorted(filter(self._names_function, answered - seen))
        if ran_program or not names:
            return names
        return [name for name in names if self._has_namesake(name)]

    def _has_namesake(self, name: str) -> bool:
        others = (f for found in project_functions(name) for f in functions_in(found))
        return any(not any(are_copies(f, chosen) for chosen in self._functions) for f in others)
