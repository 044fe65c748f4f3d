"""Results as tables: of metrics, tags, variants and cases for a report, and of attempts as CSV."""

import csv
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agentic_test.evals.results.paired import UNDECIDED, PairedTest
from agentic_test.evals.results.records import CaseResult, split_by_variant
from agentic_test.evals.results.statuses import FAILING, status_of
from agentic_test.evals.results.totals import (
    MetricSummary,
    Totals,
    by_tag,
    by_variant,
    metrics_of,
    no_result_in,
)
from agentic_test.pages.document import Block, Bullets, Heading, Table
from agentic_test.text import dollar_digits, figure, printable

_CASE_HEADER = ["Result", "Case", "Pass rate", "pass@k", "pass^k", "Score", "Tokens", "Attempts"]
FIRST_COLUMNS = ("case", "file", "variant", "tags", "attempt", "outcome", "passed")
_FIGURES = ("credit", "score", "steps", "input_tokens", "output_tokens", "cost", "latency_ms")
_LAST_COLUMNS = ("source", "message", "answer", "reason")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")


def _span(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(figure, interval)) if interval else "-"


def _mean(summary: MetricSummary | None) -> str:
    if summary is None or summary.mean is None:
        return "-"
    if summary.missing:
        return f"{figure(summary.mean)} ({summary.missing} missing)"
    return figure(summary.mean)


def _outcome(test: PairedTest | None) -> str:
    if test is None:
        return "-"
    verdict = "cannot tell" if test.verdict == UNDECIDED else test.verdict
    return f"{figure(test.change, '+.2f')}, p = {test.p_value:.3f}: {verdict}"


def _dollars(cost: float | None, attempts: int = 1) -> str:
    return "-" if cost is None else dollar_digits(cost / attempts)


def _totals_cells(
    totals: Totals, metrics: list[str], has_gaps: bool, has_total: bool
) -> list[tuple[str, str]]:
    """Each column's title and cell."""
    cases = f"{totals.cases:,}"
    if totals.cases_in_rate not in (None, totals.cases):
        cases += f" ({totals.cases_in_rate:,} in the rate)"
    cells = [("Cases", cases), ("Pass rate", figure(totals.pass_rate))]
    cells.append(("95% interval", _span(totals.interval)))
    if has_gaps:
        cells.append(("No result", str(totals.no_result) or "-"))
    cells += [(metric, _mean(totals.metrics.get(metric))) for metric in metrics]
    cells.append(("Cost ($)", _dollars(totals.cost)))
    if has_gaps:  # The sum of fewer attempts would look cheaper.
        cells.append(("Cost per result ($)", _dollars(totals.cost, totals.results)))
    if has_total:
        cells.append(("Total cost ($)", _dollars(totals.total_cost)))
    seconds = "-" if totals.latency_ms is None else f"{totals.latency_ms / 1000:.2f}"
    return [*cells, ("Tokens", f"{totals.tokens:,}"), ("Median latency (s)", seconds)]


def totals_table(title: str, heading: str, groups: Mapping[str, Totals]) -> Table:
    """One row for each group of cases."""
    metrics = list({name: None for totals in groups.values() for name in totals.metrics})
    has_gaps = any(one.results < one.attempts for one in groups.values())
    has_total = any(one.total_cost and one.total_cost != one.cost for one in groups.values())
    header, rows = [], []
    for name, totals in groups.items():
        cells = [(heading, name), *_totals_cells(totals, metrics, has_gaps, has_total)]
        header = [column for column, _ in cells]
        rows.append([cell for _, cell in cells])
    return Table(title, header, rows)


def tests_table(title: str, tests: Mapping[str, PairedTest]) -> Table:
    """One row for each metric's test."""
    rows = [[name, str(test.paired), _outcome(test)] for name, test in tests.items()]
    return Table(title, ["Metric", "Cases", "Change"], rows)


def _variant_tables(variants: Mapping[str, Totals]) -> Iterator[Table]:
    table, first = totals_table("Variants", "Variant", variants), next(iter(variants))
    if len(variants) > 1:
        table.header.append(f"Pass rate against {first}")
        for row, totals in zip(table.rows, variants.values(), strict=True):
            row.append(_outcome(totals.pass_rate_test))
    yield table
    for name, totals in variants.items():
        if totals.metric_tests:
            yield tests_table(f"Metrics of {name} against {first}", totals.metric_tests)


class TagRows(NamedTuple):
    """The cases that one row of a table of tags is about, and how many of them are failing."""

    tag: str
    variant: str | None
    failing: int


def _tag_table(
    title: str, variant: str | None, cases: Sequence[CaseResult]
) -> tuple[Table, list[TagRows]]:
    """The lowest pass rate comes first and, among equal ones, the tag with most failing cases."""
    totals = by_tag(cases)
    failing = Counter(tag for case in cases if status_of(case) in FAILING for tag in case.tags)

    def rank(tag: str) -> tuple[float, int]:
        rate = totals[tag].pass_rate
        if rate is None:  # Its attempts have no result, or have not run.
            rate = 0 if failing[tag] else math.inf
        return rate, -failing[tag]

    tags = sorted(totals, key=rank)
    table = totals_table(title, "Tag", {tag: totals[tag] for tag in tags})
    return table, [TagRows(tag, variant, failing[tag]) for tag in tags]


def summary_parts(cases: Sequence[CaseResult]) -> Iterator[tuple[Table, list[TagRows]]]:
    """Each of the `summary_tables`, with what its rows are about if it is one of tags."""
    if variants := by_variant(cases):
        yield from ((table, []) for table in _variant_tables(variants))
    for variant, group in split_by_variant(cases).items():
        suffix = f" of {variant}" if variant else ""
        if metrics := metrics_of(group):
            rows = [[n, _mean(m), _span(m.interval), f"{m.count:,}"] for n, m in metrics.items()]
            yield Table(f"Metrics{suffix}", ["Metric", "Mean", "95% interval", "Values"], rows), []
        if any(case.tags for case in group):
            yield _tag_table(f"Tags{suffix}", variant, group)


def summary_tables(cases: Sequence[CaseResult]) -> Iterator[Table]:
    """The tables that these cases have something for. Variants are never added together."""
    return (table for table, _ in summary_parts(cases))


def pass_rate_text(case: CaseResult) -> str:
    """A case's pass rate with its counts, and the attempts that have no result beside them."""
    counts = []
    if case.decided:
        counts.append(f"{case.passes}/{len(case.decided)}")
    if case.errors or case.stale:
        counts.append(str(no_result_in([case])))
    return f"{figure(case.pass_rate)} ({', '.join(counts) or 'not run'})"


def _case_row(case: CaseResult) -> list[str]:
    total = len(case.decided)
    chances = ["-", "-"]
    if k := min(total, 3):
        chances = [f"{figure(chance(k))} (k={k})" for chance in (case.pass_at, case.pass_hat)]
    sources = Counter(attempt.source for attempt in case.attempts)
    return [
        status_of(case),
        case.title,
        pass_rate_text(case),
        *chances,
        figure(case.score),
        f"{sum(attempt.tokens for attempt in case.attempts):,}",
        ", ".join(f"{count} {source}" for source, count in sources.items()),
    ]


def _failures(case: CaseResult) -> list[str]:
    numbers = defaultdict(list)
    for attempt in case.attempts:
        for reason in attempt.explanation:
            numbers[attempt.outcome, reason].append(str(attempt.attempt))
    return [
        f"{outcome} in attempt {', '.join(some)}: {reason}"
        for (outcome, reason), some in numbers.items()
    ]


def case_tables(cases: Sequence[CaseResult], skipped: Sequence[CaseResult]) -> Iterator[Block]:
    """The tables of cases, their failures, and how often each check passed."""
    for title, advisory in (("", False), ("Advisory (not gated)", True)):
        yield Table(title, _CASE_HEADER, [_case_row(c) for c in cases if c.advisory == advisory])
    if skipped:
        yield f"Skipped: {', '.join(case.title for case in skipped)}"
    for case in cases:
        if failures := _failures(case):
            yield from (Heading(f"Failures of {case.title}"), Bullets(failures))
    rates = [[c.title, check, figure(rate)] for c in cases for check, rate in c.check_rates]
    yield Table("The rate of each check", ["Case", "Check", "Rate"], rates, folded=True)


def _csv_cell(value: object) -> object:
    """A text that a spreadsheet would run gets an apostrophe in front."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    if _FORMULA.match(value):
        value = f"'{value}"
    return printable(value)


def to_csv(cases: Sequence[CaseResult]) -> str:
    """One row for each attempt, with a column for each metric."""
    metrics = list({name: None for case in cases for name in case.metric_values()})
    fixed = (*FIRST_COLUMNS, *_FIGURES, *_LAST_COLUMNS)
    titles = [f"metric {name}" if name in fixed else name for name in metrics]
    text = io.StringIO()
    # Quotes keep a text in one cell where a spreadsheet also splits at semicolons or tabs.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_csv_cell, (*FIRST_COLUMNS, *titles, *_FIGURES, *_LAST_COLUMNS)))
    for case in cases:
        for attempt in case.attempts:
            last = attempt.turns[-1] if attempt.turns else None
            row = (
                *(case.name, case.file, case.variant, ", ".join(case.tags)),
                *(attempt.attempt, attempt.outcome, attempt.passed),
                *map(attempt.metrics.get, metrics),
                *(getattr(attempt, name) for name in _FIGURES),
                *(attempt.source, last and last.message, last and last.reply),
                "" if attempt.passed else "\n".join(attempt.reasons),
            )
            writer.writerow(map(_csv_cell, row))
    return text.getvalue()
