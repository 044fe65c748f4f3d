"""Describe a run of a watched function for the trace, in the same way live and from a file."""

from collections.abc import Callable
from typing import Any

from agentic_test.cassette.matching.older import CLASS
from agentic_test.tools.targets import function_of, functions_in
from agentic_test.trace.plain import plain
from agentic_test.trace.tool_calls import KnownTool
from agentic_test.wire.tool_dispatch import ToolUse


def known_tool(
    use: ToolUse, name: str, read: Callable[[ToolUse], dict[str, Any]] | None
) -> KnownTool:
    """The call of a function that the settings list under this name.

    `read` gives its arguments as JSON. Without it, the function is no tool.
    """
    outer, arguments = use.outer, {}
    is_body = False
    if outer and not outer.function:
        is_body = use.function in (function_of(outer), *functions_in(outer.tool))
    try:
        if read:
            arguments = without_classes(read(use))
    except RecursionError:  # A value holds itself.
        arguments = {key: plain(value) for key, value in use.arguments.items()}
    return KnownTool(name, arguments, read is not None, is_body)


def without_classes(value: Any) -> Any:
    """Stored arguments without the names of their classes, as a model would have written them."""
    if isinstance(value, dict):
        return {key: without_classes(inner) for key, inner in value.items() if key != CLASS}
    return list(map(without_classes, value)) if isinstance(value, list) else value
