"""Write and read the cassette file. docs/formats.md describes the format."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, assert_never

from msgspec import UNSET, Raw, convert
from msgspec.json import Decoder
from msgspec.structs import asdict

from agentic_test.cassette.interactions import (
    AnyRequest,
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
from agentic_test.cassette.storage.layout import LaidOut, OnePerLine, Spread, lay_out
from agentic_test.cassette.storage.references import Ids, Packer, SharedTexts, Unpacker, by_id
from agentic_test.dialects.json_access import Json
from agentic_test.dialects.routing import DIALECTS, UNREAD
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
from agentic_test.wire.jsontext import encode
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import READERS, Framing

HEAD_SIZE = 400

B = TypeVar("B")

# All interactions have one shape. A function call or a note has this method, and its
# name in place of a URL. Only a function call has a content type.
_CALL = "CALL"
_RETURNED = "application/json"
_AWAITED = "application/json; awaited"

# A kind of fact that is only for git, which sees a conflict if two branches change its line.
_MERGE_GUARD = "merge_guard"
_HUGE = 100_000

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


def _write_body(body: Body) -> Json:
    if isinstance(body, EmptyBody):
        return {}
    return {body.kind: OnePerLine(body.events) if isinstance(body, StreamBody) else body.value}


def _write_exchange(exchange: HttpExchange) -> tuple[Json, Json]:
    request, response = exchange.request, exchange.response
    stored_request: Json = {
        "dialect": request.dialect,
        "method": request.method,
        "url": request.url,
    }
    if request.headers:
        stored_request["headers"] = dict(request.headers)
    stored_response = {"status": response.status, "headers": dict(response.headers)}
    if response.cut:
        stored_response["cut"] = True
    return stored_request | _write_body(request.body), stored_response | _write_body(response.body)


def _write_invocation(request: Invocation, headers: Json, result: Any) -> tuple[Json, Json]:
    stored_request = {"dialect": UNREAD.name, "method": request.method, "url": request.name}
    stored_response = {"status": 200, "headers": headers, "json": result}
    return stored_request | _write_body(request.body), stored_response


def _write_interaction(interaction: Interaction, ids: Ids) -> Json:
    match interaction:
        case HttpExchange():
            request, response = _write_exchange(interaction)
        case Note():
            request, response = _write_invocation(interaction.request, {}, interaction.result)
        case FunctionCall():
            headers = {"content-type": _AWAITED if interaction.awaited else _RETURNED}
            request, response = _write_invocation(interaction.request, headers, interaction.result)
        case ToolRun():
            fields = {
                name: getattr(interaction, name) for name in StoredToolResult.__struct_fields__
            }
            stored = {
                name: value
                for name, value in fields.items()
                if value or (name == "result" and value is not None)
            }
            request, response = _write_invocation(interaction.request, {}, stored)
        case McpCall():
            request, response = _write_invocation(interaction.request, {}, interaction.messages)
        case _:
            assert_never(interaction)
    stored_exchange: Json = {"id": ids.next(request)}
    if interaction.purpose:
        stored_exchange["purpose"] = interaction.purpose
    if isinstance(interaction, HttpExchange) and interaction.allows:
        stored_exchange["allows"] = list(interaction.allows)
    if isinstance(interaction, HttpExchange) and interaction.held:
        stored_exchange["held"] = {name: list(some) for name, some in interaction.held.items()}
    if isinstance(interaction, HttpExchange) and interaction.served_by:
        stored_exchange["served_by"] = interaction.served_by
    return stored_exchange | {"request": request, "response": response}


def _spread(exchange: Json) -> Spread:
    return Spread(exchange, response=Spread(exchange["response"]))


def _packer_of_conversation(
    request: AnyRequest, packers: dict[bytes, Packer], new: Packer
) -> Packer:
    """The packer of the exchange that this request continues, or the `new` one."""
    history = request.body.fields.get(request.route.dialect.history_field)
    if not (history and isinstance(history, list)):
        return new
    # An agent may trim the start of its history, so an exchange is known by its last two items.
    ends = (encode(history[max(end - 2, 0) : end]) for end in range(len(history), 0, -1))
    own_end = next(ends)
    packers[own_end] = next((packers[end] for end in ends if end in packers), new)
    return packers[own_end]


class Writer:
    """Makes the text of a file. It can go on to a longer file, and then lays out only the rest.

    No conversation refers to another, so one branch may change one while another branch adds one.
    They share only huge texts and files. Those of a take are one attempt, and share all large ones.
    """

    def __init__(self, *, is_take: bool) -> None:
        self._is_take, self._ids, self._shared = is_take, Ids(), SharedTexts()
        self._new_packer = partial(Packer, self._shared, 0 if is_take else _HUGE)
        self._packer, self._packers = self._new_packer(), dict[bytes, Packer]()
        self._written: list[Interaction] = []
        self._last_exchange: Json | None = None
        self._pieces: list[str] = []
        # Each fact with its text, by kind and name.
        self._facts: dict[str, dict[str, tuple[Any, LaidOut]]] = {}

    def can_write(self, contents: Contents) -> bool:
        """Whether the contents begin with all that it has written."""
        start = contents.interactions[: len(self._written)]
        return self._is_take == bool(contents.durations) and start == self._written

    def _add(self, interaction: Interaction) -> None:
        if self._last_exchange:  # The conversation that is under way will also quote a tool.
            self._packer.note_response(self._last_exchange)
        exchange = self._last_exchange = _write_interaction(interaction, self._ids)
        packer = self._new_packer()
        if isinstance(interaction, HttpExchange):
            packer = _packer_of_conversation(interaction.request, self._packers, packer)
            self._packer = packer
        self._pieces.append(",\n  " if self._written else "\n  ")
        self._pieces.append(lay_out(_spread(packer.pack(exchange)), depth=2))
        self._written.append(interaction)

    def _facts_of(self, kind: str, facts: Json) -> Spread:
        known = self._facts.setdefault(kind, {})
        for name, fact in facts.items():
            if name not in known or known[name][0] is not fact:
                known[name] = fact, LaidOut(lay_out(fact, depth=3))
        return Spread({name: known[name][1] for name in sorted(facts)})

    def write(self, contents: Contents) -> str:
        """The text of a file with these contents."""
        for interaction in contents.interactions[len(self._written) :]:
            self._add(interaction)
        top = Spread(format=FORMAT, version=VERSION)
        if contents.incomplete:
            top["incomplete"] = True
        if contents.durations:
            top["durations"] = asdict(contents.durations)
        facts = {kind: self._facts_of(kind, some) for kind, some in contents.facts.items() if some}
        # A clean merge must not take the only copy from one branch and a use from the other.
        if uses := self._shared.uses:
            facts[_MERGE_GUARD] = Spread(uses=hashlib.sha256(encode(uses)).hexdigest()[:16])
        if facts:
            top["facts"] = Spread(sorted(facts.items()))
        head = lay_out(Spread(top, exchanges=[])).removesuffix("]\n}")
        return "".join([head, *self._pieces, "\n ]\n}\n" if self._pieces else "]\n}\n"])


def write(contents: Contents) -> str:
    """The text of a cassette file."""
    return Writer(is_take=bool(contents.durations)).write(contents)


def write_part(interaction: Interaction) -> bytes:
    """The text of one exchange that refers to no other, for `join`. Its vectors are compact."""
    exchange = _spread(Packer(SharedTexts()).pack(_write_interaction(interaction, Ids())))
    return lay_out(exchange, depth=2, compact_vectors=True).encode(errors="backslashreplace")


def join(parts: Iterable[bytes]) -> bytes:
    """The bytes of a cassette file with these exchanges."""
    start = f'{{\n "format": "{FORMAT}",\n "version": {VERSION},\n "exchanges": [\n  '
    return b"".join((start.encode(), b",\n  ".join(parts), b"\n ]\n}\n"))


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
        )
    if stored.request.method == "MCP":
        convert(result.value, list[StoredMcpMessage])
        return McpCall(
            Invocation(stored.request.url, arguments, "MCP"), result.value, stored.purpose
        )
    request = Invocation(stored.request.url, arguments)
    if content_type := stored.response.headers.get("content-type"):
        return FunctionCall(request, result.value, content_type == _AWAITED, stored.purpose)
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


def read(data: bytes, name: str | Path) -> Contents:
    """Parse a cassette file. Raises CassetteFormatError, with `name` and the line, if it is
    damaged.
    """
    try:
        top = _read_quickly(data)
    except (ValueError, RecursionError):
        top = _read_slowly(data, name)
    exchanges, is_old, number = top.exchanges, top.version < VERSION, 0
    interactions: list[Interaction] = []
    try:
        for number, stored in enumerate(exchanges):
            if not isinstance(stored, StoredExchange):
                exchanges[number] = convert(stored, StoredExchange[dict[str, Any]])
        if b"$" in data:
            unpacker = Unpacker(exchanges, migrate.locate if is_old else by_id(exchanges))
            for number in range(len(exchanges)):
                unpacker.unpack(number)
        for number in range(len(exchanges)):
            interaction = _read_interaction(exchanges[number])
            interactions.append(migrate.upgraded(interaction) if is_old else interaction)
    except _UnknownDialectError as error:
        cause = f'the dialect "{error}" is unknown'
        remedy = "Add the module that registers it to the setting plugins, or upgrade agentic-test."
        raise damaged(name, line_of_exchange(data, number), cause, remedy) from None
    except (ValueError, RecursionError) as error:
        cause = f"exchange #{number} is damaged: {describe_error(error)}"
        raise damaged(name, line_of_exchange(data, number), cause) from None
    top.facts.pop(_MERGE_GUARD, None)
    return Contents(interactions, top.incomplete, top.durations, top.facts)
