"""Check cassettes, convert vcrpy's, and tell ours from other JSON."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from agentic_test.cassette import credentials, deltas, file_format, vcr_reader
from agentic_test.cassette.cleaning import Cleaner
from agentic_test.cassette.exchange import Contents, Exchange
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage import VCR_SUFFIXES, read_bytes
from agentic_test.dialects.endings import outage
from agentic_test.errors import CassetteError, CassetteMissingError
from agentic_test.files import save_text, shown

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


def files_under(paths: Iterable[Path], suffixes: tuple[str, ...]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
        for parent, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not _foreign(Path(parent, name)))
            yield from (Path(parent, n) for n in sorted(names) if n.lower().endswith(suffixes))


def _foreign(folder: Path) -> bool:
    return (
        folder.name[0] == "." or folder.name == "node_modules" or (folder / "pyvenv.cfg").exists()
    )


def is_cassette(path: Path) -> bool:
    with path.open("rb") as file:
        return file_format.is_ours(file.read(file_format.HEAD_SIZE))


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


def _all_texts(exchange: Exchange, seen: set[int]) -> Iterator[str]:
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
        for slots in deltas.find_texts(answer.payloads, question.route.dialect.deltas):
            yield "".join(holder[key] for holder, key in slots)


def _suspects(text: str, known: Iterable[str]) -> Iterator[tuple[str, str]]:
    yield from (("a key from this environment", key) for key in known if key in text)
    for name, pattern in _KEY_PATTERNS.items():
        yield from ((name, found) for found in pattern.findall(text))
    yield from (("a credential field", found) for found in credentials.in_text(text))


def _existing(path: Path) -> bytes:
    if (data := read_bytes(path)) is None:
        raise CassetteMissingError(f"There is no cassette at {shown(path)}.")
    return data


def check(path: Path) -> list[str]:
    """The problems of one cassette. None of them repeats the credential that it is about."""
    try:
        contents = file_format.read(data := _existing(path), name := shown(path))
    except CassetteError as error:
        return [str(error)]
    problems = []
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


def import_vcr(path: Path, options: Options) -> str:
    """Write a vcrpy cassette's model calls beside it, and say what was done."""
    from_yaml = path.suffix.lower() in VCR_SUFFIXES
    target = path.with_suffix(".json" if from_yaml else ".cassette.json")
    if target.exists():
        return f"{shown(path)}: skipped, {shown(target)} exists"
    contents = vcr_reader.read(_existing(path), shown(path), options, Cleaner(options.redact))
    kept = [e for e in contents.exchanges if not outage(e.response, foreign=e.request.foreign)]
    if not kept:
        return f"{shown(path)}: skipped, it holds no answered model call"
    save_text(target, file_format.write(Contents(kept)))
    return f"{shown(path)} -> {shown(target)}: {len(kept)} model calls"
