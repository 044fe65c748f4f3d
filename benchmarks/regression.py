"""Seeded simulations of `--fail-on-regression` and of the interval of kappa."""

import random
from collections import Counter
from functools import cache

from timing import table

from agentic_test import EvalReport
from agentic_test.analysis.calibration import kappa_interval
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.verdicts import CheckResult
from agentic_test.reports.comparison import compare

ROUNDS = 500
REPEATS = (1, 3, 5, 10)
# How each kind of suite draws a case's chance to pass.
SUITES = {
    "Steady": lambda dice: float(dice.random() < 0.9),
    "Mixed": lambda dice: dice.choice([1, 1, 1, 1, 1, 1, 0.9, 0.7, 0.4, 0]),
    "Flaky at 0.9": lambda dice: 0.9,
    "Flaky at 0.5": lambda dice: 0.5,
}
# The chances, before and after, of the cases that a change touches.
UNCHANGED, BREAK, BREAK_AND_FIX = [], [(1, 0)] * 5, [(1, 0), (0, 1)] * 5


@cache
def trial(passed, values):
    checks = [
        CheckResult(description="", passed=True, reason="", metric=f"m{n}", value=value / 4)
        for n, value in enumerate(values)
    ]
    outcome = "passed" if passed else "failed"
    return Trial(attempt=1, outcome=outcome, source="live", thread_id="t", checks=checks)


def case(name, variant, chance, repeats, metrics, dice):
    # The metrics are independent of all else, which gives the most false alarms.
    attempts = [
        trial(dice.random() < chance, tuple(dice.choices(range(5), k=metrics)))
        for _ in range(repeats)
    ]
    return CaseResult(name=str(name), variant=variant, repeats=repeats, attempts=attempts)


def alarms(suite, repeats, change, *, cases=120, variants=1, metrics=0, rounds=ROUNDS):
    """The share of comparisons that fail the gate. Only the first variant has the `change`."""
    dice, failed = random.Random(0), 0
    for _ in range(rounds):
        same = [(SUITES[suite](dice),) * 2 for _ in range(cases)]
        before, after = EvalReport(name="a", cases=[]), EvalReport(name="b", cases=[])
        for variant in range(variants):
            chances = same if variant else [*change, *same[len(change) :]]
            for name, pair in enumerate(chances):
                for run, chance in zip((before, after), pair, strict=True):
                    run.cases.append(case(name, f"v{variant}", chance, repeats, metrics, dice))
        failed += bool(compare(before, after, "a").objections)
    return failed / rounds


def kappa_coverage(rows, fails, kappa, rounds=ROUNDS):
    """How often the interval holds `kappa`. Labels and verdicts are a fail at the rate `fails`."""
    wrong = fails * (1 - fails) * (1 - kappa)
    cells = [(True, True), (True, False), (False, True), (False, False)]
    shares = [1 - fails - wrong, wrong, wrong, fails - wrong]
    dice = random.Random(0)
    samples = Counter(tuple(sorted(dice.choices(cells, shares, k=rows))) for _ in range(rounds))
    covered = told = 0
    for sample, count in samples.items():
        if interval := kappa_interval(*zip(*sample, strict=True)):
            told += count
            covered += count * (interval[0] <= kappa <= interval[1])
    return covered / told


def main(_):
    several = {"variants": 3, "metrics": 2, "cases": 20}
    for title, change, suites, more in (
        ("False alarms", UNCHANGED, SUITES, {}),
        ("False alarms with 20 cases, 3 variants, 2 metrics", UNCHANGED, ["Flaky at 0.5"], several),
        ("Five cases break", BREAK, SUITES, {}),
        ("Five cases break and five others are fixed", BREAK_AND_FIX, ["Mixed"], {}),
    ):
        if change:
            more = {"rounds": 100}
        rows = [[s, *(f"{alarms(s, n, change, **more):.1%}" for n in REPEATS)] for s in suites]
        table(title, ["Suite, by repeats", *REPEATS], rows)
    rows = []
    for size in (10, 30, 100):
        rates = [kappa_coverage(size, fails, k) for fails in (0.5, 0.2) for k in (0.3, 0.6, 0.9)]
        rows.append([size, f"{min(rates):.1%}", f"{max(rates):.1%}"])
    table("The coverage of kappa's interval", ["Rows", "Lowest", "Highest"], rows)
