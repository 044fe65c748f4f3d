"""LangChain and LangGraph.

`BaseTool.run` is given a copy of the tool in which only `_run` is ours. So validation, callbacks
and the handling of errors go on as they would.
"""

import copy
import functools
from types import ModuleType, SimpleNamespace
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire import scope
from agentic_test.wire.patch_table import private_attribute
from agentic_test.wire.tool_dispatch import ToolUse, note_tools, run_async_tool, run_tool


def _resume_values() -> list[Any]:
    """What LangGraph's `interrupt` would return, read without using it up."""
    from langchain_core.runnables.config import ensure_config

    config = ensure_config().get("configurable", {})
    if not any(key.startswith("__pregel") for key in config):  # The tool does not run in a graph.
        return []
    scratchpad = private_attribute("langgraph", SimpleNamespace(**config), "__pregel_scratchpad")
    latest = scratchpad.get_null_resume(False)
    if latest is None:
        return list(scratchpad.resume)
    return [*scratchpad.resume, latest]


def _use(tool: Any, given: Any, call_id: str | None) -> ToolUse:
    if not isinstance(given, dict):
        arguments = {"input": given}
    elif without_injected := getattr(tool, "_filter_injected_args", None):
        arguments = without_injected(given)
    else:
        arguments = {name: value for name, value in given.items() if name in tool.args}
    use = ToolUse(tool.name, arguments, call_id or "", tool=tool, resumed_with=_resume_values)
    if tool.response_format == "content_and_artifact":
        use.from_output = lambda output: (output, None)
    return use


def _with_our_method(tool: Any, name: str, dispatch: Any, given: Any, call_id: str | None) -> Any:
    if not scope.owners()[0] and not scope.outlived():
        return tool
    real, stand_in = getattr(tool, name), copy.copy(tool)

    @functools.wraps(real)  # LangChain reads its signature to decide what to pass.
    def ours(*args: Any, **kwargs: Any) -> Any:
        return dispatch(_use(tool, given, call_id), lambda: real(*args, **kwargs))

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


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `langchain_core.tools.base` or `langgraph.pregel.main`."""
    if module.__name__.startswith("langgraph"):
        return [CallPatch(module.Pregel, name, _stream_graph) for name in ("stream", "astream")]
    return [CallPatch(module.BaseTool, "run", _run), CallPatch(module.BaseTool, "arun", _arun)]
