"""Tell what kind an agent is, and start a conversation with it."""

from typing import Any

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.agents import dspy_module, frameworks, resumable
from agentic_test.evals.agents.conversation import Conversation
from agentic_test.evals.agents.copies import classes_of
from agentic_test.evals.agents.functions import WithAsyncFunction, WithFunction, is_async
from agentic_test.evals.agents.remote import CommandAgent, OverHttp, WithCommand

# By the package and name of a base class, so that no framework has to be imported.
_FRAMEWORKS: dict[tuple[str, str], type[Conversation]] = {
    ("pydantic_ai", "AbstractAgent"): resumable.PydanticAI,
    ("pydantic_ai", "Agent"): resumable.PydanticAI,
    ("langgraph", "Pregel"): resumable.LangGraph,
    ("agents", "Agent"): resumable.OpenAIAgents,
    ("smolagents", "MultiStepAgent"): frameworks.Smolagents,
    ("agno", "Agent"): frameworks.Agno,
    ("agno", "Team"): frameworks.Agno,
    ("dspy", "Module"): dspy_module.DSPy,
    ("google", "Chat"): frameworks.GenAIChat,
    ("google", "AsyncChat"): frameworks.AsyncGenAIChat,
    ("google", "BaseAgent"): frameworks.GoogleADK,
    ("google", "App"): frameworks.GoogleADK,
    ("google", "Runner"): frameworks.GoogleADK,
    ("crewai", "Agent"): frameworks.CrewAIAgent,
    ("crewai", "Crew"): frameworks.Crew,
    ("strands", "Agent"): frameworks.Strands,
    ("llama_index", "BaseWorkflowAgent"): frameworks.LlamaIndex,
    ("llama_index", "AgentWorkflow"): frameworks.LlamaIndex,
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
    check_agent(agent)
    if isinstance(agent, str):
        return OverHttp(agent, run, deps)
    if isinstance(agent, CommandAgent):
        return WithCommand(agent, run, deps)
    if framework := _framework_of(agent):
        return framework(agent, run, deps)
    if is_async(agent):
        return WithAsyncFunction(agent, run, deps)
    return WithFunction(agent, run, deps)
