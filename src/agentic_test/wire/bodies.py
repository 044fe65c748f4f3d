"""HTTP bodies as values that can be compared, redacted and reviewed.

Each kind of body is a class. `kind` is the key under which a cassette stores it, and `value` is
the JSON value that is stored there.
"""

import base64
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct

from agentic_test.wire import streams
from agentic_test.wire.jsontext import encode, to_bytes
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
