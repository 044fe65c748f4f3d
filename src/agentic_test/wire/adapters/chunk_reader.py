"""`ChunkReader`: a response's chunks as a file, for the libraries that read one."""

import io
from collections.abc import Callable, Iterator
from typing import Any


class ChunkReader(io.RawIOBase):
    """A file that returns each chunk as soon as it has one."""

    def __init__(self, chunks: Iterator[bytes], on_close: Callable[[], None] | None = None):
        self._chunks, self._on_close = chunks, on_close
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        if self._on_close and not self.closed:
            self._on_close()
        super().close()
