"""Saved runs. docs/formats.md describes the files.

A run is a journal of JSON lines, each written whole as its attempt finishes. Its process holds a
lock meanwhile, so a journal with no last line and no lock is of a run that was killed.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field

from agentic_test.errors import InputError
from agentic_test.evals.results import CaseResult, Record, Trial
from agentic_test.files import save_text, shown, state_folder, writing_to
from agentic_test.problems import did_you_mean
from agentic_test.reports.run import Run

VERSION = 1
JOURNAL = "run.jsonl"
MAX_SIZE = 2**30
_HISTORY = 20


class Point(Record):
    pass_rate: float
    score: float | None


class Summary(Record):
    """What lists and plots need of a run, so that they need not read its conversations."""

    id: str
    state: str
    cases: int
    passed: int
    pass_rate: float
    score: float | None
    points: dict[str, Point] = Field(default_factory=dict)

    @classmethod
    def of(cls, run: Run) -> "Summary":
        return cls(
            id=run.id,
            state=run.state,
            cases=len(run.cases),
            passed=sum(case.passed for case in run.cases),
            pass_rate=run.pass_rate,
            score=run.score,
            points={
                case.title: Point(pass_rate=case.pass_rate, score=case.score)
                for case in run.cases
                if case.attempts and not case.stale
            },
        )


def _without_conversation(trial: Trial) -> Trial:
    checks = [check.model_copy(update={"description": "", "reason": ""}) for check in trial.checks]
    return trial.model_copy(update={"turns": [], "checks": checks, "error": None, "cause": None})


class Journal:
    def __init__(self, folder: Path, run: Run, *, conversations: bool) -> None:
        self.folder, self._run, self._conversations = folder, run, conversations
        self._numbers = {id(case): number for number, case in enumerate(run.cases)}
        head = run.model_dump(by_alias=True, exclude={"cases": {"__all__": {"attempts", "reason"}}})
        save_text(folder / JOURNAL, json.dumps({"version": VERSION, "run": head}) + "\n")

    def _append(self, entry: dict[str, Any]) -> None:
        path = self.folder / JOURNAL
        with writing_to(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def add(self, case: CaseResult, trial: Trial) -> None:
        kept = trial if self._conversations else _without_conversation(trial)
        self._append({"case": self._numbers[id(case)], "trial": kept.model_dump(by_alias=True)})

    def end(self) -> None:
        late = {"interrupted", "duration_ms", "objections", "comparison"}
        self._append({"end": self._run.model_dump(by_alias=True, include=late)})
        save_text(self.folder / "summary.json", json.dumps(Summary.of(self._run).model_dump()))


def _is_running(folder: Path) -> bool:
    if not (folder / "lock").exists():
        return False
    try:
        with FileLock(folder / "lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return False


def _checked(entry: Any, path: Path) -> Any:
    version = entry.get("version") if isinstance(entry, dict) else None
    if version != VERSION:
        newer = isinstance(version, int) and version > VERSION
        cause = (
            f"its format version {version} is newer. Upgrade agentic-test"
            if newer
            else "this is no run"
        )
        raise InputError(f"{shown(path)}:1: {cause}.")
    return entry


def read_run(path: Path) -> Run:
    """From a run's folder, its journal, or a JSON report."""
    path = path / JOURNAL if path.is_dir() else path
    running, line = _is_running(path.parent), 1  # Asked first: it may end while we read.
    try:
        if path.stat().st_size > MAX_SIZE:
            raise InputError(f"{shown(path)}:1: it is over the limit of {MAX_SIZE // 2**20} MB.")
        data = path.read_bytes()
        if path.suffix != ".jsonl":
            return Run.model_validate(_checked(json.loads(data), path))
        head, *entries = data.split(b"\n")[:-1]  # What follows the last line end is half written.
        top = _checked(json.loads(head), path)["run"] | {
            "interrupted": not running,
            "running": running,
        }
        attempts: list[tuple[int, Trial]] = []
        for line, entry in enumerate(map(bytes.decode, entries), 2):  # noqa: B007
            if "end" in (value := json.loads(entry)):
                top |= value["end"] | {"running": False}
            else:
                attempts.append((value["case"], Trial.model_validate(value["trial"])))
        run = Run.model_validate(top)
        for number, trial in sorted(attempts, key=lambda pair: pair[1].attempt):
            run.cases[number].attempts.append(trial)
        return run
    except OSError as error:
        raise InputError(f"Cannot read the run {shown(path)}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        line = max(line, getattr(error, "lineno", 1))
        raise InputError(
            f"{shown(path)}:{line}: this is no whole run. Run the evals again."
        ) from None


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.folder = root / ".agentic-test" / "runs"

    @contextmanager
    def journal(self, run: Run, *, conversations: bool = True) -> Iterator[Journal]:
        folder = state_folder(self._root) / "runs" / run.id
        with writing_to(folder):
            folder.mkdir(parents=True)
        with FileLock(folder / "lock"):
            journal = Journal(folder, run, conversations=conversations)
            yield journal
            journal.end()

    def ids(self) -> list[str]:
        """The oldest first."""
        return sorted(path.parent.name for path in self.folder.glob(f"*/{JOURNAL}"))

    def find(self, name: str = "latest") -> Path:
        """A run by its id or the start of it, `latest`, `previous`, or a path."""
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

    def load(self, name: str = "latest") -> Run:
        return read_run(self.find(name))

    def summary(self, id: str) -> Summary:
        with suppress(OSError, ValueError):
            return Summary.model_validate(
                json.loads((self.folder / id / "summary.json").read_bytes())
            )
        try:
            return Summary.of(read_run(self.folder / id))
        except InputError:
            return Summary(id=id, state="unreadable", cases=0, passed=0, pass_rate=0, score=None)

    def history(self, run: Run) -> list[Summary]:
        """The runs up to this one, for a plot."""
        earlier = [id for id in self.ids() if id < run.id][-(_HISTORY - 1) :]
        return [*map(self.summary, earlier), Summary.of(run)]

    def find_thread(self, thread: str) -> tuple[Run, CaseResult, Trial] | None:
        for id in reversed(self.ids()):
            if json.dumps(thread).encode() in (self.folder / id / JOURNAL).read_bytes():
                run = read_run(self.folder / id)
                for case in run.cases:
                    for trial in case.attempts:
                        if trial.thread_id == thread:
                            return run, case, trial
        return None

    def clean(self, keep: int) -> int:
        ids = self.ids()
        old = [id for id in ids[: max(len(ids) - keep, 0)] if not _is_running(self.folder / id)]
        for id in old:
            shutil.rmtree(self.folder / id)
        return len(old)
