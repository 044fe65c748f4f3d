"""DSPy's own engine, and child processes."""

import asyncio
import multiprocessing
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import openai
import pytest
from support.calls import say
from support.command import ROOT, write

from agentic_test import CassetteMismatchError, FakeChatModel, FakeReply, load_trace, use_cassette

pytestmark = pytest.mark.slow


@pytest.fixture
def lm(server, monkeypatch, tmp_path):
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy"))
    import dspy

    return dspy.LM(
        "openai/gpt-4o", api_base=f"{server.url}/v1", api_key="a", cache=False, num_retries=0
    )


@pytest.mark.parametrize("is_async", [False, True])
def test_dspy_records_replays_and_misses(is_async, lm, server, path):
    def call(text):
        return asyncio.run(lm.acall(text)) if is_async else lm(text)

    for _ in range(2):
        with use_cassette(path):
            assert call("hi") == ["You said: hi"]
    with pytest.raises(CassetteMismatchError), use_cassette(path):
        call("changed")
    with FakeChatModel(["Faked.", FakeReply.timeout()]):
        assert call("hi") == ["Faked."]
        with pytest.raises(Exception, match="timed out"):
            call("hi")
    assert (len(server.requests), load_trace(path).answer) == (1, "You said: hi")


CHILD = """
import json, os, sys, urllib.request

URL = os.environ["OPENAI_BASE_URL"]

def ask(text):
    sent = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    answer = json.load(urllib.request.urlopen(URL + "/chat/completions", sent))
    return answer["choices"][0]["message"]["content"]

if __name__ == "__main__":
    print(ask(sys.argv[1]), end="")
"""


def by_subprocess(text):
    return subprocess.run([sys.executable, "child.py", text], capture_output=True, text=True).stdout


def by_system(text):
    os.system(subprocess.list2cmdline([sys.executable, "child.py", text]) + " >said 2>errors")
    return Path("said").read_text()


def by_asyncio(text):
    async def run():
        child = await asyncio.create_subprocess_exec(
            sys.executable,
            "child.py",
            text,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=dict(os.environ),
        )
        return (await child.communicate())[0].decode()

    return asyncio.run(run())


def by_node(text):
    script = """import OpenAI from "openai";
    const sent = {model: "m", messages: [{role: "user", content: process.argv[1]}]};
    const answer = await new OpenAI().chat.completions.create(sent);
    process.stdout.write(answer.choices[0].message.content)"""
    arguments = ["node", "--input-type=module", "-e", script, text]
    return subprocess.run(arguments, cwd=ROOT / "tests/node", capture_output=True, text=True).stdout


def by_pool(method):
    def run(text):
        import child

        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(child.safely, (text,))

    return run


def by_fork(text):
    client, (ours, theirs) = openai.OpenAI(), multiprocessing.Pipe()

    def work():
        try:
            theirs.send(client.responses.create(model="m", input=text).output_text)
        except openai.BadRequestError:
            theirs.send("")

    with warnings.catch_warnings(action="ignore"):
        multiprocessing.get_context("fork").Process(target=work).start()
    return ours.recv()


NO_NODE = pytest.mark.skipif(not shutil.which("node"), reason="it needs Node.js")
NO_FORK = pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")


@pytest.mark.parametrize(
    "run",
    [
        by_subprocess,
        by_system,
        by_asyncio,
        by_pool("spawn"),
        pytest.param(by_pool("forkserver"), marks=NO_FORK),
        pytest.param(by_fork, marks=NO_FORK),
        pytest.param(by_node, marks=NO_NODE),
    ],
)
def test_a_child_process_is_recorded_with_its_parent(run, server, keys, path, monkeypatch):
    safely = "def safely(text):\n    try: return ask(text)\n    except OSError: return ''\n"
    write("child.py", CHILD + safely)
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    before = dict(os.environ)
    for _ in range(2):
        with use_cassette(path, subprocesses=True) as cassette:
            assert (run("child"), say(server, "parent")) == ("You said: child", "You said: parent")
            assert os.environ["OPENAI_BASE_URL"] == before["OPENAI_BASE_URL"]
        cassette.verify_exhausted()
    with pytest.raises(CassetteMismatchError), use_cassette(path, subprocesses=True):
        run("changed")
    assert (len(server.requests), load_trace(path).steps) == (2, 2)
    sys.modules.pop("child", None)
