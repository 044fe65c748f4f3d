"""The frameworks that are hooked from a description. `tool_sites` says what its parts mean."""

import functools
import inspect
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from pydantic_core import to_json

from agentic_test.patching import Patch
from agentic_test.wire.tool_sites import Arguments, Framework, Listing, Site, has_function, inherits


def _text(output: Any) -> str:
    return output if isinstance(output, str) else to_json(output).decode()


def _smolagents_reaches(frame: Arguments, tool: Any) -> bool:
    is_local = getattr(frame.self, "executor_type", "local") == "local"
    if isinstance(tool, SimpleNamespace):
        return is_local and has_function(tool.run)
    return is_local and inherits(tool, "__call__", "Tool")


def _smolagents_tools(frame: Arguments) -> list[Any]:
    """Its tools, and the plain functions that the model's code is given."""
    agent, functions = frame.self, {}
    if executor := getattr(agent, "python_executor", None):
        for name, value in (agent.state | (frame.additional_args or {})).items():
            if inspect.isroutine(value) or isinstance(value, functools.partial):
                functions[name] = value
        functions |= getattr(executor, "additional_functions", {})
    plain = (SimpleNamespace(name=name, run=code) for name, code in functions.items())
    return [*agent.tools.values(), *agent.managed_agents.values(), *plain]


SMOLAGENTS = Framework(
    {
        "smolagents.tools": [Site("Tool.__call__", "forward")],
        "smolagents.agents": [
            Listing(
                "MultiStepAgent.run",
                _smolagents_tools,
                _smolagents_reaches,
                called_in_code=lambda f: hasattr(f.self, "python_executor"),
            )
        ],
    },
    code="forward run",
    exempt=r"smolagents\.(default_tools:FinalAnswerTool|agents:)",
)


def _agno_state(frame: Arguments) -> Any:
    return getattr(getattr(frame.tool, "_run_context", None), "session_state", None)


def _agno_tools(frame: Arguments) -> list[Any]:
    return [tool for tool in frame.tools or () if getattr(tool, "entrypoint", None)]


AGNO = Framework(
    {
        "agno.tools.function": [
            Site(
                "FunctionCall._execute|FunctionCall.execute "
                "FunctionCall._aexecute|FunctionCall.aexecute",
                "entrypoint",
                tool="self.function",
                call_id=lambda f: f.self.call_id,
                arguments=lambda f: f.self.arguments,
                state=_agno_state,
                # Its cache is on disk. It would hide a call from a recording, and keep a mock's.
                if_taken={"cache_results": False},
            )
        ],
        "agno.models.base": [
            Listing("Model._format_tools", _agno_tools, lambda _, t: not t.external_execution)
        ],
    },
    code="entrypoint",
    exempt=r"agno\.team\.[\w.]*:.*delegate_task",
)

DSPY = Framework(
    {
        "dspy.adapters.types.tool": [
            Site("Tool.__call__ Tool.acall", "func"),
            # Any module may show a tool to the model, and `ToolCall.execute` then calls `func`.
            Listing(
                "Tool.format Tool.as_function_tool|Tool.format_as_litellm_function_call",
                lambda f: [f.self] if has_function(f.self.func) else [],
            ),
        ],
        "dspy.predict.react": [
            Listing(
                "ReAct.forward ReAct.aforward",
                lambda f: f.self.tools.values(),
                lambda _, tool: inherits(tool, "__call__", "Tool"),
            )
        ],
    },
    code="func",
    exempt=r"dspy\.predict\.react\w*:",
    formats_errors="format_error_for_lm _fmt_exc",
)


def _genai_functions(frame: Arguments) -> list[Any]:
    """The functions that the SDK calls by itself. With that switched off, the application does."""
    utilities = sys.modules["google.genai._extra_utils"]
    config = frame.config
    tools = config.get("tools") if isinstance(config, dict) else getattr(config, "tools", None)
    functions = [tool for tool in tools or () if callable(tool)]
    if functions and utilities.should_disable_afc(config):
        return []
    return functions


GOOGLE_GENAI = Framework(
    {
        "google.genai._extra_utils": [
            Site(
                "invoke_function_from_dict_args invoke_function_from_dict_args_async",
                tool="function_to_invoke",
            ),
            Listing("get_function_map", _genai_functions),
            # A chat switches the automatic calls off after this, and makes them itself.
            Listing(
                "find_afc_incompatible_tool_indexes|get_function_map",
                lambda f: filter(has_function, _genai_functions(f)),
            ),
        ]
    },
    name=lambda function: function.__name__,
)


def _adk_call_id(frame: Arguments) -> str:
    """It makes one up, new in each run, where the model gave none."""
    call_id = getattr(frame.tool_context, "function_call_id", None) or ""
    return "" if call_id.startswith("adk-") else call_id


def _adk_state(frame: Arguments) -> Any:
    context = frame.tool_context
    context.state.has_delta()  # This notes the changes inside a list or a dict.
    return dict(context.actions)


_ADK_CALL: dict[str, Any] = {
    "call_id": _adk_call_id,
    "arguments": lambda f: f.args,
    "state": _adk_state,
}
GOOGLE_ADK = Framework(
    {
        "google.adk.tools.function_tool": [
            Site("FunctionTool.run_async", "func _run_generator_as_node", **_ADK_CALL)
        ],
        "google.adk.flows.llm_flows.functions": [
            Site(
                "_call_tool_async|__call_tool_async _call_tool_in_thread_pool",
                "run_async",
                tool="tool",
                passes=r"google\.adk\.tools\.function_tool:",
                **_ADK_CALL,
            )
        ],
        "google.adk.models.llm_request": [Listing("LlmRequest.append_tools", lambda f: f.tools)],
    },
    code="func run_async",
    exempt=r"google\.adk\..*(transfer_to_agent|exit_loop|set_model_response|finish_task|\.agent)_tool",
)


def _crewai_name(tool: Any) -> str:
    return str(sys.modules["crewai.utilities.string_utils"].sanitize_tool_name(tool.name))


def _crewai_reaches(_: Arguments, tool: Any) -> bool:
    return inherits(tool, "run", "BaseTool", "Tool")


CREWAI = Framework(
    {
        "crewai.tools.base_tool": [
            Site("BaseTool.run BaseTool.arun", "_run _arun"),
            Site("Tool.run Tool._run Tool._arun", "func"),
        ],
        "crewai.tools.structured_tool": [
            Site(
                "CrewStructuredTool.invoke CrewStructuredTool.ainvoke",
                "func",
                passes=r"crewai\.tools\.base_tool:Tool\._run",
            )
        ],
        "crewai.utilities.agent_utils": [
            Listing("parse_tools", lambda f: f.tools, _crewai_reaches)
        ],
    },
    name=_crewai_name,
    code="func _run",
    exempt=r"crewai\.tools\.agent_tools\.(delegate_work|ask_question)_tool:",
)


def _strands_state(frame: Arguments) -> Any:
    state = getattr(frame.invocation_state.get("agent"), "state", None)
    return state and state.get(), frame.invocation_state.get("request_state")


def _strands_result(frame: Arguments, output: Any) -> Any:
    content = [{"text": _text(output)}]
    return {"toolUseId": frame.tool_use["toolUseId"], "status": "success", "content": content}


_STRANDS_CALL: dict[str, Any] = {
    "call_id": lambda f: f.tool_use.get("toolUseId"),
    "arguments": lambda f: f.tool_use.get("input"),
    "state": _strands_state,
}
STRANDS = Framework(
    {
        "strands.tools.decorator": [
            Site("DecoratedFunctionTool.stream", "_tool_func", **_STRANDS_CALL)
        ],
        "strands.tools.tools": [
            Site(
                "PythonAgentTool.stream", "_tool_func", from_output=_strands_result, **_STRANDS_CALL
            )
        ],
        "strands.tools.registry": [
            Listing(
                "ToolRegistry.get_all_tools_config",
                lambda f: [*f.self.registry.values(), *f.self.dynamic_tools.values()],
                lambda _, t: inherits(t, "stream", "DecoratedFunctionTool", "PythonAgentTool"),
            )
        ],
    },
    name=lambda tool: tool.tool_name,
    code="_tool_func stream",
    exempt=r"strands\..*(structured_output|_agent_as_tool|subagent|handoff_to_agent)",
)


def _llama_output(frame: Arguments, output: Any) -> Any:
    kind = sys.modules["llama_index.core.tools.types"].ToolOutput
    name = frame.tool.metadata.get_name()
    return kind(name, _text(output), raw_input=frame.tool_input, raw_output=output)


# The entries of the context's store that the agent itself changes while a tool runs.
_LLAMA_OWN = ("memory", "scratchpad", "current_reasoning", "current_tool_calls", "num_tool_calls")


def _llama_state(frame: Arguments) -> Any:
    state: Any = getattr(frame.kwargs.get(frame.tool.ctx_param_name), "store", None)
    for name in ("_storage", "_record", "data", "_state"):  # Releases keep it at different depths.
        state = getattr(state, name, state)
    if hasattr(state, "items"):
        return {key: value for key, value in state.items() if key not in _LLAMA_OWN}
    return state


def _llama_agent(agent: str) -> list[Site | Listing]:
    return [
        Site(
            f"{agent}._call_tool",
            "acall",
            tool="tool",
            passes=r"llama_index\.core\.tools\.function_tool:",
            arguments=lambda f: f.tool_input,
            from_output=_llama_output,
        ),
        Listing(f"{agent}._ensure_tools_are_async", lambda f: f.tools),
    ]


LLAMA_INDEX = Framework(
    {
        "llama_index.core.tools.function_tool": [
            Site(
                "FunctionTool.call FunctionTool.acall",
                "_fn _async_fn",
                injected=lambda f: (f.tool.ctx_param_name, *f.tool.partial_params),
                state=_llama_state,
            )
        ],
        "llama_index.core.agent.workflow.base_agent": _llama_agent("BaseWorkflowAgent"),
        "llama_index.core.agent.workflow.multi_agent_workflow": _llama_agent("AgentWorkflow"),
    },
    name=lambda tool: tool.metadata.get_name(),
    code="real_fn base_tool acall",
    exempt=r"llama_index\.core\.agent\.workflow\.multi_agent_workflow:handoff",
)

_ALL = (SMOLAGENTS, AGNO, DSPY, GOOGLE_GENAI, GOOGLE_ADK, CREWAI, STRANDS, LLAMA_INDEX)


def patches(module: ModuleType) -> list[Patch]:
    """The patches for one module of a framework."""
    return next(one for one in _ALL if module.__name__ in one.hooks).patches(module)
