"""What a cassette file may hold, version 1. docs/formats.md describes it.

msgspec checks it and not pydantic: opening a cassette is on the path of every test.
"""

from typing import Any, Final, Generic, Literal, TypeVar

from msgspec import UNSET, Raw, Struct, UnsetType

FORMAT: Final = "agentic-test cassette"
VERSION: Final = 1


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class StoredEvent(_Strict):
    """`wire.streams` says what each field means."""

    event: str = ""
    data: Any = None
    text: str = ""
    id: str = ""
    retry: str = ""
    raw: str = ""
    unterminated: bool = False
    headers: dict[str, str] = {}
    envelope: dict[str, Any] = {}


class EventLine(_Strict, gc=False):
    """A server-sent event of the usual kind, with its data checked and left as bytes."""

    event: str | None = None
    data: Raw = Raw()
    text: str | None = None


E = TypeVar("E")


class StoredRequest(_Strict):
    dialect: str
    method: str
    url: str
    json: Any = UNSET
    text: str | UnsetType = UNSET
    form: dict[str, Any] | UnsetType = UNSET
    multipart: dict[str, Any] | UnsetType = UNSET
    binary: dict[str, Any] | UnsetType = UNSET


class StoredResponse(_Strict, Generic[E]):
    status: int
    headers: dict[str, str]
    cut: bool = False
    json: Any = UNSET
    text: str | UnsetType = UNSET
    base64: str | UnsetType = UNSET
    sse: list[E] | UnsetType = UNSET
    ndjson: list[dict[str, Any]] | UnsetType = UNSET
    aws_events: list[dict[str, Any]] | UnsetType = UNSET


class StoredExchange(_Strict, Generic[E]):
    request: StoredRequest
    response: StoredResponse[E]
    purpose: str = ""


class StoredFile(_Strict, Generic[E]):
    format: Literal["agentic-test cassette"]
    version: Literal[1]
    exchanges: list[E]
    incomplete: bool = False
