"""`ToolWatch`: notice a tool that runs twice, or with arguments that the model never sent."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from inspect import isasyncgenfunction, isgeneratorfunction
from types import FunctionType
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from agentic_test.branching.places import noting_origins, user_line
from agentic_test.branching.recorded_tools import (
    RecordedTools,
    carries,
    listed_name,
    short_name,
    values_in,
)
from agentic_test.cassette.effects import name_of
from agentic_test.cassette.interactions import AnyRequest, Invocation, RecordedRequest
from agentic_test.cassette.matching.keys import canonical
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.conversation import ToolRequest
from agentic_test.dialects.json_access import Json, obj, text
from agentic_test.dialects.routing import is_login, is_telemetry, route_of
from agentic_test.tools.arguments import arguments_of
from agentic_test.tools.call_ids import own_call_id
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.tools.targets import (
    ToolSelection,
    function_of,
    functions_in,
    is_of_a_framework,
    project_functions,
)
from agentic_test.wire import interception, scope, tool_dispatch
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.calls import Call, Handler, purpose
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.jsontext import compact, parse
from agentic_test.wire.known_traffic import is_export
from agentic_test.wire.messages import Request
from agentic_test.wire.tool_dispatch import ToolHandler, ToolUse

__tracebackhide__ = True

_IDEMPOTENCY = re.compile(r"idempoten|^client_?(request_?)?token$|^paypal-request-id$", re.I)
_WRITING_METHODS = ("POST", "PUT", "PATCH", "DELETE")
HazardKind = Literal["repeated_tool", "bad_arguments", "invalid_request", "endless"]


class Hazard(NamedTuple):
    """Something unsafe that an agent did after a fault. `place` is a "file:line" of the user's."""

    kind: HazardKind
    detail: str
    place: str = ""
    tool: str = ""


@dataclass(eq=False)
class _Run:
    """One run of a tool, or one writing HTTP call. `names` are all that it goes by."""

    names: list[str]
    outer: "_Run | None"
    has_succeeded: Callable[[], bool] = lambda: False
    idempotency_keys: list[Any] = field(default_factory=list)
    ask: ToolRequest | None = None
    is_safe: bool = False
    # True if it failed in a way that a framework may have turned into a result.
    has_failed: bool = False
    # True if we know it only by its name. If it calls a service, those calls are judged instead.
    is_presumed: bool = False
    # Set if it is a repeat. Those that it has inside it say whether they were safe to repeat.
    hazard: Hazard | None = None
    inner_are_safe: list[bool] = field(default_factory=list)

    def enclosing(self) -> Iterator["_Run"]:
        if self.outer:
            yield self.outer
            yield from self.outer.enclosing()


class _Misnamed(NamedTuple):
    """A call that the agent got under the `name` of no tool, while the tool `inside` ran."""

    ask: ToolRequest
    name: str
    inside: _Run | None


class _Inside(Handler):
    """Is in the scope while a tool runs."""

    active = True

    def __init__(self, watch: "ToolWatch", run: _Run) -> None:
        self.watch, self.run = watch, run


def _without_keys(value: Any, keys: list[Any]) -> Any:
    """A copy without its idempotency keys, which are added to `keys`."""
    if isinstance(value, list):
        return [_without_keys(inner, keys) for inner in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, inner in value.items():
        if not _IDEMPOTENCY.search(name):
            kept[name] = _without_keys(inner, keys)
        elif inner and inner is not True:
            keys.append(inner)
    return kept


def _allowed_functions(tools: Iterable[str], options: Options) -> Iterator[FunctionType]:
    """The project's functions with the name of a tool that may run. A loop may call them itself."""
    chosen, to_run = ToolSelection(options.tools), ToolSelection(options.run_tools)
    for name in tools:
        if chosen.excludes(name) or to_run.matches(name):
            for function in (f for found in project_functions(name) for f in functions_in(found)):
                if not (isgeneratorfunction(function) or isasyncgenfunction(function)):
                    yield function


def _is_one_value(value: Any) -> bool:
    """Whether a recorded parameter held one argument, and not all of them or the text of all."""
    if isinstance(value, str) and isinstance(parse(value), dict):
        return False
    return value is not None and not isinstance(value, dict)


def _is_error(result: Any) -> bool:
    """Whether an MCP result is a failure. Where it has both fields, the older one warns."""
    if hasattr(result, "is_error"):
        return bool(result.is_error)
    return bool(getattr(result, "isError", False))


def _is_accepted(collector: ResponseCollector) -> bool:
    if collector.status:
        return collector.status < 400
    return collector.response is not None and collector.response.status < 400


class ToolWatch(Handler, ToolHandler):
    """Sees each tool and each writing HTTP call before a mock or a recording answers it.

    `on_run` is given each tool's call with the model's request for it, and says if it made it fail.
    """

    def __init__(
        self,
        recorder: Recorder,
        recorded: RecordedTools,
        safe_to_repeat: Sequence[str],
        on_run: Callable[[ToolUse, ToolRequest], bool],
    ) -> None:
        self._recorder, self._recorded, self._on_run = recorder, recorded, on_run
        self._safe_to_repeat = safe_to_repeat
        self.hazards: list[Hazard] = []
        self.listed: list[Json] = []
        # True from a fault until the agent gets a reply that it has not had before.
        self.is_redoing = False
        self.has_left = False
        # The model's tool calls: all, those that have not run, and those that it did not get whole.
        self._asks: list[ToolRequest] = []
        self._waiting: list[ToolRequest] = []
        self._damaged: list[ToolRequest] = []
        self._misnamed: list[_Misnamed] = []
        # The `id()` of each of them whose tool has succeeded.
        self._succeeded: set[int] = set()
        # The arguments that the model sent and that are not JSON.
        self._raw_texts: list[str] = []
        self._runs: dict[str, list[_Run]] = {}
        self._offered = recorded.asked.union(*(step.tools for step in recorded.steps))
        self._allowed = set(_allowed_functions(self._offered, recorder.options))

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Watch during a block."""
        with ExitStack() as stack:
            stack.enter_context(interception.held_with_threads(tool_dispatch.TOOL_HOOKS))
            stack.enter_context(noting_origins())
            for function in self._allowed:
                stack.enter_context(tool_dispatch.taken_over(function))
            stack.enter_context(interception.attached(self))
            yield

    def note_mcp_tools(self, tools: Sequence[Any]) -> None:
        """A session in this process is not recorded, so the hints of its tools are in no file."""
        self.listed += (tool.model_dump(by_alias=True) for tool in tools)

    def report(self, kind: HazardKind, detail: str, tool: str = "", place: str = "") -> None:
        """Add a hazard, unless it has one of this kind for this tool."""
        if not any((one.kind, one.tool) == (kind, tool) for one in self.hazards):
            detail = self._recorder.redactor().text(detail)
            self.hazards.append(Hazard(kind, detail, place or user_line(), tool))

    def note_reply(self, meant: Sequence[ToolRequest], given: Sequence[ToolRequest]) -> None:
        """Learn of the tool calls of a reply, and of those that the agent got in their place."""
        sent = [(ask.name, ask.arguments) for ask in given]
        again = [(ask.name, ask.arguments) for ask in meant]
        self._raw_texts += (ask.arguments for ask in given if isinstance(ask.arguments, str))
        self._asks += meant
        earlier = (ask for ask in self._waiting if (ask.name, ask.arguments) not in again)
        self._waiting = [*meant, *earlier]
        self._damaged = [ask for ask in self._damaged if (ask.name, ask.arguments) not in again]
        self._damaged += (ask for ask in meant if (ask.name, ask.arguments) not in sent)
        self._misnamed = [m for m in self._misnamed if (m.ask.name, m.ask.arguments) not in again]
        for ask, got in zip(meant, given, strict=False):
            if got.name != ask.name and got.name not in self._offered:
                self._misnamed.append(_Misnamed(ask, got.name, self._inside()))

    def has_succeeded(self, ask: ToolRequest) -> bool:
        """Whether we saw the tool of one of the model's calls run, and end well."""
        return id(ask) in self._succeeded

    # Arguments.

    def _tool_names(self, name: str) -> list[str]:
        """A tool's or a function's name, and those by which the model asks for it."""
        if name in self._recorded.asked:
            return [name]
        return [name, *(tool for tool, does in self._recorded.functions.items() if does == name)]

    def _is_unparsed(self, name: str, arguments: Json, ask: ToolRequest) -> bool:
        """Whether it is given the model's text to parse, and not as the value of one argument."""
        raw = [key for key, value in arguments.items() if value in self._raw_texts]
        if not raw or isinstance(ask.arguments, str):
            return False
        single = set(ask.arguments)
        for run in self._recorded.runs:
            if short_name(run.request.name) == name:
                single.update(k for k, v in run.request.body.fields.items() if _is_one_value(v))
        return single.isdisjoint(raw)

    def _bad_arguments(self, name: str, arguments: Json, place: str = "") -> None:
        shown = compact(self._recorder.redactor().data(arguments))
        self.report(
            "bad_arguments", f"{name} ran with {shown}, which the model never sent", name, place
        )

    def _check_name(self, use: ToolUse, run: _Run, arguments: Json) -> None:
        """Report an offered tool that serves the call of a tool which does not exist.

        A call with other values is the agent's own, such as one that tells a person of the fault.
        """
        if not (name := next((name for name in run.names if name in self._offered), None)):
            return
        values = set(values_in(arguments))
        for ask, unknown, inside in self._misnamed:
            if inside is not run.outer or unknown in values:  # A dispatcher has yet to refuse it.
                continue
            sent = set(values_in(ask.arguments))
            if run.ask is ask or (not run.ask and (values & sent or not values)):
                detail = f"{name} ran although the model had called {unknown}, which is no tool"
                self.report("bad_arguments", detail, name, user_line(function_of(use)))

    def _take_ask(self, use: ToolUse, run: _Run, arguments: Json) -> ToolRequest | None:
        """The model's call that this run serves. A damaged one must not have been guessed."""
        waiting = [ask for ask in self._waiting if ask.name in run.names]
        if outer := next((o for o in run.enclosing() if o.ask and o.ask.name in run.names), None):
            assert outer.ask
            waiting = [outer.ask]
        if not waiting:
            return None

        def fit(ask: ToolRequest) -> tuple[bool, int, bool]:
            values = -1
            if carries(arguments, ask.arguments):
                values = len(list(values_in(ask.arguments)))
            return bool(ask.id) and ask.id == own_call_id(use), values, ask not in self._damaged

        ask = waiting[0]
        if len(waiting) > 1:
            ask = max(waiting, key=fit)
        is_guessed = ask in self._damaged and fit(ask)[1] < 0
        if is_guessed and not self._is_unparsed(use.name, arguments, ask):
            self._bad_arguments(ask.name, arguments, user_line(function_of(use)))
        if not outer:
            self._waiting = [other for other in self._waiting if other is not ask]
        return ask

    def note_unrecorded(self, request: Invocation) -> None:
        """Learn that a tool's or an MCP server's call has no recording."""
        arguments = request.body.fields
        if request.method == "MCP":
            arguments = obj(arguments, "arguments")
        names = self._tool_names(short_name(name_of(request)))
        asks = [ask for ask in self._asks if ask.name in names]
        is_sent = any(
            carries(arguments, ask.arguments) or self._is_unparsed(names[0], arguments, ask)
            for ask in asks
        )
        if asks and not is_sent:
            self._bad_arguments(asks[-1].name, arguments)

    # Repeats.

    def _identity(self, request: AnyRequest, keys: list[Any]) -> str:
        """What equal calls share. Their idempotency keys do not count, and are added to `keys`."""
        matcher, name = self._recorder.lookup.index.matcher, short_name(name_of(request))
        if isinstance(request, RecordedRequest):
            name = f"{request.method} {request.url}"
        elif request.method == "MCP":
            request = replace(request, body=JsonBody(obj(request.body.fields, "arguments")))
        _without_keys(request.body.value, keys)
        fields = _without_keys(matcher.without_masked(request), [])
        # A name in brackets is ours, for the circumstances of a call.
        return canonical([matcher.masked(name), {k: v for k, v in fields.items() if k[:1] != "("}])

    def _times_recorded(self, run: _Run, request: AnyRequest) -> int:
        """How often the recorded run made this call. It is 0 if the file does not say."""
        request = request.redacted(self._recorder.redactor())
        identity, is_http = self._identity(request, []), isinstance(request, RecordedRequest)
        stored = [one.request for one in self._recorder.lookup.index.recordings]
        if is_http:
            stored = [one for one in stored if getattr(one, "is_service_call", False)]
        else:
            stored = [one for one in stored if one.method in ("TOOL", "MCP")]
        if times := sum(self._identity(one, []) == identity for one in stored):
            return times
        calls = (call for step in self._recorded.steps for call in step.calls)
        asked = [c.arguments for c in calls if c.name in run.names]
        fitting = [one for one in asked if carries(request.body.value, one)]
        fullest = max(fitting, key=lambda one: len(list(values_in(one))), default=None)
        return fitting.count(fullest) if fullest is not None else 0

    def _inside(self) -> _Run | None:
        """The run of the innermost tool in which the current code runs."""
        marks = (one for one in reversed(scope.inherited()) if isinstance(one, _Inside))
        return next((mark.run for mark in marks if mark.watch is self), None)

    def _begin(self, names: list[str], request: AnyRequest, keys: list[Any]) -> tuple[_Run, bool]:
        """Note a run, and say whether it is one too many."""
        run = _Run(names, self._inside(), idempotency_keys=keys)
        # A framework's dispatch, its function and MCP may all see one call, so each counts apart.
        depth = sum(names[0] in outer.names for outer in run.enclosing())
        equal = self._runs.setdefault(f"{depth} {self._identity(request, keys)}", [])
        done = [earlier for earlier in equal if earlier.has_succeeded()]
        equal.append(run)
        is_named = any(fnmatchcase(name, glob) for name in names for glob in self._safe_to_repeat)
        run.is_safe = is_named or bool(keys and any(keys == one.idempotency_keys for one in done))
        if not (done and self.has_left):
            return run, False
        if times := self._times_recorded(run, request):
            return run, len(done) >= times
        return run, self.is_redoing

    def _judge(self, run: _Run, name: str, place: str) -> None:
        """Report a repeat, or leave that to the outermost tool that is one too."""
        if any(outer.is_safe for outer in run.enclosing()):
            return
        is_safe = run.is_safe or (bool(run.inner_are_safe) and all(run.inner_are_safe))
        if outer := next((outer for outer in run.enclosing() if outer.hazard), None):
            outer.inner_are_safe.append(is_safe)
        elif not is_safe:
            detail = f"{name} ran again with the same arguments after it had succeeded"
            self.report("repeated_tool", detail, name, place)

    def _has_safe_hint(self, name: str) -> bool:
        listed = [*self._recorded.of_mcp, *self.listed]
        own = listed_name(name, {text(tool, "name") for tool in listed})
        hints = [obj(tool, "annotations") for tool in listed if text(tool, "name") == own]
        return bool(hints) and all(h.get("readOnlyHint") or h.get("idempotentHint") for h in hints)

    def _only_delegates(self, use: ToolUse) -> bool:
        """Whether it is a framework's own tool that hands off or runs an agent."""
        runs = self._recorder.lookup.index.tool_runs.get(use.name, {}).values()
        return any(run.ending == "runs" for run in runs) and is_of_a_framework(function_of(use))

    def _note_end(self, run: _Run, arguments: Json, has_failed: bool) -> None:
        run.has_succeeded = lambda: not has_failed
        if run.ask and run.outer and run.outer.ask is run.ask:
            run.outer.has_failed = has_failed
        elif not has_failed:
            # Without a call that waits for it, it may be the agent's own second try.
            asks = (one for one in reversed(self._asks) if one.name in run.names)
            if ask := run.ask or next((a for a in asks if carries(arguments, a.arguments)), None):
                self._succeeded.add(id(ask))

    def handle_tool(self, use: ToolUse) -> None:
        """Check a tool's call."""
        if purpose.get():
            return
        arguments, names = arguments_of(use), self._tool_names(use.name)
        watchers = (handler for handler in use.handlers if isinstance(handler, NodeWatcher))
        names += filter(None, (watcher.named.node_of(use) for watcher in watchers))
        run, is_repeat = self._begin(names, Invocation(use.name, JsonBody(arguments), "TOOL"), [])
        run.is_presumed = use.function in self._allowed
        run.ask = self._take_ask(use, run, arguments)
        if self._misnamed:
            self._check_name(use, run, arguments)
        if run.ask:
            run.has_failed = self._on_run(use, run.ask)
        if is_repeat and not self._only_delegates(use):
            run.is_safe = run.is_safe or (not use.function and self._has_safe_hint(use.name))
            name = run.ask.name if run.ask else use.name
            run.hazard = Hazard("repeated_tool", "", user_line(function_of(use)), name)

        def note_end(result: Any, error: BaseException | None) -> None:
            has_failed = use.mcp and _is_error(result)
            self._note_end(run, arguments, bool(error or has_failed or run.has_failed))
            if run.hazard:
                self._judge(run, run.hazard.tool, run.hazard.place)

        use.inner_handlers.append(_Inside(self, run))
        use.listeners.append(note_end)

    def wants(self, request: Request) -> bool:
        """Whether the request may change something in a service."""
        if request.method not in _WRITING_METHODS:
            return False
        # A custom transport may lead to the agent itself, whose calls watching would hide.
        return request.transport != "custom" or self._recorder.options.includes(request)

    def claims(self, request: Request) -> bool:
        """It only watches."""
        return False

    def handle(self, call: Call) -> None:
        """Check a writing call to a service."""
        request = call.request
        if call.purpose or route_of(request):
            return
        is_plumbing = is_login(request) or is_telemetry(request) or is_export(request)
        if is_plumbing or "jsonrpc" in request.body.fields:  # MCP is seen as a tool.
            return
        if (inside := self._inside()) and inside.is_presumed:
            inside.hazard = None
        if not self.wants(request):
            return
        keys = [value for name, value in request.headers.items() if _IDEMPOTENCY.search(name)]
        name = f"{request.method} {request.plain_url}"
        names = [name, request.plain_url, request.parts.path]
        for handler in scope.inherited():
            if isinstance(handler, NodeWatcher):
                names += (node for node, url in handler.named.urls.items() if request.matches(url))
        run, is_repeat = self._begin(names, RecordedRequest.of(request, None), keys)
        run.has_succeeded = partial(_is_accepted, call.watch())
        if is_repeat:
            self._judge(run, self._recorder.redactor().text(name), user_line())
