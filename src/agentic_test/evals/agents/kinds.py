"""Tell what kind an agent is, and start a conversation with it."""

from types import FunctionType
from typing import Any

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.agents import named_inputs, stateful, stateless
from agentic_test.evals.agents.conversation import Conversation
from agentic_test.evals.agents.copies import classes_of
from agentic_test.evals.agents.functions import AsyncFunction, Function, is_async
from agentic_test.evals.agents.remote import Command, CommandAgent, Url

# By the package and name of a base class, so that no framework has to be imported.
_FRAMEWORKS: dict[tuple[str, str], type[Conversation]] = {
    ("pydantic_ai", "AbstractAgent"): stateless.PydanticAI,
    ("pydantic_ai", "Agent"): stateless.PydanticAI,
    ("langgraph", "Pregel"): stateless.LangGraph,
    ("agents", "Agent"): stateless.OpenAIAgents,
    ("smolagents", "MultiStepAgent"): stateful.Smolagents,
    ("agno", "Agent"): stateful.Agno,
    ("agno", "Team"): stateful.Agno,
    ("dspy", "Module"): named_inputs.DSPy,
    ("google", "Chat"): stateful.GenAIChat,
    ("google", "AsyncChat"): stateful.AsyncGenAIChat,
    ("google", "BaseAgent"): stateful.GoogleADK,
    ("google", "App"): stateful.GoogleADK,
    ("google", "Runner"): stateful.GoogleADK,
    ("crewai", "Agent"): named_inputs.CrewAIAgent,
    ("crewai", "Crew"): named_inputs.Crew,
    ("strands", "Agent"): stateful.Strands,
    ("llama_index", "BaseWorkflowAgent"): stateless.LlamaIndex,
    ("llama_index", "AgentWorkflow"): stateless.LlamaIndex,
}


def _framework_of(agent: Any) -> type[Conversation] | None:
    return next(filter(None, map(_FRAMEWORKS.get, classes_of(agent))), None)


def check_agent(agent: Any) -> None:
    """Raise TypeError unless this is a kind of agent that we can talk to."""
    is_url = isinstance(agent, str) and agent.startswith(("http://", "https://"))
    if not (is_url or callable(agent) or isinstance(agent, CommandAgent) or _framework_of(agent)):
        raise TypeError(
            "An agent is a function from a message to a reply, an HTTP URL, or an agent of one of "
            f"the frameworks in docs/frameworks.md, not {agent!r:.80}."
        )


def converse(agent: Any, run: AgentRun, deps: Any = None) -> Conversation:
    """Start a conversation with any kind of agent."""
    if isinstance(agent, FunctionType):
        return _with_function(agent, run, deps)
    check_agent(agent)
    if isinstance(agent, str):
        return Url(agent, run, deps)
    if isinstance(agent, CommandAgent):
        return Command(agent, run, deps)
    if framework := _framework_of(agent):
        return framework(agent, run, deps)
    return _with_function(agent, run, deps)


def _with_function(agent: Any, run: AgentRun, deps: Any) -> Conversation:
    if is_async(agent):
        return AsyncFunction(agent, run, deps)
    return Function(agent, run, deps)
