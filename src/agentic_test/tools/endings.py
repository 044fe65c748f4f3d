"""Store how a tool has ended, and make that again in replay, for `tools` and `run_tools` alike."""

from typing import Any

from agentic_test.cassette.interactions import ToolEnding, ToolRun
from agentic_test.cassette.recorder import Recorder
from agentic_test.errors import CassetteError
from agentic_test.tools import graphs, typed_values
from agentic_test.tools.call_ids import call_id_of, with_call_id
from agentic_test.tools.checked_values import ResultChecker, store_checked
from agentic_test.tools.errors import rebuild_error, store_checked_error
from agentic_test.wire.jsontext import encode
from agentic_test.wire.tool_dispatch import ToolUse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


def ending_of(
    recorder: Recorder,
    use: ToolUse,
    result: Any,
    error: BaseException | None,
    check: ResultChecker | None = None,
) -> tuple[ToolEnding, Any]:
    """How a tool has ended, and what to store of that. Raises UnstorableError.

    `check` is for a result, as in `store_checked`.
    """
    if question := graphs.question_in(error):
        return "paused", store_checked(graphs.with_references(question, use), recorder.redactor)
    if isinstance(error, Exception):
        return "raised", store_checked_error(error)
    if error:
        return "cancelled", None
    result = graphs.with_references(result, use)
    return "returned", store_checked(result, recorder.redactor, check)


def holds_call_id(stored: Any, use: ToolUse) -> bool:
    """Whether a stored result has the model's id of its call."""
    call_id = call_id_of(use)
    if not call_id or encode(call_id)[1:-1] not in encode(stored):
        return False
    return bool(with_call_id(stored, call_id, "") != stored)


def result_for(use: ToolUse, recording: ToolRun) -> Any:
    """A recording's stored result, with the id of this run's call."""
    if recording.call_id and call_id_of(use) not in ("", recording.call_id):
        return with_call_id(recording.result, recording.call_id, call_id_of(use))
    return recording.result


def rebuilt(recorder: Recorder, use: ToolUse, ending: str, stored: Any) -> Any:
    """The value or the error that `ending_of` has stored."""
    try:
        if ending == "raised":
            return rebuild_error(stored)
        return graphs.without_references(typed_values.rebuild(stored), use)
    except typed_values.NotRebuiltError as error:
        raise not_replayable(recorder, use, str(error)) from None


def not_replayable(recorder: Recorder, use: ToolUse, reason: str) -> CassetteError:
    """The error for a recording that cannot answer a call."""
    return CassetteError(
        f"The result of {use.name} in {recorder.name} cannot be replayed: {reason}. "
        f"To record it again: {recorder.wording.record_command()}"
    )
