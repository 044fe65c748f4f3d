"""The tables of metrics, tags and variants, as cells that any format can show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agentic_test.evals.results.records import CaseResult
from agentic_test.evals.results.totals import (
    UNDECIDED,
    MetricSummary,
    PairedTest,
    Totals,
    by_tag,
    by_variant,
    metrics_of,
)
from agentic_test.text import dollar_digits


class Table(NamedTuple):
    """A table whose cells are not yet escaped."""

    title: str
    header: list[str]
    rows: list[list[str]]


def _span(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-"


def _mean(summary: MetricSummary | None) -> str:
    if summary is None or summary.mean is None:
        return "-"
    return f"{summary.mean:.2f}" + (f" ({summary.missing} missing)" if summary.missing else "")


def _outcome(test: PairedTest | None) -> str:
    if test is None:
        return "-"
    verdict = "cannot tell" if test.verdict == UNDECIDED else test.verdict
    return f"{test.change:+.2f}, p = {test.p_value:.3f}: {verdict}"


def totals_table(title: str, heading: str, groups: Mapping[str, Totals]) -> Table:
    """One row for each group of cases."""
    metrics = list({name: None for totals in groups.values() for name in totals.metrics})
    header = [heading, "Cases", "Pass rate", "95% interval", *metrics]
    rows = [
        [
            name,
            f"{totals.cases:,}",
            f"{totals.pass_rate:.2f}" if totals.attempts else "-",
            _span(totals.interval if totals.attempts else None),
            *(_mean(totals.metrics.get(metric)) for metric in metrics),
            "-" if totals.cost is None else dollar_digits(totals.cost),
            f"{totals.tokens:,}",
            "-" if totals.latency_ms is None else f"{totals.latency_ms / 1000:.2f}",
        ]
        for name, totals in groups.items()
    ]
    return Table(title, [*header, "Cost ($)", "Tokens", "Median latency (s)"], rows)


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


def summary_tables(cases: Sequence[CaseResult]) -> Iterator[Table]:
    """The tables that these cases have something for. Variants are never added together."""
    variants = by_variant(cases)
    if variants:
        yield from _variant_tables(variants)
    groups = {name: [case for case in cases if case.variant == name] for name in variants}
    for variant, group in (groups or {"": list(cases)}).items():
        suffix = f" of {variant}" if variant else ""
        if metrics := metrics_of(group):
            rows = [[n, _mean(m), _span(m.interval), f"{m.count:,}"] for n, m in metrics.items()]
            yield Table(f"Metrics{suffix}", ["Metric", "Mean", "95% interval", "Values"], rows)
        if tags := by_tag(group):
            yield totals_table(f"Tags{suffix}", "Tag", tags)
