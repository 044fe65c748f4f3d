"""Write the text of a cassette file, in the form that `file_format` reads."""

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import Any, assert_never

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
    ToolRun,
)
from agentic_test.cassette.storage.file_format import AWAITED, MERGE_GUARD, RETURNED
from agentic_test.cassette.storage.file_schema import FORMAT, VERSION, StoredToolResult
from agentic_test.cassette.storage.layout import LaidOut, OnePerLine, Spread, lay_out
from agentic_test.cassette.storage.packing import Ids, Packer, SharedTexts
from agentic_test.dialects.json_access import Json
from agentic_test.dialects.routing import UNREAD
from agentic_test.wire.bodies import Body, EmptyBody, StreamBody
from agentic_test.wire.jsontext import encode

_HUGE = 100_000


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
            headers = {"content-type": AWAITED if interaction.awaited else RETURNED}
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
    if interaction.label:
        stored_exchange["test"] = interaction.label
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
    """Makes the text of a file. Given the same contents with more, it lays out only the new part.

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
        if self._last_exchange:  # The current conversation may quote any result, also a tool's.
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
            facts[MERGE_GUARD] = Spread(uses=hashlib.sha256(encode(uses)).hexdigest()[:16])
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
