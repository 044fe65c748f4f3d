"""Replay gives back what was received, and whatever shapes an answer counts in matching."""

import base64
import json
import os
from contextlib import nullcontext

import boto3
import httpx
import openai
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from support.calls import NO_CERTIFICATES, body, post
from support.command import write
from support.loopback import Raw, as_json

from agentic_test import CassetteMismatchError, mock_nodes, use_cassette
from agentic_test.api.whole_run import whole_run
from agentic_test.dialects.placeholders import placeholders_for_block
from agentic_test.project.settings import find_project
from agentic_test.wire.streams import WRITERS

SECRET = "k3y0a1b2c3d4e5f6"
DOCUMENT = b'{"total": 19.90,\r\n "city": "Z\\u00fcrich", "a": 1, "a": 2}\n'
AWS = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "eu-west-1"}

texts = st.text(max_size=12) | st.just(f"see {SECRET}")
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def answers(draw):
    """A body in any spacing and encoding, with its content type."""
    layout = {"indent": draw(st.sampled_from([None, 0, "\t"])), "ensure_ascii": draw(st.booleans())}
    end, value = draw(st.sampled_from(["\n", "\r\n"])), draw(values)
    line = json.dumps(value, ensure_ascii=layout["ensure_ascii"])
    text, media_type = draw(
        st.sampled_from(
            [
                (json.dumps(value, **layout), "application/json"),
                (f" {json.dumps(value, **layout)}{end}", "application/octet-stream"),
                (f"{line}{end}{end}{line}", "application/x-ndjson"),
                (f": ping{end}id:7{end}data:{line}{end}{end}data: a{end}", "text/event-stream"),
                (draw(texts), "text/plain"),
            ]
        )
    )
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "latin-1", "shift_jis"]
    encoding = draw(st.sampled_from(encodings))
    spellings = (text, text.replace(SECRET, "[REDACTED]"))
    sent, expected = (spelling.encode(encoding, "replace") for spelling in spellings)
    return sent, expected, f"{media_type}; charset={encoding.removesuffix('-sig')}"


@settings(max_examples=300)
@given(answers() | st.binary(max_size=30).map(lambda data: (data, data, "image/png")))
def test_any_answer_replays_byte_for_byte_but_for_its_secrets(path, monkeypatch, answer):
    sent, expected, content_type = answer
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    response = httpx.Response(200, headers={"content-type": content_type}, content=sent)
    client = httpx.Client(transport=httpx.MockTransport(lambda _: response), verify=NO_CERTIFICATES)
    for mode, content in ("record", sent), ("replay", expected):
        with use_cassette(path, mode=mode, include="*"):
            assert client.get("http://127.0.0.1/a").content == content


@pytest.mark.parametrize("status", [200, 403, 429, 503])
@pytest.mark.parametrize("library", [httpx, requests])
def test_an_included_url_keeps_its_status_and_headers(status, library, server, path):
    kept = {"link": '</orders?page=2>; rel="next"', "retry-after": "0", "etag": '"0a1b2c3d4e5f6a"'}
    dropped = {"set-cookie": "session=1", "x-request-id": "7"}
    headers = kept | dropped | {"x-auth-token": SECRET}
    server.answer = lambda _: Raw(DOCUMENT, status=status, headers=headers)
    for _ in range(2):
        with use_cassette(path, include="*/orders"):
            answer = library.get(f"{server.url}/orders")
    assert (len(server.requests), answer.status_code, answer.content) == (1, status, DOCUMENT)
    del answer.headers["content-length"], answer.headers["content-type"]
    assert dict(answer.headers) == kept | {"x-auth-token": "[REDACTED]"}


def test_a_watched_webhook_has_the_same_output_in_replay(server, path):
    server.answer = lambda _: as_json({"id": 7})
    write("pyproject.toml", '[tool.agentic-test.nodes]\nbill = {type = "webhook", url = "*/bill"}')
    for _ in range(2):
        with use_cassette(path, include="*/bill"), mock_nodes({}) as nodes:
            httpx.post(f"{server.url}/bill")
        assert nodes.runs[0].output == {"status": 200, "body": {"id": 7}}


@pytest.mark.parametrize("content_type", ["application/json", "application/octet-stream"])
def test_a_downloaded_file_keeps_its_bytes(content_type, server, keys, path):
    server.answer = lambda _: Raw(DOCUMENT, content_type)
    for _ in range(2):
        with use_cassette(path):
            assert openai.OpenAI().files.content("file-1").content == DOCUMENT


def test_an_agents_chunks_keep_their_bytes_and_lose_a_split_secret(server, path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    chunks = [DOCUMENT, b" 42\n", SECRET[:7].encode(), SECRET[7:].encode()]
    events = [{"event": "chunk", "data": {"bytes": base64.b64encode(c).decode()}} for c in chunks]
    server.answer = lambda _: Raw(
        WRITERS["aws_events"](events), "application/vnd.amazon.eventstream"
    )
    client = boto3.client("bedrock-agent-runtime", endpoint_url=server.url, **AWS)
    for _ in range(2):
        with use_cassette(path):
            answer = client.invoke_agent(
                agentId="A", agentAliasId="B", sessionId="s1", inputText="a"
            )
            replayed = b"".join(event["chunk"]["bytes"] for event in answer["completion"])
    assert replayed == DOCUMENT + b" 42\n[REDACTED]"


@pytest.mark.parametrize("name", ["key", "token", "auth", "sig"])
def test_a_short_key_counts_in_matching_and_a_long_one_is_not_stored(name, server, path):
    def get(value, mode):
        with use_cassette(path, mode=mode, include="*"):
            httpx.get(f"{server.url}/issues", params={name: value})

    server.answer = lambda _: as_json({})
    get("SHOP-1", "record"), get("SHOP-1", "replay")
    with pytest.raises(CassetteMismatchError, match=r"url.query"):
        get("SHOP-2", "replay")
    get(SECRET, "record"), get("dummy", "replay"), get(SECRET[::-1], "replay")
    assert SECRET not in path.read_text()


def test_a_parameter_that_botocore_sends_as_a_header_counts_in_matching(server, path):
    def invoke(mode, **guardrail):
        with use_cassette(path, mode=mode):
            client.invoke_model(modelId="amazon.titan-embed", body="{}", **guardrail)["body"].read()

    server.answer = lambda _: as_json({"embedding": [1]})
    client = boto3.client("bedrock-runtime", endpoint_url=server.url, **AWS)
    guardrail = {"guardrailIdentifier": "gr0a1b2c3d4e5f", "guardrailVersion": "1"}
    invoke("record")
    with pytest.raises(CassetteMismatchError):
        invoke("replay", **guardrail)
    invoke("update", **guardrail), invoke("replay", **guardrail)
    for changed in ({}, guardrail | {"guardrailIdentifier": "gr9a8b7c6d5e4f"}):
        with pytest.raises(CassetteMismatchError, match=r"headers.x-amzn-bedrock-guardrailid"):
            invoke("replay", **changed)


def test_guardrails_count_although_other_metadata_does_not(server, path):
    with use_cassette(path):
        post(server, body("a", metadata={"guardrails": ["pii"], "run": "1"}))
    with use_cassette(path):
        post(server, body("a", metadata={"guardrails": ["pii"], "run": "2"}))
    with pytest.raises(CassetteMismatchError, match="metadata"), use_cassette(path):
        post(server, body("a", metadata={"run": "1"}))


@pytest.mark.parametrize("has_profile", [False, True])
def test_replay_leaves_an_aws_profile_in_charge(has_profile, server, path, monkeypatch):
    def converse(session):
        client = session.client("bedrock-runtime", endpoint_url=server.url)
        client.converse(modelId="m", messages=[{"role": "user", "content": [{"text": "a"}]}])
        return client.meta.region_name

    profile = "[default]\nregion=eu-central-1\naws_access_key_id=PROFILE\naws_secret_access_key=b"
    write("aws", profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.path.abspath("aws"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    with use_cassette(path):
        converse(boto3.Session())
    write("aws", profile * has_profile)
    with use_cassette(path):
        region = converse(session := boto3.Session())
    assert region == ("eu-central-1" if has_profile else "us-east-1")
    if has_profile:  # The session that replay used can go live.
        converse(session)
        assert "Credential=PROFILE/" in server.requests[-1].headers["authorization"]


@pytest.mark.parametrize("around", ["a run", "a block"])
@pytest.mark.parametrize("mode", ["live", "record", None])
def test_aws_credentials_sign_a_live_call_while_something_else_replays(
    around, mode, server, keys, path
):
    def converse():
        client = boto3.Session().client("bedrock-runtime", endpoint_url=server.url)
        client.converse(modelId="m", messages=[{"role": "user", "content": [{"text": "a"}]}])

    with use_cassette("other.json"):
        converse()
    replaying = (
        whole_run("replay", find_project()) if around == "a run" else placeholders_for_block()
    )
    with replaying, use_cassette(path, mode=mode) if mode else nullcontext():
        converse()
    assert len(server.requests) == 2
    assert "Credential=AKIADUMMY" in server.requests[-1].headers["authorization"]


@pytest.mark.parametrize(
    "keys", [("SUPPORT-10423", "SUPPORT-99999"), ("reports/jan.csv", "reports/feb.csv")]
)
def test_a_long_key_counts_if_it_is_plainly_an_id(keys, server, path):
    server.answer = lambda request: as_json(request.parts.query)
    for order in (keys, keys[::-1]):
        with use_cassette(path, include="*"):
            assert [httpx.get(f"{server.url}?key={k}").json() for k in order] == [
                f"key={k}" for k in order
            ]
