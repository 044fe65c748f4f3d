"""The exchanges of a cassette, looked up by key. Each answers once."""

from collections import deque
from collections.abc import Sequence

from agentic_test.cassette.exchange import Exchange
from agentic_test.cassette.matching import Key, Matcher


class Recordings:
    def __init__(self, exchanges: Sequence[Exchange], matcher: Matcher) -> None:
        self.exchanges = exchanges
        self.keys = [matcher.key(exchange.request) for exchange in exchanges]
        self.used: set[int] = set()
        self._waiting: dict[Key, deque[int]] = {}
        for number, key in enumerate(self.keys):
            self._waiting.setdefault(key, deque()).append(number)

    def take(self, key: Key) -> int | None:
        if not (waiting := self._waiting.get(key)):
            return None
        self.used.add(number := waiting.popleft())
        return number

    def unused(self) -> list[int]:
        return [number for number in range(len(self.exchanges)) if number not in self.used]
