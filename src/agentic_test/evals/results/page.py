"""Prepare the results of a suite for its HTML page."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from agentic_test.evals.results.causes import crashes, exception_of, stale_causes
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.status import STATUSES, Status, count_gated, status_of
from agentic_test.evals.results.tables import Table, summary_tables
from agentic_test.evals.results.timeline import rows_of
from agentic_test.evals.results.totals import by_variant
from agentic_test.pages.plots import Mark
from agentic_test.pages.rendering import MAX_EAGER, render

# For each earlier run's name, oldest first: each case's pass rate and score, by its title.
History = Mapping[str, Mapping[str, Sequence[float | None]]]

_MAX_GRID_ROWS = 200
# Our messages put the user's values in quotes.
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')


class ShownCase(NamedTuple):
    """A case, its place in the plan, and its pass rates and scores over time."""

    number: int
    case: CaseResult
    status: Status
    pass_rates: list[Mark]
    scores: list[Mark]


class Spread(NamedTuple):
    """The values of one figure in one variant's attempts, in order of size."""

    name: str
    variant: str | None
    values: list[float]

    @property
    def median(self) -> float:
        """The middle value."""
        return median(self.values)

    @property
    def high(self) -> float:
        """The 95th percentile, by nearest rank."""
        return self.values[-(-95 * len(self.values) // 100) - 1]


def _texts_of(trial: Trial) -> Iterator[str | None]:
    for turn in trial.turns:
        yield from (turn.message, turn.reply)
        for step in turn.steps:
            yield from (step.text, step.task)
        for node in turn.nodes:
            yield from (node.id, node.error)
            for value in filter(None, (node.input, node.output)):
                yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    yield exception_of(trial)
    for check in trial.checks:
        yield from (check.metric, *check.unsupported, *_QUOTED.findall(check.description))
        if check.judgement:
            yield check.judgement.reason.partition(": ")[2]


def searchable(case: CaseResult) -> str:
    """What users and models wrote in a case. A system prompt is left out: every case has it."""
    own = [case.name, case.file, case.variant, *case.tags]
    texts = [*own, *(text for trial in case.attempts for text in _texts_of(trial))]
    return "\n".join(filter(None, dict.fromkeys(texts)))


def _marks(title: str, history: History, figure: int) -> list[Mark]:
    values = ((run, points[title][figure]) for run, points in history.items() if title in points)
    return [Mark(value, f"{value:.2f} in {run}") for run, value in values if value is not None]


def _shown(
    number: int, case: CaseResult, running: bool, history: History, brief: bool
) -> ShownCase:
    status, title = status_of(case, running=running), case.title
    # On a large page, plots that only repeat one value would take most of the time and the space.
    if brief and len({tuple(p[title]) for p in history.values() if title in p}) < 2:
        return ShownCase(number, case, status, [], [])
    return ShownCase(number, case, status, _marks(title, history, 0), _marks(title, history, 1))


def _spreads(
    cases: Sequence[CaseResult], figures_of: Callable[[Trial], Mapping[str, float | None]]
) -> list[Spread]:
    groups = defaultdict(list)
    for case in cases:
        for trial in case.attempts:
            for name, value in figures_of(trial).items():
                if value is not None and trial.outcome != "stale":
                    groups[name, case.variant].append(value)
    by_name = sorted(groups.items(), key=lambda group: group[0][0])
    return [Spread(name, variant, sorted(values)) for (name, variant), values in by_name]


def _grid(shown: Sequence[ShownCase]) -> list[dict[str | None, ShownCase]]:
    """Each case under each variant. Those on which the variants disagree come first."""
    rows: dict[str, dict[str | None, ShownCase]] = defaultdict(dict)
    for one in shown:
        rows[one.case.base_title][one.case.variant] = one

    def rank(row: dict[str | None, ShownCase]) -> tuple[bool, bool]:
        results = {(one.status, one.case.pass_rate) for one in row.values()}
        return len(results) == 1, all(one.case.passed for one in row.values())

    return sorted(rows.values(), key=rank)


def _variant_values(cases: Sequence[CaseResult], shown: Sequence[ShownCase]) -> dict[str, Any]:
    variants = by_variant(cases)
    grid = _grid(shown) if len(variants) > 1 else []
    # A run that was cut short may have more attempts for one variant than for another.
    costs = [
        (totals.cost / totals.attempts, Mark(totals.pass_rate, name))
        for name, totals in variants.items()
        if totals.cost is not None
    ]
    tokens = [
        (totals.tokens / totals.attempts, Mark(totals.pass_rate, name))
        for name, totals in variants.items()
        if totals.attempts
    ]
    is_priced = len(costs) == len(tokens)
    return {
        "variants": list(variants),
        "grid": grid[:_MAX_GRID_ROWS],
        "grid_size": len(grid),
        "variant_points": costs if is_priced else tokens,
        "is_priced": is_priced,
    }


class PromptTable(dict[str, str]):
    """The system prompts of a large page, which holds each only once, with their keys."""

    def __missing__(self, prompt: str) -> str:
        # A key must not change while a run goes on, so it is not a running number.
        self[prompt] = hashlib.sha256(prompt.encode(errors="replace")).hexdigest()[:12]
        return self[prompt]


def attempt_values(attempts: int) -> dict[str, Any]:
    """What the template of an attempt needs, on a page with this many attempts."""
    return {
        "lazy": attempts > MAX_EAGER,
        "prompt_table": PromptTable(),
        "rows_of": rows_of,
        "exception_of": exception_of,
        "searchable": searchable,
    }


def results_page(
    cases: Sequence[CaseResult],
    *,
    running: bool = False,
    history: History | None = None,
    **values: Any,
) -> str:
    """The page for these cases. `values` has the `report`, and the `run` if it is a saved one."""
    size = sum(max(len(case.attempts), 1) for case in cases)
    shown = [
        _shown(number, case, running, history or {}, size > MAX_EAGER)
        for number, case in enumerate(cases)
    ]
    tables: list[Table] = list(summary_tables(cases))
    return render(
        "run.html",
        **{"run": None, "comparison": None} | values,
        **attempt_values(size),
        **_variant_values(cases, shown),
        running=running,
        cases=sorted(shown, key=lambda one: STATUSES.index(one.status)),
        counts=count_gated(cases, running=running),
        stale=stale_causes(cases),
        crashes=crashes(cases),
        tables=tables,
        tags=sorted({tag for case in cases for tag in case.tags}),
        metrics=_spreads(cases, lambda trial: trial.metrics),
        expenses=_spreads(cases, lambda trial: {"Cost": trial.cost, "Latency": trial.latency_ms}),
    )
