"""The cassette of `shared=`: calls that are not generations, answered any number of times.

An index that is built on first use makes its calls in whichever test comes first. So these calls
belong to no test. Recordings are only ever added to the file, which is kept sorted. No
exchange in it refers to another, so that git can merge the additions of two branches.
"""

import bisect
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from agentic_test.cassette.interactions import AnyRequest, Interaction
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage import file_format, writing
from agentic_test.cassette.storage.cassette_file import CassetteFile, read_bytes
from agentic_test.errors import CassetteFormatError


class _MaskedIndex:
    """A shared file's recordings under one set of masks. A number is a position in the file."""

    def __init__(self) -> None:
        # The key under the masks, for each key without them.
        self._masked: dict[Key, Key] = {}
        self.clear()

    def clear(self) -> None:
        """Forget which recordings the file has."""
        self._keys: list[Key] = []
        # Only a request with the same fields can fit a recording, unless redaction has changed it.
        self._by_fields: dict[Hashable, list[int]] = {}
        self._redacted: list[int] = []

    def find(
        self, request: AnyRequest, options: Options, recordings: dict[Key, Interaction]
    ) -> Key | None:
        """The key of the first recording that differs from a request only by masks or redaction."""
        from agentic_test.cassette.matching.tolerant import fits, needs_equal_fields

        for key in islice(recordings, len(self._keys), None):
            if key not in self._masked:
                self._masked[key] = Matcher(options).key(recordings[key].request)
            if needs_equal_fields(masked := self._masked[key]):
                self._by_fields.setdefault(masked.fields, []).append(len(self._keys))
            else:
                self._redacted.append(len(self._keys))
            self._keys.append(key)
        wanted = Matcher(options).key(request)
        numbers = sorted([*self._by_fields.get(wanted.fields, ()), *self._redacted])
        keys = (self._keys[number] for number in numbers)
        return next((key for key in keys if fits(self._masked[key], wanted)), None)


class SharedCassette:
    """One shared file. Each recording is parsed and formatted once, however often the file grows.

    Tests differ in their masks, so the file knows a recording by its key without any.
    """

    def __init__(self, path: Path, options: Options) -> None:
        self.file = CassetteFile(path)
        self._plain = options._replace(masks=(), ignore=())
        self._lock = threading.RLock()
        self._is_read = self.exists = False
        self._recordings: dict[Key, Interaction] = {}
        # The text of each recording, in order. It is empty if the file could only be read whole.
        self._texts: list[bytes] = []
        self._by_text: dict[bytes, tuple[Key, Interaction]] = {}
        # One for each set of masks and ignored paths.
        self._masked: defaultdict[Hashable, _MaskedIndex] = defaultdict(_MaskedIndex)

    def _key(self, request: AnyRequest) -> Key:
        return Matcher(self._plain).key(request)

    def _refresh(self) -> None:
        if self._is_read and not self.file.was_saved_by_another:
            return
        self.file.note_current_state()
        data = read_bytes(self.file.target)
        self._is_read, self.exists = False, bool(data)
        self._recordings, self._texts = {}, []
        for masked in self._masked.values():
            masked.clear()
        if data and not self._read_in_parts(data):
            contents = file_format.read(data, self.file.target)
            self._recordings = {self._key(one.request): one for one in contents.interactions}
        self._is_read = True

    def _read_in_parts(self, data: bytes) -> bool:
        if (texts := file_format.split(data)) is None:
            return False
        new = [text for text in texts if text not in self._by_text]
        with suppress(CassetteFormatError):  # Reading the whole file gives the right line.
            contents = file_format.read(writing.join(new), self.file.target)
            for text, recording in zip(new, contents.interactions, strict=True):
                self._by_text[text] = self._key(recording.request), recording
            by_key = {}
            for text in texts:
                key, self._recordings[key] = self._by_text[text]
                by_key[key] = text
            self._texts = sorted(by_key.values())
            return True
        return False

    def index(self, options: Options) -> RecordingIndex:
        """All its recordings, for explaining a miss."""
        return RecordingIndex(list(self._recordings.values()), Matcher(options))

    def find(self, request: AnyRequest, options: Options) -> Interaction | None:
        """The recording for a redacted request."""
        with self._lock:
            self._refresh()
            key: Key | None = self._key(request)
            if key not in self._recordings:
                masked = self._masked[Matcher(options).masking]
                key = masked.find(request, options, self._recordings)
            return None if key is None else self._recordings[key]

    def add(self, new: Sequence[Interaction]) -> None:
        """Add redacted recordings. One that the file has stays: other tests may rest on it."""
        with self._lock, self.file.locked():
            self._refresh()
            ours = {self._key(one.request): one for one in reversed(new)}
            ours = {key: one for key, one in ours.items() if key not in self._recordings}
            if not ours:
                return
            self._is_read = False  # It stays so if the file cannot be written.
            self._recordings |= ours
            for key, recording in (ours if self._texts else self._recordings).items():
                bisect.insort(self._texts, text := writing.write_part(recording))
                self._by_text[text] = key, recording
            self.file.write_bytes(writing.join(self._texts))
            self.file.note_current_state()
            self._is_read = self.exists = True


class SharedCassettes(dict[Path, SharedCassette]):
    """The shared files of one run."""
