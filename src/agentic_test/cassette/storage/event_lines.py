"""Replay a stream straight from the bytes of its file.

Turning thousands of events into Python objects and back would be most of a replay's cost.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from agentic_test.cassette.storage.file_schema import EventLine
from agentic_test.wire.streams import DONE, WRITERS, Event, SerializedEvents, read_payload

_data, _name = attrgetter("data"), attrgetter("event")


def _event(line: EventLine) -> Event:
    event: Event = {} if line.event is None else {"event": line.event}
    if line.text is not None:
        event["text"] = line.text
    return event | read_payload(str(line.data, "utf-8")) if line.data else event


def _written(line: EventLine) -> bytes:
    if line.text is not None or not line.data:
        return WRITERS["sse"]([_event(line)])
    name = b"" if line.event is None else b"event: %b\n" % line.event.encode()
    return b"%bdata: %b\n\n" % (name, line.data)


class EventLines(SerializedEvents):
    """Server-sent events whose payloads are still the bytes from the file."""

    def __init__(self, lines: list[EventLine]) -> None:
        self._lines = lines

    def to_bytes(self) -> bytes:
        """The whole stream as it is sent."""
        *lines, last = self._lines
        payloads: list[Any] = list(map(_data, lines))
        # Streams of unnamed events are the longest kind, so they are joined in one step.
        if last.text == DONE and lines and all(payloads) and not any(map(_name, lines)):
            payloads[0] = b"data: %b" % payloads[0]
            wire = b"\n\ndata: ".join([*payloads, f"{DONE}\n\n".encode()])
            one_line_each = last.event is None and wire.count(b"\n") == 2 * len(self._lines)
        else:
            wire = b"".join(map(_written, self._lines))
            one_line_each = b"\n" not in b"".join([*payloads, last.data])
        # A JSON formatter may have spread an event over several lines, which the wire forbids.
        return wire if one_line_each and b"\r" not in wire else WRITERS["sse"](self[:])

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[Event]:
        return map(_event, self._lines)

    def __getitem__(self, index: Any) -> Any:
        lines: Any = self._lines[index]
        return list(map(_event, lines)) if isinstance(index, slice) else _event(lines)
