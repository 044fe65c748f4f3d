"""A file that many tests name. Each recording is parsed and laid out once for all of them."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agentic_test.cassette.interactions import Contents
from agentic_test.cassette.matching.index import Caches, RecordingCache, ReusedRecordings
from agentic_test.cassette.ownership import Owners
from agentic_test.cassette.storage import file_format
from agentic_test.project.run import current_run
from agentic_test.wire.jsontext import to_bytes

if TYPE_CHECKING:
    from agentic_test.cassette.storage.writing import Writer

# The longest time for which a file system may give two writes the same time stamp.
_SECONDS_PER_TICK = 2


def _stamp_if_old(path: Path) -> object:
    """A value that any write changes, or None unless the file is well older than the run."""
    with suppress(OSError):
        status = os.stat(path)
        changed = max(status.st_ctime, status.st_mtime)
        if changed < current_run().part(Owners).started - _SECONDS_PER_TICK:
            return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size
    return None


class _Version:
    """What a file held at one time. Threads read without a lock, so its parts stay together."""

    def __init__(self, data: bytes, contents: Contents, caches: Caches) -> None:
        self.data = data
        recordings = ReusedRecordings(contents.interactions, caches)
        self.contents = replace(contents, interactions=recordings)
        self.stamp: object = None


class ParsedFile:
    """One file, and the last version of it that the run has read or written."""

    def __init__(self) -> None:
        self.caches: Caches = defaultdict(RecordingCache)
        self._last: _Version | None = None
        self._writer: Writer | None = None

    def read(self, path: Path, read_bytes: Callable[[Path], bytes | None]) -> Contents | None:
        """What the file holds now, or None if it does not exist."""
        version, stamp = self._last, _stamp_if_old(path)
        if not (version and stamp and stamp == version.stamp):
            if (data := read_bytes(path)) is None:
                return None
            version = self._version_of(data, path)
            version.stamp = stamp
        return version.contents

    def parse(self, data: bytes, path: Path) -> Contents:
        """What these bytes of the file hold."""
        return self._version_of(data, path).contents

    def lay_out(self, contents: Contents) -> bytes:
        """The bytes of the file's next version."""
        from agentic_test.cassette.storage.writing import Writer

        writer, self._writer = self._writer, None  # If it raises, it must not be used again.
        if not (writer and writer.can_write(contents)):
            writer = Writer(is_take=bool(contents.durations))
        data = to_bytes(writer.write(contents))
        self._writer = writer
        self._last = _Version(data, contents, self.caches)
        return data

    def _version_of(self, data: bytes, path: Path) -> _Version:
        version = self._last
        if version is None or version.data != data:
            self.caches = defaultdict(RecordingCache)
            version = self._last = _Version(data, file_format.read(data, path), self.caches)
        return version


class ParsedFiles(defaultdict[Path, ParsedFile]):
    """The files of one run that several tests have opened."""

    def __init__(self) -> None:
        super().__init__(ParsedFile)
