"""The calls that we make ourselves are sent again by the same rules as an agent's."""

import time

import pytest
from support.calls import say
from support.command import command, write
from support.loopback import as_json

from agentic_test import EvalCase, EvalCheck, EvalSuite, Judge, ModelError, use_cassette

pytestmark = pytest.mark.usefixtures("keys")

YES = '{"passed": true}'


def failing_first(count, then, status=503, **headers):
    failures = [as_json({}, status, **headers)] * count
    return lambda _: failures.pop() if failures else then


def verdict():
    return Judge("openai:m").verdict("It is polite.", "Hello.", scored=False)


@pytest.mark.parametrize(("retries", "sent"), [(0, 1), (2, 3)])
@pytest.mark.parametrize(
    "check",
    [
        EvalCheck.judged_by("openai:m", "It is polite."),
        EvalCheck.similar("openai:e", reference="Hello."),
    ],
    ids=["judge", "embedder"],
)
def test_in_an_attempt_they_get_the_runs_retries_and_no_more(check, retries, sent, server):
    server.answer = failing_first(99, None)
    report = EvalSuite("s", [EvalCase.text("c", "Hello.", [check])]).run(str, retries=retries)
    assert (report.trials[0].outcome, len(server.requests)) == ("error", sent)


def test_outside_an_attempt_a_judge_gets_the_retries_of_the_settings(server):
    write("pyproject.toml", "[tool.agentic-test]\nretries = 1\n")
    server.answer = failing_first(99, None)
    with pytest.raises(ModelError, match="status 503"):
        verdict()
    assert len(server.requests) == 2


def test_a_judge_waits_as_asked_and_its_cassette_replays(server, path):
    server.answer = failing_first(1, YES, 429, retry_after_ms="200")
    began = time.perf_counter()
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode):
            assert verdict().passed
    assert time.perf_counter() - began >= 0.2 and len(server.requests) == 2


@pytest.mark.parametrize(("status", "sent"), [(503, 3), (429, 3), (400, 1)])
def test_drift_gives_up_after_its_retries(status, sent, server, path):
    with use_cassette(path):
        say(server, "a")
    server.requests.clear()
    server.answer = failing_first(99, None, status)
    assert command("drift", "--retries", "2").returncode == 2
    assert len(server.requests) == sent
