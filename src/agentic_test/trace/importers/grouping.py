"""Sort the spans of an export into conversations, in which each model call counts once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from agentic_test.dialects.conversation import Reply
from agentic_test.dialects.json_access import Json, text
from agentic_test.trace.importers.calls import Conversation, LoggedCall, conversation_of
from agentic_test.trace.importers.exports import Event, Span
from agentic_test.trace.importers.messages import LoggedMessage
from agentic_test.trace.importers.replies import combined, fuller_usage, is_same_ask, said_in
from agentic_test.trace.importers.spans import History, is_generation, read_call
from agentic_test.trace.importers.tool_runs import ToolRun, account_for_tools, read_tool_run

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
            ours.received, theirs.received = theirs.received, ours.received
            ours.sent, ours.missing_content, ours.is_partial = (
                theirs.sent,
                theirs.missing_content,
                theirs.is_partial,
            )
            self.span = self.span._replace(trace_id=other.span.trace_id)
        ours.received = combined(ours.received, theirs.received)
        ours.usage = fuller_usage(ours.usage, theirs.usage)
        if theirs.unreadable:
            ours.unreadable, ours.is_partial = theirs.unreadable, True
        for name in ("model", "tools", "reply_id", "url", "service_tier", "finish_reason"):
            if not getattr(ours, name):
                setattr(ours, name, getattr(theirs, name))


def _completeness(call: LoggedCall) -> tuple[bool, ...]:
    return (
        call.received is not None,
        not call.is_partial,
        call.sent is not None,
        not call.missing_content,
    )


def _fingerprint(messages: Sequence[Json]) -> int:
    """Equal for histories with the same turns, whatever their system prompt and tool results.

    Instrumentations split a turn into messages as they like, and may leave out the ids of calls.
    """
    turns: list[list[str]] = []
    before = None
    for message in messages:
        if (role := message["role"]) in ("user", "assistant"):
            if role != before:
                turns.append([role, ""])
            turns[-1][1] += "".join(message["content"].split())
            for call in message.get("tool_calls", ()):
                turns[-1].append(text(call, "function", "name"))
        before = role
    return hash(tuple(map(tuple, turns)))


def _as_history(reply: Reply) -> list[Json]:
    message = LoggedMessage("assistant", [reply.text], [reply.commentary], asks=list(reply.asks))
    return message.as_history()


def _are_alike(one: Reply, other: Reply) -> bool:
    """Some instrumentations leave out the tools that a provider ran."""
    ours, theirs = ([ask for ask in r.asks if not ask.by_provider] for r in (one, other))
    same_calls = len(ours) == len(theirs) and all(map(is_same_ask, ours, theirs))
    return same_calls and said_in(one) == said_in(other)


def _may_be_one_call(one: LoggedCall, other: LoggedCall) -> bool:
    if one.error != other.error:
        return False
    compared = []
    if one.sent and other.sent:
        compared.append(_fingerprint(one.sent) == _fingerprint(other.sent))
    if one.received and other.received:
        compared.append(_are_alike(one.received, other.received))
    if one.reply_id and other.reply_id:
        return one.reply_id == other.reply_id and (any(compared) or not compared)
    return all(compared) and bool(compared or (one.usage and one.usage == other.usage))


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
            if answered:
                _take_over(outer, answered)
            for failed in (r for r in calls if r.call.error is not None):
                if answered:  # A retry got past it.
                    failed.call.error = ""
    return [report for report in reports if report not in wrappers]


def _take_over(outer: _Report, inner: Sequence[_Report]) -> None:
    """Give the calls inside a span what only that span knows."""
    first, *others = inner
    if all(first.scopes.isdisjoint(one.scopes) and _are_twins(first, one) for one in others):
        first.absorb(outer)
        return
    last, replies = inner[-1].call, [one.call.received for one in inner if one.call.received]
    if outer.call.unreadable:
        last.unreadable, last.is_partial = outer.call.unreadable, True
    if last.received and (whole := outer.call.received):
        asked = {ask.name for reply in replies for ask in reply.asks}
        rest = Reply(asks=tuple(ask for ask in whole.asks if ask.name not in asked))
        if said_in(whole) not in "".join(map(said_in, replies)):
            rest = replace(whole, asks=rest.asks)
        last.received = combined(last.received, rest)


def _contradicts(outer: LoggedCall, inner: LoggedCall) -> bool:
    """Whether two replies have different tool calls, so that neither can stand for the other."""
    if not outer.asks:
        return False
    outside, inside = ({a.name for a in call.asks if not a.by_provider} for call in (outer, inner))
    return bool(outer.received and inner.received) and not outside <= inside


def _distinct(reports: Sequence[_Report]) -> list[_Report]:
    """Two instrumentations may also report a call side by side, at the same time."""
    in_order = sorted(reports, key=lambda report: report.span.start)
    if not reports or set.intersection(*[report.scopes for report in reports]):
        return in_order  # One instrumentation saw them all, and it reports no call twice.
    kept: list[_Report] = []
    for report in in_order:
        at_once = (r for r in kept[-_MAX_AT_ONCE:] if r.span.end >= report.span.start)
        others = (r for r in at_once if r.scopes.isdisjoint(report.scopes))
        if twin := next((r for r in others if _are_twins(r, report)), None):
            twin.absorb(report)
        else:
            kept.append(report)
    return kept


class Export:
    """Collects the spans of a file. It keeps only what is needed of those that are not calls."""

    def __init__(self) -> None:
        self.spans = 0
        self._calls: dict[SpanKey, Span] = {}
        self._events: dict[SpanKey, list[Event]] = defaultdict(list)
        self._tool_runs: dict[str, list[ToolRun]] = defaultdict(list)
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
            if is_generation(item):
                self._calls[key] = item
            elif run := read_tool_run(item):
                self._tool_runs[item.trace_id].append(run)

    def _reports(self) -> list[_Report]:
        by_trace: dict[str, list[SpanKey]] = defaultdict(list)
        for key in self._calls:
            by_trace[key[0]].append(key)
        reports: list[_Report] = []
        for keys in by_trace.values():
            history: History = {}
            of_trace = []
            for key in keys:
                span = self._calls.pop(key)
                call = read_call(span, self._events.pop(key, ()), history)
                span.attributes.clear()  # They are most of the memory.
                of_trace.append(_Report(span, call, {span.scope}))
            reports += _distinct(_without_wrappers(of_trace, self._parents))
        return _distinct(reports)

    def conversations(self) -> Iterator[Conversation]:
        """A trace belongs to the conversation that it names, or whose history it continues."""
        groups: dict[str, list[tuple[int, LoggedCall]]] = defaultdict(list)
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
            groups[name := name_of[trace_id]].append((report.span.start, call))
            asked_in |= {ask.id: name for ask in call.asks if ask.id}
            if call.sent and call.received and trace_id not in self._conversation_ids:
                latest[name] = _fingerprint([*call.sent, *_as_history(call.received)])
                open_ends[latest[name]].append(name)
        runs: dict[str | None, list[ToolRun]] = defaultdict(list)
        for trace_id, of_trace in self._tool_runs.items():
            runs[name_of.get(trace_id)] += of_trace
        for name, calls in groups.items():
            account_for_tools(calls, runs[name])
            yield conversation_of(name, [call for _, call in calls])
