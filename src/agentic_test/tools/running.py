"""`run_tools`: tools that really run in replay, while the agent gets their recorded results."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from msgspec.structs import replace

from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.interactions import HttpExchange, ToolRun
from agentic_test.cassette.recorder import Recorder
from agentic_test.errors import AgenticTestError, CassetteError, CassetteMismatchError
from agentic_test.redaction.credentials import REDACTED
from agentic_test.tools import endings
from agentic_test.tools.call_ids import call_id_of
from agentic_test.tools.targets import (
    ToolSelection,
    find_imported,
    function_of,
    functions_to_take,
    name_in,
)
from agentic_test.tools.typed_values import UnstorableError
from agentic_test.wire.calls import Handler
from agentic_test.wire.jsontext import NOT_JSON, compact, parse
from agentic_test.wire.tool_dispatch import ToolUse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


class RealMcpCall(Handler):
    """Is in the scope while a recorded session must pass a tool's call on to its real server."""

    active = True

    def __init__(self, name: str) -> None:
        self.name = name


class RunTools:
    """The tools of `run_tools` in one cassette. Their own calls are recorded like any others."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.selection = ToolSelection(recorder.options.run_tools)
        self._paths = ToolSelection(recorder.options.tools).import_paths
        # The functions that its import paths name.
        self.functions: dict[FunctionType, str] = {}

    def chooses(self, use: ToolUse) -> bool:
        """Whether the tool really runs."""
        if use.function and name_in(self.functions, use.function):
            return True
        return self.selection.matches(use.name)

    def is_left_to_another(self, use: ToolUse) -> bool:
        """A framework's call leads to a function's. Only one of the two stores the result."""
        if use.frameworks_tool is not None:  # An import path wins over a glob here.
            return self._is_named(function_of(use))
        if not self._recorder.options.run_tools:
            return False
        if use.function:
            outer = use.outer
            if outer and outer.frameworks_tool is not None:
                return False
            is_its_function = outer and not outer.function and function_of(outer) is use.function
            return bool(outer and is_its_function and self.chooses(outer))
        function = function_of(use)
        return bool(function and name_in(self.functions, function) and not self.chooses(use))

    def _is_named(self, function: FunctionType | None) -> bool:
        """Whether an import path in `tools` or `run_tools` leads to the function."""
        named = {f: path for path in self._paths for f in functions_to_take(find_imported(path))}
        return bool(function and name_in(named | self.functions, function))

    def take(self, use: ToolUse, run: ToolRun, call: CallRecord, code: Callable[[], str]) -> None:
        """Let the tool run. `run` is what to store of it, apart from its ending and its `code`."""
        if use.mcp == "recorded":
            use.inner_handlers.append(RealMcpCall(use.name))
        if not isinstance(call.recording, ToolRun):
            use.listeners.append(partial(self._record, use, run, call, code))
        elif call.recording.ending in ("returned", "raised"):
            use.hand_over = partial(self._hand_over, use, run, call, call.recording)

    def _ended(
        self, use: ToolUse, run: ToolRun, result: Any, error: BaseException | None
    ) -> ToolRun:
        """The run with its ending. If that cannot be stored, replay hands over the real one."""
        try:
            ending, stored = endings.ending_of(self._recorder, use, result, error)
        except UnstorableError:
            return replace(run, ending="runs")
        if ending not in ("returned", "raised"):
            return replace(run, ending="runs", before_pause=use.before_pause)
        if ending == "returned" and endings.holds_call_id(stored, use):
            run = replace(run, call_id=call_id_of(use))
        return replace(run, ending=ending, result=stored, before_pause=use.before_pause)

    def _record(
        self,
        use: ToolUse,
        run: ToolRun,
        call: CallRecord,
        code: Callable[[], str],
        result: Any,
        error: BaseException | None,
    ) -> None:
        is_outage = isinstance(error, Exception) and use.is_outage and use.is_outage(error)
        if error and (is_outage or isinstance(error, AgenticTestError)):
            call.progress.fail(error)
        else:
            call.complete(self._ended(use, replace(run, code=code()), result, error))

    def _hand_over(
        self,
        use: ToolUse,
        run: ToolRun,
        call: CallRecord,
        recording: ToolRun,
        result: Any,
        error: Exception | None,
    ) -> Any:
        if isinstance(error, AgenticTestError):
            raise error
        recorder = self._recorder
        real, stored = self._ended(use, run, result, error), endings.result_for(use, recording)
        with recorder.failing_on_error():
            redacted = real.with_redacted_result(recorder.redactor()).result
            # The agent must not go on from a placeholder, and write that into a file.
            filled: str | None = compact(stored)
            if filled and REDACTED in filled:
                from agentic_test.cassette.held_values import filled_in

                filled = filled_in(filled, compact(redacted), compact(real.result))
            to_give = parse(filled or "")
            is_usable = to_give is not NOT_JSON
            try:
                recorded = self._recorded(
                    use, recording.ending, to_give if is_usable else stored, error
                )
            except CassetteError:
                if recorder.replay_only:
                    raise
                recorder.go_live(call)
                call.complete(real)
            else:
                if redacted != stored and is_usable and self._is_for_the_model():
                    recorder.effects.differing.append(use.name)
                    result, error = recorded
        if error is not None:
            raise error
        return result

    def _is_for_the_model(self) -> bool:
        """False after the model's last word: the test may then use the tool to see the outcome."""
        index = self._recorder.lookup.index
        for number in reversed(range(len(index.recordings))):
            last = index.recordings[number]
            is_agents = last.purpose in ("", "teardown")
            if isinstance(last, HttpExchange) and is_agents and last.request.route.generates:
                reply = last.observed().reply
                return number not in index.used or reply is None or bool(reply.asks)
        return True

    def _recorded(
        self, use: ToolUse, ending: str, stored: Any, real_error: Exception | None
    ) -> tuple[Any, Exception | None]:
        """The recorded result or error. Raises if the real tool has ended in the other way."""
        if (ending == "raised") != (real_error is not None):
            name, command = self._recorder.name, self._recorder.wording.record_command()
            now = "returned" if real_error is None else f"raised {type(real_error).__name__}"
            raise CassetteMismatchError(
                f"The tool {use.name} has {now}, but it {ending} when {name} was recorded. If the "
                f"change is intended, record the cassette again: {command}",
                cause=f"`{use.name}` has {now}, and not as it was recorded",
            )
        recorded = endings.rebuilt(self._recorder, use, ending, stored)
        if ending == "raised":
            return None, recorded
        return recorded, None
