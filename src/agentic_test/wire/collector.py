"""An answer as it arrives."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from agentic_test.errors import AgenticTestError
from agentic_test.wire.bodies import read_answer
from agentic_test.wire.messages import NetworkFault, Response, decompress


class ResponseCollector:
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
            self.error = error.kind if isinstance(error, NetworkFault) else type(error).__name__
            self.refusal = error if isinstance(error, AgenticTestError) else None
            self.end("failed")

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Surrounds the loop that feeds the body, to note how that ends."""
        with self.noting_failure():
            yield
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
