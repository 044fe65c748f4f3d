"""Kill a process that is saving, 100 times, and print what was on disk after each kill.

Run it as a script with `cassette` or `run`. It forks, so that each victim starts warm.
"""

import contextlib
import gc
import io
import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import httpx

from agentic_test import load_trace, use_cassette
from agentic_test.cli import main
from agentic_test.reports.store import Store


def record(letter):
    answer = {"choices": [{"message": {"content": letter * 500_000}}]}
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=answer)))
    with use_cassette("saved.json", mode="record"):
        client.post("http://127.0.0.1/v1/chat/completions", json={"model": "m", "messages": []})


def look_at_cassette():
    (call,) = load_trace("saved.json").calls
    return [call.text[0], len(call.text)]


def run(_):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        main(["run", "--format", "text", "--json", "report.json"])


def look_at_runs():
    store = Store(Path.cwd())
    assert len(store.load("report.json").trials) == 5
    for summary in store.folder.glob("*/summary.json"):
        json.loads(summary.read_bytes())
    for page in store.folder.glob("*/report.html"):
        assert page.read_text().rstrip().endswith("</html>")
    found = [[saved.state, len(saved.trials)] for saved in map(store.load, store.ids())]
    shutil.rmtree(store.folder, ignore_errors=True)
    return found


save, look = {"cassette": (record, look_at_cassette), "run": (run, look_at_runs)}[sys.argv[1]]
save("a")
gc.freeze()  # Or a collection in a victim would copy all the memory that it shares.
began = time.perf_counter()
save("a")
one_save, moments = time.perf_counter() - began, random.Random(1)
for _ in range(100):
    if not (victim := os.fork()):
        try:
            for letter in itertools.islice(itertools.cycle("ba"), 1000):
                save(letter)
        finally:
            os._exit(1)
    time.sleep(moments.expovariate(1) * 1.5 * one_save)
    os.kill(victim, signal.SIGKILL)
    assert os.waitpid(victim, 0)[1] == signal.SIGKILL
    print(json.dumps(look()), flush=True)
