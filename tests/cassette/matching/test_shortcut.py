"""The byte-for-byte short cut must choose the recording that the general path chooses."""

import json

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import CHAT, NO_CERTIFICATES, body

from agentic_test import CassetteMismatchError, use_cassette
from agentic_test.wire import messages

requests = st.builds(
    lambda url, n, run, extra, spaced: (
        f"http://127.0.0.1{url}",
        json.dumps(
            body("a", n=n, metadata=run, **extra), separators=None if spaced else (",", ":")
        ),
    ),
    st.sampled_from([CHAT, CHAT, f"/gateway{CHAT}", f"{CHAT}?v=1", "/v1/responses"]),
    st.sampled_from([1, 1.0, True, 2]),
    st.integers(0, 1),
    st.sampled_from([{}, {}, {"api_key": "abcdef-123456"}, {"api_key": "[REDACTED]"}]),
    st.booleans(),
)


def answers(path, sent, **arguments):
    """For each request, the position of the recorded request whose answer it got."""
    numbers = iter(range(len(sent)))
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json={"n": next(numbers)}))
    got = []
    try:
        with use_cassette(path, **arguments), httpx2.Client(transport=transport) as client:
            for url, text in sent:
                try:
                    got.append(client.post(url, content=text).json()["n"])
                except CassetteMismatchError as miss:
                    got.append(miss.path)
    except CassetteMismatchError:
        assert any(isinstance(answer, str) for answer in got)
    return got


@given(st.lists(requests, min_size=1, max_size=6), st.data())
def test_the_short_cut_agrees_with_the_general_path(path, recorded, data):
    answers(path, recorded, mode="record")
    some = st.lists(st.sampled_from(recorded) | requests, max_size=8)
    sent = data.draw(st.permutations(recorded) | some)
    # Any `redact=` turns the short cut off, and `str` changes nothing.
    assert answers(path, sent, mode="replay") == answers(path, sent, mode="replay", redact=str)


@pytest.mark.parametrize(
    ("order", "arguments", "parses"),
    [("abcd", {}, 0), ("dcba", {}, 1), ("abcd", {"redact": str}, 4)],
)
def test_a_request_with_the_recorded_bytes_is_not_parsed(
    order, arguments, parses, server, path, monkeypatch
):
    with httpx2.Client(verify=NO_CERTIFICATES) as client:
        with use_cassette(path):
            for text in "abcd":
                client.post(server.url + CHAT, json=body(text))
        parsed, parse = [], messages.parse_request_body
        monkeypatch.setattr(
            messages, "parse_request_body", lambda *a: parsed.append(a) or parse(*a)
        )
        with use_cassette(path, **arguments):
            for text in order:
                assert f"You said: {text}" in client.post(server.url + CHAT, json=body(text)).text
    assert len(parsed) == parses, "out of order, only the first call is parsed"
