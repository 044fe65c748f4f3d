"""The tools of an MCP server, whichever framework calls them."""

from types import ModuleType
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.patch_table import private_attribute
from agentic_test.wire.tool_dispatch import ToolUse, as_asked, note_tools, run_async_tool

_RESERVED_CODES = range(-32768, -31999)
_METHOD_NOT_FOUND, _INVALID_PARAMS = -32601, -32602


def _result(text: str, **fields: Any) -> Any:
    from mcp.types import CallToolResult

    return CallToolResult.model_validate({"content": [{"type": "text", "text": text}], **fields})


def _from_output(session: Any, name: str, output: Any) -> Any:
    schema = private_attribute("mcp", session, "_tool_output_schemas").get(name)
    value = to_jsonable_python(output)
    # A server wraps a result that is not an object in one that has only this field.
    wraps = isinstance(schema, dict) and list(schema.get("properties", ())) == ["result"]
    structured = {"result": value} if wraps else value
    fields = {"structuredContent": structured} if isinstance(structured, dict) else {}
    return _result(value if isinstance(value, str) else to_json(value).decode(), **fields)


def _is_outage(error: Exception) -> bool:
    """The transport makes up errors with JSON-RPC's reserved codes, but never with these two."""
    code = getattr(getattr(error, "error", None), "code", None)
    if not isinstance(code, int):
        return True
    return code in _RESERVED_CODES and code not in (_METHOD_NOT_FOUND, _INVALID_PARAMS)


async def _call_mcp_tool(
    call_tool: Original, session: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any
) -> Any:
    # A dispatcher that calls a server in this process has no stream.
    holder = private_attribute("mcp", session, "_dispatcher", "_write_stream")
    stream = getattr(holder, "_write_stream", holder)
    name_for_model, call_id = as_asked(name)
    use = ToolUse(name_for_model, dict(arguments or {}), call_id)
    use.mcp = "recorded" if getattr(stream, "is_recorded", False) else "unrecorded"
    use.is_outage = _is_outage
    use.from_output = lambda output: _from_output(session, name, output)
    use.from_error = lambda error: _result(str(error), isError=True)
    return await run_async_tool(use, lambda: call_tool(session, name, arguments, *args, **kwargs))


async def _list_mcp_tools(list_tools: Original, *args: Any, **kwargs: Any) -> Any:
    result = await list_tools(*args, **kwargs)
    note_tools([tool.name for tool in result.tools], "watched")
    return result


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `mcp.client.session`."""
    return [
        CallPatch(module.ClientSession, "call_tool", _call_mcp_tool),
        CallPatch(module.ClientSession, "list_tools", _list_mcp_tools),
    ]
