"""How cost grows with size, and what a miss and a live stream cost."""

import contextlib
import gc
import io
import json
import shutil
import statistics
import time
import tracemalloc

import httpx2
from replay import conversation, model, prose, stream, through_httpx2
from support.loopback import Loopback
from timing import ratios, table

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


def peak(work):
    gc.collect()
    tracemalloc.start()
    work()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size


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
    for name, make in makers.items():
        small, large = make(1), make(10)
        base, times = ratios({"small": small, "large": large}, seconds=4)
        yield [
            name,
            f"{base * 1000:.0f} ms",
            f"{times['large']:.1f}",
            f"{peak(large) / peak(small):.1f}",
        ]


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
            {"open": lambda replay=replay: replay(lambda _: None), "miss": miss}, seconds=4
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
    table(
        "Ten times the size",
        ["size", "replay", "times the time", "times the memory"],
        list(growth(folder)),
    )
