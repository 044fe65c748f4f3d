"""A file that many tests name. It is parsed and indexed once, however many of them open it."""

from collections.abc import Hashable
from copy import deepcopy
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from agentic_test.cassette.interactions import Contents, Interaction
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.storage import file_format


class _Version:
    """What a file held at one time."""

    def __init__(self, data: bytes, contents: Contents) -> None:
        self.data, self.contents = data, contents
        self._keys: dict[Hashable, tuple[list[Key], dict[Key, list[int]]]] = {}

    def keys(self, matcher: Matcher) -> tuple[list[Key], dict[Key, list[int]]]:
        """The key of each recording, and the numbers of those with each key."""
        masks = matcher.options.masks, tuple(map(str, matcher.options.ignore))
        if masks not in self._keys:
            keys = [matcher.key(one.request) for one in self.contents.interactions]
            numbers: dict[Key, list[int]] = {}
            for number, key in enumerate(keys):
                numbers.setdefault(key, []).append(number)
            self._keys[masks] = keys, numbers
        return self._keys[masks]


class _Recordings(list[Interaction]):
    """One test's recordings. It gets a copy of each that it takes, since it may edit a trace."""

    def __init__(self, version: _Version) -> None:
        super().__init__(version.contents.interactions)
        self.version = version

    def __getitem__(self, number: Any) -> Any:
        recording = super().__getitem__(number)
        if recording is self.version.contents.interactions[number]:
            recording = self[number] = deepcopy(recording)
        return recording


class _Index(RecordingIndex):
    def __init__(self, recordings: _Recordings, matcher: Matcher) -> None:
        super().__init__(recordings, matcher)
        self.keys, self._numbers = recordings.version.keys(matcher)

    def take(self, key: Key, call_id: str = "") -> int | None:
        unused = (number for number in self._numbers.get(key, ()) if number not in self.used)
        return next(map(self.use, unused), None)


class ReopenedFiles(dict[Path, _Version]):
    """The files of one run that several tests have opened."""

    def read(self, data: bytes, path: Path) -> Contents:
        """Like `file_format.read`."""
        version = self.get(path)
        if version is None or version.data != data:
            contents = file_format.read(data, path)
            # The recordings of tools and MCP servers are not taken by number, and so get no copy.
            if len(contents.exchanges) < len(contents.interactions):
                return contents
            version = self[path] = _Version(data, contents)
        return replace(version.contents, interactions=_Recordings(version))


def index_of(recordings: list[Interaction], matcher: Matcher) -> RecordingIndex:
    """An index of some recordings, with the keys that an earlier test has made of them."""
    if isinstance(recordings, _Recordings):
        return _Index(recordings, matcher)
    return RecordingIndex(recordings, matcher)
