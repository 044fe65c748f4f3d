"""A project's saved runs: finding, listing and removing them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from agentic_test.errors import InputError
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.files import state_folder, writing_to
from agentic_test.reports.journal import (
    JOURNAL,
    Journal,
    Summary,
    is_running,
    read_run,
)
from agentic_test.reports.run_report import RunReport
from agentic_test.validation_messages import did_you_mean

_HISTORY = 20


class Store:
    """The saved runs of one project."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.folder = root / ".agentic-test" / "runs"

    @contextmanager
    def journal(self, run: RunReport, *, conversations: bool = True) -> Iterator[Journal]:
        """Save a new run while it goes on."""
        folder = state_folder(self._root) / "runs" / run.id
        with writing_to(folder):
            folder.mkdir(parents=True)
        with FileLock(folder / "lock"):
            journal = Journal(folder, run, conversations=conversations)
            yield journal
            journal.end()

    def ids(self) -> list[str]:
        """The ids of the saved runs, oldest first."""
        return sorted(path.parent.name for path in self.folder.glob(f"*/{JOURNAL}"))

    def find(self, name: str = "latest") -> Path:
        """The path of a run, given its id or the start of it, `latest`, `previous` or a path."""
        ids = self.ids()
        by_age = dict(zip(("latest", "previous"), reversed(ids), strict=False))
        fitting = (
            [by_age[name]] if name in by_age else [id for id in ids if name and id.startswith(name)]
        )
        if len(fitting) == 1:
            return self.folder / fitting[0]
        if name and Path(name).exists():
            return Path(name)
        if fitting:
            raise InputError(f'"{name}" fits {len(fitting)} runs. Give more of the id.')
        hint = did_you_mean(name, [*by_age, *ids[-5:]]) or " `agentic-test run` saves one."
        raise InputError(f'No saved run or report is named "{name}".{hint}')

    def load(self, name: str = "latest") -> RunReport:
        """Read the run that `find` finds."""
        return read_run(self.find(name))

    def summary(self, id: str) -> Summary:
        """A run's summary, without reading its conversations if possible."""
        with suppress(OSError, ValueError):
            return Summary.model_validate(
                json.loads((self.folder / id / "summary.json").read_bytes())
            )
        try:
            return Summary.of(read_run(self.folder / id))
        except InputError:
            return Summary(id=id, state="unreadable", cases=0, passed=0, pass_rate=0, score=None)

    def history(self, run: RunReport) -> list[Summary]:
        """The runs up to this one, for a plot."""
        earlier = [id for id in self.ids() if id < run.id][-(_HISTORY - 1) :]
        return [*map(self.summary, earlier), Summary.of(run)]

    def find_thread(self, thread: str) -> tuple[RunReport, CaseResult, Trial] | None:
        """The attempt with this thread id, with its run and its case."""
        for id in reversed(self.ids()):
            if json.dumps(thread).encode() in (self.folder / id / JOURNAL).read_bytes():
                run = read_run(self.folder / id)
                for case in run.cases:
                    for trial in case.attempts:
                        if trial.thread_id == thread:
                            return run, case, trial
        return None

    def clean(self, keep: int) -> int:
        """Delete all but the newest `keep` runs and those still running. Returns how many went."""
        ids = self.ids()
        old = [id for id in ids[: max(len(ids) - keep, 0)] if not is_running(self.folder / id)]
        for id in old:
            shutil.rmtree(self.folder / id)
        return len(old)
