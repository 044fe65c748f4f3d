"""Live runs against a slow and limited model, beside other runners, and replay of a large dataset.

inspect-ai takes part if INSPECT_PYTHON names a Python that has it and openai.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from scale import init_project
from timing import table

HERE = Path(__file__).parent
RATE, CASES = 50, 2000
PYTHONS = {"ours": sys.executable, "pydantic_evals": sys.executable}
if python := os.environ.get("INSPECT_PYTHON"):
    PYTHONS["inspect_ai"] = python


@contextmanager
def model(*arguments):
    command = [sys.executable, HERE / "limited_model.py", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{server.stdout.readline().strip()}/v1"
        finally:
            server.terminate()


def timed(runner, size, concurrency, *limits):
    with model(*limits) as url:
        variables = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "dummy", "INSPECT_DISPLAY": "none"}
        python = PYTHONS.get(runner, sys.executable)
        command = [python, HERE / "runners.py", runner, str(size), str(concurrency)]
        passes, seconds = subprocess.check_output(command, env=os.environ | variables).split()[-2:]
    return int(passes), float(seconds)


def limited():
    for runner in PYTHONS:
        for kind in ("bucket", "window"):
            passes, seconds = timed(runner, CASES, 64, 0.2, RATE, kind)
            # The limit starts with one second's worth of requests in hand.
            yield [runner, kind, CASES - passes, f"{(passes - RATE) / seconds / RATE:.0%}"]


def unlimited():
    for size in (500, 2000):
        rounds = [
            {runner: timed(runner, size, 500, 1, 0, "bucket")[1] for runner in ("gather", *PYTHONS)}
            for _ in range(3)
        ]
        shares = (statistics.median(r["gather"] / r[runner] for r in rounds) for runner in PYTHONS)
        bare = statistics.median(times["gather"] for times in rounds)
        yield [size, f"{bare:.1f} s", *(f"{share:.0%}" for share in shares)]


def replay(folder, rows):
    """The seconds and the peak megabytes of replaying this many rows with the agent of `init`."""
    init_project(folder)
    (take,) = folder.glob("cassettes/*/*/take-1.json")
    (folder / "evals/example.yaml").write_text(
        'tests: [{dataset: rows.csv, expect: {tools: get_order, contains: "{{target}}"}}]'
    )
    lines = [f"r{n},Where is order 1042?,DHL,tag{n % 9}\n" for n in range(rows)]
    (folder / "evals/rows.csv").write_text("id,input,target,tags\n" + "".join(lines))
    for number in range(rows):
        (take.parents[1] / f"r{number}").mkdir()
        shutil.copy(take, take.parents[1] / f"r{number}")
    command = [sys.executable, "-m", "agentic_test", "run", "--mode", "replay"]
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, **quiet).pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main(folder):
    table(
        f"{CASES} cases, 64 at once, 200 ms latency, {RATE} requests a second",
        ["runner", "the limit", "trials lost", "of the allowed rate"],
        list(limited()),
    )
    table(
        "500 at once, 1 s latency, no limit: of the rate of a bare asyncio.gather",
        ["cases", "gather", *PYTHONS],
        list(unlimited()),
    )
    small, large = (replay(folder / str(rows), rows) for rows in (2000, 20_000))
    print(
        f"\nReplaying 2,000 rows takes {small[0]:.1f} s. 20,000 take {large[0] / small[0]:.1f} "
        f"times as long, and {large[1]:.0f} MB."
    )
