"""Which places redaction reaches, and which it must leave alone."""

import json

import pytest
from support.calls import CHAT

from agentic_test import CassetteError
from agentic_test.cassette.cleaning import Cleaner
from agentic_test.cassette.exchange import Question
from agentic_test.wire.bodies import Body
from agentic_test.wire.messages import Response

BLOB = "QUJDann0" * 4
SECRET = "abcdef-ghijkl"


def hide(text):
    return text.replace("ann", "***")


def request(value, url=CHAT, redact=hide):
    return (
        Cleaner(redact)
        .request(Question("openai-chat", "POST", url, Body("json", value)))
        .body.value
    )


def answer(body, dialect="openai-chat", url=CHAT, redact=hide):
    question = Question(dialect, "POST", url, Body())
    return Cleaner(redact).response(Response(200, {}, body), question).body.value


@pytest.mark.parametrize(
    "part",
    [
        {"role": "user", "name": "ann"},
        {"user_id": "ann"},
        {"name": "f", "response": {"id": "ann"}},
        {"args": {"deep": {"list": [{"type": "ann"}]}}},
        {"args": {"ann": 1}},
        {"args": {"data": BLOB, "images": [BLOB]}},
        {"documents": [{"id": "ann"}]},
        {"type": "text", "data": BLOB},
        {"data": "ann, in words", "images": ["ann, in words"]},
        {"text": BLOB, "texts": [BLOB]},
    ],
    ids=json.dumps,
)
def test_the_users_data_is_redacted_wherever_it_stands(part):
    assert request({"parts": [part], "one": part}) == json.loads(
        hide(json.dumps({"parts": [part], "one": part}))
    )


@pytest.mark.parametrize(
    "part",
    [
        {"role": "tool", "name": "ann"},
        {"response": {"id": "ann"}},
        {"name": "f", "other": {"id": "ann"}},
        {"ann": 1},
        {"type": "base64", "data": BLOB, "images": [BLOB]},
        {"url": f"data:image/png;base64,{BLOB}"},
        {"content": '{"a":  "\\u00e9\\/"}'},
    ],
    ids=json.dumps,
)
def test_the_protocol_and_binary_data_are_left_alone(part):
    assert request({"parts": [part], "one": part}) == {"parts": [part], "one": part}


def test_an_included_url_has_no_protocol_to_spare():
    url, part = "https://tool.invalid/", {"id": "ann"}
    assert request({"parts": [part]}, url) == {"parts": [{"id": "***"}]}
    events = [{"data": part}, {"text": "ann"}, {"raw": "ann"}]
    assert "ann" not in json.dumps(answer(Body("sse", events), "provider", url))


def test_equal_values_under_different_keys_are_cleaned_apart():
    assert request({"model": "ann", "user": "ann"}) == {"model": "ann", "user": "***"}


def test_keys_that_redact_alike_both_stay():
    assert request({"metadata": {"ann": 1, "***": 2}}) == {"metadata": {"***'": 1, "***": 2}}


def test_json_in_a_text_keeps_its_spelling():
    assert request({"a": ' {"b":  "\\u0061nn \\u00e9"}'}) == {"a": ' {"b":  "*** \\u00e9"}'}


def test_a_credential_field_is_learnt_and_prose_in_one_is_kept():
    sent = {
        "said": f"{SECRET} and {SECRET[::-1]}",
        "args": {"api_key": f"Bearer {SECRET}", "authorization": "approved by the manager"},
        "tool": {"url": "u", "headers": {"X-Token": SECRET[::-1]}},
    }
    assert request(sent, redact=None) == {
        "said": "[REDACTED] and [REDACTED]",
        "args": {"api_key": "[REDACTED]", "authorization": "approved by the manager"},
        "tool": {"url": "u", "headers": {"X-Token": "[REDACTED]"}},
    }


def test_a_redactor_must_return_text():
    with pytest.raises(CassetteError, match="TypeError"):
        request({"a": "b"}, redact=lambda _: None)


def test_token_lists_are_emptied_in_their_own_shape():
    said = {"text": "ann", "logprobs": [{"token": "an"}], "logprobsResult": {"token": "n"}}
    assert answer(Body("json", said)) == {"text": "***", "logprobs": [], "logprobsResult": None}


@pytest.mark.parametrize(
    ("dialect", "event"),
    [
        ("openai-chat", lambda n, t: {"choices": [{"index": n, "delta": {"content": t}}]}),
        (
            "openai-chat",
            lambda n, t: {
                "choices": [{"index": n, "delta": {"tool_calls": [{"index": 1, "arguments": t}]}}]
            },
        ),
        ("openai-responses", lambda n, t: {"type": f"kind{n}", "delta": t}),
        ("cohere", lambda n, t: {f"part{n}": {"text": t}}),
    ],
)
def test_texts_that_take_turns_are_each_seen_whole_and_only_the_change_moves(dialect, event):
    def stream(pieces):
        return [{"data": event(n, piece)} for piece in pieces for n in (0, 1)] + [
            {"text": "[DONE]"}
        ]

    def shorten(text):
        return text.replace("ann", "*").replace("DONE", "")

    cleaned = answer(Body("sse", stream(["to ", "a", "nn", " now", "."])), dialect, redact=shorten)
    assert cleaned == stream(["to ", "*", "", " now", "."])


def test_a_text_may_begin_in_the_event_that_opens_its_block():
    events = [
        {"content_block": {"type": "text", "text": "a"}},
        {"delta": {"type": "text_delta", "text": "nn"}},
    ]
    first, second = answer(
        Body("sse", [{"data": event} for event in events]), "anthropic", "/v1/messages"
    )
    assert first["data"]["content_block"]["text"] + second["data"]["delta"]["text"] == "***"


def test_a_piece_is_not_redacted_apart_from_its_text():
    events = [{"data": {"content": piece}} for piece in ("ann", "ual")]
    assert answer(Body("sse", events), redact=lambda text: "*" if text == "ann" else text) == events
