"""What lists, plots and searches need of a saved run, so that they need not read its journal."""

import json
from pathlib import Path
from typing import Literal

from agentic_test.evals.results.records import Record
from agentic_test.evals.results.status import Status, count_gated
from agentic_test.files import save_text
from agentic_test.reports.run_ids import date_of
from agentic_test.reports.run_report import RunReport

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
        shard = [f"--shard={run.shard.index}/{run.shard.count}"] if run.shard else []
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
            selection=run.selection or shard,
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
    threads = [trial.thread_id for trial in run.trials]
    save_text(folder / CASES, json.dumps({"points": points_of(run), "threads": threads}))
    save_text(folder / SUMMARY, json.dumps(Summary.of(run).model_dump()))
