"""The exchanges of a cassette, looked up by key. Each answers once.

Most requests are exactly what was recorded. Those need no parsing, cleaning or key.
"""

import marshal
from collections import deque
from collections.abc import Sequence
from functools import cached_property

from agentic_test.cassette.interactions import HttpExchange, RecordedRequest
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.wire.jsontext import encode
from agentic_test.wire.messages import Request


class RecordingIndex:
    def __init__(self, exchanges: Sequence[HttpExchange], matcher: Matcher) -> None:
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

    @cached_property
    def _by_bytes(self) -> dict[int, int]:
        return {hash(encode(e.request.body.value)): n for n, e in enumerate(self.exchanges)}

    def _use(self, number: int) -> int:
        self.used.add(number)
        while self._first_unused in self.used:
            self._first_unused += 1
        return number

    def take(self, key: Key) -> int | None:
        waiting = self._waiting.get(key)
        while waiting:
            if (number := waiting.popleft()) not in self.used:
                return self._use(number)
        return None

    def recognise(self, request: Request) -> int | None:
        """The recording whose body has these very bytes. The request then shares that body."""
        number = self._first_unused
        if not request.data or number == len(self.exchanges):
            return None
        if len(self.used) > number:  # The calls come in another order than they were recorded in.
            number = self._by_bytes.get(hash(request.data), number)
        return number if request.recognise(self.exchanges[number].request.body) else None

    def take_same(self, question: RecordedRequest, likely: int | None) -> int | None:
        """What `take` would give, if the likely recording, or the next, is this very question."""
        number = self._first_unused if likely is None else likely
        if number == len(self.exchanges) or not _same(self.exchanges[number].request, question):
            return None
        # An earlier recording may have the same key.
        return self._use(number) if number == self._first_unused else self.take(self.keys[number])

    def unused(self) -> list[int]:
        return [number for number in range(len(self.exchanges)) if number not in self.used]


def _same(one: RecordedRequest, other: RecordedRequest) -> bool:
    # Unlike ==, the bytes tell true from 1.
    return one == other and (
        one.body is other.body
        or marshal.dumps(one.body.value, 2) == marshal.dumps(other.body.value, 2)
    )
