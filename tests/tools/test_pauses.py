"""A tool that waits for a person has not run, whether it is live or replayed."""

import pytest
from support.loopback import ask, messages_of

from agentic_test import use_cassette

pytestmark = pytest.mark.slow

REFUNDS = []


@pytest.fixture(autouse=True)
def model(server, keys):
    def answer(request):
        if any(message.results for message in messages_of(request)):
            return "Done."
        return ask("refund", order="7")

    server.answer = answer
    REFUNDS.clear()


def ran(cassette):
    return [call.ran for call in cassette.trace.tool_calls]


def refund(order: str) -> str:
    """Refund an order."""
    from langgraph.types import interrupt

    REFUNDS.append(interrupt("May I?"))
    return "refunded"


@pytest.mark.parametrize("entry", ["*", f"{__name__}:refund"])
def test_langgraphs_interrupt(server, path, entry):
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.prebuilt import create_react_agent
    from langgraph.types import Command

    config = {"configurable": {"thread_id": "1"}}
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, tools=[entry]) as cassette:
            model = ChatOpenAI(model="gpt-4o", base_url=f"{server.url}/v1")
            graph = create_react_agent(model, [refund], checkpointer=InMemorySaver())
            paused = graph.invoke({"messages": [("user", "Refund 7")]}, config)
            assert (paused["__interrupt__"][0].value, ran(cassette)) == ("May I?", [False])
            graph.invoke(Command(resume="yes"), config)
            assert ran(cassette) == [True]
        cassette.verify_exhausted()
    assert REFUNDS == ["yes"]


@pytest.mark.parametrize("kind", ["ApprovalRequired", "CallDeferred"])
def test_pydantic_ais_deferred_tools(server, path, kind):
    import pydantic_ai as ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def refund(ctx: ai.RunContext, order: str) -> str:
        REFUNDS.append(ctx.tool_call_approved)
        if not ctx.tool_call_approved:
            raise getattr(ai, kind)(metadata={"amount": 5})
        return "refunded"

    is_approval = kind == "ApprovalRequired"
    answer = {"approvals": {"call_1": True}} if is_approval else {"calls": {"call_1": "by hand"}}
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, tools=["*"]) as cassette:
            model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(f"{server.url}/v1"))
            agent = ai.Agent(model, tools=[refund], output_type=[str, ai.DeferredToolRequests])
            paused = agent.run_sync("Refund 7")
            assert (paused.output.metadata, ran(cassette)) == ({"call_1": {"amount": 5}}, [False])
            results = ai.DeferredToolResults(**answer)
            agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=results)
            assert ran(cassette) == [is_approval]
        cassette.verify_exhausted()
    assert ([False, True] if is_approval else [False]) == REFUNDS
