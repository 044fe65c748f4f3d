"""What a cassette file may hold. docs/formats.md describes it.

msgspec checks it instead of pydantic, because every test opens a cassette.
"""

from typing import Annotated, Any, Final, Generic, Literal, TypeVar

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from agentic_test.cassette.interactions import Allowance, Durations, ToolEnding

FORMAT: Final = "agentic-test cassette"
VERSION: Final = 3


class _Strict(Struct, forbid_unknown_fields=True):
    """A part of the file, in which an unknown key is an error."""


class StoredEvent(_Strict):
    """An event of a stream. `wire.streams` says what each field means."""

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
    """A server-sent event of the usual kind. Its data is checked, but left as bytes."""

    event: str | None = None
    data: Raw = Raw()
    text: str | None = None


E = TypeVar("E")


class StoredRequest(_Strict):
    """A request. At most one of the body fields is set."""

    dialect: str
    method: str
    url: str
    headers: dict[str, str] = {}
    json: Any = UNSET
    text: str | UnsetType = UNSET
    form: dict[str, Any] | UnsetType = UNSET
    multipart: dict[str, Any] | UnsetType = UNSET
    binary: dict[str, Any] | UnsetType = UNSET


class StoredResponse(_Strict, Generic[E]):
    """A response. At most one of the body fields is set."""

    status: int
    headers: dict[str, str]
    cut: bool = False
    json: Any = UNSET
    text: str | UnsetType = UNSET
    base64: str | UnsetType = UNSET
    sse: list[E] | UnsetType = UNSET
    ndjson: list[dict[str, Any]] | UnsetType = UNSET
    aws_events: list[dict[str, Any]] | UnsetType = UNSET


class StoredNode(_Strict):
    """A run of a node inside a tool. `mock` is a hash of the mock that answered it, if one did."""

    id: str
    input: Any
    output: Any
    status: str
    error: str | None
    mock: str


class StoredInnerCall(_Strict):
    """A run of a tool inside a recorded one. At depth 0 it only gives that one another name."""

    name: str
    depth: Annotated[int, Meta(ge=0)] = 1
    arguments: dict[str, Any] = {}
    result: Any = None
    ending: ToolEnding = "returned"
    aliases: list[str] = []
    call_id: str = ""
    is_function: bool = False
    mocked: bool = False
    before_pause: str = ""


class StoredToolResult(_Strict):
    """The `json` of the response to a tool call."""

    ending: ToolEnding
    result: Any = None
    call_id: str = ""
    nodes: list[StoredNode] = []
    source: str = ""
    after: str = ""
    delay: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    code: str = ""
    cost: Annotated[float, Meta(ge=0)] | Literal["unknown"] = 0.0
    steps: Annotated[int, Meta(ge=0)] = 0
    tokens: Annotated[int, Meta(ge=0)] | Literal["unknown"] = 0
    calls: list[StoredInnerCall] = []
    before_pause: str = ""


class StoredMcpMessage(_Strict):
    """A message from an MCP server. `asks` marks a request, and `closed` the end of the session."""

    method: str = ""
    params: dict[str, Any] | None = None
    asks: bool = False
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    closed: bool = False


class StoredExchange(_Strict, Generic[E]):
    """One interaction. References name it by its `id`."""

    request: StoredRequest
    response: StoredResponse[E]
    id: str = ""
    purpose: str = ""
    test: str = ""
    allows: tuple[Allowance, ...] = ()
    held: dict[str, tuple[str, ...]] = {}
    served_by: str = ""


class StoredFile(_Strict, Generic[E]):
    """The whole file."""

    format: Literal["agentic-test cassette"]
    version: Annotated[int, Meta(ge=1, le=VERSION)]
    exchanges: list[E]
    incomplete: bool = False
    durations: Durations | None = None
    facts: dict[str, dict[str, Any]] = {}
