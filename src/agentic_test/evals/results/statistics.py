"""Estimates, intervals and tests for small numbers of attempts."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from math import atan, comb, cos, lcm, pi, sin, sqrt
from statistics import NormalDist, fmean, stdev

_CONFIDENCE = 0.95
# Past this many steps of counting, the normal approximation is as good and much quicker.
_EXACT_WORK = 3_000_000


def wilson(passes: int, attempts: int) -> tuple[float, float]:
    """The Wilson score interval of a pass rate."""
    if not attempts:
        return 0.0, 1.0
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    middle = (passes + z * z / 2) / (attempts + z * z)
    half = z * sqrt(passes * (attempts - passes) / attempts + z * z / 4) / (attempts + z * z)
    # At the ends, rounding would give a value just beside 0 or 1.
    low = middle - half if passes else 0.0
    high = middle + half if passes < attempts else 1.0
    return low, high


def _draws(attempts: int, k: int) -> int:
    if not 1 <= k <= attempts:
        raise ValueError(f"k must be from 1 to the number of attempts, {attempts}, not {k}.")
    return comb(attempts, k)


def pass_at(passes: int, attempts: int, k: int) -> float:
    """The unbiased estimate that at least one of k attempts passes."""
    return 1 - comb(attempts - passes, max(k, 0)) / _draws(attempts, k)


def pass_hat(passes: int, attempts: int, k: int) -> float:
    """The unbiased estimate that all of k attempts pass."""
    return comb(passes, max(k, 0)) / _draws(attempts, k)


def _t_within(t: float, freedom: int) -> float:
    """P(|T| < t) for Student's t, by the finite series that whole degrees of freedom have."""
    angle = atan(t / sqrt(freedom))
    odd = freedom % 2
    total, term = 0.0, cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / pi * (angle + sin(angle) * total) if odd else sin(angle) * total


@cache
def _t_quantile(freedom: int) -> float:
    low, high = 0.0, 1e4
    for _ in range(60):
        middle = (low + high) / 2
        if _t_within(middle, freedom) < _CONFIDENCE:
            low = middle
        else:
            high = middle
    return high


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The t interval of a mean, or None for fewer than two values."""
    if len(values) < 2:
        return None
    half = _t_quantile(len(values) - 1) * stdev(values) / sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def sign_flip_p(differences: Sequence[Fraction]) -> float:
    """The two-sided p-value of a paired permutation test.

    If two agents are equal, each case's difference is as likely to have had the other sign.
    """
    scale = lcm(*(difference.denominator for difference in differences))
    steps = [int(difference * scale) for difference in differences if difference]
    if not (observed := abs(sum(steps))):
        return 1.0
    if len(steps) * sum(map(abs, steps)) > _EXACT_WORK:
        return 2 * NormalDist().cdf(-observed / sqrt(sum(step * step for step in steps)))
    chances = {0: 1.0}
    for step in steps:
        after: dict[int, float] = defaultdict(float)
        for total, chance in chances.items():
            after[total + step] += chance / 2
            after[total - step] += chance / 2
        chances = after
    return min(1.0, sum(chance for total, chance in chances.items() if abs(total) >= observed))
