"""Look up a cassette's recordings, by key or byte for byte. Each recording answers once."""

import marshal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import Any, TypeVar, cast

from agentic_test.cassette.interactions import AnyRequest, Interaction, ToolRun
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.jsontext import encode
from agentic_test.wire.messages import Request

T = TypeVar("T")


class _KeyTable:
    """The keys of one list of recordings, and the numbers that have each. Made on first use."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self.numbers: dict[Key, list[int]] = {}


class RecordingCache:
    """What has been computed of each recording under one masking. It holds while a file grows."""

    def __init__(self) -> None:
        self.keys: dict[Interaction, Key] = {}
        # Those of the tolerant search, which hold only for one who knows exactly these secrets.
        self.forms: dict[Interaction, Any] = {}
        self.secrets: object = None


Caches = defaultdict[Hashable, RecordingCache]


class ReusedRecordings(list[Interaction]):
    """The recordings of a file that many tests open. Their keys are made once for all.

    `caches` and `tables` are by `Matcher.masking`, and `derived` is for `RecordingIndex.derived`.
    """

    def __init__(self, recordings: Iterable[Interaction], caches: Caches) -> None:
        super().__init__(recordings)
        self.caches = caches
        self.tables: dict[Hashable, _KeyTable] = defaultdict(_KeyTable)
        self.derived: dict[Hashable, Any] = {}


def _numbers_by_call_id(recordings: Sequence[Interaction]) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, recording in enumerate(recordings):
        numbers.setdefault(getattr(recording, "call_id", ""), []).append(number)
    return numbers


def _numbers_by_body_hash(recordings: Sequence[Interaction]) -> dict[int, int]:
    return {hash(encode(one.request.body.value)): number for number, one in enumerate(recordings)}


def _tool_runs(recordings: Sequence[Interaction]) -> dict[str, dict[int, ToolRun]]:
    runs: dict[str, dict[int, ToolRun]] = {}
    for number, recording in enumerate(recordings):
        if isinstance(recording, ToolRun):
            runs.setdefault(recording.request.name, {})[number] = recording
    return runs


class RecordingIndex:
    """The recordings of one cassette, and which have been used. A number is a position in it."""

    def __init__(self, recordings: Sequence[Interaction], matcher: Matcher) -> None:
        self.recordings = recordings
        self.matcher = matcher
        self.used: set[int] = set()
        # Those that may not answer, such as the results of other tests.
        self.hidden: set[int] = set()
        # It equals the number of recordings once all are used.
        self.first_unused = 0
        self._used_by_earlier_tests: set[int] = set()
        # For each key that was asked for: the numbers that `take` has not yet passed.
        self._untried: dict[Key, Iterator[int]] = {}
        self._derived = recordings.derived if isinstance(recordings, ReusedRecordings) else {}

    def derived(self, make: Callable[[Sequence[Interaction]], T]) -> T:
        """What a function makes of the recordings. It is made once for all tests of a file."""
        if make not in self._derived:
            self._derived[make] = make(self.recordings)
        return cast(T, self._derived[make])

    @cached_property
    def _table(self) -> _KeyTable:
        if not isinstance(self.recordings, ReusedRecordings):
            return _KeyTable()
        return self.recordings.tables[self.matcher.masking]

    @cached_property
    def cache(self) -> RecordingCache:
        """The one that the tests with the same file and masks have in common."""
        if not isinstance(self.recordings, ReusedRecordings):
            return RecordingCache()
        return self.recordings.caches[self.matcher.masking]

    @cached_property
    def keys(self) -> list[Key]:
        """The key of each recording."""
        table = self._table
        if not table.keys:
            known = self.cache.keys
            new = (one for one in self.recordings if one not in known)
            known |= {one: self.matcher.key(one.request) for one in new}
            table.keys = list(map(known.__getitem__, self.recordings))
        return table.keys

    @cached_property
    def _numbers_by_key(self) -> dict[Key, list[int]]:
        if not self._table.numbers:
            numbers: dict[Key, list[int]] = {}
            for number, key in enumerate(self.keys):
                numbers.setdefault(key, []).append(number)
            self._table.numbers = numbers
        return self._table.numbers

    @property
    def tool_runs(self) -> dict[str, dict[int, ToolRun]]:
        """The recordings of tools, by the tool's name and then by number."""
        return self.derived(_tool_runs)

    def numbers_of(self, key: Key) -> Sequence[int]:
        """The numbers of the recordings with this key."""
        return self._numbers_by_key.get(key, ())

    def is_free(self, number: int) -> bool:
        """Whether a recording may still answer."""
        return number not in self.used and number not in self.hidden

    def use(self, number: int) -> int:
        """Mark a recording as used, and return its number."""
        self.used.add(number)
        while self.first_unused in self.used:
            self.first_unused += 1
        return number

    def take(self, key: Key, call_id: str = "") -> int | None:
        """Use the first unused recording with this key, and return its number.

        Equal tool calls that run side by side can come in any order, so one that has the model's
        `call_id` is preferred.
        """
        for number in self.derived(_numbers_by_call_id).get(call_id, ()) if call_id else ():
            if self.is_free(number) and self.keys[number] == key:
                return self.use(number)
        if key not in self._untried:
            self._untried[key] = iter(self.numbers_of(key))
        for number in self._untried[key]:
            if self.is_free(number):
                return self.use(number)
        return None

    @contextmanager
    def without(self, numbers: set[int]) -> Iterator[None]:
        """During a block, these unused recordings cannot be taken."""
        earlier, self.hidden = self.hidden, self.hidden | numbers
        try:
            yield
        finally:
            self.hidden = earlier
            self._untried.clear()

    def release(self, numbers: Iterable[int]) -> None:
        """Let recordings that have been used answer again."""
        self.used = self.used.difference(numbers)
        self.first_unused = next(number for number in count() if number not in self.used)
        self._untried.clear()

    def begin_another_test(self) -> None:
        """Let `take_again` offer the recordings that have been used so far."""
        self._used_by_earlier_tests = set(self.used)

    def take_again(self, key: Key) -> int | None:
        """Use a recording that an earlier test has used.

        If tests that share a file were recorded apart, it holds the call that they have in common
        only once.
        """
        number = min((n for n in self._used_by_earlier_tests if self.keys[n] == key), default=None)
        self._used_by_earlier_tests.discard(-1 if number is None else number)
        return number

    def unused(self) -> dict[int, Interaction]:
        """The recordings that have not been used, by number."""
        return {n: recording for n, recording in enumerate(self.recordings) if n not in self.used}


class Shortcut:
    """Finds the recording of an unchanged request. Call `guess`, and then `take`.

    Most replayed requests are exactly what was recorded, and so need no parsing, redaction or key.
    It must choose what `RecordingIndex.take` would choose, or nothing. A property test checks that.
    """

    def __init__(self, index: RecordingIndex) -> None:
        self._index = index

    def guess(self, request: Request) -> int | None:
        """The number of a recording whose JSON body has exactly this request's bytes.

        The request is given that recording's parsed body, so that its own need not be parsed.
        """
        index = self._index
        number = index.first_unused
        if not request.data or number == len(index.recordings):
            return None
        if len(index.used) > number:  # The calls come in another order than they were recorded in.
            number = index.derived(_numbers_by_body_hash).get(hash(request.data), number)
        body = index.recordings[number].request.body
        if not isinstance(body, JsonBody) or body.to_bytes() != request.data:
            return None
        request.body = body
        return number

    def take(
        self, request: AnyRequest, guess: int | None, call_id: str
    ) -> tuple[AnyRequest, int] | None:
        """Use a recording of exactly this request. It tries the guess, or else the next in order.

        It returns the stored request, which shares its history with others and so saves memory,
        and the number of the recording that answers it.
        """
        index = self._index
        candidate = index.first_unused if guess is None else guess
        if candidate == len(index.recordings):
            return None
        recording = index.recordings[candidate]
        stored = recording.request
        if call_id and getattr(recording, "call_id", "") != call_id:
            return None
        if not _identical(stored, request):
            return None
        if candidate == index.first_unused and candidate not in index.hidden:
            return stored, index.use(candidate)
        number = index.take(index.keys[candidate])  # An earlier recording may have the same key.
        return None if number is None else (stored, number)


def _identical(one: AnyRequest, other: AnyRequest) -> bool:
    if one != other:
        return False
    # True == 1 in Python, but their serialised forms differ.
    return one.body is other.body or (
        marshal.dumps(one.body.value, 2) == marshal.dumps(other.body.value, 2)
    )
