"""The totals of a group of cases, and the test of whether two groups differ."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from statistics import fmean, median
from typing import Final, Literal

from pydantic import Field

from agentic_test.evals.results import statistics
from agentic_test.evals.results.records import CaseResult, Record, base_title, mean

SIGNIFICANCE = 0.05
UNDECIDED: Final = "cannot tell with this many repeats"
Direction = Literal["better", "worse", "cannot tell with this many repeats"]


class MetricSummary(Record):
    """A metric's mean over the cases, with its 95% interval.

    `count` is the number of values. `missing` counts the attempts that had no evidence for one.
    """

    mean: float | None
    interval: tuple[float, float] | None
    count: int
    missing: int


class PairedTest(Record):
    """The mean change of a figure over the cases that two groups share."""

    verdict: Direction
    change: float
    interval: tuple[float, float] | None
    p_value: float
    paired: int


class Totals(Record):
    """The figures of all cases, of a tag's or of a variant's.

    `cost` and `tokens` are the agent's, for all attempts. `latency_ms` is the median of its time.
    A variant's `pass_rate_test` and `metric_tests` compare it with the first variant.
    """

    cases: int
    attempts: int
    pass_rate: float
    interval: tuple[float, float]
    metrics: dict[str, MetricSummary]
    cost: float | None
    tokens: int
    latency_ms: float | None
    pass_rate_test: PairedTest | None = None
    metric_tests: dict[str, PairedTest] = Field(default_factory=dict)


def _summary(by_case: list[list[float | None]]) -> MetricSummary:
    known = [value for values in by_case for value in values if value is not None]
    # The attempts at one case are not independent, so each case counts once.
    means = [average for values in by_case if (average := mean(values)) is not None]
    interval = statistics.mean_interval(means if len(means) > 1 else known)
    return MetricSummary(
        mean=mean(means),
        interval=interval and (max(interval[0], 0), min(interval[1], 1)),
        count=len(known),
        missing=sum(map(len, by_case)) - len(known),
    )


def metrics_of(cases: Iterable[CaseResult]) -> dict[str, MetricSummary]:
    """Each metric that these cases measure, by its name."""
    by_name = defaultdict(list)
    for case in cases:
        for name, values in case.metric_values().items():
            by_name[name].append(values)
    return {name: _summary(by_case) for name, by_case in by_name.items()}


def totals_of(cases: Sequence[CaseResult]) -> Totals:
    """The totals of these cases. There is no cost if some call has no price."""
    attempts = [attempt for case in cases for attempt in case.attempts]
    passes = sum(attempt.passed for attempt in attempts)
    costs = [attempt.cost for attempt in attempts if attempt.steps]
    latencies = [attempt.latency_ms for attempt in attempts if attempt.latency_ms is not None]
    return Totals(
        cases=sum(bool(case.attempts) for case in cases),
        attempts=len(attempts),
        pass_rate=passes / len(attempts) if attempts else 0,
        interval=statistics.wilson(passes, len(attempts)),
        metrics=metrics_of(cases),
        cost=sum(filter(None, costs)) if costs and None not in costs else None,
        tokens=sum(attempt.tokens for attempt in attempts),
        latency_ms=median(latencies) if latencies else None,
    )


def trusted_interval(
    interval: tuple[float, float] | None, verdict: Direction
) -> tuple[float, float] | None:
    """The t interval, unless it rules out "no change" where the exact test cannot.

    With few changed cases, the t interval is too narrow. A change lies between -1 and 1.
    """
    if interval and verdict == UNDECIDED and not interval[0] <= 0 <= interval[1]:
        return None
    return interval and (max(interval[0], -1), min(interval[1], 1))


def _test(differences: Sequence[Fraction], significance: float) -> PairedTest:
    changes = list(map(float, differences))
    change, p_value = fmean(changes or [0]), statistics.sign_flip_p(differences)
    verdict: Direction = UNDECIDED
    if p_value < significance:
        verdict = "better" if change > 0 else "worse"
    return PairedTest(
        verdict=verdict,
        change=change,
        interval=trusted_interval(statistics.mean_interval(changes), verdict),
        p_value=p_value,
        paired=len(changes),
    )


Pairs = Sequence[tuple[CaseResult, CaseResult]]


def paired_pass_rate(pairs: Pairs) -> PairedTest:
    """The test of the pass rate. Each pair is one case before and after, with decided attempts."""

    def rate(case: CaseResult) -> Fraction:
        return Fraction(case.passes, len(case.decided))

    return _test([rate(new) - rate(old) for old, new in pairs], SIGNIFICANCE)


def paired_metrics(pairs: Pairs) -> dict[str, PairedTest]:
    """The test of each metric. With several, each needs a smaller p-value (Bonferroni)."""
    differences = defaultdict(list)
    for old, new in pairs:
        before = old.metrics
        for name, after in new.metrics.items():
            if name in before:
                differences[name].append(Fraction(round((after - before[name]) * 10_000), 10_000))
    return {name: _test(d, SIGNIFICANCE / len(differences)) for name, d in differences.items()}


def by_tag(cases: Iterable[CaseResult]) -> dict[str, Totals]:
    """The totals of each tag's cases."""
    tagged = defaultdict(list)
    for case in cases:
        for tag in case.tags:
            tagged[tag].append(case)
    return {tag: totals_of(tagged[tag]) for tag in sorted(tagged)}


def by_variant(cases: Iterable[CaseResult]) -> dict[str, Totals]:
    """The totals of each variant's cases, its gated ones tested against the first variant."""
    groups = defaultdict(list)
    for case in cases:
        if case.variant is not None:
            groups[case.variant].append(case)
    totals = {name: totals_of(group) for name, group in groups.items()}
    first, *others = list(groups) or [""]
    baseline = {base_title(case): case for case in groups.get(first, ()) if case.decided}
    for name in others:
        pairs = [
            (baseline[base_title(case)], case)
            for case in groups[name]
            if case.decided and not case.advisory and base_title(case) in baseline
        ]
        if pairs:
            totals[name].pass_rate_test = paired_pass_rate(pairs)
            totals[name].metric_tests = paired_metrics(pairs)
    return totals
