"""HTTP bodies as values that can be compared, redacted and reviewed, and their parsing from bytes.

Each kind of body is a class. `kind` is the key under which a cassette stores it, and `value` is
the JSON value that is stored there.
"""

import base64
import hashlib
import struct
from collections.abc import Sequence
from email.message import Message
from email.parser import BytesParser
from typing import Any, ClassVar
from urllib.parse import parse_qs

from msgspec import Struct

from agentic_test.wire import streams
from agentic_test.wire.jsontext import NOT_JSON, encode, parse, to_bytes
from agentic_test.wire.streams import Event, Framing


class _Body(Struct, frozen=True):
    """What can be asked of any body."""

    @property
    def fields(self) -> dict[str, Any]:
        """The top-level fields, if the body has any."""
        return {}

    @property
    def payloads(self) -> list[dict[str, Any]]:
        """The JSON objects in a response: the body itself, or one for each item or event."""
        return []


class EmptyBody(_Body, frozen=True):
    """No body at all."""

    kind: ClassVar[str] = "empty"
    value: ClassVar[None] = None

    def to_bytes(self) -> bytes:
        """The body as it is sent."""
        return b""


class JsonBody(_Body, frozen=True):
    """A JSON document."""

    kind: ClassVar[str] = "json"
    value: Any

    @property
    def fields(self) -> dict[str, Any]:
        """The document, if it is an object."""
        return self.value if isinstance(self.value, dict) else {}

    @property
    def payloads(self) -> list[dict[str, Any]]:
        """The document if it is an object, or the objects in it if it is a list."""
        values = self.value if isinstance(self.value, list) else [self.value]
        return [value for value in values if isinstance(value, dict)]

    def to_bytes(self) -> bytes:
        """The body as it is sent."""
        return encode(self.value)


class TextBody(_Body, frozen=True):
    """UTF-8 text that is not JSON."""

    kind: ClassVar[str] = "text"
    value: str

    def to_bytes(self) -> bytes:
        """The body as it is sent."""
        return to_bytes(self.value)


class _FieldsBody(_Body, frozen=True):
    """A request body that is stored as named fields."""

    value: dict[str, Any]

    @property
    def fields(self) -> dict[str, Any]:
        """The named fields. A name that occurs several times has a list of values."""
        return self.value


class FormBody(_FieldsBody, frozen=True):
    """A URL-encoded form."""

    kind: ClassVar[str] = "form"


class MultipartBody(_FieldsBody, frozen=True):
    """A multipart upload. A part that is not text is kept as its size and hash."""

    kind: ClassVar[str] = "multipart"


class DigestBody(_FieldsBody, frozen=True):
    """A binary upload, kept as its `size` and `sha256` because it is only ever compared."""

    kind: ClassVar[str] = "binary"


class BytesBody(_Body, frozen=True):
    """A binary response, such as audio."""

    kind: ClassVar[str] = "base64"
    data: bytes

    @property
    def value(self) -> str:
        """The bytes in base64."""
        return base64.b64encode(self.data).decode()

    def to_bytes(self) -> bytes:
        """The body as it is sent."""
        return self.data


class StreamBody(_Body, frozen=True):
    """A streamed response, as a list of events. `wire.streams` describes an event."""

    kind: Framing
    events: Sequence[Event]

    @property
    def value(self) -> list[Event]:
        """The events as a plain list."""
        return list(self.events)

    @property
    def payloads(self) -> list[dict[str, Any]]:
        """The data of each event whose data is a JSON object."""
        return [data for event in self.events if isinstance(data := event.get("data"), dict)]

    def to_bytes(self) -> bytes:
        """The body as it is sent."""
        if isinstance(self.events, streams.SerializedEvents):
            return self.events.to_bytes()
        return streams.WRITERS[self.kind](self.events)


RequestBody = EmptyBody | JsonBody | TextBody | FormBody | MultipartBody | DigestBody
ResponseBody = EmptyBody | JsonBody | TextBody | BytesBody | StreamBody
Body = RequestBody | ResponseBody


def body_bytes(body: Any) -> bytes:
    """Read a body in any form that urllib3, botocore or vcrpy use: text, a file or chunks."""
    if hasattr(body, "read"):
        body = body.read()
    if isinstance(body, str):
        return body.encode()
    if body is None or isinstance(body, bytes | bytearray | memoryview):
        return bytes(body or b"")
    return b"".join(map(body_bytes, body))


def parse_request_body(data: bytes, content_type: str) -> RequestBody:
    """Parse an uncompressed request body. JSON is recognised whatever its content type says."""
    if not data:
        return EmptyBody()
    media_type = _media_type(content_type)
    if media_type.startswith("multipart/"):
        return _parse_multipart(data, content_type) or DigestBody(_digest(data))
    body = _parse_text(data)
    if isinstance(body, TextBody) and media_type == "application/x-www-form-urlencoded":
        fields = parse_qs(body.value, keep_blank_values=True, errors="surrogateescape")
        return FormBody(_unwrap_single_values(fields))
    return body or DigestBody(_digest(data))


def parse_response_body(data: bytes, content_type: str, *, whole: bool = True) -> ResponseBody:
    """Parse an uncompressed response body. `whole` is false if the reader stopped early."""
    media_type = _media_type(content_type)
    framing = streams.MEDIA_TYPES.get(media_type)
    # Some gateways label an event stream as JSON or as plain text.
    if framing is None and data.startswith((b"data: {", b"event: ")):
        framing = "sse"
    if framing:
        try:
            return StreamBody(framing, streams.READERS[framing](data, whole))
        except (ValueError, struct.error):
            pass  # It is not what its label says, so it is kept as text or bytes below.
    if not data:
        return EmptyBody()
    body = _parse_text(data)
    if isinstance(body, JsonBody) and "json" not in media_type and data[:1] not in b"{[":
        return TextBody(data.decode())  # A transcript of "42\n" must keep its line end.
    return body or BytesBody(data)


def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _parse_text(data: bytes) -> JsonBody | TextBody | None:
    if (value := parse(data)) is not NOT_JSON:
        return JsonBody(value)
    try:
        return TextBody(data.decode())
    except UnicodeDecodeError:
        return None


def _digest(data: bytes) -> dict[str, Any]:
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _unwrap_single_values(fields: dict[str, list[Any]]) -> dict[str, Any]:
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


class _MimePart(Message):
    """Keeps the parser from looking inside a part: an uploaded email is a file like any other."""

    def get_content_type(self) -> str:
        # Only the outermost message is given a "From " line.
        return "multipart/form-data" if self.get_unixfrom() else "application/octet-stream"


def _parse_multipart(data: bytes, content_type: str) -> MultipartBody | None:
    """None if the data is not well-formed, so that no part of it is left out of matching."""
    head = f"From http\r\nContent-Type: {content_type}\r\n\r\n".encode(errors="replace")
    message = BytesParser(_MimePart).parsebytes(head + data)
    if message.defects or not message.is_multipart():
        return None
    fields: dict[str, list[Any]] = {}
    parts: Any = message.get_payload()
    for part in parts:
        del part["content-transfer-encoding"]  # Compare the bytes as they were sent.
        content = part.get_payload(decode=True)
        if part.defects or not isinstance(content, bytes):
            return None
        try:
            value: Any = content.decode()
        except UnicodeDecodeError:
            value = _digest(content)
        if (filename := part.get_filename()) is not None:
            value = {"filename": filename, "type": Message.get_content_type(part), "content": value}
        name = part.get_param("name", "", "content-disposition")
        fields.setdefault(str(name), []).append(value)
    return MultipartBody(_unwrap_single_values(fields))
