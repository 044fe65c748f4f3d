"""Replay a stream straight from the lines of its file.

Turning thousands of events into Python objects and back would be most of a replay's cost. Where
the file still has the layout that we gave it, each line is checked to be JSON and then only cut.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from agentic_test.wire.jsontext import parse
from agentic_test.wire.streams import WRITERS, Event, WrittenEvents

# JSON has no raw line break inside a text, so these can only be layout.
_OPENING, _BETWEEN, _CLOSING = b'\n    "sse": [\n     ', b",\n     ", b"\n    ]"
_NAMED = re.compile(rb'\{"event": "([\w.-]+)", "data": (\{.*\})\}', re.S)
_check_json = SchemaValidator(core_schema.typed_dict_schema({})).validate_json


class EventLines(WrittenEvents):
    """Raises ValueError if the block is not one event a line. `odd` ones are yet to be checked."""

    def __init__(self, block: bytes) -> None:
        _check_json(b'{"events": [%b]}' % block)
        if block.count(b"\n") != block.count(_BETWEEN):
            raise ValueError("another layout")
        self._block = block
        self.odd: list[Any] = []
        # Most events are nothing but data, and one replacement rewrites each run of those.
        runs = block.replace(b'}}%b{"data": {' % _BETWEEN, b"}\n\ndata: {").split(_BETWEEN)
        self._parts = [self._part(run) for run in runs]

    def _part(self, run: bytes) -> bytes | Event:
        if run.startswith(b'{"data": {') and run.endswith(b"}}"):
            return b"data: %b\n\n" % run[9:-1]
        if named := _NAMED.fullmatch(run):
            return b"event: %b\ndata: %b\n\n" % named.groups()
        if not isinstance(event := parse(run), dict):
            raise ValueError("a run that only a full reading can tell apart")
        self.odd.append(event)
        return event

    @cached_property
    def _lines(self) -> list[bytes]:
        return self._block.split(_BETWEEN)

    def to_bytes(self) -> bytes:
        return b"".join([p if isinstance(p, bytes) else WRITERS["sse"]([p]) for p in self._parts])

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
