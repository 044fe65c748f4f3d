"""Which places redaction reaches, and which it must leave alone."""

import json

import pytest
from support.calls import CHAT

from agentic_test import CassetteError
from agentic_test.cassette.interactions import HttpExchange, RecordedRequest
from agentic_test.redaction.credentials import in_request
from agentic_test.redaction.redactor import Redactor
from agentic_test.wire.bodies import EmptyBody, JsonBody, StreamBody
from agentic_test.wire.messages import Request, Response

BLOB = "QUJDann0" * 4
SECRET = "abcdef-ghijkl"


def hide(text):
    return text.replace("ann", "***")


def request(value, url=CHAT, redact=hide):
    sent = RecordedRequest("openai-chat", "POST", url, JsonBody(value))
    return sent.redacted(Redactor(redact)).body.value


def stored_response(redact, response, sent):
    return HttpExchange(sent, response).with_redacted_result(Redactor(redact)).response


def answer(body, dialect="openai-chat", url=CHAT, redact=hide):
    question = RecordedRequest(dialect, "POST", url, EmptyBody())
    return stored_response(redact, Response(200, {}, body), question).body.value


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
        {"ann": 1},
        {"type": "base64", "data": BLOB, "images": [BLOB]},
        {"url": f"data:image/png;base64,{BLOB}"},
        {"content": '{"a":  "\\u00e9\\/"}'},
    ],
)
def test_the_protocol_and_binary_data_are_left_alone(part):
    sent = {"messages": [part], "message": part}
    assert request(sent) == sent


def test_an_included_url_has_no_protocol_to_spare():
    url, part = "https://tool.invalid/", {"id": "ann"}
    assert request({"parts": [part]}, url) == {"parts": [{"id": "***"}]}
    events = [{"data": part}, {"text": "ann"}, {"raw": "ann"}]
    assert "ann" not in json.dumps(answer(StreamBody("sse", events), "provider", url))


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
    assert answer(JsonBody(said)) == {"text": "***", "logprobs": [], "logprobsResult": None}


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

    cleaned = answer(
        StreamBody("sse", stream(["to ", "a", "nn", " now", "."])), dialect, redact=shorten
    )
    assert cleaned == stream(["to ", "*", "", " now", "."])


def test_a_text_may_begin_in_the_event_that_opens_its_block():
    events = [
        {"content_block": {"type": "text", "text": "a"}},
        {"delta": {"type": "text_delta", "text": "nn"}},
    ]
    first, second = answer(
        StreamBody("sse", [{"data": event} for event in events]), "anthropic", "/v1/messages"
    )
    assert first["data"]["content_block"]["text"] + second["data"]["delta"]["text"] == "***"


def test_a_piece_is_not_redacted_apart_from_its_text():
    events = [{"data": {"content": piece}} for piece in ("ann", "ual")]
    assert (
        answer(StreamBody("sse", events), redact=lambda text: "*" if text == "ann" else text)
        == events
    )


def url(text):
    return RecordedRequest("provider", "GET", text, EmptyBody()).redacted(Redactor(hide)).url


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (
            "/v1/files/file-ann/ann%40x?after=file-ann&q=ann",
            "/v1/files/file-ann/***@x?after=file-ann&q=%2A%2A%2A",
        ),
        ("https://tool.invalid/ann?to=ann", "https://tool.invalid/***?to=%2A%2A%2A"),
        ("https://me:p@ss@tool.invalid/a", "https://tool.invalid/a"),
        ("/models/claude@2031?key=1", "/models/claude@2031"),
        ("/a?b=2&b=1&a=3&empty=&bytes=%FF", "/a?a=3&b=2&b=1&bytes=%FF&empty="),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_that_counts(given, stored):
    assert url(given) == stored


@pytest.mark.parametrize(
    ("status", "kept"),
    [(200, []), (300, ["location"]), (399, ["location"]), (400, []), (409, ["x-should-retry"])],
)
def test_only_the_headers_that_an_sdk_needs_are_kept(status, kept):
    address = "https://me:pw@tool.invalid/ann?token=1"
    headers = {"content-type": "a/b", "x-should-retry": "false", "set-cookie": "a"}
    headers |= {"location": address, "x-goog-upload-url": address}
    question = RecordedRequest("provider", "GET", "/v1/files", EmptyBody())
    stored = stored_response(hide, Response(status, headers, EmptyBody()), question).headers
    assert stored == {
        name: headers[name].replace(address, "https://tool.invalid/ann")
        for name in ("content-type", "x-goog-upload-url", *kept)
    }


@pytest.mark.parametrize("role", ["user", "system", "assistant", "developer"])
def test_a_speakers_name_is_redacted(role):
    assert request({"a": {"role": role, "name": "ann"}})["a"]["name"] == "***"


def test_a_list_is_a_stream_only_from_a_model():
    pieces = [{"text": "a"}, {"text": "nn", "id": "ann"}]
    from_model = answer(JsonBody(pieces), "gemini", "/models/m:streamGenerateContent")
    assert from_model == [{"text": "***"}, {"text": "", "id": "ann"}]
    from_tool = answer(JsonBody(pieces), "provider", "https://tool.invalid/")
    assert from_tool == [{"text": "a"}, {"text": "nn", "id": "***"}]
    assert answer(JsonBody({"parts": pieces})) == {"parts": pieces}


def test_a_list_and_its_only_item_are_cleaned_apart():
    redactor = Redactor(hide)
    bodies = [JsonBody({"id": value}) for value in ("ann", ["ann"])]
    cleaned = [
        RecordedRequest("openai-chat", "POST", CHAT, b).redacted(redactor).body for b in bodies
    ]
    assert [body.value for body in cleaned] == [{"id": "ann"}, {"id": ["***"]}]


def test_a_stored_class_keeps_its_name_but_no_credential():
    value = {"$type": f"annex:{SECRET}", "api_key": SECRET}
    stored = Redactor(lambda text: hide(text).lstrip("$")).result(value)
    assert stored == {"$type": "annex:[REDACTED]", "api_key": "[REDACTED]"}


def test_a_json_list_in_a_text_is_redacted_inside_and_keeps_its_letters():
    assert request({"a": '["\\u0061nn é"]'}) == {"a": '["*** é"]'}
    assert request({"a": '{"\\u0061nn" is no JSON'}) == {"a": '{"\\u0061nn" is no JSON'}


def test_a_named_servers_headers_are_credentials():
    sent = {"server": {"name": "crm", "headers": {"X-A": "b"}}}
    assert request(sent)["server"]["headers"] == {"X-A": "[REDACTED]"}


def scrubbed(text, address="http://127.0.0.1/", **headers):
    redactor = Redactor()
    redactor.secrets.learn(in_request(Request("GET", address, headers)))
    return redactor.text(text)


def test_a_credential_is_found_in_a_url_and_in_each_of_its_spellings():
    address = "https://user-0123456789:pass%2F0123456789@tool.invalid/"
    spellings = ["user-0123456789", "pass/0123456789", "pass%2F0123456789", "pass\\/0123456789"]
    assert scrubbed(" ".join(spellings), address).split() == ["[REDACTED]"] * 4


@pytest.mark.parametrize(
    ("header", "value", "secrets"),
    [
        ("authorization", "twelve-chars", ["twelve-chars"]),
        ("authorization", "eleven-char", []),
        ("authorization", "AWS4-HMAC Credential=AKIA0123456789/a, Signature=b", ["AKIA0123456789"]),
        ("authorization", "basic OnBhc3M6MDEyMzQ1Njc4OQ==", ["pass:0123456789"]),
        ("authorization", "Basic not-base64-at-all", ["not-base64-at-all"]),
        ("x-secret", "three plain words", ["three plain words"]),
        ("x-team", "three plain words", []),
        ("cookie", "a=first-0123456=; b=second-0123456", ["first-0123456=", "second-0123456"]),
    ],
)
def test_what_a_header_gives_away(header, value, secrets):
    assert [scrubbed(text, **{header: value}) for text in secrets] == ["[REDACTED]"] * len(secrets)
    assert (scrubbed(value, **{header: value}) != value) == bool(secrets)


def test_a_credential_of_just_twelve_characters_is_scrubbed_and_stays_known():
    redactor = Redactor()
    redactor.secrets.learn(["twelve-chars"])
    redactor.secrets.learn(["another-credential"])
    assert redactor.text("twelve-chars") == "[REDACTED]"


@pytest.mark.parametrize("value", [[{"id": "ann"}], {"id": "ann"}, {"one": {"id": "ann"}}])
def test_any_body_of_an_included_url_is_the_users_data(value):
    assert "ann" not in json.dumps(request(value, "https://tool.invalid/"))


def test_a_credential_that_holds_another_is_scrubbed_whole():
    redactor = Redactor()
    redactor.secrets.learn([SECRET, f"{SECRET}-tail"])
    assert redactor.text(f"{SECRET}-tail") == "[REDACTED]"
