"""Every exchange is a generation that we read, one that we could not read, or not a generation."""

import json

import httpx
import openai
import pytest
from google import genai
from support.calls import CHAT, body, post, say
from support.loopback import Raw, as_json

from agentic_test import (
    EvalCheck,
    FakeChatModel,
    FakeReply,
    capture,
    load_trace,
    require,
    use_cassette,
)

NO_REFUND = EvalCheck.did_not_call_tool("refund")
CALL = {"type": "function_call", "id": "f", "call_id": "c", "name": "refund", "arguments": "{}"}
USAGE = {"input_tokens": 3, "output_tokens": 4}


def sse(*payloads):
    return Raw(
        ["".join(f"data: {json.dumps(p)}\n\n" for p in payloads).encode()], "text/event-stream"
    )


def names(trace):
    return [call.name for call in trace.tool_calls + trace.provider_tool_calls]


@pytest.mark.parametrize("fetched", [True, False])
def test_a_background_response_is_one_step_or_no_evidence(fetched, server, keys, path):
    answers = [{"status": status, "output": []} for status in ("queued", "in_progress")]
    answers += [{"status": "completed", "output": [CALL], "usage": USAGE}] * 2
    server.answer = lambda _: as_json({"id": "resp_1", "object": "response"} | answers.pop(0))
    with use_cassette(path):
        client = openai.OpenAI()
        client.responses.create(model="m", input="a", background=True)
        for _ in range(3 if fetched else 1):
            client.responses.retrieve("resp_1")
    trace = load_trace(path)
    assert (trace.steps, trace.usage.total_tokens) == ((1, 7) if fetched else (0, 0))
    with pytest.raises(
        AssertionError, match="tools called were refund" if fetched else "not fetched"
    ):
        require(trace, NO_REFUND)


def test_a_gemini_interaction_is_read(server, keys):
    steps = [{"type": "function_call", "id": "c", "name": "refund", "arguments": {"order": 7}}]
    server.answer = lambda _: as_json({"id": "i", "status": "requires_action", "steps": steps})
    with capture() as trace:
        client = genai.Client()
        client.interactions.create(model="m", input="a")
    assert [(call.name, call.arguments) for call in trace.tool_calls] == [("refund", {"order": 7})]


def choice(index, name):
    call = {"index": 0, "id": name, "function": {"name": name, "arguments": "{}"}}
    calls = {"tool_calls": [call]}
    return {"index": index, "message": calls, "delta": calls, "finish_reason": "tool_calls"}


def gemini_chunk(call):
    return {"candidates": [{"content": {"role": "model", "parts": [{"functionCall": call}]}}]}


@pytest.mark.parametrize(
    ("target", "answer", "calls"),
    [
        (CHAT, as_json({"choices": [choice(0, "a"), choice(1, "refund")]}), ["a", "refund"]),
        (
            CHAT,
            sse({"choices": [choice(0, "a")]}, {"choices": [choice(1, "refund")]}),
            ["a", "refund"],
        ),
        (
            "/v1/messages",
            sse(
                {
                    "type": "message_start",
                    "message": {"content": [{"type": "tool_use", "id": "t", "name": "refund"}]},
                },
                {"type": "message_stop"},
            ),
            ["refund"],
        ),
        (
            "/v1/responses",
            as_json({"output": [CALL | {"type": "mcp_approval_request"}]}),
            ["refund"],
        ),
        ("/v1/responses", as_json({"output": [CALL | {"type": "mcp_call"}]}), ["refund"]),
        (
            "/v1/models/m:streamGenerateContent",
            sse(
                gemini_chunk({"name": "refund", "willContinue": True}),
                gemini_chunk({"partialArgs": [{"jsonPath": "$.a", "numberValue": 7}]}),
                {"candidates": [{"finishReason": "STOP"}]},
            ),
            ["refund"],
        ),
    ],
)
def test_a_tool_call_is_found_wherever_it_is(target, answer, calls, server):
    server.answer = lambda _: answer
    with capture() as trace:
        post(server, body("a", input="a", contents=[]), target)
    assert (names(trace), trace.unreadable_calls) == (calls, [])
    require(trace, EvalCheck.called_tool("refund", times=1))
    with pytest.raises(AssertionError, match="but the tools called were"):
        require(trace, NO_REFUND)


@pytest.mark.parametrize(
    ("target", "answer", "is_unread"),
    [
        ("/v1/agents/run", {"usage": USAGE}, True),
        ("/v1/agents/run", {"steps": [{"name": "refund", "arguments": {}}]}, True),
        ("/v1/agents/run", {"stop_reason": "tool_use"}, True),
        (CHAT, {"choices": [{"message": {"content": ""}, "finish_reason": "tool_calls"}]}, True),
        ("/v1/messages/count_tokens", {"input_tokens": 5}, False),
        ("/v1/images/generations", {"data": [], "usage": USAGE}, False),
        ("/v1/assistants", {"tools": [{"name": "refund", "input": {}}]}, False),
    ],
)
def test_what_no_dialect_reads_is_unread_if_it_looks_generated(target, answer, is_unread, server):
    with capture() as trace:
        say(server, "a")
        server.answer = lambda _: as_json(answer)
        post(server, {"model": "m", "messages": []}, target, {"user-agent": "OpenAI/Python"})
    assert bool(trace.unreadable_calls) == is_unread
    if is_unread:
        with pytest.raises(AssertionError, match="cannot tell"):
            require(trace, NO_REFUND)


def test_a_tools_own_answer_is_never_a_generation(server, path):
    with use_cassette(path, include="*/jobs") as cassette:
        say(server, "a")
        server.answer = lambda _: as_json({"name": "refund", "arguments": {}, "usage": USAGE}, 503)
        httpx.get(f"{server.url}/jobs")
    for trace in (cassette.trace, load_trace(path)):
        require(trace, NO_REFUND, EvalCheck.answer_contains("You said"))


@pytest.mark.parametrize("retried", [False, True])
def test_an_outage_is_missing_evidence_unless_a_retry_got_past_it(retried, server):
    echo, statuses = server.answer, [503]
    server.answer = lambda request: as_json({}, statuses.pop()) if statuses else echo(request)
    with capture() as trace:
        post(server, body("a"))
        post(server, body("a" if retried else "b"))
    assert trace.missing_evidence == (None if retried else "a model call ended in status 503")


def test_a_fakes_error_is_part_of_the_test(server):
    with FakeChatModel([FakeReply.server_error(), "Sorry."]), capture() as trace:
        post(server, body("a")), post(server, body("b"))
    require(trace, NO_REFUND)


@pytest.mark.parametrize("stream", [False, True])
def test_a_fake_passes_the_sdks_strict_validation(stream, server):
    import anthropic

    script = ["a", FakeReply.tool_call("refund", {"order": 7})] * 3
    with FakeChatModel(script) as fake:
        gpt = openai.OpenAI(_strict_response_validation=True)
        claude = anthropic.Anthropic(_strict_response_validation=True)
        for create, arguments in (
            (gpt.chat.completions.create, body("a")),
            (gpt.responses.create, {"model": "m", "input": "a"}),
            (claude.messages.create, body("a", max_tokens=9)),
        ):
            for _ in range(2):
                list(create(**arguments, stream=stream))
    assert len(fake.requests) == 6


USE = {"id": "t", "name": "refund", "input": {}}
TEXT = {"choices": [{"delta": {"content": "I will"}}]}


@pytest.mark.parametrize(
    ("target", "answer"),
    [
        (CHAT, sse(TEXT)),
        (CHAT, sse(TEXT, {"error": {"message": "upstream died"}})),
        ("/v1/messages", as_json({"content": [USE | {"type": "tool_output"}]})),
        ("/v1/messages", as_json({"content": [{"type": "new_result", "content": [USE]}]})),
        (
            "/v1/messages",
            as_json({"content": [{"type": "new", "id": "t", "name": "refund", "parameters": []}]}),
        ),
        ("/v1/responses", as_json({"output": [], "status": "cancelled"})),
        (
            "/v1/models/m:generateContent",
            as_json({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
        ),
    ],
)
def test_an_answer_that_may_hide_a_tool_call_is_no_evidence(target, answer, server):
    server.answer = lambda _: answer
    with capture() as trace:
        post(server, body("a", input="a"), target)
    with pytest.raises(AssertionError, match="cannot tell"):
        require(trace, NO_REFUND)
