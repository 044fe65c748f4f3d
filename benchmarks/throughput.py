"""Live runs against a slow model, beside other runners.

inspect-ai takes part if INSPECT_PYTHON names a Python that has it and openai.
"""

import os
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from timing import table

HERE = Path(__file__).parent
ATTEMPTS = 1500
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


def main(_):
    rounds = [
        {runner: timed(runner, ATTEMPTS, 500, 1, 0, "bucket") for runner in ("gather", *PYTHONS)}
        for _ in range(3)
    ]
    assert all(passes == ATTEMPTS for one in rounds for passes, _ in one.values())
    shares = (statistics.median(r["gather"][1] / r[name][1] for r in rounds) for name in PYTHONS)
    bare = statistics.median(one["gather"][1] for one in rounds)
    table(
        "500 at once, 1 s latency, takes recorded: of the rate of a bare asyncio.gather",
        ["attempts", "gather", *PYTHONS],
        [[ATTEMPTS, f"{bare:.1f} s", *(f"{share:.0%}" for share in shares)]],
    )
