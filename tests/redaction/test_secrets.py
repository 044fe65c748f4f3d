import base64
import json
import re

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import CHAT, body, post, say
from support.clients import CLIENTS, run
from support.loopback import Raw, as_json, ask

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    CassetteWarning,
    load_trace,
    use_cassette,
)
from agentic_test.dialects.conversation import Reply
from agentic_test.redaction.streamed_text import rewrite

KEY, OTHER = "s3cr3t/0123456789+abc", "0ther/9876543210+xyz"
ADDRESS = "annabel.longname-smith@example.com"


def no_addresses(text):
    return re.sub(r"[\w.-]+@[\w.-]+\w", "[address]", text)


def basic(key):
    return "Basic " + base64.b64encode(f"user:{key}".encode()).decode()


@pytest.mark.parametrize(
    "carry",
    [
        lambda key: {"headers": {"Authorization": f"Bearer {key}"}},
        lambda key: {"headers": {"Authorization": basic(key)}},
        lambda key: {"headers": {"x-goog-api-key": key}},
        lambda key: {"headers": {"X-Our-Gateway": key}},
        lambda key: {"headers": {"Cookie": f"a=b; session={key}"}},
        lambda key: {"params": {"key": key}},
        lambda key: {"auth": ("user", key)},
    ],
)
def test_a_key_is_in_no_file_and_no_message_and_another_matches(carry, server, path):
    server.answer = lambda r: as_json({KEY: f"{r.url} {KEY}"}, set_cookie=f"id={KEY}", x_key=KEY)

    def call(key, prompt):
        return httpx2.post(server.url + CHAT, json=body(f"{prompt} {key}"), **carry(key))

    with use_cassette(path):
        assert KEY in call(KEY, "use").text
    assert "s3cr3t" not in path.read_text()
    with use_cassette(path):
        call(OTHER, "use")
    with pytest.raises(CassetteMismatchError) as caught, use_cassette(path):
        call(OTHER, "try")
    assert "0ther" not in f"{caught.value} {caught.value.differences}"


def test_a_dummy_key_and_descriptive_headers_corrupt_no_prompt(server, path):
    headers = {
        "Authorization": "Bearer test",
        "X-Title": "support-agent-2",
        "X-Team": "customer-care",
    }
    with use_cassette(path):
        post(server, body("test support-agent-2 customer-care"), headers=headers)
    assert load_trace(path).answer == "You said: test support-agent-2 customer-care"


def test_a_key_seen_later_or_by_a_tool_is_scrubbed_too(server, path):
    server.answer = lambda _: as_json({"echo": [KEY, OTHER]})
    with use_cassette(path):
        post(server, body(KEY, OTHER))
        post(server, body("b"), headers={"x-api-key": KEY})
        httpx2.get(f"{server.url}/weather", params={"api_key": OTHER})
    assert not re.search("s3cr3t|0ther", path.read_text())


def test_credential_fields_in_bodies_are_scrubbed_and_schemas_kept(server, path):
    server.answer = lambda _: as_json({"access_token": "answer-token-0123456789"})
    schema = {"properties": {"access_token": {"type": "string"}, "headers": {"type": "object"}}}
    for key in (KEY, OTHER):
        sent = body(
            {"role": "tool", "content": json.dumps({"refresh_token": f"r{key[::-1]}"})},
            mcp_servers=[{"url": "u", "authorization_token": key[:5]}],
            tools=[{"type": "mcp", "server_url": "u", "headers": {"X-A": key}}, schema],
        )
        with use_cassette(path):
            post(server, sent)
    assert len(server.requests) == 1
    assert not re.search("s3cr3|t3rc3s|answer-token", path.read_text())
    assert json.loads(path.read_text())["exchanges"][0]["request"]["json"]["tools"][1] == schema


STREAMING = [
    name for name in CLIENTS if not re.search("async|litellm|langgraph|pydantic|aio", name)
]


@pytest.mark.parametrize("name", STREAMING)
@pytest.mark.slow
def test_redaction_sees_a_text_that_deltas_split(name, server, keys, path):
    with use_cassette(path, redact=no_addresses):
        assert run(name, f"Write to {ADDRESS} now", True) == f"You said: Write to {ADDRESS} now"
    assert not re.search("annabel|example|smith", path.read_text())
    with use_cassette(path, redact=no_addresses):
        assert run(name, "Write to bob@b.org now", True) == "You said: Write to [address] now"


def test_redacted_arguments_stay_json_and_are_warned_of(server, path):
    server.answer = lambda _: ask("mail", to=ADDRESS, id="call_1")
    greedy = {"redact": lambda text: re.sub(r"\S+@\S+", "[address]", text)}
    with pytest.warns(CassetteWarning, match="a call to mail"), use_cassette(path, **greedy):
        post(server, body("a", stream=True))
    assert load_trace(path).tool_calls[0].arguments == {"to": "[address]"}


def test_ids_and_signatures_are_left_alone_but_a_tools_id_is_not(server, path):
    use = {"type": "tool_use", "id": "t_1234", "name": "f1234", "input": {"id": "c_1234"}}
    thought = {"type": "thinking", "thinking": "1234", "signature": "s1234"}
    server.answer = lambda _: as_json({"id": "m_1234", "content": [thought]})
    with use_cassette(path, redact=lambda text: text.replace("1234", "#")):
        post(server, body({"role": "assistant", "content": [use]}), "/v1/messages")
    assert sorted(re.findall(r'"(\w*1234)"', path.read_text())) == [
        "f1234",
        "m_1234",
        "s1234",
        "t_1234",
    ]


def test_escapes_and_log_probabilities_hide_nothing(server, path):
    tokens = {"content": [{"token": "Jos"}, {"token": "é"}]}
    server.answer = lambda _: as_json(
        {"choices": [{"message": {"content": "José"}, "logprobs": tokens}]}
    )
    with use_cassette(path, redact=lambda text: text.replace("José", "[name]")):
        post(server, body({"role": "tool", "content": json.dumps({"José": "José"})}))
    assert "Jos" not in path.read_text()


def test_a_key_in_a_binary_answer_is_scrubbed(server, path):
    server.answer = lambda _: Raw(b"\xff" + KEY.encode(), "application/octet-stream")
    for expected in (KEY, "[REDACTED]"):
        with use_cassette(path):
            answer = post(server, body("a"), headers={"api-key": KEY})
            assert answer.content == b"\xff" + expected.encode()


def test_a_redactor_that_changes_its_own_output_is_reported(server, path):
    with pytest.warns(CassetteWarning, match="twice"), use_cassette(path, redact=lambda t: t + "!"):
        say(server, "a")


def test_a_redactor_that_fails_stores_nothing(server, path):
    server.answer = lambda _: Reply("boom")
    with pytest.raises(CassetteError, match="redact= failed with KeyError"):  # noqa: SIM117
        with use_cassette(path, redact=lambda text: {"a": "a"}[text]):
            say(server, "a")
    assert not path.exists()


@given(st.lists(st.text("ab", max_size=4), min_size=1), st.text("abc", max_size=9))
def test_rewritten_pieces_join_to_the_new_text(pieces, new):
    events = [{"text": piece} for piece in pieces]
    rewrite([(event, "text") for event in events], new if any(pieces) else "")
    assert "".join(event["text"] for event in events) == (new if any(pieces) else "")


def test_a_key_from_a_call_that_replayed_is_kept_out_of_a_later_miss(server, path):
    with use_cassette(path):
        say(server, "a"), say(server, "b")
    with pytest.raises(CassetteMismatchError) as caught, use_cassette(path):
        post(server, body("a"), headers={"x-api-key": "seen-only-here-0123456789"})
        say(server, "It is seen-only-here-0123456789")
    assert caught.value.actual == "It is [REDACTED]"
