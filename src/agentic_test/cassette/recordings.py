"""The exchanges of a cassette, looked up by key. Each answers once."""

import marshal
from collections import deque
from collections.abc import Sequence
from functools import cached_property

from agentic_test.cassette.exchange import Exchange, Question
from agentic_test.cassette.matching import Key, Matcher


class Recordings:
    def __init__(self, exchanges: Sequence[Exchange], matcher: Matcher) -> None:
        self.exchanges, self._matcher = exchanges, matcher
        self.used: set[int] = set()
        self._first_unused = 0

    @cached_property
    def keys(self) -> list[Key]:
        return [self._matcher.key(exchange.request) for exchange in self.exchanges]

    @cached_property
    def _waiting(self) -> dict[Key, deque[int]]:
        waiting: dict[Key, deque[int]] = {}
        for number, key in enumerate(self.keys):
            waiting.setdefault(key, deque()).append(number)
        return waiting

    def take(self, key: Key) -> int | None:
        waiting = self._waiting.get(key)
        while waiting:
            if (number := waiting.popleft()) not in self.used:
                self.used.add(number)
                return number
        return None

    def take_next(self, question: Question) -> int | None:
        """The first unused recording, if it is this very question.

        That is the usual case, and `take` would choose the same, so no key has to be made.
        """
        while self._first_unused in self.used:
            self._first_unused += 1
        if (number := self._first_unused) == len(self.exchanges):
            return None
        recorded = self.exchanges[number].request
        # Unlike ==, the bytes tell true from 1.
        if recorded != question or _exact(recorded) != _exact(question):
            return None
        self.used.add(number)
        return number

    def unused(self) -> list[int]:
        return [number for number in range(len(self.exchanges)) if number not in self.used]


def _exact(question: Question) -> bytes:
    return marshal.dumps(question.body.value, 2)
