"""`ToolCall`, and how to find each call's result in a later request."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from agentic_test.dialects.conversation import Message, ToolRequest, ToolResult


class _Absent(Enum):
    NO_RESULT = "NO_RESULT"

    def __repr__(self) -> str:
        return self.value

    def __bool__(self) -> bool:
        return False


NO_RESULT = _Absent.NO_RESULT
# What stood in for a tool. An MCP session under a cassette is replayed or live as a whole.
StandIn = Literal["mock", "recording", "mcp session"]


@dataclass(slots=True)
class ToolCall:
    """A tool call that a model asked for.

    `result` is NO_RESULT unless a later request carried one. `arguments` is the model's text if
    that was not a JSON object. `ran` says whether the application went on to call the tool, even if
    a recording or a mock then answered. It is None if we cannot tell. `answered_by` says which of
    those answered, if one did.
    """

    name: str
    arguments: dict[str, Any] | str
    result: Any = NO_RESULT
    id: str = ""
    ran: bool | None = field(default=None, compare=False)
    answered_by: StandIn | None = field(default=None, compare=False, repr=False)

    @property
    def has_result(self) -> bool:
        """Whether a later request carried the call's result."""
        return self.result is not NO_RESULT


def _rounds(messages: list[Message]) -> Iterator[tuple[list[ToolRequest], list[ToolResult]]]:
    """Each round of calls in a history with the results that follow it, the latest first."""
    requests: list[ToolRequest] = []
    results: list[ToolResult] = []
    for message in reversed(messages):
        if requests and message.role != "assistant":
            yield requests, results
            requests, results = [], []
        results[:0] = message.results
        requests[:0] = message.asks
    yield requests, results


def _take_request(requests: list[ToolRequest], result: ToolResult) -> ToolRequest | None:
    for request in requests:
        is_its_result = result.name in ("", request.name)
        if result.id:
            is_its_result = request.id == result.id
        if is_its_result:
            requests.remove(request)
            return request
    return None


class Pairing:
    """Matches tool results to the calls that are waiting for them."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[ToolCall]] = {}

    def expect(self, call: ToolCall) -> None:
        """Note a call that has no result yet."""
        key = f"id {call.id}" if call.id else f"name {call.name}"
        self._waiting.setdefault(key, []).append(call)

    def collect(self, messages: list[Message]) -> None:
        """Give the results in a request's history to the waiting calls."""
        later: set[str] = set()
        for age, (requests, results) in enumerate(_rounds(messages)):
            for result in results:
                # An older round counts only by an id that no later one uses: servers repeat ids.
                if not age or (result.id not in later and f"id {result.id}" in self._waiting):
                    self._settle(result, _take_request(requests, result))
            later.update(result.id for result in results)

    def _settle(self, result: ToolResult, request: ToolRequest | None) -> None:
        # Frameworks make up an id where the model gave none.
        key = f"id {result.id}"
        if not (by_id := key in self._waiting):
            key = f"name {(request or result).name}"
        waiting = self._waiting.get(key, [])
        asked = request and (request.name, request.arguments)
        same = [n for n, call in enumerate(waiting) if (call.name, call.arguments) == asked]
        if same or by_id or (waiting and not request):
            # Failing an exact match, a repeated id means the latest call, and a name the first.
            fallback = -1 if by_id else 0
            waiting.pop(same[0] if same else fallback).result = result.value
            if not waiting:
                del self._waiting[key]

    @property
    def open(self) -> bool:
        """Whether any call is still waiting for its result."""
        return bool(self._waiting)
