"""`tools=`: the same tests on a hand-written loop and on each framework."""

import asyncio
import json
import sqlite3
import sys
import threading
import time
import types
import uuid
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated

import httpx
import openai
import pytest
from pydantic import AnyUrl, BaseModel, Field, create_model
from support.agents import (
    FRAMEWORKS,
    by_hand,
    langgraph_of,
    script,
    with_openai_agents,
    with_pydantic_ai,
)
from support.calls import say
from support.command import command, write
from support.loopback import as_json, ask, messages_of

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    CassetteNotExhaustedError,
    EvalCase,
    EvalCheck,
    EvalSuite,
    capture,
    cassette_model,
    cassette_of,
    load_trace,
    mock_nodes,
    require,
    use_cassette,
)
from agentic_test.errors import CassetteWarning, FakeError, SettingsError

pytestmark = pytest.mark.usefixtures("keys")
RAN = []


@dataclass
class Ticket:
    id: uuid.UUID
    due: date
    cost: Decimal


def open_ticket(subject: str):
    RAN.append(subject)
    return Ticket(uuid.uuid4(), date(2031, 1, 2), Decimal("1.50"))


async def send_email(to: str):
    RAN.append(to)
    return {"sent": uuid.uuid4().hex, "to": to}


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    """A module that import paths can name. Tests add their tools to it."""
    RAN.clear()
    module = types.ModuleType("shop_tools")
    module.open_ticket, module.send_email = open_ticket, send_email
    monkeypatch.setitem(sys.modules, "shop_tools", module)
    return module


@pytest.fixture(params=[by_hand, *FRAMEWORKS])
def make(request):
    return request.param


@pytest.fixture
def entries(make):
    return ["shop_tools:open_ticket", "shop_tools:send_email"] if make is by_hand else "*"


def test_replay_answers_from_the_recording_and_runs_no_tool(make, entries, server, path):
    server.answer = script([ask("open_ticket", subject="lost")], [ask("send_email", "2", to="ann")])
    answers = []
    for _ in range(2):
        with use_cassette(path, tools=entries) as cassette:
            answers.append(make(open_ticket, send_email)("hi"))
        cassette.verify_exhausted()
        assert [call.ran for call in cassette.trace.tool_calls] == [True, True]
    assert (RAN, answers[0], len(server.requests)) == (["lost", "ann"], answers[1], 3)
    assert [call.ran for call in load_trace(path).tool_calls] == [True, True]
    assert 'tool open_ticket({"subject"' in command("cassette", "show", path).stdout


def test_without_the_option_tools_run_and_are_not_stored(make, server, path):
    def look_up(order: str):
        return RAN.append(order) or "shipped"

    server.answer = script([ask("look_up", order="7")])
    for _ in range(2):
        with use_cassette(path):
            make(look_up)("hi")
    assert (RAN, '"TOOL"' in path.read_text()) == (["7", "7"], False)


def test_equal_calls_side_by_side_each_keep_their_own_result(make, entries, server, path):
    server.answer = script([ask("open_ticket", str(n), subject="same") for n in range(6)])
    answers = set()
    for _ in range(4):
        with use_cassette(path, tools=entries):
            answers.add(make(open_ticket)("hi"))
    assert (len(answers), len(RAN)) == (1, 6)


def test_changed_arguments_are_a_mismatch_at_their_path(make, entries, server, path):
    server.answer = script([ask("open_ticket", subject="lost")])
    with use_cassette(path, tools=entries):
        make(open_ticket)("hi")
    path.write_text(path.read_text().replace('{"subject": "lost"}', '{"subject": "late"}'))
    with pytest.raises(CassetteMismatchError) as miss, use_cassette(path, tools=entries):
        make(open_ticket)("hi")
    assert (miss.value.path, miss.value.recorded, RAN) == ("$.subject", "late", ["lost"])


def test_update_never_mixes_effects_and_an_unused_result_is_noticed(make, entries, server, path):
    def run(mode, *subjects):
        server.answer = script([ask("open_ticket", s, subject=s) for s in subjects])
        with use_cassette(path, tools=entries, mode=mode):
            make(open_ticket)(" ".join(subjects))

    run("record", "a", "b")
    with pytest.raises(CassetteMismatchError, match="--rerun-tools"):
        run("update", "b", "c")
    run("update", "c", "b"), run("replay", "c", "b")
    assert sorted(RAN) == list("abbc")
    with use_cassette(path, tools=entries) as cassette:
        pass
    with pytest.raises(CassetteNotExhaustedError, match="4 of the 4"):
        cassette.verify_exhausted()


def test_arguments_and_results_are_redacted(make, entries, server, path):
    server.answer = script([ask("send_email", to="ann@shop.example")])
    with pytest.warns(UserWarning, match="Redaction changed"):
        for _ in range(2):
            with use_cassette(path, tools=entries, redact=lambda text: text.replace("ann@", "x@")):
                make(send_email)("hi")
    assert "ann@" not in path.read_text() and len(RAN) == 1


@pytest.mark.parametrize("make", [by_hand, *FRAMEWORKS[1:]])
def test_an_error_is_raised_again(make, shop, server, path):
    def get_order(order: str):
        RAN.append(order)
        raise KeyError(order)

    shop.get_order, server.answer, answers = get_order, script([ask("get_order", order="7")]), []
    for _ in range(2):
        with use_cassette(path, tools="shop_tools:get_order" if make is by_hand else "get_*"):
            answers.append(make(get_order)("hi"))
    assert (RAN, answers[0]) == (["7"], answers[1])


def test_model_retry_and_tool_return_still_work(server, path):
    from pydantic_ai import ModelRetry, RunContext, ToolReturn

    def get_order(ctx: RunContext, order: str):
        RAN.append(order)
        if order == "x":
            raise ModelRetry("Use digits.")
        return ToolReturn({"due": date(2031, 1, 2)}, metadata={"row": 1})

    server.answer = script([ask("get_order", order="x")], [ask("get_order", "2", order="7")])
    for _ in range(2):
        with use_cassette(path, tools="*"):
            answer = with_pydantic_ai(get_order)("hi")
    assert RAN == ["x", "7"] and "Use digits." in answer and "2031-01-02" in answer


@pytest.mark.parametrize("make", FRAMEWORKS)
def test_an_excluded_tool_still_runs(make, server, path):
    def search_docs(query: str):
        return RAN.append(query) or "nothing"

    server.answer = script([ask("search_docs", query="q"), ask("open_ticket", "2", subject="s")])
    for _ in range(2):
        with use_cassette(path, tools=["*", "!search_docs"]):
            make(search_docs, open_ticket)("hi")
    assert sorted(RAN) == ["q", "q", "s"]


def test_a_tool_out_of_reach_fails_the_recording_with_its_import_path(
    shop, server, path, monkeypatch
):
    monkeypatch.setattr(open_ticket, "__module__", "shop_tools")
    server.answer = script([ask("open_ticket", subject="lost")])
    with (
        pytest.raises(CassetteError, match=r'tools=\["shop_tools:open_ticket"\]'),
        use_cassette(path, tools="*"),
    ):
        by_hand(open_ticket)("hi")
    with use_cassette(path, tools=["*", "shop_tools:open_ticket"]):
        by_hand(open_ticket)("hi")


def test_output_tools_and_hand_offs_are_skipped(server, path):
    from agents import Agent, OpenAIResponsesModel, handoff
    from pydantic_ai import Agent as PydanticAgent

    class Answer(BaseModel):
        count: int

    server.answer = script([ask("final_result", count="many")], [ask("final_result", "2", count=1)])
    with use_cassette(path, tools="*"):
        assert (
            asyncio.run(PydanticAgent("openai-chat:m", output_type=Answer).run("hi")).output.count
            == 1
        )
    assert '"TOOL"' not in path.read_text()
    billing = Agent(name="billing", model=OpenAIResponsesModel("m", openai.AsyncOpenAI()))
    server.answer = script([ask("escalate")])
    with use_cassette(path, tools="*", mode="record"):
        with_openai_agents(handoffs=[handoff(billing, tool_name_override="escalate")])("hi")
    assert '"TOOL"' not in path.read_text()


def test_a_tool_is_known_by_the_name_that_the_model_uses(server, path):
    from pydantic_ai import Agent, FunctionToolset

    server.answer = script([ask("crm_open_ticket", subject="lost")])
    for _ in range(2):
        with use_cassette(path, tools="crm_*"):
            toolset = FunctionToolset([open_ticket]).prefixed("crm")
            asyncio.run(Agent("openai-chat:m", toolsets=[toolset]).run("hi"))
    assert RAN == ["lost"]


@pytest.mark.parametrize("make", FRAMEWORKS)
def test_a_tool_that_is_left_out_runs_and_one_that_embeds_does_not(make, server, path):
    prompt, steps = "Summarise.", script([ask("summarise")], [ask("search", "2")])
    echo, entries = server.answer, ["*", "!summarise"]
    server.answer = lambda request: steps(request) if b'"tools"' in request.data else echo(request)

    def summarise():
        thread = threading.Thread(target=say, args=(server, prompt))
        return thread.start() or thread.join() or "short"

    def search():
        return RAN.append("search") or str(
            openai.OpenAI().embeddings.create(model="m", input="q").data
        )

    for _ in range(2):
        with use_cassette(path, tools=entries) as cassette:
            make(summarise, search)("hi")
        cassette.verify_exhausted()
    assert (RAN, load_trace(path).steps) == (["search"], 4)
    assert "/embeddings" not in path.read_text()
    prompt = "Summarise in French."
    with pytest.raises(CassetteMismatchError, match="French"), use_cassette(path, tools=entries):
        make(summarise, search)("hi")


def test_a_named_function_is_replayed_whole_without_its_injected_arguments(shop, server, path):
    from agents import RunContextWrapper

    class Orders:
        def find(self, order, connection, ctx):
            return say(server, order), time.time_ns()

    shop.Orders, results = Orders, []
    for number in range(2):
        with use_cassette(path, tools="shop_tools:Orders.find") as cassette:
            context = RunContextWrapper({"run": number})
            results.append(Orders().find("7", sqlite3.connect(":memory:"), context))
        assert cassette.trace.steps == 0
    assert (results[0], len(server.requests)) == (results[1], 1)
    assert json.loads(path.read_text())["exchanges"][0]["request"]["json"] == {"order": "7"}


def test_langgraphs_state_commands_and_interrupts(server, path):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import InjectedToolCallId
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.prebuilt import InjectedState
    from langgraph.types import Command, interrupt

    def refund(
        order: str, state: Annotated[dict, InjectedState], id: Annotated[str, InjectedToolCallId]
    ):
        RAN.append(interrupt("Approve?"))
        return Command(update={"messages": [ToolMessage(uuid.uuid4().hex, tool_call_id=id)]})

    server.answer, config = script([ask("refund", order="7")]), {"configurable": {"thread_id": "1"}}
    for _ in range(2):
        with use_cassette(path, tools="*") as cassette:
            graph = langgraph_of(refund, checkpointer=InMemorySaver())
            assert graph.invoke({"messages": [("user", "hi")]}, config)["__interrupt__"]
            graph.invoke(Command(resume="yes"), config)
        cassette.verify_exhausted()
    assert RAN == ["yes"]


def test_a_result_that_cannot_be_stored_fails_the_recording(server, path):
    def connect():
        return sqlite3.connect(":memory:")

    server.answer = script([ask("connect")])
    with (
        pytest.raises(CassetteError, match=r'a sqlite3.Connection.*add "!connect"'),
        use_cassette(path, tools="*"),
    ):
        with_openai_agents(connect)("hi")


@pytest.mark.parametrize("by_name", [False, True])
def test_a_mock_wins_over_a_recording(by_name, make, entries, server, path):
    server.answer = script([ask("open_ticket", subject="lost")])
    with use_cassette(path, tools=entries):
        make(open_ticket)("hi")
    name = "open_ticket" if by_name and make is not by_hand else "shop_tools:open_ticket"
    for mode in ("update", "replay"):
        with (
            use_cassette(path, tools=entries, mode=mode) as cassette,
            mock_nodes({name: {"output": "mocked"}}) as nodes,
        ):
            assert make(open_ticket)("hi") == "mocked"
        cassette.verify_exhausted()
        assert [(run.input, run.mocked) for run in nodes.runs] == [({"subject": "lost"}, True)]
    assert RAN == ["lost"]


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (by_hand, "open_ticket", "ran without its mock"),
        (with_pydantic_ai, "open_tickt", "open_ticket"),
    ],
)
def test_a_mock_by_name_that_cannot_work_fails(make, name, message, server):
    server.answer = script([ask("open_ticket", subject="lost")])
    with pytest.raises(FakeError, match=message), mock_nodes({name: {"output": 1}}):
        make(open_ticket)("hi")


def test_the_nodes_inside_a_replayed_tool_still_count(server):
    def bill():
        return RAN.append("bill") or httpx.post(f"{server.url}/bills", json={"cents": 5}).text

    def run(mode, body):
        check = EvalCheck.custom(
            "it bills", lambda run: None if run.node_runs[0].input == {"cents": 5} else "no"
        )
        case = EvalCase.text("c", "hi", [check], mocks={"bills": {"status": 200, "body": body}})
        suite = EvalSuite("s", [case])
        return (
            suite.run(with_pydantic_ai(bill), cassettes="takes", tools="*", mode=mode)
            .trials[0]
            .outcome
        )

    write(
        "pyproject.toml", '[tool.agentic-test.nodes]\nbills = {type = "webhook", url = "*/bills"}'
    )
    server.answer = script([ask("bill")])
    runs = [("record", "a"), ("replay", "a"), ("replay", "b"), ("update", "b"), ("replay", "b")]
    assert [run(*pair) for pair in runs] == ["passed", "passed", "stale", "passed", "passed"]
    assert len(RAN) == 2


def test_a_call_that_was_denied_did_not_run(server, path):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool

    async def deny():
        tools = [Tool(open_ticket, requires_approval=True)]
        agent = Agent("openai-chat:m", tools=tools, output_type=[str, DeferredToolRequests])
        first, results = await agent.run("hi"), DeferredToolResults(approvals={"call_1": False})
        await agent.run(message_history=first.all_messages(), deferred_tool_results=results)

    server.answer = script([ask("open_ticket", subject="lost")])
    with use_cassette(path, tools="*") as cassette:
        asyncio.run(deny())
    require(
        cassette.trace,
        EvalCheck.called_tool("open_ticket"),
        EvalCheck.did_not_call_tool("open_ticket", ran=True),
    )
    with pytest.raises(AssertionError, match="asked for it, and it did not run"):
        require(cassette.trace, EvalCheck.called_tool("open_ticket", ran=True))


def test_whether_a_tool_ran_is_unknown_where_nothing_watches_it(server):
    server.answer = script([ask("open_ticket", subject="lost")])
    with capture() as trace:
        by_hand(open_ticket)("hi")
    assert trace.tool_calls[0].ran is None
    for check in (
        EvalCheck.called_tool("open_ticket", ran=True),
        ~EvalCheck.called_tool("open_ticket", ran=True),
    ):
        with pytest.raises(AssertionError, match="cannot see whether it ran"):
            require(trace, check)


def test_trials_side_by_side_each_replay_their_own_tools(make, entries, server):
    def answer(request):
        return script([ask("open_ticket", subject=messages_of(request)[0].text)])(request)

    server.answer = answer
    cases = [EvalCase.text(s, s, [EvalCheck.called_tool("open_ticket", ran=True)]) for s in "abcd"]
    for _ in range(2):
        report = EvalSuite("s", cases).run(
            make(open_ticket), cassettes="takes", tools=entries, concurrency=4
        )
        report.require_pass_rate(1)
    assert sorted(RAN) == list("abcd")


def test_a_models_own_cassette_takes_tools_too(server, path):
    for _ in range(2):
        client = cassette_model(path, live=openai.OpenAI, tools="shop_tools:open_ticket")
        client.responses.create(model="m", input=str(open_ticket("lost")))
        cassette_of(client).close()
    assert RAN == ["lost"]


@pytest.mark.parametrize("entry", [True, [""], [1], "time:time"])
def test_a_wrong_entry_is_named(entry, path):
    with pytest.raises(CassetteError, match="tools: "), use_cassette(path, tools=entry):
        pass


def test_a_result_that_rests_on_a_providers_outage_is_not_kept(server, path):
    def search():
        return httpx.post(f"{server.url}/v1/embeddings", json={"input": "q"}).status_code

    steps = script([ask("search")])
    server.answer = lambda request: as_json({}, 503) if "embed" in request.url else steps(request)
    report = EvalSuite("s", [EvalCase.text("c", "hi", [EvalCheck.succeeded()])]).run(
        with_pydantic_ai(search), cassettes="takes", tools="*"
    )
    assert report.trials[0].outcome == "error"


class Letter:
    def __init__(self, to):
        self.to = to


class Draft(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    to: list[str] = Field(default_factory=list)


def draft_to(name):
    draft = Draft()
    draft.to.append(name)
    return draft


@pytest.mark.parametrize(
    "argument",
    [
        lambda name: {"to": name, "lock": threading.Lock()},
        lambda name: [threading.Lock(), name],
        lambda name: AnyUrl(f"https://shop.example/{name}"),
        lambda name: {1: name},
        Letter,
        draft_to,
    ],
)
def test_a_change_counts_wherever_it_is_in_an_argument(argument, path):
    for _ in range(2):
        with use_cassette(path, tools="shop_tools:open_ticket"):
            open_ticket(argument("ann"))
    assert len(RAN) == 1
    with (
        pytest.raises(CassetteMismatchError, match="bob"),
        use_cassette(path, tools="shop_tools:open_ticket"),
    ):
        open_ticket(argument("bob"))


@pytest.mark.parametrize(
    "wrap", [lambda key: {"api_key": key.encode()}, lambda k: {"api_key": k, 1: 2}]
)
def test_a_credential_in_a_typed_result_is_not_stored(wrap, shop, path):
    shop.login = login = lambda: wrap("k3y0a1b2c3d4e5f6")
    with use_cassette(path, tools="shop_tools:login"):
        login()
    assert "k3y0" not in path.read_text()


def test_a_tool_out_of_reach_fails_a_replay_too(server, path):
    def notify():
        return "sent"

    server.answer = script([ask("notify")])
    with use_cassette(path):
        by_hand(notify)("hi")
    with pytest.raises(CassetteError, match=":notify"), use_cassette(path, tools="*"):
        by_hand(notify)("hi")


@pytest.mark.parametrize("entry", ["shop_tools.open_ticket", "my-shop/tools.py:open_ticket"])
def test_a_misspelt_import_path_is_refused(entry, path):
    with pytest.raises(SettingsError, match="tools: "), use_cassette(path, tools=entry):
        pass


def test_a_misspelt_name_is_a_warning(server, path):
    server.answer = script([ask("open_ticket", subject="lost")])
    warning = pytest.warns(CassetteWarning, match='Did you mean "open_ticket"')
    with warning, use_cassette(path, tools="open_tickte"):
        with_pydantic_ai(open_ticket)("hi")


def test_update_runs_a_tool_whose_result_has_a_new_field(shop, path):
    shop.read = read = lambda: shop.Page()
    for fields, mode in (({}, "record"), ({"size": (int, 7)}, "update")):
        shop.Page = create_model("Page", __module__="shop_tools", **fields)
        with use_cassette(path, tools="shop_tools:read", mode=mode):
            read()
    assert '"size": 7' in path.read_text()


def test_a_paused_tool_gets_the_answer_of_this_run(server, path):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command, interrupt

    def approve():
        return interrupt("May I?")

    def run(answer):
        graph = langgraph_of(approve, checkpointer=InMemorySaver())
        with use_cassette(path, tools="*"):
            for given in ({"messages": [("user", "hi")]}, Command(resume=answer)):
                graph.invoke(given, {"configurable": {"thread_id": "1"}})

    server.answer = script([ask("approve")])
    run("yes")
    run("yes")
    with pytest.raises(CassetteMismatchError, match="resumed with"):
        run("no")


@pytest.mark.parametrize("make", [with_pydantic_ai, with_openai_agents])
def test_a_call_with_arguments_that_the_framework_refuses_did_not_run(make, server, path):
    server.answer = script([ask("open_ticket", wrong=1)])
    for _ in range(2):
        with use_cassette(path, tools="*") as cassette:
            make(open_ticket)("hi")
        assert cassette.trace.tool_calls[0].ran is False
