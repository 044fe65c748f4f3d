"""A request and its answer, in terms that no HTTP stack owns."""

import ipaddress
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from agentic_test.wire.bodies import Body, read_request
from agentic_test.wire.jsontext import encode

# They describe the bytes in transit, which are not the bytes that we hand on.
_TRANSIT_HEADERS = ("content-encoding", "content-length", "transfer-encoding")

# With names in lower case, or as they go on the wire.
GivenHeaders = dict[str, str] | list[tuple[bytes, bytes]]


def without_transit(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _TRANSIT_HEADERS]


def lowered(headers: Iterable[tuple[str | bytes, str | bytes]]) -> dict[str, str]:
    def text(value: str | bytes) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    return {text(name).lower(): text(value) for name, value in headers}


@lru_cache(maxsize=256)
def _decoded(header: tuple[bytes, bytes]) -> tuple[str, str]:
    return header[0].decode("latin-1").lower(), header[1].decode("latin-1")


def decompress(data: bytes, encoding: str) -> bytes:
    if not encoding:
        return data
    import httpx

    return httpx.Response(200, headers={"content-encoding": encoding}, content=data).content


class Request:
    """`data` stays empty unless a handler wants the body.

    The headers and the body are read when they are asked for, which a plain replay never does.
    """

    def __init__(self, method: str, url: str, headers: GivenHeaders, data: bytes = b""):
        self.method = method.upper()
        self.url = url
        self.parts = urlsplit(url)
        self.data = data
        self._headers = headers
        self._body: Body | None = None

    def head(self) -> tuple[str, str, GivenHeaders]:
        """What makes this request again, without its body."""
        return self.method, self.url, self._headers

    @property
    def host(self) -> str:
        return self.parts.hostname or ""

    @property
    def headers(self) -> dict[str, str]:
        if not isinstance(self._headers, dict):
            self._headers = dict(map(_decoded, self._headers))
        return self._headers

    @property
    def body(self) -> Body:
        if self._body is None:
            data = decompress(self.data, self.headers.get("content-encoding", ""))
            self._body = read_request(data, self.headers.get("content-type", ""))
        return self._body

    def recognise(self, body: Body) -> bool:
        """Take this JSON body as its own, if its bytes spell exactly that."""
        if same := body.kind == "json" and encode(body.value) == self.data:
            self._body = body
        return same

    @property
    def plain_url(self) -> str:
        """The URL without the parts that can hold a password: user info and query."""
        return f"{self.parts.scheme}://{self.parts.netloc.rpartition('@')[2]}{self.parts.path}"

    @property
    def loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class Response(Struct, frozen=True):
    """`cut` says that the caller stopped reading, so that the body is only a beginning."""

    status: int
    headers: Mapping[str, str]
    body: Body
    cut: bool = False


class NetworkFault(Exception):
    """A failure of the network, which each adapter raises as its own stack's error."""

    def __init__(self, kind: Literal["connect", "timeout", "broken"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


class StubResponse(Struct, frozen=True):
    """A handler's response. A caller who reads past its body gets the error from `then`."""

    response: Response
    then: Callable[[], Exception] | None = None

    def to_wire(self) -> tuple[dict[str, str], bytes]:
        data = self.response.body.to_bytes()
        headers = dict(self.response.headers)
        if not (self.then or self.response.body.streamed):
            headers["content-length"] = str(len(data))
        return headers, data
