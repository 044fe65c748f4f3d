"""Prepare the results of a suite for its HTML page."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

from agentic_test.evals.results.causes import cause_values, exception_of
from agentic_test.evals.results.images import Images, stored
from agentic_test.evals.results.records import (
    AttachmentRecord,
    CaseResult,
    NodeRecord,
    Trial,
    TurnRecord,
    base_title,
)
from agentic_test.evals.results.search import searchable
from agentic_test.evals.results.spreads import spreads_of, tallest
from agentic_test.evals.results.statuses import FAILING, STATUSES, Status, count_gated, status_of
from agentic_test.evals.results.summary import basis_of_rate, no_result_text, unused_lines
from agentic_test.evals.results.tables import TagRows, summary_parts
from agentic_test.evals.results.totals import by_variant, no_result_in
from agentic_test.pages.rendering import MAX_EAGER, Mark, render
from agentic_test.text import figure

# For each earlier run's name, oldest first: each case's pass rate and score, by its title.
History = Mapping[str, Mapping[str, Sequence[float | None]]]

_MAX_GRID_ROWS = 200


class Row(NamedTuple):
    """One thing that was said or done. `note` is a reply's status, a step's model or a role."""

    kind: Literal["prompt", "earlier", "user", "task", "said", "node", "reply"]
    text: str = ""
    note: str = ""
    node: NodeRecord | None = None
    sub_agent: bool = False
    attachments: Sequence[AttachmentRecord] = ()

    @property
    def content(self) -> tuple[object, ...]:
        """What counts when two attempts are compared."""
        if node := self.node:
            return node.id, node.input, node.output, node.status, node.error
        note = self.note if self.kind in ("reply", "earlier") else ""
        return self.kind, self.text, note, [attached.digest for attached in self.attachments]


def _each_call_once(nodes: Sequence[NodeRecord]) -> Iterator[NodeRecord]:
    """Leave out a tool call that is also listed as the run of a node with the same name."""
    runs = Counter(node.id for node in nodes if node.type != "tool")
    for node in nodes:
        if node.type == "tool" and runs[node.id] > 0:
            runs[node.id] -= 1
        else:
            yield node


def _step_rows(turn: TurnRecord, prompts: Sequence[str], shown: set[int | None]) -> Iterator[Row]:
    reply = (turn.reply or "").strip()
    for step in turn.steps:
        inside = step.sub_agent
        if step.prompt is not None and step.prompt not in shown:
            shown.add(step.prompt)
            yield Row("prompt", prompts[step.prompt], sub_agent=inside)
        if step.task:
            yield Row("task", step.task, sub_agent=inside)
        for node in step.provider_tools:
            yield Row("node", note="by the provider", node=node, sub_agent=inside)
        is_reply = not (inside or step.nodes) and step.text.strip() == reply
        if step.text.strip() and not is_reply:
            yield Row("said", step.text, step.model, sub_agent=inside)
        nodes = _each_call_once([turn.nodes[number] for number in step.nodes])
        yield from (Row("node", node=node, sub_agent=inside) for node in nodes)


def rows_of(attempt: Trial, *, with_steps: bool = True) -> list[Row]:
    """An attempt as rows, in order of time. Each system prompt stands where it is first used."""
    rows = []
    earlier = [Row("earlier", message.content, message.role) for message in attempt.history]
    shown: set[int | None] = set()
    for turn in attempt.turns:
        steps = turn.steps if with_steps else []
        if steps and (first := steps[0].prompt) is not None and first not in shown:
            shown.add(first)
            rows.append(Row("prompt", attempt.system_prompts[first]))
        rows += [*earlier, Row("user", turn.message, attachments=turn.attachments)]
        earlier = []
        placed = {number for step in steps for number in step.nodes}
        rows += (Row("node", node=node) for n, node in enumerate(turn.nodes) if n not in placed)
        if steps:
            rows += _step_rows(turn, attempt.system_prompts, shown)
        said = "\n".join(filter(None, (turn.reply, turn.waiting_text)))
        rows.append(Row("reply", said, turn.status))
    return rows


def first_difference(one: Sequence[Row], other: Sequence[Row]) -> tuple[int | None, int | None]:
    """The place of the first differing row on each side. System prompts are not compared."""
    if not (one and other):  # A conversation was not kept.
        return None, None
    left, right = (
        [n for n, row in enumerate(rows) if row.kind != "prompt"] for rows in (one, other)
    )
    for i, j in zip(left, right, strict=False):
        if one[i].content != other[j].content:
            return i, j
    shared = min(len(left), len(right))
    return next(iter(left[shared:]), None), next(iter(right[shared:]), None)


class ShownCase(NamedTuple):
    """A case, its place in the plan, and its pass rates and scores over time."""

    number: int
    case: CaseResult
    status: Status
    pass_rates: list[Mark]
    scores: list[Mark]


def _marks(title: str, history: History, which: int) -> list[Mark]:
    values = ((run, points[title][which]) for run, points in history.items() if title in points)
    return [Mark(value, f"{figure(value)} in {run}") for run, value in values if value is not None]


def _shown(
    number: int, case: CaseResult, running: bool, history: History, brief: bool
) -> ShownCase:
    status, title = status_of(case, running=running), case.title
    # On a large page, plots that only repeat one value would take most of the time and the space.
    if brief and len({tuple(p[title]) for p in history.values() if title in p}) < 2:
        return ShownCase(number, case, status, [], [])
    return ShownCase(number, case, status, _marks(title, history, 0), _marks(title, history, 1))


def _link_to(rows: TagRows) -> str:
    """The fragment that shows a tag's failing cases, or all of its cases if none fails."""
    state = {"tag": rows.tag}
    if rows.failing:
        state["failed"] = "1"
    if rows.variant is not None:
        state["q"] = f"[{rows.variant}]"
    return f"cases&{urlencode(state, errors='replace')}"


def _without_result(cases: Sequence[CaseResult]) -> dict[str, list[tuple[CaseResult, Trial]]]:
    """For each reason to have no result, the first such attempt of each case."""
    kinds = defaultdict(list)
    for case in cases:
        for kind, attempt in {t.error_kind: t for t in reversed(case.errors)}.items():
            kinds[str(kind)].append((case, attempt))
    return kinds


def _grid(shown: Sequence[ShownCase]) -> list[dict[str | None, ShownCase]]:
    """Each case under each variant. Those on which the variants disagree come first."""
    rows: dict[str, dict[str | None, ShownCase]] = defaultdict(dict)
    for one in shown:
        rows[base_title(one.case)][one.case.variant] = one

    def rank(row: dict[str | None, ShownCase]) -> tuple[bool, bool]:
        results = {(one.status, one.case.pass_rate) for one in row.values()}
        return len(results) == 1, all(one.case.passed for one in row.values())

    return sorted(rows.values(), key=rank)


def _variant_values(cases: Sequence[CaseResult], shown: Sequence[ShownCase]) -> dict[str, Any]:
    variants = by_variant(cases)
    grid = _grid(shown) if len(variants) > 1 else []
    # A run that was cut short may have more attempts for one variant than for another.
    costs, tokens = [], []
    for name, totals in variants.items():
        if totals.pass_rate is None:
            continue
        mark = Mark(totals.pass_rate, name)
        tokens.append((totals.tokens / totals.results, mark))
        if totals.cost is not None:
            costs.append((totals.cost / totals.results, mark))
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


def attempt_values(attempts: int, shown: Iterable[Trial]) -> dict[str, Any]:
    """What the template of an attempt needs, on a page with room for this many attempts."""
    images = Images(shown).kept
    return {
        "images": images,
        "image_data": stored(images.values()),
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
    """The page for these cases. `values` has what the template needs of their report or run."""
    size = sum(max(len(case.attempts), 1) for case in cases)
    shown = [
        _shown(number, case, running, history or {}, size > MAX_EAGER)
        for number, case in enumerate(cases)
    ]
    attempts = [attempt for case in cases for attempt in case.attempts]
    if comparison := values.get("comparison"):
        attempts += comparison.attempts
    return render(
        "run.html",
        **{"run": None, "comparison": None} | values,
        **attempt_values(size, attempts),
        **_variant_values(cases, shown),
        **cause_values(cases),
        running=running,
        cases=sorted(shown, key=lambda one: STATUSES.index(one.status)),
        basis_of_rate=basis_of_rate(cases),
        no_result=no_result_text(cases),
        no_result_in=no_result_in,
        idle=list(unused_lines(cases)),
        counts=count_gated(cases, running=running),
        failing=FAILING,
        failed_advisory=[(c, c.worst) for c in cases if c.advisory and c.has_failed],
        without_result=_without_result(cases),
        tables=[(table, list(map(_link_to, tags))) for table, tags in summary_parts(cases)],
        tags=sorted({tag for case in cases for tag in case.tags}),
        tallest=tallest,
        metrics=spreads_of(cases, lambda attempt: attempt.metrics, 1),
        expenses=spreads_of(
            cases, lambda attempt: {"Cost": attempt.cost, "Latency": attempt.latency_ms}
        ),
    )
