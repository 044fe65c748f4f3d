"""Replay a stream straight from the bytes of its file.

Turning thousands of events into Python objects and back would be most of a replay's cost.
"""

from collections.abc import Iterator
from typing import Any

from agentic_test.cassette.file_schema import EventLine
from agentic_test.wire.streams import WRITERS, Event, WrittenEvents, read_payload


def _event(line: EventLine) -> Event:
    event: Event = {} if line.event is None else {"event": line.event}
    if line.text is not None:
        event["text"] = line.text
    return event | read_payload(str(line.data, "utf-8")) if line.data else event


def _uncommon(line: EventLine) -> bytes:
    if line.data and line.event is not None and line.text is None:
        return b"event: %b\ndata: %b\n\n" % (line.event.encode(), line.data)
    return WRITERS["sse"]([_event(line)])


class EventLines(WrittenEvents):
    def __init__(self, lines: list[EventLine]) -> None:
        self._lines = lines

    def to_bytes(self) -> bytes:
        lines = self._lines
        payloads = b"".join([line.data for line in lines])
        if b"\n" in payloads or b"\r" in payloads:  # A formatter has spread the events out.
            return WRITERS["sse"](self[:])
        return b"".join(
            [
                b"data: %b\n\n" % line.data
                if line.event is line.text is None and line.data
                else _uncommon(line)
                for line in lines
            ]
        )

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[Event]:
        return map(_event, self._lines)

    def __getitem__(self, index: Any) -> Any:
        lines: Any = self._lines[index]
        return list(map(_event, lines)) if isinstance(index, slice) else _event(lines)
