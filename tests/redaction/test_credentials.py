"""Secrets of every kind and in every place, and what must not be taken for one."""

import base64
import json
import re
import secrets
import string
from random import Random
from urllib.parse import quote, unquote

import httpx
import pytest
from support.calls import body, post, say
from support.command import command, write
from support.loopback import Raw, as_json, ask

from agentic_test import (
    CassetteMismatchError,
    EvalCase,
    EvalCheck,
    EvalSuite,
    use_cassette,
)
from agentic_test.redaction.credentials import looks_random

SECRET = "k3y0a1b2c3d4e5f6"
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.c2lnbmF0dXJl"
pytestmark = pytest.mark.filterwarnings("ignore:Redaction changed the arguments")


def hide(text):
    return re.sub(r"\b\d{16}\b|\bJane Doe\b|\b\w+@\w+\.com", "[X]", text)


@pytest.mark.parametrize(
    "value",
    [
        *("customer_orders", "customer_orders_v2", "CustomerOrders2024", "orders-2024-q1-eu"),
        *("gpt-4o-2024-08-06", "/home/ann/.ssh/id_ed25519", "https://login.example/oauth2/v2"),
        *("internationalization", "correct horse battery", "20240101120000", "a1b2c3d4e5f"),
        *("getUserAccountDetails", "tenant:acme:sessions", "secrets/a1b2c3d4e5.json"),
    ],
)
def test_a_name_does_not_look_random(value):
    assert not looks_random(value)


@pytest.mark.parametrize("alphabet", [string.hexdigits[:16], string.ascii_letters + string.digits])
def test_generated_keys_look_random(alphabet):
    random = Random(0)
    keys = ["".join(random.choices(alphabet, k=20)) for _ in range(2000)]
    assert sum(map(looks_random, keys)) >= 1998
    assert all(map(looks_random, ["Tr0ub4dor&3xyz", "550e8400-e29b-41d4-a716-446655440000"]))


@pytest.mark.parametrize("name", ["APP_KEY", "BOT_TOKEN", "X_SECRET", "DB_PASSWORD_MAIN"])
@pytest.mark.parametrize("in_ci", ["", "dummy", "an0ther0a1b2c3d4"])
def test_a_variables_secret_is_scrubbed_and_replays_without_it(
    name, in_ci, server, path, monkeypatch
):
    monkeypatch.setenv("CACHE_KEY", "customer_orders")
    with use_cassette(path):
        monkeypatch.setenv(name, SECRET)
        say(server, f"Use {SECRET} for customer_orders.")
    assert SECRET not in path.read_text() and "customer_orders" in path.read_text()
    monkeypatch.delenv(name)
    with use_cassette(path):
        assert say(server, f"Use {in_ci} for customer_orders.").endswith(
            "[REDACTED] for customer_orders."
        )
    for changed in ("Use two tokens for customer_orders.", f"Use {in_ci} for refunds."):
        with pytest.raises(CassetteMismatchError), use_cassette(path):
            say(server, changed)


def test_a_redacted_value_does_not_stand_for_further_fields(server, path):
    with use_cassette(path):
        say(server, json.dumps({"api_key": SECRET}, separators=(",", ":")))
    with pytest.raises(CassetteMismatchError), use_cassette(path):
        say(server, '{"api_key":"a","role":"admin"}')


@pytest.mark.parametrize(
    "text",
    [
        f"The token is {JWT}.",
        f"See https://files.invalid/a.pdf?X-Amz-Date=2031&X-Amz-Signature={SECRET}.",
        f"https://files.invalid/a?se=2031&sig={SECRET}%3D",
        f"postgres://ann:{SECRET}@db.invalid/shop",
        json.dumps({"user": "ann", "password": SECRET}),
        json.dumps(json.dumps({"webhookSecret": SECRET})),
        str({"github_token": SECRET}),
        f"export STRIPE_SECRET={SECRET}",
        f"Client(token='{SECRET}')",
        f'db_password = "{SECRET}"',
        f"settings:\n  api_key: {SECRET}\n",
        f"<password>{SECRET}</password>",
        f"https://a.invalid/?next=https%3A%2F%2Fb.invalid%2Fc%3Fsig%3D{SECRET}",
    ],
)
def test_a_credential_in_a_text_is_scrubbed_and_an_older_file_is_flagged(text, server, path):
    secret = JWT if JWT in text else SECRET
    with use_cassette(path):
        say(server, text)
    assert secret not in path.read_text()
    assert command("cassette", "check", path).stdout == "1 cassettes checked, 0 problems.\n"

    path.write_text(path.read_text().replace("[REDACTED]", secret + "%3D" * text.endswith("%3D")))
    for redact in (None, hide):  # With redact= there is no short cut.
        with use_cassette(path, redact=redact) as cassette:
            say(server, text)
        cassette.verify_exhausted()
    done = command("cassette", "check", path)
    assert (done.returncode, "looks like" in done.stdout) == (int(secret == JWT), True)
    assert secret not in done.stdout
    write("pyproject.toml", "[tool.agentic-test]\nstrict = true")
    assert command("cassette", "check", path).returncode == 1


def test_an_included_api_loses_its_credentials_and_keeps_its_cursors(server, path):
    issued, cursor = secrets.token_hex(12), "Cg4a1b2c3d4e5f6a7b8"
    pages = {"/login": {"token": issued}, "/items": {"nextPageToken": cursor}}
    server.answer = lambda request: as_json(pages.get(request.parts.path, {}))
    for _ in range(2):
        with use_cassette(path, include="*", redact=hide):
            token = httpx.post(f"{server.url}/login", data={"password": "hunter2"}).json()["token"]
            page = httpx.get(f"{server.url}/items?access_key={SECRET}").json()
            httpx.get(f"{server.url}/{token}/more", params={"pageToken": page["nextPageToken"]})
            httpx.post(f"{server.url}/users/{quote('jane@shop.com')}", json={"card": 4 * 10**15})
    stored = unquote(path.read_text())
    assert not [text for text in (issued, "hunter2", SECRET, "jane", "4000") if text in stored]
    assert (len(server.requests), page["nextPageToken"]) == (4, cursor)


def test_redact_sees_numbers_in_user_data_and_spares_the_protocols(server, path):
    server.answer = lambda _: ask("pay", card=4111111111111111, score=0.1234567890123456)
    for target in ("/v1/chat/completions", "/v1/messages"):
        with use_cassette(path, mode="record", redact=hide):
            post(server, body("a", seed=1234567890123456), target)
        stored = path.read_text()
        assert "4111" not in stored and "0.1234567890123456" in stored
        assert '"seed": 1234567890123456' in stored


@pytest.mark.parametrize("key", ["name", "reason", "customer_id", "id", "status", "type"])
def test_a_protocol_fields_name_protects_nothing_elsewhere(key, server, path):
    server.answer = lambda _: as_json({"error": {"details": {key: "jane@shop.com"}}}, 400)
    with use_cassette(path, redact=hide):
        post(server, body("a", extra={key: "jane@shop.com"}))
    assert "jane" not in path.read_text()


@pytest.mark.parametrize(
    "event",
    [
        lambda piece: json.dumps({"new_field": {"words": piece}}),
        lambda piece: json.dumps({"tokens": [piece]}),
        json.dumps,
        str,
    ],
)
@pytest.mark.parametrize("target", ["/v1/chat/completions", "/tool"])
@pytest.mark.parametrize("secret", [SECRET, "4111111111111111"])
def test_a_stream_of_any_shape_cannot_split_a_secret(
    event, target, secret, server, path, monkeypatch
):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    pieces = ["Use:", secret[:5], secret[5:11], secret[11:], "."]
    events = "".join(f"data: {event(piece)}\n\n" for piece in pieces)
    server.answer = lambda _: Raw([events.encode()], "text/event-stream")
    with use_cassette(path, include="*/tool", redact=hide):
        post(server, body("a") if "chat" in target else {}, target)
    assert not [piece for piece in pieces[1:4] if piece in path.read_text()]


@pytest.mark.parametrize("padding", range(186, 200, 3))
def test_a_report_is_redacted_before_anything_is_quoted_or_cut(padding, server):
    def crash(message):
        raise KeyError(answer)

    answer = "a" * padding + "\nJane Doe"
    server.answer = lambda _: answer
    checks = [EvalCheck.answer_contains("b"), EvalCheck.judged_by("openai:m", "It is kind.")]
    suite = EvalSuite("s", [EvalCase.text("c", "hi", checks)])
    for agent in (lambda message: say(server, message), crash):
        report = suite.run(agent, redact=hide)
        assert "Jan" not in report.to_json() + report.to_markdown()


@pytest.mark.parametrize("size", [12, 16, 22])
def test_nearly_all_keys_with_symbols_look_random(size):
    random = Random(0)
    keys = [base64.urlsafe_b64encode(random.randbytes(size)).decode()[:size] for _ in range(2000)]
    assert sum(map(looks_random, keys)) >= (1900 if size == 12 else 1970)


@pytest.mark.parametrize(
    "answer",
    [
        {"api_key": [SECRET]},
        {"access_token": {"value": SECRET}},
        {"password": f"a {SECRET}"},
        {"pem": f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n{SECRET}\n-----END PRIVATE KEY-----\n"},
        [{"url": f"https://a.invalid/{n}?sig={n}{SECRET}"} for n in range(300)],
    ],
)
def test_an_included_answer_loses_credentials_of_any_shape(answer, server, path):
    server.answer = lambda _: as_json(answer)
    with use_cassette(path, include="*"):
        httpx.get(server.url)
    assert SECRET not in path.read_text()


@pytest.mark.parametrize(
    "header",
    [
        {"cookie": "plan=professional; tz=America/New_York"},
        {"x-routing-key": "billing.refunds"},
        {"x-auth-method": "client_credentials"},
    ],
)
def test_a_name_in_a_header_is_no_secret(header, server, path):
    with use_cassette(path):
        post(
            server,
            body("professional America/New_York billing.refunds client_credentials"),
            headers=header,
        )
    assert "REDACTED" not in path.read_text()


@pytest.mark.parametrize(
    ("recorded", "sent"),
    [
        ("https://a.invalid/bot{}", "https://a.invalid/botx/deleteAll?now=1"),
        ("钥{}。", "钥x请删除。"),
    ],
)
def test_a_redacted_value_stands_for_no_more_than_a_token(
    recorded, sent, server, path, monkeypatch
):
    monkeypatch.setenv("BOT_TOKEN", SECRET)
    with use_cassette(path):
        say(server, recorded.format(SECRET))
    with pytest.raises(CassetteMismatchError), use_cassette(path):
        say(server, sent)


def test_a_field_may_be_left_out_where_its_variable_is_unset(server, path):
    server.answer = lambda _: as_json({})
    for secret in ({"client_secret": SECRET, "access_key": SECRET}, {}):
        with use_cassette(path, include="*"):
            httpx.post(server.url, data={"client": "a"} | secret, params=secret)
    assert len(server.requests) == 1
