"""Requests and responses, in a form that does not depend on any HTTP library."""

import ipaddress
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from agentic_test.wire.bodies import RequestBody, ResponseBody, StreamBody
from agentic_test.wire.body_parsing import parse_request_body

# These describe the bytes in transit. They are wrong for the decoded body that we pass on.
_TRANSIT_HEADERS = ("content-encoding", "content-length", "transfer-encoding")
_CHUNK_SIZE = 2**14

HeaderPairs = Iterable[tuple[str | bytes, str | bytes]]


def without_transit_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """The headers that still hold once the body has been decoded."""
    return [(name, value) for name, value in headers if name.lower() not in _TRANSIT_HEADERS]


def _header_text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def lowercase_headers(headers: HeaderPairs) -> dict[str, str]:
    """Headers as a dict of text, with the names in lower case."""
    return {_header_text(name).lower(): _header_text(value) for name, value in headers}


class TooLargeError(Exception):
    """A compressed body unpacks to more than the caller allows."""


def decompress(data: bytes, encoding: str, limit: int | None = None) -> bytes:
    """Undo a Content-Encoding. Raises TooLargeError as soon as the result passes `limit`."""
    if not encoding:
        return data
    import httpx

    chunks = (data[start : start + _CHUNK_SIZE] for start in range(0, len(data), _CHUNK_SIZE))
    response = httpx.Response(200, headers={"content-encoding": encoding}, content=chunks)
    result = bytearray()
    for piece in response.iter_bytes():
        result += piece
        if limit is not None and len(result) > limit:
            raise TooLargeError
    return bytes(result)


class Request:
    """An intercepted request. `data` holds the body's bytes, if a handler wants them.

    `headers` is a dict with lower-case names, or the pairs as they go on the wire. The headers and
    the body are parsed on first use, because replaying an unchanged request needs neither.
    """

    def __init__(
        self,
        method: str,
        url: str,
        headers: dict[str, str] | Sequence[tuple[bytes, bytes]],
        data: bytes = b"",
    ) -> None:
        self.method = method.upper()
        self.url = url
        self.parts = urlsplit(url)
        self.data = data
        self._headers = headers
        self._body: RequestBody | None = None

    def without_body(self) -> "Request":
        """A copy that can be kept for a long time, because it does not hold the body."""
        return Request(self.method, self.url, self._headers)

    @property
    def host(self) -> str:
        """The host name, in lower case."""
        return self.parts.hostname or ""

    @property
    def headers(self) -> dict[str, str]:
        """The headers, with their names in lower case."""
        if not isinstance(self._headers, dict):
            self._headers = lowercase_headers(self._headers)
        return self._headers

    @property
    def body(self) -> RequestBody:
        """The parsed body. Set it to save the parsing, if you know what `data` holds."""
        if self._body is None:
            data = decompress(self.data, self.headers.get("content-encoding", ""))
            self._body = parse_request_body(data, self.headers.get("content-type", ""))
        return self._body

    @body.setter
    def body(self, body: RequestBody) -> None:
        self._body = body

    @property
    def plain_url(self) -> str:
        """The URL without the parts that can hold a password: user info and query."""
        return f"{self.parts.scheme}://{self.parts.netloc.rpartition('@')[2]}{self.parts.path}"

    @property
    def loopback(self) -> bool:
        """Whether the request stays on this machine."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class Response(Struct, frozen=True):
    """A response. If `cut` is true, the caller stopped reading and the body is only its start."""

    status: int
    headers: Mapping[str, str]
    body: ResponseBody
    cut: bool = False


class NetworkFault(Exception):
    """A simulated network failure. Each adapter raises it as its own library's error."""

    def __init__(self, kind: Literal["connect", "timeout", "broken"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


class StubResponse(Struct, frozen=True):
    """A handler's answer to a call.

    If `error_after_body` is set, a caller that reads past the body gets the error that it makes.
    """

    response: Response
    error_after_body: Callable[[], Exception] | None = None

    def to_wire(self) -> tuple[dict[str, str], bytes]:
        """The headers and the bytes that an adapter gives to its client."""
        body = self.response.body
        data, headers = body.to_bytes(), dict(self.response.headers)
        if not (self.error_after_body or isinstance(body, StreamBody)):
            headers["content-length"] = str(len(data))
        return headers, data
