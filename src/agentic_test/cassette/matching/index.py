"""`RecordingIndex`: look up a cassette's recordings by key. Each recording answers once."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count

from agentic_test.cassette.interactions import Interaction
from agentic_test.cassette.matching.keys import Key, Matcher


class RecordingIndex:
    """The recordings of one cassette, and which have been used. A number is a position in it."""

    def __init__(self, recordings: Sequence[Interaction], matcher: Matcher) -> None:
        self.recordings = recordings
        self.matcher = matcher
        self.used: set[int] = set()
        # It equals the number of recordings once all are used.
        self.first_unused = 0
        self._used_by_earlier_tests: set[int] = set()

    @cached_property
    def keys(self) -> list[Key]:
        """The key of each recording."""
        return [self.matcher.key(recording.request) for recording in self.recordings]

    @cached_property
    def _numbers_by_key(self) -> dict[Key, deque[int]]:
        numbers: dict[Key, deque[int]] = {}
        for number, key in enumerate(self.keys):
            numbers.setdefault(key, deque()).append(number)
        return numbers

    @cached_property
    def _numbers_by_call_id(self) -> dict[str, list[int]]:
        numbers: dict[str, list[int]] = {}
        for number, recording in enumerate(self.recordings):
            numbers.setdefault(getattr(recording, "call_id", ""), []).append(number)
        return numbers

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
        for number in self._numbers_by_call_id.get(call_id, ()) if call_id else ():
            if number not in self.used and self.keys[number] == key:
                return self.use(number)
        numbers = self._numbers_by_key.get(key)
        while numbers:
            if (number := numbers.popleft()) not in self.used:
                return self.use(number)
        return None

    @contextmanager
    def without(self, numbers: set[int]) -> Iterator[None]:
        """During a block, these unused recordings cannot be taken."""
        self._set_used(self.used | numbers)
        try:
            yield
        finally:
            self._set_used(self.used - numbers)

    def _set_used(self, numbers: set[int]) -> None:
        self.used = numbers
        self.first_unused = next(number for number in count() if number not in numbers)
        vars(self).pop("_numbers_by_key", None)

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
