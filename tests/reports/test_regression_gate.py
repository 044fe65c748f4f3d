"""`--fail-on-regression`, the cost in a comparison, and what `runs merge` keeps."""

import importlib
import json
import re
import shlex
from pathlib import Path

import pytest
from support.command import ROOT, command, echo_project, report, short, write

from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.verdicts import CheckResult
from agentic_test.reports.comparison import compare
from agentic_test.reports.journal import Journal, read_run
from agentic_test.reports.run_report import RunReport, Shard, merge

OUTCOMES = {"+": "passed", "-": "failed", "e": "error", "s": "stale"}


def case(name, marks, cost=None, checks=(), **more):
    common = {"source": "live", "thread_id": "t", "steps": 1, "cost": cost, "checks": checks}
    attempts = [Trial(attempt=n, outcome=OUTCOMES[m], **common) for n, m in enumerate(marks, 1)]
    return CaseResult(name=str(name), repeats=len(marks) or 1, attempts=attempts, **more)


def run(*marks, **more):
    return RunReport(name="r", cases=[case(f"c{n}", m, **more) for n, m in enumerate(marks)])


def compared(before, after, *flags):
    write("a.json", before.to_json())
    write("b.json", after.to_json())
    return command("compare", "a.json", "b.json", "--fail-on-regression", *flags)


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("regression")


def test_a_break_is_named_although_more_cases_were_fixed():
    before = run(*["+++++"] * 2, *["-----"] * 12)
    after = run(*["-----"] * 2, *["+++++"] * 12)
    done = compared(before, after, "--markdown", "m.md", "--html", "h.html")
    assert done.returncode == 1
    for text in (done.stdout, done.stderr, Path("m.md").read_text(), Path("h.html").read_text()):
        assert re.search("2 cases broke.*: c0, c1", text)
    data = json.loads(compared(before, after, "--json").stdout)
    assert (data["broken"], data["isWorse"]) == (["c0", "c1"], True)


def test_cases_with_one_attempt_do_not_hide_one_with_many():
    before, after = run("+" * 10, *"+-" * 20), run("-" * 10, *"-+" * 20)
    assert compare(before, after, "a").broken == ["c0"]


def test_a_variants_gain_does_not_hide_anothers_loss():
    def both(a, b):
        checks = [CheckResult(description="", passed=True, reason="", metric="m", value=a == "+")]
        cases = [case(n, a, checks=checks, variant="a") for n in range(9)]
        return RunReport(name="r", cases=cases + [case(n, b, variant="b") for n in range(9)])

    result = compare(both("+", "-"), both("-", "+"), "a")
    assert result.worse_in_variants == ["the pass rate of a", "the metric m of a"]


@pytest.mark.parametrize(
    ("before", "after", "says"),
    [
        ("+", "e", "Run again: c1"),
        ("++", "+s", "Run again: c1"),
        ("+", "", "Run again: c1"),
        ("e", "+", "Make the baseline again: c1"),
        ("s", "-", "Make the baseline again: c1"),
    ],
)
def test_a_shared_case_without_a_result_fails_unless_it_is_advisory(before, after, says):
    old, new = run("+", before), run("+", after)
    done = compared(old, new)
    assert done.returncode == 1 and says in done.stderr
    new.cases[1].advisory = True
    assert compared(old, new).returncode == 0


def test_added_and_removed_cases_are_no_regression_but_a_missing_shard_may_be():
    assert compared(run("+", "+"), run("+")).returncode == 0
    assert compared(run("+"), run("+", "+")).returncode == 0
    part = run("+")
    part.shard = Shard(index=1, count=2, suite="s")
    assert "incomplete" in compared(run("+", "+"), merge([part])).stderr
    assert "no gated case" in compared(run("+"), run("+", advisory=True)).stderr


def test_the_recipe_in_the_docs_passes_a_known_failure_and_no_new_one():
    lines = (ROOT / "docs/ci.md").read_text("utf-8").splitlines()
    line = next(x for x in lines if x.startswith("agentic-test run") and "--baseline" in x)
    recipe = shlex.split(line, comments=True)[1:]
    echo_project([short("a"), short("b"), short("known", False)])
    report("run", "--json", "main.json", code=1)
    assert report(*recipe, CI="true")["knownFailures"] == 1
    assert "1 case that failed in the baseline too" in command("runs", "show").stdout
    assert command("runs", "watch").returncode == 0
    assert command(*recipe, "--max-failures", 0).returncode == 1
    for tests in (
        [short("b", False), short("known")],
        [short("new", False), short("known", False)],
    ):
        echo_project([short("a"), *tests])
        violations = report(*recipe, code=1, CI="true")["gate"]["violations"]
    assert violations[-1] == "these did not fail in the baseline: evals/a.json › new"


def test_a_merge_takes_over_nothing_that_a_shards_baseline_decided():
    echo_project([short("a", False), short("b")])
    report("run", "--json", "main.json", code=1)
    flags = ("--baseline", "main.json", "--fail-on-regression")
    for index in (1, 2):
        report("run", "--shard", f"{index}/2", *flags)
    report("runs", "merge", code=1)
    report("runs", "merge", *flags)


def test_a_merge_goes_by_an_objections_kind_and_adds_up_what_was_spent():
    shards = [run("+"), run("+")]
    for index, shard in enumerate(shards, 1):
        shard.shard = Shard(index=index, count=2, suite="s")
        journal = Journal(Path(f"s{index}"), shard, conversations=True)
        shard.spent, shard.objections = index / 4, ["takes/baseline/take-1.json was not saved"]
        shard.add_objections("baseline", ["2 cases broke"])
        journal.end()
    whole = merge([read_run(Path("s1")), read_run(Path("s2"))])
    assert (whole.objections, whole.spent) == (["takes/baseline/take-1.json was not saved"], 0.75)
    shards[0].spent = None
    assert merge(shards).spent is None


def test_a_changed_cost_is_in_every_form():
    before, after = run("+", "+", cost=0.01), run("+", "+", cost=0.03)
    done = compared(before, after, "--markdown", "m.md", "--html", "h.html")
    assert done.returncode == 0 and "did not change" not in done.stdout
    for text in (done.stdout, Path("m.md").read_text(), Path("h.html").read_text()):
        assert "cost went from $0.0200 to $0.0600 (+200%)" in text.replace("\\", "")
    cost = json.loads(compared(before, after, "--json").stdout)["cost"]
    assert cost == {"before": 0.02, "after": 0.06, "cases": 2}


def test_outages_repeats_and_unpriced_cases_are_no_change_in_cost():
    before, after = run("+", "+", "+", cost=0.01), run("++e", "e", "+", "+", cost=0.01)
    after.cases[0].attempts[2].cost = 5
    after.cases[2].attempts[0].cost = None
    result = compare(before, after, "a")
    assert dict(result.cost) == {"before": 0.01, "after": 0.01, "cases": 1}
    assert "cost went" not in result.to_markdown()


@pytest.mark.slow
def test_five_breaks_in_120_cases_are_caught(simulation):
    assert simulation.alarms("Flaky at 0.5", 5, simulation.BREAK_AND_FIX, rounds=20) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 5])
def test_false_alarms_are_rare(simulation, repeats):
    assert simulation.alarms("Flaky at 0.5", repeats, [], cases=20, metrics=1, rounds=200) < 0.05


@pytest.mark.slow
def test_kappas_interval_covers_the_truth(simulation):
    assert simulation.kappa_coverage(10, 0.5, 0.8, rounds=200) >= 0.92
