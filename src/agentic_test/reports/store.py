"""A project's saved runs: finding, listing and removing them.

Lists, plots and searches read a summary that is derived from each run's journal.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import TypeAdapter

from agentic_test.errors import InputError
from agentic_test.evals.results.records import CaseResult, Record, Trial
from agentic_test.evals.results.statuses import Status, count_gated
from agentic_test.evals.results.totals import NoResult
from agentic_test.files import save_text, state_folder, writing_to
from agentic_test.reports.journal import JOURNAL, Journal, is_running, read_run
from agentic_test.reports.run_ids import date_of, run_name
from agentic_test.reports.run_report import RunReport
from agentic_test.validation_messages import did_you_mean

PAGE = "report.html"
SUMMARY = "summary.json"
# Each case's pass rate and score under "results", and each attempt's thread id under "threads".
CASES = "cases.json"
_HISTORY = 20
_ID = re.compile(r"[\w-]{1,100}")

Points = dict[str, tuple[float, float | None]]
_POINTS = TypeAdapter(Points)


class Summary(Record):
    """A run in a few figures. `cases` and `passed` include advisory cases, and `gated` does not."""

    id: str
    state: str
    cases: int
    passed: int
    pass_rate: float | None
    # It has no default, so a summary whose rate still counts outages is derived again.
    no_result: NoResult
    score: float | None
    gated: dict[Status, int]
    name: str = ""
    kind: Literal["evals", "traces"] = "evals"
    commit: str | None = None
    branch: str | None = None
    selection: list[str] = []
    stopped: bool = False
    attempts: int = 0
    variants: int = 1

    @classmethod
    def of(cls, run: RunReport) -> "Summary":
        """The summary of a run."""
        selection = run.selection
        if run.shard and not selection:
            selection = [f"--shard={run.shard.index}/{run.shard.count}"]
        return cls(
            id=run.id,
            state=run.state,
            cases=len(run.cases),
            passed=sum(case.passed for case in run.cases),
            pass_rate=run.pass_rate,
            no_result=run.no_result,
            score=run.score,
            gated=count_gated(run.cases, running=run.running),
            name=run.name,
            kind=run.kind,
            commit=run.commit,
            branch=run.branch,
            selection=selection,
            stopped=bool(run.stopped),
            attempts=len(run.trials),
            variants=len({case.variant for case in run.cases}),
        )

    @property
    def date(self) -> str:
        """When the run began."""
        return date_of(self.id)

    @property
    def verdict(self) -> str:
        """Its state, or "stopped" or "stale" if that says better why it did not pass."""
        if self.state not in ("passed", "failed"):
            return self.state
        if self.stopped:
            return "stopped"
        if self.gated["STALE"] and not (self.gated["FAIL"] or self.gated["ERROR"]):
            return "stale"
        return self.state

    @property
    def is_partial(self) -> bool:
        """Whether some of the project's cases were left out, or did not run."""
        return bool(self.selection) or self.verdict in ("interrupted", "stopped")

    @property
    def has_results(self) -> bool:
        """Whether it has ended, and some case passed or failed."""
        return self.state != "running" and bool(self.passed or self.gated.get("FAIL"))

    @property
    def gated_text(self) -> str:
        """The gated cases that passed, out of all, such as "3/4"."""
        return f"{self.gated.get('PASS', 0)}/{sum(self.gated.values())}"


def _points_of(run: RunReport) -> Points:
    """The pass rate and the score of each case that has a result, by its title."""
    rates = ((case, case.pass_rate) for case in run.cases)
    return {case.title: (rate, case.score) for case, rate in rates if rate is not None}


def _save_summary(folder: Path, run: RunReport) -> None:
    """Write the files that are derived from a run's journal."""
    threads = [attempt.thread_id for attempt in run.trials]
    save_text(folder / CASES, json.dumps({"results": _points_of(run), "threads": threads}))
    save_text(folder / SUMMARY, json.dumps(Summary.of(run).model_dump()))


def attempt_in(run: RunReport, thread: str) -> tuple[CaseResult, Trial] | None:
    """The attempt with this thread id, and its case."""
    attempts = ((case, attempt) for case in run.cases for attempt in case.attempts)
    return next((pair for pair in attempts if pair[1].thread_id == thread), None)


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
            _save_summary(folder, run)

    def ids(self) -> list[str]:
        """The ids of the saved runs, oldest first."""
        if not self.folder.is_dir():
            return []
        folder = str(self.folder)  # Making a Path for each of a thousand runs is slow.
        return sorted(id for id in os.listdir(folder) if os.path.exists(f"{folder}/{id}/{JOURNAL}"))

    def has(self, id: str) -> bool:
        """Whether a run has exactly this id. A path is no id."""
        return bool(_ID.fullmatch(id)) and (self.folder / id / JOURNAL).exists()

    def find(self, name: str = "latest") -> Path:
        """The path of a run, given its id or the start of it, `latest`, `previous` or a path."""
        if self.has(name):
            return self.folder / name
        ids = self.ids()
        by_age = dict(zip(("latest", "previous"), reversed(ids), strict=False))
        if name in by_age:
            return self.folder / by_age[name]
        fitting = [id for id in ids if name and id.startswith(name)]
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

    def _read_and_summarise(self, id: str) -> RunReport:
        """Read a run that is going on, was killed or is an older release's."""
        run = read_run(self.folder / id)
        if not run.running:
            with suppress(OSError):  # The folder may be read-only.
                _save_summary(self.folder / id, run)
        return run

    def summary(self, id: str) -> Summary:
        """A run's summary, without reading its conversations if possible."""
        try:
            summary = Summary.model_validate(json.loads((self.folder / id / SUMMARY).read_bytes()))
        except (OSError, ValueError):
            try:
                summary = Summary.of(self._read_and_summarise(id))
            except InputError:
                summary = Summary(
                    id=id,
                    state="unreadable",
                    cases=0,
                    passed=0,
                    pass_rate=None,
                    no_result=NoResult(),
                    score=None,
                    gated={},
                )
        summary.id = id
        return summary

    def _points(self, id: str) -> Points:
        with suppress(OSError, ValueError, LookupError, TypeError):
            index = json.loads((self.folder / id / CASES).read_bytes())
            return _POINTS.validate_python(index["results"])
        with suppress(InputError):
            return _points_of(self._read_and_summarise(id))
        return {}

    def history(self, run: RunReport) -> dict[str, Points]:
        """The cases' results in the runs up to this one, by the name of each run."""
        earlier = [id for id in self.ids() if id < run.id][-(_HISTORY - 1) :]
        points = {run_name(id): self._points(id) for id in earlier}
        return points | {run_name(run.id): _points_of(run)}

    def one_before(self, id: str) -> str | None:
        """The id of the last earlier run that has a result, and can be compared with this one."""
        own = self.summary(id)

        def is_comparable(run: Summary) -> bool:
            if (run.kind, run.branch) != (own.kind, own.branch) or not run.has_results:
                return False
            if max(run.variants, own.variants) <= 1:
                return True
            return not self._points(run.id).keys().isdisjoint(self._points(id))

        earlier = (self.summary(other) for other in reversed(self.ids()) if other < id)
        return next((run.id for run in earlier if is_comparable(run)), None)

    def find_thread(self, thread: str) -> tuple[RunReport, CaseResult, Trial] | None:
        """The attempt with this thread id, with its run and its case."""
        for id in reversed(self.ids()):
            index = self.folder / id / CASES
            searched = index if index.exists() else self.folder / id / JOURNAL
            if json.dumps(thread).encode() in searched.read_bytes():
                run = read_run(self.folder / id)
                if found := attempt_in(run, thread):
                    return run, *found
        return None

    def clean(self, keep: int) -> int:
        """Delete all but the newest `keep` runs and those still running. Returns how many went."""
        ids = self.ids()
        old = [id for id in ids[: max(len(ids) - keep, 0)] if not is_running(self.folder / id)]
        for id in old:
            shutil.rmtree(self.folder / id)
        return len(old)
