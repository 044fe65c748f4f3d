"""Place the marks of a plot. Positions are percentages, from the left and from the top."""

from collections.abc import Sequence
from typing import NamedTuple

_BINS = 10


class Mark(NamedTuple):
    """A value with its description. A mark that stands `apart` is not joined to the others."""

    value: float
    label: str
    link: str = ""
    colour: str = ""
    apart: bool = False


class Dot(NamedTuple):
    """A mark in its place."""

    x: float
    y: float
    mark: Mark


class Bar(NamedTuple):
    """A bar of a histogram: how many values lie from `low` up to `high`."""

    x: float
    height: float
    low: float
    high: float
    size: int


def _percent(value: float, top: float) -> float:
    return round(100 * value / top, 1) if top else 0


def over_time(marks: Sequence[Mark], top: float) -> list[Dot]:
    """Marks at equal distances, with the last at the right edge."""
    last = len(marks) - 1
    return [
        Dot(100 - _percent(last - n, last), 100 - _percent(mark.value, top), mark)
        for n, mark in enumerate(marks)
    ]


def scatter(points: Sequence[tuple[float, Mark]], right: float) -> list[Dot]:
    """Marks with a value from 0 to 1, each at its own position from 0 to `right`."""
    return [Dot(_percent(x, right), 100 - _percent(mark.value, 1), mark) for x, mark in points]


def histogram(values: Sequence[float], top: float) -> list[Bar]:
    """The bars that are not empty, for values from 0 to `top`. The last bar includes `top`."""
    sizes = [0] * _BINS
    for value in values:
        # 0.3 * 10 is just under 3.
        sizes[min(int(value / top * _BINS + 1e-9), _BINS - 1) if top else 0] += 1
    width = top / _BINS
    return [
        Bar(
            _percent(n, _BINS), max(_percent(size, max(sizes)), 2), n * width, (n + 1) * width, size
        )
        for n, size in enumerate(sizes)
        if size
    ]
