"""Replay a stream straight from the lines of its file.

Turning thousands of events into Python objects and back would be most of a replay's cost. Where
the file still has the layout that we gave it, each line is checked to be JSON and then only cut.
"""

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from agentic_test.wire.jsontext import parse
from agentic_test.wire.streams import WRITERS, Event, WrittenEvents

# JSON has no raw line break inside a text, so these can only be layout.
_OPENING, _BETWEEN, _CLOSING = b'\n    "sse": [\n     ', b",\n     ", b"\n    ]"
_NAMED = re.compile(rb'\{"event": "([\w.-]+)", "data": (\{.*\})\}')
_check_json = SchemaValidator(core_schema.typed_dict_schema({})).validate_json


class EventLines(WrittenEvents):
    """Raises ValueError if the block is not one event a line. `odd` ones are yet to be checked."""

    def __init__(self, block: bytes) -> None:
        _check_json(b'{"events": [%b]}' % block)
        self._lines = block.split(_BETWEEN)
        if block.count(b"\n") != len(self._lines) - 1:
            raise ValueError("another layout")
        self.odd: list[Any] = []
        self._parts: list[bytes | Event] = [
            b"data: %b\n\n" % line[9:-1]
            if line.startswith(b'{"data": {') and line.endswith(b"}}")
            else self._other(line)
            for line in self._lines
        ]

    def _other(self, line: bytes) -> bytes | Event:
        if named := _NAMED.fullmatch(line):
            return b"event: %b\ndata: %b\n\n" % named.groups()
        event: Event = parse(line)
        self.odd.append(event)
        return event

    def to_bytes(self) -> bytes:
        return b"".join([p if type(p) is bytes else WRITERS["sse"]([p]) for p in self._parts])  # type: ignore[list-item]

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: Any) -> Any:
        lines = self._lines[index]
        return list(map(parse, lines)) if isinstance(index, slice) else parse(lines)

    def __iter__(self) -> Iterator[Event]:
        return map(parse, self._lines)


def parse_with_event_lines(data: bytes) -> Any:
    """The file's value with EventLines for its streams, or None if it has to be read in full."""
    head, *rest = data.split(_OPENING)
    if not rest:
        return None
    blocks = [part.partition(_CLOSING) for part in rest]
    top = parse(head + b"".join(b'"sse": %d%b' % (n, block[2]) for n, block in enumerate(blocks)))
    try:
        holders = [e["response"] for e in top["exchanges"] if "sse" in e["response"]]
        if [holder["sse"] for holder in holders] != list(range(len(blocks))):
            return None
        for holder, (block, _, _) in zip(holders, blocks, strict=True):
            holder["sse"] = EventLines(block)
    except (ValueError, LookupError, TypeError):
        return None
    return top
