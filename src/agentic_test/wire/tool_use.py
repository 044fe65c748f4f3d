"""`ToolUse`: one call of a tool or of a function that we have taken over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# A tool is "watched" if we see it run, "unreachable" if we cannot, and "exempt" if it only ends or
# hands off a turn.
Reach = Literal["watched", "unreachable", "exempt"]
# It is given the tool's result and None, or None and the tool's error.
Listener = Callable[[Any, BaseException | None], None]


def _unchanged(output: Any) -> Any:
    return output


def _raise(error: Exception) -> Any:
    raise error


@dataclass(eq=False)
class ToolUse:
    """What is called, and what the handlers have decided about it."""

    name: str
    arguments: dict[str, Any]
    # The model's id of the call, if it is known.
    call_id: str = ""
    # Set if we took over this function itself, and not a framework's dispatch.
    function: Any = None
    # The framework's object for the tool, which holds its functions.
    tool: object = None
    # For a tool of an MCP server: whether its session's messages are being recorded.
    mcp: Literal["", "recorded", "unrecorded"] = ""
    # These turn a mock's output, and its error, into what the framework expects.
    from_output: Callable[[Any], Any] = _unchanged
    from_error: Callable[[Exception], Any] = _raise
    # Returns what a person has answered since the tool paused.
    resumed_with: Callable[[], list[Any]] = list
    # For a framework that checks the arguments further in: whether this error is its refusal.
    is_refusal: Callable[[BaseException], bool] | None = None
    # Whether this error may be a failure on the way to the tool, and so is not to be recorded.
    is_outage: Callable[[Exception], bool] | None = None

    # All the handlers that see it, outermost first.
    handlers: Sequence[Any] = ()
    # Returns or raises in place of the tool.
    answer: Callable[[], Any] | None = None
    # True if a mock answers it, here or further in.
    mocked: bool = False
    # True once a cassette has dealt with it.
    taken: bool = False
    # Repeats the runs of nodes that a recording holds. False if their mocks have changed.
    restore_nodes: Callable[[list[dict[str, Any]]], bool] | None = None
    # Handlers for the calls that the real tool makes.
    inner_handlers: list[Any] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)
