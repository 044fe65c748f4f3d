"""`RunReport`: the results of `agentic-test run`, as they are saved, merged and compared."""

import os
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from agentic_test.errors import InputError
from agentic_test.evals.results.records import NodeRecord, Record, mean
from agentic_test.evals.results.report import EvalReport
from agentic_test.reports.comparison import Comparison
from agentic_test.text import counted, for_markdown


class Shard(Record):
    """One part of a suite that was split. `suite` is a hash of the content of all its cases."""

    index: int
    count: int
    suite: str


def _new_id() -> str:
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}{os.urandom(2).hex()}"


class RunReport(EvalReport):
    """An `EvalReport` of a run of the command, with its id and any comparison with a baseline."""

    id: str = Field(default_factory=_new_id, pattern=r"^[\w-]+$")
    shard: Shard | None = None
    nodes: list[str] = Field(default_factory=list)
    # The flags that chose its models and variants. A command that updates its takes needs them.
    variant_flags: list[str] = Field(default_factory=list)
    comparison: Comparison | None = None
    running: bool = Field(default=False, exclude=True)

    @property
    def state(self) -> str:
        """One of running, interrupted, passed and failed."""
        if self.running:
            return "running"
        if self.interrupted:
            return "interrupted"
        return "passed" if self.gate.passed else "failed"

    @property
    def score(self) -> float | None:
        """The mean of the cases' scores, if any has one."""
        return mean(case.score for case in self.cases)

    @property
    def gate_line(self) -> str:
        """The gate's verdict, as a line of text."""
        gate = self.gate
        nothing = "" if gate.gated else " (nothing was gated)"
        if excused := sum(case.excused for case in self.cases):
            nothing = f" ({counted(excused, 'stale case')} allowed; CI will refuse them)"
        return f"Gate: {'PASS' if gate.passed else 'FAIL'}{nothing}"

    def _node_runs(self) -> list[NodeRecord]:
        return [node for trial in self.trials for turn in trial.turns for node in turn.nodes]

    @property
    def coverage(self) -> dict[str, list[str]]:
        """The tools and nodes that no case used, and the webhooks that ran without a mock."""
        runs = self._node_runs()
        offered = {tool for trial in self.trials for tool in trial.tools_offered}
        ran = {node.id for node in runs}
        real = {
            n.id for n in runs if n.type == "webhook" and not n.mocked and n.duration_ms is not None
        }
        return {
            "toolsOffered": sorted(offered),
            "toolsNotExercised": sorted(offered - ran),
            "nodesNotExercised": sorted(set(self.nodes) - ran),
            "webhooksRunForReal": sorted(real),
        }

    @property
    def remarks(self) -> list[str]:
        """The coverage and the cases' notes, as lines of text."""
        labels = {
            "webhooksRunForReal": "Webhooks that ran for real",
            "toolsNotExercised": "Tools that no case exercised",
            "nodesNotExercised": "Nodes that no case exercised",
        }
        coverage = self.coverage
        lines = [
            f"{label}: {', '.join(coverage[key])}" for key, label in labels.items() if coverage[key]
        ]
        passed = (trial for trial in self.trials if trial.passed)
        if undecided := [check for trial in passed for check in trial.checks if check.undecided]:
            count = counted(len(undecided), "check")
            lines.append(f"{count} in passed attempts could not decide: {undecided[0].reason}")
        notes = Counter(note for case in self.cases for note in case.notes)
        return lines + [f"Note on {count} of the cases: {note}" for note, count in notes.items()]

    def _dict_without_cases(self) -> dict[str, Any]:
        return super()._dict_without_cases() | {"score": self.score, "coverage": self.coverage}

    def to_markdown(self) -> str:
        """The report as Markdown, with the gate first and any comparison last."""
        title, _, rest = super().to_markdown().partition("\n")
        points = [f"- {for_markdown(line)}" for line in (*self.gate.violations, *self.remarks)]
        text = "\n".join([title, "", f"**{self.gate_line}**", "", *points, rest])
        return f"{text}\n{self.comparison.to_markdown()}" if self.comparison else text


def merge(runs: Sequence[RunReport]) -> RunReport:
    """One run from the shards of a suite. A missing shard fails its gate."""
    shards = [run.shard for run in runs if run.shard]
    if not shards or len(shards) < len(runs):
        raise InputError("Only runs that were made with --shard can be merged.")
    if len({(shard.count, shard.suite) for shard in shards}) > 1:
        raise InputError(
            "These shards are of different suites, or of different numbers of shards. Run every "
            "shard again, on the same eval files."
        )
    counts, total = Counter(shard.index for shard in shards), shards[0].count
    if twice := [index for index, count in counts.items() if count > 1]:
        raise InputError(f"Shard {twice[0]}/{total} is given more than once.")
    missing = [f"shard {n}/{total} is missing" for n in range(1, total + 1) if n not in counts]
    return RunReport(
        name=runs[0].name,
        cases=sorted(
            (case for run in runs for case in run.cases), key=lambda case: case.base_title
        ),
        skipped=[case for run in runs for case in run.skipped],
        interrupted=any(run.interrupted or run.running for run in runs),
        duration_ms=max(run.duration_ms for run in runs),
        bounds=runs[0].bounds,
        nodes=runs[0].nodes,
        variant_flags=runs[0].variant_flags,
        stopped=next(filter(None, (run.stopped for run in runs)), None),
        objections=missing
        + list({text: None for run in runs for text in run.objections if "baseline" not in text}),
    )
