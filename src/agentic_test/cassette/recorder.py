"""`Recorder`: a cassette's whole life. It opens the file, answers calls, finishes and saves.

Explaining a miss, redacting and saving are imported when they are first needed. A replay that
matches needs none of them, and every test process would otherwise pay for their import.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from agentic_test.cassette import guard, supervision
from agentic_test.cassette.call_log import CallLog
from agentic_test.cassette.call_record import CallRecord, Lost
from agentic_test.cassette.interactions import (
    AnyRequest,
    Contents,
    Durations,
    HttpExchange,
    Interaction,
    Invocation,
    McpCall,
    RecordedRequest,
)
from agentic_test.cassette.matching.keys import MAX_DEPTH
from agentic_test.cassette.matching.lookup import Lookup
from agentic_test.cassette.options import Options
from agentic_test.cassette.other_traffic import PLACEHOLDER_LOGIN, OtherTraffic
from agentic_test.cassette.shared import SharedCalls, belongs_in_shared, is_shareable
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.wording import Wording
from agentic_test.dialects.handler import ModelCallHandler, refuse_late
from agentic_test.dialects.placeholders import placeholders_for_block
from agentic_test.dialects.routing import is_login, is_telemetry, route_of
from agentic_test.errors import (
    CassetteError,
    CassetteMismatchError,
    CassetteWarning,
)
from agentic_test.files import shown
from agentic_test.project import run_stats
from agentic_test.project.mode_names import CassetteMode
from agentic_test.redaction.lazy import LazyRedactor
from agentic_test.trace.observed import FORKED, ObservedCall
from agentic_test.trace.tool_log import ToolLog
from agentic_test.wire import interception
from agentic_test.wire.calls import Call, Layer, purpose
from agentic_test.wire.messages import Request, StubResponse
from agentic_test.wire.progress import CallProgress

if TYPE_CHECKING:
    from agentic_test.cassette.renaming import Loan, Orphans
    from agentic_test.cassette.saving import Saved

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


class Recorder(ModelCallHandler):
    """Replays calls from one cassette file, and records those that go live.

    1. Open: `Recorder(path, options)` reads the file, and `opening.opened` starts intercepting.
    2. Answer: `handle` gets each HTTP call, and `begin` each other call.
    3. Finish: `finish` stops intercepting, and raises the first error.
    4. Save: `finish` hands the run to `saving`, which decides what it may write.

    With `all_or_nothing`, a run that failed or lost a call leaves no file, and any other leaves one
    even if it made no call. Eval takes are saved this way. A file that is not at `path` is looked
    for at `older_path`, and then among the `orphans`, in case its test was renamed.
    """

    layer = Layer.CASSETTE
    # If true, the threads and tasks that its block starts are meant to outlive it.
    is_setup = False
    # If true, `path` is a vcrpy file whatever its suffix.
    has_vcr_file = False

    # Open.

    def __init__(
        self,
        path: Path,
        options: Options,
        *,
        all_or_nothing: bool = False,
        older_path: Path | None = None,
        orphans: "Orphans | None" = None,
    ) -> None:
        self.path = path.absolute()
        self.options = options
        self.closed = False
        self.exclude = options.exclude
        self.redactor = LazyRedactor(options.redact)
        self.tool_log = ToolLog()
        # The purpose of the calls that have none of their own, such as "teardown".
        self.default_purpose = ""
        # After `finish`: what was written, if the mode allows writing.
        self.saved: Saved | None = None
        # Every error so far. `finish` raises the first again, in case the agent swallowed it.
        self._errors: list[CassetteError] = []
        self._warnings: dict[str, None] = {}
        self._all_or_nothing = all_or_nothing
        self._lock = threading.RLock()
        self._while_open = ExitStack()
        self._unittest_failed: Callable[[], bool] = bool
        self._test: object = None
        self._has_added = False
        # While it is set, the calls with this purpose go live although the cassette is complete.
        self._renewing = ""
        # The miss that a stale recording first made up for, if that is allowed.
        self.stale: CassetteMismatchError | None = None
        self._orphans = orphans
        self._loan: Loan | None = None

        self._file = CassetteFile(self.path, older_path, is_vcr=self.has_vcr_file)
        self.wording = Wording(self._file, options, self.redactor)
        self._supervisor = self._supervise()
        if self._file.is_vcr and self.path.exists():
            self._supervisor.note_vcr_file()
        self.mode = self._supervisor.mode_for(options.resolved_mode.mode)
        self._read_file()
        self._other = OtherTraffic(options, replay_only=self.replay_only)
        self._log = CallLog(self.redactor, self._lock, timed=not self.replay_only)
        is_live = self.mode is CassetteMode.LIVE
        self._shared = (
            SharedCalls(options.shared, options, self.mode)
            if options.shared and not is_live
            else None
        )

    def _supervise(self) -> supervision.Supervisor:
        return supervision.supervisors[-1](self._file.target)

    def _read_file(self) -> None:
        self._stored = stored = self._load()
        complete = stored is not None and not stored.incomplete
        # If true, no call may go live.
        self.replay_only = self.mode is CassetteMode.REPLAY or (
            self.mode is CassetteMode.AUTO and complete
        )
        self._answer_from(stored)

    def _answer_from(self, stored: Contents | None) -> None:
        self.recordings = stored.interactions if stored else []
        # For a take: those that the file holds, until the trial sets those to save.
        self.durations: Durations | None = stored.durations if stored else None
        self._lookup = Lookup(
            self.recordings, self.options, self.redactor, replay_only=self.replay_only
        )
        self._index = self._lookup.index

    def _load(self) -> Contents | None:
        if self.mode in (CassetteMode.RECORD, CassetteMode.LIVE):
            return None
        stored = self._contents_of_file()
        if stored is None and self._orphans and self._orphans.exist():
            from agentic_test.cassette.renaming import Loan

            # In replay the error waits for the first request, which shows the file to name in it.
            self._loan = Loan(self._orphans, self.path, self.options)
        elif stored is None and self.mode is CassetteMode.REPLAY:
            raise self.wording.missing()
        return stored

    def _contents_of_file(self) -> Contents | None:
        return self._file.load(self.options, self.redactor)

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

    def keep_while_open(self, manager: AbstractContextManager[object]) -> None:
        """Enter a context manager, and leave it when the cassette closes."""
        self._while_open.enter_context(manager)

    @property
    def has_file(self) -> bool:
        """Whether a file was read."""
        return self._stored is not None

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

    @property
    def may_answer(self) -> bool:
        """Whether a call could get its answer from here."""
        return self.replay_only or bool(self.recordings or self._loan)

    @property
    def always_answers(self) -> bool:
        """Whether it lets no model call go live. Mode auto may still start a shared cassette."""
        may_add = self._shared or self._renewing
        return self.replay_only and (self.mode is CassetteMode.REPLAY or not may_add)

    def handle(self, call: Call) -> StubResponse | None:
        """Replay an HTTP call, refuse it, or let it go live and watch its response."""
        self.redactor.note(call.request)
        with self.failing_on_error():
            return self._answer(call)

    def handle_unrecordable(self, call: Call) -> None:
        """Refuse or report a call that no adapter can answer."""
        self.redactor.note(call.request)
        with self.failing_on_error():
            self._other.handle_unrecordable(call.request)

    @contextmanager
    def failing_on_error(self) -> Iterator[None]:
        """Hold the lock during a block, and make any error in it fail the cassette."""
        with self._lock:
            try:
                yield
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

    @property
    def allows_late_calls(self) -> bool:
        """Whether a thread that outlives the block may call out, as a fixture's server does."""
        return self.is_setup and self.mode is not CassetteMode.REPLAY

    def handle_late(self, call: Call) -> None:
        """Refuse a call that this cassette would have answered, had it still been open."""
        if self.allows_late_calls:
            return
        if self.mode is not CassetteMode.LIVE and self.claims(call.request):
            refuse_late(call.request, CassetteError, f"the cassette {self.name}")
        elif super().claims(call.request):
            guard.refuse_spending(call.request, self.options.resolved_mode)

    def begin(self, request: Invocation, purpose: str = "", call_id: str = "") -> CallRecord:
        """Begin a call that is not HTTP.

        If the returned record has no `recording`, make the call and pass its result to `complete`.
        """
        progress = CallProgress()
        with self._lock:
            matched, number = self._find(request, call_id=call_id)
            if number is not None:
                progress.end("whole")
            return self._add_call(matched, purpose, progress, number)

    def mark_used_by_mock(self, request: Invocation, call_id: str) -> None:
        """Count as used, and keep, the recording of a call that a mock has answered instead."""
        with self._lock:
            matched, number = self._lookup.take(request, call_id=call_id)
            if number is not None:
                self._add_call(matched, "", CallProgress(), number).progress.end("whole")

    def keep(self, interaction: Interaction) -> None:
        """Store an interaction that this run did not need, unless the run has an equal one."""
        with self._lock:
            key_of = self._index.matcher.key
            request = interaction.request.redacted(self.redactor())
            made = (call.request for call in self.calls if not call.is_inside_recorded_tool)
            if key_of(request) not in map(key_of, made):
                number = self._index.take(key_of(request))
                call = self._log.add(
                    request, "", CallProgress(), None if number is None else self.recordings[number]
                )
                call.tool_scopes = ()
                call.complete(interaction)

    @contextmanager
    def renewing(self, calls: Sequence[CallRecord]) -> Iterator[None]:
        """Let a block make these replayed calls live, and store its answers in their place.

        If the block raises, as it does without a key, the old answers stay.
        """
        earlier_calls, earlier_errors = self.calls, list(self._errors)
        self._renewing = calls[0].purpose
        self._log.replace([call for call in earlier_calls if call not in calls])
        try:
            yield
        except Exception:
            self._log.replace(earlier_calls)
            self._errors = earlier_errors
            raise
        finally:
            self._renewing = ""
            self._has_added = self._has_added or any(not call.replayed for call in self.calls)

    def _answer(self, call: Call) -> StubResponse | None:
        request = call.request
        guess = self._lookup.guess(request)
        route = route_of(request)
        if not route and is_login(request):
            return self._answer_login(request)
        included = self.options.includes(request)
        if not (route or included):
            return self._other.handle(request)
        collector, recorded = call.watch(), RecordedRequest.of(request, route)
        matched: AnyRequest
        recording: Interaction | None
        number: int | None = None
        is_shared = self._is_shared(recorded)
        if self._renewing and call.purpose == self._renewing:
            matched, recording = recorded.redacted(self.redactor()), None
        elif self._shared and is_shared:
            matched, recording = self._find_shared(self._shared, recorded)
        else:
            # Before we recognised this as a model call, `include=` may have recorded it.
            older = RecordedRequest.of(request, None) if route and included else None
            matched, number = self._find(recorded, guess, older)
            recording = None if number is None else self.recordings[number]
        if recording is None:
            guard.refuse_spending(request, self.options.resolved_mode)
            guard.refuse_placeholder(request)
        why = call.purpose or self.default_purpose
        self._log.add(matched, why, collector, recording).is_shared = is_shared
        if not isinstance(recording, HttpExchange):
            return None
        collector.replayed = True
        if recording.response.cut:
            return StubResponse(
                recording.response, lambda: self.fail(self.wording.read_too_far(number or 0))
            )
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
        self,
        request: AnyRequest,
        guess: int | None = None,
        older: AnyRequest | None = None,
        call_id: str = "",
    ) -> tuple[AnyRequest, int | None]:
        """The request as it is stored, and the number of its recording. Raises if it needs one."""
        if self._stored is None and self.mode is CassetteMode.REPLAY and not self._loan:
            raise self.fail(self.wording.missing())  # A subclass needed no file until now.
        if self.fork and self.in_forked_child:
            self.fork.report()
        if self.replay_only and (test := self._supervisor.running_test()) is not self._test:
            self._test = test
            self._index.begin_another_test()
        with self._without_unsuitable_recordings():
            matched, number = self._lookup.take(request, guess, older, call_id)
        if number is None and self._loan and self._borrow(self._loan, matched):
            matched, number = self._lookup.take(request, None, older, call_id)
        if number is None and self.options.resolved_mode.allow_stale:
            number = self._take_stale(matched)
        if number is None:
            number = self._take_by_other_rules(matched)
        if number is not None:
            self._supervisor.note_replay(self.wording.replayed)
        elif self.in_forked_child and self.mode is not CassetteMode.LIVE:
            raise self.fail(self.wording.forked())
        elif self.replay_only and not self._adds(matched):
            incomplete = bool(self._stored and self._stored.incomplete)
            raise self.fail(
                self.wording.miss(matched, self._index, self.name, incomplete=incomplete)
            )
        return matched, number

    def _without_unsuitable_recordings(self) -> AbstractContextManager[None]:
        """A subclass may rule out recordings that would match the current request."""
        return nullcontext()

    def _take_by_other_rules(self, request: AnyRequest) -> int | None:
        """A subclass may find a recording for a redacted request that matches none."""
        return None

    def _borrow(self, loan: "Loan", request: AnyRequest) -> bool:
        """Answer from a renamed test's file, if one holds this request and all before it."""
        if self.replay_only:
            raise self.fail(self.wording.missing(next(iter(loan.candidates(request)), None)))
        earlier = [call.recording for call in self.calls if not call.is_shared]
        if self.in_forked_child or None in earlier:
            return False
        if found := loan.borrow(request, filter(None, earlier)):
            # The new test may redact more than the old one did.
            items = [item.with_redacted_result(self.redactor()) for item in found[0].interactions]
            self._answer_from(Contents(items, durations=found[0].durations))
            for number in found[1]:
                self._index.use(number)
        return bool(found)

    def _take_stale(self, request: AnyRequest) -> int | None:
        if not (numbers := self._lookup.stale_candidates(request)):
            return None
        from agentic_test.cassette.mismatch.closest import closest

        index = self._index
        miss = self.wording.miss(request, index, self.name)
        self.stale = self.stale or miss
        for listener in run_stats.stale_listeners:
            listener(run_stats.Miss.of(miss.cause, str(miss)))
        keys = [index.keys[number] for number in numbers]
        return index.use(numbers[closest(index.matcher.key(request), keys, ())])

    def _is_shared(self, request: AnyRequest) -> bool:
        return self._shared is not None and is_shareable(request)

    def _find_shared(
        self, shared: SharedCalls, request: AnyRequest
    ) -> tuple[AnyRequest, Interaction | None]:
        redacted = request.redacted(self.redactor())
        recording = shared.find(redacted)
        if recording is None and self.replay_only:
            # The cassette may have been recorded before `shared=` was set.
            if (number := self._lookup.take(request)[1]) is not None:
                return redacted, self.recordings[number]
            if shared.file.exists or self.mode is CassetteMode.REPLAY:
                raise self.fail(self.wording.miss(redacted, shared.file.index, shared.file.name))
        return redacted, recording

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

    def _add_call(
        self, request: AnyRequest, why: str, progress: CallProgress, number: int | None
    ) -> CallRecord:
        recording = None if number is None else self.recordings[number]
        return self._log.add(
            request, why or purpose.get() or self.default_purpose, progress, recording
        )

    @property
    def error(self) -> CassetteError | None:
        """The first error that no test expected, or else the first error."""
        if self.fork and self.fork.refused and not self.in_forked_child:
            self.fork.forget_refusal()
            self._errors.append(self.wording.forked())
        return min(self._errors, key=lambda error: error.expected, default=None)

    def fail(self, error: CassetteError) -> CassetteError:
        """Remember an error for `finish` to raise, unless there was an earlier one. Returns it."""
        if error not in self._errors:
            self._errors.append(error)
        if self.fork and self.in_forked_child:
            self.fork.report(refused=True)
        return error

    def warn(self, message: str) -> None:
        """Remember a warning for `finish` to give."""
        self._warnings[message] = None

    def clear_errors(self) -> None:
        """Forget the errors so far, because the caller has dealt with them."""
        self._errors.clear()

    # Look at the run so far.

    @property
    def calls(self) -> list[CallRecord]:
        """The calls of this run, in the order in which they began."""
        return self._log.calls

    @property
    def hidden_values(self) -> set[str]:
        """The texts that requests had where their recordings have `[REDACTED]`."""
        return self._lookup.hidden_values

    def unused_recordings(self) -> dict[int, Interaction]:
        """The recordings that should have answered a call and have not, by their number."""
        return {
            number: recording
            for number, recording in self._index.unused().items()
            if not (isinstance(recording, McpCall) and recording.describes_server)
            and not self._is_shared(recording.request)
        }

    def observed_calls(self) -> list[ObservedCall]:
        """The agent's own model calls, redacted, for a trace."""
        forked = [FORKED] if self.fork and self.fork.called else []
        return [*self._log.observed(), *self._other.unseen, *forked]

    def lost_calls(self) -> list[Lost]:
        """The live calls that ended without a result, unless a retry succeeded."""
        return self._log.lost(self._index.matcher)

    def drop_unfinished_calls(self) -> None:
        """Forget the calls that are under way or were cancelled before any response arrived."""
        self._log.drop_unfinished()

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
        shared = 0
        if self._shared:
            whole = succeeded and not (self.error or self._supervisor.saw_failure())
            shared = self._shared.save(self._log.answered(), self.redactor, whole=whole)
        if self.can_save and not self.in_forked_child:
            try:
                self.saved = self._save(succeeded=succeeded, passed=passed)
            except RecursionError:
                raise CassetteError(f"A response is nested too deeply for {self.name}.") from None
        if self._loan and self.replay_only and not (self.error and not self.error.expected):
            self.fail(self.wording.missing())
        elif self._loan and not self.path.exists():
            self._loan.give_back()
        is_idle = not (self.calls or self._errors) and self.is_setup
        for listener in () if is_idle else run_stats.listeners:
            listener(lambda: self._stats(shared))
        if raise_error and (error := self.error):
            raise error
        of_saving = self.saved.warnings if self.saved else ()
        problems = (*self._other.warnings, *self._warnings, *of_saving)
        for problem in problems if self.mode != "live" else ():
            warnings.warn(problem, CassetteWarning, stacklevel=3)

    def expect_all_used(self) -> None:
        """Note that the test must use every recording, and so shares none with another test."""
        self._supervisor.note_exhaustive()

    def verify_used(self, *, except_purpose: str | None = None) -> None:
        """Raise if this run only replays and has left a recording unused."""
        self.expect_all_used()
        unused = {n: r for n, r in self.unused_recordings().items() if r.purpose != except_purpose}
        if unused and self.replay_only:
            raise self.wording.unused(unused, len(self.recordings))

    def _stats(self, shared: int) -> run_stats.CassetteStats:
        from agentic_test.cassette.stats import stats_of

        answered = [(call, self._log.outcome(call)) for call in self.calls]
        stats = stats_of(
            self.path, answered, shared + (self.saved.recorded if self.saved else 0), self.error
        )
        source = self._loan and self._loan.source
        return stats._replace(
            kept=self.saved.kept if self.saved else 0, copied_from=str(source or "")
        )

    # Save.

    def _when_empty(self) -> Literal["warn", "write", "ignore"]:
        """What to do if there is nothing to store. A test's calls may all have been shared ones."""
        return "write" if self.options.shared else "warn"

    def _calls_to_store(self) -> list[tuple[CallRecord, Interaction]]:
        return [pair for pair in self._log.answered() if not belongs_in_shared(*pair)]

    def _save(self, *, succeeded: bool, passed: bool) -> "Saved":
        from agentic_test.cassette import saving

        hidden_failure = self._supervisor.saw_failure() or self._unittest_failed()
        redactor, stored = self.redactor(), self._stored
        if self._file.is_vcr and stored is None and self._supervisor.may_be_partial():
            with suppress(CassetteError):  # Our file will hide vcrpy's, which other tests may need.
                stored = self._contents_of_file()
        run = saving.FinishedRun(
            file=self._file,
            mode=self.mode,
            stored=stored,
            index=self._index,
            redactor=redactor,
            answered=self._calls_to_store(),
            lost=self.lost_calls(),
            ignored_urls=list(self._other.ignored_urls(redactor.text)),
            supervisor=self._supervisor,
            succeeded=succeeded and not (self.error or hidden_failure),
            all_or_nothing=self._all_or_nothing,
            verdict_passed=passed,
            when_empty=self._when_empty(),
            durations=self.durations,
        )
        return saving.save(run)
