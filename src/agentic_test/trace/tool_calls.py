"""`ToolCall`: how to find each call's result in a later request, and whether its tool ran."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from agentic_test.dialects.conversation import Message, ToolRequest, ToolResult
from agentic_test.wire.tool_dispatch import HiddenCalls, Reach, ToolUse


class _Absent(Enum):
    NO_RESULT = "NO_RESULT"

    def __repr__(self) -> str:
        return self.value

    def __bool__(self) -> bool:
        return False


NO_RESULT = _Absent.NO_RESULT
# What stood in for a tool. An MCP session under a cassette is replayed or live as a whole.
StandIn = Literal["mock", "recording", "mcp session"]


def full_name(namespace: str, name: str) -> str:
    """A tool's name, after its namespace and a dot if it has one."""
    return ".".join(filter(None, (namespace, name)))


@dataclass(slots=True)
class ToolCall:
    """A tool call that a model asked for.

    `result` is NO_RESULT unless a later request carried one. `arguments` is the model's text if
    that was not a JSON object. `ran` says whether the application went on to call the tool, even if
    a recording or a mock then answered. It is None if we cannot tell. `answered_by` says which of
    those answered, if one did. `is_error` is true if the result was sent as a failure.
    """

    name: str
    arguments: dict[str, Any] | str
    result: Any = NO_RESULT
    id: str = ""
    ran: bool | None = field(default=None, compare=False)
    answered_by: StandIn | None = field(default=None, compare=False, repr=False)
    namespace: str = field(default="", repr=False)
    is_error: bool = field(default=False, compare=False, repr=False)
    # False for a run of a watched tool that no tool call of a model accounts for.
    asked: bool = field(default=True, compare=False, repr=False)
    # The number of steps up to the one that asked for it, or after which it ran.
    step: int = field(default=0, compare=False, repr=False)
    # Its other names: those of its node, and of the functions that did its work.
    aliases: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def full_name(self) -> str:
        """Its name, after its namespace and a dot if it has one."""
        return full_name(self.namespace, self.name)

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
        if request:  # A framework may leave the namespace out of the history.
            same.sort(key=lambda n: waiting[n].namespace != request.namespace)
        if same or by_id or (waiting and not request):
            # Failing an exact match, a repeated id means the latest call, and a name the first.
            fallback = -1 if by_id else 0
            call = waiting.pop(same[0] if same else fallback)
            call.result, call.is_error = result.value, result.is_error
            if not waiting:
                del self._waiting[key]

    @property
    def open(self) -> bool:
        """Whether any call is still waiting for its result."""
        return bool(self._waiting)


@dataclass(slots=True, eq=False)
class Run:
    """One run. With `is_function`, its name is a function's and may not be the model's."""

    name: str
    arguments: dict[str, Any]
    call_id: str = ""
    is_function: bool = False
    answered_by: StandIn | None = None


def _stand_in(use: ToolUse) -> StandIn | None:
    if use.answer:
        return "mock" if use.mocked else "recording"
    return "mcp session" if use.mcp == "recorded" else None


def _is_same_call(outer: Run, inner: Run) -> bool:
    """Whether a call that a framework dispatched was seen again further in."""
    if outer.name != inner.name or inner.call_id:
        return (outer.name, outer.call_id) == (inner.name, inner.call_id)
    return all(inner.arguments.get(key, value) == value for key, value in outer.arguments.items())


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | None)


def _holds(run: Run, call: ToolCall) -> bool:
    """Whether the run's arguments agree with the model's. A framework may have converted some."""
    if not isinstance(call.arguments, dict):
        return False
    comparable = [key for key in call.arguments if _is_scalar(run.arguments.get(key))]
    return all(run.arguments.get(key) == call.arguments[key] for key in comparable)


def _stands_for(run: Run, call: ToolCall) -> bool:
    """Whether a function with another name did the call's work, or dispatched it."""
    texts = [value for value in run.arguments.values() if isinstance(value, str)]
    same_arguments = bool(call.arguments) and set(call.arguments) <= run.arguments.keys()
    return call.name in texts or (same_arguments and _holds(run, call))


def _pair(call: ToolCall, runs: list[Run], fit: Callable[[Run, ToolCall], bool]) -> None:
    if not call.ran and (run := next((run for run in runs if fit(run, call)), None)):
        runs.remove(run)
        call.ran, call.answered_by = True, run.answered_by


def _doubt_namesakes(namesakes: list[ToolCall]) -> None:
    """Clear `ran` where we cannot tell which of several tools with one name was watched or ran."""
    unpaired = [call for call in namesakes if not call.ran]
    for call in namesakes:
        rivals = [one.arguments for one in unpaired if one.namespace != call.namespace]
        if not call.ran or call.arguments in rivals:
            call.ran = None


class ToolLog:
    """What the hooks on tools have reported."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._under_way: list[Run] = []
        self.reach: dict[str, Reach] = {}
        # One for each use. A cassette fills it in by the time that the tool has ended.
        self.hidden_calls: list[HiddenCalls] = []
        # It grows with each change.
        self.changes = 0

    def add(self, run: Run) -> None:
        """Note a run."""
        self.runs.append(run)
        self.note_tools([run.name], "watched")
        self.changes += 1

    def note_use(self, use: ToolUse) -> None:
        """Note that a tool is about to run or to be answered."""
        # Only plain values are compared, so nothing else is kept alive.
        plain = {k: v if _is_scalar(v) else ... for k, v in use.arguments.items()}
        self.add(run := Run(use.name, plain, use.call_id, use.function is not None))
        self._under_way.append(run)
        self.hidden_calls.append(use.hidden_calls)

        def note_end(result: Any, error: BaseException | None) -> None:
            if stand_in := _stand_in(use):
                for outer in list(self._under_way):
                    if outer is run or (outer.call_id and _is_same_call(outer, run)):
                        outer.answered_by = outer.answered_by or stand_in
            self._under_way.remove(run)
            if error and use.is_refusal and use.is_refusal(error):
                self.runs.remove(run)
            self.changes += 1

        use.listeners.append(note_end)

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Note whether we can see these tools run. One that once ran unseen stays unreachable."""
        if reach == "named":
            reach = "watched"
        for name in names:
            if self.reach.get(name) not in (reach, "unreachable"):
                self.reach[name] = reach
                self.changes += 1

    def copy(self) -> "ToolLog":
        """A copy that no longer grows."""
        copy = ToolLog()
        copy.runs, copy.reach, copy.changes = list(self.runs), dict(self.reach), self.changes
        copy.hidden_calls = list(self.hidden_calls)
        return copy

    def mark(self, calls: Sequence[ToolCall]) -> None:
        """Set `ran` on each call. Each run counts for one call, and the surest pairs come first."""
        left: dict[str, list[Run]] = defaultdict(list)
        # A call that a framework dispatched may have been seen again further in.
        with_ids = {run.name for run in self.runs if run.call_id}
        for run in self.runs:
            if run.call_id or run.name not in with_ids:
                left[run.name].append(run)
        for call in calls:
            call.ran = False if self.reach.get(call.name) == "watched" else None

        def pair(fit: Callable[[Run, ToolCall], bool]) -> None:
            for call in calls:
                _pair(call, left[call.name], fit)

        pair(lambda run, call: bool(call.id) and run.call_id == call.id and _holds(run, call))
        pair(lambda run, call: bool(call.id) and run.call_id == call.id)
        pair(lambda run, call: not (call.namespace and run.call_id) and _holds(run, call))
        pair(lambda run, call: call.has_result and not (run.call_id and call.id))
        for name in {call.name for call in calls if call.namespace} - with_ids:
            namesakes = [call for call in calls if call.name == name]
            has_run = any(run.name == name for run in self.runs)
            if has_run and len({call.namespace for call in namesakes}) > 1:
                _doubt_namesakes(namesakes)
        functions = [run for runs in left.values() for run in runs if run.is_function]
        for call in calls:
            if call.name not in self.reach:
                _pair(call, functions, _stands_for)
