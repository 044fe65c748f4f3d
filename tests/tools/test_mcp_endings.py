"""How an MCP server is known, and the endings of a call other than an answer."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from support.command import ROOT

from agentic_test import CassetteError, CassetteMismatchError, CassetteWarning, use_cassette
from agentic_test.tools.mcp import session as session_module
from agentic_test.tools.mcp.servers import http_server, stdio_server

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SCRIPT = ROOT / "tests/support/fragile_mcp_server.py"


@asynccontextmanager
async def connected(script=SCRIPT, answers=(), **environment):
    async def elicit(context, params):
        return types.ElicitResult(action=answers.pop(0))

    server = StdioServerParameters(
        command=sys.executable, args=["-IS", str(script)], env=environment
    )
    async with (
        asyncio.timeout(10),
        stdio_client(server) as streams,
        ClientSession(*streams, elicitation_callback=elicit) as session,
    ):
        await session.initialize()
        await session.list_tools()
        yield session


async def ending(call):
    try:
        result = await call
    except Exception as error:
        return type(error).__name__
    return result.content[0].text if hasattr(result, "content") else "answered"


async def timeout(session):
    first = await ending(session.call_tool("late", read_timeout_seconds=0.05))
    await asyncio.sleep(0.75)
    return [first, await ending(session.call_tool("ok"))]


async def cancellation(session):
    first = await ending(asyncio.wait_for(session.call_tool("late"), 0.05))
    await asyncio.sleep(0.75)
    return [first, await ending(session.call_tool("late"))]


async def death_in_a_call(session):
    return [await ending(session.call_tool(name)) for name in ("die", "ok")]


async def death_between_calls(session):
    first = await ending(session.call_tool("last"))
    await asyncio.sleep(0.1)
    return [first, await ending(session.call_tool("ok"))]


async def death_before_a_ping(session):
    first = await ending(session.send_ping())
    await session.call_tool("last")
    return [first, await ending(session.send_ping())]


async def death_during_another_call(session):
    hanging = asyncio.create_task(ending(session.call_tool("hang")))
    await asyncio.sleep(0.05)
    second = await ending(session.call_tool("ok"))
    await ending(session.call_tool("die"))
    return [await hanging, second]


CLOSED = "ConnectionClosedError"
STORIES = {
    timeout: ["RequestTimeoutError", "ok"],
    cancellation: ["TimeoutError", "late"],
    death_in_a_call: [CLOSED, CLOSED],
    death_between_calls: ["last", CLOSED],
    death_before_a_ping: ["answered", CLOSED],
    death_during_another_call: [CLOSED, "ok"],
}


@pytest.mark.parametrize("story", STORIES)
async def test_an_ending_replays(story, path):
    for mode, broken in (("record", ""), ("replay", "yes")):
        with use_cassette(path, mcp=True, mode=mode) as cassette:
            async with connected(BROKEN=broken) as session:
                assert await story(session) == STORIES[story]
        cassette.verify_exhausted()


async def test_a_client_that_no_longer_gives_up_does_not_hang(path, monkeypatch):
    with use_cassette(path, mcp=True):
        async with connected() as session:
            await ending(session.call_tool("hang", read_timeout_seconds=0.05))
    monkeypatch.setattr(session_module, "_PATIENCE", -0.9)
    with pytest.raises(CassetteError, match="now waits longer"), use_cassette(path, mcp=True):
        async with connected() as session:
            await ending(session.call_tool("hang"))


@pytest.mark.parametrize("delay", [0, 0.2])
async def test_a_server_that_exits_after_a_replayed_handshake_is_an_outage(
    delay, path, monkeypatch
):
    """With the delay, the server is gone before the handshake is repeated to it."""

    async def slow_start(self, *, task_status):
        async with anyio.create_task_group() as tasks:
            streams = await tasks.start(start, self)
            await asyncio.sleep(delay)
            task_status.started(streams)

    with use_cassette(path, mcp=True):
        async with connected() as session:
            await session.call_tool("ok")
    good, start = path.read_text(), session_module.Session._run_transport
    monkeypatch.setattr(session_module.Session, "_run_transport", slow_start)
    with pytest.warns(CassetteWarning), use_cassette(path, mcp=True, mode="update"):
        async with connected(BROKEN="yes") as session:
            assert await ending(session.call_tool("new")) == CLOSED
    assert path.read_text() == good


@pytest.mark.parametrize("orders", [(1, 2), (1, 1)])
async def test_an_answer_counts_for_its_own_question(orders, path):
    async def run(*answers):
        with use_cassette(path, mcp=True):
            async with connected(answers=list(answers)) as session:
                return [await ending(session.call_tool("ask", {"order": n})) for n in orders]

    for _ in range(2):
        assert await run("accept", "decline") == ["accept", "decline"]
    with pytest.raises(CassetteMismatchError, match="reply to elicitation"):
        await run("decline", "accept")


async def test_a_tool_whose_question_no_cassette_can_see_is_not_recorded(path):
    with pytest.raises(CassetteError, match="asked a question"), use_cassette(path, tools="*"):
        async with connected(answers=["accept"]) as session:
            assert await ending(session.call_tool("ok")) == "ok"
            await ending(session.call_tool("ask"))


async def test_a_server_is_known_by_its_script_unless_the_recording_is_older(path):
    async def run(folder):
        with use_cassette(path, mcp=True):
            async with connected(f"{folder}/server.py", ["accept"]) as session:
                return await ending(session.call_tool("ask"))

    Path("orders").mkdir()
    Path("orders/server.py").write_text(SCRIPT.read_text())
    assert await run("orders") == await run(Path("orders").absolute()) == "accept"
    with pytest.raises(BaseException) as caught:
        await run("billing")
    assert "billing/server.py" in repr(caught.value)
    contents = json.loads(path.read_text())
    for exchange in contents["exchanges"]:
        fields = exchange["request"]["json"]
        del fields["server_script"]
        if fields.pop("question", None):
            del fields["name"]
    path.write_text(json.dumps(contents))
    assert await run("billing") == "accept"


@pytest.mark.parametrize(
    ("arguments", "folder", "script"),
    [
        (["/work/shop/orders/server.py"], None, "orders/server.py"),
        (["server.py"], "/work/shop/orders", "orders/server.py"),
        (["--directory", "/work/shop/orders", "run", "server.py"], None, "orders/server.py"),
        (["-m", "server"], "/work/shop/orders", "orders/"),
        (["/opt/tools/orders/dist/index.js"], None, "orders/dist/index.js"),
        (["/work/server.py"], None, "server.py"),
        (["/work/shop/.venv/lib/python3.12/site-packages/orders/main.py"], None, "orders/main.py"),
        (
            ["/x/pytest-of-ann/pytest-7/popen-gw1/test_a0/orders/server.py"],
            None,
            "orders/server.py",
        ),
        (["mcp-remote", "https://orders.example/mcp"], None, "orders.example/mcp"),
    ],
)
def test_a_script_has_the_same_name_on_every_machine(arguments, folder, script):
    server = stdio_server(StdioServerParameters(command="run", args=arguments, cwd=folder))
    assert server.details(Path("/work/shop"))["server_script"] == script


def test_a_query_counts_without_its_credentials():
    def query(text):
        return http_server(f"http://127.0.0.1/mcp?{text}", {}).details(Path())["server_query"]

    assert query("team=north&token=a&exaApiKey=b&password=c") == {"team": "north"}
    one, other = (query(f"profile=k3y0a1b2c3d4e5f{end}") for end in "67")
    assert one != other and "k3y0" not in str(one)
