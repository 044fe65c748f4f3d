"""openai-agents.

The dispatch is given a copy of the tool in which only the innermost function is ours. So its
timeout, and the function that turns an error into a message, go on as they would.
"""

import copy
import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.jsontext import parse
from agentic_test.wire.patch_table import private_attribute
from agentic_test.wire.takeover import swap_patch
from agentic_test.wire.tool_dispatch import Asked, ToolUse, asked, note_tools, run_async_tool


def _is_refusal(error: BaseException) -> bool:
    return type(error).__name__ == "ModelBehaviorError" and "Invalid JSON input" in str(error)


def _with_our_function(tool: Any, call_id: str) -> Any:
    stand_in = holder = copy.copy(tool)
    field = "on_invoke_tool"
    if hasattr(stand_in.on_invoke_tool, "_invoke_tool_impl"):
        holder = stand_in.on_invoke_tool = copy.copy(stand_in.on_invoke_tool)
        field = "_invoke_tool_impl"
    real = getattr(holder, field)

    @functools.wraps(real)  # The SDK reads its signature to decide which context to pass.
    async def ours(context: Any, text: str) -> Any:
        given = parse(text or "{}")
        use = ToolUse(
            tool.name, given if isinstance(given, dict) else {"input": text}, call_id, tool=tool
        )
        use.is_refusal = _is_refusal
        return await run_async_tool(use, lambda: real(context, text))

    setattr(holder, field, ours)
    return stand_in


async def _invoke(_: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    tool, call_id = arguments["function_tool"], getattr(arguments["context"], "tool_call_id", "")
    if getattr(tool, "_mcp_server_ref", None) is None:
        arguments["function_tool"] = _with_our_function(tool, call_id)
        return await real()
    token = asked.set(Asked(tool.name, call_id))  # The hook of its MCP session takes the call.
    try:
        return await real()
    finally:
        asked.reset(token)


async def _get_agent_tools(get_all_tools: Original, agent: Any, *args: Any, **kwargs: Any) -> Any:
    from agents import FunctionTool, Handoff

    tools = await get_all_tools(agent, *args, **kwargs)
    note_tools([tool.name for tool in tools if isinstance(tool, FunctionTool)], "watched")
    handoffs = getattr(agent, "handoffs", ())
    names = [getattr(h, "tool_name", None) or Handoff.default_tool_name(h) for h in handoffs]
    note_tools(names, "exempt")
    return tools


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `agents.tool` or `agents.agent`."""
    if module.__name__ == "agents.agent":
        return [CallPatch(module.AgentBase, "get_all_tools", _get_agent_tools)]
    invoke = module.invoke_function_tool
    if "on_invoke_tool" not in invoke.__code__.co_names:  # Then the runner goes around it too.
        invoke = private_attribute("openai-agents", module, "_invoke_function_tool_with_metadata")
    return [swap_patch(invoke, _invoke)]
