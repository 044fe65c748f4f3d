import random
from fractions import Fraction

import numpy
import pytest

from agentic_test import EvalReport
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.statistics import mean_interval, sign_flip_p
from agentic_test.reports.comparison import UNDECIDED, compare

TRIALS = {
    outcome: Trial(attempt=1, outcome=outcome, source="live", thread_id="t")
    for outcome in ("passed", "failed", "stale")
}


def run(chances, dice, repeats=5):
    def attempts(chance):
        return [TRIALS["passed" if dice.random() < chance else "failed"] for _ in range(repeats)]

    cases = [CaseResult(name=str(n), attempts=attempts(chance)) for n, chance in enumerate(chances)]
    return EvalReport(name="r", cases=cases)


def share(verdicts, before, after):
    dice, found = random.Random(7), 0
    for _ in range(1000):
        ease = [dice.random() for _ in range(30)]
        runs = run(before(ease, dice), dice), run(after(ease, dice), dice)
        found += compare(*runs, "a").verdict in verdicts
    return found / 1000


@pytest.mark.parametrize(
    "chances",
    [
        lambda ease, dice: [0.9] * 30,
        lambda ease, dice: [0.5] * 30,
        lambda ease, dice: ease,
        lambda ease, dice: [float(dice.random() < 0.7) for _ in ease],
    ],
    ids=["good", "coin", "cases differ", "attempts agree"],
)
@pytest.mark.slow
def test_equal_agents_are_called_different_at_most_one_time_in_twenty(chances):
    print(rate := share(("better", "worse"), chances, chances))
    assert rate <= 0.05


@pytest.mark.slow
def test_a_drop_from_nine_to_six_in_ten_is_caught():
    print(rate := share(("worse",), lambda *_: [0.9] * 30, lambda *_: [0.6] * 30))
    assert rate >= 0.9


@pytest.mark.parametrize("size", [2, 3, 4, 9, 30, 501])
@pytest.mark.slow
def test_the_interval_agrees_with_scipy(size):
    from scipy import stats

    values = numpy.random.default_rng(size).random(size).tolist()
    assert mean_interval(values) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_the_p_value_agrees_with_scipy(seed):
    from scipy import stats

    dice = random.Random(seed)
    differences = [Fraction(dice.randint(-2, 4), dice.choice([4, 8])) for _ in range(10)]
    theirs = stats.permutation_test(
        [list(map(float, differences))], numpy.sum, permutation_type="samples"
    )
    assert sign_flip_p(differences) == pytest.approx(theirs.pvalue)


def test_few_cases_decide_nothing_and_stale_ones_are_left_out():
    dice = random.Random(0)
    before, after = run([0] * 6, dice), run([1] * 6, dice)
    assert compare(before, after, "a").verdict == "better"
    after.cases[0].attempts = [TRIALS["stale"]]
    result = compare(before, after, "a")
    assert (result.verdict, result.left_out) == (UNDECIDED, ["0"])
    assert "at least 6 gated cases" in result.to_markdown().replace("\\", "")
