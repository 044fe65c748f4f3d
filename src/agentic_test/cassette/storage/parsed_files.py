"""A file that many tests name. It is parsed once, however many of them open it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from agentic_test.cassette.interactions import Contents
from agentic_test.cassette.matching.index import ReusedRecordings
from agentic_test.cassette.ownership import Owners
from agentic_test.cassette.storage import file_format
from agentic_test.project.run import current_run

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
    """What a file held at one time."""

    def __init__(self, data: bytes, contents: Contents) -> None:
        self.data = data
        self.contents = replace(contents, interactions=ReusedRecordings(contents.interactions))
        self.stamp: object = None


class ParsedFiles(dict[Path, _Version]):
    """The files of one run that several tests have opened."""

    def read(self, path: Path, read_bytes: Callable[[Path], bytes | None]) -> Contents | None:
        """What a file holds now, or None if it does not exist."""
        version, stamp = self.get(path), _stamp_if_old(path)
        if not (version and stamp and version.stamp == stamp):
            if (data := read_bytes(path)) is None:
                return None
            if version is None or version.data != data:
                contents = file_format.read(data, path)
                # The result of a tool or a function is handed to the test, which may edit it.
                if len(contents.exchanges) < len(contents.interactions):
                    return contents
                version = self[path] = _Version(data, contents)
            version.stamp = stamp
        return version.contents
