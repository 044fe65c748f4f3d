"""One run's pass rate, interval, gate and summary."""

import json
import random
import re
import runpy
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support.command import ROOT, command, echo_project, report, short, write

from agentic_test.evals.results.gate import Bounds
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.results.statistics import bounded_interval
from agentic_test.evals.results.statuses import status_of
from agentic_test.evals.results.verdicts import CheckResult
from agentic_test.reports import terminal
from agentic_test.reports.reporters import to_junit
from agentic_test.reports.run_report import RunReport, Shard, merge
from agentic_test.reports.store import Store

OUTCOMES = {"+": "passed", "-": "failed", "s": "stale", "e": "error"}


def case(name, outcomes, variant=None, advisory=False, **fields):
    attempts = [
        Trial(attempt=n, outcome=OUTCOMES[sign], source="live", thread_id=f"{name}{n}", **fields)
        for n, sign in enumerate(outcomes, 1)
    ]
    return CaseResult(
        name=name, variant=variant, advisory=advisory, repeats=len(attempts), attempts=attempts
    )


def cases(outcomes, variant=None, **fields):
    return [case(f"c{n}", one, variant, **fields) for n, one in enumerate(outcomes.split())]


def run_of(*results, **fields):
    return RunReport(name="run", cases=list(results), **fields)


def outputs(run):
    plain = EvalReport(name="suite", cases=run.cases, spent=run.spent)
    return (
        terminal.whole(run),
        run.to_markdown(),
        run.to_html(),
        plain.to_markdown(),
        plain.to_html(),
    )


def check(**fields):
    return CheckResult(description="d", passed=True, reason="", **fields)


@pytest.mark.parametrize(("passes", "size"), [(0, 1), (1, 1), (10, 20), (3, 5000), (299, 300)])
def test_steady_cases_get_the_exact_binomial_interval(passes, size):
    found = bounded_interval([1] * passes + [0] * (size - passes))
    assert found == pytest.approx(tuple(binomtest(passes, size).proportion_ci()))


@given(st.lists(st.floats(0, 1), min_size=1))
@example([5e-324, 1e-17, 1 - 1e-16])
def test_the_mean_lies_in_its_interval(values):
    low, high = bounded_interval(values)
    assert 0 <= low <= sum(values) / len(values) <= high <= 1


@pytest.mark.slow
def test_the_interval_holds_the_true_value(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "coverage.py"))
    for name, suite in benchmark["SUITES"].items():
        for size, rate in ((1, 0.8), (3, 0.95), (10, 0.01), (20, 0.5)):
            assert benchmark["simulate"](suite, size, rate, 200)[0] >= 0.93, (name, size, rate)


@pytest.mark.parametrize("signs", ["+", "+-+-+"])
def test_repeats_and_variants_that_agree_do_not_narrow_an_interval(signs):
    def intervals(repeats, variants):
        results = [
            case(str(n), sign * repeats, variant, checks=[check(metric="m", value=n / 5)])
            for n, sign in enumerate(signs)
            for variant in variants
        ]
        for result in results:
            result.tags = ["t"]
        run = run_of(*results)
        groups = run, run.tags["t"], run.variants["a"], run.metrics["m"]
        return [end for group in groups for end in group.interval]

    assert intervals(10, "abc") == pytest.approx(intervals(1, "a"))


def test_every_output_has_the_same_pass_rate():
    run = run_of(*cases("+ +--- +-e"), case("x", "--", advisory=True))
    run.bounds = Bounds(suite_min_pass_rate=0.9)
    assert run.pass_rate == run.to_dict()["passRate"] == pytest.approx((1 + 0.25 + 0.5) / 3)
    for text in outputs(run):
        assert re.search(r"Pass rate(: | \*\*|</dt><dd>)0\.58", text) and "1 outage" in text
    assert not any("pass rate" in violation for violation in run.gate.violations)
    with pytest.raises(AssertionError, match=r"pass rate 0\.58 < required 0\.9"):
        run.require_pass_rate(0.9)


def test_a_group_of_only_advisory_cases_has_their_rate():
    assert run_of(*cases("+ -", advisory=True)).pass_rate == 0.5


def test_a_rate_that_meets_its_bound_exactly_passes():
    run_of(*cases("+++++++--- +--------- +---------")).require_pass_rate(0.3)


@pytest.mark.parametrize("bounds", [{}, {"suite_min_pass_rate": 0.7}, {"max_failures": 1}])
def test_each_variant_meets_the_gate_by_itself_also_in_merged_shards(bounds):
    results = [*cases("+ + + +", "old"), *cases("+ + - -", "new")]
    shards = [
        run_of(*results[n::2], shard=Shard(index=n + 1, count=2, suite=""), bounds=Bounds(**bounds))
        for n in range(2)
    ]
    whole = merge(shards)
    (violation,) = whole.gate.violations
    assert violation.startswith("new: 2 ") and ("new: 2 " in to_junit(whole)) == bool(bounds)
    with pytest.raises(AssertionError, match=r"run: new: pass rate 0\.50"):
        whole.require_pass_rate(0.7)


def test_each_variant_has_its_own_allowance_of_failures():
    run = run_of(*cases("+ -", "a"), *cases("- +", "b"), bounds=Bounds(max_failures=1))
    assert run.gate.passed


@pytest.mark.parametrize(("sign", "words"), [("e", "3 outages"), ("s", "3 stale or missing takes")])
def test_attempts_with_no_result_are_counted_apart_and_fail_any_bound(sign, words):
    good = case("a", "+", "m", steps=1, cost=1, total_cost=3, latency_ms=10)
    lost = case("b", sign * 3, "m", steps=1, cost=2, total_cost=2, latency_ms=9000)
    lost.min_pass_rate = 0
    run = run_of(good, lost, bounds=Bounds(suite_min_pass_rate=0, max_failures=9))
    totals = run.variants["m"]
    assert (totals.pass_rate, totals.cost, totals.total_cost, totals.latency_ms) == (1, 1, 3, 10)
    assert (run.cost, run.total_cost, str(totals.no_result)) == (7, 9, words)
    assert all(words in text for text in outputs(run)) and "<error" in to_junit(run)
    assert not run.gate.passed
    with pytest.raises(AssertionError, match="m: 1 of 2 gated cases"):
        run.require_pass_rate(0)


def test_a_group_with_no_result_has_no_rate():
    run = run_of(*cases("ee s", "a"), *cases("e e", "b"))
    data = json.loads(run.to_json())
    for group in (data, data["variants"]["a"]):
        assert (group["passRate"], group["interval"]) == (None, None)
    assert data["cases"][0]["passRate"] is data["gate"]["gatedPassRate"] is None
    assert {k: n for k, n in data["noResult"].items() if n} == {"outages": 4, "staleTakes": 1}
    assert not any(re.search(r"[Pp]ass rate\W*0", text) for text in outputs(run))


def test_a_case_that_did_not_pass_always_has_a_violation_and_the_right_status():
    rng = random.Random(0)
    for _ in range(1000):
        one = case("a", rng.choices("++-se", k=rng.randrange(4)), stale_allowed=rng.random() < 0.5)
        one.repeats += rng.randrange(2) or not one.attempts
        one.min_pass_rate = rng.choice((0, 0.5, 1))
        assert run_of(one).gate.passed == (one.passed or one.excused), one
        if status_of(one) in ("FAIL", "ERROR"):
            assert (status_of(one) == "FAIL") == one.has_failed or one.stale, one


def test_the_summary_lists_idle_bans_and_mocks_and_all_costs():
    bans = [check(not_offered=["refnd", "refund", "del_*"])]
    first = case("a", "++", checks=bans, unused_mocks=["crm"], steps=1, cost=0.01, total_cost=0.2)
    first.attempts[0].unused_mocks = ["crm", "sometimes"]
    run = run_of(
        first, case("b", "+", tools_offered=["refund", "del_user"], total_cost=0), spent=0.15
    )
    for text in outputs(run):
        assert re.search(r"no request offered: refnd(\n|<)", text)
        assert "Unused mock: crm, in a" in text and "sometimes" not in text
        assert all(f"${amount}" in text for amount in ("0.0200", "0.4000", "0.1500"))
    assert run.to_dict()["totalCost"] == 0.4
    first.attempts[0].total_cost = None
    assert run.total_cost is None and "Total cost: unknown" in terminal.whole(run)


def test_the_list_of_runs_derives_an_older_summary_again():
    echo_project([short("a")])
    run, store = run_of(case("a", ""), case("b", "")), Store(Path.cwd())
    with store.journal(run) as journal:
        for result, (attempt,) in zip(run.cases, (c.attempts for c in cases("+ e")), strict=True):
            result.attempts.append(attempt)
            journal.add(result, attempt)
    path = store.folder / run.id / "summary.json"
    older = json.loads(path.read_text()) | {"pass_rate": 0.5}
    del older["no_result"]
    write(path, older)
    assert report("runs", "list", "--json")[0]["passRate"] == 1
    assert re.search(r"1\.00 .* 1 outage", command("runs", "list").stdout)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-p", "xdist.plugin", "-n", "1"]])
def test_pytest_has_one_summary_of_all_suites(pytester, monkeypatch, flags):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("""
        from agentic_test import EvalCase, EvalCheck, EvalSuite
        from agentic_test.evals.execution.attempt import Attempt

        def run(monkeypatch, name, bans, **fields):
            def record(attempt, number, real=Attempt.record):
                trial = real(attempt, number).model_copy(update=fields)
                trial.checks[0].not_offered = bans
                return trial

            monkeypatch.setattr(Attempt, "record", record)
            EvalSuite(name, [EvalCase.text("c", "hi", [EvalCheck.succeeded()])]).run(str)

        def test_one(monkeypatch):
            run(monkeypatch, "one", ["refnd", "refund"], unused_mocks=["crm"], total_cost=0.25)

        def test_two(monkeypatch):
            run(monkeypatch, "two", [], tools_offered=["refund"], total_cost=0.5)
    """)
    result = pytester.runpytest_subprocess("-p", "agentic_test", *flags)
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(
        ["*no request offered: refnd", "Unused mock: crm, in one › c", "Total cost: $0.7500 *"]
    )
