"""Tool calls, and finding the result of each in a later request."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from agentic_test.dialects.conversation import Message, ToolRequest, ToolResult


class _Absent(Enum):
    NO_RESULT = "NO_RESULT"

    def __repr__(self) -> str:
        return self.value

    def __bool__(self) -> bool:
        return False


NO_RESULT = _Absent.NO_RESULT


@dataclass(slots=True)
class ToolCall:
    """What a model asked for. `result` is NO_RESULT unless a later request carried one.

    `arguments` is the model's text where that was no JSON object.
    """

    name: str
    arguments: dict[str, Any] | str
    result: Any = NO_RESULT
    id: str = ""

    @property
    def has_result(self) -> bool:
        return self.result is not NO_RESULT


def _rounds(messages: list[Message]) -> Iterator[tuple[list[ToolRequest], list[ToolResult]]]:
    """Each round of calls in a history with the results that follow it, the latest first."""
    asks: list[ToolRequest] = []
    results: list[ToolResult] = []
    for message in reversed(messages):
        if asks and message.role != "assistant":
            yield asks, results
            asks, results = [], []
        results[:0] = message.results
        asks[:0] = message.asks
    yield asks, results


def _take_request(asks: list[ToolRequest], result: ToolResult) -> ToolRequest | None:
    for ask in asks:
        if ask.id == result.id if result.id else result.name in ("", ask.name):
            asks.remove(ask)
            return ask
    return None


class Pairing:
    """Gives each result to the call that is waiting for it."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[ToolCall]] = {}

    def expect(self, call: ToolCall) -> None:
        self._waiting.setdefault(f"id {call.id}" if call.id else f"name {call.name}", []).append(
            call
        )

    def collect(self, messages: list[Message]) -> None:
        later: set[str] = set()
        for age, (asks, results) in enumerate(_rounds(messages)):
            for result in results:
                # An older round counts only by an id that no later one uses: servers repeat ids.
                if not age or (result.id not in later and f"id {result.id}" in self._waiting):
                    self._settle(result, _take_request(asks, result))
            later.update(result.id for result in results)

    def _settle(self, result: ToolResult, ask: ToolRequest | None) -> None:
        # Frameworks make up an id where the model gave none.
        by_id = f"id {result.id}" in self._waiting
        key = f"id {result.id}" if by_id else f"name {ask.name if ask else result.name}"
        waiting = self._waiting.get(key, [])
        same = [
            n
            for n, c in enumerate(waiting)
            if ask and (c.name, c.arguments) == (ask.name, ask.arguments)
        ]
        if same or by_id or (waiting and not ask):
            waiting.pop(same[0] if same else -1 if by_id else 0).result = result.value
            if not waiting:
                del self._waiting[key]

    @property
    def open(self) -> bool:
        return bool(self._waiting)
