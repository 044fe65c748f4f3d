"""Sort the spans of an export into conversations, in which each model call counts once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from agentic_test.dialects.json_access import Json, objs, text
from agentic_test.dialects.openai.chat import read_tool_requests
from agentic_test.trace.importers.calls import Conversation, LoggedCall, conversation_of
from agentic_test.trace.importers.spans import Event, Span, is_generation, read_call

SpanKey = tuple[str, str]
_MAX_DEPTH = 200
# A call's other report is looked for among this many calls that began just before it.
_MAX_AT_ONCE = 200


@dataclass(eq=False)
class _Report:
    """One model call, and the instrumentations that have reported it so far."""

    span: Span
    call: LoggedCall
    scopes: set[str]
    inner: list["_Report"] = field(default_factory=list)

    def absorb(self, other: "_Report") -> None:
        """Fill in what only the other report knows."""
        ours, theirs = self.call, other.call
        self.scopes |= other.scopes
        if _completeness(theirs) > _completeness(ours):
            ours.sent, ours.received, ours.doubt = theirs.sent, theirs.received, theirs.doubt
            self.span = self.span._replace(trace_id=other.span.trace_id)
        ours.usage, ours.model = ours.usage or theirs.usage, ours.model or theirs.model
        ours.tools, ours.reply_id = ours.tools or theirs.tools, ours.reply_id or theirs.reply_id


def _completeness(call: LoggedCall) -> tuple[bool, bool, bool]:
    return call.received is not None, call.sent is not None, not call.doubt


def _fingerprint(messages: Sequence[Json]) -> int:
    """Equal for histories with the same turns, whatever their system prompt and tool results."""
    turns = (
        (m["role"], text(m, "content"), *((a.id, a.name) for a in read_tool_requests(m)))
        for m in messages
        if m["role"] in ("user", "assistant")
    )
    return hash(tuple(turns))


def _may_be_one_call(one: LoggedCall, other: LoggedCall) -> bool:
    if one.reply_id and other.reply_id and one.reply_id != other.reply_id:
        return False
    pairs = ((one.sent, other.sent), (one.received, other.received))
    compared = [_fingerprint(a) == _fingerprint(b) for a, b in pairs if a and b]
    same_figure = (one.reply_id and other.reply_id) or (one.usage and one.usage == other.usage)
    return all(compared) and bool(compared or same_figure) and one.error == other.error


def _are_twins(first: _Report, second: _Report) -> bool:
    """Without a span above them, each report of a call starts a trace of its own."""
    one, other = first.call, second.call
    if first.span.trace_id != second.span.trace_id:
        is_inside = second.span.end <= first.span.end
        have_ids = one.reply_id and other.reply_id
        if not (have_ids or (is_inside and one.received and other.received)):
            return False
    return _may_be_one_call(one, other)


def _without_wrappers(reports: Sequence[_Report], parents: dict[SpanKey, str]) -> list[_Report]:
    """A span around other model calls reports them again, if it is not a call of its own."""
    by_id = {report.span.id: report for report in reports}
    depths: dict[_Report, int] = {}
    for report in reports:
        above, outer, depth = report.span.parent_id, None, 0
        while above and depth < _MAX_DEPTH:
            outer, depth = outer or by_id.get(above), depth + 1
            above = parents.get((report.span.trace_id, above), "")
        depths[report] = depth
        if outer and outer is not report:
            outer.inner.append(report)
    wrappers = set()
    for outer in sorted(reports, key=lambda report: -depths[report]):
        calls = [c for r in outer.inner for c in (r.inner if r in wrappers else [r])]
        answered = [r for r in calls if r.call.error is None]
        same = [r for r in answered if not _contradicts(outer.call, r.call)]
        if same or (calls and outer.call.error is not None):
            wrappers.add(outer)
            outer.inner = calls
            if len(answered) == 1:
                answered[0].absorb(outer)
            for failed in (r for r in calls if r.call.error is not None):
                if answered:  # A retry got past it.
                    failed.call.error = ""
    return [report for report in reports if report not in wrappers]


def _contradicts(outer: LoggedCall, inner: LoggedCall) -> bool:
    """Whether two replies have different tool calls, so that neither can stand for the other."""
    outside, inside = ({ask.name for ask in call.asks} for call in (outer, inner))
    return bool(outer.received and inner.received) and not outside <= inside


def _distinct(reports: Sequence[_Report]) -> list[_Report]:
    """Two instrumentations may also report a call side by side, at the same time."""
    kept: list[_Report] = []
    for report in sorted(reports, key=lambda report: report.span.start):
        at_once = (r for r in kept[-_MAX_AT_ONCE:] if r.span.end >= report.span.start)
        others = (r for r in at_once if r.scopes.isdisjoint(report.scopes))
        if twin := next((r for r in others if _are_twins(r, report)), None):
            twin.absorb(report)
        else:
            kept.append(report)
    return kept


def _note_missing_calls(calls: Sequence[LoggedCall]) -> None:
    """A request that ends in tool results shows that a call before it asked for them."""
    asked: set[str] = set()
    for call in calls:
        sent = call.sent or []
        if sent and sent[-1]["role"] == "tool" and not call.doubt:
            last = next((m for m in reversed(sent) if m["role"] == "assistant"), {})
            names = {text(c, "function", "name") for c in objs(last, "tool_calls")}
            # With a history that the provider keeps, only the result's id is in the request.
            if not (names or {text(sent[-1], "tool_call_id")}) <= asked:
                call.doubt = "the export lacks the call that asked for a tool"
        asked |= {key for ask in call.asks for key in (ask.id, ask.name)}


class Export:
    """Collects the spans of a file. It keeps only what is needed of those that are not calls."""

    def __init__(self) -> None:
        self.spans = 0
        self._calls: dict[SpanKey, Span] = {}
        self._events: dict[SpanKey, list[Event]] = defaultdict(list)
        self._parents: dict[SpanKey, str] = {}
        self._conversation_ids: dict[str, str] = {}

    def add(self, items: Iterable[Span | Event]) -> None:
        """Take a batch. A span that was exported twice counts once."""
        repeated: set[SpanKey] = set()
        for item in items:
            if isinstance(item, Event):
                key = item.trace_id, item.span_id
                if item.name.startswith("gen_ai.") and key not in repeated:
                    self._events[key].append(item)
                continue
            self.spans += 1
            key = item.trace_id, item.id or f"#{self.spans}"
            if key in self._parents and self._calls.get(key, item) == item:
                repeated.add(key)
                continue
            if key in self._calls:  # Another span with the same id is still another call.
                key = item.trace_id, f"#{self.spans}"
            self._parents[key] = item.parent_id
            attributes = item.attributes
            if id := attributes.get("gen_ai.conversation.id") or attributes.get("session.id"):
                self._conversation_ids.setdefault(item.trace_id, str(id))
            if is_generation(attributes):
                self._calls[key] = item

    def _reports(self) -> list[_Report]:
        by_trace: dict[str, list[_Report]] = defaultdict(list)
        for key, span in self._calls.items():
            call = read_call(span, self._events.get(key, ()))
            report = _Report(span._replace(attributes={}), call, {span.scope})
            by_trace[span.trace_id].append(report)
        reports: list[_Report] = []
        for of_trace in by_trace.values():
            reports += _distinct(_without_wrappers(of_trace, self._parents))
        return _distinct(reports)

    def conversations(self) -> Iterator[Conversation]:
        """A trace belongs to the conversation that it names, or whose history it continues."""
        groups: dict[str, list[LoggedCall]] = defaultdict(list)
        name_of = dict(self._conversation_ids)
        # For each history that ends in a reply: the conversations that may go on from it.
        open_ends: dict[int, list[str]] = defaultdict(list)
        latest: dict[str, int] = {}
        asked_in: dict[str, str] = {}
        for report in self._reports():
            call, trace_id = report.call, report.span.trace_id
            if trace_id not in name_of:
                sent = call.sent or []
                replies = [n for n, message in enumerate(sent) if message["role"] == "assistant"]
                end = _fingerprint(sent[: replies[-1] + 1]) if replies else 0
                waiting = open_ends.get(end, [])
                while waiting and latest[waiting[-1]] != end:
                    waiting.pop()
                name_of[trace_id] = waiting[-1] if waiting else trace_id
                if sent and not replies and (id := text(sent[-1], "tool_call_id")) in asked_in:
                    name_of[trace_id] = asked_in.pop(id)
            groups[name := name_of[trace_id]].append(call)
            asked_in |= {ask.id: name for ask in call.asks if ask.id}
            if call.sent and call.received and trace_id not in self._conversation_ids:
                latest[name] = _fingerprint([*call.sent, *call.received[:1]])
                open_ends[latest[name]].append(name)
        for name, calls in groups.items():
            _note_missing_calls(calls)
            yield conversation_of(name, calls)
