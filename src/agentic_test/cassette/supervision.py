"""What a test runner tells a cassette about the run, beyond how the cassette's own block ended.

A block in a fixture ends normally even if the test failed, and cannot see that other tests use the
same file. The pytest plugin knows both.
"""

from collections.abc import Callable
from pathlib import Path

from agentic_test.cassette.ownership import FileUse
from agentic_test.cassette.transaction import Dependencies
from agentic_test.project.mode_names import CassetteMode


class Supervisor:
    """Watches one open cassette. This base class stands for a run without a test runner."""

    # The test to which the cassette belongs, unless it outlives single tests.
    test: object = None
    dependencies: Dependencies | None = None

    def mode_for(self, mode: CassetteMode, use: FileUse) -> CassetteMode:
        """The mode in which to open the file, given the one that was asked for."""
        return mode

    def running_test(self) -> object:
        """If the cassette outlives single tests: a value that is different for each test."""
        return None

    def note_call(self, replay_note: Callable[[], str] | None) -> None:
        """Learn of a call. If it was replayed, the note says so, for a test that fails."""

    def saw_failure(self) -> bool:
        """Whether a test has failed, or the run was interrupted, since the cassette opened."""
        return False

    def saw_skip(self) -> bool:
        """Whether a test has stopped early without failing since the cassette opened."""
        return False

    def note_loss(self) -> None:
        """Learn that the cassette has closed with a call that an outage left unanswered."""

    def saw_loss(self) -> bool:
        """Whether that has happened to another cassette since this one opened."""
        return False

    def saw_interrupt(self) -> bool:
        """Whether the run was interrupted."""
        return False

    def saw_calls(self) -> bool:
        """Whether any cassette of this cassette's test has had a call."""
        return False


class Runner:
    """Makes the supervisors of a run. A test runner replaces this part of the `Run`."""

    def supervise(self, path: Path) -> Supervisor:
        """The supervisor for a cassette that opens now."""
        return Supervisor()
