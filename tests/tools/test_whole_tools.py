"""A chosen tool is recorded whole, and never runs in replay."""

import asyncio
import importlib
import importlib.util
import json
import subprocess
import sys
import threading
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

import httpx
import openai
import pytest
from support.agents import FRAMEWORKS, by_hand, langgraph_of, script
from support.calls import say
from support.command import write
from support.loopback import as_json, ask, messages_of

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    EvalCase,
    EvalCheck,
    EvalSuite,
    mock_nodes,
    use_cassette,
)

pytestmark = pytest.mark.usefixtures("keys")
RAN = []


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    """A module that import paths can name. Tests add their tools to it."""
    RAN.clear()
    monkeypatch.setitem(sys.modules, "shop_tools", module := types.ModuleType("shop_tools"))
    return module


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Write a module and import it."""
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def load(name, source):
        write(tmp_path / f"{name}.py", source)
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        module.RAN = RAN
        return module

    yield load
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def as_older_recording(path, *added):
    contents = json.loads(path.read_text())
    for exchange in contents["exchanges"]:
        if exchange["request"]["method"] == "TOOL":
            del exchange["response"]["json"]["source"]
            for name in added:
                exchange["request"]["json"].pop(name, None)
    path.write_text(json.dumps(contents))


# A person's answer.


@pytest.mark.parametrize("entry", ["*", "shop_tools:refund"])
def test_an_approval_counts_with_what_it_carries(entry, shop, server, path):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext, Tool

    def refund(ctx: RunContext, order: str):
        return RAN.append(order) or ctx.tool_call_metadata["amount"]

    async def run(amount):
        tools = [Tool(refund, requires_approval=True)]
        agent = Agent("openai-chat:m", tools=tools, output_type=[str, DeferredToolRequests])
        results = DeferredToolResults(
            approvals={"call_1": True}, metadata={"call_1": {"amount": amount}}
        )
        with use_cassette(path, tools=entry):
            history = (await agent.run("hi")).all_messages()
            return (await agent.run(message_history=history, deferred_tool_results=results)).output

    shop.refund, server.answer = refund, script([ask("refund", order="7")])
    assert [asyncio.run(run(10)), asyncio.run(run(10))] == ["10", "10"]
    with pytest.raises(CassetteMismatchError, match="approved with"):
        asyncio.run(run(9000))
    as_older_recording(path, "(approved with)")
    assert (asyncio.run(run(10)), RAN) == ("10", ["7"])


@pytest.mark.parametrize("entry", ["*", "shop_tools:refund"])
def test_a_tool_that_pauses_twice_does_not_run_in_replay(entry, shop, server, path):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command, interrupt

    def refund():
        RAN.append("reserved")
        return f"{interrupt('May I?')} {interrupt({'how': 'much'})}"

    def run(amount):
        graph = langgraph_of(refund, checkpointer=InMemorySaver())
        config = {"configurable": {"thread_id": "1"}}
        with use_cassette(path, tools=entry) as cassette:
            first = graph.invoke({"messages": [("user", "hi")]}, config)["__interrupt__"][0]
            second = graph.invoke(Command(resume={first.id: "yes"}), config)["__interrupt__"][0]
            last = graph.invoke(Command(resume=amount), config)["messages"][-1]
        cassette.verify_exhausted()
        return first.value, second.value, last.content

    shop.refund, server.answer = refund, script([ask("refund")])
    assert run(5) == run(5) == ("May I?", {"how": "much"}, "yes 5")
    with pytest.raises(CassetteMismatchError, match="resumed with"):
        run(6)
    assert len(RAN) == 3


# Two tools of one name.

SEND = "def send(to: str):\n    RAN.append(__name__)\n    return __name__\n"


@pytest.mark.parametrize("by_glob", [False, True])
def test_tools_of_one_name_stay_apart(by_glob, load, path):
    from langchain_core.tools import tool

    modules = {name: load(name, SEND) for name in ("by_mail", "by_sms")}
    entries = [f"{name}:send" for name in modules]

    def run(mode, *names):
        with use_cassette(path, tools="*" if by_glob else entries, mode=mode):
            tools = [tool(modules[name].send, description="Send.") for name in names]
            return tuple(one.invoke({"to": "ann"}) for one in tools)

    run("record", "by_mail")
    with pytest.raises(CassetteMismatchError, match="by_sms:send"):
        run("replay", "by_sms")
    run("record", "by_mail", "by_sms")
    assert (run("replay", "by_sms", "by_mail"), len(RAN)) == (("by_sms", "by_mail"), 3)


def test_a_function_that_has_moved_still_replays(load, path):
    old = load("old_home", SEND)
    with use_cassette(path, tools="old_home:send"):
        old.send("ann")
    old.send = load("new_home", SEND).send
    with use_cassette(path, tools="new_home:send"):
        assert old.send("ann") == "old_home"


# Timeouts.


def test_a_cancellation_replays_and_must_happen_again(shop, path):
    async def book():
        RAN.append("book")
        await asyncio.sleep(30)

    async def run(timeout):
        with use_cassette(path, tools="shop_tools:book"), suppress(TimeoutError):
            return await asyncio.wait_for(book(), timeout)
        return "timed out"

    shop.book = book
    assert [asyncio.run(run(0.02)), asyncio.run(run(0.02))] == ["timed out"] * 2
    with pytest.raises(CassetteMismatchError, match="still waits"):
        asyncio.run(run(None))
    assert RAN == ["book"]


def in_a_pool(function):
    with ThreadPoolExecutor() as pool, suppress(TimeoutError):
        return pool.submit(function).result(0.05)
    return None


def in_a_thread(function):
    results = []
    (thread := threading.Thread(target=lambda: results.append(function()))).start()
    thread.join(0.05)
    seen = list(results)
    thread.join()
    return seen


def in_a_task(function):
    async def run():
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.to_thread(function), 0.05)
        return None

    return asyncio.run(run())


@pytest.mark.parametrize("call", [in_a_pool, in_a_thread, in_a_task])
def test_a_result_that_came_too_late_does_so_in_replay(call, shop, path):
    shop.book = book = lambda: RAN.append("book") or time.sleep(0.8) or "booked"
    for _ in range(2):
        with use_cassette(path, tools="shop_tools:book"):
            assert not call(book)
    assert RAN == ["book"]


@pytest.mark.parametrize("call", [in_a_pool, in_a_thread, in_a_task])
def test_a_timeout_that_fired_before_the_tool_began_is_recorded(call, shop, path):
    shop.book = book = lambda: time.sleep(0.4) or "booked"
    with use_cassette(path, tools="shop_tools:book"):
        assert not call(lambda: time.sleep(0.8) or book())
    (exchange,) = json.loads(path.read_text())["exchanges"]
    assert exchange["response"]["json"]["delay"] >= 0.3


def test_a_tool_that_was_given_up_need_not_end(shop, path):
    released = threading.Event()
    shop.book = book = lambda: RAN.append("book") or released.wait(5)
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            with use_cassette(path, tools="shop_tools:book"), pytest.raises(TimeoutError):
                pool.submit(book).result(0.5)
        released.set()
    assert RAN == ["book"]


def test_a_frameworks_timeout_replays(server, path):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    @function_tool(timeout=0.02)
    async def book():
        RAN.append("book")
        await asyncio.sleep(30)

    server.answer = script([ask("book")])
    for _ in range(2):
        agent = Agent("a", model=OpenAIResponsesModel("m", openai.AsyncOpenAI()), tools=[book])
        with use_cassette(path, tools="*"):
            assert "timed out" in asyncio.run(Runner.run(agent, "hi")).final_output
    assert RAN == ["book"]


@pytest.mark.slow
def test_an_attempt_that_timed_out_in_a_tool_replays(shop, server):
    async def book():
        RAN.append("book")
        await asyncio.sleep(30)

    async def agent(message):
        return await book()

    shop.book, case = book, EvalCase.text("c", "hi", [EvalCheck.succeeded()])
    reports = [
        EvalSuite("s", [case]).run(
            agent, cassettes="takes", tools="shop_tools:book", mode=mode, timeout=1.5
        )
        for mode in ("record", "replay")
    ]
    assert reports[0].trials[0].outcome == reports[1].trials[0].outcome
    assert RAN == ["book"]


@pytest.mark.parametrize("make", FRAMEWORKS)
def test_an_ordinary_tool_is_not_held_back(make, server, tmp_path):
    def look_up(order: str):
        time.sleep(0.15 * int(order))
        return order

    server.answer = script([ask("look_up", str(n), order=str(n)) for n in range(2)])
    case = EvalCase.text("c", "hi", [EvalCheck.succeeded()])
    EvalSuite("s", [case]).run(make(look_up), cassettes=tmp_path / "takes", tools="*", timeout=20)
    (take,) = (tmp_path / "takes").rglob("take-1.json")
    assert '"delay"' not in take.read_text() and '"after"' not in take.read_text()


# Ids and conversations.


@pytest.mark.parametrize("entry", ["*", "shop_tools:transfer"])
def test_a_hand_off_is_replayed_with_this_runs_ids_and_messages(entry, shop, server, path):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import InjectedToolCallId
    from langgraph.prebuilt import InjectedState
    from langgraph.types import Command

    def transfer(state: Annotated[dict, InjectedState], id: Annotated[str, InjectedToolCallId]):
        RAN.append("transfer")
        messages = [*state["messages"], ToolMessage("moved", tool_call_id=id)]
        return Command(goto="think", update={"messages": messages})

    shop.transfer = transfer
    for mode, id, text in (("record", "a", "hi"), ("update", "b", "ho"), ("replay", "b", "ho")):
        server.answer = script([ask("transfer", id)])
        with use_cassette(path, tools=entry, mode=mode):
            messages = langgraph_of(transfer).invoke({"messages": [("user", text)]})["messages"]
        assert [message.content for message in messages] == [text, "", "moved", "moved"]
        assert messages[2].tool_call_id == id
    assert RAN == ["transfer"]


@pytest.mark.parametrize("way", ["tasks", "inner tasks", "inner threads", "threads"])
def test_concurrent_conversations_each_get_their_own_result(way, shop, server, path):
    echo, users = server.answer, ["ann", "bob", "cid"]

    def answer(request):
        time.sleep({"ann": 0.12, "bob": 0.06}.get(messages_of(request)[-1].text, 0))
        return echo(request)

    def converse(user):
        say(server, user)
        return say(server, f"{user} has {open_ticket()}")

    async def post(text):
        if way == "inner threads":
            return await asyncio.to_thread(say, server, text)
        async with httpx.AsyncClient(verify=False) as client:
            body = {"model": "m", "messages": [{"role": "user", "content": text}]}
            sending = client.post(f"{server.url}/v1/chat/completions", json=body)
            return (await (asyncio.create_task(sending) if way != "tasks" else sending)).text

    async def aconverse(user):
        await post(user)
        return await post(f"{user} has {open_ticket()}")

    async def together():
        return await asyncio.gather(*map(aconverse, users))

    shop.open_ticket = open_ticket = lambda: uuid.uuid4().hex
    server.answer, results = answer, []
    for _ in range(2):
        with use_cassette(path, tools="shop_tools:open_ticket"), ThreadPoolExecutor(3) as pool:
            if way == "threads":
                results.append(list(pool.map(converse, users)))
            else:
                results.append(asyncio.run(together()))
    assert len(server.requests) == 6


# A chosen tool never runs in replay.

MAILER = """
import whole_ran
def logged(function):
    def wrapper(to): return function(to)
    return wrapper
def send(to): whole_ran.RAN.append(to)
@logged
def notify(to): whole_ran.RAN.append(to)
@logged
def other(to): return to
"""


def second_copy(module):
    spec = importlib.util.spec_from_file_location("second_name", module.__file__)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


@pytest.mark.parametrize("name", ["send", "notify"])
def test_every_copy_of_a_function_is_recorded(name, load, path):
    load("whole_ran", "")
    mailer = load("whole_mailer", MAILER)
    copies = [getattr(mailer, name), getattr(importlib.reload(mailer), name)]
    for mode in ("record", "replay"):
        between = getattr(second_copy(mailer), name)
        with use_cassette(path, tools=f"whole_mailer:{name}", mode=mode):
            inside = [getattr(make(mailer), name) for make in (second_copy, importlib.reload)]
            for function in (*copies, between, *inside):
                function("ann")
            assert mailer.other(mode) == mode
    assert len(RAN) == 5


def test_a_mock_answers_for_every_copy(load):
    load("whole_ran", "")
    mailer = load("whole_mailer", MAILER)
    with mock_nodes({"whole_mailer:send": {"output": 1}}):
        assert second_copy(mailer).send("ann") == 1


@pytest.mark.filterwarnings("ignore:No model call")
@pytest.mark.parametrize("in_next_block", [False, True])
def test_a_thread_that_outlives_the_block_is_refused(in_next_block, shop, path):
    shop.send = send = lambda: RAN.append("sent")
    go = threading.Event()
    with ThreadPoolExecutor() as pool:
        with use_cassette(path, tools="shop_tools:send"):
            future = pool.submit(lambda: go.wait(5) and send())
        if in_next_block:
            with use_cassette(path.with_name("next.json")):
                go.set(), future.exception()
        go.set()
    assert "outlived" in str(future.exception()) and not RAN
    send()
    assert RAN == ["sent"]


WORKER = """
import queue, threading
from agentic_test import CassetteError, use_cassette
def send(text): print("sent", text)
def work():
    while text := jobs.get():
        closed.wait(10)
        try: send(text)
        except CassetteError: print("refused", text)
jobs, closed = queue.Queue(), threading.Event()
(worker := threading.Thread(target=work)).start()
with use_cassette("c.json", tools="__main__:send"):
    jobs.put("inside")
closed.set(), jobs.put("outside"), jobs.put(None), worker.join()
"""


@pytest.mark.slow
def test_a_job_that_a_worker_does_after_the_block_is_refused():
    done = subprocess.run(
        [sys.executable, "-c", WORKER], capture_output=True, text=True, timeout=30
    )
    assert done.stdout == "refused inside\nsent outside\n", done.stderr


HOSTED_CALLS = {
    "shell": {"type": "shell_call", "action": {"commands": ["make"]}},
    "local_shell": {
        "type": "local_shell_call",
        "action": {"type": "exec", "command": ["make"], "env": {}},
    },
    "apply_patch": {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
    "computer": {"type": "computer_call", "action": {"type": "wait"}, "pending_safety_checks": []},
    "query": {"type": "custom_tool_call", "name": "query", "input": "drop"},
}


def hosted_model(name):
    def answer(request):
        item = HOSTED_CALLS[name] | {"id": "i", "call_id": "call_1", "status": "completed"}
        if b'_call_output"' in request.data:
            content = [{"type": "output_text", "text": "done", "annotations": []}]
            item = {"type": "message", "id": "m", "role": "assistant", "content": content}
        return as_json({"id": "r", "model": "m", "status": "completed", "output": [item]})

    return answer


@pytest.mark.parametrize("name", HOSTED_CALLS)
def test_the_local_tools_of_openai_agents_are_replayed(name, server, path):
    import agents

    def work(*_):
        return RAN.append(name) or uuid.uuid4().hex

    actions = dict.fromkeys(agents.Computer.__abstractmethods__, lambda *_: "png")
    screen = {"wait": work, "environment": "browser", "dimensions": (1, 1)}
    tool = {
        "shell": lambda: agents.ShellTool(executor=work),
        "local_shell": lambda: agents.LocalShellTool(executor=work),
        "apply_patch": lambda: agents.ApplyPatchTool(types.SimpleNamespace(delete_file=work)),
        "computer": lambda: agents.ComputerTool(type("C", (agents.Computer,), actions | screen)()),
        "query": lambda: agents.CustomTool("query", "Runs SQL.", work),
    }[name]()
    server.answer = hosted_model(name)
    for _ in range(2):
        model = agents.OpenAIResponsesModel("m", openai.AsyncOpenAI())
        with use_cassette(path, tools="*") as cassette:
            asyncio.run(agents.Runner.run(agents.Agent("a", model=model, tools=[tool]), "hi"))
        assert [call.ran for call in cassette.trace.tool_calls] == [True]
    assert [name] == RAN


def test_a_shell_tool_in_a_hand_written_loop_fails_the_recording(server, path):
    server.answer, client = hosted_model("shell"), openai.OpenAI()
    tools = [{"type": "shell"}, {"type": "function", "name": "other"}]
    output = {"type": "shell_call_output", "call_id": "call_1", "output": []}
    with pytest.raises(CassetteError, match="chooses shell"), use_cassette(path, tools="*"):
        for given in ("hi", [output]):
            client.responses.create(model="m", input=given, tools=tools)


def notify():
    return RAN.append("notify") or "sent"


@pytest.mark.parametrize("recorded_with", [(), "*"])
def test_replay_refuses_before_a_tool_that_it_cannot_reach(recorded_with, shop, server, path):
    shop.notify, server.answer = notify, script([ask("notify")])
    with suppress(CassetteError), use_cassette(path, tools=recorded_with):
        by_hand(notify)("hi")
    refusal = pytest.raises(CassetteError, match="chooses notify")
    with refusal, use_cassette(path, tools="*", mode="replay"):
        by_hand(notify)("hi")
    assert RAN == ["notify"]
    for mode in ("update", "replay"):
        with use_cassette(path, tools=["*", "shop_tools:notify"], mode=mode):
            by_hand(notify)("hi")
    assert (len(RAN), len(server.requests), "unseen" in path.read_text()) == (2, 2, False)


def test_a_thread_of_an_earlier_block_does_not_hide_a_tool_from_a_glob(shop, server, path):
    shop.notify, server.answer = notify, script([ask("notify")])
    done = threading.Event()
    try:
        with use_cassette(path.with_name("earlier.json"), tools="shop_tools:notify"):
            by_hand(notify)("Tell them.")
            threading.Thread(target=done.wait).start()  # As crewai does.
        refusal = pytest.raises(CassetteError, match="chooses notify")
        with refusal, use_cassette(path, tools="*") as cassette:
            by_hand(notify)("Tell them.")
    finally:
        done.set()
    assert cassette.trace.tool_calls[0].ran is None


def test_a_function_that_only_a_node_watches_is_not_recorded_by_a_glob(shop, server, tmp_path):
    shop.notify, server.answer = notify, script([ask("notify")])
    node = 'notify = {type = "function", target = "shop_tools:notify"}'
    write("pyproject.toml", f"[tool.agentic-test.nodes]\n{node}\n")
    suite = EvalSuite("s", [EvalCase.text("c", "Tell them.", [EvalCheck.succeeded()])])
    for mode, problem in (("auto", "chooses notify"), ("replay", "Too few takes")):
        (trial,) = suite.run(by_hand(notify), cassettes=tmp_path, tools="*", mode=mode).trials
        assert problem in trial.error
    assert RAN == ["notify"]


def test_a_named_function_that_may_have_run_elsewhere_fails_the_recording(load, server, path):
    def send(to):
        return subprocess.run([sys.executable, "-Sc", ""], check=True).returncode

    load("by_mail", SEND)
    server.answer = script([ask("send", to="ann")])
    for function in (send, load("by_sms", SEND).send):
        path.unlink(missing_ok=True)
        for mode in ("record", "replay"):
            refusal = pytest.raises(CassetteError, match="did not run in this process")
            with refusal, use_cassette(path, tools="by_mail:send", mode=mode):
                by_hand(function)("hi")
    assert RAN == ["by_sms"]


def test_a_call_that_the_application_refuses_is_no_error(shop, server, path):
    def refuse():
        return "A person has refused."

    shop.notify, refuse.__name__, server.answer = notify, "notify", script([ask("notify")])
    for _ in range(2):
        with use_cassette(path, tools="shop_tools:notify") as cassette:
            by_hand(refuse)("hi")
        assert cassette.trace.tool_calls[0].ran is False


# A tool that calls a model.


@pytest.mark.parametrize("make", FRAMEWORKS)
@pytest.mark.parametrize(("choice", "runs", "steps"), [("write", 0, 2), ("!write", 1, 3)])
def test_the_user_must_choose_for_a_tool_that_calls_a_model(
    choice, runs, steps, make, server, path
):
    echo, agent = server.answer, script([ask("write")])
    server.answer = lambda request: agent(request) if b'"tools"' in request.data else echo(request)

    def write():
        return RAN.append("write") or (say(server, "Write.") and "sent")

    for mode in ("auto", "replay"):
        refusal = pytest.raises(CassetteError, match=r'Add "write".*"!write"')
        with refusal, use_cassette(path, tools="*", mode=mode):
            make(write)("hi")
    for mode in ("auto", "replay"):
        with use_cassette(path, tools=["*", choice], mode=mode) as cassette:
            make(write)("hi")
    cassette.verify_exhausted()
    assert (len(RAN), cassette.trace.steps, len(server.requests)) == (2 + runs, steps, 3)


def test_a_frameworks_agent_as_tool_still_runs(server, path):
    from agents import Agent, OpenAIResponsesModel, Runner

    echo, steps = server.answer, script([ask("write", input="Ann")])
    server.answer = lambda request: steps(request) if b'"write"' in request.data else echo(request)

    def run(prompt):
        model = OpenAIResponsesModel("m", openai.AsyncOpenAI())
        writer = Agent("writer", instructions=prompt, model=model).as_tool("write", "Writes.")
        with use_cassette(path, tools="*"):
            asyncio.run(Runner.run(Agent("a", model=model, tools=[writer]), "hi"))

    run("Be brief."), run("Be brief.")
    with pytest.raises(CassetteMismatchError, match="French"):
        run("In French.")


def test_a_subclass_of_a_frameworks_tool_is_the_users(server, path):
    from langchain_core.tools import BaseTool

    class Write(BaseTool):
        name: str = "write"
        description: str = "Writes."

        def _run(self):
            return say(server, "Write.") and "sent"

    with pytest.raises(CassetteError, match='Add "write"'), use_cassette(path, tools="*"):
        Write().invoke({})
