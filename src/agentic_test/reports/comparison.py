"""Tell a real change between two runs from noise, and show it as text."""

from collections import Counter
from collections.abc import Iterator

from pydantic import Field, computed_field

from agentic_test.errors import InputError
from agentic_test.evals.results.paired import (
    SIGNIFICANCE,
    UNDECIDED,
    Direction,
    PairedTest,
    Pairs,
    broken_cases,
    paired_metrics,
    paired_pass_rate,
    trusted_interval,
)
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult, Trial, mean
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.results.statuses import Status, status_of
from agentic_test.evals.results.tables import tests_table, totals_table
from agentic_test.evals.results.totals import Totals, totals_of
from agentic_test.pages.document import Block, Heading, Table, to_markdown
from agentic_test.reports.run_ids import run_name
from agentic_test.reports.unpaired import (
    UnpairedCase,
    key_for,
    label_of,
    unpaired_cases,
    unpaired_tables,
    why_not_comparable,
)
from agentic_test.text import counted, dollar_digits, figure, first_few

_FORMATS = {"pass_rate": ".2f", "score": ".2f", "steps": ".1f", "tokens": ".0f", "cost": ".5f"}
# The tests that can find a regression share 5% of false alarms. Those of the pass rate and the
# metrics are two-sided, so half of their level counts: 2.5% + 1.6% + 0.8%. A lower level for the
# metrics would need more than six changed cases.
_METRICS_LEVEL, _BREAKS_LEVEL = 0.032, 0.008
# A case's cost differs a little in almost every live run. From this factor on, it has changed.
_COST_FACTOR = 1.5


class Figures(Record):
    """The means over one case's attempts, and its verdict."""

    pass_rate: float | None
    score: float | None
    steps: float | None
    tokens: float | None
    cost: float | None
    metrics: dict[str, float] = Field(default_factory=dict)
    status: Status | None = None


class CaseChange(Record):
    """One case's figures in both runs."""

    title: str
    advisory: bool
    before: Figures
    after: Figures
    # Whether the prompts, steps, replies and checks are equal. None if they were not kept.
    same_attempts: bool | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def changed(self) -> bool:
        """Whether its results or its steps differ, or its cost differs by much."""
        old, new = self.before, self.after
        if (old.pass_rate, old.score, old.steps) != (new.pass_rate, new.score, new.steps):
            return True
        if old.status != new.status:
            return True
        if old.cost is not None and new.cost is not None:
            lower, higher = sorted((old.cost, new.cost))
            if higher > lower * _COST_FACTOR:
                return True
        return bool(_changed_metrics(self))


class CostChange(Record):
    """The agent's cost in US dollars for one attempt at each of the `cases` that have a price."""

    before: float
    after: float
    cases: int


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
    # The same cases with their verdicts, the worst first.
    unpaired: list[UnpairedCase] = Field(default_factory=list)
    # The totals of the compared cases, under "before" and "after", and each metric's test.
    totals: dict[str, Totals] = Field(default_factory=dict)
    metrics: dict[str, PairedTest] = Field(default_factory=dict)
    # The metrics that got worse, apart from those with the weight 0.
    worse_metrics: list[str] = Field(default_factory=list)
    # What got worse under one variant, such as "the pass rate of terse".
    worse_in_variants: list[str] = Field(default_factory=list)
    # The gated cases that fell from always to never passing, if chance cannot explain them.
    broken: list[str] = Field(default_factory=list)
    # How many gated cases lack results in the later run, or have none in the baseline.
    unjudged: int = 0
    # Their titles, under the run that lacks the results: "before" or "after".
    without_results: dict[str, list[str]] = Field(default_factory=dict)
    # The new gated cases that never pass, if gated cases that passed in the baseline are gone.
    failing_replacements: list[str] = Field(default_factory=list)
    cost: CostChange | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_worse(self) -> bool:
        """Whether cases broke, or the pass rate or a metric that counts has got worse."""
        return self.verdict == "worse" or any(_other_regressions(self))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def nothing_changed(self) -> bool:
        """Whether both runs have all their results, for the same cases, by the same attempts."""
        if self.left_out or self.unjudged or (self.cost and _cost_sentence(self.cost)):
            return False
        return all(case.same_attempts and not case.changed for case in self.cases)

    @property
    def objections(self) -> list[str]:
        """What got worse, and what keeps a regression from being ruled out."""
        found = [*_other_regressions(self), *_gaps(self)]
        if self.verdict == "worse":
            found.insert(0, "it is worse than the baseline")
        return found

    def to_markdown(self) -> str:
        """The comparison as Markdown."""
        return to_markdown([Heading("Comparison"), *comparison_blocks(self)])


def _other_regressions(comparison: Comparison) -> Iterator[str]:
    """The regressions that the verdict on the whole pass rate may not show."""
    if broken := comparison.broken:
        yield (
            f"{counted(len(broken), 'case')} broke, from always passing in the baseline to never: "
            f"{first_few(broken)}"
        )
    metrics = [f"the metric {name}" for name in comparison.worse_metrics]
    for subject in (*metrics, *comparison.worse_in_variants):
        yield f"{subject} is worse than in the baseline"


def _gaps(comparison: Comparison) -> Iterator[str]:
    """The gated cases that could not be compared, and what helps."""
    causes = {
        "before": "for lack of a result in the baseline. Make the baseline again",
        "after": "because of an outage, a stale take or attempts that did not run. Run again",
    }
    for side, cause in causes.items():
        if titles := comparison.without_results.get(side):
            cases = counted(len(titles), "gated case")
            yield f"{cases} could not be compared, {cause}: {first_few(titles)}"
    if titles := comparison.failing_replacements:
        yield (
            f"gated cases of the baseline are gone, and {counted(len(titles), 'new case')} never "
            "passed, so a regression cannot be ruled out. If they were renamed, make the baseline "
            f"again with the new names: {first_few(titles)}"
        )
    if not (comparison.paired or comparison.unjudged):
        yield "no gated case could be compared with the baseline"


def _cost(case: CaseResult) -> float | None:
    """The mean cost of the attempts that have a result. None if one of them has no price."""
    if any(attempt.steps and attempt.cost is None for attempt in case.decided):
        return None
    return mean(attempt.cost or 0 for attempt in case.decided)


def _cost_change(pairs: Pairs) -> CostChange | None:
    """Means are added up, so that neither outages nor other repeats look like a change."""
    costs = [(_cost(was), _cost(new)) for was, new in pairs]
    known = [(was, new) for was, new in costs if was is not None and new is not None]
    before, after = sum(was for was, _ in known), sum(new for _, new in known)
    if not (before or after):
        return None
    return CostChange(before=before, after=after, cases=len(known))


def _figures(case: CaseResult) -> Figures:
    names = ("passed", "score", "steps", "tokens", "cost")
    means = {name: mean(getattr(attempt, name) for attempt in case.decided) for name in names}
    rate = means.pop("passed")
    return Figures(pass_rate=rate, **means, metrics=case.metrics, status=status_of(case))


def _content(attempt: Trial) -> list[object]:
    """What happened in an attempt, apart from times, ids and whether it was replayed."""
    content: list[object] = [attempt.outcome, attempt.error, attempt.tokens, attempt.history]
    content += attempt.system_prompts, attempt.tools_offered
    content += ((check.description, check.passed) for check in attempt.checks)
    for turn in attempt.turns:
        content += turn.message, turn.reply, turn.waits_for
        content += ((file.name, file.digest) for file in turn.attachments)
        content += ((step.model, step.text) for step in turn.steps)
        nodes = *turn.nodes, *(node for step in turn.steps for node in step.provider_tools)
        content += ((node.id, node.input, node.output, node.error) for node in nodes)
    return content


def _same_attempts(was: CaseResult, new: CaseResult) -> bool | None:
    attempts = *was.attempts, *new.attempts
    if not all(attempt.turns for attempt in attempts):
        return None
    if was.advisory != new.advisory or len(was.decided) + len(new.decided) < len(attempts):
        return False
    old, now = ([_content(attempt) for attempt in case.attempts] for case in (was, new))
    return len(old) == len(now) and all(old.count(one) == now.count(one) for one in old)


def paired_cases(before: EvalReport, after: EvalReport) -> list[tuple[CaseResult, CaseResult]]:
    """The cases that have a result in both runs. Runs of one model each may differ in that."""
    key = key_for(before, after)
    old = {key(case): case for case in before.cases if case.decided}
    return [(old[key(case)], case) for case in after.cases if key(case) in old and case.decided]


def _may_leave_out_cases(before: EvalReport, after: EvalReport) -> bool:
    """Whether the later run's paths and flags may explain why it lacks a case of the baseline."""
    old, new = (dict(run).get("selection", ()) for run in (before, after))
    # These may choose other cases each time.
    varying = ("--shard", "--sample", "--only-failed")
    is_narrower = any(flag not in old or flag.startswith(varying) for flag in new)
    return is_narrower or bool(dict(after).get("shard"))


def _failing_replacements(before: EvalReport, after: EvalReport) -> list[str]:
    """The new gated cases that never pass, if they may be passing ones under another title."""
    key = key_for(before, after)
    old, new = ({key(case) for case in (*run.cases, *run.skipped)} for run in (before, after))
    gone = [case for case in before.cases if not case.advisory and key(case) not in new]
    passing = {(case.name, case.variant) for case in gone if case.passes}
    if not passing or _may_leave_out_cases(before, after):
        return []
    # A case that never passed may have moved to another file.
    failing = {(case.name, case.variant) for case in gone if case.decided} - passing
    return [
        key(case)
        for case in after.cases
        if case.pass_rate == 0
        and not (case.advisory or key(case) in old or (case.name, case.variant) in failing)
    ]


def _without_results(before: EvalReport, after: EvalReport) -> dict[str, list[str]]:
    key = key_for(before, after)
    has_result = {key(case): bool(case.decided) for case in before.cases}
    titles: dict[str, list[str]] = {}
    for case in after.cases:
        if case.advisory:
            continue
        if case.stale or not case.finished or (key(case) in has_result and not case.decided):
            titles.setdefault("after", []).append(key(case))
        elif not has_result.get(key(case), True):
            titles.setdefault("before", []).append(key(case))
    return titles


def _variant_groups(pairs: Pairs) -> dict[str | None, Pairs]:
    """The pairs of each variant, if there are several."""
    variants = dict.fromkeys(new.variant for _, new in pairs)
    if len(variants) < 2:
        return {}
    return {name: [pair for pair in pairs if pair[1].variant == name] for name in variants}


def _worse_metrics(pairs: Pairs, tests: dict[str, PairedTest]) -> list[str]:
    counting = {c.metric for _, new in pairs for t in new.attempts for c in t.checks if c.weight}
    return [name for name, test in tests.items() if test.verdict == "worse" and name in counting]


def _worse_in_variants(groups: dict[str | None, Pairs], share: float) -> Iterator[str]:
    """Each variant is tested alone too, so that one's gain does not hide another's loss."""
    for variant, pairs in groups.items():
        if paired_pass_rate(pairs, SIGNIFICANCE * share).verdict == "worse":
            yield f"the pass rate of {variant}"
        for name in _worse_metrics(pairs, paired_metrics(pairs, _METRICS_LEVEL * share)):
            yield f"the metric {name} of {variant}"


def compare(before: EvalReport, after: EvalReport, baseline: str) -> Comparison:
    """Compare two runs case by case, because attempts at one case are not independent."""
    key = key_for(before, after)
    pairs = paired_cases(before, after)
    if not pairs:
        problem = f"The run has no case with a result in common with {baseline}."
        raise InputError(f"{problem} {why_not_comparable(before, after)}")
    gated = [(was, new) for was, new in pairs if not new.advisory]
    groups = _variant_groups(gated)
    share = 1 / (1 + len(groups))  # Of the false alarms, for the whole and for each variant.
    metrics = paired_metrics(gated, _METRICS_LEVEL * share)
    without_results = _without_results(before, after)
    compared = {key(case) for _, case in pairs}
    titles = dict.fromkeys(key(case) for case in (*before.cases, *after.cases))
    return Comparison(
        baseline=baseline,
        # A report of `EvalSuite.run` has no id of its own.
        baseline_id=dict(before)["id"] if "id" in before.model_fields_set else None,
        **dict(paired_pass_rate(gated, SIGNIFICANCE * share)),
        cases=[
            CaseChange(
                title=key(new),
                advisory=new.advisory,
                before=_figures(was),
                after=_figures(new),
                same_attempts=_same_attempts(was, new),
            )
            for was, new in pairs
        ],
        unjudged=sum(map(len, without_results.values())),
        without_results=without_results,
        failing_replacements=_failing_replacements(before, after),
        left_out=[title for title in titles if title not in compared],
        unpaired=unpaired_cases(before, after),
        totals={
            "before": totals_of([was for was, _ in pairs]),
            "after": totals_of([new for _, new in pairs]),
        },
        metrics=metrics,
        worse_metrics=_worse_metrics(gated, metrics),
        worse_in_variants=list(_worse_in_variants(groups, share)),
        broken=[key(case) for case in broken_cases(gated, _BREAKS_LEVEL)],
        cost=_cost_change(pairs),
    )


def _change(before: float | None, after: float | None, form: str = ".2f") -> str:
    old, new = figure(before, form), figure(after, form)
    return old if old == new else f"{old} -> {new}"


def _changed_metrics(case: CaseChange) -> list[str]:
    old, new = case.before.metrics, case.after.metrics
    changed = (name for name in old | new if figure(old.get(name)) != figure(new.get(name)))
    return [f"{name} {_change(old.get(name), new.get(name))}" for name in changed]


def cells_of(case: CaseChange) -> list[str]:
    """A case's row in the table of changes."""
    old, new = dict(case.before), dict(case.after)
    changes = [_change(old[name], new[name], form) for name, form in _FORMATS.items()]
    if case.before.status != case.after.status and old["pass_rate"] == new["pass_rate"]:
        changes[0] += f" ({case.before.status} -> {case.after.status})"
    return [
        label_of(case.title, advisory=case.advisory),
        *changes,
        ", ".join(_changed_metrics(case)) or "-",
    ]


def changes_table(cases: list[CaseChange]) -> Table:
    """The table of the cases that changed."""
    header = ["Case", "Pass rate", "Score", "Steps", "Tokens", "Cost ($)", "Metrics"]
    return Table("Changed cases", header, [cells_of(case) for case in cases if case.changed])


def baseline_name(comparison: Comparison) -> str:
    """The baseline's id and date, which stay true when further runs are saved."""
    given, id = comparison.baseline, comparison.baseline_id
    if id and given.lower().endswith((".json", ".jsonl")):
        return f"{run_name(id)} in {given}"
    if id:
        return run_name(id)
    return "an earlier run" if given in ("latest", "previous") else given


def _cost_sentence(cost: CostChange) -> str:
    """Nothing, if the cost has changed by less than half a percent."""
    if abs(cost.after - cost.before) < cost.before / 200:
        return ""
    text = f" The agent's cost went from ${dollar_digits(cost.before)}"
    text += f" to ${dollar_digits(cost.after)}"
    if cost.before:
        text += f" ({figure(cost.after / cost.before - 1, '+.0%')})"
    return f"{text}, for one attempt at each of {counted(cost.cases, 'case')}."


def _fell(case: CaseChange) -> bool:
    return (case.after.pass_rate or 0) < (case.before.pass_rate or 0)


def _rose(case: CaseChange) -> bool:
    return (case.after.pass_rate or 0) > (case.before.pass_rate or 0)


def verdict_sentence(comparison: Comparison) -> str:
    """The verdict with its figures, and any change in cost."""
    if comparison.nothing_changed:
        cases = counted(len(comparison.cases), "case")
        return (
            f"Against {baseline_name(comparison)}: nothing changed. Both runs have the same "
            f"{cases}, with the same results, steps and replies."
        )
    verdict: str = comparison.verdict
    if comparison.is_worse and verdict != "worse":
        verdict = "worse in part"
    elif not any(case.changed for case in comparison.cases):
        verdict = "the same results"
        if comparison.left_out or comparison.unjudged:
            verdict += " in the cases that could be compared"
    text = (
        f"Against {baseline_name(comparison)}: {verdict}. The pass rate changed by "
        f"{figure(comparison.change, '+.2f')} over {counted(comparison.paired, 'gated case')}"
    )
    if interval := trusted_interval(comparison.interval, comparison.verdict):
        text += f", 95% interval {figure(interval[0], '+.2f')} to {figure(interval[1], '+.2f')}"
    text += f", p = {comparison.p_value:.3f}."
    for how, changes in (("passed less often", _fell), ("passed more often", _rose)):
        if titles := [case.title for case in comparison.cases if changes(case)]:
            text += f" {counted(len(titles), 'case')} {how}: {first_few(titles, 3)}."
    if comparison.unjudged:
        text += f" But {counted(comparison.unjudged, 'case')} could not be compared."
    if new := [case for case in comparison.unpaired if case.kind == "new"]:
        passed = sum(case.after == "PASS" for case in new)
        text += f" {counted(len(new), 'new case')}, of which {passed} passed."
    if missing := sum(case.kind == "missing" for case in comparison.unpaired):
        text += f" The run lacks {counted(missing, 'case')} of the baseline."
    if comparison.cost:
        text += _cost_sentence(comparison.cost)
    return text


def remarks_of(comparison: Comparison) -> Iterator[str]:
    """What else got worse, and what limits the comparison."""
    for text in (*_other_regressions(comparison), *_gaps(comparison)):
        yield f"{text[0].upper()}{text[1:]}."
    cases = comparison.cases
    same = Counter(case.same_attempts for case in cases if not case.changed)
    if same[True] and not comparison.nothing_changed:
        yield f"{counted(same[True], 'case')} did not change."
    if same[False]:
        titles = [case.title for case in cases if case.same_attempts is False and not case.changed]
        yield (
            f"{counted(len(titles), 'case')} had the same results, but other prompts, steps or "
            f"replies: {first_few(titles, 3)}."
        )
    if same[None]:
        yield f"{counted(same[None], 'case')} had the same results."
    if comparison.left_out and not comparison.unpaired:  # A saved run may have only the titles.
        yield f"Not compared: {', '.join(comparison.left_out)}"
    count = sum(c.before.pass_rate != c.after.pass_rate for c in cases if not c.advisory)
    if comparison.verdict == UNDECIDED and 0 < count < 6 and not comparison.is_worse:
        yield (
            f"A verdict needs a change in the pass rate of at least 6 gated cases; {count} changed."
        )


def totals_title(comparison: Comparison) -> str:
    """The title of the totals, which are not those of the whole runs if cases were left out."""
    return "Totals of the compared cases" if comparison.left_out else "Totals"


def comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    """A comparison's verdict and totals, and then the cases that changed."""
    yield verdict_sentence(comparison)
    yield totals_table(totals_title(comparison), "Run", comparison.totals)
    yield tests_table("Metrics", comparison.metrics)
    yield changes_table(comparison.cases)
    yield from unpaired_tables(comparison.unpaired)
    yield from remarks_of(comparison)
