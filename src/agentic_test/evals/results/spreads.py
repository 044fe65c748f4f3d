"""Histograms of a run's figures. Those that stand side by side share a scale."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from agentic_test.evals.results.records import CaseResult, Trial

_BINS = 10


class Bar(NamedTuple):
    """How many values lie from `low` up to `high`. `x` is in percent from the left."""

    x: float
    low: float
    high: float
    size: int


class Spread(NamedTuple):
    """The values of one figure in one variant's attempts, in order of size.

    `right` is the end of its axis of values.
    """

    name: str
    variant: str | None
    values: list[float]
    right: float
    bars: list[Bar]

    @property
    def median(self) -> float:
        """The middle value."""
        return median(self.values)

    @property
    def high(self) -> float:
        """The 95th percentile, by nearest rank."""
        return self.values[-(-95 * len(self.values) // 100) - 1]


def bars_of(values: Sequence[float], right: float) -> list[Bar]:
    """The filled bars of a histogram of values from 0 to `right`, which the last bar includes."""
    # 0.3 * 10 is just under 3.
    sizes = Counter(min(int(value / (right or 1) * _BINS + 1e-9), _BINS - 1) for value in values)
    width = right / _BINS
    return [Bar(100 * n / _BINS, n * width, (n + 1) * width, sizes[n]) for n in sorted(sizes)]


def spreads_of(
    cases: Sequence[CaseResult],
    figures_of: Callable[[Trial], Mapping[str, float | None]],
    right: float | None = None,
) -> list[Spread]:
    """Each figure under each variant, from 0 to `right` or to its largest value under any."""
    figures: dict[str, dict[str | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for attempt in case.decided:
            for name, value in figures_of(attempt).items():
                if value is not None:
                    figures[name][case.variant].append(value)
    spreads = []
    for name, variants in sorted(figures.items()):
        end = right or max(map(max, variants.values()))
        for variant, values in variants.items():
            spreads.append(Spread(name, variant, sorted(values), end, bars_of(values, end)))
    return spreads


def tallest(spreads: Sequence[Spread]) -> int:
    """The size of the largest bar, which is the top of each of these histograms."""
    return max((bar.size for spread in spreads for bar in spread.bars), default=0)
