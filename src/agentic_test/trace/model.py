"""`Trace` and `ModelCall`: model traffic, read as the steps of an agent."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from agentic_test.dialects.conversation import Message, Reply, Usage
from agentic_test.dialects.evidence import Reading, read_generation
from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.dialects.routing import UNREAD
from agentic_test.dialects.sockets import SocketDialect
from agentic_test.errors import NoPriceError
from agentic_test.trace.cost import cost_inside_tools, cost_of_answer, cost_without_reply
from agentic_test.trace.observed import ObservedCall, lasting_outage
from agentic_test.trace.plain import copied
from agentic_test.trace.tool_calls import Pairing, Placed, ToolCall, ToolLog, full_name
from agentic_test.wire.tool_dispatch import HiddenCalls


def _copy_of(message: Message) -> Message:
    if not (message.asks or message.results):
        return message
    asks = tuple(replace(ask, arguments=copied(ask.arguments)) for ask in message.asks)
    results = tuple(replace(result, value=copied(result.value)) for result in message.results)
    return replace(message, asks=asks, results=results)


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One answered generation. `usage` is None if the provider reported none.

    It hands out only copies, so editing them changes no cassette.
    """

    model: str
    text: str
    tool_calls: list[ToolCall]
    provider_tool_calls: list[ToolCall]
    usage: Usage | None
    finish_reason: str | None
    _observed: ObservedCall = field(repr=False)
    _previous: "ModelCall | None" = field(repr=False)
    _reply: Reply = field(default=Reply(), repr=False)
    # The exchange that holds the reply, if that was fetched later.
    _fetched: ObservedCall | None = field(default=None, repr=False)

    def cost(self) -> float:
        """Its cost in US dollars. Raises NoPriceError if that cannot be told."""
        if self.usage is None:
            raise NoPriceError("a model call reported no token usage")
        return cost_of_answer(self._fetched or self._observed, self.model, self.usage)

    @cached_property
    def _sent(self) -> list[Message]:
        observed = self._observed
        return list(map(_copy_of, observed.route.dialect.messages(observed.request.fields)))

    @cached_property
    def _said(self) -> Message:
        return _copy_of(Message("assistant", self._reply.text, self._reply.asks))

    def _as_history(self) -> tuple[list[Message], "ModelCall | None"]:
        """What the server keeps of this call for the next one, and the call before this one."""
        kept = [message for message in self._sent if message.role != "system"]
        return [*kept, self._said], self._previous

    @property
    def messages(self) -> list[Message]:
        """What the model was given, including the turns that the server kept for it."""
        parts, call = [self._sent], self._previous
        while call:
            history, call = ModelCall._as_history(call)
            parts.append(history)
        return [message for part in reversed(parts) for message in part]

    @property
    def commentary(self) -> str:
        """What the model wrote for the user beside a final answer, which is in `text`."""
        return self._reply.commentary

    @property
    def has_content(self) -> bool:
        """False if its text is unknown: an export lacks it, or it is speech with no transcript."""
        return not self._reply.content_missing

    @cached_property
    def request(self) -> Json:
        """The body of its request, in its dialect."""
        return copied(self._observed.request.fields)

    @property
    def requested_model(self) -> str:
        """The model that the request named. `model` is the one that answered."""
        return self._observed.requested_model

    @property
    def dialect(self) -> str:
        """The name of the call's API, such as "openai-chat"."""
        return self._observed.route.dialect.name

    @property
    def tools(self) -> list[Json]:
        """The tools that the request offered, as it described them."""
        return copied(self._observed.route.dialect.tools(self._observed.request.fields))

    @property
    def tool_schemas(self) -> dict[str, Json]:
        """The JSON Schema of each offered tool's arguments, by the tool's full name.

        The schema is empty for a tool without one.
        """
        schema_of = self._observed.route.dialect.tool_schema
        return {
            full_name(text(tool, "namespace"), str(tool["name"])): schema_of(tool)
            for tool in self.tools
        }

    @property
    def documents(self) -> list[Any]:
        """The documents that the request gave the model, apart from the text of its messages."""
        return copied(self._observed.route.dialect.documents(self._observed.request.fields))


def _readings(
    calls: Sequence[ObservedCall],
) -> Iterator[tuple[ObservedCall, Reading, ObservedCall | None]]:
    """Each call with its reading. A background generation is read when its result is fetched."""
    pending: dict[str, ObservedCall] = {}
    complete: set[str] = set()
    for call in (turn for whole in calls for turn in whole.turns):
        ids = set(call.route.operation.split("/")) if call.route.dialect is UNREAD else set()
        if call.response and call.answered and (id := next(iter(ids & pending.keys()), None)):
            started = pending[id]
            reading = read_generation(started.route, call.response)
            if reading.reply and not reading.reply.pending:
                del pending[id]
                complete.add(id)
                yield started, reading, started.with_response(call.response)
        elif call.reply and call.reply.pending:
            pending[call.reply.id] = call
            yield call, Reading(), None
        elif ids.isdisjoint(complete):  # Otherwise it only fetches a reply again.
            if call.reply and call.reply.id:
                complete.add(call.reply.id)
            yield call, call.reading, None
    for call in pending.values():
        problem = "it began in the background, and its result was not fetched"
        yield call, Reading(problem=problem), None


class _Read(NamedTuple):
    """Observed calls, the generations that were read from them, and why others were not."""

    observed: list[ObservedCall]
    calls: list[ModelCall]
    problems: list[str]
    # For each generation, the index of its observed call.
    positions: list[int]


def _asked(calls: Sequence[ModelCall]) -> Iterator[tuple[tuple[int, int], ToolCall]]:
    """Each tool call of a model, after its step and its place in that."""
    for call in calls:
        yield from (((tool.step, number), tool) for number, tool in enumerate(call.tool_calls))


def _read_calls(observed_calls: list[ObservedCall]) -> _Read:
    calls: list[ModelCall] = []
    problems: list[str] = []
    by_id: dict[str, ModelCall] = {}
    pairing, positions = Pairing(), list[int]()
    index = {turn: n for n, whole in enumerate(observed_calls) for turn in whole.turns}
    # A live session names its model once, when it opens.
    session_models: dict[tuple[str, str], str] = {}
    for observed, (reply, problem), fetched in _readings(observed_calls):
        dialect, request = observed.route.dialect, observed.request.fields
        problems += [problem] if problem else []
        session = dialect.name, observed.query
        if isinstance(dialect, SocketDialect) and observed.response:
            named = dialect.session_model(observed.response)
            session_models[session] = named or session_models.get(session, "")
        # A request that failed still shows that the tools ran; its retry shows them again.
        if pairing.open:
            pairing.collect(dialect.messages(request))
        if reply is None:
            continue
        asked, provider_ran = [], []
        for ask in reply.asks:
            tool = ToolCall(ask.name, copied(ask.arguments), id=ask.id, namespace=ask.namespace)
            tool.step = len(calls) + 1
            if ask.by_provider:
                provider_ran.append(replace(tool, ran=True, is_error=ask.is_error))
            else:
                asked.append(tool)
                pairing.expect(tool)
        call = ModelCall(
            reply.model or session_models.get(session) or observed.requested_model,
            reply.text,
            asked,
            provider_ran,
            reply.usage,
            reply.finish_reason,
            observed,
            by_id.get(dialect.continues(request)),
            reply,
            fetched,
        )
        calls.append(call)
        positions.append(index[observed])
        if reply.id:
            by_id[reply.id] = call
    return _Read(observed_calls, calls, problems, sorted(positions))


class TraceMark(NamedTuple):
    """A moment in a trace, for `Trace.since`. Each number counts what there was before it."""

    observed: int
    steps: int
    runs: int
    uses: int
    # The places of the tool calls that had their result.
    answered: frozenset[tuple[int, int]]


class Trace:
    """The model calls of a run. It grows while the run goes on, and is read on first use."""

    def __init__(
        self, source: Callable[[], Sequence[ObservedCall]] = tuple, tool_log: ToolLog | None = None
    ) -> None:
        self._source, self._tool_log = source, tool_log or ToolLog()
        # True if it was read from a file of traces, which nothing has redacted.
        self.is_imported = False
        self._changes_marked = 0
        self._last_read = _Read([], [], [], [])
        self._placed: list[Placed] = []
        # If its calls are a cassette's: redacts a JSON value in the same way as they were.
        self._redact: Callable[[Any], Any] | None = None

    def _read(self) -> _Read:
        observed_calls = list(self._source())
        if observed_calls != self._last_read.observed:
            self._last_read, self._changes_marked = _read_calls(observed_calls), -1
        if self._changes_marked != (changes := self._tool_log.changes):
            self._placed = self._place(self._last_read)
            self._changes_marked = changes
        return self._last_read

    def _place(self, read: _Read) -> list[Placed]:
        asked = [tool for _, tool in _asked(read.calls)]
        if not self._tool_log.changes:
            return [Placed(tool, -1) for tool in asked]
        from agentic_test.trace.accounting import account_for

        def is_observed(call: ToolCall) -> bool:
            following = read.calls[call.step : call.step + 1]
            return any("Observation:" in m.text for one in following for m in one.messages[-1:])

        return account_for(self._tool_log, asked, partial(bisect_left, read.positions), is_observed)

    @property
    def calls(self) -> list[ModelCall]:
        """The answered generations, in order."""
        return list(self._read().calls)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls of the application's tools in order, each once.

        They are those that a model asked for, and the other runs of watched tools.
        """
        self._read()
        return [placed.call for placed in self._placed]

    @property
    def provider_tool_calls(self) -> list[ToolCall]:
        """The tools that the provider ran itself, such as a web search."""
        return [tool_call for call in self.calls for tool_call in call.provider_tool_calls]

    @property
    def steps(self) -> int:
        """The number of answered generations."""
        return len(self.calls)

    @property
    def usage(self) -> Usage:
        """The tokens of all calls that reported any."""
        return sum((call.usage for call in self.calls if call.usage), Usage())

    def cost(self) -> float:
        """The cost of its calls in US dollars, with embeddings and images. Raises NoPriceError."""
        read = self._read()
        own = sum(map(ModelCall.cost, read.calls)) + sum(map(cost_without_reply, read.observed))
        return own + cost_inside_tools(self.hidden_calls)

    @property
    def hidden_calls(self) -> list[HiddenCalls]:
        """The cost, steps and tokens of the calls inside recorded tools, which `calls` lacks."""
        return [calls for calls in self._tool_log.hidden_calls if calls.cost or calls.steps]

    @property
    def answer(self) -> str | None:
        """The last reply without its reasoning or a framework's markup. None if it is unknown."""
        calls = self.calls
        if not (calls and (last := calls[-1]).has_content):
            return None
        from agentic_test.trace.final_answer import final_answer

        return final_answer(without_reasoning(last.text), last.tool_calls, last.messages)

    @property
    def unreadable_calls(self) -> list[str]:
        """For each generation that could not be read in full, or not be watched, the reason."""
        read = self._read()
        return read.problems + [observed.gap for observed in read.observed if observed.gap]

    @property
    def missing_evidence(self) -> str | None:
        """Why `calls` may not be all that the models did. A check that needs all cannot decide."""
        read = self._read()
        if read.problems:
            problem = read.problems[0]
            return f"a model's answer broke off or is in a format that no dialect reads: {problem}"
        if gap := next((observed.gap for observed in read.observed if observed.gap), None):
            return f"a model call could not be watched: {gap}"
        outage = lasting_outage(read.observed)
        return outage and f"a model call ended in {outage}"

    @property
    def last_call_failed(self) -> bool:
        """Whether the last request to a provider got no response, or an error."""
        seen = [one for one in self._source() if not (one.gap or one.is_service_call)]
        return any(not observed.answered for observed in seen[-1:])

    def watches(self) -> list[str]:
        """The names of the tools that we would see run, or have seen run."""
        return [name for name, reach in list(self._tool_log.reach.items()) if reach == "watched"]

    def exempt(self) -> list[str]:
        """The names of a framework's own tools that only end a turn or hand it off."""
        return [name for name, reach in list(self._tool_log.reach.items()) if reach == "exempt"]

    def unlisted(self) -> list[str]:
        """The tools that ran inside a replayed one, whose recording does not hold their calls."""
        return sorted(self._tool_log.unlisted)

    def mark(self) -> TraceMark:
        """This moment, for `since`."""
        read, log = self._read(), self._tool_log
        answered = frozenset(place for place, tool in _asked(read.calls) if tool.has_result)
        counts = len(read.observed), len(read.calls), log.count, len(log.hidden_calls)
        return TraceMark(*counts, answered)

    def since(self, mark: TraceMark, until: TraceMark | None = None) -> "Trace":
        """The model calls and the runs of tools from a moment to now or `until`. It does not grow.

        A tool call that was asked for before the moment, and ran after it, is among them. If
        nothing watches its tool, it is among them if its result came after the moment.
        """
        read, end = self._read(), until or self.mark()
        answered_then = end.answered - mark.answered
        unwatched = {id(tool) for place, tool in _asked(read.calls) if place in answered_then}
        log = self._tool_log.copy()
        log.hidden_calls = log.hidden_calls[mark.uses : end.uses]
        observed = read.observed[mark.observed : end.observed]
        part = Trace(lambda: observed, log)
        calls, problems = read.calls[mark.steps : end.steps], _read_calls(observed).problems
        part._last_read, part._changes_marked = _Read(observed, calls, problems, []), log.changes
        part._placed = [
            Placed(tool, run)
            for tool, run in self._placed
            if (tool.asked and mark.steps < tool.step <= end.steps)
            or mark.runs <= run < end.runs
            or (tool.is_unwatched and id(tool) in unwatched)
        ]
        part.is_imported, part._redact = self.is_imported, self._redact
        return part

    def snapshot(self) -> "Trace":
        """A copy that no longer grows, and that keeps no cassette or handler in memory."""
        copy = Trace(partial(tuple, list(self._source())), self._tool_log.copy())
        copy.is_imported = self.is_imported
        return copy

    def __repr__(self) -> str:
        return f"<Trace of {self.steps} steps, tools {[call.name for call in self.tool_calls]}>"


def known_cost(trace: Trace) -> float | None:
    """A trace's cost, or None if it has no call, may lack one, or cannot be priced."""
    try:
        if trace.missing_evidence or not ((cost := trace.cost()) or trace.steps):
            return None
    except NoPriceError:
        return None
    return cost
