"""Follow a call from its start to its end, and collect an HTTP response while it arrives."""

import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from agentic_test.errors import AgenticTestError
from agentic_test.wire.bodies import parse_response_body
from agentic_test.wire.messages import NetworkFault, Response, decompress

# A counter that orders events without reading the time, which a test may have frozen.
tick = itertools.count().__next__

# "abandoned" means that the caller stopped waiting or reading.
Ending = Literal["whole", "abandoned", "failed"]


class CallProgress:
    """The state of one call, over HTTP or not. `started` and `ended` are ticks."""

    def __init__(self) -> None:
        self.started = tick()
        self.ended: int | None = None
        # The value of `time.perf_counter()` when it ended.
        self.ended_at = 0.0
        self.ending: Ending | None = None
        # After a failure: the name of the error, and the error itself if it was one of ours.
        self.error = ""
        self.refusal: AgenticTestError | None = None
        # Once it has ended: what a trace has made of it, so that others need not read it again.
        self.observed: object = None

    def end(self, ending: Ending) -> None:
        """Note the end. Only the first counts, so closing a finished stream changes nothing."""
        if self.ending is None:
            self.ended, self.ended_at = tick(), time.perf_counter()
            self.ending = ending

    def fail(self, error: BaseException) -> None:
        """Note that the call ended with this error."""
        if not isinstance(error, Exception):  # It was cancelled, so nothing broke.
            self.end("abandoned")
        elif self.ending is None:
            self.error = error.kind if isinstance(error, NetworkFault) else type(error).__name__
            self.refusal = error if isinstance(error, AgenticTestError) else None
            self.end("failed")

    def lose(self, reason: str) -> None:
        """Note that the call failed with no exception. `reason` completes "a call ended in ..."."""
        if self.ending is None:
            self.error = reason
            self.end("failed")

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """End the call as failed if the block raises."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise


# Takes a body and its Content-Encoding, and returns the body uncompressed.
Decode = Callable[[bytes, str], bytes]


class ResponseCollector(CallProgress):
    """What has come back for one request so far. An adapter fills it as the bytes pass."""

    def __init__(self) -> None:
        super().__init__()
        # True if a cassette answered the request.
        self.replayed = False
        # If so: the provider that its recording names.
        self.served_by = ""
        # True if the real transport sent it, and no cassette, fake or mock answered.
        self.went_live = False
        self._head: tuple[int, Mapping[str, str], Decode] | None = None
        self._chunks: list[bytes] = []
        self._response: Response | None = None

    def begin(self, status: int, headers: Mapping[str, str], decode: Decode = decompress) -> None:
        """Take the status and the headers, whose names must be in lower case."""
        self._head = status, headers, decode

    @property
    def status(self) -> int | None:
        """The status of a live response, once its headers have arrived."""
        return self._head[0] if self._head else None

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers of a live response, or none before they arrive."""
        return self._head[1] if self._head else {}

    def feed(self, chunk: bytes) -> None:
        """Take the next piece of the body."""
        self._chunks.append(chunk)

    def copying(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """The chunks of a live body, each of which is fed as it passes."""
        with self.noting_failure():
            for chunk in chunks:
                self.feed(chunk)
                yield chunk
        self.end("whole")

    async def copying_async(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """The same for an async client."""
        with self.noting_failure():
            async for chunk in chunks:
                self.feed(chunk)
                yield chunk
        self.end("whole")

    def complete(self, response: Response) -> None:
        """Take a whole response at once, as a handler gives it."""
        self._response = response
        self.end("whole")

    @property
    def response(self) -> Response | None:
        """The response so far. It is None until the headers arrive, and after a failure."""
        if self.ending == "failed":
            return None
        if self._response is not None or self._head is None:
            return self._response
        ending, (status, headers, decode) = self.ending, self._head
        data = b"".join(self._chunks)
        whole = ending == "whole" or headers.get("content-length") == str(len(data))
        try:
            data = decode(data, headers.get("content-encoding", ""))
        except Exception as error:  # Each HTTP library has its own decoding error.
            self.ending, self.error = "failed", type(error).__name__
            return None
        body = parse_response_body(data, headers.get("content-type", ""), whole=whole)
        response = Response(status, headers, body, cut=not whole, raw=data)
        if ending:
            self._response, self._chunks = response, []
        return response
