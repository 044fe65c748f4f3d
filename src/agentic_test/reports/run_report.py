"""`RunReport`: the results of `agentic-test run`, as they are saved, merged and compared."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from agentic_test.errors import InputError
from agentic_test.evals.results.gate import Bounds
from agentic_test.evals.results.page import results_page
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import base_title, mean
from agentic_test.evals.results.report import EvalReport, gate_line, report_blocks
from agentic_test.evals.results.totals import sum_of_costs
from agentic_test.evals.results.updating import update_command
from agentic_test.pages.document import Bullets, Line, Strong, to_markdown
from agentic_test.reports.comparison import Comparison
from agentic_test.reports.known_failures import new_failures
from agentic_test.reports.run_ids import date_of, new_id, run_name
from agentic_test.reports.side_by_side import view_of
from agentic_test.text import counted, first_few

# What an objection is about, if not the run's own attempts: its comparison, or a missing shard.
ObjectionKind = Literal["baseline", "shard"]


class Shard(Record):
    """One part of a suite that was split. `suite` is a hash of the content of all its cases."""

    index: int
    count: int
    suite: str


class RunReport(EvalReport):
    """An `EvalReport` of a run of the command, with its id and any comparison with a baseline."""

    id: str = Field(default_factory=new_id, pattern=r"^[\w-]+$")
    shard: Shard | None = None
    nodes: list[str] = Field(default_factory=list)
    # It ran eval files, or scored traces.
    kind: Literal["evals", "traces"] = "evals"
    # The git commit that was checked out. It ends in "-dirty" if tracked files had changed.
    commit: str | None = None
    # The git branch. In a detached checkout it is the one that the CI service names, if any.
    branch: str | None = None
    # The paths and flags that left some of the project's cases out.
    selection: list[str] = Field(default_factory=list)
    # The flags that chose its agent, models and takes. A command that updates those needs them.
    variant_flags: list[str] = Field(default_factory=list)
    comparison: Comparison | None = None
    # The kinds of `objections`, by their text. One about the run's own attempts has no entry.
    objection_kinds: dict[str, ObjectionKind] = Field(default_factory=dict)
    # How many failed cases the gate allows because they failed in the baseline too.
    known_failures: int = 0
    running: bool = Field(default=False, exclude=True)

    def add_objections(self, kind: ObjectionKind, texts: Sequence[str]) -> None:
        """Fail the gate for these reasons."""
        self.objections += texts
        self.objection_kinds |= dict.fromkeys(texts, kind)

    def objections_except(self, kind: ObjectionKind) -> list[str]:
        """The objections of all other kinds."""
        return [text for text in self.objections if self.objection_kinds.get(text) != kind]

    def fail_on_regression(self) -> list[str]:
        """Fail the gate unless `comparison` rules out a regression. Returns the reasons."""
        reasons = ["nothing could be compared with the baseline"]
        if self.comparison:
            reasons = self.comparison.objections
        if self.interrupted or self.stopped or "shard" in self.objection_kinds.values():
            reasons.append("the run is incomplete, so a regression cannot be ruled out")
        self.objections = self.objections_except("baseline")  # Those of an earlier comparison.
        self.add_objections("baseline", reasons)
        return reasons

    def allow_known_failures(self, baseline: EvalReport, fixed: Collection[str] = ()) -> None:
        """If every case must pass, make an exception of those that failed in the baseline too.

        `fixed` has the titles of the cases that have passed since, which get no exception.
        """
        failures = self.gate.gated_failures
        if self.bounds != Bounds() or not failures:
            return
        new = new_failures(baseline, self, fixed)
        if not new:
            self.known_failures = failures
        elif len(new) < failures or any(new.values()):
            titles = first_few([f"{title}{how}" for title, how in new.items()])
            self.add_objections("baseline", [f"these did not fail in the baseline: {titles}"])

    @property
    def bounds_in_force(self) -> Bounds:
        """The bounds that the gate applies: `bounds`, or ones that allow the known failures."""
        if self.known_failures:
            return Bounds(max_failures=self.known_failures)
        return self.bounds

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

    def to_html(
        self,
        *,
        baseline: EvalReport | None = None,
        history: Mapping[str, Mapping[str, Sequence[float | None]]] | None = None,
    ) -> str:
        """The run as one HTML page that needs no other file.

        With the `baseline` of its comparison, the page shows attempts side by side. `history` has
        the pass rate and the score of each case's title, under the name of each run to plot.
        """
        view = self.comparison and view_of(self.comparison, baseline, self, run_name(self.id))
        return results_page(
            self.cases,
            running=self.running,
            history=history,
            report=self,
            run=self,
            comparison=view,
            date=date_of(self.id),
            gate_line=gate_line(self),
            remarks=list(remarks_on(self)),
            update_command=update_command,
        )

    @property
    def coverage(self) -> dict[str, list[str]]:
        """The tools and nodes that no case used, and the webhooks that ran without a mock."""
        runs = [node for attempt in self.trials for turn in attempt.turns for node in turn.nodes]
        offered = {tool for attempt in self.trials for tool in attempt.tools_offered}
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

    def _dict_without_cases(self) -> dict[str, Any]:
        return super()._dict_without_cases() | {"score": self.score, "coverage": self.coverage}

    def to_markdown(self) -> str:
        """The report as Markdown, with the gate first and any comparison last."""
        points = Bullets([*self.gate.violations, *remarks_on(self)])
        text = to_markdown(report_blocks(self, Line([Strong(gate_line(self))]), points))
        if self.comparison:
            text += f"\n{self.comparison.to_markdown()}"
        return text


def remarks_on(run: RunReport) -> Iterator[str]:
    """A run's coverage and its cases' notes, as lines of text."""
    if run.known_failures:
        yield f"Allowed: {counted(run.known_failures, 'case')} that failed in the baseline too"
    labels = {"webhooksRunForReal": "Webhooks that ran for real"}
    # A stale attempt stops early, so it may not have reached a tool that it uses.
    if not any(case.stale for case in run.cases):
        labels["toolsNotExercised"] = "Tools that no case exercised"
        labels["nodesNotExercised"] = "Nodes that no case exercised"
    coverage = run.coverage
    for key, label in labels.items():
        if coverage[key]:
            yield f"{label}: {', '.join(coverage[key])}"
    passed = (attempt for attempt in run.trials if attempt.passed)
    if undecided := [check for attempt in passed for check in attempt.checks if check.undecided]:
        checks = counted(len(undecided), "check")
        yield f"{checks} in passed attempts could not decide: {undecided[0].reason}"
    for note, count in Counter(note for case in run.cases for note in case.notes).items():
        yield f"Note on {count} of the cases: {note}"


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
    whole = RunReport(
        name=runs[0].name,
        cases=sorted((case for run in runs for case in run.cases), key=base_title),
        skipped=[case for run in runs for case in run.skipped],
        interrupted=any(run.interrupted or run.running for run in runs),
        duration_ms=max(run.duration_ms for run in runs),
        spent=sum_of_costs([run.spent for run in runs]),
        bounds=runs[0].bounds,
        nodes=runs[0].nodes,
        commit=runs[0].commit,
        branch=next(filter(None, (run.branch for run in runs)), None),
        selection=[flag for flag in runs[0].selection if not flag.startswith("--shard")],
        variant_flags=runs[0].variant_flags,
        stopped=next(filter(None, (run.stopped for run in runs)), None),
    )
    missing = [f"shard {n}/{total} is missing" for n in range(1, total + 1) if n not in counts]
    if whole.interrupted:
        missing.append("a shard did not finish")
    whole.add_objections("shard", missing)
    # What a shard's own baseline decided does not hold for the whole, which is compared anew.
    whole.objections += {text: None for run in runs for text in run.objections_except("baseline")}
    return whole
