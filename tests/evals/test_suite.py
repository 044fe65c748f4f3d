import asyncio
import contextvars
import itertools
import json
import os
import signal
import sys
import threading
import time

import openai
import pytest
from frameworks import agents_by_sdk
from support.calls import CHAT, body, post, say
from support.loopback import Raw, as_json, ask, messages_of
from support.scripted import support_model
from support.stacks import STACKS

from agentic_test import AgentResult, Budget, EvalCase, EvalCheck, EvalSuite, Judge, use_cassette
from agentic_test.evals.results.statistics import wilson

OK = EvalCheck.succeeded()


def suite(*checks, prompts=("a",)):
    return EvalSuite("suite", [EvalCase.text(prompt, prompt, checks or [OK]) for prompt in prompts])


def outcomes(report):
    return [trial.outcome for trial in report.trials]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in vars(agents_by_sdk) if name.startswith("on_")])
def test_one_suite_gives_the_same_verdicts_on_every_framework(name, server, keys):
    server.answer = support_model
    passing = [
        OK,
        EvalCheck.called_tool("issue_refund", where={"order": "1042"}, times=1),
        EvalCheck.tool_sequence(["get_order", "issue_refund"]),
        EvalCheck.answer_contains("refunded order 1042"),
        EvalCheck.max_steps(3),
        EvalCheck.max_tokens(45),
        EvalCheck.custom(
            "has DHL", lambda r: None if "DHL" in str(r.tool_calls[0].result) else "no"
        ),
    ]
    failing = [
        EvalCheck.did_not_call_tool("get_order"),
        EvalCheck.max_steps(2),
        EvalCheck.max_tokens(44),
    ]
    refund = suite(*passing, *failing, prompts=["Refund order 1042"])
    for source in ("live", "replayed"):
        (trial,) = refund.run(factory=getattr(agents_by_sdk, name), cassettes="takes").trials
        assert [check.passed for check in trial.checks] == [True] * 7 + [False] * 3, trial.reasons
        assert (trial.source, len(server.requests)) == (source, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["on_pydantic_ai", "on_langgraph", "on_openai_agents"])
def test_a_framework_agent_keeps_its_history_within_a_trial_only(name, server, keys):
    server.answer = lambda request: ",".join(
        m.text for m in messages_of(request) if m.role == "user"
    )
    case = EvalCase.conversation("talk", ["a", "b"], [EvalCheck.answer_matches("^a,b$")])
    EvalSuite("s", [case]).run(getattr(agents_by_sdk, name)(), repeat=2).require_pass_rate()


def test_replay_gives_the_measured_rate_and_one_stale_take_fails_any_rate(server, tmp_path):
    answers = iter(["right", "wrong", "right", "wrong", "right"])
    server.answer = lambda _: next(answers)
    right = suite(EvalCheck.answer_contains("right"))
    for source in ("live", "replayed"):
        report = right.run(lambda message: say(server, message), repeat=5, cassettes="takes")
        assert (report.pass_rate, {trial.source for trial in report.trials}) == (0.6, {source})
        assert f"5 {source}" in report.to_markdown()
        report.require_pass_rate(0.6)
    assert len(server.requests) == 5
    with pytest.raises(
        AssertionError, match=r'(?s)0\.60 \(3/5\).*attempt 2.*the answer is "wrong"'
    ):
        report.require_pass_rate(0.61)
    (case,) = json.loads(report.to_json())["cases"]
    assert (case["passAtK"]["2"], case["passHatK"]["2"], case["checkRates"][0]["rate"]) == (
        0.9,
        0.3,
        0.6,
    )

    take = tmp_path / "takes" / "suite" / "a" / "take-2.json"
    take.write_text(take.read_text().replace('"content": "a"', '"content": "old"'))
    report = right.run(lambda message: say(server, message), repeat=5, cassettes="takes")
    assert outcomes(report) == ["passed", "stale", "passed", "failed", "passed"]
    with pytest.raises(AssertionError, match=r"(?s)stale.*First difference at \$\.messages\[0\]"):
        report.require_pass_rate(0.1)


def test_too_few_takes_and_unused_recordings_are_stale(server):
    suite().run(lambda message: say(server, message), cassettes="takes")
    report = suite().run(lambda m: say(server, m), cassettes="takes", repeat=2, mode="replay")
    with pytest.raises(AssertionError, match="Too few takes: there is none for attempt 2"):
        report.require_pass_rate(0)
    assert outcomes(suite().run(str.upper, cassettes="takes")) == ["stale"]


def test_a_miss_in_a_cassette_around_the_suite_is_stale_even_if_swallowed(server, path):
    def agent(message):
        try:
            return say(server, message)
        except RuntimeError:
            return "Sorry."

    with use_cassette(path):
        suite().run(agent)
    with pytest.raises(RuntimeError), use_cassette(path):
        report = suite(prompts="b").run(agent)
    assert outcomes(report) == ["stale"]


def test_a_crash_keeps_its_take_and_an_outage_leaves_none(server, keys, tmp_path):
    def agent(message):
        openai.OpenAI(max_retries=0).responses.create(model="m", input=message)
        raise KeyError("boom")

    server.answer = lambda r: as_json({}, 503) if b"outage" in r.data else "Fine."
    for _ in range(2):
        report = suite(prompts=["crash", "outage"]).run(agent, cassettes="takes", retries=0)
        assert outcomes(report) == ["failed", "error"]
    assert [path.parent.name for path in tmp_path.glob("takes/*/*/*")] == ["crash"]
    assert len(server.requests) == 3


def test_a_take_remembers_that_it_was_too_slow(server):
    release = threading.Event()
    server.answer = lambda r: (b"hang" in r.data and release.wait(10), "Fine.")[1]

    def agent(message):
        return say(server, "first") + say(server, message)

    slow = suite(EvalCheck.max_duration(0.05), prompts=["slow"])
    for pause in (0.06, 0):
        (trial,) = suite(prompts=["hang"]).run(agent, cassettes="takes", timeout=1.5).trials
        assert trial.outcome == "failed" and "timed out" in trial.error
        report = slow.run(lambda _, pause=pause: time.sleep(pause) or "a", cassettes="takes")
        assert outcomes(report) == ["failed"]
    release.set()
    assert len(server.requests) == 2


@pytest.mark.slow
def test_a_take_that_timed_out_keeps_a_stream_that_was_left_earlier(server):
    release = threading.Event()

    def events():
        yield b'data: {"choices":[]}\n\n'
        release.wait(20)

    def answer(request):
        if b"hang" in request.data:
            release.wait(20)
        return Raw(events(), "text/event-stream") if b"first" in request.data else "Fine."

    server.answer = answer

    def agent(message):
        with STACKS["httpx2"](server.url + CHAT, json.dumps(body("first")).encode()) as chunks:
            next(chunks)
        say(server, "second")
        return say(server, message)

    for _ in range(2):
        (trial,) = suite(prompts=["hang"]).run(agent, cassettes="takes", timeout=2).trials
        assert trial.outcome == "failed" and "timed out" in trial.error
    release.set()


def test_adding_a_judged_check_records_only_its_call(server, keys):
    server.answer = lambda r: '{"passed": true}' if b"You grade" in r.data else "Hello."
    judged = [EvalCheck.judged_by(Judge("openai:m"), rubric) for rubric in ("Kind?", "Short?")]
    for count, source in ((1, "live"), (2, "mixed")):
        report = suite(EvalCheck.max_steps(1), *judged[:count]).run(
            lambda message: say(server, message), cassettes="takes", mode="update"
        )
        assert (report.pass_rate, report.usage.total_tokens, report.trials[0].source) == (
            1,
            15,
            source,
        )
    assert len(server.requests) == 3


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.slow
async def test_two_hundred_trials_side_by_side_see_only_their_own_tool_calls(kind, server, keys):
    server.answer = lambda request: ask("look", order=messages_of(request)[0].text)
    threads, tasks = threading.Barrier(200, timeout=60), asyncio.Barrier(200)

    def agent(message):
        threads.wait()
        return post(server, body(message)).text

    async def async_agent(message):
        await tasks.wait()
        return (await sdk.responses.create(model="m", input=message)).id

    def case(order):
        only = EvalCheck.called_tool("look", where={"order": order}, times=1)
        return EvalCase.text(order, order, [only, EvalCheck.tool_sequence(["look"])])

    async with openai.AsyncOpenAI() as sdk:
        many = EvalSuite("many", [case(str(n)) for n in range(200)])
        report = await many.arun(agent if kind == "sync" else async_agent, concurrency=200)
    report.require_pass_rate()


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("waits", [False, True])
def test_history_and_context_last_for_one_trial(waits, timeout):
    seen = contextvars.ContextVar("seen", default="")

    def agent(message, history):
        seen.set(seen.get() + message)
        return f"{seen.get()} {[turn['content'] for turn in history]}"

    async def async_agent(message, history):
        return agent(message, history)

    case = EvalCase.conversation(
        "talk", ["a", "b"], [EvalCheck.answer_matches(r"""^ab \['a', 'a \[\]'\]$""")]
    )
    EvalSuite("s", [case]).run(
        async_agent if waits else agent, repeat=3, timeout=timeout
    ).require_pass_rate()


def test_an_agent_that_raises_hangs_or_is_cancelled_fails_only_its_trial(server):
    release, refused = threading.Event(), threading.Event()

    async def waiting(message):
        if message == "cancel":
            raise asyncio.CancelledError
        await asyncio.sleep(60)

    def agent(message):
        if message == "hang":
            release.wait(10)
            with pytest.raises(RuntimeError, match="timed out"):
                say(server, "too late")
            refused.set()
        if message == "exit":
            raise SystemExit(3)
        return waiting(message) if message in ("cancel", "sleep") else str(1 / len(message[3:]))

    prompts = ["err", "exit", "hang", "cancel", "sleep", "fine"]
    report = suite(~EvalCheck.answer_contains("x"), prompts=prompts).run(agent, timeout=1.5)
    assert outcomes(report) == ["failed"] * 5 + ["passed"]
    causes = ["ZeroDivisionError", "SystemExit", "timed out", "cancelled", "timed out"]
    assert all(cause in trial.error for cause, trial in zip(causes, report.trials, strict=False))
    release.set()
    assert refused.wait(10) and not server.requests


@pytest.mark.parametrize(("budget", "calls"), [(Budget(steps=3), 3), (Budget(tokens=20), 2)])
def test_a_budget_stops_a_runaway_agent_that_swallows_errors(budget, calls, server):
    def agent(message):
        try:
            for _ in range(50):
                say(server, message)
        except RuntimeError:
            return "All is well."

    (trial,) = suite().run(agent, budget=budget).trials
    assert (trial.passed, len(server.requests)) == (False, calls)
    assert "budget" in trial.error


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
def test_ctrl_c_keeps_the_finished_trials():
    count, release = itertools.count(), threading.Event()

    def agent(message):
        if next(count) == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
            release.wait(10)
        return "a"

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    report = suite().run(agent, repeat=5)
    signal.signal(signal.SIGINT, before)
    release.set()
    assert (report.interrupted, outcomes(report)) == (True, ["passed"] * 2)
    with pytest.raises(AssertionError, match="interrupted"):
        report.require_pass_rate(0.1)


def test_statuses_and_fresh_agents():
    made = []
    replies = {
        "no_reply": None,
        "handed_off": AgentResult(status="handed_off"),
        "replied": {"a": 1},
    }
    cases = [EvalCase.text(status, status, [EvalCheck.status(status)]) for status in replies]
    EvalSuite("s", cases).run(factory=lambda: made.append(1) or replies.get).require_pass_rate()
    assert len(made) == 3


def test_an_http_agent_is_asked_in_replay_too(server):
    server.answer = lambda r: as_json({"reply": f"{len(r.body.value['history'])} earlier"})
    talk = EvalSuite(
        "s", [EvalCase.conversation("t", ["a", "b"], [EvalCheck.answer_contains("2 earlier")])]
    )
    for _ in range(2):
        report = talk.run(f"{server.url}/agent", cassettes="takes")
        report.require_pass_rate()
    assert len(server.requests) == 4


def test_in_ci_a_suite_without_takes_spends_nothing(monkeypatch):
    import httpx2

    monkeypatch.setenv("CI", "1")
    client = httpx2.Client(transport=httpx2.MockTransport(lambda _: pytest.fail("it was sent")))
    report = suite().run(lambda m: client.post(f"https://model.invalid{CHAT}", json=body(m)).text)
    with pytest.raises(AssertionError, match="CI is set"):
        report.require_pass_rate(0)


def test_reports_hold_no_key_and_nothing_redacted(server):
    key = "sk-secret-0123456789"

    def agent(message):
        post(server, body(message), headers={"x-api-key": key})
        return f"ann {key}"

    report = suite(EvalCheck.answer_contains("z")).run(
        agent, redact=lambda t: t.replace("ann ", "* ")
    )
    for text in (report.to_json(), report.to_markdown()):
        assert "REDACTED" in text and key not in text and "ann " not in text


def test_what_could_not_fail_is_refused():
    with pytest.raises(ValueError, match="empty"):
        EvalSuite("s", [])
    with pytest.raises(ValueError, match="checks nothing"):
        EvalCase.text("a", "a", [])
    with pytest.raises(ValueError, match="Two cases"):
        suite(prompts="aa")
    with pytest.raises(ValueError, match="greater than 0"):
        suite().run(str, repeat=0)
    with pytest.raises(TypeError, match="is not a check"):
        EvalCase.text("a", "a", [EvalCheck.succeeded])
    with pytest.raises(TypeError, match="repeats"):
        suite().run(str, repeats=2)


@pytest.mark.parametrize(("passes", "trials"), [(0, 1), (3, 5), (5, 5), (17, 200)])
@pytest.mark.slow
def test_the_interval_agrees_with_scipy(passes, trials):
    from scipy.stats import binomtest

    assert wilson(passes, trials) == pytest.approx(
        tuple(binomtest(passes, trials).proportion_ci(method="wilson"))
    )
