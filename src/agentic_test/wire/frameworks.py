"""Hook each framework's dispatch of tools, so that a tool is found by the name that the model uses.

`patches` is called for each module that `patch_table.FRAMEWORKS` lists, once that is imported.
"""

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire import queued_work, scope
from agentic_test.wire.code_swap import swap_patch
from agentic_test.wire.jsontext import parse
from agentic_test.wire.patch_table import private_attribute
from agentic_test.wire.tool_dispatch import (
    ToolUse,
    asked,
    asked_as,
    note_mcp_tools,
    note_tools,
    run_async_tool,
    run_tool,
)


def _as_asked(name: str) -> tuple[str, str]:
    """The model's name and id for the call that has now reached its tool under this name."""
    current = asked.get()
    if current is None or current.reached_tool:
        return name, ""
    current.reached_tool = True
    return current.name, current.call_id


# LangChain and LangGraph. `BaseTool.run` is given a copy of the tool in which only `_run` is ours.
# So validation, callbacks and the handling of errors go on as they would.


def _langchain_use(tool: Any, given: Any, call_id: str | None) -> ToolUse:
    if not isinstance(given, dict):
        arguments = {"input": given}
    elif without_injected := getattr(tool, "_filter_injected_args", None):
        arguments = without_injected(given)
    else:
        arguments = {name: value for name, value in given.items() if name in tool.args}
    use = ToolUse(tool.name, arguments, call_id or "", tool=tool)
    if isinstance(given, dict):
        use.injected = [value for name, value in given.items() if name not in arguments]
    if tool.response_format == "content_and_artifact":
        use.from_output = lambda output: (output, None)
    return use


def _with_our_method(tool: Any, name: str, dispatch: Any, given: Any, call_id: str | None) -> Any:
    if not scope.owners()[0] and not (scope.outlived() or queued_work.outlived()):
        return tool
    real, stand_in = getattr(tool, name), copy.copy(tool)

    @functools.wraps(real)  # LangChain reads its signature to decide what to pass.
    def ours(*args: Any, **kwargs: Any) -> Any:
        return dispatch(_langchain_use(tool, given, call_id), lambda: real(*args, **kwargs))

    vars(stand_in)[name] = ours
    return stand_in


def _run(run: Original, /, tool: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    tool = _with_our_method(tool, "_run", run_tool, tool_input, kwargs.get("tool_call_id"))
    return run(tool, tool_input, *args, **kwargs)


async def _arun(arun: Original, /, tool: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    tool = _with_our_method(tool, "_arun", run_async_tool, tool_input, kwargs.get("tool_call_id"))
    return await arun(tool, tool_input, *args, **kwargs)


def _stream_graph(stream: Original, /, graph: Any, *args: Any, **kwargs: Any) -> Any:
    nodes = (getattr(node, "bound", None) for node in graph.nodes.values())
    note_tools([n for node in nodes for n in getattr(node, "tools_by_name", ())], "watched")
    return stream(graph, *args, **kwargs)


# openai-agents. The dispatch is given a copy of the tool in which only the innermost function is
# ours. So its timeout, and the function that turns an error into a message, go on as they would.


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
    with asked_as(tool.name, call_id):  # The hook of its MCP session takes the call.
        return await real()


# Its shell, patch, custom and computer tools each have a dispatch of their own.


def _offered(tool: Any, real: Any, read: Callable[..., tuple[dict[str, Any], str]]) -> Any:
    """A stand-in for a callable of the tool. `read` gives its arguments and the call's id."""

    async def run_real(given: tuple[Any, ...]) -> Any:
        result = real(*given)
        if inspect.isawaitable(result):
            return await result
        return result

    async def ours(*given: Any) -> Any:
        use = ToolUse(tool.name, *read(*given), tool=real)
        return await run_async_tool(use, lambda: run_real(given))

    return ours


def _read_command(request: Any) -> tuple[dict[str, Any], str]:
    return to_jsonable_python(request.data.action), request.data.call_id


def _read_operation(operation: Any) -> tuple[dict[str, Any], str]:
    fields = {f.name: getattr(operation, f.name) for f in dataclasses.fields(operation)}
    del fields["ctx_wrapper"]
    call_id = fields.pop("call_id", None) or ""
    return {name: value for name, value in fields.items() if value is not None}, call_id


def _read_input(context: Any, text: str) -> tuple[dict[str, Any], str]:
    return {"input": text}, context.tool_call_id


async def _execute(_: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    call = arguments["call"] = copy.copy(arguments["call"])
    field = next(name for name in vars(call) if name.endswith("_tool"))
    tool = vars(call)[field] = copy.copy(vars(call)[field])
    if field == "custom_tool":
        tool.on_invoke_tool = _offered(tool, tool.on_invoke_tool, _read_input)
    elif field == "apply_patch_tool":
        names = [
            n for n in ("create_file", "update_file", "delete_file") if hasattr(tool.editor, n)
        ]
        methods = {n: _offered(tool, getattr(tool.editor, n), _read_operation) for n in names}
        tool.editor = SimpleNamespace(**methods)
    elif tool.executor:
        tool.executor = _offered(tool, tool.executor, _read_command)
    return await real()


async def _use_computer(_: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    call = arguments["tool_call"]
    actions = call.model_dump(mode="json", include={"action", "actions"}, exclude_none=True)
    return await run_async_tool(ToolUse("computer", actions, call.call_id), real)


def _action_patches(module: ModuleType) -> list[Patch]:
    names = ("ShellAction", "LocalShellAction", "ApplyPatchAction", "CustomToolAction")
    kinds = [getattr(module, name) for name in names if hasattr(module, name)]
    use_computer = module.ComputerAction._execute_action_and_capture  # noqa: SLF001
    patches = [swap_patch(kind.execute.__func__, _execute) for kind in kinds]
    return [*patches, swap_patch(use_computer.__func__, _use_computer)]


_ACTIONS = "agents.run_internal.tool_actions"
_LOCAL_TOOLS = {"ShellTool", "LocalShellTool", "ApplyPatchTool", "CustomTool"}


async def _get_agent_tools(get_all_tools: Original, agent: Any, *args: Any, **kwargs: Any) -> Any:
    from agents import FunctionTool, Handoff

    tools = await get_all_tools(agent, *args, **kwargs)
    note_tools([tool.name for tool in tools if isinstance(tool, FunctionTool)], "watched")
    if _ACTIONS in sys.modules:
        note_tools([tool.name for tool in tools if type(tool).__name__ in _LOCAL_TOOLS], "watched")
    handoffs = getattr(agent, "handoffs", ())
    names = [getattr(h, "tool_name", None) or Handoff.default_tool_name(h) for h in handoffs]
    note_tools(names, "exempt")
    return tools


# pydantic-ai. A wrapper around a toolset may rename a tool or ask for approval. The name is taken
# from the outermost toolset, and the call from the innermost, so the wrappers run.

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
    call_id, outer = ctx.tool_call_id or "", asked.get()
    if outer and not outer.reached_tool and outer.call_id == call_id:
        return await call_tool(toolset, name, tool_args, ctx, tool)
    with asked_as(name, call_id) as call:
        result = await call_tool(toolset, name, tool_args, ctx, tool)
    if not call.reached_tool and tool.tool_def.kind not in _NOT_RUN_HERE:
        note_tools([name], "unreachable")
    return result


async def _call_function_toolset(
    call_tool: Original, toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    name_for_model, call_id = _as_asked(name)
    own_tool = toolset.tools.get(getattr(tool, "original_name", None) or name)
    use = ToolUse(name_for_model, dict(tool_args), call_id, tool=own_tool, injected=[ctx])
    return await run_async_tool(use, lambda: call_tool(toolset, name, tool_args, ctx, tool))


# The tools of an MCP server, whichever framework calls them.

_RESERVED_CODES = range(-32768, -31999)
_METHOD_NOT_FOUND, _INVALID_PARAMS = -32601, -32602


def _mcp_result(text: str, **fields: Any) -> Any:
    from mcp.types import CallToolResult

    return CallToolResult.model_validate({"content": [{"type": "text", "text": text}], **fields})


def _mocked_mcp_result(session: Any, name: str, output: Any) -> Any:
    schema = private_attribute("mcp", session, "_tool_output_schemas").get(name)
    value = to_jsonable_python(output)
    # A server wraps a result that is not an object in one that has only this field.
    wraps = isinstance(schema, dict) and list(schema.get("properties", ())) == ["result"]
    structured = {"result": value} if wraps else value
    fields = {"structuredContent": structured} if isinstance(structured, dict) else {}
    return _mcp_result(value if isinstance(value, str) else to_json(value).decode(), **fields)


def _is_outage(error: Exception) -> bool:
    """The transport makes up errors with JSON-RPC's reserved codes, but never with these two."""
    code = getattr(getattr(error, "error", None), "code", None)
    if not isinstance(code, int):
        return True
    return code in _RESERVED_CODES and code not in (_METHOD_NOT_FOUND, _INVALID_PARAMS)


@dataclass
class _Counted:
    """A callback that notes each of its calls."""

    callback: Callable[..., Any]
    calls: list[None]

    def __call__(self, *args: Any) -> Any:
        self.calls.append(None)
        return self.callback(*args)


def _count_elicitations(session: Any) -> list[None]:
    """A list that grows by one with each question that the server puts to a person."""
    callback = private_attribute("mcp", session, "_elicitation_callback")
    if callback is getattr(
        sys.modules["mcp.client.session"], "_default_elicitation_callback", None
    ):
        return []
    if not isinstance(callback, _Counted):
        callback = vars(session)["_elicitation_callback"] = _Counted(callback, [])
    return callback.calls


async def _call_mcp_tool(
    call_tool: Original, session: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any
) -> Any:
    # A dispatcher that calls a server in this process has no stream.
    holder = private_attribute("mcp", session, "_dispatcher", "_write_stream")
    stream = getattr(holder, "_write_stream", holder)
    name_for_model, call_id = _as_asked(name)
    use = ToolUse(name_for_model, dict(arguments or {}), call_id)
    use.mcp = "recorded" if getattr(stream, "is_recorded", False) else "unrecorded"
    use.is_outage = _is_outage
    use.from_output = lambda output: _mocked_mcp_result(session, name, output)
    use.from_error = lambda error: _mcp_result(str(error), isError=True)
    if answers := kwargs.get("input_responses"):
        use.arguments["(answered with)"] = answers

    async def real() -> Any:
        questions = _count_elicitations(session) if use.taken else []
        before = len(questions)
        try:
            return await call_tool(session, name, arguments, *args, **kwargs)
        finally:
            use.asked_unseen = len(questions) > before

    return await run_async_tool(use, real)


async def _list_mcp_tools(list_tools: Original, *args: Any, **kwargs: Any) -> Any:
    result = await list_tools(*args, **kwargs)
    note_mcp_tools(result.tools)
    return result


def patches(module: ModuleType) -> list[Patch]:
    """The patches for one module of a framework."""
    match module.__name__:
        case "langchain_core.tools.base":
            tool = module.BaseTool
            return [CallPatch(tool, "run", _run), CallPatch(tool, "arun", _arun)]
        case "langgraph.pregel.main":
            return [CallPatch(module.Pregel, name, _stream_graph) for name in ("stream", "astream")]
        case "agents.agent":
            return [CallPatch(module.AgentBase, "get_all_tools", _get_agent_tools)]
        case "agents.tool":
            invoke = module.invoke_function_tool
            if "on_invoke_tool" not in invoke.__code__.co_names:  # The runner goes around it too.
                name = "_invoke_function_tool_with_metadata"
                invoke = private_attribute("openai-agents", module, name)
            return [swap_patch(invoke, _invoke)]
        case "agents.run_internal.tool_actions":
            return _action_patches(module)
        case "pydantic_ai":
            combined, functions = module.toolsets.CombinedToolset, module.toolsets.FunctionToolset
            return [
                CallPatch(module._output.OutputToolset, "get_tools", _get_toolset_tools),  # noqa: SLF001
                CallPatch(combined, "get_tools", _get_toolset_tools),
                CallPatch(combined, "call_tool", _call_combined_toolset),
                CallPatch(functions, "call_tool", _call_function_toolset),
            ]
    return [  # The only other module is mcp.client.session.
        CallPatch(module.ClientSession, "call_tool", _call_mcp_tool),
        CallPatch(module.ClientSession, "list_tools", _list_mcp_tools),
    ]
