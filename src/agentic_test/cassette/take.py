"""A take: the cassette of one attempt at one eval case."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentic_test.cassette.cassette import Cassette
from agentic_test.cassette.options import Options
from agentic_test.cassette.saving import Saved, lost_calls, save
from agentic_test.errors import CassetteError
from agentic_test.wire.bodies import Body
from agentic_test.wire.messages import Response

_TIMEOUT = "timeout"


class Take(Cassette):
    """Unlike a test's cassette, it is saved whatever the verdict, even with no call in it."""

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options, ambient=True)
        self.outage: str | None = None
        self._keep = False

    @property
    def problem(self) -> CassetteError | None:
        return self._recorder.error

    @property
    def replaying(self) -> bool:
        return self._recorder.replay_only

    @property
    def source(self) -> str:
        """Where the answers came from: "live", "replayed" or, in an update, "mixed"."""
        recorder = self._recorder
        replayed = {play.number is not None for play in recorder.plays} or {recorder.replay_only}
        return "mixed" if len(replayed) == 2 else "replayed" if True in replayed else "live"

    def remembered(self, name: str, given: dict[str, Any], work: Callable[[], Any]) -> Any:
        """The JSON value that `work` gave when the take was recorded."""
        collector = self._recorder.play_function(name, given, name)
        if recorded := collector.response:
            return recorded.body.value
        with collector.noting_failure():
            value = work()
        collector.settle(Response(200, {}, Body("json", value)))
        return value

    def mark_timed_out(self) -> None:
        """Replay is too quick to time out, so the take has to say that it did."""
        recorder = self._recorder
        if not recorder.replay_only:
            # Only the calls that were under way go. A stream that its reader had left stays.
            over = [play for play in recorder.plays if play.collector.ending]
            recorder.plays[:] = [
                p for p in over if p.collector.response or p.collector.ending == "failed"
            ]
            self.remembered(_TIMEOUT, {}, lambda: True)

    def replays_a_timeout(self) -> bool:
        """Whether the agent has got as far as it had when its time ran out."""
        recorder = self._recorder
        left = [
            recorder.recordings.exchanges[number].purpose for number in recorder.recordings.unused()
        ]
        if not (recorder.replay_only and left == [_TIMEOUT]):
            return False
        recorder.error = None  # It is the call that was under way.
        return bool(self.remembered(_TIMEOUT, {}, lambda: True))

    def end(self, *, keep: bool) -> None:
        """Afterwards `problem` says whether the take is stale, and `outage` whether it is lost."""
        self._keep = keep
        try:
            self._finish(clean=True, quiet=True)
            if keep and not self.problem:
                self._verify_used()
        except CassetteError as error:
            self._recorder.note(error)

    def _save(self, *, clean: bool) -> Saved:
        self.outage = next(iter(lost_calls(self._recorder)), None)
        if self.outage or not (clean and self._keep):
            return Saved()
        return save(self._recorder, clean=True, even_empty=True)
