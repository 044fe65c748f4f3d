"""The tests of whether two groups of the same cases differ."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from math import comb, exp, lgamma, log
from statistics import fmean
from typing import Final, Literal

from agentic_test.evals.results import statistics
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult

SIGNIFICANCE = 0.05
UNDECIDED: Final = "cannot tell with this many repeats"
Direction = Literal["better", "worse", "cannot tell with this many repeats"]


class PairedTest(Record):
    """The mean change of a figure over the cases that two groups share."""

    verdict: Direction
    change: float
    interval: tuple[float, float] | None
    p_value: float
    paired: int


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


def paired_pass_rate(pairs: Pairs, significance: float = SIGNIFICANCE) -> PairedTest:
    """The test of the pass rate. Each pair is one case before and after, with decided attempts."""

    def rate(case: CaseResult) -> Fraction:
        return Fraction(case.passes, len(case.decided))

    return _test([rate(new) - rate(old) for old, new in pairs], significance)


def paired_metrics(pairs: Pairs, significance: float = SIGNIFICANCE) -> dict[str, PairedTest]:
    """The test of each metric. With several, each needs a smaller p-value (Bonferroni)."""
    differences = defaultdict(list)
    for old, new in pairs:
        before = old.metrics
        for name, after in new.metrics.items():
            if name in before:
                differences[name].append(Fraction(round((after - before[name]) * 10_000), 10_000))
    return {name: _test(d, significance / len(differences)) for name, d in differences.items()}


def _at_least(hits: int, tries: int, ways: int) -> float:
    """The chance of this many hits or more, if each try hits in one of `ways` equal outcomes."""

    def exactly(k: int) -> float:
        orders = lgamma(tries + 1) - lgamma(k + 1) - lgamma(tries - k + 1)
        return exp(orders + (tries - k) * log(ways - 1) - tries * log(ways))

    return sum(map(exactly, range(hits, tries + 1)))


def broken_cases(pairs: Pairs, significance: float) -> list[CaseResult]:
    """The cases that fell from always to never passing, if chance cannot explain so many.

    If nothing has changed, a case's passes are spread at random over its attempts in both runs.
    It can look broken only if it has just enough passes to fill the first run, and then does so
    in one of all the ways to spread them. So steady cases and most flaky ones add no noise.
    """
    # Each number of ways has its own test, or cases with few repeats would hide those with many.
    by_ways = defaultdict(list)
    for old, new in pairs:
        before, after = len(old.decided), len(new.decided)
        if old.passes + new.passes == before:
            by_ways[comb(before + after, before)].append(new)
    broken = []
    for ways, cases in by_ways.items():
        fallen = [case for case in cases if not case.passes]
        if _at_least(len(fallen), len(cases), ways) < significance / len(by_ways):
            broken += fallen
    return broken
