"""Write and read the cassette file."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import UNSET, convert
from msgspec.json import Decoder

from agentic_test.cassette.interactions import Contents, HttpExchange, RecordedRequest
from agentic_test.cassette.storage.damage import (
    damaged,
    in_our_words,
    json_in,
    line_of,
    line_of_exchange,
)
from agentic_test.cassette.storage.event_lines import EventLines
from agentic_test.cassette.storage.file_schema import (
    FORMAT,
    VERSION,
    EventLine,
    StoredEvent,
    StoredExchange,
    StoredFile,
)
from agentic_test.cassette.storage.layout import OnePerLine, Spread, lay_out
from agentic_test.cassette.storage.references import Packer, Unpacker
from agentic_test.dialects.json_access import Json
from agentic_test.dialects.routing import DIALECTS
from agentic_test.files import shown
from agentic_test.wire.bodies import ANSWER_KINDS, REQUEST_KINDS, Body
from agentic_test.wire.messages import Response

HEAD_SIZE = 400

_decode = Decoder(StoredFile[StoredExchange[EventLine]]).decode


def _write_body(body: Body) -> Json:
    if body.kind == "empty":
        return {}
    return {body.kind: OnePerLine(body.value) if body.streamed else body.value}


def _write_exchange(exchange: HttpExchange) -> Json:
    question, response = exchange.request, exchange.response
    request = {"dialect": question.dialect, "method": question.method, "url": question.url}
    answer = {"status": response.status, "headers": dict(response.headers)}
    return {
        **({"purpose": exchange.purpose} if exchange.purpose else {}),
        "request": request | _write_body(question.body),
        "response": answer | ({"cut": True} if response.cut else {}) | _write_body(response.body),
    }


def write(contents: Contents) -> str:
    packer = Packer()
    exchanges = []
    for exchange in contents.exchanges:
        packed = packer.pack(_write_exchange(exchange))
        exchanges.append(Spread(packed, response=Spread(packed["response"])))
    top = Spread(format=FORMAT, version=VERSION)
    if contents.incomplete:
        top["incomplete"] = True
    top["exchanges"] = exchanges
    return lay_out(top) + "\n"


def _read_body(holder: object, kinds: Sequence[str]) -> Body:
    body = None
    for kind in kinds:
        if (value := getattr(holder, kind)) is not UNSET:
            if body:
                raise ValueError(f"it has two bodies, {body.kind} and {kind}")
            body = Body(kind, value)
    return body or Body()


def _read_answer(response: object) -> Body:
    body = _read_body(response, ANSWER_KINDS)
    if body.kind == "base64":
        base64.b64decode(body.value, validate=True)
    elif body.streamed and body.value:
        if isinstance(body.value[0], EventLine):
            return Body(body.kind, EventLines(body.value))
        convert(body.value, list[StoredEvent])
        if body.kind == "aws_events":
            body.to_bytes()  # A frame has room for only so much of a name.
    return body


def _read_exchange(stored: StoredExchange[Any], unpacker: Unpacker | None) -> HttpExchange:
    request, response = stored.request, stored.response
    if request.dialect not in DIALECTS:
        raise ValueError(f'the dialect "{request.dialect}" is unknown to this version')
    if not (request.method.isascii() and request.method.isalpha() and request.method.isupper()):
        raise ValueError(f"{request.method!r} is no HTTP method")
    if unpacker:
        request.json = unpacker.unpack(request.json, response.json)
    return HttpExchange(
        RecordedRequest(
            request.dialect, request.method, request.url, _read_body(request, REQUEST_KINDS)
        ),
        Response(response.status, response.headers, _read_answer(response), response.cut),
        stored.purpose,
    )


def is_ours(data: bytes) -> bool:
    """Whether a file that starts so is a cassette, damaged or not."""
    return f'"{FORMAT}"'.encode() in data[:HEAD_SIZE]


def _read_quickly(data: bytes) -> StoredFile[Any]:
    top = _decode(data)
    # Events are left as bytes, so their encoding and the order of their fields went unseen.
    if streams := [exchange.response.sse for exchange in top.exchanges if exchange.response.sse]:
        if not data.isascii():
            data.decode()
        if any(events[0].event for events in streams) and b', "event": ' in data:
            raise ValueError("a few servers name an event after its data")
    return top


def _read_slowly(data: bytes, name: str | Path) -> StoredFile[Any]:
    """For a damaged file, another encoding, a lone surrogate, or an event with rarer fields."""
    top = json_in(data, name)
    version = top.get("version") if isinstance(top, dict) else None
    if isinstance(top, dict) and "interactions" in top:
        remedy = "Convert it with: agentic-test cassette import"
        raise damaged(name, 1, "this is a vcrpy cassette in JSON", f"{remedy} {shown(Path(name))}")
    if isinstance(version, int) and version > VERSION:
        cause = f"format version {version} is newer than this release reads ({VERSION})"
        raise damaged(name, line_of(data, rb'"version"'), cause, "Upgrade agentic-test.")
    try:
        return convert(top, StoredFile[Any])
    except ValueError as error:
        raise damaged(name, 1, f"this is no agentic-test cassette: {in_our_words(error)}") from None


def read(data: bytes, name: str | Path) -> Contents:
    try:
        top = _read_quickly(data)
    except (ValueError, RecursionError):
        top = _read_slowly(data, name)
    unpacker = Unpacker() if b"$" in data else None
    exchanges: list[HttpExchange] = []
    try:
        for stored in top.exchanges:
            if not isinstance(stored, StoredExchange):
                stored = convert(stored, StoredExchange[dict[str, Any]])
            exchanges.append(_read_exchange(stored, unpacker))
    except (ValueError, RecursionError) as error:
        number = len(exchanges)
        cause = f"exchange #{number} is damaged: {in_our_words(error)}"
        raise damaged(name, line_of_exchange(data, number), cause) from None
    return Contents(exchanges, top.incomplete)
