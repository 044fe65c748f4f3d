"""pydantic-ai. A wrapper around a toolset may rename a tool or ask for approval.

The name is taken from the outermost toolset, and the call from the innermost, so the wrappers run.
"""

from types import ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.tool_dispatch import (
    Asked,
    ToolUse,
    as_asked,
    asked,
    note_tools,
    run_async_tool,
)

_NOT_RUN_HERE = ("output", "external")


async def _get_toolset_tools(get_tools: Original, toolset: Any, *args: Any, **kwargs: Any) -> Any:
    tools = await get_tools(toolset, *args, **kwargs)
    kinds = {name: tool.tool_def.kind for name, tool in tools.items()}
    note_tools([name for name in kinds if kinds[name] == "output"], "exempt")
    note_tools([name for name in kinds if kinds[name] not in _NOT_RUN_HERE], "watched")
    return tools


async def _call_combined_toolset(
    call_tool: Original, toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    call, outer = Asked(name, ctx.tool_call_id or ""), asked.get()
    if outer and not outer.reached_tool and outer.call_id == call.call_id:
        return await call_tool(toolset, name, tool_args, ctx, tool)
    token = asked.set(call)
    try:
        result = await call_tool(toolset, name, tool_args, ctx, tool)
    finally:
        asked.reset(token)
    if not call.reached_tool and tool.tool_def.kind not in _NOT_RUN_HERE:
        note_tools([name], "unreachable")
    return result


async def _call_function_toolset(
    call_tool: Original, toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    name_for_model, call_id = as_asked(name)
    own_tool = toolset.tools.get(getattr(tool, "original_name", None) or name)
    use = ToolUse(name_for_model, dict(tool_args), call_id, tool=own_tool)
    return await run_async_tool(use, lambda: call_tool(toolset, name, tool_args, ctx, tool))


def patches(module: ModuleType) -> list[Patch]:
    """The patches for the toolsets of `pydantic_ai`."""
    combined, functions = module.toolsets.CombinedToolset, module.toolsets.FunctionToolset
    return [
        CallPatch(module._output.OutputToolset, "get_tools", _get_toolset_tools),  # noqa: SLF001
        CallPatch(combined, "get_tools", _get_toolset_tools),
        CallPatch(combined, "call_tool", _call_combined_toolset),
        CallPatch(functions, "call_tool", _call_function_toolset),
    ]
