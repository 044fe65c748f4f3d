"""`Branch`: a replay that leaves its recording at some point, and still touches nothing.

Its recorder only replays, so whatever a branch does not answer or let go live is refused.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

from agentic_test.branching.coverage import offered_in, require_covered
from agentic_test.branching.output_tools import OUTPUT_TOOLS
from agentic_test.branching.steps import Step, read_steps
from agentic_test.cassette.interactions import (
    AnyRequest,
    Interaction,
    RecordedRequest,
    touches_state,
)
from agentic_test.cassette.lookup import Match, Wanted, first_match
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.tolerant import TolerantSearch
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.ways import IN_OWN_FILE, in_shared_file
from agentic_test.errors import CassetteError, SettingsError
from agentic_test.wire import interception
from agentic_test.wire.calls import Handler, Layer, purpose
from agentic_test.wire.tool_dispatch import TOOL_HOOKS, Reach, ToolHandler


class Branch(Handler, ToolHandler):
    """Finds the answers of one recorder. A subclass sets `has_left`, and overrides `after`."""

    layer = Layer.MOCK
    # Whether model calls go live once it has left the recording.
    calls_models = False

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.lookup = recorder, recorder.lookup
        self.has_left = False

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of the recording."""
        return read_steps(self.lookup.index.recordings)

    @contextmanager
    def attached(self) -> Iterator[Self]:
        """Answer for the recorder during a block."""
        self.lookup.detour = self
        with interception.attached(self):
            yield self

    def find(self, wanted: Wanted, usual: Callable[[], Match | None]) -> Match | None:
        """The answer to a request. `usual` finds what a plain replay would."""
        if self.has_left:
            return self.after(wanted)
        return usual()

    def after(self, wanted: Wanted) -> Match | None:
        """The answer once it has left: a recording of the request, however often it is sent."""
        lookup, index = self.lookup, self.lookup.index
        if match := first_match((in_shared_file, *IN_OWN_FILE), lookup, wanted):
            return match
        key = lookup.key_of(wanted)
        number = max((number for number in index.used if index.keys[number] == key), default=None)
        if number is None and touches_state(wanted.request):
            return self._spelt_otherwise(wanted)
        return lookup.match(wanted.redacted, number)

    def _spelt_otherwise(self, wanted: Wanted) -> Match | None:
        """The last used recording that differs only by spelling or by redaction."""
        lookup, index = self.lookup, self.lookup.index
        used = [index.recordings[number] for number in sorted(index.used, reverse=True)]
        again = RecordingIndex(used, index.matcher)
        if found := TolerantSearch(again, lookup.redactor(), replay_only=True).take(wanted.request):
            return Match(found[0], used[found[1]])
        return None

    def goes_live(self, wanted: Wanted) -> bool:
        """Whether a call without an answer may be made. A tool of `run_tools` is allowed to run."""
        return self.has_left and wanted.runs_anyway


class CheckedBranch(Branch):
    """Can check the tools of each request, before the model's answer lets any of them run.

    Only then have the frameworks said which tools they run, and are a test's mocks in place.
    `mocked` names the tools that need no recording.
    """

    def __init__(self, recorder: Recorder, mocked: Collection[str] = ()) -> None:
        super().__init__(recorder)
        self._mocked = mocked
        self._recordings: list[Interaction] = list(self.lookup.index.recordings)
        self.reach: dict[str, Reach] = {}
        self._covered: set[tuple[str, Reach | None]] = set()

    @contextmanager
    def attached(self) -> Iterator[Self]:
        """Answer for the recorder during a block, and hear from the frameworks."""
        with interception.held_with_threads(TOOL_HOOKS), OUTPUT_TOOLS.held(), super().attached():
            yield self

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Note which tools we would see run. What a framework says counts first."""
        for name in names:
            if reach != "named" or name not in self.reach:
                self.reach[name] = reach

    def check_offer(self, request: AnyRequest) -> None:
        """Raise SettingsError if the model could call a tool that would then run for real."""
        is_to_model = isinstance(request, RecordedRequest) and not request.is_service_call
        if not (is_to_model and purpose.get() in ("", "agent", "tool")):
            return
        assert isinstance(request, RecordedRequest)
        offered = {(name, self.reach.get(name)) for name in offered_in([request])}
        if not offered <= self._covered:
            options = self.lookup.options
            require_covered([request], options, self._mocked, self._recordings, self.reach)
            self._covered |= offered


class PlainReplay(CheckedBranch):
    """Never leaves its recording, and keeps the `refusal` of a tool that would run for real."""

    refusal: SettingsError | None = None

    def find(self, wanted: Wanted, usual: Callable[[], Match | None]) -> Match | None:
        """The recorded answer, unless the request is refused."""
        try:
            self.check_offer(wanted.request)
        except SettingsError as error:
            self.refusal = error
            raise self.recorder.fail(CassetteError(str(error))) from None
        return usual()

    def unused_steps(self) -> dict[int, Interaction]:
        """The exchanges of the steps that the run has left out, by their numbers in the file."""
        used = self.lookup.index.used
        return {step.position: step.exchange for step in self.steps if step.position not in used}
