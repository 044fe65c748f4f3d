"""`Take`: the cassette of one attempt at one eval case."""

from collections.abc import Callable
from typing import Any, Literal

from agentic_test.api.cassette import opened
from agentic_test.cassette.interactions import Durations, FunctionCall, Invocation, Note
from agentic_test.cassette.lookup import Source
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.saving import SavePolicy
from agentic_test.errors import CassetteError, CassetteMismatchError
from agentic_test.wire.bodies import JsonBody

_TIMEOUT = "timeout"


class Take:
    """Records or replays one trial, from its creation until `end`.

    Unlike a test's cassette, a take is saved whatever the verdict, and even with no call in it.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self._recorder = opened(Recorder(source, options, policy=SavePolicy(all_or_nothing=True)))
        self._lookup = self._recorder.lookup
        # After `end`: the outage that kept the take from being saved, if there was one.
        self.outage: str | None = None

    @property
    def problem(self) -> CassetteError | None:
        """The error that makes the take stale, if there is one."""
        return self._recorder.error

    @property
    def allowed_miss(self) -> CassetteMismatchError | None:
        """The first miss that a stale recording was allowed to answer."""
        return self._lookup.stale

    @property
    def hidden_values(self) -> set[str]:
        """The secrets in the trial's requests that only the recording run knew of."""
        return set(self._lookup.tolerant.hidden_values) if self._lookup.tolerant else set()

    @property
    def replaying(self) -> bool:
        """Whether no call may go live."""
        return self._recorder.replay_only

    @property
    def source(self) -> Literal["live", "replayed", "mixed"]:
        """Where the answers came from. An update can mix the two."""
        replayed = [call.replayed for call in self._recorder.calls] or [self.replaying]
        if all(replayed):
            return "replayed"
        return "mixed" if any(replayed) else "live"

    def settle_durations(self, measured: Durations) -> Durations | None:
        """The durations of the run in which the agent really worked. The take keeps them.

        There are none if the take lacks them, or if only some of the agent's calls were live.
        """
        recorder = self._recorder
        own = [c for c in recorder.calls if c.purpose in ("", "agent", "tool") and not c.is_shared]
        lookup = self._lookup
        if own and all(call.is_staged for call in own):
            lookup.durations = lookup.staged.durations
        elif not any(call.replayed for call in own):
            if own or not (self.replaying or lookup.stored):
                lookup.durations = measured
        elif any(call.is_new for call in own):
            lookup.durations = None
        return lookup.durations

    def remember(self, name: str, given: dict[str, Any], work: Callable[[], Any]) -> Any:
        """The JSON value that `work` returned when the take was recorded. It is kept as a note."""
        request = Invocation(name, JsonBody(given))
        call = self._recorder.begin(request, purpose=name)
        if isinstance(call.recording, FunctionCall):
            return call.recording.result
        with call.progress.noting_failure():
            result = work()
        call.complete(Note(request, result))
        return result

    def mark_timed_out(self) -> None:
        """Note that the agent timed out. A replay is too quick to time out by itself."""
        if not self.replaying:
            self._recorder.log.drop_unfinished()
            self.remember(_TIMEOUT, {}, lambda: True)

    def replays_a_timeout(self) -> bool:
        """Whether the agent has reached the point at which its time ran out in the recording."""
        left = [recording.purpose for recording in self._lookup.unused().values()]
        if not (self.replaying and left == [_TIMEOUT]):
            return False
        self._recorder.clear_errors()  # The miss is the call that was under way at the timeout.
        return bool(self.remember(_TIMEOUT, {}, lambda: True))

    @property
    def earlier_one_kept(self) -> bool:
        """After `end`: whether the file was left alone because no model call succeeded."""
        return self._recorder.saver.earlier_take_kept

    def end(self, *, keep: bool, passed: bool, crashed: bool) -> None:
        """Stop, and save the take if `keep` is true. Read `problem` and `outage` afterwards.

        An agent that `crashed` has not made its later calls, and that does not make the take stale.
        """
        recorder = self._recorder
        try:
            # A stale take must not lose what this trial did not ask for.
            is_stale = self.replaying and bool(self._lookup.unused())
            recorder.finish(succeeded=keep and not is_stale, raise_error=False, passed=passed)
            if recorder.saver.can_save and (lost := recorder.saver.lost_calls()):
                self.outage = lost[0].reason
            if keep and not (self.problem or crashed):
                recorder.verify_used()
        except CassetteError as error:
            recorder.fail(error)
