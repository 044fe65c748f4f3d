"""The quick tests that skip a search must never change what redaction finds."""

import base64
import json
import random
import re
from contextlib import contextmanager

import pytest

from agentic_test.dialects import providers
from agentic_test.redaction import credentials, places, screening
from agentic_test.redaction.redactor import Redactor
from agentic_test.redaction.values import ValueRedactor

KNOWN = ["k9Zq7Lm2Xw4Rt8Vb", 'p@ss/w"rd 7Hq2Zx9', "4111111111111111"]
NEW = "x7Gq2Lp9Zr4Vt8Kd3Mw6"
# The words come from the patterns, so a name that is added to one is tried here too.
PATTERNS = [v for m in (credentials, places) for v in vars(m).values() if isinstance(v, re.Pattern)]
WORDS = sorted({word for one in PATTERNS for word in re.findall(r"[a-z]{3,}", one.pattern)})
NAMES = [
    *("api_key", "x-api-key", "X-Session", "Authorization", "authentication", "auth", "Password"),
    *("passwd", "passphrase", "pwd", "cookie", "cookies", "cookie_jar", "Set-Cookie", "headers"),
    *("metadata", "creds", "credentials", "tokens", "secrets", "jwt", "client_assertion", "sig"),
    *("signature", "AWSAccessKeyId", "access_token", "secret_value", "pa\u017f\u017fword"),
    *("ap\u0131_key", "author\u0130zation", "api_\u212aey", "$base64", "$type", "blob", "x-auth"),
]
VALUES = [
    *(NEW, "hunter2", f"Bearer {NEW}", f"sid={NEW}", "ann:hunter2", "plain words here", *KNOWN),
    *(f"sk-{NEW}", f"ghp_{NEW}{NEW}", "AKIAIOSFODNN7EXAMPLE", f"eyJ{NEW}.eyJ{NEW}.{NEW}"),
    *(f"-----BEGIN PRIVATE KEY-----\n{NEW}\n-----END", "db://ann:pw@host/x", "db://a@b.c:p:w@host"),
    *(f"https://a.test/?next=x%3Ftoken%3D{NEW}", "db://ann:a://b@host", "ann@example.com"),
    *(int(KNOWN[2]), float(KNOWN[2][:14]), 7, True, None),
]
FORMS = [
    *('{"N": "V"}', "{'N': 'V'}", '{"N"\n: "V"}', "N=V", "N: V", "<N>V</N>", '("N", "V")'),
    *("https://a.test/?N=V", r"\"N\": \"V\"", 'N = {"x-api-key": "V"}', 'N=[("x-auth", "V")]'),
    *('{"N": "a\\"V"}', "N V", 'N=[("x-session", "V")]'),
]


def a_name(rng):
    return rng.choice(NAMES if rng.random() < 0.7 else WORDS)


def a_text(rng):
    text = str(rng.choice(VALUES))
    if rng.random() < 0.7:
        text = rng.choice(FORMS).replace("N", "\0").replace("V", text).replace("\0", a_name(rng))
    return rng.choice([str, str, str, json.dumps, escaped, as_file, long])(text)


def escaped(text):
    return ' ["' + "".join(f"\\u{ord(letter):04x}" for letter in text) + '"]'


def as_base64(text):
    return base64.b64encode(text.encode()).decode()


def as_file(text):
    return f"data:text/plain;base64,{as_base64(text)}"


def long(text):
    return "." * 10_000 + " " + text


def a_value(rng):
    name, value = a_name(rng), rng.choice(VALUES)
    typed_name = {"$type": "bytes", "$value": name}
    pairs = [[name, value], {"name": name, "value": value}, {"key": name, "value": value}]
    pairs += [[typed_name, value], {"$type": "tuple", "$value": [name, value]}]
    text = a_text(rng)
    return rng.choice(
        [
            *(value, text, text, text, text, {text: 1}, {name: value}, {name: value}),
            *({name: [value]}, {name: ["ann", value]}, {name: {"value": value}}),
            *({key: [rng.choice(pairs)]} for key in ("rows", "metadata", name)),
            {"$base64": as_base64(text)},
            {"uri": "a", "blob": as_base64(text)},
            json.dumps({"inner": json.dumps({name: value})}),
        ]
    )


@contextmanager
def searching_everything():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "text_may_hold_secret", lambda *_: True)
        patch.setattr(ValueRedactor, "_is_worth_screening", lambda *_: False)
        patch.setattr(ValueRedactor, "text", ValueRedactor._text)
        yield


def outcome(value, redact):
    """All that comes of redacting a value as a recording does, with a secret learned on the way."""
    redactor = Redactor(redact)
    redactor.secrets.learn(KNOWN[1:])
    results = [redactor.result(value), redactor.data(value)]
    redactor.secrets.learn(KNOWN)
    results.append(redactor.result(value))
    return json.dumps(results), sorted(redactor.secrets.spellings), redactor.secrets.removed


def assert_same_both_ways(seeds):
    changed = 0
    for seed in seeds:
        rng = random.Random(seed)
        rows = [0] * rng.choice([15, 15, 40])
        rows.insert(rng.randrange(len(rows)), a_value(rng))
        value = rows if seed % 4 else {f"row{number}": row for number, row in enumerate(rows)}
        redact = None if seed % 9 else lambda text: text.replace("ann", "[NAME]")
        quick = outcome(value, redact)
        with searching_everything():
            assert quick == outcome(value, redact), seed
        changed += bool(quick[2])
    assert len(seeds) / 4 < changed < len(seeds) * 3 / 4


def test_screening_changes_nothing_that_is_found():
    assert_same_both_ways(range(400))


@pytest.mark.parametrize("form", FORMS)
def test_a_text_that_passes_screening_has_nothing_to_find(form):
    texts = [form.replace("N", "\0").replace("V", NEW).replace("\0", n) for n in NAMES + WORDS]
    passed = [text for text in texts if not screening.text_may_hold_secret(text, [])]
    redactor = Redactor()
    with searching_everything():
        assert redactor.data(passed) == passed
    assert not redactor.secrets.removed


def test_only_the_rows_near_a_secret_are_walked(monkeypatch):
    rows = [{"author": f"Passenger {n} (keyboard)", "to": f"u{n}@example.com"} for n in range(2000)]
    rows[1234]["api_key"] = NEW
    walked, walk = [], ValueRedactor._object
    monkeypatch.setattr(ValueRedactor, "_object", lambda *a: walked.append(1) or walk(*a))
    redacted = Redactor().result(rows)
    assert redacted == [*rows[:1234], rows[1234] | {"api_key": "[REDACTED]"}, *rows[1235:]]
    assert rows[1234]["api_key"] == NEW
    assert len(walked) <= 32


def test_an_image_that_is_sent_again_is_searched_once(monkeypatch):
    url = f"data:image/png;base64,{base64.b64encode(bytes(20_000)).decode()}"
    searched, search = [], ValueRedactor._content
    monkeypatch.setattr(ValueRedactor, "_content", lambda *a: searched.append(1) or search(*a))
    redactor = Redactor()
    for step in range(3):
        redactor.data([url, step])
    assert len(searched) == 1


def test_a_key_is_found_in_rows_by_a_pattern_with_anchors(monkeypatch):
    table = providers.ProviderTable(providers.known_providers().all)
    table._patterns["key_pattern"] = re.compile(r"^acme\d{12}$")
    monkeypatch.setattr(providers, "_table", table)
    rows = [f"an ordinary row {number}" for number in range(20)]
    assert Redactor().result([*rows, "acme123456789012"]) == [*rows, "[REDACTED]"]
