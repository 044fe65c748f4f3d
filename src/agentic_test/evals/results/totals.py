"""The totals of a group of cases, and the one definition of its pass rate.

A case's pass rate is the share that passed of its attempts with a result. A group's is the mean of
its cases' rates, so each case counts once, however many repeats and variants it has.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from pydantic import Field

from agentic_test.evals.results import statistics
from agentic_test.evals.results.paired import PairedTest, paired_metrics, paired_pass_rate
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult, Trial, base_title, mean, split_by_variant
from agentic_test.text import counted


class MetricSummary(Record):
    """A metric's mean over the cases, with its 95% interval.

    `count` is the number of values. `missing` counts the attempts that gave none.
    """

    mean: float | None
    interval: tuple[float, float] | None
    count: int
    missing: int


class NoResult(Record):
    """How many attempts have no result, by the reason. They count in no rate."""

    outages: int = 0
    unreadable_verdicts: int = 0
    stale_takes: int = 0
    stopped_by_cost: int = 0
    blocked_hosts: int = 0
    refused_calls: int = 0
    impossible_faults: int = 0

    def __str__(self) -> str:
        counts = {
            "outage": self.outages,
            "unreadable verdict": self.unreadable_verdicts,
            "stale or missing take": self.stale_takes,
            "cost-limit stop": self.stopped_by_cost,
            "blocked host": self.blocked_hosts,
            "refused call": self.refused_calls,
            "impossible fault": self.impossible_faults,
        }
        return ", ".join(counted(count, noun) for noun, count in counts.items() if count)


class Totals(Record):
    """The figures of all cases, of a tag's or of a variant's.

    `attempts` counts all attempts, and `no_result` those that are left out of the other figures.
    `pass_rate` is None if none is left. `cost` and `tokens` are the agent's, and `total_cost` adds
    judges, simulated users and embedders. `latency_ms` is the median of the agent's time.
    A variant's `pass_rate_test` and `metric_tests` compare it with the first variant.
    """

    cases: int
    # How many of them `pass_rate` and `interval` are over. An earlier release did not store it.
    cases_in_rate: int | None = None
    attempts: int
    no_result: NoResult = Field(default_factory=NoResult)
    pass_rate: float | None
    interval: tuple[float, float] | None
    metrics: dict[str, MetricSummary]
    cost: float | None
    total_cost: float | None = None
    tokens: int
    latency_ms: float | None
    pass_rate_test: PairedTest | None = None
    metric_tests: dict[str, PairedTest] = Field(default_factory=dict)

    @property
    def results(self) -> int:
        """How many attempts have a result."""
        return self.attempts - sum(map(int, dict(self.no_result).values()))


def _one_for_each_case(values: Iterable[tuple[CaseResult, float | None]]) -> list[float]:
    """The known values. The variants of a case are not independent, so they give one mean."""
    groups: dict[object, list[float]] = defaultdict(list)
    for case, value in values:
        if value is not None:
            groups[id(case) if case.variant is None else base_title(case)].append(value)
    return list(map(fmean, groups.values()))


def case_rates(cases: Sequence[CaseResult]) -> list[float]:
    """The rates whose mean is the group's pass rate. Advisory cases count only if all are."""
    gated = [case for case in cases if not case.advisory]
    return _one_for_each_case((case, case.pass_rate) for case in gated or cases)


def no_result_in(cases: Sequence[CaseResult]) -> NoResult:
    """Count the attempts of these cases that have no result."""
    kinds = Counter(attempt.error_kind for case in cases for attempt in case.errors)
    return NoResult(
        outages=kinds["outage"],
        unreadable_verdicts=kinds["unreadable verdict"],
        stopped_by_cost=kinds["cost limit"],
        blocked_hosts=kinds["blocked host"],
        refused_calls=kinds["refused call"],
        impossible_faults=kinds["impossible fault"],
        stale_takes=sum(len(case.stale) for case in cases),
    )


def sum_of_costs(costs: Sequence[float | None]) -> float | None:
    """The sum, or None if there is no cost or one is unknown."""
    if not costs or None in costs:
        return None
    return sum(filter(None, costs), 0.0)


def agent_cost(attempts: Iterable[Trial]) -> float | None:
    """What the agent's calls in these attempts cost, or None if that is unknown."""
    return sum_of_costs([attempt.cost for attempt in attempts if attempt.steps])


def total_cost(attempts: Iterable[Trial]) -> float | None:
    """What all calls in these attempts cost, or None if that is unknown or they made none."""
    return sum_of_costs([attempt.total_cost for attempt in attempts if attempt.total_cost != 0])


def _summary(by_case: list[tuple[CaseResult, list[float | None]]]) -> MetricSummary:
    means = _one_for_each_case((case, mean(values)) for case, values in by_case)
    missing = sum(values.count(None) for _, values in by_case)
    return MetricSummary(
        mean=mean(means),
        interval=statistics.bounded_interval(means),
        count=sum(len(values) for _, values in by_case) - missing,
        missing=missing,
    )


def metrics_of(cases: Iterable[CaseResult]) -> dict[str, MetricSummary]:
    """Each metric that these cases measure, by its name."""
    by_name = defaultdict(list)
    for case in cases:
        for name, values in case.metric_values().items():
            by_name[name].append((case, values))
    return {name: _summary(by_case) for name, by_case in by_name.items()}


def totals_of(cases: Sequence[CaseResult]) -> Totals:
    """The totals of these cases. There is no cost if some call has no price."""
    decided = [attempt for case in cases for attempt in case.decided]
    latencies = [attempt.latency_ms for attempt in decided if attempt.latency_ms is not None]
    rates = case_rates(cases)
    return Totals(
        cases=sum(bool(case.attempts) for case in cases),
        cases_in_rate=len(rates),
        attempts=sum(len(case.attempts) for case in cases),
        no_result=no_result_in(cases),
        pass_rate=mean(rates),
        interval=statistics.bounded_interval(rates),
        metrics=metrics_of(cases),
        cost=agent_cost(decided),
        total_cost=total_cost(decided),
        tokens=sum(attempt.tokens for attempt in decided),
        latency_ms=median(latencies) if latencies else None,
    )


def by_tag(cases: Iterable[CaseResult]) -> dict[str, Totals]:
    """The totals of each tag's cases."""
    tagged = defaultdict(list)
    for case in cases:
        for tag in case.tags:
            tagged[tag].append(case)
    return {tag: totals_of(tagged[tag]) for tag in sorted(tagged)}


def by_variant(cases: Iterable[CaseResult]) -> dict[str, Totals]:
    """The totals of each variant's cases, its gated ones tested against the first variant."""
    groups = {name: group for name, group in split_by_variant(cases).items() if name is not None}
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
