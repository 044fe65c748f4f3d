"""What tools cost: a replayed call beside a model's, a huge result, and ten times the calls."""

import asyncio
import gc
import json
import statistics
import sys
import time
from functools import partial

import httpx2
import openai
from mcp import ClientSession, StdioServerParameters, stdio_client
from replay import model, prose
from support import mcp_server
from support.loopback import Loopback, ask
from timing import cpu_of, few_times, peak_of, ratios, table

from agentic_test import use_cassette

TEXT = prose("text", 150)
CALLS = 300
HUGE = 20_000_000
RESULTS = {}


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


# The model's server runs in another thread.
own_cpu = partial(cpu_of, clock=time.thread_time)


def cpu_ratio(work, base):
    return few_times(partial(own_cpu, work)) / few_times(partial(own_cpu, base))


def query(name):
    return RESULTS[name]


def row(number):
    return {
        "id": number,
        "name": f"Customer {number}",
        "email": f"user{number}@example.com",
        "total": number * 1.25,
        "paid": number % 2 == 0,
        "note": None,
        "tags": ["new", "eu"],
        "created": f"2026-03-{number % 28 + 1:02}T{number % 24:02}:{number % 59:02}:00",
    }


def row_with_key(number):
    """A column with such a name may hold a secret, so each of its values is looked at."""
    return row(number) | {"key": f"ORD-{number}"}


def line(number):
    return f'{number}: the order was shipped to the customer on Monday, and came "late".\n'


def huge_results(folder, size=HUGE):
    def use(name, mode):
        if mode == "record":
            (folder / "huge.json").unlink(missing_ok=True)
        with use_cassette(folder / "huge.json", mode=mode, tools="tools:query"):
            query(name)

    rows = []
    for name, item, whole in (
        ("Rows of a database", row, list),
        ("Rows with a column `key`", row_with_key, list),
        ("One text", line, "".join),
    ):
        RESULTS[name] = whole([item(0)])
        use(name, "record")  # It imports what recording needs.
        RESULTS[name] = whole(map(item, range(size // len(json.dumps(item(50_000))))))
        dump = partial(json.dumps, RESULTS[name])
        for mode in ("record", "replay"):
            work = partial(use, name, mode)
            cpu, memory = cpu_ratio(work, dump), peak_of(work) / len(dump())
            rows.append([name, mode, f"{cpu:.1f}", f"{memory:.1f}"])
        RESULTS.clear()
    table(
        f"A tool's result of {size // 10**6} MB, which no later request quotes.",
        ["result", "mode", "CPU, in times that of `json.dumps`", "memory, in times its size"],
        rows,
    )


def many_calls(folder, client, calls=CALLS):
    """A model asks for one call in each conversation, and the code makes another of its own."""

    def use(count, mode):
        path = folder / f"many-{count}.json"
        if mode == "record":
            path.unlink(missing_ok=True)
        with use_cassette(path, mode=mode, tools="tools:look_up") as cassette:
            for number in range(count // 2):
                question = {"model": "m", "messages": [{"role": "user", "content": str(number)}]}
                answer = client.post("/v1/chat/completions", json=question).json()
                (call,) = answer["choices"][0]["message"]["tool_calls"]
                look_up(**json.loads(call["function"]["arguments"]))
                look_up(f"before {number}")
        return cassette

    def reading(count):
        cassette = use(count, "replay")
        return lambda: cassette.trace.tool_calls

    use(2, "record")
    rows = []
    for name, prepare in {
        "Recording": lambda count: partial(use, count, "record"),
        "Replay": lambda count: partial(use, count, "replay"),
        "Reading `trace.tool_calls`": reading,
    }.items():
        cpu = statistics.median(
            own_cpu(prepare(10 * calls)) / own_cpu(prepare(calls)) for _ in range(3)
        )
        memory = peak_of(prepare(10 * calls)) / peak_of(prepare(calls))
        rows.append([name, f"{cpu:.1f}", f"{memory:.1f}"])
    table(f"{10 * calls} tool calls, in times what {calls} take.", ["", "CPU", "memory"], rows)


def asking_model(request):
    order = request.body.value["messages"][0]["content"]
    return ask("look_up", id=f"call_{order}", order=order)


def main(folder):
    replayed_calls(folder)
    huge_results(folder)
    growth(folder)


def growth(folder):
    with Loopback(asking_model) as server, httpx2.Client(base_url=server.url) as client:
        many_calls(folder, client)


def replayed_calls(folder):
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
    base, times = ratios(small, seconds=6)
    rows = []
    for name in loads:
        growth = ratios({"small": small[name], "large": large[name]}, seconds=4)[1]["large"]
        rows.append([name, f"{times.get(name, 1):.2f}", f"{growth:.1f}"])
    table(
        f"{CALLS} replayed calls. Those to the model take {base * 1000:.0f} ms.",
        ["call", "in times the model's", "ten times the calls, in times the time"],
        rows,
    )
