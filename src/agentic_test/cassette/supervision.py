"""What a test runner tells a cassette about the run, beyond how the cassette's own block ended.

A block in a fixture ends normally even if the test failed, and cannot see that other tests use the
same file. The pytest plugin knows both.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from agentic_test.cassette.ownership import FileUse
from agentic_test.cassette.transaction import Dependencies
from agentic_test.project.mode_names import CassetteMode

# A "skip" is any early end of a test that does not fail, and a "loss" a call that an outage left
# unanswered. An "interrupt" also counts as a failure.
Event = Literal["call", "failure", "skip", "loss", "interrupt"]


class Supervisor:
    """Watches one open cassette. `events` counts what happens in the whole run."""

    # The test to which the cassette belongs, unless it outlives single tests.
    test: object = None

    def __init__(self, events: Counter[Event], dependencies: Dependencies | None = None) -> None:
        self.events, self._at_opening, self.dependencies = events, dict(events), dependencies

    def saw(self, event: Event) -> bool:
        """Whether this has happened since the cassette opened."""
        return self.events[event] > self._at_opening.get(event, 0)

    def label(self) -> str:
        """What stands for the cassette's test in a file. It is the same in every run."""
        return ""

    def is_gone(self, label: str) -> bool:
        """Whether the test with this label is known to exist no longer."""
        return True

    def mode_for(self, mode: CassetteMode, use: FileUse) -> CassetteMode:
        """The mode in which to open the file, given the one that was asked for."""
        return mode

    def may_be_whole_run(self) -> bool:
        """False if some tests are known to run in another process, or not at all."""
        return True

    def running_test(self) -> object:
        """If the cassette outlives single tests: a value that is different for each test."""
        return None

    def note_replay(self, note: Callable[[], str]) -> None:
        """Learn that a call was replayed. The note says so, for a test that fails."""


class Runner:
    """Makes the supervisors of a run. A test runner replaces this part of the `Run`."""

    def supervise(self, path: Path) -> Supervisor:
        """The supervisor for a cassette that opens now."""
        return Supervisor(Counter())

    def note_open(self, recorder: Any) -> None:
        """Learn of a `Recorder` that has opened."""
