"""What a replayed tool call and a replayed MCP call cost, beside a replayed model call."""

import asyncio
import gc
import sys
from functools import partial

import httpx2
import openai
from mcp import ClientSession, StdioServerParameters, stdio_client
from replay import model, prose
from support import mcp_server
from support.loopback import Loopback
from timing import ratios, table

from agentic_test import use_cassette

TEXT = prose("text", 150)
CALLS = 300


def look_up(order):
    return {"order": order, "status": "shipped"}


def ask_model(client, texts):
    for text in texts:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])


def call_function(texts):
    for text in texts:
        look_up(text)


def call_langchain_tool(texts):
    from langchain_core.tools import tool

    wrapped = tool(look_up, description="Looks up an order.")
    for text in texts:
        wrapped.invoke({"order": text})


def call_mcp(texts):
    async def session():
        server = StdioServerParameters(command=sys.executable, args=[mcp_server.__file__])
        async with stdio_client(server) as streams, ClientSession(*streams) as client:
            await client.initialize()
            for text in texts:
                await client.call_tool("get_order", {"order": text})

    asyncio.run(session())


def replayer(path, work, calls, **options):
    texts = [f"{number} {TEXT}" for number in range(calls)]
    with use_cassette(path, mode="record", **options):
        work(texts)

    def replay():
        with use_cassette(path, mode="replay", **options) as cassette:
            work(texts)
        cassette.verify_exhausted()

    return replay


def main(folder):
    with Loopback(model) as server:
        client = openai.OpenAI(api_key="test", base_url=server.url, http_client=httpx2.Client())
        loads = {
            "A model call through openai": (partial(ask_model, client), {}),
            "A `module:function`": (call_function, {"tools": "tools:look_up"}),
            "A LangChain tool": (call_langchain_tool, {"tools": "*"}),
            "An MCP tool": (call_mcp, {"mcp": True}),
        }
        small, large = (
            {
                name: replayer(folder / f"{number}-{calls}.json", work, calls, **options)
                for number, (name, (work, options)) in enumerate(loads.items())
            }
            for calls in (CALLS, 10 * CALLS)
        )
    gc.freeze()
    base, times = ratios(small, seconds=12)
    rows = []
    for name in loads:
        growth = ratios({"small": small[name], "large": large[name]}, seconds=16)[1]["large"]
        rows.append([name, f"{times.get(name, 1):.2f}", f"{growth:.1f}"])
    table(
        f"{CALLS} replayed calls. Those to the model take {base * 1000:.0f} ms.",
        ["call", "in times the model's", "ten times the calls, in times the time"],
        rows,
    )
