"""The rules hold for real traffic, however it is bent. Each case is seeded with its file's name."""

import json
import re
from contextlib import suppress
from random import Random

import httpx2
import pytest
from support.calls import NO_CERTIFICATES
from support.corpus import conversations, exchanges_of, raw_answer, target

from agentic_test import CassetteError, EvalCheck, capture, require, use_cassette
from agentic_test.wire.bodies import parse_response_body

SECRET = "zq7Xw2Kv9Jy4Zp8Hb3Qf"
pytestmark = pytest.mark.filterwarnings("ignore::agentic_test.errors.CassetteWarning")


def parsed_answer(exchange):
    raw = raw_answer(exchange)
    return raw, parse_response_body(raw.body, raw.content_type)


def send(exchange, raw, data, request=None):
    response = httpx2.Response(raw.status, headers={"content-type": raw.content_type}, content=data)
    client = httpx2.Client(
        transport=httpx2.MockTransport(lambda _: response), verify=NO_CERTIFICATES
    )
    client.post(f"http://127.0.0.1{target(exchange)}", json=request or exchange["request"]["json"])


def places(value, path=()):
    """Every value inside a JSON value, as its path without indexes, its holder and its key."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        inner_path = path if isinstance(key, int) else (*path, key)
        yield inner_path, value, key
        if isinstance(inner, dict | list):
            yield from places(inner, inner_path)


def texts(value):
    found = places(value) if isinstance(value, dict | list) else ()
    return [(path, holder, key) for path, holder, key in found if isinstance(holder[key], str)]


def plant_in_answer(body, random):
    """Put the secret into one text. In a stream, split it over two neighbours of the same kind."""
    is_stream = hasattr(body, "events")
    slots = texts(body.payloads if is_stream else body.value)
    if not slots:
        return
    index = random.randrange(len(slots))
    path, holder, key = slots[index]
    following = next((slot for slot in slots[index + 1 :] if slot[0] == path), None)
    is_piece = path[-1] in ("content", "text", "delta", "thinking", "arguments", "partial_json")
    if is_stream and following and is_piece:
        cut = random.randrange(1, len(SECRET))
        holder[key] += SECRET[:cut]
        following[1][following[2]] = SECRET[cut:] + following[1][following[2]]
    else:
        cut = random.randrange(len(holder[key]) + 1)
        holder[key] = holder[key][:cut] + SECRET + holder[key][cut:]


@pytest.mark.parametrize("conversation", conversations())
def test_a_planted_secret_is_in_no_file_report_or_message(conversation, path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    random = Random(conversation.name)
    for _ in range(4):
        exchange = random.choice(exchanges_of(conversation))
        (raw, body), request = parsed_answer(exchange), exchange["request"]["json"]
        _, holder, key = random.choice(texts(request))
        holder[key] += f" {SECRET}"
        plant_in_answer(body, random)
        path.unlink(missing_ok=True)
        with use_cassette(path, mode="record"), capture() as trace:
            send(exchange, raw, body.to_bytes())
        shown = [path.read_text() if path.exists() else ""]
        try:
            require(trace, EvalCheck.answer_contains("?!"), EvalCheck.called_tool("?!"))
        except AssertionError as error:
            shown.append(str(error))
        try:
            with use_cassette(path, mode="replay"):
                send(exchange, raw, b"", request | {"new": SECRET})
        except CassetteError as error:
            shown.append(str(error))
        assert len(shown) == 3
        halves = SECRET[:10], SECRET[10:]  # Any split leaves one of them whole.
        assert not [half for half in halves if half in "".join(shown)]


_HOLDS_A_CALL = re.compile(
    r"^(tool_?[uU]se|tool_calls|function_?[cC]all|\w+_call|\w*_tool_use|executed_tools|tool-call.*"
    r"|content_?[bB]lock_?[sS]tart|response\.output_item\..*|executableCode|toolCall)$"
)


def names_in(body):
    """The keys, types and event names that may hold a tool call."""
    found = places(body.value)
    names = {
        name for _, holder, key in found for name in (key, holder[key]) if isinstance(name, str)
    }
    return sorted(filter(_HOLDS_A_CALL.match, names))


def renamed(value, name):
    return json.loads(json.dumps(value).replace(f'"{name}"', '"brand_new_kind"'))


@pytest.mark.parametrize("conversation", conversations())
def test_a_tool_call_under_a_new_name_never_passes_for_none(conversation):
    for exchange in exchanges_of(conversation):
        raw, body = parsed_answer(exchange)
        with capture() as trace:
            send(exchange, raw, raw.body)
        assert not (trace.calls and trace.unreadable_calls)
        tools = {call.name for call in trace.tool_calls + trace.provider_tool_calls}
        for name in names_in(body) if tools else ():
            value = renamed(body.value, name)
            changed = type(body)(body.kind, value) if hasattr(body, "events") else type(body)(value)
            with capture() as trace:
                send(exchange, raw, changed.to_bytes())
            passed = []
            for tool in tools:
                with suppress(AssertionError):
                    require(trace, EvalCheck.did_not_call_tool(tool))
                    passed.append((name, tool))
            assert passed == []
