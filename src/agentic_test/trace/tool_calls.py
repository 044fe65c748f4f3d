"""`ToolCall`: how to find each call's result in a later request, and the log of what ran."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct

from agentic_test.dialects.conversation import Message, ToolRequest, ToolResult
from agentic_test.dialects.json_access import Json
from agentic_test.trace.plain import copied, plain
from agentic_test.wire.calls import purpose
from agentic_test.wire.tool_dispatch import (
    NOTHING,
    HiddenCalls,
    Reach,
    ToolHandler,
    ToolScope,
    ToolUse,
    can_pause,
    is_pause,
    tool_scopes,
)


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
    """A tool call that a model asked for, or a run of a watched tool that is not `asked`.

    `result` is NO_RESULT until one is known. `arguments` is the model's text if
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
    # True if it is not `asked`, and another tool called it.
    is_nested: bool = field(default=False, compare=False, repr=False)
    # Its other names: those of its node, and of the functions that did its work.
    aliases: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # True if it is not `asked`, and ran with the same arguments as a call that is.
    repeats_asked: bool = field(default=False, compare=False, repr=False)
    # If it paused after it had begun its work: what it did first, such as "called shop.pay".
    before_pause: str = field(default="", compare=False, repr=False)

    @property
    def is_unwatched(self) -> bool:
        """Whether `ran` is unknown because nothing watches its tool."""
        return self.ran is None and not self.before_pause

    @property
    def full_name(self) -> str:
        """Its name, after its namespace and a dot if it has one."""
        return full_name(self.namespace, self.name)

    @property
    def has_result(self) -> bool:
        """Whether the call's result is known."""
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
            call.result, call.is_error = copied(result.value), result.is_error
            if not waiting:
                del self._waiting[key]

    @property
    def open(self) -> bool:
        """Whether any call is still waiting for its result."""
        return bool(self._waiting)


# True while a check runs. A tool that it calls is none of the agent's.
_in_check = ContextVar("agentic_test_in_check", default=False)


@contextmanager
def outside_the_agent() -> Iterator[None]:
    """Keep the tools that a check calls in this block out of the trace."""
    token = _in_check.set(True)
    try:
        yield
    finally:
        _in_check.reset(token)


def caller_of_tool() -> str:
    """The purpose of a tool that is called now. It is empty for the agent."""
    return purpose.get() or ("check" if _in_check.get() else "")


def is_scalar(value: Any) -> bool:
    """Whether a value is a text, a number or None."""
    return isinstance(value, str | int | float | None)


def _plain(value: Any) -> Any:
    return value if is_scalar(value) else plain(value)


class Run(Struct, eq=False):
    """One run. With `is_function`, its name is a function's and may not be the model's.

    `arguments` are compared with the model's, and `given` are the same as JSON. `after` is the
    number of observed calls that began before it.
    """

    name: str
    arguments: dict[str, Any]
    call_id: str = ""
    is_function: bool = False
    answered_by: StandIn | None = None
    given: dict[str, Any] = {}
    result: Any = NO_RESULT
    # True if `result` is already a copy as JSON.
    is_plain: bool = False
    ending: Literal["returned", "raised", "cancelled", "paused", "runs", "refused"] = "runs"
    before_pause: str = ""
    is_mcp: bool = False
    aliases: list[str] = []
    # Only a tool that the agent has run is a call by itself.
    is_tool: bool = True
    is_agents: bool = True
    outer: "Run | None" = None
    after: int = 0
    number: int = 0


class Placed(NamedTuple):
    """A tool call, and the number of its latest run. That is -1 if it has none."""

    call: ToolCall
    run: int


class KnownTool(NamedTuple):
    """What the settings say of a watched function that is being called."""

    # The name under which they list it, and its arguments as JSON.
    name: str
    arguments: dict[str, Any]
    is_tool: bool
    # True if it is the function of the framework's tool inside which it runs.
    is_body: bool


class KnowsTools:
    """A handler that has taken over functions, and so knows which of them are tools."""

    def known_tool(self, use: ToolUse) -> KnownTool | None:
        """What it knows of the function that is being called."""
        raise NotImplementedError


class UseScope(ToolScope):
    """A tool's scope that knows its call. It reaches the threads that the tool starts."""

    def __init__(self, use: ToolUse) -> None:
        super().__init__()
        self.use = use


def _stand_in(use: ToolUse) -> StandIn | None:
    if use.answer:
        return "mock" if use.mocked else "recording"
    return "mcp session" if use.mcp == "recorded" else None


def is_same_call(outer: Run, inner: Run) -> bool:
    """Whether a call was seen again further in. A framework may put a prefix on an MCP tool."""
    if outer.call_id and inner.call_id:
        return (outer.name, outer.call_id) == (inner.name, inner.call_id)
    if outer.name != inner.name:
        has_prefix = outer.name.endswith(f"_{inner.name}")
        return has_prefix and inner.is_mcp and outer.given == inner.given
    shared = outer.arguments.keys() & inner.arguments.keys()
    if outer.given and inner.given and not shared:
        return list(outer.given.values()) == list(inner.given.values())
    pairs = ((outer.arguments[key], inner.arguments[key]) for key in shared)
    return all(one == other for one, other in pairs if type(one) is type(other))


class ToolLog:
    """What the hooks on tools have reported. `count_calls` gives a new run its `after`."""

    def __init__(self, count_calls: Callable[[], int] = lambda: 0) -> None:
        self._count_calls = count_calls
        self._runs: list[Run] = []
        self._run_of: WeakKeyDictionary[ToolUse, Run] = WeakKeyDictionary()
        # The calls that a framework has dispatched, and that have not yet reached a function.
        self._dispatched: list[Run] = []
        self._lock = threading.RLock()
        self.reach: dict[str, Reach] = {}
        # One for each use. A cassette fills it in by the time that the tool has ended.
        self.hidden_calls: list[HiddenCalls] = []
        # The tools that ran inside a replayed one whose recording does not list their calls.
        self.unlisted: set[str] = set()
        # If the model's calls are redacted: does the same to a JSON value.
        self.redact: Callable[[Any], Any] | None = None
        # False for a file, in which calls that overlapped may have changed places.
        self.is_in_order = True
        # It grows with each change.
        self.changes = 0

    @property
    def runs(self) -> list[Run]:
        """The runs, without those that a framework refused."""
        return [run for run in list(self._runs) if run.ending != "refused"]

    @property
    def count(self) -> int:
        """The `number` of the next run."""
        return len(self._runs)

    def add(self, run: Run) -> None:
        """Note a run."""
        with self._lock:
            run.number = len(self._runs)
            self._runs.append(run)
            self.note_tools([run.name], "watched")
            self.changes += 1

    def note_use(self, use: ToolUse, *, is_agents: bool = True) -> None:
        """Note that a tool is about to run or to be answered, unless that is known already."""
        if use in self._run_of:
            return
        knowing = [h for h in use.handlers if use.function and isinstance(h, KnowsTools)]
        known = list(filter(None, (handler.known_tool(use) for handler in knowing)))
        # Only plain values are compared, so nothing else is kept alive.
        arguments = {k: v if is_scalar(v) else ... for k, v in use.arguments.items()}
        run = Run(use.name, arguments, use.call_id, use.function is not None)
        run.is_mcp = bool(use.mcp)
        run.is_agents, run.after = is_agents and not caller_of_tool(), self._count_calls()
        run.aliases = [one.name for one in known if one.is_tool and one.name != use.name]
        if use.function:
            run.is_tool = any(one.is_tool for one in known)
            run.given = next((one.arguments for one in known if one.is_tool), {})
        else:
            run.is_tool = self.reach.get(use.name) != "exempt"
            run.given = {name: _plain(value) for name, value in use.arguments.items()}
        with self._lock:
            self.hidden_calls.append(use.hidden_calls)
            same = self._seen_further_out(use, run, any(one.is_body for one in known))
            self._run_of[use] = same or run
            if same:
                same.aliases += (run.name, *run.aliases) if run.is_tool else ()
                same.is_tool = same.is_tool or run.is_tool
                self.note_tools([run.name], "watched")
            else:
                self.add(run)
                if not use.function:
                    self._dispatched.append(run)
            _note_seen(use, counts_by_itself=run.is_tool and not same)
        use.listeners.append(partial(self._note_end, use, same or run, same is None))

    def _seen_further_out(self, use: ToolUse, run: Run, is_body: bool) -> Run | None:
        """Set the run's `outer`. Returns the run that is the same call, if there is one."""
        scopes = (one.use for one in reversed(tool_scopes()) if isinstance(one, UseScope))
        outer = use.outer or next(scopes, None)
        run.outer = self._run_of.get(outer) if outer else None
        candidates = [run.outer] if run.outer else []
        if use.function and not use.outer:  # A framework's thread pool may lose the context.
            candidates += self._dispatched
        same = next((one for one in candidates if is_body or is_same_call(one, run)), None)
        if same in self._dispatched:
            self._dispatched.remove(same)
        return same

    def _note_end(
        self, use: ToolUse, run: Run, is_outermost: bool, result: Any, error: BaseException | None
    ) -> None:
        run.answered_by = run.answered_by or _stand_in(use)
        if error and is_pause(error):
            run.ending = "paused"
            if run.before_pause in ("", NOTHING):  # The same call may be seen at several depths.
                run.before_pause = use.before_pause or run.before_pause
        elif error and use.is_refusal(error):
            run.ending = "refused"
        elif is_outermost and isinstance(error, Exception):
            run.ending, run.result = "raised", f"{type(error).__name__}: {error}"
        elif is_outermost and not error and run.is_tool:
            # The result of a model's own call is read from the next request, and rarely from here.
            run.ending, run.is_plain = "returned", not (run.call_id or is_scalar(result))
            run.result = plain(result) if run.is_plain else result
        with self._lock:
            if run in self._dispatched:
                self._dispatched.remove(run)
            self.changes += 1

    def stored_inside(self, use: ToolUse, first: int) -> list[Json]:
        """The runs inside a call from the number `first` on, as a recording holds them."""
        top = self._run_of[use]
        stored = [{"name": n, "depth": 0} for n in dict.fromkeys(top.aliases) if n != use.name]
        inside: dict[Run | None, list[Run]] = defaultdict(list)
        for run in self._runs[first:]:
            inside[run.outer].append(run)

        def store(outer: Run, depth: int) -> None:
            for run in inside[outer]:
                counts = run.is_tool and run.ending != "refused"
                if counts:
                    stored.append(_as_stored(run, depth))
                store(run, depth + counts)

        store(top, 1)
        return stored

    def restore_inside(self, use: ToolUse, stored: Sequence[Json]) -> None:
        """Repeat the runs inside a call that a recording answers."""
        if top := self._run_of.get(use):
            self.add_inside(top, stored, "recording")

    def add_inside(self, top: Run, stored: Sequence[Json], by: StandIn | None = None) -> None:
        """Note the runs that `stored_inside` gave."""
        outers = [top]
        for one in stored:
            if not (depth := one.get("depth", 1)):
                top.aliases.append(one["name"])
                continue
            del outers[depth:]
            given = one.get("arguments", {})
            run = Run(one["name"], given, one.get("call_id", ""), one.get("is_function", False))
            run.given, run.aliases = given, list(one.get("aliases", ()))
            run.ending, run.result = one.get("ending", "returned"), one.get("result", NO_RESULT)
            run.before_pause = one.get("before_pause", "")
            run.answered_by = "mock" if one.get("mocked") else by
            run.outer, run.after, run.is_agents = outers[-1], top.after, top.is_agents
            outers.append(run)
            self.add(run)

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
        copy._runs, copy.reach, copy.changes = list(self._runs), dict(self.reach), self.changes
        copy.hidden_calls, copy.redact = list(self.hidden_calls), self.redact
        copy.is_in_order, copy.unlisted = self.is_in_order, set(self.unlisted)
        return copy


def _note_seen(use: ToolUse, *, counts_by_itself: bool) -> None:
    """Tell a call how the first trace counts it, and watch what it does in case it pauses."""
    if use.counts_by_itself is not None:
        return
    use.counts_by_itself, outer = counts_by_itself, use.outer
    while counts_by_itself and outer:
        outer.inner_tools += 1
        outer = None if outer.counts_by_itself else outer.outer
    if can_pause() and not use.mcp:
        use.around.append(_watching_for_a_pause(use))


@contextmanager
def _watching_for_a_pause(use: ToolUse) -> Iterator[None]:
    if use.answer:
        yield
        return
    from agentic_test.trace.pauses import watching_for_a_pause  # A replay does not need it.

    with watching_for_a_pause(use):
        yield


def _as_stored(run: Run, depth: int) -> Json:
    stored = {"name": run.name, "depth": depth, "arguments": run.given, "ending": run.ending}
    if run.result is not NO_RESULT:
        stored["result"] = _plain(run.result)
    more = {
        "aliases": [name for name in dict.fromkeys(run.aliases) if name != run.name],
        "before_pause": run.before_pause,
        "call_id": run.call_id,
        "is_function": run.is_function,
        "mocked": run.answered_by == "mock",
    }
    return stored | {key: value for key, value in more.items() if value}


class ToolWitness(ToolHandler):
    """A handler that keeps a trace's `tool_log`."""

    tool_log: ToolLog

    def handle_tool(self, use: ToolUse) -> None:
        """Note that a tool is called."""
        self.tool_log.note_use(use)

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Note which tools we would see run."""
        self.tool_log.note_tools(names, reach)

    def refuse_tool(self, use: ToolUse, *, late: bool) -> Exception | None:
        """The run may have been this trace's, which so cannot say that the tool did not run."""
        if not late:
            self.tool_log.note_tools([use.name], "unreachable")
        return None
