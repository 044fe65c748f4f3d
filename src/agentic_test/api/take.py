"""`Take`: the cassette of one attempt at one eval case."""

import threading
from collections.abc import Callable
from typing import Any, Literal

from agentic_test.api.cassette import opened
from agentic_test.cassette import verdicts
from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.interactions import Durations, FunctionCall, Invocation, Note
from agentic_test.cassette.lookup import CHECKS, SEARCHES, Detour, Source
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.saving import SavePolicy
from agentic_test.cassette.storage.cassette_file import read_if_sound
from agentic_test.errors import CassetteError, CassetteMismatchError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.trace.plain import copied
from agentic_test.wire.bodies import JsonBody

_TIMEOUT = "timeout"


class Take:
    """Records or replays one trial, from its creation until `end`.

    Unlike a test's cassette, a take is saved whatever the verdict, and even with no call in it.
    It holds nothing of an agent that `is_remote`, which is asked in replay too.
    """

    def __init__(self, source: Source, options: Options, *, is_remote: bool = False) -> None:
        self._recorder = opened(Recorder(source, options, policy=SavePolicy(all_or_nothing=True)))
        self._lookup = self._recorder.lookup
        # After `end`: the outage that kept the take from being saved, if there was one.
        self.outage: str | None = None
        self._is_remote = is_remote
        self._ending = threading.Lock()
        # This attempt's verdict on each check, by the check's key.
        self._verdicts: dict[str, dict[str, Any]] = {}
        # Whether each search for a text that redaction hides has found it.
        self.searches: dict[str, bool] = {}
        if self._lookup.calls_models:
            self._lookup.forget_verdicts()
        if is_remote:  # An older take holds the agent's replies.
            for number, recording in self._lookup.index.unused().items():
                if recording.purpose in ("agent", _TIMEOUT):
                    self._lookup.index.use(number)

    @property
    def problem(self) -> CassetteError | None:
        """The error that makes the take stale, if there is one."""
        return self._recorder.error

    @property
    def branch(self) -> Detour | None:
        """What answers once the attempt has left the take, if it may."""
        return self._lookup.detour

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
        return self._lookup.is_offline

    @property
    def calls_models(self) -> bool:
        """Whether the model is live and the tools are frozen."""
        return self._lookup.calls_models

    @property
    def source(self) -> Literal["live", "replayed", "mixed"]:
        """Where the answers came from. An update can mix the two."""
        replayed = [call.replayed for call in self._recorder.calls] or [self.replaying]
        if self._is_remote:
            replayed = [False, *(call.replayed for call in self._recorder.calls)]
        if all(replayed) and not self._lookup.calls_models:
            return "replayed"
        return "mixed" if any(replayed) else "live"

    def settle_durations(self, measured: Durations) -> Durations | None:
        """The durations of the run in which the agent really worked. The take keeps them.

        There are none if the take lacks them, or if only some of the agent's calls were live.
        """
        recorder = self._recorder
        own = [c for c in recorder.calls if c.purpose in ("", "agent", "tool") and not c.is_shared]
        own = [call for call in own if not call.earlier]  # A tool that runs again is no new run.
        lookup = self._lookup
        if self._is_remote or lookup.calls_models:
            return measured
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
            return copied(call.recording.result)
        with call.progress.noting_failure():
            result = work()
        call.complete(Note(request, result))
        return result

    @property
    def _own_calls(self) -> list[CallRecord]:
        return verdicts.own_calls(self._recorder.calls)

    @property
    def is_kept(self) -> bool:
        """Whether the mode records or replays it."""
        return self._recorder.mode is not CassetteMode.LIVE

    @property
    def has_replayed(self) -> bool:
        """Whether the agent has been given a stored answer, which may hold placeholders."""
        return any(call.replayed for call in self._own_calls)

    @property
    def needs_verdicts(self) -> bool:
        """Whether it may store this attempt's verdicts, or has stored a failure."""
        if self._lookup.options.is_branch:  # The stored verdicts are those of another run.
            return False
        if not self.replaying:
            return self.is_kept
        stored = self._lookup.stored_facts.get(CHECKS, {}).values()
        return not all(verdict.get("passed") and "value" not in verdict for verdict in stored)

    def live_verdict(self, key: str) -> tuple[dict[str, Any], str] | None:
        """A check's stored verdict and why it stands, if the check fell short of full credit."""
        if stored := self._lookup.stored_facts.get(CHECKS, {}).get(key):
            is_full = stored.get("passed") and "value" not in stored
            if why := verdicts.why_it_stands(stored | {"passed": is_full}, self._own_calls):
                return stored, why
        return None

    def note_verdict(self, key: str, *, passed: bool, value: float | None) -> None:
        """Keep a check's verdict for `end`. Of two checks with one key, a failure counts."""
        verdict: dict[str, Any] = {"passed": passed}
        if value is not None and value < 1:
            verdict["value"] = value
        if self._verdicts.get(key, {}).get("passed", True):
            self._verdicts[key] = verdict

    def live_search(self, key: str) -> bool | None:
        """Whether the live run found a text where replay has a placeholder. None if unknown."""
        found: bool | None = self._lookup.stored_facts.get(SEARCHES, {}).get(key)
        return found

    def _store_verdicts(self) -> None:
        """Make the verdicts facts of the take, unless they only come from replaying it."""
        lookup, calls = self._lookup, self._own_calls
        if not any(call.is_new for call in calls) and (calls or lookup.stored):
            return
        stored = lookup.stored_facts.get(CHECKS, {})
        # A check that has been taken out may come back.
        facts = {key: one for key, one in stored.items() if self.live_verdict(key)}
        for key, verdict in self._verdicts.items():
            facts[key] = verdict
            if verdict != {"passed": True}:
                facts[key] = verdicts.failure(calls, lookup.redactor, stored.get(key)) | verdict
        lookup.facts |= {CHECKS: facts, SEARCHES: self.searches}

    @property
    def can_replay_earlier_one(self) -> bool:
        """Whether the file holds a take that is not known to be stale."""
        earlier, key = read_if_sound(self._lookup.file.source), self._lookup.index.matcher.key
        if earlier is None or earlier.incomplete:
            return False
        first_live = next((call for call in self._recorder.calls if call.is_new), None)
        if first_live is None:
            return True
        return key(first_live.request) in (key(one.request) for one in earlier.interactions)

    def mark_timed_out(self) -> None:
        """Note that the agent timed out. A replay is too quick to time out by itself."""
        if not (self.replaying or self._is_remote):
            self._recorder.log.drop_unfinished()
            self.remember(_TIMEOUT, {}, lambda: True)

    def mark_cut_short(self) -> None:
        """Note that we stopped the attempt through no fault of its own, so its answers are good."""
        self._recorder.saver.was_stopped = True

    def abandon(self) -> None:
        """Keep what was paid for, from any thread, since the process may exit before `end`."""
        with self._ending:  # A take that is being saved is waited for.
            if not self._recorder.closed:
                self._recorder.abandon()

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
            if keep and recorder.saver.can_save:
                self._store_verdicts()
                recorder.saver.has_verdict = passed and not recorder.saver.lost_calls()
            # A stale take must not lose what this trial did not ask for.
            is_stale = self.replaying and bool(self._lookup.unused())
            with self._ending:
                recorder.finish(succeeded=keep and not is_stale, raise_error=False, passed=passed)
            if recorder.saver.can_save and (lost := recorder.saver.lost_calls()):
                self.outage = lost[0].reason
            if keep and not (self.problem or crashed):
                recorder.verify_used()
        except CassetteError as error:
            recorder.fail(error)
