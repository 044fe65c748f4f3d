"""Secrets that are known by where they stand, and keys that are known by their form."""

import json
import os
import subprocess
import sys
import time
from collections import namedtuple
from dataclasses import dataclass

import httpx
import pytest
from support.calls import body, post, say
from support.command import command
from support.loopback import as_json

from agentic_test import CassetteMismatchError, use_cassette
from agentic_test.redaction.redactor import Redactor

PW = "hunter"
TAIL = "Ab3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"
Login = namedtuple("Login", "user password")
RESULT = []


@dataclass
class Header:
    name: str
    value: str


def query(**options):
    return RESULT[0] if RESULT else None


FIELDS = [
    {"dsn": f"postgresql://ann:{PW}@db/shop"},
    {"dsn": f"redis://:{PW}@db:6379"},
    {"dsn": f"amqp://ann:a@{PW}!@db"},
    {"dsn": f"mysql://ann:a/{PW}#@db"},
    {"dsn": f"smtp://ann@shop.example:{PW}@mail"},
    {"dsn": f"jdbc:postgresql://db/shop?user=ann&password={PW}&ssl=true"},
    {"auth": ("ann", PW)},
    {"auth": (b"ann", PW.encode())},
    {"auth": (f"{PW}1x", "")},
    {"http_auth": f"ann:{PW}"},
    {"auth": f"Bearer {PW}"},
    {"auth": {"user": "ann", "pass": PW}},
    {"auth": Login("ann", PW)},
    {"cookies": {"sid": PW}},
    {"cookies": [("session", PW)]},
    {"cookies": [{"name": "a", "value": PW, "domain": "shop.example"}]},
    {"headers": {"Cookie": f"a=b; c={PW}"}},
    {"headers": {"Set-Cookie": f"c={PW}; Path=/"}},
    {"headers": {"Authorization": PW}},
    {"sent": {"Authorization": f"{PW}2x"}},
    {"sent": [["Authorization", f"{PW}2x"]]},
    {"log": f"Authorization: {PW}2x"},
    {"headers": [(b"x-api-key", PW.encode())]},
    {"headers": [Header("X-Auth-Token", PW)]},
    {"metadata": (("authorization", f"Bearer {PW}"),)},
    {"options": [("Authorization", f"Basic {PW}")]},
]


@pytest.mark.parametrize("fields", FIELDS, ids=str)
def test_a_tool_loses_a_short_secret_in_its_arguments_and_its_result(fields, server, path):
    RESULT[:], is_json = [fields], "b'" not in str(fields) and "Header(" not in str(fields)
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, tools=[f"{__name__}:query"]):
            result = query(**fields)
            say(server, f"It gave {result}.", json.dumps(result) if is_json else "")
        assert PW not in path.read_text()
    assert command("cassette", "check", path).stdout == "1 cassettes checked, 0 problems.\n"


@pytest.mark.parametrize(
    "auth",
    [PW, [PW], {"key": PW}, {"a": {"b": PW}}, ("basic", "ann", PW), httpx.DigestAuth("ann", PW)],
    ids=lambda auth: type(auth).__name__,
)
def test_an_auth_argument_of_any_shape_is_removed(auth, path):
    RESULT.clear()
    with use_cassette(path, tools=[f"{__name__}:query"]):
        query(auth=auth)
    assert PW not in path.read_text()


def test_the_user_still_counts_and_the_password_does_not(path):
    def call(*auth):
        with use_cassette(path, tools=[f"{__name__}:query"]):
            query(auth=auth)

    call("ann", PW), call("ann", "other")
    with pytest.raises(CassetteMismatchError):
        call("bob", PW)


def test_a_header_that_an_older_recording_lacks_as_a_whole_still_matches():
    headers = {"Authorization": f"Bearer {TAIL}"}
    assert Redactor().data(headers) == {"Authorization": "[REDACTED]"}


@pytest.mark.parametrize(
    "text",
    [
        "postgres://postgres:{}@localhost/postgres is down",
        "curl -H 'Authorization: Bearer {}' -H 'Accept: postgres'",
        "GET /postgres\r\nCookie: a={0}; b={0}\r\nX-Api-Key: {0}\r\n",
        'driver("postgres", auth=basic_auth("postgres", "{}"))',
        "new Client({{ auth: {{ username: 'postgres', password: '{}' }} }})",
    ],
)
def test_a_short_secret_is_removed_only_where_it_stands(text):
    redactor, expected = Redactor(), text.format("[REDACTED]")
    assert redactor.text(text.format("postgres")) == expected == redactor.text(expected)
    assert redactor.text("We use postgres here.") == "We use postgres here."


@pytest.mark.parametrize(
    "value",
    [
        "See http://localhost:3000/@vite/client and https://a.example:8443?to=ann@b.example",
        "postgres://{user}:{password}@db, postgres://ann:${PASSWORD}@db, amqp://ann:***@db",
        "git+ssh://git@code.example:shop/app@v1 and docker://python:3.12@sha256:abc",
        '{"url":"http://localhost:8000","mail":"ann@shop.example"}',
        "Authorization: Bearer <token>\nAuthorization: Basic plans need none.",
        'headers = {"Authorization": f"Bearer {token}", "X-Api-Key": api_key}',
        'headers = make(api_key=settings.get("api_key")), ("X-API-Key", "X-Tenant-Id")',
        "http://localhost:8000\nann@shop.example",
        "get(url, auth=(user, password), cookies=jar)",
        "Cookie: chocolate chip. The author: Ann. auth: required",
        "xai-grok-4-fast-non-reasoning, hf_hub_download_with_retry_and_backoff",
        "task-0123456789abcdef0123456789 and -----BEGIN PRIVATE KEY----- starts a key",
        {"auth": "healthy", "cookies": {"flavour": "oatmeal"}, "authorization": "approved by Ann"},
        {"auth": {"type": "string", "description": "How to log in"}, "cookies": ["oat", "nut"]},
        {"headers": ["password", "email"], "rows": [["token", "word"], ["api_key", "region"]]},
        {"headers": {"Idempotency-Key": "a1", "Accept": "*/*"}, "metadata": {"token": "BTC"}},
        {"next-auth": "^4.24.5", "auth": "src/auth.py", "primary-key": "id"},
    ],
    ids=lambda value: str(value)[:30],
)
def test_ordinary_text_stays(value):
    assert Redactor().result(value) == value
    assert Redactor().data(json.dumps(value)) == json.dumps(value)


@pytest.mark.parametrize(
    "key",
    [
        *(f"{start}{TAIL}" for start in ("sk-proj-", "ghp_", "hf_", "xoxb-", "Bearer ")),
        "AIza" + TAIL[:35],
        "AKIA" + TAIL.upper()[:16],
        f"-----BEGIN RSA PRIVATE KEY-----\n{TAIL}{TAIL}\n",
        f"-----BEGIN PRIVATE KEY-----\n{TAIL}\n-----END PRIVATE KEY-----",
    ],
)
@pytest.mark.parametrize("where", ["prompt", "model", "answer", "url", "tool"])
def test_what_check_would_report_is_never_written(key, where, server, path):
    RESULT[:] = [key] * (where == "tool")
    server.answer = lambda _: as_json({"id": key} if where == "answer" else {})
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, include="*/shop*", tools=[f"{__name__}:query"]):
            post(server, body(key if where == "prompt" else "", model=key * (where == "model")))
            if where == "tool":
                query(file={key: key.encode()})
            if where == "url":
                httpx.get(f"{server.url}/shop", params={"q": key})
    assert TAIL[:16].lower() not in path.read_text().lower()
    assert command("cassette", "check", path).stdout == "1 cassettes checked, 0 problems.\n"


@pytest.mark.parametrize(
    "piece", ["sk-", "eyJ", "auth=(", "auth=[1,", "://a:", "cookie: a=", "Bearer ", "auth='"]
)
def test_repeated_text_is_not_slow(piece):
    began = time.process_time()
    Redactor().text(piece * 10_000 + "@")
    assert time.process_time() - began < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("by_command", [False, True])
def test_a_variable_that_only_a_child_has_is_removed(by_command, server, path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    code = (
        "import httpx, os; text = os.environ['DEPLOY_TOKEN'];"
        "httpx.post(os.environ['OPENAI_BASE_URL'] + '/chat/completions',"
        "json={'model': 'm', 'messages': [{'role': 'user', 'content': text}]}).raise_for_status()"
    )
    secret = TAIL[::-1] + str(by_command)
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, subprocesses=True):
            child = [sys.executable, "-c", code]
            if by_command:
                subprocess.run(["env", f"DEPLOY_TOKEN={secret}", *child], check=True)
            else:
                subprocess.run(child, env=os.environ | {"DEPLOY_TOKEN": secret}, check=True)
    assert secret not in path.read_text()
