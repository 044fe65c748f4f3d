"""Tell a real change between two runs from noise."""

from collections.abc import Callable
from operator import attrgetter

from pydantic import Field, computed_field

from agentic_test.errors import InputError
from agentic_test.evals.results.markdown import table_lines
from agentic_test.evals.results.records import CaseResult, Record, mean
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.results.tables import Table, tests_table, totals_table
from agentic_test.evals.results.totals import (
    UNDECIDED,
    Direction,
    PairedTest,
    Totals,
    paired_metrics,
    paired_pass_rate,
    totals_of,
    trusted_interval,
)
from agentic_test.reports.run_ids import run_name
from agentic_test.text import counted, for_markdown

HEADER = ["Case", "Pass rate", "Score", "Steps", "Tokens", "Cost ($)", "Metrics"]


class Figures(Record):
    """The means over one case's attempts."""

    pass_rate: float | None
    score: float | None
    steps: float | None
    tokens: float | None
    cost: float | None
    metrics: dict[str, float] = Field(default_factory=dict)


class CaseChange(Record):
    """One case's figures in both runs."""

    title: str
    advisory: bool
    before: Figures
    after: Figures

    @computed_field  # type: ignore[prop-decorator]
    @property
    def changed(self) -> bool:
        """Whether its results or its steps differ. Tokens and cost differ in almost every run."""
        old, new = self.before, self.after
        return self._metrics != "" or any(
            getattr(old, name) != getattr(new, name) for name in ("pass_rate", "score", "steps")
        )

    @property
    def _metrics(self) -> str:
        old, new = self.before.metrics, self.after.metrics
        changes = ((name, _change(old.get(name), new.get(name), ".2f")) for name in old | new)
        return ", ".join(f"{name} {change}" for name, change in changes if "->" in change)

    @property
    def cells(self) -> list[str]:
        """Its row in the table of a comparison."""
        forms = {"pass_rate": ".2f", "score": ".2f", "steps": ".1f", "tokens": ".0f", "cost": ".5f"}
        pairs = [
            (getattr(self.before, k), getattr(self.after, k), form) for k, form in forms.items()
        ]
        title = self.title + " (advisory)" * self.advisory
        return [title, *(_change(*pair) for pair in pairs), self._metrics or "-"]


def _change(before: float | None, after: float | None, form: str) -> str:
    old, new = ("-" if value is None else format(value, form) for value in (before, after))
    return old if old == new else f"{old} -> {new}"


class Comparison(Record):
    """A run compared with a baseline. `change` is the gated cases' mean change in pass rate.

    `baseline` is the name that was given for it, and `baseline_id` is its id if it has one.
    """

    baseline: str
    baseline_id: str | None = None
    verdict: Direction
    change: float
    interval: tuple[float, float] | None
    p_value: float
    paired: int
    cases: list[CaseChange]
    left_out: list[str]
    # The totals of the compared cases, under "before" and "after", and each metric's test.
    totals: dict[str, Totals] = Field(default_factory=dict)
    metrics: dict[str, PairedTest] = Field(default_factory=dict)
    # The metrics that got worse, apart from those with the weight 0.
    worse_metrics: list[str] = Field(default_factory=list)
    # How many gated cases of the later run have a stale take or did not run.
    unjudged: int = 0

    @property
    def is_worse(self) -> bool:
        """Whether the pass rate or a metric that counts has got worse."""
        return self.verdict == "worse" or bool(self.worse_metrics)

    @property
    def baseline_name(self) -> str:
        """The baseline's id and date, which stay true when further runs are saved."""
        if self.baseline_id:
            is_file = self.baseline.lower().endswith((".json", ".jsonl"))
            return run_name(self.baseline_id) + (f" in {self.baseline}" if is_file else "")
        return "an earlier run" if self.baseline in ("latest", "previous") else self.baseline

    @property
    def sentence(self) -> str:
        """The verdict with its figures, in one sentence."""
        interval = trusted_interval(self.interval, self.verdict)
        span = f", 95% interval {interval[0]:+.2f} to {interval[1]:+.2f}" if interval else ""
        doubt = f" But {counted(self.unjudged, 'case')} went stale or did not run." * bool(
            self.unjudged
        )
        return (
            f"Against {self.baseline_name}: {self.verdict}. The pass rate changed by "
            f"{self.change:+.2f} over {counted(self.paired, 'gated case')}{span}, "
            f"p = {self.p_value:.3f}.{doubt}"
        )

    @property
    def remarks(self) -> list[str]:
        """What limits the comparison."""
        remarks = [f"Not compared: {', '.join(self.left_out)}"] if self.left_out else []
        if same := sum(not case.changed for case in self.cases):
            remarks.insert(0, f"{counted(same, 'case')} did not change.")
        changed = sum(c.before.pass_rate != c.after.pass_rate for c in self.cases if not c.advisory)
        if self.verdict == UNDECIDED and 0 < changed < 6:
            remarks.append(
                f"A verdict needs a change in the pass rate of at least 6 gated cases; "
                f"{changed} changed."
            )
        return remarks

    def to_markdown(self) -> str:
        """The comparison as Markdown."""
        lines = ["### Comparison", "", for_markdown(self.sentence)]
        lines += (line for table in tables_of(self) for line in table_lines(table))
        return "\n".join(lines + [f"\n{for_markdown(remark)}" for remark in self.remarks]) + "\n"


def tables_of(comparison: Comparison) -> list[Table]:
    """The totals, the metrics' tests, and the cases that changed."""
    changed = [case.cells for case in comparison.cases if case.changed]
    tables = (
        totals_table("Totals", "Run", comparison.totals),
        tests_table("Metrics", comparison.metrics),
        Table("Changed cases", HEADER, changed),
    )
    return [table for table in tables if table.rows]


def _figures(case: CaseResult) -> Figures:
    names = {
        "pass_rate": "passed",
        "score": "score",
        "steps": "steps",
        "tokens": "tokens",
        "cost": "cost",
    }
    means = {k: mean(getattr(t, name) for t in case.decided) for k, name in names.items()}
    return Figures(**means, metrics=case.metrics)


def _key_for(*runs: EvalReport) -> Callable[[CaseResult], str]:
    has_one_each = all(len({case.variant for case in run.cases}) == 1 for run in runs)
    return attrgetter("base_title" if has_one_each else "title")


def paired_cases(before: EvalReport, after: EvalReport) -> list[tuple[CaseResult, CaseResult]]:
    """The cases that have a result in both runs. Runs of one model each may differ in that."""
    key = _key_for(before, after)
    old = {key(case): case for case in before.cases if case.decided}
    return [(old[key(case)], case) for case in after.cases if key(case) in old and case.decided]


def compare(before: EvalReport, after: EvalReport, baseline: str) -> Comparison:
    """Compare two runs case by case, because attempts at one case are not independent."""
    key = _key_for(before, after)
    pairs = paired_cases(before, after)
    if not pairs:
        has_variants = any(case.variant for run in (before, after) for case in run.cases)
        hint = " Compare runs of the same variants, or of one model each." * has_variants
        raise InputError(f"The run has no case with a result in common with {baseline}.{hint}")
    gated = [(was, new) for was, new in pairs if not new.advisory]
    metrics = paired_metrics(gated)
    counting = {c.metric for _, new in gated for t in new.attempts for c in t.checks if c.weight}
    compared = {key(case) for _, case in pairs}
    titles = dict.fromkeys(key(case) for case in (*before.cases, *after.cases))
    return Comparison(
        baseline=baseline,
        # A report of `EvalSuite.run` has no id of its own.
        baseline_id=dict(before)["id"] if "id" in before.model_fields_set else None,
        **dict(paired_pass_rate(gated)),
        cases=[
            CaseChange(
                title=key(new), advisory=new.advisory, before=_figures(was), after=_figures(new)
            )
            for was, new in pairs
        ],
        unjudged=sum(bool(c.stale or c.is_open) and not c.advisory for c in after.cases),
        left_out=[title for title in titles if title not in compared],
        totals={
            "before": totals_of([was for was, _ in pairs]),
            "after": totals_of([new for _, new in pairs]),
        },
        metrics=metrics,
        worse_metrics=[
            n for n, test in metrics.items() if test.verdict == "worse" and n in counting
        ],
    )
