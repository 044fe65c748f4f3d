"""The scheduler keeps requests under way, and what one attempt costs does not grow with the run."""

import asyncio
import os
import threading
import time

import pytest
from support.calls import body, post

from agentic_test import EvalCase, EvalCheck, EvalSuite
from agentic_test.wire import scope

SECRET = "Zq8v3Lx7Tn2Wd9Kp4Hs6"


def suite(size, *checks):
    checks = checks or [EvalCheck.succeeded()]
    return EvalSuite("s", [EvalCase.text(f"c{n}", str(n), checks) for n in range(size)])


def test_a_take_that_waits_for_the_disk_holds_up_no_other(monkeypatch):
    both = threading.Barrier(2, timeout=10)
    monkeypatch.setattr(os, "fsync", lambda _: both.wait())

    async def agent(text):
        return text

    suite(2).run(agent, cassettes="takes", concurrency=2).require_pass_rate()


def test_the_wait_for_a_worker_is_not_the_agents_time(monkeypatch):
    async def agent(text):
        await asyncio.sleep(0.02 * int(text))
        return text

    check = EvalCheck.succeeded()
    result = type(check).result
    monkeypatch.setattr(type(check), "result", lambda *args: time.sleep(1) or result(*args))
    first, second = suite(2, check).run(agent, concurrency=2).trials
    assert second.latency_ms < first.duration_ms - 100


def test_an_attempt_does_not_descend_from_the_one_before():
    depths = set()
    suite(5).run(lambda _: depths.add(len(scope.current_strand().branch)))
    assert len(depths) == 1


def test_each_agent_with_a_timeout_has_its_own_thread_and_one_may_hang():
    threads, release = [], threading.Event()

    def agent(text):
        threads.append(threading.current_thread())
        return text != "1" or release.wait(10)

    report = suite(4).run(agent, timeout=1.5)
    release.set()
    assert [trial.passed for trial in report.trials] == [True, False, True, True]
    assert len(set(threads)) == 4
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("is_blocked", [True, False])
def test_a_timeout_says_if_another_attempt_has_blocked_the_loop(is_blocked):
    release = threading.Event()

    async def agent(text):
        if is_blocked and text == "0":
            release.wait(10)
        await asyncio.sleep(10)

    report = suite(2).run(agent, timeout=2, concurrency=2)
    release.set()
    for trial in report.trials:
        assert "timed out after 2 seconds" in trial.error
        assert ("the event loop was blocked" in trial.error) == is_blocked


def test_a_secret_that_is_set_after_a_call_mentions_it_is_not_saved(server, monkeypatch, tmp_path):
    def agent(text):
        post(server, body(f"It is {SECRET}"))
        monkeypatch.setenv("SHOP_TOKEN", SECRET)
        post(server, body(text))
        return "done"

    suite(1).run(agent, cassettes=tmp_path / "takes").require_pass_rate()
    (take,) = tmp_path.glob("takes/**/take-1.json")
    assert "It is [REDACTED]" in take.read_text()
    assert SECRET not in take.read_text()
