"""A request and its answer, in terms that no HTTP stack owns."""

import ipaddress
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from agentic_test.errors import AgenticTestError
from agentic_test.wire.bodies import Body, read_answer, read_request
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

    def without_body(self) -> "Request":
        return Request(self.method, self.url, self._headers)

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


class Fault(Exception):
    """A failure of the network, which each adapter raises as its own stack's error."""

    def __init__(self, kind: Literal["connect", "timeout", "broken"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Answer(Struct, frozen=True):
    """A handler's response. A caller who reads past its body gets the error from `then`."""

    response: Response
    then: Callable[[], Exception] | None = None

    def to_wire(self) -> tuple[dict[str, str], bytes]:
        data = self.response.body.to_bytes()
        headers = dict(self.response.headers)
        if not (self.then or self.response.body.streamed):
            headers["content-length"] = str(len(data))
        return headers, data


class Outcome:
    """What has come back for one request so far. Adapters fill it as the bytes pass."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self.started = clock()
        self.ended: int | None = None
        self.ended_at = 0.0
        self.ending: Literal["whole", "abandoned", "failed"] | None = None
        self.error = ""
        self.refusal: AgenticTestError | None = None
        self.replayed = False
        self._head: tuple[int, Mapping[str, str], Callable[[bytes, str], bytes]] | None = None
        self._chunks: list[bytes] = []
        self._response: Response | None = None

    def begin(
        self,
        status: int,
        headers: Mapping[str, str],
        decode: Callable[[bytes, str], bytes] = decompress,
    ) -> None:
        self._head = status, headers, decode

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def end(self, ending: Literal["whole", "abandoned", "failed"]) -> None:
        """The first ending counts: closing a stream that was read to its end changes nothing."""
        if self.ending is None:
            self.ended, self.ended_at = self._clock(), time.perf_counter()
            self.ending = ending

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # Cancelled: the caller left, nothing broke.
            self.end("abandoned")
        elif self.ending is None:
            self.error = error.kind if isinstance(error, Fault) else type(error).__name__
            self.refusal = error if isinstance(error, AgenticTestError) else None
            self.end("failed")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Surrounds the loop that feeds the body, to note how that ends."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise
        self.end("whole")

    def settle(self, response: Response) -> None:
        self._response = response
        self.end("whole")

    @property
    def response(self) -> Response | None:
        """None until the headers arrive, and after a failure."""
        if self.ending == "failed":
            return None
        if self._response is not None or self._head is None:
            return self._response
        ending, (status, headers, decode) = self.ending, self._head
        data = b"".join(self._chunks)
        whole = ending == "whole" or headers.get("content-length") == str(len(data))
        try:
            data = decode(data, headers.get("content-encoding", ""))
        except Exception as error:  # Each stack has a decoding error of its own.
            self.ending, self.error = "failed", type(error).__name__
            return None
        body = read_answer(data, headers.get("content-type", ""), whole=whole)
        response = Response(status, headers, body, cut=not whole)
        if ending:
            self._response, self._chunks = response, []
        return response
