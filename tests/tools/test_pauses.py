"""A tool that waits for a person has not run, unless it did something first."""

import gc
import json
import logging
import sys
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.loopback import ask, messages_of

from agentic_test import EvalCheck, capture, load_trace, require, use_cassette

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
        if not ctx.tool_call_approved:
            raise getattr(ai, kind)(metadata={"amount": 5})
        REFUNDS.append(order)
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
    assert ["7"] * is_approval == REFUNDS


LEDGER = {}
BAN = EvalCheck.did_not_call_tool("refund", ran=True)


@dataclass
class Question:
    order: str


def look_up(order):
    REFUNDS.append("looked")
    return 5


def words(order):
    lines = [f"Refund {order.strip()!r}?"]
    fields = {"order": Question(order).order}
    lines.append(json.dumps(fields))
    fields["amount"] = 5
    text = " ".join(lines)
    text += fields.get("order").upper()
    logging.getLogger(__name__).warning("asking %s", text)
    print(text)
    if not order:
        LEDGER[order] = 1
        raise ValueError
    return text


def pay(order):
    REFUNDS.append(order)


def assign(order):
    LEDGER[order] = 5


def extend(order, paid=REFUNDS):
    paid += [order]


def write(order):
    Path("paid").write_text(order)


def ask_a_tool(order):
    return sys.modules[__name__].other_tool.invoke({"order": order})


@pytest.mark.parametrize(
    ("first", "act"),
    [
        (look_up, ""),
        (ask_a_tool, ""),
        (pay, "called list.append"),
        (assign, "changed a value in line"),
        (extend, "changed a value in line"),
        (write, "called pathlib"),
        (words, ""),
    ],
)
@pytest.mark.parametrize("framework", ["langgraph", "pydantic-ai"])
def test_what_a_tool_does_before_it_pauses(server, path, monkeypatch, framework, first, act):
    import pydantic_ai as ai
    from langchain_core.tools import tool
    from langgraph.types import interrupt
    from pydantic_ai.models.openai import OpenAIChatModel
    from support.pausing_agents import graph_with

    def refund(order: str) -> str:
        """Refund an order."""
        question = {"question": first(order)}
        if framework == "langgraph":
            return interrupt(question)
        raise ai.ApprovalRequired(metadata=question)

    def run():
        if framework == "langgraph":
            config = {"configurable": {"thread_id": "1"}}
            return graph_with(refund).invoke({"messages": [("user", "Refund 7")]}, config)
        kinds = [str, ai.DeferredToolRequests]
        return ai.Agent(OpenAIChatModel("gpt-4o"), tools=[refund], output_type=kinds).run_sync("7")

    monkeypatch.chdir(path.parent)
    monkeypatch.setitem(globals(), "other_tool", tool("other", description="Pay.")(pay))
    traces = []
    for mode in ("record", "replay"):
        tools = ["*", f"{__name__}:look_up"]
        with use_cassette(path, mode=mode, tools=tools) as cassette, capture() as captured:
            run()
        traces += [cassette.trace, captured]
    for trace in (*traces, load_trace(path)):
        assert trace.tool_calls[0].ran is (None if act else False), trace.tool_calls[0].before_pause
        assert len(trace.tool_calls) == 1 + (first in (look_up, ask_a_tool))
        if act:
            with pytest.raises(AssertionError, match=f"refund {act}.* before it paused"):
                require(trace, BAN)
        else:
            require(trace, BAN)
    assert sys.getprofile() is None


def recurse():
    return recurse()


def catch_recursion():
    try:
        recurse()
    except RecursionError:
        REFUNDS.append("unseen")


def cause_collections():
    return [{number} for number in range(3000)]


@pytest.mark.parametrize(("first", "ran"), [(catch_recursion, None), (cause_collections, False)])
def test_what_interrupts_the_watch_neither_hides_an_act_nor_counts_as_one(first, ran):
    from langgraph.types import interrupt
    from support.pausing_agents import graph_with

    def refund(order: str) -> str:
        """Refund an order."""
        first()
        return interrupt("May I?")

    config = {"configurable": {"thread_id": "1"}}
    gc.callbacks.insert(0, callback := UserDict().__setitem__)  # Any library's Python code will do.
    before = list(gc.callbacks)
    try:
        with capture() as trace:
            graph_with(refund).invoke({"messages": [("user", "Refund 7")]}, config)
        assert gc.callbacks == before
    finally:
        gc.callbacks.remove(callback)
    assert trace.tool_calls[0].ran is ran, trace.tool_calls[0].before_pause


def test_work_before_a_pause_is_done_twice(server):
    from langgraph.types import Command, interrupt
    from support.pausing_agents import graph_with

    def refund(order: str) -> str:
        """Refund an order."""
        pay(order)
        return interrupt("May I?")

    graph, config = graph_with(refund), {"configurable": {"thread_id": "1"}}
    with capture() as trace:
        graph.invoke({"messages": [("user", "Refund 7")]}, config)
        graph.invoke(Command(resume="yes"), config)
    require(trace, EvalCheck.called_tool("refund", ran=True), EvalCheck.tool_sequence(["refund"]))
    for once in (EvalCheck.called_tool("refund", times=1, ran=True), EvalCheck.no_repeated_calls()):
        with pytest.raises(AssertionError, match="before it paused"):
            require(trace, once)
