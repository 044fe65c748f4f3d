"""Check a cassette for damage and for what looks like a credential."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from agentic_test.cassette.interactions import HttpExchange
from agentic_test.cassette.redaction import credentials, streamed_text
from agentic_test.cassette.storage import file_format
from agentic_test.cassette.storage.damage import damaged
from agentic_test.cassette.storage.upkeep import read_existing
from agentic_test.errors import CassetteError
from agentic_test.files import shown

_KEY_SHAPES = {
    "an API key": r"(?:sk|gsk|xai|pplx|csk)[-_](?=[\w-]*\d)[\w-]{20,}|AIza[\w-]{35}",
    "an AWS access key": r"(?:AKIA|ASIA)[A-Z0-9]{16}(?![\w+/])",
    "an access token": r"(?:gh[pousr]|github_pat|hf)_\w{30,}|(?:xox[abprs]-|ya29\.)[\w-]{20,}",
    "a bearer token": r"Bearer (?=[\w.~+/-]*\d)[\w.~+/-]{20,}",
    "a JSON web token": r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
    "a private key": r"-----BEGIN [A-Z ]*PRIVATE KEY-----",
}
# Not in the middle of a word, where base64 has any shape by chance.
_KEY_PATTERNS = {
    name: re.compile(rf"(?<![\w+-])(?:{shape})") for name, shape in _KEY_SHAPES.items()
}


def _texts(value: Any, seen: set[int]) -> Iterator[str]:
    if id(value) in seen:  # History is shared between requests.
        return
    seen.add(id(value))
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, inner in value.items():
            if isinstance(inner, str) and credentials.FIELD.fullmatch(key):
                yield f'"{key}": "{inner}"'
            yield from (key, *_texts(inner, seen))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, seen)


def _all_texts(exchange: HttpExchange, seen: set[int]) -> Iterator[str]:
    question, answer = exchange.request, exchange.response.body
    yield from (
        question.url,
        *exchange.response.headers.values(),
        *_texts(question.body.value, seen),
    )
    if answer.kind == "base64":
        yield answer.to_bytes().decode("latin-1")
    else:
        yield from _texts(list(answer.value) if answer.streamed else answer.value, set())
    if answer.streamed:
        for slots in streamed_text.find_texts(answer.payloads, question.route.dialect.delta_fields):
            yield "".join(holder[key] for holder, key in slots)


def _suspects(text: str, known: Iterable[str]) -> Iterator[tuple[str, str]]:
    yield from (("a key from this environment", key) for key in known if key in text)
    for name, pattern in _KEY_PATTERNS.items():
        yield from ((name, found) for found in pattern.findall(text))
    yield from (("a credential field", found) for found in credentials.in_text(text))


def check(path: Path) -> list[str]:
    """The problems of one cassette. None of them repeats the credential that it is about."""
    try:
        return _problems(read_existing(path), shown(path))
    except CassetteError as error:
        return [str(error)]
    except RecursionError:
        return [str(damaged(path, 1, "a value is nested too deeply to be checked"))]


def _problems(data: bytes, name: str) -> list[str]:
    contents, problems = file_format.read(data, name), []
    if contents.incomplete:
        problems.append(f"{name}: it is incomplete. Run its test until that passes.")
    known, seen = credentials.Secrets().spellings, set[int]()
    found: dict[str, tuple[str, int]] = {}
    for number, exchange in enumerate(contents.exchanges):
        for text in _all_texts(exchange, seen):
            if len(text) >= credentials.MIN_LENGTH:
                for kind, secret in _suspects(text, known):
                    found.setdefault(secret, (kind, number))
    for secret, (kind, number) in found.items():
        before, whole, _ = data.partition(secret.encode(errors="replace"))
        place = f"line {len((before + b'.').splitlines())}" if whole else f"exchange #{number}"
        problems.append(
            f"{name}, {place}: {secret[:4]}... looks like {kind}. Revoke it, and record again "
            "with redact=."
        )
    return problems
