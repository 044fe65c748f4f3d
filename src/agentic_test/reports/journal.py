"""The files of one saved run. docs/formats.md describes them.

A run is a journal of JSON lines, with one line for each finished attempt. The running process holds
a lock. So a journal with no last line and no lock belongs to a run that was killed.
Lists, plots and searches read a summary that is derived from the journal.
"""

import json
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from agentic_test.errors import InputError
from agentic_test.evals.results.records import CaseResult, Record, Status, Trial, count_gated
from agentic_test.files import save_text, shown, writing_to
from agentic_test.reports.run_ids import date_of
from agentic_test.reports.run_report import RunReport

VERSION = 1
JOURNAL = "run.jsonl"
MAX_SIZE = 2**30
SUMMARY = "summary.json"
# Each case's pass rate and score under "points", and each attempt's thread id under "threads".
CASES = "cases.json"

Points = dict[str, tuple[float, float | None]]


class Summary(Record):
    """A run in a few figures. `cases` and `passed` include advisory cases, and `gated` does not."""

    id: str
    state: str
    cases: int
    passed: int
    pass_rate: float
    score: float | None
    gated: dict[Status, int]
    name: str = ""
    kind: Literal["evals", "traces"] = "evals"
    commit: str | None = None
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
            score=run.score,
            gated=count_gated(run.cases, running=run.running),
            name=run.name,
            kind=run.kind,
            commit=run.commit,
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
        return "stale" if self.gated["STALE"] and not self.gated["FAIL"] else self.state

    @property
    def is_partial(self) -> bool:
        """Whether some of the project's cases were left out, or did not run."""
        return bool(self.selection) or self.verdict in ("interrupted", "stopped")

    @property
    def has_results(self) -> bool:
        """Whether it has ended, and some case passed or failed."""
        return self.state != "running" and bool(self.passed or self.gated.get("FAIL"))

    @property
    def is_measured(self) -> bool:
        """Whether its pass rate says something. That of a wholly stale run does not."""
        return bool(self.attempts) and not (self.verdict == "stale" and self.pass_rate == 0)

    @property
    def gated_text(self) -> str:
        """The gated cases that passed, out of all, such as "3/4"."""
        return f"{self.gated.get('PASS', 0)}/{sum(self.gated.values())}"


def points_of(run: RunReport) -> Points:
    """The pass rate and the score of each case that has a result, by its title."""
    decided = (case for case in run.cases if case.attempts and not case.stale)
    return {case.title: (case.pass_rate, case.score) for case in decided}


def save_summary(folder: Path, run: RunReport) -> None:
    """Write the files that are derived from a run's journal."""
    threads = [attempt.thread_id for attempt in run.trials]
    save_text(folder / CASES, json.dumps({"points": points_of(run), "threads": threads}))
    save_text(folder / SUMMARY, json.dumps(Summary.of(run).model_dump()))


def _without_conversation(attempt: Trial) -> Trial:
    no_text: dict[str, Any] = {
        "description": "",
        "reason": "",
        "judgement": None,
        "unsupported": [],
        "evidence": [],
    }
    checks = [check.model_copy(update=no_text) for check in attempt.checks]
    return attempt.model_copy(
        update={"turns": [], "system_prompts": [], "checks": checks}
        | dict.fromkeys(("error", "cause", "traceback"))
    )


class Journal:
    """Writes a run to its folder while it goes on."""

    def __init__(self, folder: Path, run: RunReport, *, conversations: bool) -> None:
        self.folder, self._run, self._conversations = folder, run, conversations
        self._numbers = {id(case): number for number, case in enumerate(run.cases)}
        self._prompt_numbers: dict[str, int] = {}
        head = run.model_dump(by_alias=True, exclude={"cases": {"__all__": {"attempts", "reason"}}})
        save_text(folder / JOURNAL, json.dumps({"version": VERSION, "run": head}) + "\n")

    def _append(self, entry: dict[str, Any]) -> None:
        path = self.folder / JOURNAL
        with writing_to(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def add(self, case: CaseResult, attempt: Trial) -> None:
        """Save one finished attempt."""
        kept = attempt if self._conversations else _without_conversation(attempt)
        stored = kept.model_dump(by_alias=True, exclude={"system_prompts"})
        entry = {"case": self._numbers[id(case)], "trial": stored}
        if kept.system_prompts:
            entry["prompts"] = list(map(self._text_or_number, kept.system_prompts))
        self._append(entry)

    def _text_or_number(self, prompt: str) -> str | int:
        """Most attempts share a system prompt. It is written once, and then by its number."""
        if prompt in self._prompt_numbers:
            return self._prompt_numbers[prompt]
        self._prompt_numbers[prompt] = len(self._prompt_numbers)
        return prompt

    def end(self) -> None:
        """Mark the run as ended, and save its summary."""
        late = {"interrupted", "stopped", "duration_ms", "objections", "comparison"}
        self._append({"end": self._run.model_dump(by_alias=True, include=late)})
        save_summary(self.folder, self._run)


def is_running(folder: Path) -> bool:
    """Whether a process is still writing the run in this folder."""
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
        cause = "this is not a saved run"
        if isinstance(version, int) and version > VERSION:
            cause = f"its format version {version} is newer. Upgrade agentic-test"
        raise InputError(f"{shown(path)}:1: {cause}.")
    return entry


def _attempt_in(entry: dict[str, Any], earlier_prompts: list[str]) -> Trial:
    own = []
    for prompt in entry.get("prompts", ()):
        if isinstance(prompt, str):
            earlier_prompts.append(prompt)
            own.append(prompt)
        else:
            own.append(earlier_prompts[prompt])
    return Trial.model_validate(entry["trial"] | {"systemPrompts": own})


def read_run(path: Path) -> RunReport:
    """Read a run from its folder, its journal or a JSON report. Raises InputError."""
    if path.is_dir():
        path /= JOURNAL
    running, line = is_running(path.parent), 1  # Ask first: it may end while we read.
    try:
        if path.stat().st_size > MAX_SIZE:
            raise InputError(f"{shown(path)}:1: it is over the limit of {MAX_SIZE // 2**20} MB.")
        data = path.read_bytes()
        if path.suffix != ".jsonl":
            return RunReport.model_validate(_checked(json.loads(data), path))
        head, *entries = data.split(b"\n")[:-1]  # A last line with no line end is half written.
        top = _checked(json.loads(head), path)["run"]
        top |= {"interrupted": not running, "running": running}
        attempts: list[tuple[int, Trial]] = []
        prompts: list[str] = []
        for line, entry in enumerate(map(bytes.decode, entries), 2):  # noqa: B007
            if "end" in (value := json.loads(entry)):
                top |= value["end"] | {"running": False}
            else:
                attempts.append((value["case"], _attempt_in(value, prompts)))
        run = RunReport.model_validate(top)
        for number, attempt in sorted(attempts, key=lambda pair: pair[1].attempt):
            run.cases[number].attempts.append(attempt)
        return run
    except OSError as error:
        raise InputError(f"Cannot read the run {shown(path)}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        line = max(line, getattr(error, "lineno", 1))
        raise InputError(
            f"{shown(path)}:{line}: this run is damaged or incomplete. Run the evals again."
        ) from None
