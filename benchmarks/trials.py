"""What the runner itself costs, with an agent that does nothing."""

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains
from timing import ratios, table

from agentic_test import EvalCase, EvalCheck, EvalSuite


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


def main(_):
    rows = []
    for kind, agent in (("sync", echo), ("async", echo_async)):
        base, times = ratios(
            {"ours": ours(1000, agent), "theirs": theirs(1000, agent), "more": ours(10_000, agent)},
            seconds=45,
        )
        rows.append(
            [kind, f"{base * 1000:.0f} ms", f"{times['theirs']:.2f}", f"{times['more']:.1f}"]
        )
    header = ["agent", "our 1,000", "pydantic-evals' 1,000", "our 10,000"]
    table("Trivial trials, in times our 1,000", header, rows)
