"""Check a cassette for damage and for what looks like a credential."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from agentic_test.api.reading import read_existing
from agentic_test.cassette.interactions import (
    HttpExchange,
    Interaction,
    McpCall,
    ToolRun,
    with_redacted_request,
)
from agentic_test.cassette.storage import file_format
from agentic_test.cassette.storage.damage import damaged
from agentic_test.errors import CassetteError
from agentic_test.files import shown
from agentic_test.redaction import credentials, key_forms, streamed_text
from agentic_test.redaction.credentials import MIN_LENGTH, looks_random
from agentic_test.redaction.protocol_fields import may_be_binary
from agentic_test.redaction.redactor import Redactor
from agentic_test.wire.bodies import BytesBody, StreamBody
from agentic_test.wire.encoded_files import DATA_URL, encoded_file, text_encodings


def _texts_of_file(text: str) -> Iterator[str]:
    """What a file in Base64 holds. Its own letters may spell a key by chance."""
    file = encoded_file(text)
    if not file or (not file.prefix and len(text) <= key_forms.MAX_LENGTH):
        yield text
    if file:
        for encoding in text_encodings(file.data) or [("utf-8", "surrogateescape")]:
            yield file.data.decode(*encoding)


def _texts(value: Any, seen: set[int], field: str = "") -> Iterator[str]:
    if id(value) in seen:  # History is shared between requests.
        return
    seen.add(id(value))
    if isinstance(value, str) and ";base64," in value:
        yield DATA_URL.sub(" ", value)
        for url in DATA_URL.finditer(value):
            yield from _texts_of_file(url[0])
    elif isinstance(value, str) and (may_be_binary(field) or field in ("$base64", "blob")):
        yield from _texts_of_file(value)
    elif isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, inner in value.items():
            if isinstance(inner, str) and credentials.kind_of_field(key) == "credential":
                yield f'"{key}": "{inner}"'
            yield from (key, *_texts(inner, seen, key))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, seen, field)


def _all_texts(interaction: Interaction, seen: set[int]) -> Iterator[str]:
    yield from _texts(interaction.request.body.value, seen)
    if not isinstance(interaction, HttpExchange):
        result = interaction.messages if isinstance(interaction, McpCall) else interaction.result
        yield from (interaction.request.name, *_texts(result, set()))
        if isinstance(interaction, ToolRun):
            yield from _texts([interaction.nodes, interaction.calls], set())
        return
    request, body = interaction.request, interaction.response.body
    yield from (request.url, *interaction.response.headers.values())
    if isinstance(body, BytesBody):
        yield body.data.decode("latin-1")
    else:
        yield from _texts(body.value, set())
    if isinstance(body, StreamBody):
        if reply := interaction.observed().reply:
            yield reply.text
        for slots in streamed_text.find_texts(body.payloads, request.route.dialect.delta_fields):
            yield "".join(holder[key] for holder, key in slots)


def _suspects(text: str, known: Iterable[str]) -> Iterator[tuple[str, str]]:
    yield from (("a key from this environment", key) for key in known if key in text)
    yield from key_forms.keys_in(text)


class Findings(NamedTuple):
    """What is wrong with a cassette. `warnings` are texts that recording it again would scrub."""

    problems: list[str]
    warnings: list[str]


def check(path: Path) -> Findings:
    """Examine one cassette. No message repeats the credential that it is about."""
    try:
        return _findings(read_existing(path), shown(path))
    except CassetteError as error:
        return Findings([str(error)], [])
    except RecursionError:
        return Findings([str(damaged(path, 1, "a value is nested too deeply to be checked"))], [])


def _credentials(interactions: list[Interaction]) -> dict[str, tuple[str, int]]:
    """Each text that is a credential by its form, with its kind and its interaction's number."""
    known = [key for key in credentials.in_key_variables() if len(key) >= MIN_LENGTH]
    seen = set[int]()
    found: dict[str, tuple[str, int]] = {}
    for number, interaction in enumerate(interactions):
        for text in _all_texts(interaction, seen):
            if len(text) >= MIN_LENGTH:
                for kind, secret in _suspects(text, known):
                    found.setdefault(secret, (kind, number))
    return found


def _scrubbed(interactions: list[Interaction]) -> dict[str, int]:
    """Each text that redaction would remove, with the number of its first interaction."""
    redactor, found = Redactor(), dict[str, int]()
    for number, interaction in enumerate(interactions):
        with_redacted_request(interaction, redactor).with_redacted_result(redactor)
        if isinstance(interaction, HttpExchange):
            redactor.secrets.scrub(unquote(interaction.request.url))  # It drops some parameters.
        found |= dict.fromkeys(sorted(redactor.secrets.removed - found.keys()), number)
    return found


def _findings(data: bytes, name: str) -> Findings:
    contents, findings = file_format.read(data, name), Findings([], [])
    if contents.incomplete:
        findings.problems.append(f"{name}: it is incomplete. Run its test until that passes.")

    def place(secret: str, number: int) -> str:
        before, whole, _ = data.partition(secret.encode(errors="replace"))
        return f"line {len((before + b'.').splitlines())}" if whole else f"exchange #{number}"

    certain = _credentials(contents.interactions)
    for secret, (kind, number) in certain.items():
        findings.problems.append(
            f"{name}, {place(secret, number)}: {secret[:4]}... looks like {kind}. Revoke it, and "
            "record again."
        )
    for secret, number in _scrubbed(contents.interactions).items():
        is_prose = " " in secret and not looks_random(secret.replace(" ", ""))
        if not is_prose and not any(secret in other or other in secret for other in certain):
            findings.warnings.append(
                f"{name}, {place(secret, number)}: {secret[: len(secret) // 6][:4]}... looks like "
                "a secret. If it is one, revoke it. Recording again removes it."
            )
    return findings
