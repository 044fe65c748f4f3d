import asyncio
import functools
import inspect
import queue
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest
import requests
from frameworks import agents_by_sdk
from support.loopback import as_json
from support.scripted import support_model

from agentic_test import EvalCase, EvalCheck, EvalSuite, FakeError, NodeError, mock_nodes

SOURCE = """
import functools
ran = []

def plain(a, /, b=2, *rest, c, **more):
    ran.append(a)
    return [a, b, rest, c, more]

async def waits(a):
    ran.append(a)

def make(bound):
    def closure(a):
        ran.append(bound)
    return closure

closure = make(1)

@functools.cache
def cached(a):
    ran.append(a)

class Base:
    def method(self, a):
        ran.append(a)

class Child(Base):
    def method(self, a):
        return super().method(a)

def streams():
    yield 1
"""


@pytest.fixture
def shop(monkeypatch, tmp_path, server):
    module = types.ModuleType("shop")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "shop", module)
    (tmp_path / "pyproject.toml").write_text(
        "[tool.agentic-test.nodes]\n"
        f'invoice = {{ type = "webhook", url = "{server.url}/invoices*" }}\n'
        'plain = { type = "function", target = "shop:plain" }\n'
    )
    return module


@pytest.mark.parametrize("name", ["waits", "closure", "cached", "Child.method"])
def test_a_function_taken_earlier_is_mocked_and_then_restored(name, shop):
    taken = shop.Child().method if "." in name else getattr(shop, name)
    signature = inspect.signature(taken)

    def call():
        return asyncio.run(taken(1)) if name == "waits" else taken(1)

    with mock_nodes({f"shop:{name}": {"output": "mocked"}}) as nodes:
        assert (call(), shop.ran, inspect.signature(taken)) == ("mocked", [], signature)
    assert [(run.input, run.mocked) for run in nodes.runs] == [({"a": 1}, True)]
    assert (call(), shop.ran) == (None, [1])


def test_an_unmocked_node_runs_for_real_with_its_arguments(shop):
    with mock_nodes({}) as nodes:
        assert shop.plain(1, c=3) == [1, 2, (), 3, {}]
        assert list(shop.plain(iter("ab"), 5, 6, c=3, a=4)[0]) == ["a", "b"]
    assert nodes.runs[0].output == [1, 2, [], 3, {}]
    assert nodes.runs[1].input["more"] == {"a": 4}


def test_a_sequence_repeats_its_last_and_reaches_every_thread(shop):
    call, jobs, results = functools.partial(shop.plain, 1, c=3), queue.Queue(), queue.Queue()
    threading.Thread(target=lambda: results.put(jobs.get()()), daemon=True).start()
    sequence = {"mode": "sequence", "responses": [{"error": "down"}, {"output": 1}, {"output": 2}]}
    with ThreadPoolExecutor() as pool, mock_nodes({"plain": sequence}):
        with pytest.raises(NodeError, match="down"):
            call()
        jobs.put(call)
        assert [results.get(timeout=10), pool.submit(call).result(), call()] == [1, 2, 2]
    assert not shop.ran


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["on_pydantic_ai", "on_langgraph", "on_openai_agents", "on_google_genai"]
)
def test_a_tool_that_a_framework_registered_earlier_is_mocked(name, server, keys):
    server.answer = support_model
    agent = getattr(agents_by_sdk, name)()
    seen = EvalCheck.custom(
        "mocked", lambda r: None if "lost" in str(r.tool_calls[0].result) else "real"
    )
    with mock_nodes({"support_agent:get_order": {"output": {"status": "lost"}}}):
        EvalSuite("s", [EvalCase.text("a", "Where is 1042?", [seen])]).run(
            agent
        ).require_pass_rate()


def test_a_frameworks_tool_object_can_be_the_target(shop):
    from agents import function_tool
    from langchain_core.tools import tool
    from pydantic_ai import Tool

    def work(order: str) -> str:
        """Does the work."""
        raise AssertionError

    for wrap in (tool, function_tool, Tool):
        shop.wrapped = wrap(work)
        with mock_nodes({"shop:wrapped": {"output": "mocked"}}):
            assert work("1") == "mocked"


async def test_no_response_is_each_clients_own_connection_error(shop, server):
    url = f"{server.url}/invoices/7"
    answers = [{"status": 503, "body": {"retry": True}}, {"noResponse": True, "error": "cable cut"}]
    with mock_nodes({"invoice": answers}) as nodes:
        answer = requests.post(url, json={"order": 7})
        assert (answer.status_code, answer.json()) == (503, {"retry": True})
        with pytest.raises(requests.ConnectionError):
            requests.post(url)
        with pytest.raises(httpx.ConnectError):
            httpx.post(url)
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.ClientConnectionError):
                await session.post(url)
    assert nodes.runs[0].input == {"order": 7}
    assert (nodes.runs[1].output, nodes.runs[1].error) == ({"status": 0, "body": ""}, "cable cut")
    assert not server.requests


def test_an_unmocked_webhook_is_watched_or_under_strict_refused(shop, server):
    server.answer = lambda _: as_json({"id": 9}, 201)
    with mock_nodes({}) as nodes:
        requests.post(f"{server.url}/invoices")
    assert (nodes.runs[0].output, nodes.runs[0].mocked) == (
        {"status": 201, "body": {"id": 9}},
        False,
    )
    with pytest.raises(FakeError, match="has no mock"), mock_nodes({}, strict=True):  # noqa: SIM117
        with pytest.raises(FakeError):
            requests.post(f"{server.url}/invoices")
    assert len(server.requests) == 1


def test_each_trial_starts_its_sequence_afresh(shop):
    mocks = {"plain": [{"output": "first"}, {"output": "second"}]}
    case = EvalCase.text("a", "a", [EvalCheck.answer_contains("firstsecond")], mocks=mocks)
    report = EvalSuite("s", [case]).run(
        lambda _: shop.plain(1, c=1) + shop.plain(1, c=1), repeat=9, concurrency=3
    )
    report.require_pass_rate()


@pytest.mark.parametrize(
    ("mocks", "message"),
    [
        ({"invoce": {"status": 200}}, 'Did you mean "invoice"'),
        ({"invoice": {"output": 1}}, "a webhook answers with"),
        ({"plain": {"status": 200}}, 'answers with "output"'),
        ({"plain": {"mode": "sequence", "response": {"output": 1}}}, "a mock has mode"),
        ({"shop:streams": {"output": 1}}, "cannot be put in place"),
        ({"os:getpid": {"output": 1}}, "cannot be put in place"),
    ],
)
def test_a_mock_that_cannot_work_stops_the_run(mocks, message, shop):
    with pytest.raises(FakeError, match=message), mock_nodes(mocks):
        pass
