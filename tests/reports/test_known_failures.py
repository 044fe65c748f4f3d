"""What a baseline excuses, and how attempts with no result are counted."""

from pathlib import Path

import pytest

from agentic_test.evals.results.gate import Bounds
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.verdicts import CheckResult
from agentic_test.reports import terminal
from agentic_test.reports.comparison import compare
from agentic_test.reports.journal import Journal, read_run
from agentic_test.reports.run_report import RunReport, Shard

OUTCOMES = {"+": "passed", "-": "failed", "e": "error", "s": "stale"}


def case(name, marks, trial=None, **more):
    common = {"source": "live", "thread_id": "t", **(trial or {})}
    attempts = [Trial(attempt=n, outcome=OUTCOMES[m], **common) for n, m in enumerate(marks, 1)]
    return CaseResult(name=name, repeats=len(marks), attempts=attempts, **more)


def run(*cases, **more):
    return RunReport(name="r", cases=[case("steady", "+"), *cases], **more)


def failing(marks, error=None):
    """A run whose one failed case has three checks. "?" is one that could not decide."""
    checks = [
        CheckResult(description=name, passed=mark == "+", reason="")
        for name, mark in zip(("says DHL", "no refund", "says DHL"), marks, strict=True)
    ]
    for check, mark in zip(checks, marks, strict=True):
        if mark == "?":
            check.undecided = "no evidence"
    return run(case("known", "-", {"checks": checks, "error": error}))


def violations(before, after):
    after.comparison = compare(before, after, "a")
    after.fail_on_regression()
    after.allow_known_failures(before)
    return "\n".join(after.gate.violations)


@pytest.mark.parametrize(("before", "is_known"), [("+++-e", False), ("+---e", True)])
def test_an_outage_does_not_make_a_failure_known(before, is_known):
    old, new = (run(case("a", marks, min_pass_rate=0.6)) for marks in (before, "-----"))
    assert (not violations(old, new)) == is_known
    assert new.bounds == Bounds()


@pytest.mark.parametrize("conversations", [True, False])
@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        ("-++", "-++", ""),
        ("--+", "+-+", ""),
        ("-?+", "??+", ""),
        ("-++", "--+", "no refund"),
        ("-++", "-+-", "says DHL"),
        ("-?+", "--+", "no refund"),
    ],
)
def test_a_known_failure_excuses_only_its_own_checks(before, after, new, conversations):
    old = failing(before)
    journal = Journal(Path("run"), old, conversations=conversations)
    for one in old.cases:
        journal.add(one, one.attempts[0])
    journal.end()
    found = violations(read_run(Path("run")), failing(after))
    assert bool(found) == bool(new)
    assert not new or f'known (the check "{new}")' in found


def test_a_known_failure_does_not_excuse_a_crash():
    assert "known (it raised)" in violations(failing("-++"), failing("-++", "it raised"))
    assert not violations(failing("???", "it raised"), failing("???", "it raised"))


@pytest.mark.parametrize(
    ("before", "after", "old_flags", "more", "fails"),
    [
        ("+", "-", [], {}, True),
        ("+", "-", ["--tag=a"], {"selection": ["--tag=a"]}, True),
        ("+", "+", [], {}, False),
        ("+", "+-", [], {}, False),
        ("-", "-", [], {}, False),
        ("+", "-", [], {"selection": ["--tag=a"]}, False),
        ("+", "-", ["--sample=3"], {"selection": ["--sample=3"]}, False),
        ("+", "-", [], {"shard": Shard(index=1, count=2, suite="s")}, False),
    ],
)
def test_renamed_cases_that_never_pass_may_be_a_regression(before, after, old_flags, more, fails):
    old = run(case("a", before, file="g"), case("b", "+", file="g"), selection=old_flags)
    new = run(case("a", after, file="h"), case("b", "+", file="h"), **more)
    new.bounds = Bounds(suite_min_pass_rate=0)
    found = violations(old, new)
    assert bool(found) == fails
    assert not fails or ("cannot be ruled out" in found and found.endswith("h › a"))


def test_a_missing_take_has_no_result_like_an_outage():
    text = terminal.whole(run(case("a", "s"), case("b", "e")))
    assert "Test Suites: 1 passed, 0 failed, 2 with no result, 3 total" in text


def test_a_variant_shows_how_many_cases_its_rate_is_over():
    cases = [case(name, marks, variant="m") for name, marks in zip("abc", "+-e", strict=True)]
    assert "| m | 3 (2 in the rate) | 0.50 |" in RunReport(name="r", cases=cases).to_markdown()
