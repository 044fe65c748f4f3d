"""How cost grows with size, and what a miss and a live stream cost."""

import contextlib
import io
import itertools
import json
import os
import shutil
import statistics
import sys
import time
from functools import partial
from unittest import mock

import httpx2
import pytest
from replay import conversation, model, prose, stream, through_httpx2
from support.loopback import Loopback, as_json
from timing import cpu_of, few_times, peak_of, ratios, table

from agentic_test import CassetteMismatchError, use_cassette
from agentic_test.cli import main as command


def separate(calls, chat):
    return [chat(messages=[{"role": "user", "content": f"{n} {QUESTION}"}]) for n in range(calls)]


QUESTION = prose("question", 150)


def replayer(path, load):
    with Loopback(model) as server:
        chat = through_httpx2(httpx2.Client(), server.url)
        with use_cassette(path, mode="record"):
            load(chat)

    def replay(work=load):
        with use_cassette(path, mode="replay"):
            work(chat)

    return replay


def run_command(folder, *arguments):
    silent = io.StringIO()
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(silent),
        contextlib.redirect_stderr(silent),
    ):
        try:
            command(arguments)
        except SystemExit as end:
            assert not end.code, silent.getvalue()[-2000:]


def init_project(folder):
    """The project that `init` writes, with one client for all of its agent's calls."""
    folder.mkdir()
    run_command(folder, "init")
    agent = folder / "example_agent.py"
    agent.write_text(
        agent.read_text().replace("httpx.post", "CLIENT.post") + "CLIENT = httpx.Client()\n"
    )


def suite(folder, cases):
    """Cases of five takes each, on the agent that `init` writes."""
    init_project(folder)
    (folder / "evals" / "example.yaml").unlink()
    (take,) = folder.glob("cassettes/*/*/take-1.json")
    expect = {"status": "replied", "tools": "get_order", "contains": "DHL"}
    tests = [
        {"name": f"c{n}", "message": "Where is order 1042?", "repeats": 5, "expect": expect}
        for n in range(cases)
    ]
    (folder / "evals" / "example.yaml").write_text(
        "tests:\n" + "".join(f"- {json.dumps(t)}\n" for t in tests)
    )
    for test in tests:
        (take.parents[1] / test["name"]).mkdir()
        for number in range(1, 6):
            shutil.copy(take, take.parents[1] / test["name"] / f"take-{number}.json")
    return lambda: run_command(folder, "run", "--mode", "replay")


TESTS = """
import httpx2, pytest

CLIENT = httpx2.Client()

def look_up(text):
    return len(text)

@pytest.mark.cassette({arguments}, tools=["test_sharing:look_up"])
@pytest.mark.parametrize("number", range({tests}))
def test_call(number):
    for call in range(2):
        text = f"{{number}} {{call}} {question}"
        assert CLIENT.post("{url}", json={{"model": "m", {field}}}).status_code == 200
        assert call or look_up(text)
"""
# For each way to share a file: the marker's arguments, and the path and the input of a test's call.
SHARING = {
    "name one cassette": (
        '"one.json", allow_unused=True',
        "chat/completions",
        '"messages": [{"role": "user", "content": text}]',
    ),
    "have `shared=`": ('shared="one.json"', "embeddings", '"input": [text]'),
}


def chat_or_embedding(request):
    if "input" not in request.body.value:
        return model(request)
    vector = [n / 1000 for n in range(256)]
    return as_json({"object": "list", "data": [{"index": 0, "embedding": vector}]})


class Stopwatch:
    """Starts when pytest has started, so that its fixed cost does not flatter the ratio."""

    def pytest_collection(self):
        self.started = time.perf_counter()


def sharing_tests(folder, server, how, mode, count):
    """A pytest run whose tests each have two calls and a tool. It returns its time."""
    arguments, path, field = SHARING[how]
    url, runs = f"{server.url}/v1/{path}", itertools.count()
    source = partial(TESTS.format, arguments=arguments, question=QUESTION, url=url, field=field)

    def run(root, mode):
        root.mkdir(parents=True, exist_ok=True)
        (root / "pyproject.toml").write_text("[tool.pytest.ini_options]")
        (root / "test_sharing.py").write_text(source(tests=count))
        flags = ["-q", "-p", "agentic_test.pytest_plugin", f"--cassette-mode={mode}"]
        with (
            contextlib.chdir(root),
            mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            status = pytest.main(flags, [watch := Stopwatch()])
        assert status == 0, output.getvalue()[-2000:]
        del sys.modules["test_sharing"]
        server.requests.clear()
        return time.perf_counter() - watch.started

    if mode == "record":
        return lambda: run(folder / str(next(runs)), mode)
    run(folder, "record")

    def replay():
        (folder / "one.json").touch()  # Each size meets a file that has just been recorded.
        return run(folder, mode)

    assert (folder / "one.json").exists()
    return replay


def growth_table(rows):
    header = ["size", "it takes", "times the time", "times the memory"]
    table("Ten times the size", header, rows)


def row(name, small, large):
    """`small` and `large` return their times."""
    small()
    base, took = few_times(small), few_times(large)
    # Tracing the memory makes a run several times as long.
    memory = f"{peak_of(large) / peak_of(small):.1f}" if took < 15 else "not measured"
    return [name, f"{base * 1000:.0f} ms", f"{took / base:.1f}", memory]


def sharing(folder, count=50):
    rows = []
    with Loopback(chat_or_embedding) as server:
        for number, (how, mode) in enumerate(itertools.product(SHARING, ("replay", "record"))):
            small, large = (
                sharing_tests(folder / f"t{number}-{n}", server, how, mode, n)
                for n in (count, 10 * count)
            )
            rows.append(row(f"{count} tests that {how}, {mode}", small, large))
    growth_table(rows)


def growth(folder):
    makers = {
        "300 calls": lambda n: replayer(
            folder / f"c{n}.json", lambda chat: separate(300 * n, chat)
        ),
        "2,000 events": lambda n: replayer(
            folder / f"e{n}.json", lambda chat: stream(2000 * n, chat)
        ),
        "107 cases of 5 takes": lambda n: suite(folder / f"s{n}", 107 * n),
    }
    growth_table(
        row(name, partial(cpu_of, make(1)), partial(cpu_of, make(10)))
        for name, make in makers.items()
    )


def misses(folder):
    history = []
    loads = {
        "1,000 recordings": (
            lambda chat: separate(1000, chat),
            lambda: [{"role": "user", "content": f"500 {QUESTION}!"}],
        ),
        "a 100-step conversation": (
            lambda chat: history.extend(conversation(100, chat)),
            lambda: history[1:-1],
        ),
    }
    for name, (load, changed) in loads.items():
        replay = replayer(folder / f"{name}.json", load)

        def miss(replay=replay, changed=changed):
            with contextlib.suppress(CassetteMismatchError):
                replay(lambda chat: chat(messages=changed()))

        base, times = ratios(
            {"open": lambda replay=replay: replay(lambda _: None), "miss": miss}, seconds=2
        )
        yield [name, f"{base * 1000:.1f} ms", f"{times['miss'] - 1:.1f}"]


def first_event(folder):
    with Loopback(model) as server, httpx2.Client() as client:
        sent = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "20"}]}

        def wait():
            start = time.perf_counter()
            with client.stream("POST", f"{server.url}/v1/chat/completions", json=sent) as answer:
                next(answer.iter_lines())
                return time.perf_counter() - start

        added = []
        for _ in range(100):
            plain = wait()
            with use_cassette(folder / "stream.json", mode="record"):
                added.append(wait() - plain)
    return statistics.median(added)


def main(folder):
    print(f"\nRecording adds {first_event(folder) * 1000:.2f} ms to a stream's first event.")
    table(
        "Explaining a miss, in times opening the file",
        ["cassette", "opening", "the miss"],
        list(misses(folder)),
    )
    growth(folder)
    sharing(folder)
