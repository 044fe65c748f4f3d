"""A run of a watched tool is a tool call, however it came about, and it counts once."""

import asyncio
import json
import sys
import threading
import types
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.agents import FRAMEWORKS, by_hand, script
from support.calls import say
from support.command import ROOT, command, report, write
from support.loopback import ask

from agentic_test import EvalCheck, capture, load_trace, mock_nodes, require, use_cassette
from agentic_test.api.reading import read_file
from agentic_test.reports.cassette_diff import behaviour_changes
from agentic_test.reports.cassettes import show

pytestmark = pytest.mark.usefixtures("keys")
RAN = []


def refund(order: str, amount: int = 5):
    RAN.append(order)
    if order == "bad" or (order == "flaky" and len(RAN) == 1):
        raise ValueError("no such order")
    return {"refunded": amount}


def take_back(order: str):
    return refund(order, 7)


def take_back_in_thread(order: str):
    thread = threading.Thread(target=refund, args=(order, 7))
    thread.start()
    thread.join()


def pay_back(order: str, amount: int = 5):
    return refund(order, amount)


def dispatch(name, arguments):
    return refund(**arguments)


def log_in(user, password):
    return {"api_key": "sk-" + "a1B2c3D4" * 5}


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    RAN.clear()
    monkeypatch.setitem(sys.modules, "shop", module := types.ModuleType("shop"))
    vars(module).update({k: v for k, v in globals().items() if isinstance(v, types.FunctionType)})


def facts(trace):
    return [(c.name, c.arguments, c.result, c.is_error, c.ran, c.step) for c in trace.tool_calls]


def traces(path, tools, work):
    """The traces of a live run and of its replay, in a cassette and a capture, and the file's."""
    found = []
    for mode in ("record", "replay"):
        RAN.clear()
        with use_cassette(path, mode=mode, tools=tools) as cassette, capture() as captured:
            work()
        found += [cassette.trace, captured]
    assert not RAN
    return [*found, load_trace(path)]


def test_a_tool_that_code_calls_is_in_every_trace(server, path):
    def work():
        refund("0")
        say(server, "a")
        refund("1", amount=9)
        with suppress(ValueError):
            refund("bad")
        say(server, "b")

    for trace in (found := traces(path, ["shop:refund"], work)):
        assert facts(trace) == [
            ("refund", {"order": "0", "amount": 5}, {"refunded": 5}, False, True, 0),
            ("refund", {"order": "1", "amount": 9}, {"refunded": 9}, False, True, 1),
            ("refund", {"order": "bad", "amount": 5}, "ValueError: no such order", True, True, 1),
        ]
        require(trace, EvalCheck.called_tool("refund", where={"amount": 9}, times=1, ran=True))
        with pytest.raises(AssertionError, match="refund"):
            require(trace, EvalCheck.did_not_call_tool("refund"))
    assert [t.tool_calls[0].answered_by for t in found[:4]] == [None, None, *["recording"] * 2]
    assert "3 tool calls" in show(read_file(path))
    assert behaviour_changes(None, read_file(path))["tools"][-1].endswith('"bad"}) failed')


@pytest.mark.parametrize("outer", [take_back, take_back_in_thread])
def test_a_tool_inside_one_that_is_replayed_whole_still_counts(server, path, outer):
    server.answer, name = script([ask(outer.__name__, order="1")]), outer.__name__
    for trace in traces(path, [f"shop:{name}", "shop:refund"], lambda: by_hand(outer)("a")):
        assert [(c.name, c.asked) for c in trace.tool_calls] == [(name, True), ("refund", False)]
        assert trace.tool_calls[1].is_nested
        assert facts(trace)[1][1:3] == ({"order": "1", "amount": 7}, {"refunded": 7})
    assert '  tool refund({"amount": 7, "order": "1"})' in show(read_file(path))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("tools", [["*"], ["shop:refund"], ["*", "shop:refund"]])
def test_a_framework_and_its_function_are_one_call(server, path, framework, tools):
    server.answer = script([ask("refund", order="1"), ask("refund", "call_2", order="2")])
    for trace in traces(path, tools, lambda: framework(refund)("a")):
        assert [(call.asked, call.ran) for call in trace.tool_calls] == [(True, True)] * 2


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_ran_is_known_with_no_tools_set(server, path, framework):
    server.answer = script([ask("refund", order="1")])
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode) as cassette:
            framework(refund)("a")
        require(cassette.trace, EvalCheck.called_tool("refund", times=1, ran=True))


def test_a_function_that_does_the_work_is_the_same_call_by_another_name(server, path):
    server.answer = script([ask("pay_back", order="1")])
    for trace in traces(path, ["shop:refund"], lambda: by_hand(pay_back)("a")):
        with pytest.raises(AssertionError, match="it used pay_back"):
            require(trace, EvalCheck.only_tools(["refund"]))
        assert [(call.name, call.aliases) for call in trace.tool_calls] == [
            ("pay_back", ("refund",))
        ]
        with pytest.raises(AssertionError):
            require(trace, EvalCheck.did_not_call_tool("refund"))


def test_two_tools_with_equal_arguments_are_two_calls(server, path):
    server.answer = script([ask("pay_back", order="1")])
    for trace in traces(path, ["shop:pay_back", "shop:refund"], lambda: by_hand(pay_back)("a")):
        require(trace, EvalCheck.tool_sequence(["pay_back", "refund"]))
        for allowed in ("pay_back", "refund"):
            with pytest.raises(AssertionError, match="it used"):
                require(trace, EvalCheck.only_tools([allowed]))


def test_a_dispatcher_is_no_call_of_its_own(server, path):
    def work():
        say(server, "a")
        dispatch("refund", {"order": "1"})

    for trace in traces(path, ["shop:dispatch", "shop:refund"], work):
        assert [call.name for call in trace.tool_calls] == ["refund"]


@pytest.mark.parametrize("order", ["flaky", "1"])
def test_each_run_counts_even_after_an_error(server, path, order):
    def twice(order):
        with suppress(ValueError):
            refund(order)
        return refund(order)

    twice.__name__, server.answer = "refund", script([ask("refund", order=order)])
    for trace in traces(path, ["shop:refund"], lambda: by_hand(twice)("a")):
        assert [call.is_error for call in trace.tool_calls] == [False, order == "flaky"]
        for check in (EvalCheck.called_tool("refund", times=1), EvalCheck.no_repeated_calls()):
            with pytest.raises(AssertionError):
                require(trace, check)


def test_secrets_are_redacted_as_in_the_file(server, path):
    def outer():
        log_in("ann", "correct-horse-battery")

    sys.modules["shop"].outer = outer
    with use_cassette(path, mode="record", tools=["shop:outer", "shop:log_in"]) as cassette:
        say(server, "a")
        outer()
    assert facts(cassette.trace) == facts(load_trace(path)) == facts(cassette.trace.snapshot())
    for text in (path.read_text(), repr(cassette.trace.tool_calls)):
        assert "ann" in text and "horse" not in text and "a1B2" not in text


def test_a_mocked_function_counts(server):
    with capture() as trace, mock_nodes({"shop:refund": {"output": "ok"}}):
        say(server, "a")
        refund("1")
    assert [(c.name, c.result, c.answered_by) for c in trace.tool_calls] == [
        ("refund", "ok", "mock")
    ]


def test_a_call_belongs_to_the_part_in_which_it_ran(server, path):
    import openai

    def step():
        server.answer = lambda _: ask("refund", order="1")
        openai.OpenAI().chat.completions.create(model="m", messages=[])

    with use_cassette(path, mode="record", tools=["shop:refund"]) as cassette:
        trace = cassette.trace
        start = trace.mark()
        step()
        paused = trace.mark()
        assert not trace.since(paused).tool_calls
        refund("1")
        refund("2")
        done = trace.mark()
        step()
    part = trace.since(paused, done)
    assert [(call.asked, call.ran) for call in part.tool_calls] == [(True, True), (False, True)]
    assert (part.steps, trace.since(start).steps, len(trace.since(start).tool_calls)) == (0, 2, 3)
    assert [call.ran for call in trace.since(done).tool_calls] == [False]


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(["say", "refund", "take_back", "pay_back", "dispatch"]), max_size=6)
)
def test_live_replay_and_file_agree(server, path, actions):
    def work():
        say(server, "first")
        for number, action in enumerate(actions):
            if action == "say":
                say(server, str(number))
            elif action == "dispatch":
                dispatch("refund", {"order": str(number)})
            else:
                globals()[action](str(number))

    tools = [f"shop:{name}" for name in ("refund", "take_back", "pay_back", "dispatch")]
    first, *others = traces(path, tools, work)
    assert all(facts(other) == facts(first) for other in others)
    refunds = [call for call in first.tool_calls if "refund" in (call.name, *call.aliases)]
    assert len(refunds) == len(actions) - actions.count("say")


BOT = """
import openai
def issue_refund(order): return {"id": "r-17"}
def reply(message):
    said = openai.OpenAI().chat.completions.create(
        model="m", messages=[{"role": "user", "content": "You have issue_refund(order)."}]
    ).choices[0].message.content
    return str(eval(said))
"""
WATCHED = 'tools = ["bot:issue_refund"]'
NODE = 'nodes.pay = {type = "%s", target = "bot:issue_refund"}'


def run_eval(server, setting, code, bot=BOT, **test):
    server.answer = lambda _: "issue_refund('1')"
    write("pyproject.toml", f'[tool.agentic-test]\nagent = "bot:reply"\n{setting}')
    write("bot.py", bot)
    write("evals/a.json", {"tests": [{"name": "a", "message": "Hi", **test}]})
    return json.dumps(report("run", "--format", "json", code=code))


@pytest.mark.parametrize(
    ("setting", "expect", "reason"),
    [
        (WATCHED, {"no_tools": ["refund"]}, "was used"),
        (WATCHED, {"tool_sequence": []}, "the tools called were issue_refund"),
        (WATCHED, {"valid_tool_arguments": True}, "no request has a schema"),
        (WATCHED, {"did_not_call_tool": {"name": "issue_refund", "where": {"order": "1"}}}, "1 t"),
        (NODE % "tool", {"did_not_call_tool": "pay"}, "the tools called were issue_refund"),
        (NODE % "function", {"did_not_call_tool": "pay"}, "it is no tool"),
        ("", {"did_not_call_tool": "issue_refund"}, "nothing watches that tool"),
        ("", {"no_tools": ["refund"]}, "nothing watches that tool"),
        ("", {"only_tools": []}, "nothing watches that tool"),
        ("", {"tool_sequence": []}, "nothing watches that tool"),
        ("", {"no_repeated_calls": True}, "nothing watches that tool"),
    ],
)
def test_checks_fail_for_a_tool_that_ran_in_code(server, setting, expect, reason):
    assert reason in run_eval(server, setting, 1, expect=expect)


def test_checks_and_the_report_see_it(server):
    expect = {"tool_sequence": ["issue_refund"], "retrieved": {"ids": ["r-17"]}}
    for _ in ("record", "replay"):
        assert '"id": "issue_refund"' in run_eval(server, WATCHED, 0, expect=expect)
    assert len(server.requests) == 1
    (take,) = Path("cassettes").glob("*/*/*.json")
    assert "1 tool call" in command("cassette", "show", take).stdout


def test_a_ban_does_not_pass_on_a_take_that_did_not_watch_the_inner_tool(server):
    outer = "def handle(order): return issue_refund(order)\n"
    bot = BOT.replace("eval(said)", "handle('1')") + outer
    settings, ban = 'tools = ["bot:handle"%s]', {"did_not_call_tool": "issue_refund"}
    run_eval(server, settings % "", 0, bot, expect={"called_tool": "handle"})
    both = settings % ', "bot:issue_refund"'
    for expect in (ban, {"only_tools": ["handle"]}, {"tool_sequence": ["handle"]}):
        assert "Record it again" in run_eval(server, both, 1, bot, expect=expect)


def test_a_node_may_be_given_a_value_that_holds_itself(server):
    (cycle := []).append(cycle)
    with capture() as trace, mock_nodes({"shop:refund": {"output": "ok"}}):
        refund(cycle)
    assert trace.tool_calls[0].arguments == {"order": "[[...]]", "amount": 5}


def test_a_node_of_another_type_is_no_tool(server):
    run_eval(server, NODE % "function", 0, expect={"tool_sequence": []})


def test_real_tools_refuses_it(server):
    assert "has no mock" in run_eval(server, WATCHED, 1, expect={"succeeded": True}, realTools=[])


def test_a_tool_that_a_check_calls_is_not_the_agents(server, path):
    looks = EvalCheck.custom("it is refunded", lambda run: refund("1") and None)
    with use_cassette(path, mode="record", tools=["shop:refund"]) as cassette:
        say(server, "a")
        require(cassette.trace, looks)
    assert cassette.trace.tool_calls == load_trace(path).tool_calls == []


@pytest.mark.slow
def test_a_tool_of_an_mcp_server_counts(server, path):
    from mcp import Client, StdioServerParameters

    async def call():
        program = [str(ROOT / "tests/support/mcp_server.py")]
        async with Client(StdioServerParameters(command=sys.executable, args=program)) as client:
            await client.call_tool("get_order", {"order": "1"})
            await client.call_tool("get_order", {"order": "0"})

    found = []
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, mcp=True) as cassette:
            say(server, "a")
            asyncio.run(call())
        found.append(facts(cassette.trace))
    assert found == [facts(load_trace(path))] * 2
    good, bad = cassette.trace.tool_calls
    assert (good.result["order"], good.is_error, bad.is_error) == ("1", False, True)
