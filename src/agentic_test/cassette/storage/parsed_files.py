"""A file that many tests name. Each recording is parsed and laid out once for all of them."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from agentic_test.cassette.interactions import Contents
from agentic_test.cassette.matching.index import Findings, ReusedRecordings
from agentic_test.cassette.ownership import Owners
from agentic_test.cassette.storage import file_format, writing
from agentic_test.project.run import current_run
from agentic_test.wire.jsontext import to_bytes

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


class ParsedFile:
    """One file, and the last version of it that the run has read or written."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._data = b""
        self._contents: Contents | None = None
        self._stamp: object = None
        self._writer: writing.Writer | None = None

    def read(self, path: Path, read_bytes: Callable[[Path], bytes | None]) -> Contents | None:
        """What the file holds now, or None if it does not exist."""
        stamp = _stamp_if_old(path)
        if self._contents and stamp and stamp == self._stamp:
            return self._contents
        if (data := read_bytes(path)) is None:
            return None
        contents = self.parse(data, path)
        self._stamp = stamp
        return contents

    def parse(self, data: bytes, path: Path) -> Contents:
        """What these bytes of the file hold."""
        if self._contents and data == self._data:
            return self._contents
        contents = file_format.read(data, path)
        self.findings = Findings()
        return self._keep(data, contents)

    def lay_out(self, contents: Contents) -> bytes:
        """The bytes of the file's next version."""
        writer, self._writer = self._writer, None  # It is of no use after an error.
        if not (writer and writer.can_write(contents)):
            writer = writing.Writer(is_take=bool(contents.durations))
        data = to_bytes(writer.write(contents))
        self._writer = writer
        self._keep(data, contents)
        return data

    def _keep(self, data: bytes, contents: Contents) -> Contents:
        recordings = ReusedRecordings(contents.interactions, self.findings)
        self._data, self._stamp = data, None
        self._contents = replace(contents, interactions=recordings)
        return self._contents


class ParsedFiles(defaultdict[Path, ParsedFile]):
    """The files of one run that several tests have opened."""

    def __init__(self) -> None:
        super().__init__(ParsedFile)
