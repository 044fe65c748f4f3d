"""The one place that builds each framework's agent, with scripted models that speak their ways.

The agents find the loopback server in the environment. Their default tool is `get_order`.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from support.loopback import ask

PROMPT, ANSWER, FACT = "You answer questions about orders.", "It is with DHL.", "DHL depot 7"
lookups = []


def get_order(order: str) -> str:
    """Look up an order.

    Args:
        order: Its number.
    """
    lookups.append(order)
    return f"Order {order} is at {FACT}."


def _url():
    return os.environ["OPENAI_BASE_URL"]


def smolagents(kind="CodeAgent", tools=(get_order,), **options):
    import smolagents as sdk

    model = sdk.OpenAIServerModel("gpt-4o", api_base=_url(), client_kwargs={"max_retries": 0})
    tools = [one if isinstance(one, sdk.Tool) else sdk.tool(one) for one in tools]
    return getattr(sdk, kind)(tools, model, verbosity_level=-1, **options)


def agno(confirm=False, tools=None, **options):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat
    from agno.tools import tool

    tools = [tool(requires_confirmation=confirm)(get_order)] if tools is None else tools
    options.setdefault("add_history_to_context", True)
    return Agent(name="Desk", model=OpenAIChat("gpt-4o"), tools=tools, telemetry=False, **options)


def agno_team():
    from agno.models.openai import OpenAIChat
    from agno.team import Team

    options = {"tools": [get_order], "telemetry": False, "add_history_to_context": True}
    return Team(members=[agno()], model=OpenAIChat("gpt-4o"), **options)


def with_lm(module):
    import dspy

    module.set_lm(dspy.LM("openai/gpt-4o", api_base=_url(), cache=False, num_retries=0))
    return module


def dspy_react(**options):
    import dspy

    class Support(dspy.Signature):
        question: str = dspy.InputField()
        photo: dspy.Image | None = dspy.InputField(default=None)
        answer: str = dspy.OutputField()

    return with_lm(dspy.ReAct(Support, [get_order], **options))


def genai(is_async=False, **config):
    from google.genai import Client

    client = Client()
    chats = client.aio.chats if is_async else client.chats
    chat = chats.create(model="gemini-2.5-flash", config={"tools": [get_order], **config})
    chat.client = client  # A client that is collected closes its connections.
    return chat


def adk(confirm=False, instruction=PROMPT, tools=None, **options):
    from google.adk.agents import LlmAgent
    from google.adk.tools import FunctionTool

    tools = [FunctionTool(get_order, require_confirmation=confirm)] if tools is None else tools
    return LlmAgent(
        name="desk", model="gemini-2.5-flash", instruction=instruction, tools=tools, **options
    )


def adk_app():
    from google.adk.apps import App

    return App(name="shop", root_agent=adk())


def adk_runner():
    from google.adk.runners import InMemoryRunner

    return InMemoryRunner(adk(), app_name="shop")


def crewai(goal=PROMPT, tools=(get_order,), stream=False):
    from crewai import LLM, Agent
    from crewai.tools import BaseTool, tool

    model = LLM(model="openai/gpt-4o", base_url=_url(), stream=stream)
    tools = [one if isinstance(one, BaseTool) else tool(one) for one in tools]
    return Agent(role="Desk", goal=goal, backstory="Kind.", llm=model, tools=tools)


def crew(description="{question}", agent=None, **options):
    from crewai import Crew, Task

    agent = agent or crewai()
    task = Task(description=description, expected_output="A sentence.", agent=agent, **options)
    return Crew(agents=[agent], tasks=[task])


def strands(confirm=False, tools=(get_order,), stream=True, **options):
    from strands import Agent, tool
    from strands.hooks import BeforeToolCallEvent
    from strands.models import BedrockModel
    from strands.types.tools import AgentTool

    def wait_for_approval(event: BeforeToolCallEvent):
        if not event.interrupt("approval", reason="get_order"):
            event.cancel_tool = "Denied."

    model = BedrockModel(model_id="amazon.nova-lite-v1:0", streaming=stream)
    tools = [one if isinstance(one, AgentTool) else tool(one) for one in tools]
    hooks = [wait_for_approval] * confirm
    return Agent(model, tools=tools, hooks=hooks, callback_handler=None, **options)


def llama_index(kind="FunctionAgent", tools=(get_order,), **options):
    from llama_index.core.agent import workflow
    from llama_index.llms.openai import OpenAI

    model = OpenAI(model="gpt-4o", api_base=_url(), max_retries=0)
    return getattr(workflow, kind)(llm=model, tools=list(tools), **options)


def llama_workflow():
    from llama_index.core.agent.workflow import AgentWorkflow

    return AgentWorkflow([llama_index()])


class Kind(NamedTuple):
    """`calls` and `answers` are what the model says to call the tool, and to end the turn."""

    module: str
    make: Callable
    calls: object = ask("get_order", order="1042")
    answers: object = ANSWER

    def model(self, request):
        body = request.body.to_bytes().decode()
        return self.calls if "1042" in body and FACT not in body else self.answers


KINDS = {
    "smolagents-code": Kind(
        "smolagents",
        smolagents,
        "Thought: Look.\n<code>\nprint(get_order(order='1042'))\n</code>",
        f"Thought: Done.\n<code>\nfinal_answer({ANSWER!r})\n</code>",
    ),
    "smolagents-tools": Kind(
        "smolagents",
        lambda: smolagents("ToolCallingAgent"),
        answers=ask("final_answer", id="call_2", answer=ANSWER),
    ),
    "agno": Kind("agno", agno),
    "agno-team": Kind("agno", agno_team),
    "dspy": Kind("dspy", dspy_react, answers=ask("submit", id="call_2", answer=ANSWER)),
    "genai": Kind("google.genai", genai),
    "genai-async": Kind("google.genai", lambda: genai(is_async=True)),
    "adk": Kind("google.adk", adk),
    "adk-app": Kind("google.adk", adk_app),
    "adk-runner": Kind("google.adk", adk_runner),
    "crewai": Kind("crewai", crewai),
    "crewai-crew": Kind("crewai", crew),
    "strands": Kind("strands", strands),
    "llama": Kind("llama_index.llms.openai", llama_index),
    "llama-workflow": Kind("llama_index.llms.openai", llama_workflow),
    "llama-react": Kind(
        "llama_index.llms.openai",
        lambda: llama_index("ReActAgent"),
        'Thought: Look.\nAction: get_order\nAction Input: {"order": "1042"}',
        f"Thought: I can answer.\nAnswer: {ANSWER}",
    ),
}
