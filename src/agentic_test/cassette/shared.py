"""The cassette of `shared=`: calls that are not generations, answered any number of times.

An index that is built on first use makes its calls in whichever test comes first. So these calls
belong to no test. Recordings are only ever added to the file, which is kept sorted.
"""

import re
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path

from msgspec.structs import replace

from agentic_test.cassette.call_record import CallRecord
from agentic_test.cassette.interactions import (
    AnyRequest,
    Contents,
    HttpExchange,
    Interaction,
    RecordedRequest,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.files import shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.redaction.lazy import LazyRedactor

_STATELESS = re.compile(r"embed|rerank|(count|compute|input)[-_]?tokens|tokenize|moderation", re.I)


def is_shareable(request: AnyRequest) -> bool:
    """Whether it is a call to a provider that is no generation and always has the same answer."""
    if (
        not isinstance(request, RecordedRequest)
        or request.is_service_call
        or request.method != "POST"
    ):
        return False
    route = request.route
    return not route.generates and bool(_STATELESS.search(f"{route.operation} {route.model}"))


def belongs_in_shared(call: CallRecord, result: Interaction) -> bool:
    """Whether the shared file holds the call. A provider's refusal stays with its own test."""
    is_answer = isinstance(result, HttpExchange) and result.response.status < 400
    return call.is_shared and is_answer


class SharedCassette:
    """One shared file as it was last read."""

    def __init__(self, file: CassetteFile, options: Options) -> None:
        self._file, self.name = file, shown(file.target)
        contents = file.read_target()
        self.exists = contents is not None
        self.index = RecordingIndex(contents.interactions if contents else (), Matcher(options))
        self._by_key = dict(zip(self.index.keys, self.index.recordings, strict=True))
        self._options = options

    @property
    def is_outdated(self) -> bool:
        """Whether the file has been saved since it was read."""
        return self._file.was_saved_by_another

    def find(self, request: AnyRequest, *, anew: bool) -> Interaction | None:
        """The recording for a redacted request. With `anew`, only one that this process renewed."""
        key = Matcher(self._options).key(request)
        if anew and (self._file.target, key) not in _recorded_here:
            return None
        if key in self._by_key:
            return self._by_key[key]
        from agentic_test.cassette.matching.tolerant import fits

        fitting = (r for k, r in self._by_key.items() if fits(k, key, accept_older=False))
        return next(fitting, None)

    def add(self, new: Sequence[Interaction], *, anew: bool) -> None:
        """Add recordings to the file. With `anew`, they replace those of equal requests."""
        key_of = Matcher(self._options).key
        ours = {key_of(interaction.request): interaction for interaction in reversed(new)}

        def combined() -> Contents:
            stored = self._file.read_target() or Contents([])
            theirs = {
                key_of(interaction.request): interaction for interaction in stored.interactions
            }
            both = theirs | ours if anew else ours | theirs
            return Contents([both[key] for key in sorted(both, key=repr)])

        self._file.rewrite(combined, compact_vectors=True)
        _recorded_here.update((self._file.target, key) for key in ours if anew)


_recorded_here: set[tuple[Path, Key]] = set()
_read: dict[Path, tuple[Hashable, SharedCassette]] = {}
_lock = threading.Lock()


def _shared_cassette(path: Path, options: Options) -> SharedCassette:
    """The shared cassette at a path. It is read again only if it has changed."""
    matching = options.masks, tuple(map(str, options.ignore))
    with _lock:
        if path not in _read or _read[path][0] != matching or _read[path][1].is_outdated:
            _read[path] = matching, SharedCassette(CassetteFile(path), options)
        return _read[path][1]


class SharedCalls:
    """One recorder's use of a shared cassette."""

    def __init__(self, path: Path, options: Options, mode: CassetteMode) -> None:
        self._path, self._options, self._anew = path, options, mode is CassetteMode.RECORD
        CassetteFile(path)  # It counts as used, even by a test that does not need it.

    @property
    def file(self) -> SharedCassette:
        """What the file holds now."""
        return _shared_cassette(self._path, self._options)

    def find(self, request: AnyRequest) -> Interaction | None:
        """The recording for a redacted request. Mode record asks each once more in each process."""
        return self.file.find(request, anew=self._anew)

    def save(
        self,
        calls: Sequence[tuple[CallRecord, Interaction]],
        redactor: LazyRedactor,
        *,
        whole: bool,
    ) -> int:
        """Add the live shared calls, and return how many. Only a `whole` run replaces any."""
        live = (r for call, r in calls if belongs_in_shared(call, r) and not call.replayed)
        new: list[Interaction] = [
            replace(r, purpose="")
            for r in live
            if isinstance(r, HttpExchange) and not r.response.cut
        ]
        if new:
            from agentic_test.cassette.saving import without_credentials

            self.file.add(without_credentials(new, redactor()), anew=self._anew and whole)
        return len(new)
