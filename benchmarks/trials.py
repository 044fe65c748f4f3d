"""What the runner itself costs, with an agent that does nothing."""

import statistics

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains
from timing import cpu_of, peak_of, table

from agentic_test import EvalCase, EvalCheck, EvalSuite

SIZE = 1000


def echo(message):
    return message


async def echo_async(message):
    return message


def ours(size, agent):
    cases = [
        EvalCase.text(f"case {n}", "yes", [EvalCheck.answer_contains("yes")]) for n in range(size)
    ]
    return lambda: EvalSuite("trivial", cases).run(agent).require_pass_rate()


def theirs(size, agent):
    cases = [Case(name=f"case {n}", inputs="yes") for n in range(size)]
    dataset = Dataset(name="trivial", cases=cases, evaluators=[Contains("yes")])
    return lambda: dataset.evaluate_sync(agent, progress=False)


def compared(work, base, rounds):
    """The median CPU time of `work`, and its median ratio to that of `base` in the same round."""
    base()
    pairs = [(cpu_of(work), cpu_of(base)) for _ in range(rounds)]
    return statistics.median(a for a, _ in pairs), statistics.median(a / b for a, b in pairs)


def main(_):
    rows = []
    for kind, agent in (("async", echo_async), ("sync", echo)):
        seconds, ratio = compared(ours(SIZE, agent), theirs(SIZE, agent), rounds=5)
        rows.append([kind, f"{seconds / SIZE * 1000:.2f} ms", f"{ratio:.2f}"])
    table("The CPU for an attempt that does nothing", ["agent", "ours", "of pydantic-evals"], rows)
    small, large = ours(SIZE, echo_async), ours(10 * SIZE, echo_async)
    growth = [
        f"{compared(large, small, rounds=3)[1]:.1f}",
        f"{peak_of(large) / peak_of(small):.1f}",
    ]
    table("10,000 async attempts, in times 1,000", ["CPU", "peak memory"], [growth])
