"""Redact the body of a response.

A model's own JSON is stored as values, which read well in a review. Any other answer keeps its
exact bytes, because code may pass it on as text.
"""

import codecs
import json
import marshal
import re
from contextlib import suppress
from email.message import Message
from typing import Any

from msgspec.structs import replace

from agentic_test.dialects.base import Dialect, Route
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import UNREAD
from agentic_test.redaction.protocol_fields import TOP_LEVEL, USER_DATA, Position, drop_token_lists
from agentic_test.redaction.streamed_text import redact_events
from agentic_test.redaction.values import ValueRedactor, is_json_document
from agentic_test.wire.bodies import (
    BytesBody,
    EmptyBody,
    JsonBody,
    ResponseBody,
    StreamBody,
    TextBody,
    parse_response_body,
)
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import DONE, read_aws_as_text

_TEXT_TYPE = re.compile(r"^text/|json|xml|yaml|javascript|urlencoded")
_LINE = re.compile(r"((?:data|event|id|retry|): ?)?([^\r\n]+)")


def redacted_body(
    response: Response, route: Route, redactor: ValueRedactor, is_service_call: bool
) -> ResponseBody:
    """A redacted copy of a response's body, in the form in which it is stored."""
    body, dialect = response.body, route.dialect
    is_download = known_providers().matches("download_path_pattern", route.operation)
    if is_service_call or (is_download and response.status < 300):
        return _as_received(response, dialect, redactor)
    if dialect is UNREAD or route.inferred:
        if isinstance(body, StreamBody) and body.kind == "aws_events":
            return _with_exact_chunks(response, dialect, redactor, TOP_LEVEL)
        labelled = "json" in response.headers.get("content-type", "")
        if dialect is UNREAD and not (labelled or isinstance(body, StreamBody | BytesBody)):
            return _as_received(response, dialect, redactor)
    return _as_values(body, dialect, redactor, TOP_LEVEL)


def deep_copy(value: Any) -> Any:
    """A copy of a JSON value that shares no list or dict with it."""
    return marshal.loads(marshal.dumps(value, 2))


def _as_values(
    body: ResponseBody, dialect: Dialect, redactor: ValueRedactor, position: Position
) -> ResponseBody:
    """A redacted copy of a parsed body."""
    if isinstance(body, EmptyBody):
        return body
    if isinstance(body, BytesBody):
        return BytesBody(redactor.secrets.scrub_bytes(body.data))
    original = body.value
    if isinstance(body, StreamBody):
        value = redact_events(deep_copy(original), dialect.delta_fields, position, redactor)
    elif isinstance(original, list) and not position.is_user_data:
        # A JSON list from a provider is a stream that was sent in one piece.
        events = [{"data": item} for item in deep_copy(original)]
        value = [e["data"] for e in redact_events(events, dialect.delta_fields, position, redactor)]
    else:
        value = redactor.value(original, position)
    if value != original:
        drop_token_lists(value := deep_copy(value))  # It may share parts with the original.
    if isinstance(body, StreamBody):
        return replace(body, events=value)
    return replace(body, value=value)


def _with_exact_chunks(
    response: Response, dialect: Dialect, redactor: ValueRedactor, position: Position
) -> ResponseBody:
    """A redacted AWS event stream whose chunks are an application's text, not a model's JSON."""
    body = response.body
    exact = StreamBody("aws_events", read_aws_as_text(response.data, whole=not response.cut))
    redacted = _as_values(exact, dialect, redactor, position)
    return body if redacted == exact and body.to_bytes() == exact.to_bytes() else redacted


def _encoding(data: bytes, content_type: str) -> str | None:
    """The encoding of a body that is text, or None if it is binary."""
    header = Message()
    header["content-type"] = content_type
    with suppress(LookupError, ValueError):
        if (charset := header.get_content_charset()) and "".encode(charset) is not None:
            return codecs.lookup(charset).name
    if _TEXT_TYPE.search(content_type.lower()):
        return json.detect_encoding(data)
    with suppress(UnicodeDecodeError):
        data.decode()
        return "utf-8"
    return None


def _redact_document(text: str, redactor: ValueRedactor) -> str:
    document = text.removeprefix("\ufeff")
    if is_json_document(document):
        return text[: len(text) - len(document)] + redactor.json_text(document)
    lines = filter(None, text.splitlines())
    if text.lstrip().startswith("{") and all(map(is_json_document, lines)):
        return _redact_lines(text, redactor)
    return redactor.text(text)


def _redact_lines(text: str, redactor: ValueRedactor) -> str:
    def redact(line: re.Match[str]) -> str:
        field, content = line.groups(default="")
        if field.startswith(("event", "id", "retry")) or content.strip() == DONE:
            return field + redactor.secrets.scrub(content)
        if is_json_document(content):
            return field + redactor.json_text(content)
        return field + redactor.text(content)

    return _LINE.sub(redact, text)


def _redact_bytes(data: bytes, content_type: str, redactor: ValueRedactor, lines: bool) -> bytes:
    if encoding := _encoding(data, content_type):
        with suppress(UnicodeError):
            text = data.decode(encoding, "surrogateescape")
            new = _redact_lines(text, redactor) if lines else _redact_document(text, redactor)
            if new != text:
                data = new.encode(encoding, "surrogateescape")
    return redactor.secrets.scrub_bytes(data)


def _as_received(response: Response, dialect: Dialect, redactor: ValueRedactor) -> ResponseBody:
    """A body that replays as the bytes that were received, apart from what is redacted."""
    data, content_type = response.data, response.headers.get("content-type", "")
    whole = not response.cut
    parsed = parse_response_body(data, content_type, whole=whole)
    if isinstance(parsed, StreamBody) and parsed.kind == "aws_events":
        return _with_exact_chunks(response, dialect, redactor, USER_DATA)
    # In UTF-16, the readers of streams see no events.
    is_stream = isinstance(parsed, StreamBody) and b"\0" not in data
    # This comes first, because it learns the credentials that only the joined pieces show.
    events = _as_values(parsed, dialect, redactor, USER_DATA) if is_stream else None
    if is_stream and not whole:  # The unfinished line may hold part of a secret.
        data = data[: data.rfind(b"\n") + 1]
    data = _redact_bytes(data, content_type, redactor, lines=is_stream)
    body = parse_response_body(data, content_type, whole=whole)
    if events is not None and body != events:  # A secret was split over several events.
        return events
    if body.to_bytes() == data and not (isinstance(body, JsonBody) and body.value is None):
        return body
    try:
        return TextBody(data.decode())
    except UnicodeDecodeError:
        return BytesBody(data)
