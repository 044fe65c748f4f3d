"""HTTP bodies as values that can be compared, redacted and reviewed."""

import base64
import hashlib
import struct
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any
from urllib.parse import parse_qs

from msgspec import Struct

from agentic_test.wire import streams
from agentic_test.wire.jsontext import NOT_JSON, encode, parse, to_bytes

REQUEST_KINDS = ("json", "text", "form", "multipart", "binary")
ANSWER_KINDS = ("json", "text", "base64", *streams.READERS)


class Body(Struct, frozen=True):
    """`kind` is one of REQUEST_KINDS or ANSWER_KINDS, or "empty"."""

    kind: str = "empty"
    value: Any = None

    @property
    def streamed(self) -> bool:
        return self.kind in streams.READERS

    @property
    def fields(self) -> dict[str, Any]:
        """The top-level fields, if the body has any."""
        return self.value if isinstance(self.value, dict) else {}

    @property
    def payloads(self) -> list[dict[str, Any]]:
        """The JSON objects of an answer, in order: one, or one for each event."""
        if self.streamed:
            values = [event.get("data") for event in self.value]
        else:
            values = self.value if isinstance(self.value, list) else [self.value]
        return [value for value in values if isinstance(value, dict)]

    def to_bytes(self) -> bytes:
        """An answer's body, as it goes back on the wire."""
        if self.kind == "json":
            return encode(self.value)
        if self.streamed:
            if isinstance(self.value, streams.WrittenEvents):
                return self.value.to_bytes()
            return streams.WRITERS[self.kind](self.value)
        if self.kind == "base64":
            return base64.b64decode(self.value, validate=True)
        return to_bytes(self.value or "")


def read_body(body: Any) -> bytes:
    """Any of the forms that a request body takes in urllib3, botocore and vcrpy."""
    if hasattr(body, "read"):
        body = body.read()
    if isinstance(body, str):
        return body.encode()
    if body is None or isinstance(body, bytes | bytearray | memoryview):
        return bytes(body or b"")
    return b"".join(map(read_body, body))


def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _read_text(data: bytes) -> Body | None:
    if (value := parse(data)) is not NOT_JSON:
        return Body("json", value)
    try:
        return Body("text", data.decode())
    except UnicodeDecodeError:
        return None


def _digest(data: bytes) -> dict[str, Any]:
    # An upload is only ever compared, so its bytes need not be kept.
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _read_multipart(data: bytes, boundary: str) -> Body:
    fields: dict[str, list[Any]] = {}
    for part in (b"\r\n" + data).split(b"\r\n--" + boundary.encode())[1:-1]:
        head, _, content = part.partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head.lstrip())
        try:
            value: Any = content.decode()
        except UnicodeDecodeError:
            value = _digest(content)
        if (filename := headers.get_filename()) is not None:
            value = {"filename": filename, "type": headers.get_content_type(), "content": value}
        name = headers.get_param("name", "", "content-disposition")
        fields.setdefault(str(name), []).append(value)
    return Body("multipart", _single(fields)) if fields else Body("binary", _digest(data))


def _single(fields: dict[str, list[Any]]) -> dict[str, Any]:
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def read_request(data: bytes, content_type: str) -> Body:
    if not data:
        return Body()
    media_type = _media_type(content_type)
    if media_type.startswith("multipart/"):
        header = Message()
        header["content-type"] = content_type
        return _read_multipart(data, header.get_boundary(""))
    body = _read_text(data) or Body("binary", _digest(data))
    if body.kind == "text" and media_type == "application/x-www-form-urlencoded":
        fields = parse_qs(body.value, keep_blank_values=True, errors="surrogateescape")
        return Body("form", _single(fields))
    return body


def read_answer(data: bytes, content_type: str, *, whole: bool = True) -> Body:
    media_type = _media_type(content_type)
    framing = streams.MEDIA_TYPES.get(media_type)
    # Some gateways label an event stream as JSON or as plain text.
    if framing is None and data.startswith((b"data: {", b"event: ")):
        framing = "sse"
    if framing:
        try:
            return Body(framing, streams.READERS[framing](data, whole))
        except (ValueError, struct.error):
            pass  # It is not what its label says; the bytes are kept below.
    if not data:
        return Body()
    body = _read_text(data)
    if body and body.kind == "json" and "json" not in media_type and data[:1] not in b"{[":
        return Body("text", data.decode())  # A transcript of "42\n" keeps its line end.
    return body or Body("base64", base64.b64encode(data).decode())
