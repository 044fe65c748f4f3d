"""One timed run of an eval runner, in a process of its own. It prints its passes and its seconds.

Its arguments are the runner, the number of cases and the concurrency. Every runner has the same
agent: one call through the openai SDK, with the SDK's own two retries.
"""

import asyncio
import sys
import tempfile
import time

import openai

CLIENT = openai.AsyncOpenAI()


async def agent(message):
    messages = [{"role": "user", "content": message}]
    answer = await CLIENT.chat.completions.create(model="m", messages=messages)
    return answer.choices[0].message.content


def gather(concurrency):
    async def run(messages):
        places = asyncio.Semaphore(concurrency)

        async def one(message):
            async with places:
                return await agent(message)

        answers = await asyncio.gather(*map(one, messages), return_exceptions=True)
        return answers.count("yes")

    return run


def ours(concurrency):
    from agentic_test import EvalCase, EvalCheck, EvalSuite

    async def run(messages):
        suite = EvalSuite(
            "s", [EvalCase.text(m, m, [EvalCheck.answer_contains("yes")]) for m in messages]
        )
        report = await suite.arun(agent, concurrency=concurrency, cassettes=FOLDER, mode="record")
        return sum(trial.passed for trial in report.trials)

    return run


def pydantic_evals(concurrency):
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import Contains

    async def run(messages):
        cases = [Case(name=message, inputs=message) for message in messages]
        dataset = Dataset(name="s", cases=cases, evaluators=[Contains("yes")])
        report = await dataset.evaluate(agent, max_concurrency=concurrency, progress=False)
        return len(report.cases)

    return run


def inspect_ai(concurrency):
    """It calls the model itself, because that is where its retries and its limits are."""
    from inspect_ai import Task, eval_async
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes

    async def run(messages):
        task = Task([Sample(message, target="yes") for message in messages], scorer=includes())
        (log,) = await eval_async(
            task,
            model="openai-api/openai/m",
            max_connections=concurrency,
            fail_on_error=False,
            log_dir=FOLDER,
        )
        return log.results.completed_samples

    return run


async def main(runner, size, concurrency):
    run = globals()[runner](concurrency)
    await run(["warm-up"])
    start = time.perf_counter()
    passes = await run([f"q{number}" for number in range(size)])
    print(passes, time.perf_counter() - start)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as FOLDER:
        asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
