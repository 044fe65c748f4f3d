"""`CallLog`: the calls of one run of a cassette, and what became of each."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from agentic_test.cassette.interactions import (
    AnyRequest,
    HttpExchange,
    Interaction,
    RecordedRequest,
    ToolRun,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.ordering import ConcurrencyTracker, Timing
from agentic_test.dialects.failures import outage, response_of
from agentic_test.errors import CassetteError
from agentic_test.project.run_stats import CassetteStats, Miss
from agentic_test.redaction.lazy import LazyRedactor
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import StreamBody
from agentic_test.wire.collector import CallProgress, ResponseCollector
from agentic_test.wire.scope import current_strand
from agentic_test.wire.strands import Strand
from agentic_test.wire.tool_dispatch import ToolScope, tool_scopes

# A cassette that only replays never sorts its calls, so it does not time them.
_UNTIMED = Timing(0, by_opener=True)
# Providers report tokens in the first or the last events of a stream, so only these are read.
_EVENTS_AT_EACH_END = 4


class Lost(NamedTuple):
    """The call has no result that can be stored. `reason` completes "a call ended in ..."."""

    reason: str
    # False if the caller left, and the provider did nothing wrong.
    failed: bool = True


class Place(NamedTuple):
    """Where in a run a call is made: by which strand, and after which of its calls."""

    strand: Strand
    previous: "CallRecord | None"
    branch: tuple[int, ...]


class CallRecord(Struct, eq=False):
    """One call that a recorder has replayed or has let go live.

    `request` is already redacted. `recording` is the interaction that answered the call, or None
    if it went live. The result of a live HTTP call arrives in `progress`, which is then a
    `ResponseCollector`. The result of any other live call is given to `complete`.
    """

    request: AnyRequest
    purpose: str
    timing: Timing
    progress: CallProgress
    recording: Interaction | None
    place: Place
    # The tools inside which it was made, and whether it belongs in the shared cassette.
    tool_scopes: Sequence[ToolScope] = ()
    is_shared: bool = False
    # True if its `recording` was paid for by a run that could not save it.
    is_staged: bool = False
    # For a call that went live although it has a recording: that recording.
    earlier: Interaction | None = None
    # True if its work is done in this run, although it has a `recording`.
    really_runs: bool = False
    # The request before redaction, if that changed it. A tool call may need a value from it.
    sent: AnyRequest | None = None
    # For a tool: what to store as `ToolRun.after`.
    after: str = ""
    # For an HTTP call: where it was sent, without its query. It is never stored.
    url: str = ""
    _result: Interaction | None = None

    def __repr__(self) -> str:
        return "<CallRecord>"  # Some of its fields are not redacted.

    @property
    def is_inside_recorded_tool(self) -> bool:
        """Whether it was made by a tool that is replayed whole, so that replay will not make it."""
        return any(tool_scope.hides_inner_calls for tool_scope in self.tool_scopes)

    @property
    def replayed(self) -> bool:
        """Whether a recording answered the call."""
        return self.recording is not None

    @property
    def is_new(self) -> bool:
        """Whether its answer is one that no cassette holds yet."""
        return self.recording is None or self.is_staged

    def discard_recording(self) -> None:
        """Make the call live after all, because its recording has turned out not to apply."""
        self.recording, self.progress = None, CallProgress()

    def complete(self, result: Interaction) -> None:
        """Give a live call that is not HTTP its result."""
        self._result = result
        self.progress.end("whole")

    def outcome(self) -> Interaction | Lost:
        """The call with its result so far. The result of a live call is not yet redacted."""
        if known := self.recording or self._result:
            return replace(known, request=self.request, purpose=self.purpose)
        request, progress = self.request, self.progress
        if isinstance(request, RecordedRequest) and isinstance(progress, ResponseCollector):
            response = response_of(progress, request.route.dialect)
            if response and (failure := outage(response, is_service_call=request.is_service_call)):
                return Lost(failure)
            if response and self.url and not request.is_service_call:
                from agentic_test.trace.cost import provider_at

                served_by = provider_at(self.url)
                return HttpExchange(request, response, self.purpose, served_by=served_by)
            if response:
                return HttpExchange(request, response, self.purpose)
        return Lost(
            progress.error or "no answer before the caller left", failed=bool(progress.error)
        )

    @property
    def has_ended(self) -> bool:
        """Whether the call is over, with a result, part of a stream or a failure."""
        if isinstance(self.progress, ResponseCollector) and self.progress.ending == "abandoned":
            return self.progress.response is not None or self.progress.error != ""
        return self.progress.ending in ("whole", "failed")


# Calls, each with the redacted interaction that is stored for it.
AnsweredCalls = Sequence[tuple[CallRecord, Interaction]]


class _Counted(NamedTuple):
    """How many of some `calls` have been `read`, and how many of those a trace would show."""

    calls: list[CallRecord]
    read: int = 0
    observed: int = 0


class CallLog:
    """Keeps a `CallRecord` for each call, and redacts each result once, when it is first needed."""

    def __init__(self, redactor: LazyRedactor, lock: threading.RLock, *, timed: bool) -> None:
        self._redactor, self._lock = redactor, lock
        self._tracker = ConcurrencyTracker() if timed else None
        self._calls: list[CallRecord] = []
        self._counted = _Counted(self._calls)
        self._by_start: dict[int, CallRecord] = {}
        self._finished: dict[CallRecord, Interaction] = {}
        self._observed: dict[CallRecord, ObservedCall] = {}

    def add(
        self,
        request: AnyRequest,
        purpose: str,
        progress: CallProgress,
        recording: Interaction | None,
    ) -> CallRecord:
        """Note a call that starts now. `request` is already redacted."""
        timing = self._tracker.timing() if self._tracker else _UNTIMED
        call = CallRecord(request, purpose, timing, progress, recording, self.place())
        call.place.strand.note_call(progress.started)
        self._by_start[progress.started] = call
        if self._tracker:
            call.tool_scopes = tool_scopes()
        self._calls.append(call)
        return call

    def place(self) -> Place:
        """The place of a call that would start now."""
        strand = current_strand()
        return Place(strand, self._by_start.get(strand.last_call), strand.branch)

    @property
    def calls(self) -> list[CallRecord]:
        """The calls, in the order in which they began."""
        return list(self._calls)

    def keep(self, interaction: Interaction, index: RecordingIndex) -> None:
        """Add an interaction that this run did not need, unless the run has an equal one."""
        request = interaction.request.redacted(self._redactor())
        key = index.matcher.key(request)
        made = (call.request for call in self.calls if not call.is_inside_recorded_tool)
        if key not in map(index.matcher.key, made):
            number = index.take(key)
            recording = None if number is None else index.recordings[number]
            call = self.add(request, "", CallProgress(), recording)
            call.tool_scopes = ()
            call.complete(interaction)

    @contextmanager
    def without(self, calls: Sequence[CallRecord]) -> Iterator[None]:
        """Forget some calls. If the block raises, they return and its own calls are forgotten."""
        earlier = self.calls
        self._calls = [call for call in earlier if call not in calls]
        try:
            yield
        except Exception:
            self._calls = earlier
            raise

    def drop_unfinished(self) -> None:
        """Forget the calls that are under way or were cancelled before any response arrived."""
        with self._lock:
            self._calls = [call for call in self._calls if call.has_ended]

    def outcome(self, call: CallRecord) -> Interaction | Lost:
        """The call as it would be stored, or the reason why it cannot be."""
        if call in self._finished:
            return self._finished[call]
        ended = call.progress.ending is not None  # Read this first: the response may be arriving.
        outcome = call.outcome()
        if isinstance(outcome, Lost):
            return outcome
        if not call.replayed:
            with self._lock:
                outcome = outcome.with_redacted_result(self._redactor())
        return self._finished.setdefault(call, outcome) if ended else outcome

    def answered(self) -> list[tuple[CallRecord, Interaction]]:
        """The calls that have a result and that replay will make, each as it would be stored."""
        made = (call for call in self.calls if call.is_shared or not call.is_inside_recorded_tool)
        answered = []
        for call in made:
            outcome = self.outcome(call)
            if isinstance(outcome, ToolRun) and call.after:
                outcome = replace(outcome, after=call.after)
            if not isinstance(outcome, Lost):
                answered.append((call, outcome))
        return answered

    def lost(self, matcher: Matcher) -> list[Lost]:
        """The live calls that ended without a result, unless a retry succeeded."""
        lost: dict[Key, Lost] = {}
        for call in self.calls:
            # A tool's result may tell of its own failures, but must not rest on a provider's.
            if call.is_inside_recorded_tool and getattr(call.request, "is_service_call", True):
                continue
            if isinstance(outcome := self.outcome(call), Lost):
                lost[matcher.key(call.request)] = outcome
            elif lost:
                lost.pop(matcher.key(call.request), None)
        return list(lost.values())

    def stats(self, path: Path, error: CassetteError | None) -> CassetteStats:
        """The figures of the calls, for the summary at the end of a run."""
        outcomes = [(call, self.outcome(call)) for call in self.calls]
        answered = [(call, outcome) for call, outcome in outcomes if not isinstance(outcome, Lost)]
        replayed = [(call, outcome) for call, outcome in answered if call.replayed]
        live = [(call, outcome) for call, outcome in answered if not call.replayed]
        return CassetteStats(
            path=str(path),
            replayed=len(replayed),
            recorded=0,
            live=len(live),
            tokens_saved=self._tokens(replayed),
            tokens_spent=self._tokens(live),
            **Miss.of(error)._asdict(),
        )

    def _tokens(self, answered: AnsweredCalls) -> int:
        total = 0
        for call, outcome in answered:
            if isinstance(outcome, HttpExchange):
                # A trace may have read it already.
                observed = self._observed.get(call) or call.progress.observed
                if not (isinstance(observed, ObservedCall) and observed.response):
                    observed = _without_middle_events(outcome).observed()
                if observed.reply and observed.reply.usage:
                    total += observed.reply.usage.total_tokens
        return total

    def observed(self) -> list[ObservedCall]:
        """The agent's own HTTP calls, redacted, for a trace."""
        return list(filter(None, (self._observe(call) for call in self.calls if not call.purpose)))

    def count_observed(self) -> int:
        """The length of `observed()`. Each tool call asks, so only the new calls are read."""
        calls, (known, start, count) = self._calls, self._counted
        if known is not calls:  # Some calls have been forgotten.
            start = count = 0
        new = calls[start:]
        count += sum(isinstance(one.request, RecordedRequest) and not one.purpose for one in new)
        self._counted = _Counted(calls, start + len(new), count)
        return count

    def _observe(self, call: CallRecord) -> ObservedCall | None:
        request = call.request
        if call in self._observed or not isinstance(request, RecordedRequest):
            return self._observed.get(call)
        ended = call.progress.ending is not None
        outcome = self.outcome(call)
        response, served_by = None, ""
        if isinstance(outcome, HttpExchange) and call.progress.ending != "failed":
            response, served_by = outcome.response, outcome.served_by
        failure = None
        if isinstance(outcome, Lost) and outcome.failed and not request.is_service_call:
            failure = outcome.reason
        observed = ObservedCall(
            request.route,
            request.body,
            response,
            call.replayed,
            outage=failure,
            is_service_call=request.is_service_call,
            url=call.url,
            served_by=served_by,
            query=request.query,
        )
        return self._observed.setdefault(call, observed) if ended else observed


def _without_middle_events(exchange: HttpExchange) -> HttpExchange:
    body, keep = exchange.response.body, _EVENTS_AT_EACH_END
    if not isinstance(body, StreamBody) or len(body.events) <= 2 * keep:
        return exchange
    ends = replace(body, events=[*body.events[:keep], *body.events[-keep:]])
    return replace(exchange, response=replace(exchange.response, body=ends))
