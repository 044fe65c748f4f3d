"""Retries, errors, empty replies and stream endings, as each SDK's own source treats them."""

import asyncio
import io
import json
import time

import anthropic
import boto3
import httpx2
import openai
import pytest
from botocore.exceptions import ClientError
from google import genai
from support.calls import body, post
from support.clients import run, turns
from support.loopback import Raw, as_json, echo, in_dialect

from agentic_test import (
    CassetteMismatchError,
    CassetteWarning,
    Judge,
    cassette_function,
    cassette_of,
    load_trace,
    use_cassette,
)
from agentic_test.dialects.conversation import Reply
from agentic_test.dialects.routing import route_of
from agentic_test.wire.bodies import EmptyBody, StreamBody

SDKS = [
    *("openai_chat", "openai_chat_async", "openai_responses", "anthropic_messages", "genai"),
    *("genai_async", "boto3_converse", "boto3_invoke", "cohere_chat", "ollama_chat"),
]


@pytest.fixture(autouse=True)
def sleeps(monkeypatch, keys):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    return slept


def ending(work):
    try:
        return work()
    except Exception as error:
        return type(error).__name__


def cut_down(request, events):
    """The answer with only so many events, or with no body, ended in good order."""
    route = route_of(request)
    whole = route.dialect.write(Reply("a b c d e"), route.operation, request.body.fields)
    part = (
        StreamBody(whole.body.kind, whole.body.events[:events])
        if isinstance(whole.body, StreamBody)
        else EmptyBody()
    )
    return Raw(part.to_bytes(), whole.headers["content-type"])


def rejected(request):
    error = route_of(request).dialect.write_error(400)
    return Raw(error.body.to_bytes(), status=400, headers=dict(error.headers))


ANSWERS = {
    "empty text": lambda _: "",
    "nothing": lambda request: cut_down(request, 0),
    "no closing event": lambda request: cut_down(request, 3),
    "rejected": rejected,
}


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("name", SDKS)
@pytest.mark.slow
def test_an_sdk_ends_alike_with_no_cassette_recording_and_replaying(
    name, stream, answer, server, path
):
    server.answer = ANSWERS[answer]
    endings = [ending(lambda: run(name, "a", stream))]
    for _ in range(2):
        with use_cassette(path) as cassette:
            endings.append(ending(lambda: run(name, "a", stream)))
            cassette.verify_exhausted()
    assert endings == endings[:1] * 3
    assert len(server.requests) == 2


def events(kind, *some):
    media_type = {
        "sse": "text/event-stream",
        "ndjson": "application/x-ndjson",
        "aws_events": "application/vnd.amazon.eventstream",
    }
    return Raw([StreamBody(kind, list(some)).to_bytes()], media_type[kind])


def aws_error(status, kind):
    return as_json({"message": "No."}, status, x_amzn_errortype=f"{kind}:http://internal/")


BAD_KEY = {"code": 400, "message": "API key not valid. Please pass a valid API key."}
FAILED_CHOICE = {"delta": {}, "message": {}, "finish_reason": "error", "error": {"code": 502}}
OUTAGES = {
    **{
        f"status {status}": ("openai_chat", False, as_json({"error": {"message": "No."}}, status))
        for status in (407, 409, 418, 423, 425, 451, 498, 499)
    },
    "an unknown code in a body": ("openai_chat", False, as_json({"error": {"code": "busy"}})),
    "text for an error in a body": ("ollama_chat", False, as_json({"error": "It died."})),
    "an unknown type in a stream": (
        "anthropic_messages",
        True,
        events("sse", {"event": "error", "data": {"error": {"type": "capacity_error"}}}),
    ),
    "only a message in a stream": (
        "openai_chat",
        True,
        events("sse", {"data": {"error": {"message": "Upstream left."}}}),
    ),
    "a cancelled stream": ("genai", True, events("sse", {"data": {"error": {"code": 499}}})),
    "no credit": ("openai_chat", False, as_json({"error": {"message": "Pay up."}}, 402)),
    "asked to retry": ("openai_chat", False, as_json({}, 400, x_should_retry="true")),
    "a failed choice": ("openai_chat", False, as_json({"choices": [FAILED_CHOICE]})),
    "a failed streamed choice": (
        "openai_chat",
        True,
        events("sse", {"data": {"choices": [FAILED_CHOICE]}}, {"text": "[DONE]"}),
    ),
    "an error as text": ("openai_chat", True, events("sse", {"data": {"error": "Out of memory"}})),
    "a failed response": (
        "openai_responses",
        False,
        as_json({"output": [], "status": "failed", "error": {"code": "server_error"}}),
    ),
    "a revoked key": (
        "anthropic_messages",
        True,
        events("sse", {"event": "error", "data": {"error": {"type": "authentication_error"}}}),
    ),
    "an error that is no JSON": (
        "anthropic_messages",
        True,
        events("sse", {"event": "error", "text": "upstream reset"}),
    ),
    "a wrong key": ("genai", False, as_json({"error": BAD_KEY}, 400)),
    "a raw error": (
        "genai",
        True,
        events("sse", {"raw": json.dumps({"error": {"code": 503}}, indent=1)}),
    ),
    "a spent quota": ("boto3_converse", False, aws_error(400, "ServiceQuotaExceededException")),
    "a failed model": ("boto3_converse", False, aws_error(424, "ModelErrorException")),
    "an error frame": (
        "boto3_converse",
        True,
        events("aws_events", {"headers": {":message-type": "error", ":error-code": "Internal"}}),
    ),
    "a failed generation": ("cohere_chat", False, as_json({"finish_reason": "ERROR"})),
    "a timed-out generation": (
        "cohere_chat",
        True,
        events("sse", {"data": {"type": "message-end", "delta": {"finish_reason": "TIMEOUT"}}}),
    ),
    "a crashed runner": ("ollama_chat", True, events("ndjson", {"data": {"error": "It died."}})),
}


@pytest.mark.parametrize("case", OUTAGES)
def test_a_failure_of_the_key_the_quota_or_the_provider_is_not_kept(case, server, path):
    name, stream, failure = OUTAGES[case]
    server.answer = lambda _: failure
    with pytest.warns(CassetteWarning, match="never recorded"), use_cassette(path):
        ending(lambda: run(name, "a", stream))
    server.answer = echo
    with use_cassette(path):
        assert run(name, "a", stream) == "You said: a"


REFUSALS = {
    **{
        f"status {status}": ("openai_chat", False, as_json({"error": {"code": 1210}}, status))
        for status in (400, 404, 413, 422)
    },
    "text for an error": ("ollama_chat", False, as_json({"error": "No such model."}, 404)),
    "a type in a stream": (
        "anthropic_messages",
        True,
        events("sse", {"event": "error", "data": {"error": {"type": "invalid_request_error"}}}),
    ),
    "a status in a stream": ("genai", True, events("sse", {"data": {"error": {"code": 400}}})),
    "a code in a body": (
        "openai_responses",
        False,
        as_json({"output": [], "status": "failed", "error": {"code": "invalid_prompt"}}),
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_an_error_that_is_about_the_request_is_recorded(case, server, path):
    name, stream, refusal = REFUSALS[case]
    server.answer = lambda _: refusal
    endings = []
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode):
            endings.append(ending(lambda: run(name, "a", stream)))
    assert (endings[0], len(server.requests)) == (endings[1], 1)


@pytest.mark.parametrize("code", [None, "invalid_training_file"])
def test_the_error_of_a_stored_job_is_an_answer(code, server, path):
    server.answer = lambda _: as_json({"object": "fine_tuning.job", "error": {"code": code}})
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode):
            assert openai.OpenAI().fine_tuning.jobs.retrieve("a").error.code == code


def test_a_status_that_a_cassette_already_holds_replays(server, path):
    server.answer = lambda _: as_json({}, 400)
    with use_cassette(path):
        ending(lambda: run("openai_chat", "a", False))
    path.write_text(path.read_text().replace('"status": 400', '"status": 498'))
    with use_cassette(path), pytest.raises(openai.APIStatusError, match="498"):
        run("openai_chat", "a", False)
    assert len(server.requests) == 1


@pytest.mark.parametrize("status", [200, 402, 424])
def test_what_is_an_outage_from_a_model_is_an_answer_from_a_tool(status, server, path):
    server.answer = lambda _: as_json({"error": {"code": 503}}, status)
    for _ in range(2):
        with use_cassette(path, include="*/charge"):
            assert post(server, {}, "/charge").status_code == status
    assert len(server.requests) == 1


def test_a_function_may_return_what_looks_like_an_outage(path):
    for live in (lambda: lambda: {"error": {"code": 503}}, None):
        function = cassette_function(path, live=live)
        assert function() == {"error": {"code": 503}}
        cassette_of(function).close()


def test_a_conflict_that_is_not_to_be_retried_is_not_retried_in_replay(server, path, sleeps):
    server.answer = lambda _: as_json({}, 409, x_should_retry="false")
    for _ in range(2):
        with use_cassette(path), pytest.raises(openai.ConflictError):
            run("openai_chat", "a", False)
    assert (len(server.requests), sleeps) == (1, [])


@pytest.mark.parametrize(
    "make",
    [
        lambda url: anthropic.AnthropicVertex(
            region="r", project_id="p", access_token="dummy", base_url=url
        ),
        lambda url: anthropic.AnthropicBedrock(base_url=url),
    ],
    ids=["vertex", "bedrock"],
)
def test_a_miss_is_not_retried_by_anthropics_cloud_clients(make, server, path, sleeps):
    def ask(prompt):
        return make(server.url).messages.create(model="m", max_tokens=9, messages=turns(prompt))

    with use_cassette(path):
        assert ask("a").content[0].text == "You said: a"
    with pytest.raises(CassetteMismatchError), use_cassette(path):
        assert ending(lambda: ask("b")) == "CassetteMismatchError"
    assert sleeps == []


def test_a_file_upload_to_gemini_replays(server, path):
    def answer(request):
        if "upload_id" in request.parts.query:
            return as_json({"file": {"name": "files/a"}}, x_goog_upload_status="final")
        address = f"{server.url}/upload/v1beta/files?key=dummy-gemini-0123456789&upload_id=7"
        return as_json({}, x_goog_upload_url=address)

    server.answer = answer
    for _ in range(2):
        with use_cassette(path), genai.Client() as sdk:
            uploaded = sdk.files.upload(file=io.BytesIO(b"abc"), config={"mime_type": "text/plain"})
            assert uploaded.name == "files/a"
    assert len(server.requests) == 2
    assert "key=" not in path.read_text()


def test_bedrocks_other_calls_keep_their_error_class_and_session(server, path):
    chunk = events("aws_events", {"event": "chunk", "data": {}})
    chunk.headers = {"x-amz-bedrock-agent-session-id": "s1"}
    answers = [aws_error(400, "ValidationException"), chunk]
    server.answer = lambda _: answers.pop(0)
    agents = boto3.Session().client("bedrock-agent-runtime", endpoint_url=server.url)

    def invoke(text):
        return agents.invoke_agent(agentId="a", agentAliasId="b", sessionId="s1", inputText=text)

    for _ in range(2):
        with use_cassette(path, include="*/agents/*"):
            with pytest.raises(ClientError, match=r"\(ValidationException\)"):
                invoke("bad")
            answer = invoke("good")
            assert (answer["sessionId"], len(list(answer["completion"]))) == ("s1", 1)


@pytest.mark.parametrize("after", [b"", b" ", b'\n\ndata: {"cost": 1}'])
def test_a_stream_is_whole_at_done_for_the_reader_that_drains_it_too(after, server, path):
    def answer(request):
        raw = in_dialect(request, "Hi.")
        return Raw([raw.body[0].replace(b"[DONE]", b"[DONE]" + after)], raw.content_type)

    server.answer = answer
    for name in ("openai_chat", "openai_chat_async"):
        with use_cassette(path):
            assert run(name, "a", True) == "Hi."
    assert '"cut"' not in path.read_text()


def test_a_stream_that_the_sdk_reads_a_second_time_is_recorded_once(server, path):
    wire = post(server, body("a", stream=True)).content
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(wire))
    )

    async def read():
        sdk = openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=transport))
        chunks = await sdk.chat.completions.create(model="m", messages=turns("a"), stream=True)
        return [chunk async for chunk in chunks]

    with use_cassette(path):
        asyncio.run(read())
    assert load_trace(path).answer == "You said: a"


@pytest.mark.parametrize("status", [408, 409, 429, 503])
def test_a_judge_by_name_retries_what_the_sdks_retry(status, server):
    answers = [as_json({}, status), '{"score": 9, "reason": "Fine."}']
    server.answer = lambda _: answers.pop(0)
    assert Judge("openai:m").verdict("Is it kind?", "Yes.", scored=True).score == 9
    assert len(server.requests) == 2
