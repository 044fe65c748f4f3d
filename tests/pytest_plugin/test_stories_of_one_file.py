"""Random runs of tests that name one file. `STORIES` sets the number of stories."""

import os
import random

import pytest
from support.loopback import as_json, ask

CUSTOMERS = ["ann", "bob", "cid"]
TESTS = f"""
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.openai import OpenAIChatModel
    from openai import AsyncOpenAI
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=AsyncOpenAI(api_key="dummy", max_retries=0))
    agent = Agent(OpenAIChatModel("m", provider=provider), deps_type=str)

    @agent.tool
    def balance(ctx: RunContext[str]) -> str:
        return f"of {{ctx.deps}}"

    @pytest.mark.cassette("one.json", allow_unused=True, tools=["*"])
    @pytest.mark.parametrize("name", {CUSTOMERS}[:: int(os.environ["ORDER"])])
    def test_balance(name):
        assert agent.run_sync(os.environ[name], deps=name).output == f"of {{name}}"
        assert os.environ["FAILS"] != name
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.getenv("STORIES", "1"))))
def test_each_test_replays_what_it_last_passed_with(suite, server, monkeypatch, seed):
    rng, run, down = random.Random(seed), suite(TESTS), []
    has_new_ids = seed % 2 == 1  # A local model may give every call the same id.

    def answer(sent):
        last = sent.body.fields["messages"][-1]
        if last["role"] != "tool":
            return ask("balance", f"call_{len(server.requests) * has_new_ids}")
        is_down = any(f"I am {name}".encode() in sent.data for name in down)
        return as_json({}, 503) if is_down else last["content"]

    server.answer, recorded, failed = answer, set(), set()
    for name in CUSTOMERS:
        monkeypatch.setenv(name, f"I am {name}.")
    for step in range(4):
        mode = rng.choice(["record", "update"] + ["auto"] * 2 * (step == 0))
        chosen = rng.sample(CUSTOMERS, rng.choice([1, 2, 3, 3]))
        trouble, victim = rng.choice(["none", "outage", "failure", "edit"]), rng.choice(chosen)
        print("step", mode, chosen, trouble, victim)
        down[:] = [victim] * (trouble == "outage")
        monkeypatch.setenv("FAILS", victim * (trouble == "failure"))
        monkeypatch.setenv("ORDER", rng.choice(["1", "-1"]))
        if trouble == "edit":
            monkeypatch.setenv(victim, f"{os.environ[victim]} Please.")
        only = ["-k", " or ".join(chosen)] if len(chosen) < len(CUSTOMERS) else []
        output = run(f"--cassette-mode={mode}", "-rp", *only).stdout.str()
        passed = {
            name for name in chosen if f"PASSED test_agent.py::test_balance[{name}]" in output
        }
        if trouble == "failure":  # Its failure may stand until it is recorded again.
            failed.add(victim)
        assert passed >= set(chosen) - failed - set(down)

        monkeypatch.setenv("FAILS", "")
        everyone = run("--cassette-mode=replay").stdout.str()
        assert "assert 'of " not in output + everyone, "a test got another's balance"
        if recorded := recorded | passed:
            paid = len(server.requests)
            replay = run("--cassette-mode=replay", "-k", " or ".join(recorded))
            assert (replay.parseoutcomes().get("passed"), len(server.requests)) == (
                len(recorded),
                paid,
            )
