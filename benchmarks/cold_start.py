"""A single test in a new process: import openai, open the first cassette, replay three calls.

The process times itself, from before its first import to the end of the block. Python's own start
and exit take the same time for everyone, and would only make each ratio smaller.
"""

import os
import subprocess
import sys
from importlib.util import find_spec

from support.loopback import Loopback, in_dialect
from support.peers import PEERS
from timing import reported_ratios, table

TEST = """
import contextlib, sys, time

start = time.perf_counter()
import httpx2, openai

record, url = sys.argv[1] == "record", sys.argv[2]
mounts = None
{opening}
client = openai.OpenAI(api_key="test", base_url=url, http_client=httpx2.Client(mounts=mounts))
with cassette:
    messages = []
    for question in ("Where is my order?", "When will it arrive?", "Thanks"):
        messages.append({{"role": "user", "content": question}})
        reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        assert reply.content == "It has shipped."
        messages.append({{"role": "assistant", "content": reply.content}})
print(time.perf_counter() - start)
"""
# Each defines `cassette`. The floor makes the same client, and mounts its answers on it.
OPENINGS = {
    "floor": """
answer = open("answer.json", "rb").read()
headers = {"content-type": "application/json"}
from_memory = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=answer))
mounts, cassette = {"all://": from_memory}, contextlib.nullcontext()
""",
    "agentic-test": """
from agentic_test import use_cassette
cassette = use_cassette("ours.json", mode="record" if record else "replay")
""",
    "cassetter": """
import cassetter
mode, match_on = "all" if record else "none", ["method", "uri", "json_body"]
cassette = cassetter.use_cassette("cassetter.yaml", record_mode=mode, match_on=match_on)
""",
    "vcrpy": """
import vcr
mode, match_on = "all" if record else "none", ["method", "uri", "body"]
cassette = vcr.use_cassette("vcr.yaml", record_mode=mode, match_on=match_on)
""",
}


def main(folder):
    # A tool that imports every HTTP library pays for these, although the test uses neither.
    assert find_spec("boto3") and find_spec("aiohttp")
    environment = os.environ | {"PYTHONPATH": str(PEERS / "cassetter")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.

    def process(name, mode, url):
        command = [sys.executable, "-c", TEST.format(opening=OPENINGS[name]), mode, f"{url}/v1"]
        return lambda: float(subprocess.check_output(command, cwd=folder, env=environment))

    with Loopback(lambda _: "It has shipped.") as server:
        for name in list(OPENINGS)[1:]:
            process(name, "record", server.url)()
        (folder / "answer.json").write_bytes(in_dialect(server.requests[0], "It has shipped.").body)
    replays = {name: process(name, "replay", server.url) for name in OPENINGS}
    floor, times = reported_ratios(replays, 40)
    row = [f"{floor * 1000:.0f} ms", *(f"{ratio:.2f}" for ratio in times.values())]
    table("Cold start, in times the floor", ["floor", *times], [row])
