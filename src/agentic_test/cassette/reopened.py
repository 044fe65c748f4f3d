"""The index of a file that many tests name. Its keys are made once, however many open it."""

from agentic_test.cassette.interactions import Interaction
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.storage.parsed_files import Recordings


class _Index(RecordingIndex):
    def __init__(self, recordings: Recordings, matcher: Matcher) -> None:
        super().__init__(recordings, matcher)
        known = recordings.version.keys
        masks = matcher.options.masks, tuple(map(str, matcher.options.ignore))
        if masks not in known:
            numbers: dict[Key, list[int]] = {}
            for number, key in enumerate(self.keys):
                numbers.setdefault(key, []).append(number)
            known[masks] = self.keys, numbers
        self.keys, self._numbers = known[masks]

    def take(self, key: Key, call_id: str = "") -> int | None:
        unused = (number for number in self._numbers.get(key, ()) if number not in self.used)
        return next(map(self.use, unused), None)


def index_of(recordings: list[Interaction], matcher: Matcher) -> RecordingIndex:
    """An index of some recordings, with the keys that an earlier test has made of them."""
    if isinstance(recordings, Recordings):
        return _Index(recordings, matcher)
    return RecordingIndex(recordings, matcher)
