"""Live runs against a model with a rate limit, beside other runners. Each takes 40 seconds."""

from throughput import PYTHONS, timed
from timing import table

RATE, CASES = 50, 2000


def limited():
    for runner in PYTHONS:
        for kind in ("bucket", "window"):
            passes, seconds = timed(runner, CASES, 64, 0.2, RATE, kind)
            # The limit starts with one second's worth of requests in hand.
            yield [runner, kind, CASES - passes, f"{(passes - RATE) / seconds / RATE:.0%}"]


def main(_):
    table(
        f"{CASES} cases, 64 at once, 200 ms latency, {RATE} requests a second",
        ["runner", "the limit", "trials lost", "of the allowed rate"],
        list(limited()),
    )
