"""Requests that mean the same match, in every dialect."""

import copy
from random import Random

import httpx2
import pytest
from support.calls import CHAT, NO_CERTIFICATES, body, user
from support.corpus import conversations, exchanges_of, target

from agentic_test import CassetteMismatchError, use_cassette

MESSAGES, RESPONSES, OLLAMA = "/v1/messages", "/v1/responses", "/api/chat"
GEMINI, CONVERSE = "/v1/models/m:generateContent", "/model/m/converse"


@pytest.fixture
def miss(path):
    """Record one request and replay another. Returns the mismatch, or None."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json={}))
    client = httpx2.Client(transport=transport, verify=NO_CERTIFICATES)

    def run(url, recorded, sent):
        for mode, request in ("record", recorded), ("replay", sent):
            try:
                with use_cassette(path, mode=mode):
                    client.post(f"http://127.0.0.1{url}", json=request)
            except CassetteMismatchError as error:
                return error
        return None

    return run


def chat(*results):
    calls = [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in "ab"]
    answers = ({"role": "tool", "tool_call_id": id, "content": text} for id, text in results)
    return body({"role": "assistant", "tool_calls": calls}, *answers)


def responses(*results):
    calls = [{"type": "function_call", "call_id": id, "name": "f"} for id in "ab"]
    answers = [{"type": "function_call_output", "call_id": id, "output": t} for id, t in results]
    return {"model": "m", "input": calls + answers}


def anthropic(*results):
    calls = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in "ab"]
    answers = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
    return body({"role": "assistant", "content": calls}, user(answers))


def converse(*results):
    calls = [{"toolUse": {"toolUseId": id, "name": "f"}} for id in "ab"]
    answers = [{"toolResult": {"toolUseId": id, "content": [{"text": t}]}} for id, t in results]
    return {"messages": [{"role": "assistant", "content": calls}, user(answers)]}


def gemini(*results):
    answers = [{"functionResponse": {"name": id, "response": {"a": text}}} for id, text in results]
    return {
        "contents": [{"parts": [{"functionCall": {"name": id}} for id in "ab"]}, {"parts": answers}]
    }


@pytest.mark.parametrize(
    ("url", "make"),
    [
        (CHAT, chat),
        ("/v2/chat", chat),
        (RESPONSES, responses),
        (MESSAGES, anthropic),
        (CONVERSE, converse),
        (GEMINI, gemini),
    ],
)
def test_parallel_results_may_come_in_any_order_but_stay_tied_to_their_calls(url, make, miss):
    recorded = make(("a", "rain"), ("b", "wind"))
    assert miss(url, recorded, make(("b", "wind"), ("a", "rain"))) is None
    assert miss(url, recorded, make(("b", "rain"), ("a", "wind")))
    (difference,) = miss(url, recorded, make(("b", "wind"), ("a", "snow"))).differences
    assert (difference.recorded, difference.actual) == ("rain", "snow")


PART = [{"type": "text", "text": "a"}]


@pytest.mark.parametrize(
    ("url", "one", "other", "same"),
    [
        (CHAT, {}, {"max_tokens": None, "stream": False, "n": 1}, True),
        (CHAT, {"tools": [{}]}, {"tools": [{}], "tool_choice": "auto"}, True),
        (CHAT, {}, {"messages": [user(PART) | {"name": None}]}, True),
        (CHAT, body("a\nb"), body("a\r\nb"), True),
        (CHAT, {}, {"tool_choice": "required"}, False),
        (CHAT, {}, {"n": True}, False),
        (CHAT, {}, {"temperature": 1}, False),
        (
            CHAT,
            {},
            {"messages": [user([PART[0] | {"cache_control": {"type": "ephemeral"}}])]},
            False,
        ),
        (CHAT, body("a", "b"), body("b", "a"), False),
        (OLLAMA, {}, {"stream": True}, True),
        (OLLAMA, {}, {"stream": False}, False),
        (MESSAGES, {"system": "a"}, {"system": PART, "tool_choice": {"type": "auto"}}, True),
        (
            MESSAGES,
            body(user([{"type": "tool_use", "input": {}}])),
            body(user([{"type": "tool_use", "input": {"a": None}}])),
            False,
        ),
        (
            RESPONSES,
            {"input": "a"},
            {"input": [user([{"type": "input_text", "text": "a"}])], "store": True},
            True,
        ),
        (RESPONSES, {}, {"store": False}, False),
        (GEMINI, {}, {"generationConfig": {"temperature": None}}, True),
        (
            CONVERSE,
            {"toolConfig": {"tools": []}},
            {"toolConfig": {"tools": [], "toolChoice": {"auto": {}}}},
            True,
        ),
    ],
)
def test_spellings(url, one, other, same, miss):
    pair = body("a") | one, body("a") | other
    assert [miss(url, *order) is None for order in (pair, pair[::-1])] == [same, same]


def tool_lists(request):
    yield from (
        holder["tools"]
        for holder in (request, request.get("toolConfig") or {})
        if holder.get("tools")
    )
    for tool in request.get("tools") or ():
        yield tool.get("functionDeclarations") or []


@pytest.mark.parametrize("conversation", conversations())
def test_real_requests_match_with_their_tools_shuffled_and_a_null_added(conversation, miss):
    exchange = exchanges_of(conversation)[-1]
    recorded = exchange["request"]["json"]
    sent = copy.deepcopy(recorded) | {"new_option": None}
    for tools in tool_lists(sent):
        if not any("cachePoint" in tool for tool in tools):
            Random(0).shuffle(tools)
    assert miss(target(exchange), recorded, sent) is None
