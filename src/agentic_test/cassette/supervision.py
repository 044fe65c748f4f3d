"""What a test runner tells a cassette about the run, beyond how the cassette's own block ended.

A block in a fixture ends normally even if the test failed, and cannot see that other tests use the
same file. The pytest plugin knows both.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from agentic_test.project.mode_names import CassetteMode

if TYPE_CHECKING:
    from agentic_test.cassette.interactions import Interaction
    from agentic_test.cassette.matching.keys import Matcher
    from agentic_test.cassette.storage.cassette_file import CassetteFile


class SharedUse(NamedTuple):
    """The interactions that one test or fixture needed from a file that others may use too."""

    file: "CassetteFile"
    interactions: "list[Interaction]"
    matcher: "Matcher"
    # Whether any of them is new.
    recorded: bool


class Supervisor:
    """Watches one open cassette. This base class stands for a run without a test runner."""

    def mode_for(self, mode: CassetteMode) -> CassetteMode:
        """The mode in which to open the file, given the one that was asked for."""
        return mode

    def running_test(self) -> object:
        """If the cassette outlives single tests: a value that is different for each test."""
        return None

    def note_replay(self, note: Callable[[], str]) -> None:
        """Learn that a call was replayed. `note` says so, for the report of a test that fails."""

    def saw_failure(self) -> bool:
        """Whether a test has failed, or the run was interrupted, since the cassette opened."""
        return False

    def may_be_partial(self) -> bool:
        """Whether tests that did not run under this cassette may need what its file holds."""
        return False

    def note_vcr_file(self) -> None:
        """Learn that the cassette already exists, as a vcrpy file."""

    def note_exhaustive(self) -> None:
        """Learn that the test expects to use every recording of the file."""

    def note_use(self, use: SharedUse) -> None:
        """Learn what a partial run needed, to drop the rest once all tests have run."""


# Each makes the supervisor for a file. Runs can nest in one process, so the last one counts.
supervisors: list[Callable[[Path], Supervisor]] = [lambda path: Supervisor()]
