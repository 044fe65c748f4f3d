"""A project's saved runs: finding, listing and removing them.

Lists, plots and searches read a summary that is derived from each run's journal.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice, takewhile
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock
from pydantic import TypeAdapter

from agentic_test.errors import InputError
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult, Trial, base_title
from agentic_test.evals.results.statuses import Status, count_gated, status_of
from agentic_test.evals.results.totals import NoResult
from agentic_test.files import save_text, state_folder, writing_to
from agentic_test.reports.journal import JOURNAL, Journal, is_running, read_run
from agentic_test.reports.run_ids import date_of, run_name
from agentic_test.reports.run_report import RunReport
from agentic_test.validation_messages import did_you_mean

PAGE = "report.html"
SUMMARY = "summary.json"
# Each case's `Standing` under "cases", and each attempt's thread id under "threads". "results" has
# the pass rates and the scores, which are all that an older release left.
CASES = "cases.json"
_HISTORY = 20
_ID = re.compile(r"[\w-]{1,100}")

Points = dict[str, tuple[float, float | None]]
_POINTS = TypeAdapter(Points)


class Standing(NamedTuple):
    """How one case did in one run. `base` is its title without the variant."""

    title: str
    base: str
    status: Status
    passes: int
    decided: int
    advisory: bool


_STANDINGS = TypeAdapter(list[Standing])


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
    def is_finished(self) -> bool:
        """Whether it ran all the cases that it set out to run."""
        return self.state in ("passed", "failed") and not self.stopped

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


def _standings_of(run: RunReport) -> list[Standing]:
    return [
        Standing(
            case.title,
            base_title(case),
            status_of(case, running=run.running),
            case.passes,
            len(case.decided),
            case.advisory,
        )
        for case in run.cases
    ]


def _results_by_name(cases: list[Standing], by_variant: bool) -> dict[str, bool]:
    """Whether each case passed or failed, by the name under which a comparison pairs it."""
    return {c.title if by_variant else c.base: c.status in ("PASS", "FAIL") for c in cases}


def none_comparable(run: Summary) -> str:
    """What to say of a run that has no comparable run before it."""
    where = f"on the branch {run.branch}" if run.branch else "without a branch"
    return f"No earlier run {where} finished and covers these cases."


def _save_summary(folder: Path, run: RunReport) -> None:
    """Write the files that are derived from a run's journal."""
    threads = [attempt.thread_id for attempt in run.trials]
    index = {"results": _points_of(run), "cases": _standings_of(run), "threads": threads}
    save_text(folder / CASES, json.dumps(index))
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
        """The path of a run, given its id or the start of it, `latest`, `previous` or a path.

        `previous` is the one before the latest, as `one_before` means it.
        """
        if self.has(name):
            return self.folder / name
        ids = self.ids()
        if ids and name == "latest":
            return self.folder / ids[-1]
        if ids and name == "previous":
            return self.folder / self._or_refuse(self.one_before(ids[-1]), self.summary(ids[-1]))
        fitting = [id for id in ids if name and id.startswith(name)]
        if len(fitting) == 1:
            return self.folder / fitting[0]
        if name and Path(name).exists():
            return Path(name)
        if fitting:
            raise InputError(f'"{name}" fits {len(fitting)} runs. Give more of the id.')
        known = ["latest", "previous", *ids[-5:]] if ids else []
        hint = did_you_mean(name, known) or " `agentic-test run` saves one."
        raise InputError(f'No saved run or report is named "{name}".{hint}')

    def load(self, name: str = "latest") -> RunReport:
        """Read the run that `find` finds."""
        return read_run(self.find(name))

    def _read_and_summarise(self, id: str) -> RunReport:
        """Read a run that is going on, was killed or is an older release's."""
        run = read_run(self.folder / id)
        if not run.running:
            with suppress(OSError, InputError):  # The folder may be read-only.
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

    def standings(self, id: str) -> list[Standing]:
        """How each case of a run did, in the run's order. An unreadable run has none."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            index = json.loads((self.folder / id / CASES).read_bytes())
            return _STANDINGS.validate_python(index["cases"])
        with suppress(InputError):
            return _standings_of(self._read_and_summarise(id))
        return []

    def _before(self, id: str) -> Iterator[Summary]:
        """The runs that began before this one, newest first."""
        return (self.summary(other) for other in reversed(self.ids()) if other < id)

    def history(self, run: RunReport) -> dict[str, Points]:
        """The cases' results in this run and the last ones on its branch, by each run's name."""
        alike = (
            other.id
            for other in self._before(run.id)
            if (other.kind, other.branch) == (run.kind, run.branch) and other.state != "running"
        )
        points = {run_name(id): self._points(id) for id in sorted(islice(alike, _HISTORY - 1))}
        return points | {run_name(run.id): _points_of(run)}

    def one_before(self, id: str, earlier: Iterable[Summary] | None = None) -> str | None:
        """The id of the last comparable run: same branch, finished, and covering these cases.

        A caller that has the summaries of the `earlier` runs may give them, newest first.
        """
        if earlier is None:
            earlier = self._before(id)
        return self._last_comparable(self.summary(id), cache(lambda: self.standings(id)), earlier)

    def previous_run(self, run: RunReport) -> RunReport:
        """Like `one_before`, for a run that need not be saved. Raises InputError if none is."""
        own, cases = Summary.of(run), _standings_of(run)
        found = self._last_comparable(own, lambda: cases, self._before(run.id))
        return self.load(self._or_refuse(found, own))

    def passed_between(self, baseline: RunReport, run: RunReport) -> set[str]:
        """The titles of the run's cases that passed on its branch after the baseline.

        Such a run may be partial or stopped, and so be no baseline itself.
        """
        own, cases = Summary.of(run), _standings_of(run)
        titles: set[str] = set()
        for other in takewhile(lambda other: other.id > baseline.id, self._before(run.id)):
            if other.kind == own.kind and other.branch in (own.branch, baseline.branch):
                key = attrgetter("title" if max(other.variants, own.variants) > 1 else "base")
                passed = {key(case) for case in self.standings(other.id) if case.status == "PASS"}
                titles.update(case.title for case in cases if key(case) in passed)
        return titles

    @staticmethod
    def _or_refuse(found: str | None, own: Summary) -> str:
        if found is None:
            raise InputError(
                f'There is no "previous" for run {own.id}. {none_comparable(own)} '
                "Name a run by its id, which `agentic-test runs list` shows."
            )
        return found

    def _last_comparable(
        self, own: Summary, cases: Callable[[], list[Standing]], earlier: Iterable[Summary]
    ) -> str | None:
        best, most = None, 0
        seen: list[Summary] = []
        for run in earlier:
            seen.append(run)
            is_alike = (run.kind, run.branch) == (own.kind, own.branch)
            if not (is_alike and run.is_finished and run.has_results):
                continue
            by_variant = max(run.variants, own.variants) > 1
            now = _results_by_name(cases(), by_variant)
            then = _results_by_name(self.standings(run.id), by_variant)
            # A case that it lacks is new, unless its flags may have left the case out.
            if run.selection not in ([], own.selection) and not now.keys() <= then.keys():
                continue
            wanted = [name for name, has_result in now.items() if has_result] or list(now)
            results = [then[name] for name in wanted if name in then]
            if sum(results) > most:
                best, most = run.id, sum(results)
            # If a case was stale or met an outage, an older run may have a result for more.
            if results and all(results):
                break
        if own.branch and not any(run.branch for run in seen):  # An older release saved them.
            return self._last_comparable(own.model_copy(update={"branch": None}), cases, seen)
        return best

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
