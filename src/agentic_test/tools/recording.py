"""`ToolRecorder`: record and replay the tools that `tools=` chooses, in a recorder's cassette."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, Literal, Self

from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.interactions import Invocation, ToolRun
from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.routing import may_be_model_call, route_of
from agentic_test.errors import (
    AgenticTestError,
    CassetteError,
    CassetteMismatchError,
    SettingsError,
)
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.settings import find_project
from agentic_test.tools import typed_values
from agentic_test.tools.arguments import arguments_of
from agentic_test.tools.errors import rebuild_error, store_checked_error
from agentic_test.tools.targets import (
    TargetError,
    Targets,
    ToolSelection,
    find_import_path,
    suggest_import_path,
)
from agentic_test.tools.typed_values import NotRebuiltError, UnstorableError, Untyped
from agentic_test.trace.model import ModelCall, Trace
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.wire import interception, tool_dispatch
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.calls import Call, Handler, Layer
from agentic_test.wire.messages import Request, StubResponse
from agentic_test.wire.tool_dispatch import Reach, ToolHandler, ToolScope, ToolUse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# The purpose of a model call inside a function that is replayed whole. No trace shows such a call,
# because no trace of a replay could.
_INSIDE_A_TOOL = "tool"


class _RunningTool(ToolScope):
    """Notices whether a tool makes a generation."""

    def __init__(self, *, hides_calls: bool) -> None:
        super().__init__()
        self.generates = False
        self._hides_calls = hides_calls

    def wants(self, request: Request) -> bool:
        return may_be_model_call(request)

    def claims(self, request: Request) -> bool:
        return False

    def handle(self, call: Call) -> StubResponse | None:
        if self._hides_calls:
            call.purpose = call.purpose or _INSIDE_A_TOOL
        elif call.purpose != _INSIDE_A_TOOL and (route := route_of(call.request)):
            self.generates = self.generates or route.generates
        return None


def _steers_the_agent(result: Any, error: BaseException | None) -> bool:
    """Whether a LangGraph tool hands off or pauses for a person, as it must in replay too."""
    names = {kind.__name__ for kind in type(error or result).__mro__}
    return "GraphBubbleUp" in names or ("Command" in names and bool(getattr(result, "goto", None)))


def _ids_in(value: Any) -> Iterator[str]:
    """The values inside JSON that could identify something."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _ids_in(inner)
    elif type(value) in (str, int):
        yield from re.findall(r"[\w-]*\d[\w-]*", str(value))


class ToolRecorder(Handler, ToolHandler):
    """Answers a tool's call from the cassette, or lets the tool run and stores what comes of it."""

    layer = Layer.BESIDE_CASSETTE

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._selection = ToolSelection(recorder.options.tools)
        self.needs_hooks = recorder.mode is not CassetteMode.LIVE and (
            self._selection.has_globs or recorder.options.mcp
        )
        # Each function that has been taken over, with the name under which its calls are stored.
        self._functions: dict[FunctionType, str] = {}
        # The calls that may have paused for a person, whose answer then counts as an argument.
        self._paused: set[tuple[str, str]] = set()
        # In an update: the ids that replayed tools have given out, each with its tool.
        self._replayed_ids: dict[str, str] = {}

    @contextmanager
    def attached(self) -> Iterator[Self]:
        """Get the tool calls of a block. At its end, fail if a chosen tool has run unseen."""
        if self.needs_hooks:
            tool_dispatch.require_hooks()
        with tool_dispatch.TOOL_HOOKS.held(), interception.attached(self):
            yield self
        if self._recorder.mode is not CassetteMode.LIVE:
            self._refuse_unreached_tools()
            self._warn_of_misspellings()

    @contextmanager
    def taking_over_functions(self) -> Iterator[None]:
        """Take over the functions that the entries name, during a block."""
        project = self._recorder.options.project or find_project()
        with ExitStack() as stack:
            # One by one, because importing a module may call a function of an earlier one.
            for import_path in self._selection.import_paths:
                targets = Targets()
                try:
                    targets.add(project, import_path, import_path.partition(":")[2])
                except TargetError as error:
                    raise SettingsError(f"tools: {error}") from None
                self._functions |= targets.names
                stack.enter_context(targets.taken_over())
            yield

    def handle(self, call: Call) -> StubResponse | None:
        """Tell the traces, which may have begun after us, whose runs they would see."""
        tool_dispatch.note_tools([function.__name__ for function in self._functions], "watched")
        return None

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Note which tools we would see run."""
        self._recorder.tool_log.note_tools(names, reach)

    def _stored_name(self, use: ToolUse) -> str | None:
        """The name under which to store the call, or None if it is not ours to record."""
        if self._recorder.mode is CassetteMode.LIVE or use.mcp == "recorded":
            return None
        if use.function:
            return self._functions.get(use.function)
        # A session that was opened outside the cassette cannot be recorded, but its tools can.
        by_mcp = use.mcp and self._recorder.options.mcp and not self._selection.excludes(use.name)
        return use.name if by_mcp or self._selection.matches(use.name) else None

    def refuse_tool(self, use: ToolUse, *, late: bool) -> Exception | None:
        """A tool that should be recorded must not run without its cassette."""
        if self._stored_name(use) is None or (late and self._recorder.allows_late_calls):
            return None
        if late:
            return CassetteError(
                f"The tool {use.name} was refused: its thread or task has outlived the cassette "
                f"{self._recorder.name}. Wait for background work to end inside the block."
            )
        return self._recorder.fail(
            CassetteError(
                f"Cannot tell which cassette the call of {use.name} belongs to: several are "
                "open, and its thread or task began outside all of them. Start it inside the block "
                "that it serves."
            )
        )

    def handle_tool(self, use: ToolUse) -> None:
        """Replay the call, or arrange for it to be recorded."""
        recorder = self._recorder
        recorder.tool_log.note_use(use)
        if use.taken or (name := self._stored_name(use)) is None:
            return
        use.taken = True
        with recorder.failing_on_error():
            arguments = arguments_of(use)
            if (use.name, use.call_id) in self._paused and (answers := use.resumed_with()):
                arguments["(resumed with)"] = Untyped().convert(answers)
            request = Invocation(name, JsonBody(arguments), "TOOL")
            if use.mocked:
                recorder.mark_used_by_mock(request, use.call_id)
                return
            call = recorder.begin(request, call_id=use.call_id)
            if isinstance(call.recording, ToolRun):
                try:
                    return self._replay(use, call.recording)
                except CassetteError:
                    if recorder.replay_only:
                        raise
                call.discard_recording()
            self._warn_of_replayed_ids(use.name, request)
        running = _RunningTool(hides_calls=use.function is not None)
        use.inner_handlers.append(running)
        use.listeners.append(partial(self._record, use, request, call, running))

    def _replay(self, use: ToolUse, recording: ToolRun) -> None:
        if use.restore_nodes and not use.restore_nodes(recording.nodes):
            raise CassetteMismatchError(
                f"The mocks of the nodes inside the tool {use.name} have changed since "
                f"{self._recorder.name} was recorded. Record it again: "
                f"{self._recorder.wording.record_command()}",
                cause=f"a mock inside `{use.name}` changed",
            )
        if recording.ending == "runs":
            self._paused.add((use.name, use.call_id))
            return
        raised = recording.ending == "raised"
        try:
            if raised:
                result: Any = rebuild_error(recording.result)
            else:
                result = typed_values.rebuild(recording.result)
        except NotRebuiltError as error:
            raise CassetteError(
                f"The result of {use.name} in {self._recorder.name} cannot be replayed: {error}. "
                f"To record it again: {self._recorder.wording.record_command()}"
            ) from None

        def answer() -> Any:
            if raised:
                raise result
            return result

        use.answer = answer
        if not self._recorder.replay_only:
            new_ids = set(_ids_in(recording.result)) - set(_ids_in(recording.request.body.value))
            self._replayed_ids |= dict.fromkeys(new_ids, use.name)

    def _warn_of_replayed_ids(self, name: str, request: Invocation) -> None:
        given = (self._replayed_ids.get(id) for id in _ids_in(request.body.value))
        if giver := next(filter(None, given), None):
            self._recorder.warn(
                f"{name} ran for real with a value from {giver}, which was replayed and so had no "
                f"effect. Check its result in {self._recorder.name}, or record the whole again: "
                f"{self._recorder.wording.record_command()}"
            )

    def _record(
        self,
        use: ToolUse,
        request: Invocation,
        call: CallRecord,
        running: _RunningTool,
        result: Any,
        error: BaseException | None,
    ) -> None:
        if isinstance(error, AgenticTestError) or not isinstance(error, Exception | None):
            call.progress.fail(error)  # It was stopped, so this is not what the tool does.
            return
        if error and use.is_outage and use.is_outage(error):
            call.progress.fail(error)
            return
        if not use.function and (running.generates or _steers_the_agent(result, error)):
            self._paused.add((use.name, use.call_id))
            call.complete(ToolRun(request, "runs", call_id=use.call_id))
            return
        try:
            if error is None:
                stored = typed_values.store_checked(result, self._recorder.redactor)
            else:
                stored = store_checked_error(error)
        except UnstorableError as kind:
            remedy = "take it out of tools=" if use.function else f'add "!{use.name}" to tools='
            raise self._recorder.fail(
                CassetteError(
                    f"The result of {use.name} cannot be recorded: it holds a {kind}. Return JSON "
                    f"values, dataclasses or pydantic models, or {remedy}."
                )
            ) from None
        running.hides_inner_calls = True
        nodes = [node() for node in running.nodes]
        ending: Literal["returned", "raised"] = "returned" if error is None else "raised"
        call.complete(ToolRun(request, ending, stored, use.call_id, nodes))

    def _is_unreached(self, tool: ToolCall, model_call: ModelCall) -> bool:
        unseen = tool.ran is None and self._recorder.tool_log.reach.get(tool.name) != "exempt"
        if not (unseen and self._selection.matches(tool.name)):
            return False
        # A call of a tool that does not exist gets an error as its result.
        exists = not model_call.tools or any(t["name"] == tool.name for t in model_call.tools)
        # Without a result it may only have carried structured output.
        return exists and (tool.has_result or find_import_path(tool.name) is not None)

    def _refuse_unreached_tools(self) -> None:
        if not self._selection.has_globs:
            return
        calls = Trace(self._recorder.observed_calls, self._recorder.tool_log).calls
        names = (t.name for call in calls for t in call.tool_calls if self._is_unreached(t, call))
        if name := next(names, None):
            self._recorder.fail(
                CassetteError(
                    f"tools= chooses {name}, but no framework that we know ran it, so replay "
                    "cannot keep it from running. Name its function, as in "
                    f'tools=["{suggest_import_path(name)}"], or add "!{name}".'
                )
            )

    def _warn_of_misspellings(self) -> None:
        log = self._recorder.tool_log
        for entry, name in self._selection.misspellings(log.reach, {r.name for r in log.runs}):
            self._recorder.warn(
                f'tools= has "{entry}", and the agent has no such tool. Did you mean "{name}", '
                f'which runs for real? If not, add "!{name}".'
            )
