"""Nodes: the tools, functions and webhooks of a run, which can be counted, inspected or mocked."""

from dataclasses import dataclass, field
from typing import Any

from agentic_test.trace.plain import plain as plain
from agentic_test.trace.tool_calls import ToolCall


@dataclass(slots=True)
class NodeRun:
    """One run of a node. `status` is ok, error, or pending while it has no result."""

    id: str
    type: str
    input: Any
    output: Any = None
    status: str = "pending"
    error: str | None = None
    duration_ms: float | None = None
    mocked: bool = False
    replayed: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def of_tool(cls, call: ToolCall) -> "NodeRun":
        """A tool call from a trace, as a run of a node of the type "tool"."""
        if call.is_error:
            return cls(call.name, "tool", call.arguments, call.result, "error")
        if call.has_result:
            return cls(call.name, "tool", call.arguments, call.result, "ok")
        return cls(call.name, "tool", call.arguments)
