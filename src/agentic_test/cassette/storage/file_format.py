"""Read the cassette file. docs/formats.md describes the format."""

import base64
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import UNSET, Raw, convert
from msgspec.json import Decoder

from agentic_test.cassette.interactions import (
    Contents,
    FunctionCall,
    HttpExchange,
    Interaction,
    Invocation,
    McpCall,
    Note,
    RecordedRequest,
    ToolRun,
)
from agentic_test.cassette.storage import migrate
from agentic_test.cassette.storage.damage import (
    damaged,
    describe_error,
    line_of,
    line_of_exchange,
    parse_json_file,
)
from agentic_test.cassette.storage.event_lines import EventLines
from agentic_test.cassette.storage.file_schema import (
    FORMAT,
    VERSION,
    EventLine,
    StoredEvent,
    StoredExchange,
    StoredFile,
    StoredMcpMessage,
    StoredToolResult,
)
from agentic_test.cassette.storage.references import BrokenReferenceError, Unpacker, by_id
from agentic_test.dialects.routing import DIALECTS
from agentic_test.files import shown
from agentic_test.wire.bodies import (
    Body,
    BytesBody,
    DigestBody,
    EmptyBody,
    FormBody,
    JsonBody,
    MultipartBody,
    RequestBody,
    ResponseBody,
    StreamBody,
    TextBody,
)
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import READERS, Framing

HEAD_SIZE = 400

B = TypeVar("B")

# All interactions have one shape. A function call or a note has this method, and its
# name in place of a URL. Only a function call has a content type.
_CALL = "CALL"
RETURNED = "application/json"
AWAITED = "application/json; awaited"

# A kind of fact that is only for git, which sees a conflict if two branches change its line.
MERGE_GUARD = "merge_guard"

_decode = Decoder(StoredFile[StoredExchange[EventLine]]).decode
_split = Decoder(StoredFile[Raw]).decode


class _UnknownDialectError(Exception):
    """A recording names a dialect that is not registered."""


def _read_stream(framing: Framing, events: list[Any]) -> StreamBody:
    if events and isinstance(events[0], EventLine):
        return StreamBody(framing, EventLines(events))
    convert(events, list[StoredEvent])
    body = StreamBody(framing, events)
    if framing == "aws_events":
        body.to_bytes()  # It raises if an event's name is too long for a frame.
    return body


_REQUEST_BODIES: dict[str, Callable[[Any], RequestBody]] = {
    body.kind: body for body in (JsonBody, TextBody, FormBody, MultipartBody, DigestBody)
}
_RESPONSE_BODIES: dict[str, Callable[[Any], ResponseBody]] = {
    JsonBody.kind: JsonBody,
    TextBody.kind: TextBody,
    BytesBody.kind: lambda text: BytesBody(base64.b64decode(text, validate=True)),
    **{framing: partial(_read_stream, framing) for framing in READERS},
}


def split(data: bytes) -> list[bytes] | None:
    """The texts of a file's exchanges, or None unless each of them can be read by itself."""
    try:
        top = _split(data)
    except (ValueError, RecursionError):
        return None
    if top.version != VERSION or b'"$same"' in data or b'"$items"' in data:
        return None
    return list(map(bytes, top.exchanges))


def _read_body(holder: object, readers: Mapping[str, Callable[[Any], B]]) -> B | EmptyBody:
    """The body of a stored request or response."""
    found = None
    for kind in readers:
        if getattr(holder, kind) is not UNSET:
            if found:
                raise ValueError(f"it has two bodies, {found} and {kind}")
            found = kind
    return readers[found](getattr(holder, found)) if found else EmptyBody()


def _read_invocation(stored: StoredExchange[Any], arguments: Body, result: Body) -> Interaction:
    if not (isinstance(arguments, JsonBody) and isinstance(result, JsonBody)):
        raise ValueError('a call that is not HTTP needs "json" in its request and its response')
    if stored.request.method == "TOOL":
        convert(result.value, StoredToolResult)
        return ToolRun(
            Invocation(stored.request.url, arguments, "TOOL"),
            **result.value,
            purpose=stored.purpose,
            label=stored.test,
        )
    if stored.request.method == "MCP":
        convert(result.value, list[StoredMcpMessage])
        request = Invocation(stored.request.url, arguments, "MCP")
        return McpCall(request, result.value, stored.purpose, stored.test)
    request = Invocation(stored.request.url, arguments)
    if content_type := stored.response.headers.get("content-type"):
        return FunctionCall(request, result.value, content_type == AWAITED, stored.purpose)
    return Note(request, result.value, purpose=stored.purpose)


def _read_interaction(stored: StoredExchange[Any]) -> Interaction:
    request, response = stored.request, stored.response
    if request.dialect not in DIALECTS:
        raise _UnknownDialectError(request.dialect)
    if not (request.method.isascii() and request.method.isalpha() and request.method.isupper()):
        raise ValueError(f"{request.method!r} is not an HTTP method")
    request_body = _read_body(request, _REQUEST_BODIES)
    response_body = _read_body(response, _RESPONSE_BODIES)
    is_url = request.url.startswith("/") or "://" in request.url
    if request.method in ("TOOL", "MCP") or (request.method == _CALL and not is_url):
        return _read_invocation(stored, request_body, response_body)
    headers = tuple(sorted(request.headers.items())) if request.headers else ()
    return HttpExchange(
        RecordedRequest(request.dialect, request.method, request.url, request_body, headers),
        Response(response.status, response.headers, response_body, response.cut),
        stored.purpose,
        stored.allows,
        stored.held,
        stored.served_by,
        stored.test,
    )


def is_ours(data: bytes) -> bool:
    """Whether a file that starts with these bytes is a cassette, damaged or not."""
    return f'"{FORMAT}"'.encode() in data[:HEAD_SIZE]


def _read_quickly(data: bytes) -> StoredFile[Any]:
    """Decode and check a file in one pass. Raises ValueError for anything unusual."""
    top = _decode(data)
    # Events are left as bytes, so the decoder has not checked their encoding or field order.
    if streams := [exchange.response.sse for exchange in top.exchanges if exchange.response.sse]:
        if not data.isascii():
            data.decode()
        if any(events[0].event for events in streams) and b', "event": ' in data:
            raise ValueError("an event's name may follow its data, and that order must be kept")
    return top


def _read_slowly(data: bytes, name: str | Path) -> StoredFile[Any]:
    """Read an unusual file: a damaged one, or one with a BOM, a lone surrogate or rare events."""
    top = parse_json_file(data, name)
    version = top.get("version") if isinstance(top, dict) else None
    if isinstance(top, dict) and "interactions" in top:
        remedy = "Convert it with: agentic-test cassette import"
        raise damaged(name, 1, "this is a vcrpy cassette in JSON", f"{remedy} {shown(Path(name))}")
    if isinstance(version, int) and version > VERSION:
        cause = f"format version {version} is newer than this release reads ({VERSION})"
        raise damaged(name, line_of(data, rb'"version"'), cause, "Upgrade agentic-test.")
    if isinstance(version, int) and version < VERSION:
        migrate.drop_retired_keys(top)
    try:
        return convert(top, StoredFile[Any])
    except ValueError as error:
        raise damaged(
            name, 1, f"this is not an agentic-test cassette: {describe_error(error)}"
        ) from None


def read(data: bytes, name: str | Path, *, skip_broken: bool = False) -> Contents:
    """Parse a cassette file. Raises CassetteFormatError, with `name` and the line, if it is
    damaged.

    `skip_broken` leaves out each exchange whose reference leads nowhere. The rest is incomplete.
    """
    try:
        top = _read_quickly(data)
    except (ValueError, RecursionError):
        top = _read_slowly(data, name)
    exchanges, is_old, number = top.exchanges, top.version < VERSION, 0
    interactions: list[Interaction] = []
    broken: set[int] = set()
    try:
        for number, stored in enumerate(exchanges):
            if not isinstance(stored, StoredExchange):
                exchanges[number] = convert(stored, StoredExchange[dict[str, Any]])
        if b"$" in data:
            unpacker = Unpacker(exchanges, migrate.locate if is_old else by_id(exchanges))
            for number in range(len(exchanges)):
                try:
                    unpacker.unpack(number)
                except BrokenReferenceError:
                    if not skip_broken:
                        raise
                    broken.add(number)
        for number in range(len(exchanges)):
            if number in broken:
                continue
            interaction = _read_interaction(exchanges[number])
            interactions.append(migrate.upgraded(interaction) if is_old else interaction)
    except _UnknownDialectError as error:
        cause = f'the dialect "{error}" is unknown'
        remedy = "Add the module that registers it to the setting plugins, or upgrade agentic-test."
        raise damaged(name, line_of_exchange(data, number), cause, remedy) from None
    except BrokenReferenceError as error:
        cause = f"in exchange #{number}, {error}"
        remedy = (
            "A merge or an edit may have removed what it refers to. AGENTIC_MODE=update records "
            "such calls again, and keeps the others."
        )
        raise damaged(name, line_of_exchange(data, number), cause, remedy) from None
    except (ValueError, RecursionError) as error:
        cause = f"exchange #{number} is damaged: {describe_error(error)}"
        raise damaged(name, line_of_exchange(data, number), cause) from None
    top.facts.pop(MERGE_GUARD, None)
    return Contents(interactions, top.incomplete or bool(broken), top.durations, top.facts)
