"""Prepare a comparison for a page: its tables, and two attempts at each case that changed."""

from typing import NamedTuple

from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.results.tables import Table, tests_table, totals_table
from agentic_test.evals.results.timeline import Row, first_difference, rows_of
from agentic_test.reports.comparison import HEADER, CaseChange, Comparison, paired_cases

# How many cases are shown side by side: of those whose figures changed, and of the others.
_MAX_CHANGED, _MAX_OTHERS = 200, 50


class Side(NamedTuple):
    """One run's attempt, and the place of the first row that the other attempt does not have."""

    run: str
    trial: Trial
    rows: list[Row]
    differs_at: int | None


class SideBySide(NamedTuple):
    """Two attempts at one case. `prompts` has two system prompts, if those differ."""

    number: int
    change: CaseChange
    before: Side
    after: Side
    prompts: tuple[str, str] | None

    @property
    def anchor(self) -> str:
        """Its id in the page."""
        return f"change-{self.number}"

    @property
    def differs(self) -> bool:
        """Whether the attempts took other steps."""
        return (self.before.differs_at, self.after.differs_at) != (None, None)

    @property
    def direction(self) -> str:
        """Worse, better, changed or the same result, going by the pass rate."""
        old, new = self.change.before.pass_rate or 0, self.change.after.pass_rate or 0
        if old == new:
            return "changed" if self.change.changed else "same result"
        return "worse" if new < old else "better"


class ComparisonView(NamedTuple):
    """All that a page shows of a comparison. `others` have the same figures, and other steps."""

    result: Comparison
    totals: list[Table]
    changes: Table
    changed: list[SideBySide]
    others: list[SideBySide]
    other_count: int


def _telling_attempts(old: CaseResult, new: CaseResult, change: CaseChange) -> tuple[Trial, Trial]:
    """The best attempt of the better run, and the worst of the other."""

    def figures(trial: Trial) -> tuple[bool, float, float]:
        return trial.passed, trial.score or 0, trial.credit or 0

    was, now = ((f.pass_rate or 0, f.score or 0) for f in (change.before, change.after))
    if now > was:
        return min(old.decided, key=figures), max(new.decided, key=figures)
    if now < was or change.changed:
        return max(old.decided, key=figures), min(new.decided, key=figures)
    return old.decided[0], new.decided[0]


def _side_by_side(
    number: int, change: CaseChange, cases: tuple[CaseResult, CaseResult], names: tuple[str, str]
) -> SideBySide:
    old, new = trials = _telling_attempts(*cases, change)
    # A run that was saved without its steps would differ from any other in each of them.
    with_steps = all(any(turn.steps for turn in t.turns) or not t.steps for t in trials)
    old_rows, new_rows = (rows_of(trial, with_steps=with_steps) for trial in trials)
    places = first_difference(old_rows, new_rows) if old_rows and new_rows else (None, None)
    prompts = zip(old.system_prompts, new.system_prompts, strict=False)
    return SideBySide(
        number,
        change,
        Side(names[0], old, old_rows, places[0]),
        Side(names[1], new, new_rows, places[1]),
        next((pair for pair in prompts if pair[0] != pair[1]), None),
    )


def view_of(
    comparison: Comparison, before: EvalReport | None, after: EvalReport, name: str
) -> ComparisonView:
    """`name` is that of the run `after`. Without the run `before`, no attempts are shown."""
    names = comparison.baseline_name, name
    labels = {"before": f"Before: {names[0]}", "after": f"After: {names[1]}"}
    totals = (
        totals_table("Totals", "Run", {labels[key]: t for key, t in comparison.totals.items()}),
        tests_table("Metrics", comparison.metrics),
    )
    pairs = paired_cases(before, after) if before else []
    sides = [
        _side_by_side(number, change, cases, names)
        for number, (change, cases) in enumerate(zip(comparison.cases, pairs, strict=False))
    ]
    order = ["worse", "better", "changed"]
    changed = sorted((s for s in sides if s.change.changed), key=lambda s: order.index(s.direction))
    others = [side for side in sides if side.differs and not side.change.changed]
    changes = [side.change for side in changed] or [c for c in comparison.cases if c.changed]
    return ComparisonView(
        comparison,
        [table for table in totals if table.rows],
        Table("Changed cases", HEADER, [change.cells for change in changes]),
        changed[:_MAX_CHANGED],
        others[:_MAX_OTHERS],
        len(others),
    )
