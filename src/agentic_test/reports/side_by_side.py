"""What a page shows of a comparison, with the attempts of both runs side by side."""

from typing import NamedTuple

from agentic_test.evals.results.page import Row, first_difference, rows_of
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.results.tables import tests_table, totals_table
from agentic_test.pages.document import Table
from agentic_test.reports.comparison import (
    CaseChange,
    Comparison,
    baseline_name,
    cells_of,
    changes_table,
    paired_cases,
    remarks_of,
    totals_title,
    verdict_sentence,
)
from agentic_test.reports.unpaired import unpaired_tables

# How many cases a page shows side by side: of those whose figures changed, and of the others.
_MAX_CHANGED, _MAX_OTHERS = 200, 50


class Side(NamedTuple):
    """One run's attempt, and the place of the first row that the other attempt does not have."""

    run: str
    attempt: Trial
    rows: list[Row]
    differs_at: int | None


class SideBySide(NamedTuple):
    """Two attempts at one case. `prompts` has two system prompts, if those differ."""

    anchor: str
    change: CaseChange
    before: Side
    after: Side
    prompts: tuple[str, str] | None

    @property
    def cells(self) -> list[str]:
        """The case's row in the table of changes."""
        return cells_of(self.change)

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
    """All that a page shows. `others` have the same figures, and other steps or prompts."""

    result: Comparison
    sentence: str
    remarks: list[str]
    totals: list[Table]
    changes: Table
    unpaired: list[Table]
    changed: list[SideBySide]
    others: list[SideBySide]
    other_count: int

    @property
    def colour(self) -> str:
        """The class of the verdict's card."""
        result = self.result
        new = (case for case in result.unpaired if case.kind == "new" and not case.advisory)
        if result.is_worse:
            return "fail"
        if result.unjudged or any(case.after != "PASS" for case in new):
            return "stale"
        return "pass" if result.verdict == "better" else ""

    @property
    def attempts(self) -> list[Trial]:
        """The attempts that it shows."""
        pairs = *self.changed, *self.others
        return [side.attempt for pair in pairs for side in (pair.before, pair.after)]


def _telling_attempts(old: CaseResult, new: CaseResult, change: CaseChange) -> tuple[Trial, Trial]:
    """The best attempt of the better run, and the worst of the other."""

    def figures(attempt: Trial) -> tuple[bool, float, float]:
        return attempt.passed, attempt.score or 0, attempt.credit or 0

    was, now = ((f.pass_rate or 0, f.score or 0) for f in (change.before, change.after))
    if now > was:
        return min(old.decided, key=figures), max(new.decided, key=figures)
    if now < was or change.changed:
        return max(old.decided, key=figures), min(new.decided, key=figures)
    return old.decided[0], new.decided[0]


def _side_by_side(
    number: int, change: CaseChange, cases: tuple[CaseResult, CaseResult], names: tuple[str, str]
) -> SideBySide:
    old, new = attempts = _telling_attempts(*cases, change)
    # A run that was saved without its steps would differ from any other in each of them.
    with_steps = all(any(turn.steps for turn in t.turns) or not t.steps for t in attempts)
    old_rows, new_rows = (rows_of(attempt, with_steps=with_steps) for attempt in attempts)
    places = first_difference(old_rows, new_rows)
    prompts = zip(old.system_prompts, new.system_prompts, strict=False)
    return SideBySide(
        f"change-{number}",
        change,
        Side(names[0], old, old_rows, places[0]),
        Side(names[1], new, new_rows, places[1]),
        next((pair for pair in prompts if pair[0] != pair[1]), None),
    )


def view_of(
    comparison: Comparison, before: EvalReport | None, after: EvalReport, name: str
) -> ComparisonView:
    """`name` is that of the run `after`. Without the run `before`, no attempts are shown."""
    names = baseline_name(comparison), name
    labels = {"before": f"Before: {names[0]}", "after": f"After: {names[1]}"}
    totals = {labels[key]: one for key, one in comparison.totals.items()}
    pairs = paired_cases(before, after) if before else []
    sides = [
        _side_by_side(number, change, cases, names)
        for number, (change, cases) in enumerate(zip(comparison.cases, pairs, strict=False))
    ]
    order = ["worse", "better", "changed"]
    changed = sorted((s for s in sides if s.change.changed), key=lambda s: order.index(s.direction))
    others = [side for side in sides if (side.differs or side.prompts) and not side.change.changed]
    return ComparisonView(
        comparison,
        verdict_sentence(comparison),
        list(remarks_of(comparison)),
        [
            totals_table(totals_title(comparison), "Run", totals),
            tests_table("Metrics", comparison.metrics),
        ],
        changes_table([side.change for side in changed] or comparison.cases),
        unpaired_tables(comparison.unpaired),
        changed[:_MAX_CHANGED],
        others[:_MAX_OTHERS],
        len(others),
    )
