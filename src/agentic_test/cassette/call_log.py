"""`CallLog`: the calls of one run of a cassette, and what became of each."""

import threading

from agentic_test.cassette.call_record import CallRecord, Lost
from agentic_test.cassette.interactions import (
    AnyRequest,
    HttpExchange,
    Interaction,
    RecordedRequest,
)
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.timing import ConcurrencyTracker, Timing
from agentic_test.redaction.lazy import LazyRedactor
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.progress import CallProgress
from agentic_test.wire.tool_dispatch import tool_scopes

# A cassette that only replays never sorts its calls, so it does not time them.
_UNTIMED = Timing(0, by_opener=True)


class CallLog:
    """Keeps a `CallRecord` for each call, and redacts each result once, when it is first needed."""

    def __init__(self, redactor: LazyRedactor, lock: threading.RLock, *, timed: bool) -> None:
        self._redactor, self._lock = redactor, lock
        self._tracker = ConcurrencyTracker() if timed else None
        self._calls: list[CallRecord] = []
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
        call = CallRecord(request, purpose, timing, progress, recording)
        if self._tracker:
            call.tool_scopes = tool_scopes()
        self._calls.append(call)
        return call

    @property
    def calls(self) -> list[CallRecord]:
        """The calls, in the order in which they began."""
        return list(self._calls)

    def replace(self, calls: list[CallRecord]) -> None:
        """Make these the calls of the run."""
        with self._lock:
            self._calls = calls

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
        outcomes = ((call, self.outcome(call)) for call in made)
        return [(call, outcome) for call, outcome in outcomes if not isinstance(outcome, Lost)]

    def lost(self, matcher: Matcher) -> list[Lost]:
        """The live calls that ended without a result, unless a retry succeeded."""
        lost: dict[Key, Lost] = {}
        for call in self.calls:
            # A tool's result may tell of its own failures, but must not rest on a provider's.
            if call.is_inside_recorded_tool and getattr(call.request, "is_service_call", True):
                continue
            key, outcome = matcher.key(call.request), self.outcome(call)
            if isinstance(outcome, Lost):
                lost[key] = outcome
            else:
                lost.pop(key, None)
        return list(lost.values())

    def observed(self) -> list[ObservedCall]:
        """The agent's own HTTP calls, redacted, for a trace."""
        return list(filter(None, (self._observe(call) for call in self.calls if not call.purpose)))

    def _observe(self, call: CallRecord) -> ObservedCall | None:
        request = call.request
        if call in self._observed or not isinstance(request, RecordedRequest):
            return self._observed.get(call)
        ended = call.progress.ending is not None
        outcome = self.outcome(call)
        response = outcome.response if isinstance(outcome, HttpExchange) else None
        outage = (
            outcome.outage if isinstance(outcome, Lost) and not request.is_service_call else None
        )
        observed = ObservedCall(
            request.route,
            request.body,
            response,
            call.replayed,
            outage=outage,
            is_service_call=request.is_service_call,
        )
        return self._observed.setdefault(call, observed) if ended else observed
