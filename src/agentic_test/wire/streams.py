"""Read and write the three framings of a streamed response, as lists of events.

An event is a dict, in memory as in a cassette:

    event          its name, if it has one
    data | text    its payload, as a JSON value, or as text if it is not JSON
    id, retry      the other fields of a server-sent event
    raw            lines of an event stream that are not fields; some servers send errors this way
    unterminated   the stream ended without the line end that closes this event
    headers        an AWS frame's headers, where they are not those of a JSON event
    envelope       what surrounded the payload in an AWS frame that holds it as base64
"""

import base64
import re
import struct
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from agentic_test.wire.jsontext import NOT_JSON, encode, parse, to_bytes

Event = dict[str, Any]
Framing = Literal["sse", "ndjson", "aws_events"]

# Many servers end an event stream with this text in place of a JSON payload.
DONE = "[DONE]"


class SerializedEvents(Sequence[Event]):
    """Events that can give their bytes without being written one by one."""

    @abstractmethod
    def to_bytes(self) -> bytes:
        """The whole stream as it is sent."""


_LINE_END = re.compile(r"\r\n|\r|\n")
_AWS_STRING = 7


def is_done(event: Event) -> bool:
    """Whether this event is the `[DONE]` marker."""
    text = event.get("text")
    return isinstance(text, str) and text.strip() == DONE


def read_payload(text: str) -> Event:
    """An event with this payload: under `data` if it is JSON, and otherwise under `text`."""
    value = parse(text)
    return {"text": text} if value is NOT_JSON else {"data": value}


def _payload_bytes(event: Event) -> bytes:
    return encode(event["data"]) if "data" in event else to_bytes(event.get("text", ""))


def _sse_block(lines: list[str]) -> Iterator[Event]:
    event: Event = {}
    data, raw = [], []
    for line in lines:
        field, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if field == "data":
            data.append(value)
            event["data"] = None  # Reserve the position, so that the fields keep their order.
        elif field in ("event", "id", "retry"):
            event[field] = value
        elif field:  # Comments are keep-alives: their number depends on timing.
            raw.append(line)
    if data:
        ((kind, payload),) = read_payload("\n".join(data)).items()
        event = {kind if key == "data" else key: value for key, value in event.items()}
        event[kind] = payload
    if event:
        yield event
    if raw:
        yield {"raw": "\n".join(raw)}


def _read_sse(body: bytes, whole: bool) -> list[Event]:
    *lines, tail = _LINE_END.split(body.decode("utf-8-sig", "strict" if whole else "replace"))
    events: list[Event] = []
    block: list[str] = []
    for line in lines:
        if line:
            block.append(line)
        else:
            events += _sse_block(block)
            block = []
    if whole and (last := list(_sse_block([*block, tail]))):
        last[-1]["unterminated"] = True
        events += last
    return events


def _write_sse_event(event: Event) -> bytes:
    lines = []
    for field, value in event.items():
        if field in ("data", "text"):
            lines.append(b"data: " + _payload_bytes(event).replace(b"\n", b"\ndata: "))
        elif field != "unterminated":
            lines.append(to_bytes(value if field == "raw" else f"{field}: {value}"))
    return b"\n".join(lines) + (b"\n" if event.get("unterminated") else b"\n\n")


def _write_sse(events: Sequence[Event]) -> bytes:
    return b"".join(
        [
            b"data: %b\n\n" % encode(event["data"])
            if len(event) == 1 and "data" in event
            else _write_sse_event(event)
            for event in events
        ]
    )


def _read_lines(body: bytes, whole: bool) -> list[Event]:
    lines = body.split(b"\n")
    if not whole:
        del lines[-1]
    return [read_payload(line.decode()) for line in lines if line.strip()]


def _write_lines(events: Sequence[Event]) -> bytes:
    return b"".join(_payload_bytes(event) + b"\n" for event in events)


def _aws_headers(name: str) -> dict[str, str]:
    return {":event-type": name, ":content-type": "application/json", ":message-type": "event"}


def _read_aws_headers(block: bytes) -> dict[str, str]:
    headers = {}
    while block:
        name_end = 1 + block[0]
        kind, size = struct.unpack_from(">BH", block, name_end)
        if kind != _AWS_STRING:
            raise ValueError("an event header is not a string")
        start = name_end + 3
        headers[block[1:name_end].decode()] = block[start : start + size].decode()
        block = block[start + size :]
    return headers


def _read_aws_frame(frame: bytes, as_text: bool) -> Event:
    if len(frame) < 16 or zlib.crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
        raise ValueError("an event fails its checksum")
    payload_start = 12 + int.from_bytes(frame[4:8])
    headers = _read_aws_headers(frame[12:payload_start])
    name = headers.get(":event-type", "")
    event: Event = {"event": name} if headers == _aws_headers(name) else {"headers": headers}
    payload = read_payload(text := frame[payload_start:-4].decode())
    data = payload.get("data")
    if name == "chunk" and isinstance(data, dict) and isinstance(data.get("bytes"), str):
        text = base64.b64decode(data["bytes"]).decode()
        inner = {"text": text} if as_text else read_payload(text)
        if as_text or "data" in inner:
            payload = inner | {"envelope": {k: v for k, v in data.items() if k != "bytes"}}
    elif as_text and "headers" in event:  # It is not labelled as JSON.
        payload = {"text": text}
    return event | payload


def read_aws_as_text(body: bytes, whole: bool) -> list[Event]:
    """The events of an AWS stream, with each chunk as its exact text even if that is JSON."""
    return _read_aws(body, whole, as_text=True)


def _read_aws(body: bytes, whole: bool, as_text: bool = False) -> list[Event]:
    events, start = [], 0
    while start < len(body):
        end = start + int.from_bytes(body[start : start + 4])
        if not whole and max(end, start + 16) > len(body):
            break
        events.append(_read_aws_frame(body[start:end], as_text))
        start = end
    return events


def _write_aws_frame(event: Event) -> bytes:
    payload = _payload_bytes(event)
    if "envelope" in event:
        wrapped = {"bytes": base64.b64encode(payload).decode(), **event["envelope"]}
        payload = encode(wrapped)
    headers = b""
    for name, value in event.get("headers", _aws_headers(event.get("event", ""))).items():
        key, text = name.encode(), value.encode()
        if len(key) >= 2**8 or len(text) >= 2**16:
            raise ValueError("an event's header is too long for a frame")
        headers += bytes([len(key)]) + key + struct.pack(">BH", _AWS_STRING, len(text)) + text
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + zlib.crc32(prelude).to_bytes(4) + headers + payload
    return frame + zlib.crc32(frame).to_bytes(4)


def _write_aws(events: Sequence[Event]) -> bytes:
    return b"".join(map(_write_aws_frame, events))


MEDIA_TYPES: dict[str, Framing] = {
    "text/event-stream": "sse",
    "application/x-ndjson": "ndjson",
    "application/stream+json": "ndjson",
    "application/vnd.amazon.eventstream": "aws_events",
}
# A reader takes the body and whether it is whole. If it is not, the unfinished event is left out.
READERS: dict[Framing, Callable[[bytes, bool], list[Event]]] = {
    "sse": _read_sse,
    "ndjson": _read_lines,
    "aws_events": _read_aws,
}
WRITERS: dict[Framing, Callable[[Sequence[Event]], bytes]] = {
    "sse": _write_sse,
    "ndjson": _write_lines,
    "aws_events": _write_aws,
}
