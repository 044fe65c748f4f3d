"""`Recorder`: a cassette's whole life. It opens the file, answers calls, finishes and saves.

Explaining a miss, redacting and saving are imported when they are first needed. A replay that
matches needs none of them, and every test process would otherwise pay for their import.
"""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from agentic_test import run_stats
from agentic_test.cassette import guard, supervision
from agentic_test.cassette.call_record import CallRecord, Lost
from agentic_test.cassette.interactions import (
    AnyRequest,
    Contents,
    HttpExchange,
    Interaction,
    Invocation,
    RecordedRequest,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import MAX_DEPTH, Key, Matcher
from agentic_test.cassette.matching.shortcut import Shortcut
from agentic_test.cassette.options import Options
from agentic_test.cassette.other_traffic import PLACEHOLDER_LOGIN, OtherTraffic
from agentic_test.cassette.placeholders import placeholders_for_block
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.timing import ConcurrencyTracker, Timing
from agentic_test.dialects.handler import ModelCallHandler, refuse_late
from agentic_test.dialects.routing import is_login, is_telemetry, route_of
from agentic_test.errors import (
    CassetteError,
    CassetteMismatchError,
    CassetteMissingError,
    CassetteNotExhaustedError,
    CassetteWarning,
)
from agentic_test.files import shown
from agentic_test.mode_names import CassetteMode
from agentic_test.trace.observed import FORKED, ObservedCall
from agentic_test.wire import interception
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.messages import Request, StubResponse
from agentic_test.wire.progress import CallProgress

if TYPE_CHECKING:
    from agentic_test.cassette.matching.tolerant import TolerantSearch
    from agentic_test.cassette.redaction.redactor import Redactor
    from agentic_test.cassette.saving import Saved

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# A cassette that only replays never sorts its calls, so it does not time them.
_UNTIMED = Timing(0, by_opener=True)
_FORK_PROBLEM = (
    "A forked process made a model call that {name} does not hold, and such a call cannot be "
    "recorded. Use threads or asyncio for it, or run the whole program with `agentic-test exec`."
)


class Recorder(ModelCallHandler):
    """Replays calls from one cassette file, and records those that go live.

    1. Open: `Recorder(path, options).open()` reads the file and starts intercepting.
    2. Answer: `handle` gets each HTTP call, and `begin` each other call.
    3. Finish: `finish` stops intercepting, and raises the first error.
    4. Save: `finish` hands the run to `saving`, which decides what it may write.

    With `all_or_nothing`, a run that failed or lost a call leaves no file, and any other leaves one
    even if it made no call. Eval takes are saved this way. A file that is not at `path` is
    looked for at `older_path`.
    """

    layer = Layer.CASSETTE

    # Open.

    def __init__(
        self,
        path: Path,
        options: Options,
        *,
        all_or_nothing: bool = False,
        older_path: Path | None = None,
    ) -> None:
        self.path = path.absolute()
        self.options = options
        self.closed = False
        self.exclude = options.exclude
        # After `finish`: what was written, if the mode allows writing.
        self.saved: Saved | None = None
        # Every error so far. `finish` raises the first again, in case the agent swallowed it.
        self._errors: list[CassetteError] = []
        # The purpose of the calls that have none of their own, such as "teardown".
        self.default_purpose = ""
        self._all_or_nothing = all_or_nothing
        self._lock = threading.RLock()
        self._while_open = ExitStack()
        self._calls: list[CallRecord] = []
        self._finished_calls: dict[CallRecord, Interaction] = {}
        self._observed: dict[CallRecord, ObservedCall] = {}
        self._tolerant: TolerantSearch | None = None
        self._unittest_failed: Callable[[], bool] = bool
        self._redactor: Redactor | None = None
        self._unread_headers: list[Request] = []

        self._file = CassetteFile(self.path, older_path)
        self._supervisor = supervision.supervisors[-1](self._file.target)
        self.mode = self._supervisor.mode_for(options.resolved_mode.mode)
        self._test: object = None
        self._has_added = False
        self._stored = self._load()
        self._matcher = Matcher(options)
        self._index = RecordingIndex(
            self._stored.interactions if self._stored else (), self._matcher
        )
        complete = self._stored is not None and not self._stored.incomplete
        # If true, no call may go live.
        self.replay_only = self.mode is CassetteMode.REPLAY or (
            self.mode is CassetteMode.AUTO and complete
        )
        self._other = OtherTraffic(options, replay_only=self.replay_only)
        self._tracker = None if self.replay_only else ConcurrencyTracker()
        # The short cut compares requests before redaction, so `redact=` rules it out.
        self._shortcut = Shortcut(self._index) if self.replay_only and not options.redact else None
        if not self._shortcut:
            self._get_redactor()  # It learns the keys that are in the environment now.

    def _load(self) -> Contents | None:
        if self.mode in (CassetteMode.RECORD, CassetteMode.LIVE):
            return None
        stored = self._file.load(self.options, self._get_redactor)
        if stored is None and self.mode is CassetteMode.REPLAY:
            raise CassetteMissingError(
                f"There is no cassette at {self.name}, and the mode is replay (set by "
                f"{self.options.resolved_mode.source}). Record it and commit the file: "
                f"{self._record_command()}"
            )
        return stored

    def open(self, *, ambient: bool = True) -> Self:
        """Start intercepting.

        If `ambient` is true, it gets every call made from here on. Otherwise it gets only the calls
        made under `scope.using`.
        """
        with ExitStack() as stack:
            intercept = interception.attached if ambient else interception.activated
            stack.enter_context(intercept(self))
            if self.replay_only:
                stack.enter_context(placeholders_for_block(self.options.placeholder_env))
                if self.options.block_network == "all":
                    from agentic_test.wire.adapters.connections import CONNECTION_WATCHER

                    stack.enter_context(CONNECTION_WATCHER.held())
            elif self.can_save and not self._all_or_nothing:
                from agentic_test.cassette.unittest_failures import watching_unittest

                self._unittest_failed = stack.enter_context(watching_unittest())
            self._while_open = stack.pop_all()
        return self

    def keep_while_open(self, manager: AbstractContextManager[None]) -> None:
        """Enter a context manager, and leave it when the cassette closes."""
        self._while_open.enter_context(manager)

    @property
    def name(self) -> str:
        """The file's path, as messages show it."""
        return shown(self._file.source)

    # Answer.

    def wants(self, request: Request) -> bool:
        """Whether the request could be a model call, or `include=` names it."""
        return super().wants(request) or self.options.includes(request)

    def claims(self, request: Request) -> bool:
        """Whether the request is a model call, or `include=` names it."""
        return super().claims(request) or self.options.includes(request)

    def handle(self, call: Call) -> StubResponse | None:
        """Replay an HTTP call, refuse it, or let it go live and watch its response."""
        return self._failing_on_error(self._answer, call)

    def handle_unrecordable(self, call: Call) -> None:
        """Refuse or report a call that no adapter can answer."""
        self._failing_on_error(lambda _: self._other.handle_unrecordable(call.request), call)

    def _failing_on_error(
        self, work: Callable[[Call], StubResponse | None], call: Call
    ) -> StubResponse | None:
        with self._lock:
            self.learn_credentials(call.request)
            try:
                return work(call)
            except CassetteError as error:
                raise self.fail(error) from error.__cause__
            except RecursionError:
                problem = f"A request with over {MAX_DEPTH} levels of JSON cannot be recorded."
                raise self.fail(CassetteError(problem)) from None
            except Exception as error:  # The agent may swallow it, and the test must still fail.
                problem = f"{self.name} could not handle a request: {type(error).__name__}."
                raise self.fail(CassetteError(problem)) from error

    def note_unowned(self, call: Call) -> None:
        """Note that a call which may be this block's is about to be refused."""
        if self.claims(call.request) and not call.request.unrecordable:
            self._other.note_unowned(call.request)

    def handle_unowned(self, call: Call) -> StubResponse | None:
        """Apply the rules for other traffic, and refuse a model call whose owner is uncertain."""
        if is_telemetry(call.request):  # Exporters send it from a thread of their own.
            return self._other.handle(call.request)
        if not self.claims(call.request):
            self._other.refuse_blocked(call.request)
        return super().handle_unowned(call)

    def handle_late(self, call: Call) -> None:
        """Refuse a call that this cassette would have answered, had it still been open."""
        if self.mode is not CassetteMode.LIVE and self.claims(call.request):
            refuse_late(call.request, CassetteError, f"the cassette {self.name}")
        elif super().claims(call.request):
            guard.refuse_spending(call.request, self.options.resolved_mode)

    def begin(self, request: Invocation, purpose: str) -> CallRecord:
        """Begin a call that is not HTTP.

        If the returned record has no `recording`, make the call and pass its result to `complete`.
        """
        progress = CallProgress()
        with self._lock:
            matched, number = self._find(request)
            if number is not None:
                progress.end("whole")
            return self._add_call(matched, purpose, progress, number)

    def _answer(self, call: Call) -> StubResponse | None:
        request = call.request
        guess = self._shortcut.guess(request) if self._shortcut else None
        route = route_of(request)
        if not route and is_login(request):
            return self._answer_login(request)
        included = self.options.includes(request)
        if not (route or included):
            return self._other.handle(request)
        collector = call.watch()
        # Before we recognised this as a model call, `include=` may have recorded it.
        older = RecordedRequest.of(request, None) if route and included else None
        matched, number = self._find(RecordedRequest.of(request, route), guess, older)
        if number is None:
            guard.refuse_spending(request, self.options.resolved_mode)
            guard.refuse_placeholder(request)
        recording = self._add_call(matched, call.purpose, collector, number).recording
        if number is None or not isinstance(recording, HttpExchange):
            return None
        collector.replayed = True
        if recording.response.cut:
            return StubResponse(recording.response, lambda: self._read_too_far(number))
        return StubResponse(recording.response)

    def _answer_login(self, request: Request) -> StubResponse | None:
        if not self.replay_only:
            return None
        for number, recording in self._index.unused().items():  # Earlier releases stored logins.
            if recording.request.route.operation.endswith(request.parts.path):
                self._index.use(number)
                break
        return PLACEHOLDER_LOGIN

    def _find(
        self, request: AnyRequest, guess: int | None = None, older: AnyRequest | None = None
    ) -> tuple[AnyRequest, int | None]:
        """The request as it is stored, and the number of the recording that answers it."""
        if self.fork and self.in_forked_child:
            self.fork.report()
        if self.replay_only and (test := self._supervisor.running_test()) is not self._test:
            self._test = test
            self._index.begin_another_test()
        if self._shortcut and (found := self._shortcut.take(request, guess)):
            return found
        redacted = request.redacted(self._get_redactor())
        if (number := self._index.take(self._matcher.key(redacted))) is not None:
            return redacted, number
        for form in filter(None, (request, older)):
            if self._index.first_unused < len(self._index.recordings) and (
                found := self._tolerant_search().take(form)
            ):
                return found
        if (number := self._index.take_again(self._matcher.key(redacted))) is not None:
            return redacted, number
        if self.replay_only and not (self.in_forked_child or self._adds(redacted)):
            raise self.fail(self._miss(redacted))
        if self.in_forked_child and self.mode is not CassetteMode.LIVE:
            raise self.fail(CassetteError(_FORK_PROBLEM.format(name=self.name)))
        return redacted, None

    def _adds(self, request: AnyRequest) -> bool:
        """Whether mode auto is to add this call to a complete cassette.

        Earlier releases let some kinds of model call go live unnoticed. A cassette with no call of
        such a kind may be from then.
        """
        kind = request.newly_caught_kind
        if self.mode is not CassetteMode.AUTO or not kind:
            return False
        is_new = all(r.request.newly_caught_kind != kind for r in self._index.recordings)
        self._has_added = self._has_added or is_new
        return is_new

    def _tolerant_search(self) -> "TolerantSearch":
        if self._tolerant is None:
            from agentic_test.cassette.matching.tolerant import TolerantSearch

            redactor = self._get_redactor()
            self._tolerant = TolerantSearch(self._index, redactor, accept_older=self.replay_only)
        return self._tolerant

    def _add_call(
        self, request: AnyRequest, purpose: str, progress: CallProgress, number: int | None
    ) -> CallRecord:
        timing = self._tracker.timing() if self._tracker else _UNTIMED
        recording = None if number is None else self._index.recordings[number]
        call = CallRecord(request, purpose or self.default_purpose, timing, progress, recording)
        self._calls.append(call)
        return call

    def learn_credentials(self, request: Request) -> None:
        """Keep this request's credentials out of everything that is stored or shown."""
        self._unread_headers.append(request.without_body())

    def _get_redactor(self) -> "Redactor":
        """The redactor, which knows the credentials of every request so far."""
        with self._lock:
            if self._redactor is None:
                from agentic_test.cassette.redaction.redactor import Redactor

                self._redactor = Redactor(self.options.redact)
            if self._unread_headers:
                self._redactor.secrets.learn_from(*self._unread_headers)
                self._unread_headers.clear()
            return self._redactor

    @property
    def error(self) -> CassetteError | None:
        """The first error that no test expected, or else the first error."""
        if self.fork and self.fork.refused and not self.in_forked_child:
            self.fork.forget_refusal()
            self._errors.append(CassetteError(_FORK_PROBLEM.format(name=self.name)))
        return min(self._errors, key=lambda error: error.expected, default=None)

    def fail(self, error: CassetteError) -> CassetteError:
        """Remember an error for `finish` to raise, unless there was an earlier one. Returns it."""
        if error not in self._errors:
            self._errors.append(error)
        if self.fork and self.in_forked_child:
            self.fork.report(refused=True)
        return error

    def forgive(self) -> None:
        """Forget the errors so far, because the caller has dealt with them."""
        self._errors.clear()

    def _record_command(self) -> str:
        from agentic_test.cassette.mismatch.remedies import record_command

        command = self.options.remedy or record_command(self.options.resolved_mode)
        if self._file.is_vcr:
            return f"{command} (this writes {shown(self._file.target)}; the vcrpy file stays)"
        return command

    def _miss(self, request: AnyRequest) -> CassetteMismatchError:
        incomplete, command = bool(self._stored and self._stored.incomplete), self._record_command()
        try:
            from agentic_test.cassette.mismatch.explanation import explain_miss

            return explain_miss(
                request,
                self._index,
                self._get_redactor(),
                name=self.name,
                incomplete=incomplete,
                command=command,
            )
        except Exception as error:  # deepdiff fails if a test has mocked datetime or numpy.
            return CassetteMismatchError(
                f"No recorded exchange in {self.name} matches this request. The differences cannot "
                f"be shown, because comparing raised {type(error).__name__}; a mock that is in "
                f"place can cause that.\nIf the change is intended, record the cassette again: "
                f"{command}",
                cause="the request changed",
            )

    def _read_too_far(self, number: int) -> CassetteError:
        return self.fail(
            CassetteMismatchError(
                f"Recording #{number} of {self.name} holds a stream that its reader abandoned, "
                f"and this run read further. Record the cassette again: {self._record_command()}",
                cause="a stream was read further than when it was recorded",
            )
        )

    # Look at the run so far.

    @property
    def calls(self) -> list[CallRecord]:
        """The calls of this run, in the order in which they began."""
        return list(self._calls)

    def unused_recordings(self) -> dict[int, Interaction]:
        """The recordings that have not answered a call, by their number in the file."""
        return self._index.unused()

    def observed_calls(self) -> list[ObservedCall]:
        """The agent's own HTTP calls, redacted, for a trace."""
        observed = (self._observe(call) for call in self.calls if not call.purpose)
        forked = [FORKED] if self.fork and self.fork.called else []
        return [*filter(None, observed), *self._other.unseen, *forked]

    def lost_calls(self) -> list[Lost]:
        """The live calls that ended without a result, unless a retry succeeded."""
        lost: dict[Key, Lost] = {}
        for call in self.calls:
            key, outcome = self._matcher.key(call.request), self._outcome(call)
            if isinstance(outcome, Lost):
                lost[key] = outcome
            else:
                lost.pop(key, None)
        return list(lost.values())

    def drop_unfinished_calls(self) -> None:
        """Forget the calls that are under way or were cancelled before any response arrived."""
        with self._lock:
            self._calls = [call for call in self._calls if call.has_ended]

    def _outcome(self, call: CallRecord) -> Interaction | Lost:
        """The call as it would be stored, or the reason why it cannot be."""
        if call in self._finished_calls:
            return self._finished_calls[call]
        ended = call.progress.ending is not None  # Read this first: the response may be arriving.
        outcome = call.outcome()
        if isinstance(outcome, Lost):
            return outcome
        if not call.replayed:
            with self._lock:
                outcome = outcome.with_redacted_result(self._get_redactor())
        return self._finished_calls.setdefault(call, outcome) if ended else outcome

    def _observe(self, call: CallRecord) -> ObservedCall | None:
        if call in self._observed or not isinstance(call.request, RecordedRequest):
            return self._observed.get(call)
        ended = call.progress.ending is not None
        outcome = self._outcome(call)
        response = outcome.response if isinstance(outcome, HttpExchange) else None
        request = call.request
        outage = outcome.outage if isinstance(outcome, Lost) and not request.foreign else None
        observed = ObservedCall(
            request.route,
            request.body,
            response,
            call.replayed,
            outage=outage,
            foreign=request.foreign,
        )
        return self._observed.setdefault(call, observed) if ended else observed

    # Finish.

    @property
    def can_save(self) -> bool:
        """Whether the mode lets this run write the file."""
        return (self._has_added or not self.replay_only) and self.mode is not CassetteMode.LIVE

    def finish(self, *, succeeded: bool, raise_error: bool = True, passed: bool = True) -> None:
        """Stop intercepting, save, and raise the first error. A second call does nothing.

        `succeeded` says that the code under test ran to its end, and `passed` that a trial's checks
        held. Set `raise_error` to false if the caller deals with `error` itself.
        """
        if self.closed:
            return
        self.closed = True
        self._while_open.close()
        if self.can_save and not self.in_forked_child:
            try:
                self.saved = self._save(succeeded=succeeded, passed=passed)
            except RecursionError:
                raise CassetteError(f"A response is nested too deeply for {self.name}.") from None
        for listener in run_stats.listeners:
            listener(self._stats)
        if raise_error and (error := self.error):
            raise error
        of_saving = self.saved.warnings if self.saved else ()
        for problem in (*self._other.warnings, *of_saving) if self.mode != "live" else ():
            warnings.warn(problem, CassetteWarning, stacklevel=3)

    def expect_all_used(self) -> None:
        """Note that the test must use every recording, and so shares none with another test."""
        self._supervisor.note_exhaustive()

    def verify_used(self, *, except_purpose: str | None = None) -> None:
        """Raise if this run only replays and has left a recording unused."""
        self.expect_all_used()
        unused = {n: r for n, r in self.unused_recordings().items() if r.purpose != except_purpose}
        if unused and self.replay_only:
            from agentic_test.cassette.mismatch.unused import explain_unused

            total, command = len(self._index.recordings), self._record_command()
            message = explain_unused(
                unused, total, self._get_redactor(), name=self.name, command=command
            )
            raise CassetteNotExhaustedError(message)

    def _stats(self) -> run_stats.CassetteStats:
        from agentic_test.cassette.stats import stats_of

        answered = [(call, self._outcome(call)) for call in self.calls]
        stats = stats_of(self.path, answered, self.saved.recorded if self.saved else 0, self.error)
        return stats._replace(kept=self.saved.kept) if self.saved else stats

    # Save.

    def _save(self, *, succeeded: bool, passed: bool) -> "Saved":
        from agentic_test.cassette import saving

        hidden_failure = self._supervisor.saw_failure() or self._unittest_failed()
        outcomes = [(call, self._outcome(call)) for call in self.calls]
        redactor = self._get_redactor()
        run = saving.FinishedRun(
            file=self._file,
            mode=self.mode,
            stored=self._stored,
            index=self._index,
            redactor=redactor,
            answered=[(call, result) for call, result in outcomes if not isinstance(result, Lost)],
            lost=self.lost_calls(),
            ignored_urls=list(self._other.ignored_urls(redactor.text)),
            supervisor=self._supervisor,
            succeeded=succeeded and not (self.error or hidden_failure),
            all_or_nothing=self._all_or_nothing,
            verdict_passed=passed,
        )
        return saving.save(run)
