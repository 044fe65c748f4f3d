"""`ToolRecorder`: record and replay the tools that `tools=` chooses, in a recorder's cassette."""

import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any, Self

from msgspec.structs import replace

from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.interactions import Contents, Invocation, ToolRun
from agentic_test.cassette.matching.index import RecordingIndex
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
from agentic_test.tools import endings, graphs
from agentic_test.tools.arguments import Arguments
from agentic_test.tools.call_ids import call_id_of, own_call_id
from agentic_test.tools.checked_values import ResultCheck
from agentic_test.tools.conversations import Conversations
from agentic_test.tools.copies import copies_taken_over
from agentic_test.tools.fingerprints import ToolFingerprints
from agentic_test.tools.known import known_tool
from agentic_test.tools.namesakes import DEFINED_IN, Namesakes, source_of
from agentic_test.tools.running import RunTools
from agentic_test.tools.targets import (
    TargetError,
    Targets,
    ToolSelection,
    function_of,
    is_of_a_framework,
    name_in,
)
from agentic_test.tools.timeouts import Timeouts, Watch, is_cancellation
from agentic_test.tools.typed_values import UnstorableError
from agentic_test.tools.unlisted import unlisted_in
from agentic_test.tools.unseen import UnseenTools
from agentic_test.tools.untyped_values import Untyped
from agentic_test.trace.capture import PendingCall
from agentic_test.trace.cost import Bill
from agentic_test.trace.model import Trace
from agentic_test.trace.plain import copied
from agentic_test.trace.tool_calls import (
    KnownTool,
    KnowsTools,
    ToolWitness,
    UseScope,
    caller_of_tool,
)
from agentic_test.wire import interception, queued_work, scope, tool_dispatch
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.calls import Call, Handler, Layer
from agentic_test.wire.messages import Request, StubResponse
from agentic_test.wire.tool_dispatch import HiddenCalls, Reach, ToolHandler, ToolUse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# The purpose of a model call inside a function that is replayed whole. No trace shows such a call,
# because no trace of a replay could.
_INSIDE_A_TOOL = "tool"


class _RunningTool(UseScope):
    """Notices whether a tool makes a generation, and what its model calls cost."""

    def __init__(self, use: ToolUse, *, hides_calls: bool) -> None:
        super().__init__(use)
        self.generates = False
        # The number that the first run inside it has in the log of tools.
        self.first_inner = 0
        # It gives the name of the fingerprints of the code that has run.
        self.code: Callable[[], str] = str
        self.hides_calls = hides_calls
        self._calls: list[PendingCall] = []
        # The outermost tool that hides a call counts it.
        around = (one for one in tool_dispatch.tool_scopes() if isinstance(one, _RunningTool))
        self._hidden: HiddenCalls | None = None
        if hides_calls and not any(one.hides_calls for one in around):
            self._hidden = use.hidden_calls

    def wants(self, request: Request) -> bool:
        return may_be_model_call(request)

    def claims(self, request: Request) -> bool:
        return False

    def handle(self, call: Call) -> StubResponse | None:
        if route := route_of(call.request):
            self._calls.append(PendingCall(route, call))
        if self.hides_calls:
            call.purpose = call.purpose or _INSIDE_A_TOOL
        elif call.purpose != _INSIDE_A_TOOL and route:
            self.generates = self.generates or route.generates
        return None

    def with_sums(self, run: ToolRun) -> ToolRun:
        """The run with the cost, steps and tokens of its model calls."""
        observed = [call.observed() for call in self._calls]
        trace, cost = Trace(lambda: observed), Bill(observed).total
        run = replace(run, cost="unknown", steps=trace.steps, tokens="unknown")
        if cost is not None:
            run = replace(run, cost=cost)
        if all(call.usage for call in trace.calls) and not trace.unreadable_calls:
            run = replace(run, tokens=trace.usage.total_tokens)
        if self._hidden:
            self._hidden.take(run.cost, run.steps, run.tokens)
        return run


def _must_choose(name: str) -> CassetteError:
    return CassetteError(
        f"A pattern in tools= chooses {name}, which calls a model or hands off. Add "
        f'"{name}" to replay it whole, so that its prompts are not tested. Or add "!{name}" to '
        "run it in replay, with its side effects."
    )


def _runs_without_source(index: RecordingIndex, name: str) -> dict[int, ToolRun]:
    """A tool's recordings that an older release has made, by number."""
    return {n: run for n, run in index.tool_runs.get(name, {}).items() if not run.source}


class ToolRecorder(Handler, ToolHandler, KnowsTools):
    """Answers a tool's call from the cassette, or lets the tool run and stores what comes of it."""

    layer = Layer.BESIDE_CASSETTE

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._selection = ToolSelection(recorder.options.tools)
        self._running = RunTools(recorder)
        self.needs_hooks = recorder.mode is not CassetteMode.LIVE and (
            self._selection.has_globs or self._running.selection.has_globs or recorder.options.mcp
        )
        # Each function that has been taken over, with the name under which its calls are stored.
        self._functions: dict[FunctionType, str] = {}
        self._import_paths: dict[FunctionType, str] = {}
        self._pauses = graphs.Pauses()
        self._namesakes = Namesakes()
        self._older_runs = cache(_runs_without_source)
        self._conversations = Conversations(recorder)
        self._timeouts = Timeouts()
        self._unseen = UnseenTools(recorder, self._selection, self._functions)
        self._ended = threading.Event()
        self._arguments = Arguments(recorder)
        self._results = ResultCheck(recorder)
        self._fingerprints = ToolFingerprints(recorder)

    @contextmanager
    def attached(self) -> Iterator[Self]:
        """Get the tool calls of a block. At its end, fail if a chosen tool has run unseen."""
        if self.needs_hooks:
            tool_dispatch.require_hooks()
        recorder = self._recorder
        self._skip_tools_left_out()
        if not recorder.replay_only and self._fingerprints.any_changed():
            recorder.effects.are_real = True
        with ExitStack() as stack:
            if recorder.mode is not CassetteMode.LIVE:
                stack.callback(self._fingerprints.finish)
                stack.callback(self._warn_of_misspellings)
                stack.callback(self._ended.set)
                stack.enter_context(self._unseen.checking())
                stack.enter_context(self._conversations.followed())
                if not recorder.replay_only:
                    stack.enter_context(self._timeouts.watching(self))
            stack.enter_context(interception.held_with_threads(tool_dispatch.TOOL_HOOKS))
            self.listed_tools = tool_dispatch.new_listed_tools()
            stack.enter_context(self.listed_tools)
            stack.enter_context(queued_work.following(self))
            stack.enter_context(interception.attached(self))
            yield self

    def _skip_tools_left_out(self) -> None:
        """A note that a tool runs in replay is not missed once "!" says the same."""
        index = self._recorder.lookup.index
        for name in filter(self._selection.excludes, index.tool_runs):
            for number, run in index.tool_runs[name].items():
                if run.ending == "runs":
                    index.use(number)

    @contextmanager
    def taking_over_functions(self) -> Iterator[None]:
        """Take over the functions that the entries name, during a block."""
        project = self._recorder.options.project or find_project()
        with ExitStack() as stack:
            # One by one, because importing a module may call a function of an earlier one.
            to_run = self._running.selection.import_paths
            for import_path in dict.fromkeys((*self._selection.import_paths, *to_run)):
                targets = Targets()
                try:
                    targets.add(project, import_path, import_path.partition(":")[2])
                except TargetError as error:
                    raise SettingsError(f"tools: {error}") from None
                self._functions |= targets.names
                if import_path in to_run:
                    self._running.functions |= targets.names
                self._import_paths |= dict.fromkeys(targets.names, import_path)
                stack.enter_context(targets.taken_over(with_copies=False))
            stack.enter_context(copies_taken_over(self._functions))  # One search serves them all.
            yield

    def handle(self, call: Call) -> StubResponse | None:
        """Tell the traces, which may have begun after us, whose runs they would see."""
        tool_dispatch.note_tools([function.__name__ for function in self._functions], "named")
        self._timeouts.note_call()
        if may_be_model_call(call.request):
            self._unseen.refuse_before(call.request)
            self._results.refuse_request(call.request)
        return None

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Note which tools we would see run."""
        self._recorder.tool_log.note_tools(names, reach)
        if reach != "named":
            self._unseen.dispatched.update(names)

    def refuse_unreachable(self, name: str) -> None:
        """A glob must not choose a tool that replay could not keep from running."""
        is_chosen = self._selection.matches(name) and not self._running.selection.matches(name)
        if is_chosen and self._recorder.mode is not CassetteMode.LIVE:
            raise self._recorder.fail(
                CassetteError(
                    f"tools= chooses {name}, which the agent's code calls where we cannot see it, "
                    f'so replay cannot keep it from running. Add "!{name}".'
                )
            )

    def known_tool(self, use: ToolUse) -> KnownTool | None:
        """A function that `tools` or `run_tools` names is a tool."""
        if name := name_in(self._functions, use.function):
            return known_tool(use, name.rpartition(".")[2], self._arguments.of)
        return None

    def _stored_name(self, use: ToolUse) -> str | None:
        """The name under which to store the call, or None if it is not ours to record."""
        if self._recorder.mode is CassetteMode.LIVE or self._running.is_left_to_another(use):
            return None
        if use.function:
            return name_in(self._functions, use.function)
        if self._running.chooses(use):
            return use.name
        if use.mcp == "recorded":
            return None
        # A session that was opened outside the cassette cannot be recorded, but its tools can.
        by_mcp = use.mcp and self._recorder.options.mcp and not self._selection.excludes(use.name)
        return use.name if by_mcp or self._selection.matches(use.name) else None

    def takes_tool(self, use: ToolUse) -> bool:
        """Whether the call is ours to record, or the user has said that the tool runs."""
        if self._recorder.mode is CassetteMode.LIVE or self._selection.excludes(use.name):
            return True
        return self._stored_name(use) is not None or self._running.is_left_to_another(use)

    def refuse_tool(self, use: ToolUse, *, late: bool) -> Exception | None:
        """A tool that should be recorded must not run without its cassette."""
        if self._stored_name(use) is None or (late and self._recorder.allows_late_calls):
            return None
        if late and self._recorder.is_setup and scope.has_cassette():
            return None  # A fixture's server works for the test, whose cassette decides.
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
        recorder.handle_tool(use)
        self._unseen.note_use(use)
        if use.taken or (name := self._stored_name(use)) is None:
            return
        use.taken = True
        with recorder.failing_on_error():
            arguments = self._arguments.of(use)
            source = self._add_circumstances(use, name, arguments)
            request = Invocation(name, JsonBody(arguments), "TOOL")
            if use.mocked:
                recorder.mark_used_by_mock(request, own_call_id(use))
                return
            self._timeouts.note_call()
            runs = self._running.chooses(use)
            with self._conversations.own_results_first(name):
                call = recorder.begin(
                    request, caller_of_tool(), call_id=own_call_id(use), runs_anyway=runs
                )
            run = ToolRun(request, "cancelled", call_id=own_call_id(use), source=source)
            if runs:
                code: Callable[[], str] = str
                if not call.replayed:
                    self._arguments.check(use, arguments)
                    code = self._fingerprints.watch(use)  # The tool may later be moved to `tools`.
                return self._running.take(use, run, call, code)
            if isinstance(call.recording, ToolRun):
                try:
                    return self._replay(use, call.recording)
                except CassetteError:
                    if recorder.replay_only:
                        raise
                recorder.go_live(call)
            self._arguments.check(use, arguments)
            self._results.refuse_printed(arguments)
            self._arguments.watch(use, arguments)
        running = _RunningTool(use, hides_calls=self._hides_calls(use))
        running.first_inner = recorder.tool_log.count
        running.code = self._fingerprints.watch(use)
        use.inner_handlers.append(running)
        recorder.effects.note_running(call, running)
        watch = self._timeouts.begin(use, partial(self._cut_off, run, call, running))
        use.listeners.append(partial(self._record, use, run, call, running, watch))

    def _hides_calls(self, use: ToolUse) -> bool:
        return use.function is not None or self._selection.names_exactly(use.name)

    def _add_circumstances(self, use: ToolUse, name: str, arguments: dict[str, Any]) -> str:
        """Add what a person has answered, and which tool of this name it is. Returns its source."""
        index, has_paused = self._recorder.lookup.index, self._pauses.count(use) > 0
        runs = index.tool_runs.get(name, {})
        is_older = any(
            index.is_free(number) and run.call_id in ("", call_id_of(use))
            for number, run in self._older_runs(index, name).items()
        )
        # A graph that is resumed before any model call has paused in another block.
        answers = graphs.resume_values()
        if answers and (has_paused or not (is_older or self._has_called_a_model())):
            arguments["(resumed with)"] = Untyped().convert(answers)
        if is_older:
            return ""
        for context in (*use.injected, *use.arguments.values()):
            # Only the class of pydantic-ai's context has this field.
            if hasattr(type(context), "tool_call_approved") and context.tool_call_approved:
                arguments["(approved with)"] = Untyped().convert(context.tool_call_metadata)
        if (function := function_of(use)) is None:
            return name
        source = name_in(self._import_paths, function) or source_of(function)
        if self._namesakes.is_second(name, source, function, runs.values()):
            arguments[DEFINED_IN] = source
        return source

    def _has_called_a_model(self) -> bool:
        return any(call.request.method != "TOOL" for call in self._recorder.calls)

    def _replay(self, use: ToolUse, recording: ToolRun) -> None:
        self._fingerprints.check(use, recording)
        if use.restore_nodes and not use.restore_nodes(copied(recording.nodes)):
            raise CassetteMismatchError(
                f"The mocks of the nodes inside the tool {use.name} have changed since "
                f"{self._recorder.name} was recorded. Record it again: "
                f"{self._recorder.wording.record_command()}",
                cause=f"a mock inside `{use.name}` changed",
            )
        if recording.ending == "runs":
            return self._allow_to_run(use, recording)
        ending = recording.ending
        if ending == "cancelled" and (self._recorder.lookup.stored or Contents([])).incomplete:
            raise endings.not_replayable(
                self._recorder, use, "it was cancelled in a run that did not finish"
            )
        result = endings.rebuilt(self._recorder, use, ending, endings.result_for(use, recording))

        def answer() -> Any:
            if ending == "cancelled":
                raise self._cancellation(use, recording)
            if ending == "paused":
                self._pauses.note(use)
                graphs.ask(result)
            self._pauses.use_up_answers(use)
            if ending == "raised":
                raise result
            return result

        use.answer, use.before_pause = answer, recording.before_pause
        unlisted = unlisted_in(self._recorder, use, recording, self._functions)
        for witness in dict.fromkeys((self._recorder, *use.handlers)):
            if isinstance(witness, ToolWitness):
                witness.tool_log.restore_inside(use, copied(recording.calls))
                witness.tool_log.unlisted |= unlisted
        use.hidden_calls.take(recording.cost, recording.steps, recording.tokens)
        use.hidden_calls.replayed = True
        if recording.delay:
            use.delay = recording.delay, self._ended

    def _allow_to_run(self, use: ToolUse, recording: ToolRun) -> None:
        """Raise unless a tool that is stored without a result may run."""
        # An older release stored a pause so, and then the call that resumed it.
        runs = self._recorder.lookup.index.tool_runs.get(use.name, {}).values()
        if not recording.source and any("(resumed with)" in r.request.body.fields for r in runs):
            self._pauses.note(use)
        elif use.function or self._selection.names_exactly(use.name):
            raise endings.not_replayable(self._recorder, use, "it was not recorded whole")
        elif not is_of_a_framework(function_of(use)):
            raise _must_choose(use.name)

    def _cancellation(self, use: ToolUse, recording: ToolRun) -> BaseException:
        """The error that ends a tool whose recording has no result, if nobody has cancelled it."""
        if recording.delay and not self._ended.is_set():
            return self._recorder.fail(
                CassetteMismatchError(
                    f"The tool {use.name} was cut off when {self._recorder.name} was recorded, and "
                    f"this run still waits for it after {recording.delay:g} seconds. Record it "
                    f"again: {self._recorder.wording.record_command()}",
                    cause=f"`{use.name}` is no longer cancelled",
                )
            )
        if use.is_async:
            cancelled: BaseException = sys.modules["asyncio"].CancelledError()
            return cancelled
        return SystemExit()  # It ends the thread quietly.

    def _cut_off(self, run: ToolRun, call: CallRecord, running: _RunningTool, delay: float) -> None:
        self._complete(replace(run, delay=delay), call, running)

    def _complete(self, run: ToolRun, call: CallRecord, running: _RunningTool) -> None:
        running.hides_inner_calls = True
        nodes = [node() for node in running.nodes]
        calls = self._recorder.tool_log.stored_inside(running.use, running.first_inner)
        run = replace(run, nodes=nodes, calls=calls, code=running.code())
        call.complete(running.with_sums(run))

    def _record(
        self,
        use: ToolUse,
        run: ToolRun,
        call: CallRecord,
        running: _RunningTool,
        watch: Watch,
        result: Any,
        error: BaseException | None,
    ) -> None:
        run = replace(run, delay=self._timeouts.end(watch, error))
        if call.progress.ending:  # It has outlived the cassette.
            return
        is_stopped = not (isinstance(error, Exception | None) or is_cancellation(error))
        if error and (is_stopped or isinstance(error, AgenticTestError)):
            call.progress.fail(error)  # This is not what the tool does.
            return
        if use.asked_unseen:
            raise self._recorder.fail(
                CassetteError(
                    f"The call of {use.name} cannot be recorded: its MCP server asked a question, "
                    "and replay could not check the answer. Set mcp=True and open the session "
                    f'inside the cassette, over stdio or HTTP. Or add "!{use.name}" to tools=.'
                )
            )
        if isinstance(error, Exception) and use.is_outage and use.is_outage(error):
            call.progress.fail(error)
            return
        is_frameworks = not use.function and is_of_a_framework(function_of(use))
        if running.generates or (is_frameworks and graphs.has_goto(result)):
            call.complete(replace(run, ending="runs", delay=0.0))
            # The run goes on, so that its answers need not be paid for again.
            if not is_frameworks:
                self._recorder.fail(_must_choose(use.name))
            return
        check = partial(self._results.check, use.name)
        try:
            ending, stored = endings.ending_of(self._recorder, use, result, error, check)
        except UnstorableError as kind:
            remedy = "take it out of tools=" if use.function else f'add "!{use.name}" to tools='
            raise self._recorder.fail(
                CassetteError(
                    f"The result of {use.name} cannot be recorded: it holds a {kind}. Return JSON "
                    f"values, dataclasses or pydantic models, or {remedy}."
                )
            ) from None
        if ending == "paused":
            self._pauses.note(use)
        if endings.holds_call_id(stored, use):
            run = replace(run, call_id=call_id_of(use))
        run = replace(run, ending=ending, result=stored, before_pause=use.before_pause)
        self._complete(run, call, running)

    def _warn_of_misspellings(self) -> None:
        log = self._recorder.tool_log
        for entry, name in self._selection.misspellings(log.reach, {r.name for r in log.runs}):
            self._recorder.warn(
                f'tools= has "{entry}", and the agent has no such tool. Did you mean "{name}", '
                f'which runs for real? If not, add "!{name}".'
            )
