"""Copy the recording of a test that no longer exists to the test that it has become.

A file is copied only once, because two tests that replay the same answers are one sample and not
two. A marker in the project's state folder remembers the copy, also between xdist workers.
"""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from agentic_test.cassette.interactions import AnyRequest, Contents, HttpExchange, Interaction
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.options import Options
from agentic_test.cassette.ownership import Neighbours
from agentic_test.cassette.storage import file_format
from agentic_test.cassette.storage.cassette_file import read_bytes
from agentic_test.errors import CassetteError
from agentic_test.files import state_folder

# A provider's id of a reply is at least this long, and is never given out twice.
_UNIQUE_ID_LENGTH = 20
# Of the files that answer a request, only this many are compared by name.
_MAX_COMPARED = 300


def _read(path: Path) -> tuple[bytes, Contents]:
    with suppress(CassetteError):  # A damaged file, or one that is no cassette, is not copied.
        if data := read_bytes(path):
            return data, file_format.read(data, path)
    return b"", Contents([])


def _reply_ids(contents: Contents) -> set[str]:
    replies = (exchange.observed().reply for exchange in contents.exchanges)
    return {reply.id for reply in replies if reply and len(reply.id) >= _UNIQUE_ID_LENGTH}


def _meaning(interaction: Interaction) -> object:
    """An interaction's result, without the ids that differ between equal answers."""
    if not isinstance(interaction, HttpExchange):
        return getattr(interaction, "result", None), getattr(interaction, "messages", None)
    if reply := interaction.observed().reply:
        return reply.text, [(ask.name, ask.arguments) for ask in reply.asks]
    return replace(interaction.response, headers={})


class Orphans:
    """Recordings that no test owns. They are looked for, and read, when they are first needed."""

    def __init__(self, root: Path, find: Callable[[], Neighbours]) -> None:
        self._root, self._find = root, find
        self._by_key: dict[object, dict[int, list[Path]]] = {}
        self._markers: dict[Path, Path] = {}
        self._lock = threading.Lock()

    @cached_property
    def _neighbours(self) -> Neighbours:
        return self._find()

    def exist(self) -> bool:
        """Whether there is any such recording."""
        with self._lock:
            return bool(self._neighbours.orphaned)

    @cached_property
    def _not_yet_copied(self) -> list[Path]:
        """A copy that was made in another checkout left no marker, but has the same reply ids."""
        orphaned, owned = self._neighbours
        ids = {path: _reply_ids(_read(path)[1]) for path in orphaned}
        counts = Counter(id for some in ids.values() for id in some)
        copies = (
            Counter(id for path in owned for id in _reply_ids(_read(path)[1])) if counts else {}
        )
        # A scripted server may give every reply the same id, which then shows nothing.
        copied = {id for id, count in counts.items() if count == 1 == copies.get(id)}
        return [path for path in orphaned if copied.isdisjoint(ids[path])]

    def _index(self, options: Options) -> dict[int, list[Path]]:
        matching = Matcher(options).masking
        if matching not in self._by_key:
            index = self._by_key[matching] = {}
            for path in self._not_yet_copied:
                data, contents = _read(path)
                name = hashlib.sha256(os.fsencode(path) + data).hexdigest()[:32]
                self._markers[path] = self._root / ".agentic-test" / "lent" / name
                matcher = Matcher(options)
                for key in {hash(matcher.key(item.request)) for item in contents.interactions}:
                    index.setdefault(key, []).append(path)
        return self._by_key[matching]

    def answering(self, key: Key, options: Options, new_path: Path) -> list[Path]:
        """The files not yet copied that hold this request, those with the closest name first."""
        with self._lock:
            holding = self._index(options).get(hash(key), [])
        free = [path for path in holding if not self._markers[path].exists()][:_MAX_COMPARED]

        def name(path: Path) -> str:
            own = path.parent.name if path.name.startswith("take-") else path.name
            return own.partition(".")[0]

        return sorted(free, key=lambda p: -SequenceMatcher(None, name(p), name(new_path)).ratio())

    def claim(self, path: Path) -> bool:
        """Take a file that `answering` gave. False if someone else was first."""
        try:
            (state_folder(self._root) / "lent").mkdir(exist_ok=True)
            self._markers[path].touch(exist_ok=False)
        except OSError:
            return False
        return True

    def release(self, path: Path) -> None:
        """Give back a file of which nothing was copied."""
        self._markers[path].unlink(missing_ok=True)


class RenamedRecording:
    """What one cassette without a file copies. `source` is the file, once there is one."""

    def __init__(self, orphans: Orphans, new_path: Path, options: Options) -> None:
        self._orphans, self._new_path, self._options = orphans, new_path, options
        self._matcher = Matcher(options)
        self.source: Path | None = None

    def candidates(self, request: AnyRequest) -> list[Path]:
        """The files that could answer a redacted request."""
        return self._orphans.answering(self._matcher.key(request), self._options, self._new_path)

    def copy(
        self, request: AnyRequest, earlier: Iterable[Interaction]
    ) -> tuple[Contents, list[int]] | None:
        """A file that answers the request, and the numbers in it of the `earlier` answers.

        Several tests may begin alike, so a later request can show that another file is the one.
        """
        key_of, earlier = self._matcher.key, list(earlier)
        for path in self.candidates(request):
            contents = _read(path)[1]
            left = {
                n: (key_of(i.request), _meaning(i)) for n, i in enumerate(contents.interactions)
            }
            used = []
            for given in earlier:
                wanted = key_of(given.request), _meaning(given)
                if (number := next((n for n in left if left[n] == wanted), None)) is not None:
                    used.append(number)
                    del left[number]
            answers = len(used) == len(earlier) and key_of(request) in (k for k, _ in left.values())
            if answers and self._orphans.claim(path):
                self.release()
                self.source = path
                return contents, used
        return None

    def release(self) -> None:
        """Free the file for another test, because nothing of it is kept."""
        if self.source:
            self._orphans.release(self.source)
            self.source = None
