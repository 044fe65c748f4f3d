"""A trial's verdict rests on complete evidence, and a take is replaced only by a whole run."""

import asyncio
import os
import queue
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from support.calls import body, post, python, say
from support.command import command, echo_project, report, short, write
from support.loopback import as_json

from agentic_test import CassetteError, EvalCase, EvalCheck, EvalSuite, load_trace, use_cassette
from agentic_test.errors import TrialStoppedError


def suite(*checks, name="s", prompts=("a",)):
    checks = checks or [EvalCheck.succeeded()]
    return EvalSuite(name, [EvalCase.text(f"c{n}", text, checks) for n, text in enumerate(prompts)])


def outcomes(result):
    return [trial.outcome for trial in result.trials]


@pytest.mark.parametrize(
    "options", [{}, {"cassettes": "takes"}, {"cassettes": "takes", "mode": "live"}]
)
@pytest.mark.parametrize("whose", ["agent", "judge"])
def test_an_outage_is_an_error_in_every_mode(options, whose, server):
    server.answer = lambda _: as_json({}, 401)
    agent = (lambda text: post(server, body(text)) and "Sorry.") if whose == "agent" else str
    checks = [EvalCheck.judged_by("openai:m", "It is kind.")] if whose == "judge" else []
    assert outcomes(suite(*checks).run(agent, **options)) == ["error"]


def test_a_worker_that_serves_two_trials_fails_them_both(server):
    jobs, both, started = queue.Queue(), threading.Barrier(2, timeout=10), threading.Lock()

    def work():
        while job := jobs.get():
            with suppress(Exception):
                say(server, job[0])
            job[1].set()

    def agent(text):
        if started.acquire(blocking=False):
            threading.Thread(target=work, daemon=True).start()
        both.wait()
        jobs.put((text, done := threading.Event()))
        done.wait(10)
        both.wait()
        return "ok"

    result = suite(prompts="ab").run(agent, concurrency=2, cassettes="takes")
    jobs.put(None)
    assert outcomes(result) == ["failed"] * 2 and not Path("takes").exists()
    assert "Cannot tell who owns" in result.trials[0].error


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [1, 2])
@pytest.mark.filterwarnings("ignore:.*outlived")
def test_the_late_call_of_a_trial_that_timed_out_is_no_other_trials(server, at_once):
    # The quick trials start only once the slow ones have timed out.
    everyone = threading.Barrier(2 * at_once, timeout=10)

    def work(text):
        everyone.wait()
        # The first refuses it until the cancelled task has ended, and the second from then on.
        with suppress(TrialStoppedError, CassetteError):
            say(server, text)
        everyone.wait()
        return "ok"

    async def agent(text):
        return await asyncio.to_thread(work, text)

    cases = suite(prompts=["slow"] * at_once + ["quick"] * at_once)
    result = cases.run(agent, concurrency=at_once, timeout=3, cassettes="takes")
    assert outcomes(result) == ["failed"] * at_once + ["passed"] * at_once, result.trials[-1].error
    assert [b"quick" in sent.data for sent in server.requests] == [True] * at_once


def test_a_tool_that_raises_in_replay_is_a_failure_with_its_traceback(server):
    def look_up_order():
        return orders["1042"]

    def agent(text):
        return say(server, text) + say(server, look_up_order())

    orders = {"1042": "shipped"}
    suite().run(agent, cassettes="takes")
    orders.clear()
    result = suite().run(agent, cassettes="takes")
    assert outcomes(result) == ["failed"]
    assert 'in look_up_order\n    return orders["1042"]\nKeyError' in result.cases[0].reason


@pytest.mark.parametrize("mode", ["record", "update"])
@pytest.mark.parametrize("status", [None, 400, 404, 422])
def test_a_failed_run_without_an_answer_never_replaces_a_take(mode, status, server):
    def broken(text):
        if status:
            httpx.get(f"{server.url}/v1/models", headers={"user-agent": "OpenAI/Python"})
        return say(server, "changed") if status else {}["OPENAI_API_KEY"]

    suite().run(lambda text: say(server, text), cassettes="takes")
    (take,) = Path("takes").rglob("*.json")
    before = take.read_bytes()
    error = as_json({"error": {"message": "in words that are new"}}, status)
    server.answer = lambda request: error if request.data else as_json({"data": []})
    (trial,) = suite().run(broken, cassettes="takes", mode=mode).trials
    assert take.read_bytes() == before and "the earlier take was kept" in trial.error


def test_two_suites_never_share_a_take_and_an_older_take_is_still_found(server):
    def run(name, mode):
        chosen = suite(name=name, prompts=[name])
        return outcomes(chosen.run(lambda text: say(server, text), cassettes="takes", mode=mode))

    run("support", "record")
    shutil.move("takes/support/c0", "takes/c0")
    assert (
        run("billing", "update") + run("billing", "replay") + run("support", "replay")
        == ["passed"] * 3
    )
    assert load_trace("takes/c0/take-1.json").answer == "You said: support"


def test_suites_of_one_name_in_two_files_are_refused():
    source = "EvalSuite('s', [EvalCase.text('c', text, [EvalCheck.succeeded()])])"
    first, second = (eval(compile(source, f"{n}.py", "eval"), globals(), {"text": n}) for n in "ab")
    first.run(str, cassettes="takes")
    with pytest.raises(ValueError, match=r'a\.py also has a suite "s"'):
        second.run(str, cassettes="takes")


def test_calls_that_followed_one_another_are_stored_so_whichever_thread_made_them(server, path):
    turns = {letter: threading.Event() for letter in "zyx-"}

    def work(letter, following):
        turns[letter].wait(10)
        say(server, letter)
        turns[following].set()

    with use_cassette(path):
        for pair in ("x-", "yx", "zy"):
            threading.Thread(target=work, args=pair).start()
        turns["z"].set(), turns["-"].wait(10)
    assert [call.messages[0].text for call in load_trace(path).calls] == list("zyx")


def test_a_final_answer_stays_last_after_calls_that_raced(server, path):
    both, echo = threading.Barrier(2, timeout=10), server.answer
    server.answer = lambda request: (b"z" in request.data and both.wait(), echo(request))[1]

    async def agent():
        await asyncio.gather(*(asyncio.to_thread(say, server, text) for text in ("z2", "z1")))
        await asyncio.to_thread(say, server, "a summary")

    with use_cassette(path):
        asyncio.run(agent())
    assert [call.messages[0].text for call in load_trace(path).calls] == ["z1", "z2", "a summary"]


@pytest.mark.parametrize("status", ["", "0", "3"])
def test_an_exit_during_the_agents_import_is_no_pass(status):
    echo_project([short("a")], agent=f"import sys\nsys.exit({status})")
    done = command("run")
    assert (done.returncode, "it called sys.exit() (at bot.py:3)" in done.stderr) == (2, True)


def test_an_exit_in_a_check_is_no_pass():
    assert outcomes(suite(EvalCheck.custom("it holds", lambda run: exit(0))).run(str)) == ["failed"]


@pytest.mark.skipif(os.name == "nt", reason="it makes symbolic links")
def test_a_linked_folder_is_run_and_a_broken_link_is_an_error():
    echo_project([short("a")])
    write("shared/b.json", {"tests": [short("b", passes=False)]})
    os.symlink("../shared", "evals/linked"), os.symlink("../evals", "shared/circle")
    assert [case["name"] for case in report("run", code=1)["cases"]] == ["a", "b"]
    shutil.rmtree("shared")
    assert "evals/linked is a link that leads nowhere" in command("run").stderr


def test_a_shard_of_other_eval_files_cannot_be_merged():
    for shard, passes in ("2/2", True), ("1/2", False):
        echo_project([short("a"), short("b", passes)])
        command("run", "--shard", shard, "--json", f"shards/{shard[0]}.json")
    done = command("runs", "merge", "shards")
    assert (done.returncode, "on the same eval files" in done.stderr) == (2, True)


def test_the_baseline_previous_is_the_run_just_before():
    for passes in (False, True):
        echo_project([short("a", passes)])
        command("run")
    echo_project([short("a", passes=False)])
    (case,) = report("run", "--baseline", "previous", code=1)["comparison"]["cases"]
    assert (case["before"]["passRate"], case["after"]["passRate"]) == (1, 0)


@pytest.mark.parametrize(
    "when", ["raise KeyboardInterrupt", "def reply(_): raise KeyboardInterrupt"]
)
def test_ctrl_c_exits_130_whenever_it_comes(when):
    echo_project([short("a")])
    command("run")
    echo_project([short("a")], agent=when)
    assert command("run", "--baseline", "latest", "--fail-on-regression").returncode == 130


def test_the_judge_uses_an_anthropic_token(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token-0a1b2c3d4e5f")
    server.answer = lambda _: '{"pass": true}'
    assert outcomes(suite(EvalCheck.judged_by("anthropic:m", "It is kind.")).run(str)) == ["passed"]
    headers = server.requests[0].headers
    assert (headers["authorization"], "x-api-key" in headers) == (
        "Bearer token-0a1b2c3d4e5f",
        False,
    )


UNITTEST = """
import atexit, contextlib, os, unittest
atexit.register(print, "the last exit handler ran")
from agentic_test import *

class Test(unittest.TestCase):
    def test(self):
        model = cassette_function("c.json", live=lambda: str)
        with eval(os.environ["CATCH"]):
            model(os.environ["TEXT"])
"""


@pytest.mark.slow
def test_a_swallowed_miss_fails_a_process_without_pytest_and_an_expected_one_does_not():
    write("test_a.py", UNITTEST)
    swallow, expect = "contextlib.suppress(Exception)", "self.assertRaises(CassetteMismatchError)"
    cases = ("a", swallow), ("b", swallow), ("b", expect)
    runs = [
        python("-m", "unittest", TEXT=text, CATCH=catch, PYTEST_CURRENT_TEST="")
        for text, catch in cases
    ]
    assert [done.returncode for done in runs] == [0, 1, 0]
    assert runs[1].stdout == "the last exit handler ran\n"
    assert runs[1].stderr.endswith("AGENTIC_RECORD=1 python -m unittest\n")
