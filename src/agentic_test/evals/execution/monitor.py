"""Watch one attempt's agent, and stop it once its time or budget is spent."""

import threading
from collections.abc import Callable
from contextlib import suppress

from agentic_test.dialects.failures import is_wrong_key, outage
from agentic_test.dialects.routing import route_of
from agentic_test.dialects.sockets import SocketDialect
from agentic_test.errors import CassetteError, NoPriceError, TrialStoppedError
from agentic_test.evals.budget import Budget
from agentic_test.evals.execution.agent_clock import AgentClock
from agentic_test.evals.retries import Retries, Throttle
from agentic_test.fakes.clock import Stopwatch
from agentic_test.redaction.values import Secrets
from agentic_test.trace.capture import Capture, PendingCall
from agentic_test.trace.cost import Bill, cost_inside_tools
from agentic_test.trace.ledger import Ledger
from agentic_test.trace.observed import ObservedCall, lasting_outage
from agentic_test.wire.calls import Call, unowned_error
from agentic_test.wire.messages import StubResponse


def _steps_of(call: PendingCall) -> int:
    """A call under way counts. One that failed does not, so a retry is free."""
    if isinstance(call.route.dialect, SocketDialect):  # Most frames of a session start no turn.
        return sum(turn.reply is not None for turn in call.observed().turns)
    return call.route.generates and (not call.collector.ending or call.observed().answered)


class AttemptMonitor(Capture, Stopwatch):
    """Captures an attempt's trace, and refuses the agent's next call once a limit is reached.

    `stopped` then says which limit it was.
    """

    encloses = True

    def __init__(
        self,
        budget: Budget,
        timeout: float | None,
        secrets: Secrets,
        cancelled: Callable[[], bool],
        exclude: tuple[str, ...],
        retries: int,
        throttle: Throttle,
        ledger: Ledger,
    ) -> None:
        super().__init__(exclude)
        self.clock = AgentClock(timeout)
        self._retries = Retries(retries, throttle, self.clock.paused)
        # The error for the first model call that may or may not have been this attempt's.
        self.uncertain: CassetteError | None = None
        # The calls of judges and simulated users.
        self._our_calls: list[PendingCall] = []
        self.stopped: str | None = None
        # Set if the run's limit on its cost refused a call, of the agent or of a judge: why.
        self.out_of_money: str | None = None
        self._ledger = ledger
        self._budget = budget
        self._secrets, self._cancelled = secrets, cancelled
        self._lock = threading.Lock()

    def time_out(self, loop_blocked: float = 0.0) -> None:
        """Stop the agent, whose time is up. `loop_blocked` is how long its loop was blocked."""
        reason = f"it timed out after {self.clock.timeout:g} seconds"
        if loop_blocked > self.clock.elapsed / 2:
            reason += (
                ", and the event loop was blocked for most of that time. All async attempts share "
                "the loop, so sync code in any of them holds up the others. Await such code, or "
                "make the agent a sync function, which gets a thread of its own"
            )
        self.timed_out, self.stopped = True, self.stopped or reason

    def skip(self, seconds: float) -> None:
        """Count time that a FakeClock skipped, and raise if it passes the timeout."""
        if self.clock.is_agents_turn:
            self.clock.add(seconds)
            if self.clock.timeout is not None and self.clock.time_left() < 0:
                self.time_out()
                raise TrialStoppedError(self.stopped)

    def handle(self, call: Call) -> StubResponse | None:
        """Refuse the call if the agent has been stopped, and otherwise watch it."""
        with self._lock:
            self._secrets.learn_from(call.request)
            if self._cancelled():
                raise TrialStoppedError("the run was interrupted")
            route = route_of(call.request)
            if route and call.request.transport != "mock":
                call.retrier = self._retries
            is_agents = route and not call.purpose
            if route and is_agents and route.generates:
                self.stopped = self.stopped or self._overspent()
            if self.stopped and (is_agents or self.timed_out):
                raise TrialStoppedError(self.stopped)
            if route is None:
                return None
            if reason := self._ledger.refusal():
                self.out_of_money, self.stopped = reason, self.stopped or reason
                raise TrialStoppedError(reason)
            if is_agents:
                pending = self._watch(route, call)
            else:
                self._our_calls.append(pending := PendingCall(route, call))
            self._ledger.watch(pending)
            return None

    def note_unowned(self, call: Call) -> None:
        """Remember a model call that may be this attempt's."""
        super().note_unowned(call)
        if self.claims(call.request):
            self.uncertain = self.uncertain or unowned_error(call.request)

    def steps_begun(self) -> int:
        """The agent's steps so far, with those that are under way."""
        return sum(map(_steps_of, list(self.pending)))

    def _overspent(self) -> str | None:
        budget = self._budget
        if budget.steps is not None and self.steps_begun() >= budget.steps:
            return f"its budget of {budget.steps} steps is spent"
        if budget.tokens is not None:
            trace = self.new_trace()
            if any(call.usage is None for call in trace.calls):
                return "its token budget cannot be kept: a model call reported no token usage"
            if trace.usage.total_tokens >= budget.tokens:
                return f"its budget of {budget.tokens} tokens is spent"
        if budget.seconds is not None and self.clock.elapsed >= budget.seconds:
            return f"its budget of {budget.seconds:g} seconds is spent"
        return None

    def cassette_error(self) -> CassetteError | None:
        """The first error that any cassette raised, even one around the suite or in the agent."""
        for pending in self.pending:
            if isinstance(error := pending.collector.refusal, CassetteError):
                return error
        return None

    def live_outage(self) -> str | None:
        """The outage of a real provider that no retry got past, for the agent or for a judge."""
        return lasting_outage(self._all_calls())

    def _all_calls(self) -> list[ObservedCall]:
        return [*self.observed_calls(), *map(PendingCall.observed, self._our_calls)]

    def wrong_key(self) -> str | None:
        """How a provider refused the key or its account, if one did and no retry got past."""
        if self.live_outage() is None:
            return None
        calls = (p.observed() for p in (*self.pending, *self._our_calls) if p.collector.went_live)
        return next((c.outage for c in calls if c.response and is_wrong_key(c.response)), None)

    def settle(self) -> None:
        """Have the ledger count the attempt's calls, once it is over."""
        self._ledger.settle((*self.pending, *self._our_calls))
        for call in self._unwatched():
            self._ledger.add_unpriced(f"a model call could not be watched: {call.gap}")

    def total_cost(self) -> float | None:
        """The cost of all its calls, live or replayed. None if one has no price."""
        total, hidden = Bill(self._all_calls()).total, self.tool_log.hidden_calls
        if total is None or not hidden:
            return total
        with suppress(NoPriceError):
            return total + cost_inside_tools(calls for calls in hidden if calls.replayed)
        return None

    def last_outage(self) -> str | None:
        """The outage or network error that the agent's last call ended in, if it did."""
        if not self.pending or self.pending[-1].collector.refusal:
            return None
        last = self.pending[-1]
        response = last.observed().response
        return outage(response) if response else last.collector.error or None
