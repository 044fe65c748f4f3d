"""A file that many tests name. It is parsed once, however many of them open it."""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from agentic_test.cassette.interactions import Contents, Interaction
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
        self.data, self.contents = data, contents
        self.stamp: object = None
        # What `reopened` has made of it, for each set of masks.
        self.keys: dict[Hashable, Any] = {}


class Recordings(list[Interaction]):
    """One test's recordings. It gets a copy of each that it takes, since it may edit a trace."""

    def __init__(self, version: _Version) -> None:
        super().__init__(version.contents.interactions)
        self.version = version

    def __getitem__(self, number: Any) -> Any:
        recording = super().__getitem__(number)
        if recording is self.version.contents.interactions[number]:
            recording = self[number] = deepcopy(recording)
        return recording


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
                # Recordings of tools and MCP servers are not taken by number, and so get no copy.
                if len(contents.exchanges) < len(contents.interactions):
                    return contents
                version = self[path] = _Version(data, contents)
            version.stamp = stamp
        return replace(version.contents, interactions=Recordings(version))
