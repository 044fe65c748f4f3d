"""`Run`: all that lasts for one run of pytest or of the command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from agentic_test.project.mode_names import CassetteMode

if TYPE_CHECKING:
    from agentic_test.project.run_stats import CassetteStats, Miss

T = TypeVar("T")


class Run:
    """The state of a run. A script, which has no runner, is one run from its start to its exit."""

    def __init__(
        self, mode_flag: CassetteMode | None = None, stale_flag: str = "", rerun_tools: bool = False
    ) -> None:
        # The value of `--cassette-mode` or `--mode`.
        self.mode_flag = mode_flag
        # The name of the flag that allows stale answers, if it was given.
        self.stale_flag = stale_flag
        # Whether `--rerun-tools` was given.
        self.rerun_tools = rerun_tools
        # Each is called when a cassette closes, with a function that returns the cassette's stats.
        self.on_close: list[Callable[[Callable[[], CassetteStats]], None]] = []
        # Each is called when a stale recording is allowed to answer a request.
        self.on_stale: list[Callable[[Miss], None]] = []
        # Each is called with the `EvalReport` of a plan that has run.
        self.on_report: list[Callable[[Any], None]] = []
        # Whether the run has used the package, and what is called at each use.
        self.is_used = False
        self.on_use: Callable[[], object] | None = None
        # The files whose new versions were held back and then not saved.
        self.not_saved: set[str] = set()
        # The recorders of `cassette_model` and `cassette_function`, which no block closes.
        self._unclosed: list[Any] = []
        self._parts: dict[type, Any] = {}

    def note_use(self) -> None:
        """Say that some code uses the package. The pytest plugin starts only then."""
        self.is_used = True
        if self.on_use:
            self.on_use()

    def part(self, kind: type[T]) -> T:
        """The run's one object of a class from a higher layer. It is made on first use."""
        self.note_use()
        if kind not in self._parts:
            self._parts.setdefault(kind, kind())
        part: T = self._parts[kind]
        return part

    def set_part(self, kind: type[T], part: T) -> None:
        """Use this object for the class, in place of a new one."""
        self._parts[kind] = part

    def add_unclosed(self, recorder: object) -> None:
        """Note a recorder that the pytest plugin or the exit handler must finish."""
        self._unclosed.append(recorder)

    def unclosed(self) -> list[Any]:
        """The noted recorders that are still open, oldest first."""
        for recorder in list(self._unclosed):
            if recorder.closed and recorder in self._unclosed:
                self._unclosed.remove(recorder)
        return list(self._unclosed)


# Runs can nest in one process, as when a test calls the command. The last one counts.
_runs = [Run()]


def current_run() -> Run:
    """The innermost run."""
    return _runs[-1]


@contextmanager
def running(run: Run) -> Iterator[None]:
    """Make a run the current one during a block. It shares the recorders that are still open."""
    run._unclosed = current_run()._unclosed  # noqa: SLF001
    _runs.append(run)
    try:
        yield
    finally:
        _runs.remove(run)
