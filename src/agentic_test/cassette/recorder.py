"""`Recorder`: a cassette's life. It opens, answers calls, and finishes."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Self

from msgspec.structs import replace

from agentic_test.cassette import guard
from agentic_test.cassette.call_log import CallLog, CallRecord
from agentic_test.cassette.effects import Effects
from agentic_test.cassette.interactions import (
    AnyRequest,
    HttpExchange,
    Interaction,
    Invocation,
    RecordedRequest,
)
from agentic_test.cassette.lookup import Lookup, Source, Wanted, Way, first_match
from agentic_test.cassette.matching.keys import MAX_DEPTH
from agentic_test.cassette.options import Options
from agentic_test.cassette.saving import SavePolicy, Saver
from agentic_test.cassette.supervision import Runner
from agentic_test.cassette.traffic import Traffic
from agentic_test.cassette.ways import IN_OWN_FILE, WAYS
from agentic_test.dialects.handler import ModelCallHandler, refuse_late
from agentic_test.dialects.placeholders import placeholders_for_block
from agentic_test.dialects.routing import is_telemetry
from agentic_test.errors import CassetteError, CassetteWarning
from agentic_test.project.mode_names import CassetteMode
from agentic_test.trace.observed import FORKED, ObservedCall
from agentic_test.trace.tool_calls import ToolLog, ToolWitness
from agentic_test.wire import interception
from agentic_test.wire.calls import Call, Layer, purpose
from agentic_test.wire.collector import CallProgress
from agentic_test.wire.messages import NetworkFault, Request, StubResponse, dropped_connection
from agentic_test.wire.sleeps import SLEEPS, SleepHandler
from agentic_test.wire.tool_dispatch import TOOL_HOOKS, ToolUse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


# After a mismatch the run has failed, and an agent's back-off need not hold it up.
_LONGEST_SLEEP_AFTER_A_MISS = 0.05


class Recorder(ModelCallHandler, SleepHandler, ToolWitness):
    """Replays calls from a source, by the first of some ways, and saves by a policy.

    `opening.opened` starts intercepting. Then `handle` gets each HTTP call, and `begin` each other
    call. `finish` stops intercepting, saves, and raises the first error.
    """

    layer = Layer.CASSETTE

    def __init__(
        self,
        source: Source,
        options: Options,
        ways: Sequence[Way] = WAYS,
        policy: SavePolicy | None = None,
        traffic: Callable[[Lookup], Traffic] = Traffic,
    ) -> None:
        self.options, self.exclude, self.is_setup = options, options.exclude, source.is_setup
        self.lookup = lookup = Lookup(source, options)
        self._ways = ways
        self.path, self.redactor, self.wording = lookup.file.given, lookup.redactor, lookup.wording
        self.closed = self._is_reported = False
        # The purpose of the calls that have none of their own, such as "teardown".
        self.default_purpose = ""
        self._lock = threading.RLock()
        self.log = CallLog(self.redactor, self._lock, timed=not self.replay_only)
        self.tool_log = ToolLog(self.log.count_observed)
        redactor = self.redactor  # A snapshot of the trace must not keep the cassette in memory.
        self.tool_log.redact = lambda value: redactor().data(value)
        self._traffic = traffic(lookup)
        self.warn = self._traffic.warn
        self.effects = Effects(lookup, self.warn)
        self.saver = Saver(lookup, self.log, self._traffic, self.effects, policy or SavePolicy())
        # Every error so far. `finish` raises the first again, in case the agent swallowed it.
        self._errors: list[CassetteError] = []
        self._while_open = ExitStack()
        # While it is set, the calls with this purpose go live although the cassette is complete.
        self._renewing = ""

    def open(self, *, ambient: bool = True) -> Self:
        """Start intercepting every call, or without `ambient` only those under `scope.using`."""
        with ExitStack() as stack:
            intercept = interception.attached if ambient else interception.activated
            stack.enter_context(TOOL_HOOKS.held())
            stack.enter_context(intercept(self))
            stack.enter_context(self.saver.watching())
            if self.lookup.is_offline:
                stack.enter_context(placeholders_for_block(self.options.placeholder_env))
            if self.options.block_network == "all":
                from agentic_test.wire.adapters.sockets import CONNECTION_WATCHER

                stack.enter_context(CONNECTION_WATCHER.held())
            self._while_open = stack.pop_all()
        self.lookup.run.part(Runner).note_open(self)
        return self

    def keep_while_open(self, manager: AbstractContextManager[object]) -> None:
        """Enter a context manager, and leave it when the cassette closes."""
        self._while_open.enter_context(manager)

    @property
    def name(self) -> str:
        """The file's path, as messages show it."""
        return self.lookup.name

    @property
    def mode(self) -> CassetteMode:
        """The mode in which the file was opened."""
        return self.lookup.mode

    @property
    def replay_only(self) -> bool:
        """Whether no call may go live."""
        return self.lookup.replay_only

    @property
    def calls(self) -> list[CallRecord]:
        """The calls of this run, in the order in which they began."""
        return self.log.calls

    # Answer.

    @property
    def may_answer(self) -> bool:
        """Whether a call could get its answer from here."""
        return self.lookup.may_answer

    @property
    def always_answers(self) -> bool:
        """Whether it lets no model call go live. Mode auto may still start a shared cassette."""
        if self.lookup.calls_models:
            return False
        may_add = self.lookup.shared or self._renewing
        return self.replay_only and (self.mode is CassetteMode.REPLAY or not may_add)

    @property
    def allows_late_calls(self) -> bool:
        """Whether a thread that outlives the block may call out, as a fixture's server does."""
        return self.is_setup and self.mode is not CassetteMode.REPLAY

    def child_variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Placeholders for a child's keys, unless the model is live."""
        if self.lookup.calls_models:
            return {}
        return super().child_variables(environment)

    def wants(self, request: Request) -> bool:
        """Whether the request could be a model call, or `include=` names it."""
        return super().wants(request) or self.options.includes(request)

    def claims(self, request: Request) -> bool:
        """Whether the request is one that this cassette records."""
        return self._traffic.claims(request)

    def handle(self, call: Call) -> StubResponse | None:
        """Replay an HTTP call, refuse it, or let it go live and watch its response."""
        self.redactor.note(call.request)
        with self.failing_on_error():
            return self._traffic.handle(call, self._answer)

    def handle_unrecordable(self, call: Call) -> None:
        """Refuse or report a call that no adapter can answer."""
        self.redactor.note(call.request)
        with self.failing_on_error():
            self._traffic.handle_unrecordable(call.request)

    def handle_on_network(self, call: Call) -> None:
        """Check a call that was left to an HTTP mock, and has passed it."""
        with self.failing_on_error():
            self._traffic.handle_on_network(call.request)

    def note_unowned(self, call: Call) -> None:
        """Note that a call which may be this block's is about to be refused."""
        if self.claims(call.request) and not call.request.unrecordable:
            self._traffic.note_unowned(call.request)

    def handle_unowned(self, call: Call) -> StubResponse | None:
        """Apply the rules for other traffic, and refuse a model call whose owner is uncertain."""
        if is_telemetry(call.request):  # Exporters send it from a thread of their own.
            return self._traffic.let_pass(call.request)
        if not self.claims(call.request):
            return self._traffic.handle_other(call)
        return super().handle_unowned(call)

    def handle_late(self, call: Call) -> StubResponse | None:
        """Refuse a call that this cassette would have answered, had it still been open."""
        if self.allows_late_calls:
            return None
        if self.mode is not CassetteMode.LIVE and self.claims(call.request):
            refuse_late(call.request, CassetteError, f"the cassette {self.name}")
        elif super().claims(call.request):
            guard.refuse_spending(call.request, self.options.resolved_mode)
        return self._traffic.handle_late(call)

    def handle_tool(self, use: ToolUse) -> None:
        """Note a tool's run. Like a model call, it is the innermost cassette's."""
        recorders = [handler for handler in use.handlers if isinstance(handler, Recorder)]
        is_own = self not in recorders[:-1] and not self.default_purpose
        self.tool_log.note_use(use, is_agents=is_own)

    def begin(
        self,
        request: Invocation,
        purpose: str = "",
        call_id: str = "",
        *,
        runs_anyway: bool = False,
    ) -> CallRecord:
        """Begin a call that is not HTTP.

        If the returned record has no `recording`, make the call and pass its result to `complete`.
        A tool of `run_tools` `runs_anyway`.
        """
        with self._lock:
            wanted = Wanted(request, self.redactor, call_id=call_id, runs_anyway=runs_anyway)
            call = self._begin(wanted, purpose, CallProgress())
        if call.replayed:
            call.progress.end("whole")
        return call

    def _answer(
        self, call: Call, request: RecordedRequest, guess: int | None
    ) -> StubResponse | None:
        collector = call.watch()
        if self.lookup.holding:
            from agentic_test.cassette.held_values import held_credentials

            self.redactor.learn(held_credentials(self.lookup.holding, request))
        wanted = Wanted(request, self.redactor, sent=call.request, guess=guess)
        record = self._begin(wanted, call.purpose, collector)
        recording, record.url = record.recording, call.request.plain_url
        if not isinstance(recording, HttpExchange):
            return None
        collector.replayed, collector.served_by = True, recording.served_by
        response = recording.response
        if recording.held:
            from agentic_test.cassette.held_values import restored

            response = restored(recording, self.calls)
        if self.options.run_tools and self.options.masks:
            from agentic_test.cassette.held_values import with_current_paths

            current = replace(recording, response=response)
            response = with_current_paths(current, wanted.redacted, self.options.masks)
        if not recording.response.cut:
            return StubResponse(response)
        if recording not in self.lookup.index.recordings:  # A fault has made it.
            collector.lose("a dropped connection")  # Like a timeout, it is no step of a trace.
            return StubResponse(response, dropped_connection)
        return StubResponse(response, lambda: self.fail(self.lookup.read_too_far(recording)))

    def _begin(self, wanted: Wanted, why: str, progress: CallProgress) -> CallRecord:
        """Log a call with its recording, if it has one. Raises if it has none and must have."""
        why = why or purpose.get() or self.default_purpose
        is_forked, runs_anyway = self.in_forked_child, wanted.runs_anyway
        if self.fork and is_forked:
            self.fork.report()
        is_renewed = bool(self._renewing) and why == self._renewing
        # A forked child may not copy from another file.
        ways = IN_OWN_FILE if is_forked and not self.replay_only else self._ways
        match = None if is_renewed else self.lookup.find(wanted, ways)
        if match and not self.effects.may_answer(match.recording, runs_anyway=runs_anyway):
            self._refuse_mixing(match.request)
            call = self.log.add(match.request, why, progress, None)
            call.earlier = match.recording
        elif match is None:
            if is_forked and self.mode is not CassetteMode.LIVE:
                raise self.fail(self.wording.forked())
            if not is_renewed and (error := self.effects.check_miss(wanted)):
                raise self.fail(error)
            self._refuse_mixing(wanted.redacted)
            if wanted.sent and not self.effects.is_asked_for(wanted.request):
                guard.refuse_spending(wanted.sent, self.options.resolved_mode)
            if wanted.sent:
                guard.refuse_placeholder(wanted.sent)
            call = self.log.add(wanted.redacted, why, progress, None)
        else:
            call = self.log.add(match.request, why, progress, match.recording)
            call.is_staged = match.is_staged
        if (self.lookup.holding or not self.replay_only) and wanted.request != call.request:
            call.sent = wanted.request
        call.is_shared = self.lookup.is_shared(wanted.request)
        self.effects.note(call, runs_anyway=runs_anyway)
        self.saver.note_call(call)
        return call

    def go_live(self, call: CallRecord) -> None:
        """Make a call after all, because its recording has turned out not to apply."""
        call.discard_recording()
        self._refuse_mixing(call.request)
        self.effects.note(call, runs_anyway=call.really_runs)
        self.saver.note_call(call)

    def _refuse_mixing(self, request: AnyRequest) -> None:
        if error := self.effects.check_live_call(request):
            raise self.fail(error)

    def mark_used_by_mock(self, request: Invocation, call_id: str) -> None:
        """Count as used, and keep, the recording of a call that a mock has answered instead."""
        with self._lock:
            wanted = Wanted(request, self.redactor, call_id=call_id)
            if match := first_match(IN_OWN_FILE, self.lookup, wanted):
                why = purpose.get() or self.default_purpose
                self.log.add(match.request, why, CallProgress(), match.recording).progress.end(
                    "whole"
                )

    def keep(self, interaction: Interaction) -> None:
        """Store an interaction that this run did not need, unless the run has an equal one."""
        with self._lock:
            self.log.keep(interaction, self.lookup.index)

    @contextmanager
    def renewing(self, calls: Sequence[CallRecord]) -> Iterator[None]:
        """Let a block make these replayed calls live. If it raises, the old answers stay."""
        earlier_errors, self._renewing = list(self._errors), calls[0].purpose
        try:
            with self.log.without(calls):
                yield
        except Exception:
            self._errors = earlier_errors
            raise
        finally:
            self._renewing = ""

    # Errors.

    @contextmanager
    def failing_on_error(self) -> Iterator[None]:
        """Hold the lock during a block, and make any error in it fail the cassette."""
        with self._lock:
            try:
                yield
            except CassetteError as error:
                raise self.fail(error) from error.__cause__
            except NetworkFault:
                raise
            except RecursionError:
                problem = f"A request with over {MAX_DEPTH} levels of JSON cannot be recorded."
                raise self.fail(CassetteError(problem)) from None
            except Exception as error:  # The agent may swallow it, and the test must still fail.
                problem = f"{self.name} could not handle a request: {type(error).__name__}."
                raise self.fail(CassetteError(problem)) from error

    @property
    def error(self) -> CassetteError | None:
        """The first error that no test expected, or else the first error."""
        if self.fork and self.fork.refused and not self.in_forked_child:
            self.fork.forget_refusal()
            self._errors.append(self.wording.forked())
        return min(self._errors, key=lambda error: error.expected, default=None)

    def fail(self, error: CassetteError) -> CassetteError:
        """Remember an error for `finish` to raise, unless there was an earlier one. Returns it."""
        if not (self._errors or self.closed):
            self._while_open.enter_context(SLEEPS.held())
        if error not in self._errors:
            self._errors.append(error)
        if self.fork and self.in_forked_child:
            self.fork.report(refused=True)
        return error

    def real_seconds(self, seconds: float) -> float:
        """Cut a sleep short once the run has failed."""
        if any(not error.expected for error in self._errors):
            return min(seconds, _LONGEST_SLEEP_AFTER_A_MISS)
        return seconds

    def clear_errors(self) -> None:
        """Forget the errors so far, because the caller has dealt with them."""
        self._errors.clear()

    # Finish.

    def observed_calls(self) -> list[ObservedCall]:
        """The agent's own model calls, redacted, for a trace."""
        forked = [FORKED] if self.fork and self.fork.called else []
        return [*self.log.observed(), *self._traffic.unseen, *forked]

    def abandon(self) -> None:
        """Stage and count the answers so far, from any thread. `finish` may never be called."""
        with self._lock:
            self.saver.was_stopped = True
            self.saver.stage_so_far()
        self._report()

    def _report(self) -> None:
        if not self._is_reported:
            self._is_reported = True
            for listener in self.lookup.run.on_close:
                listener(lambda: self.saver.stats(self.error))

    def finish(self, *, succeeded: bool, raise_error: bool = True, passed: bool = True) -> None:
        """Stop intercepting, save, and raise the first error. A second call does nothing.

        `succeeded` says that the code under test ran to its end, and `passed` that an attempt's
        checks held. Set `raise_error` to false if the caller deals with `error` itself.
        """
        if self.closed:
            return
        self.closed = True
        self._while_open.close()
        if not self.in_forked_child:
            self.saver.save(succeeded=succeeded and not self.error, passed=passed)
        if self.saver.error:
            self.fail(CassetteError(self.saver.error))
        has_failed = self.error and not self.error.expected
        if self.lookup.lacks_file and self.lookup.needs_file and not has_failed:
            self.fail(self.wording.missing())
        if self.calls or self._errors or not self.is_setup:
            self._report()
        if raise_error and (error := self.error):
            raise error
        if self.mode is not CassetteMode.LIVE:
            for problem in self._traffic.warnings:
                warnings.warn(problem, CassetteWarning, stacklevel=3)

    def verify_used(self, *, except_purpose: str | None = None) -> None:
        """Raise if this run only replays and has left a recording unused."""
        self.saver.note_must_use_up()
        unused = {n: r for n, r in self.lookup.unused().items() if r.purpose != except_purpose}
        if unused and self.replay_only:
            raise self.wording.unused(unused, len(self.lookup.index.recordings))
