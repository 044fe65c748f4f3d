import asyncio
import time

import anthropic
import botocore.exceptions
import httpx2
import openai
import pytest
import urllib3
from google.genai import errors as genai_errors
from support.clients import CLIENTS, client_names, run, turns
from support.stacks import STACKS, fetch

from agentic_test import (
    Budget,
    EvalCase,
    EvalCheck,
    EvalSuite,
    FakeChatModel,
    FakeClock,
    FakeError,
    FakeReply,
    capture,
)


@pytest.fixture(autouse=True)
def nothing_is_sent(server):
    yield
    assert not server.requests


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", client_names())
def test_one_script_answers_every_client_without_a_key(name, stream):
    with FakeChatModel(["Hello there."]) as fake:
        assert run(name, "Hi", stream) == "Hello there."
    assert [request.messages[-1].text for request in fake.requests] == ["Hi"]


def test_tool_calls_and_refusals_arrive_as_the_sdks_own():
    both = FakeReply.tool_calls(("get", {"order": "1042"}), ("ping", {}))
    with (
        FakeChatModel([both, both, FakeReply.refusal("No."), FakeReply.refusal()]),
        capture() as trace,
    ):
        with openai.OpenAI().chat.completions.stream(model="m", messages=turns("a")) as events:
            calls = events.get_final_completion().choices[0].message.tool_calls
        assert [call.function.arguments for call in calls] == ['{"order":"1042"}', "{}"]
        asked = {"model": "m", "max_tokens": 9, "messages": turns("a")}
        with anthropic.Anthropic().messages.stream(**asked) as events:
            assert [use.input for use in events.get_final_message().content] == [
                {"order": "1042"},
                {},
            ]
        answer = openai.OpenAI().chat.completions.create(model="m", messages=turns("a"))
        assert answer.choices[0].message.refusal == "No."
        assert anthropic.Anthropic().messages.create(**asked).stop_reason == "refusal"
    assert len({call.id for call in trace.tool_calls}) == 4


def stainless(sdk):
    return [
        sdk.RateLimitError,
        sdk.InternalServerError,
        sdk.BadRequestError,
        sdk.APITimeoutError,
        (sdk.APIConnectionError, httpx2.RemoteProtocolError),
    ]


FAILURES = [
    FakeReply.rate_limit(),
    FakeReply.server_error(),
    FakeReply.context_overflow(),
    FakeReply.timeout(),
    FakeReply.broken_stream(),
]
GENAI = [genai_errors.ClientError, genai_errors.ServerError, genai_errors.ClientError]
BOTO = ["ThrottlingException", "InternalServerException", "ValidationException"]
RAISED = {
    "openai_chat": stainless(openai),
    "openai_responses_async": stainless(openai),
    "anthropic_messages": stainless(anthropic),
    "genai": [*GENAI, httpx2.ReadTimeout, httpx2.RemoteProtocolError],
    "boto3_converse": [
        *BOTO,
        botocore.exceptions.ReadTimeoutError,
        urllib3.exceptions.ProtocolError,
    ],
}


@pytest.mark.parametrize("number", range(5), ids=["429", "500", "overflow", "timeout", "broken"])
@pytest.mark.parametrize("name", RAISED)
def test_each_sdk_raises_its_own_exception(name, number):
    expected = RAISED[name][number]
    with FakeClock(), FakeChatModel([FAILURES[number]] * 9), pytest.raises(Exception) as caught:
        run(name, "a", True)
    error = caught.value
    assert (
        type(error).__name__ == expected
        if isinstance(expected, str)
        else isinstance(error, expected)
    )


def test_a_broken_stream_gives_its_text_first():
    said = []
    with (
        FakeChatModel([FakeReply.broken_stream("Half an")]),
        pytest.raises(RAISED["openai_chat"][4]),
    ):
        for chunk in openai.OpenAI().chat.completions.create(model="m", messages=[], stream=True):
            said.append(chunk.choices[0].delta.content or "")
    assert "".join(said) == "Half an"


@pytest.mark.parametrize("send", STACKS.values(), ids=STACKS)
@pytest.mark.parametrize("failure", FAILURES[3:])
def test_each_stack_raises_its_own_network_error(send, failure, server):
    with FakeChatModel([failure]), pytest.raises(Exception) as caught:
        fetch(send, f"{server.url}/v1/chat/completions", b'{"stream": true}')
    assert type(caught.value).__module__.startswith(("httpx", "requests", "urllib3", "aiohttp"))


def test_an_exhausted_script_is_an_error_even_if_swallowed():
    with pytest.raises(FakeError, match="has 0 entries"), FakeChatModel([]) as fake:  # noqa: SIM117
        with pytest.raises(FakeError):
            run("anthropic_messages", "a", False)
    assert len(fake.requests) == 1
    with pytest.raises(FakeError, match="embeddings"), FakeChatModel(["a"]):
        openai.OpenAI().embeddings.create(model="m", input="a")


@pytest.mark.parametrize("name", [n for n in CLIENTS if n.startswith(("openai_chat", "anthropic"))])
def test_the_clock_sleeps_through_a_back_off(name):
    sleep = time.sleep
    with FakeClock() as clock, FakeChatModel([FakeReply.rate_limit(retry_after=59), "At last."]):
        assert run(name, "a", False) == "At last."
    assert (clock.sleeps, clock.now, time.sleep) == ([59], 59, sleep)


def test_the_clock_drives_timeouts_budgets_and_durations_for_each_trial_apart():
    async def agent(seconds):
        await asyncio.sleep(int(seconds))
        return await CLIENTS["openai_chat_async"]("a", False)

    cases = [
        EvalCase.text(s, s, [EvalCheck.max_duration(100)]) for s in ("50", "150", "250", "9000")
    ]
    with FakeClock(), FakeChatModel(["a"] * 2):
        report = EvalSuite("s", cases).run(
            agent, timeout=300, budget=Budget(seconds=200), concurrency=4
        )
    quick, *others = (" ".join(trial.reasons) for trial in report.trials)
    assert quick == ""
    assert all(
        map(str.__contains__, others, ["it took 15", "budget of 200", "timed out after 300"])
    )
