"""Runs across branches: which one came before, the list, and the history of a case."""

import re
import subprocess
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect
from starlette.testclient import TestClient
from support.browser import PHONE, cut_off, serious_findings, serving
from support.command import echo_project, report, short, write

from agentic_test import CaseResult, RunReport, Trial
from agentic_test.cli.revisions import current_branch
from agentic_test.errors import InputError
from agentic_test.project.settings import find_project
from agentic_test.reports.run_report import Shard, merge
from agentic_test.reports.store import Store, Summary
from agentic_test.server.app import create_app
from agentic_test.server.case_history import streak_of
from agentic_test.server.run_index import Result

OUTCOMES = {"P": "passed", "F": "failed", "S": "stale", "E": "error"}
NUMBERS = count()
GIT = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]


def save(letters, branch="main", names=("refund", "track", "greet"), **fields):
    """Save a run with one letter for each case's outcome. A space leaves the case out."""
    n = next(NUMBERS)
    cases = {name: letter for name, letter in zip(names, letters, strict=False) if letter != " "}
    run = RunReport(
        id=f"20260301-{n // 60:02}{n % 60:02}00-000abcd",
        name="shop",
        cases=[CaseResult(name=name) for name in cases],
        branch=branch,
        commit=f"c{n:06}",
        **fields,
    )
    write("pyproject.toml", "[tool.agentic-test]\n")
    with Store(Path.cwd()).journal(run) as journal:
        for case in run.cases:
            outcome = OUTCOMES[cases[case.name]]
            case.attempts.append(
                Trial(
                    attempt=1,
                    outcome=outcome,
                    source="replayed",
                    thread_id=f"{n}-{len(run.trials)}",
                )
            )
            journal.add(case, case.attempts[0])
    return run


def test_the_first_run_with_a_branch_follows_those_of_an_older_release():
    store, older = Store(Path.cwd()), save("PPP", branch=None)
    assert store.one_before(save("PFP").id) == older.id
    assert store.one_before(save("PFP", branch="fix").id) is None


def client():
    app = create_app(find_project(), "token", 1)
    return TestClient(app, "http://127.0.0.1:1", headers={"authorization": "Bearer token"})


@pytest.mark.parametrize(
    ("variables", "branch"),
    [
        ("GITHUB_ACTIONS=true GITHUB_HEAD_REF= GITHUB_REF=refs/heads/a/b", "a/b"),
        ("GITHUB_ACTIONS=true GITHUB_HEAD_REF=fix GITHUB_REF=refs/pull/7/merge", "fix"),
        ("GITHUB_ACTIONS=true GITHUB_REF=refs/tags/v1", None),
        ("GITLAB_CI=true CI_COMMIT_REF_NAME=main", "main"),
        ("GITLAB_CI=true CI_MERGE_REQUEST_SOURCE_BRANCH_NAME=fix CI_COMMIT_REF_NAME=x", "fix"),
        ("GITLAB_CI=true CI_COMMIT_REF_NAME=v1 CI_COMMIT_TAG=v1", None),
        ("CIRCLECI=true CIRCLE_BRANCH=fix", "fix"),
        ("JENKINS_URL=x BRANCH_NAME=PR-7 CHANGE_BRANCH=fix", "fix"),
        ("JENKINS_URL=x GIT_BRANCH=origin/a/b", "a/b"),
        ("BUILDKITE=true BUILDKITE_BRANCH=fix BUILDKITE_TAG=", "fix"),
        ("BUILDKITE=true BUILDKITE_BRANCH=v1 BUILDKITE_TAG=v1", None),
        ("TF_BUILD=True BUILD_SOURCEBRANCH=refs/heads/a/b", "a/b"),
        ("TF_BUILD=True SYSTEM_PULLREQUEST_SOURCEBRANCH=refs/heads/fix", "fix"),
        ("BRANCH_NAME=other", None),
    ],
)
def test_ci_names_the_branch_of_a_detached_checkout(variables, branch, monkeypatch):
    for arguments in ("init -q -b own", "commit -q --allow-empty -m a"):
        subprocess.run([*GIT, *arguments.split()], check=True)
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", dict(pair.split("=") for pair in variables.split()))
        assert current_branch(Path.cwd()) == "own"
        subprocess.run([*GIT, "checkout", "-q", "--detach"], check=True)
        assert current_branch(Path.cwd()) == branch


def test_a_run_and_merged_shards_store_their_branch():
    subprocess.run([*GIT, "init", "-q", "-b", "fix/a"], check=True)
    echo_project([short("a")])
    assert report("run")["branch"] == "fix/a"
    assert merge([save("P", "b", shard=Shard(index=1, count=1, suite="s"))]).branch == "b"


@pytest.mark.parametrize(
    ("letters", "fields"),
    [
        ("PP", {"branch": "other"}),
        ("PP", {"branch": None}),
        (" P", {"selection": ["--filter=track"]}),
        ("PP", {"interrupted": True}),
        ("PP", {"stopped": "the budget is spent"}),
        ("PP", {"kind": "traces"}),
        ("SP", {}),
        ("EP", {}),
        ("SS", {}),
    ],
)
def test_the_one_before_passes_over_a_run_that_would_hide_a_regression(letters, fields):
    whole, _, last = save("PP"), save(letters, **fields), save("FP")
    store = Store(Path.cwd())
    assert store.one_before(last.id) == store.find("previous").name == whole.id
    assert store.previous_run(last).id == whole.id


def test_a_new_case_or_a_filter_still_has_a_run_before_and_a_new_branch_has_none():
    runs = save("P"), save("PP"), save(" F", selection=["--filter=track"]), save("PP", "fix")
    store = Store(Path.cwd())
    assert [store.one_before(run.id) for run in runs] == [None, runs[0].id, runs[1].id, None]
    with pytest.raises(InputError, match="No earlier run on the branch fix"):
        store.find("previous")
    assert "No earlier run on the branch fix" in client().get(f"/runs/{runs[3].id}").text


def test_the_small_plot_has_only_the_runs_own_branch():
    runs = save("P"), save("F", "other"), save("P")
    plotted = Store(Path.cwd()).history(runs[2])
    assert [name.split()[1] for name in plotted] == [runs[0].id, runs[2].id]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["PASS", "FAIL", "STALE", "ERROR"]), st.booleans())))
def test_only_the_verdicts_of_ended_runs_begin_or_end_a_streak(steps):
    results = [Result(str(n), 0, status, 0, 0) for n, (status, _) in enumerate(steps)]
    runs = {
        str(n): Summary.model_construct(state="running" if is_running else "failed")
        for n, (_, is_running) in enumerate(steps)
    }
    verdicts = [
        one for one in results if one.status in ("PASS", "FAIL") and not steps[int(one.run)][1]
    ]
    streak = streak_of(results, runs)
    assert bool(streak) == bool(verdicts)
    if streak:
        same, older = verdicts[: streak.length], verdicts[streak.length :]
        assert (streak.last.result, streak.first.result) == (same[0], same[-1])
        assert {one.status for one in same} == {same[0].status}
        assert (streak.other and streak.other.result) == next(iter(older), None)
        assert not older or older[0].status != same[0].status


def test_the_index_follows_the_runs_and_survives_damage():
    runs = [save("P"), *(save("F") for _ in range(44))]
    store, pages = Store(Path.cwd()), client()

    def since(query=""):
        text = pages.get(f"/history?case=refund{query}").text
        return re.search(r"Fails since</b> <a[^>]*>run ([\w-]+)", text)[1]

    assert since() == since("&branch=main&page=2") == runs[1].id
    assert pages.get("/history?case=refund&branch=main&page=3").status_code == 404
    assert "No saved run has this case" in pages.get("/history?case=other").text
    store.clean(keep=3)
    assert since() == runs[-3].id
    assert f"a={runs[-4].id}" not in pages.get("/").text
    next(store.folder.parent.glob("*.sqlite")).write_text("damaged " * 100)
    write(store.folder / runs[-3].id / "cases.json", {"results": {}, "threads": []})
    pages = client()
    assert since() == runs[-3].id


def test_a_running_run_is_listed_but_counts_only_when_it_ends():
    first, pages = save("P"), client()
    run = RunReport(name="shop", cases=[CaseResult(name="refund")], branch="main")
    with Store(Path.cwd()).journal(run) as journal:
        run.cases[0].attempts.append(
            Trial(attempt=1, outcome="failed", source="replayed", thread_id="a")
        )
        journal.add(run.cases[0], run.cases[0].attempts[0])
        text = pages.get("/history?case=refund").text
        assert "still running" in text and "Passes since" in text
        later = RunReport(name="shop", cases=run.cases, branch="main")
        assert Store(Path.cwd()).previous_run(later).id == first.id
    assert "Fails since" in pages.get("/history?case=refund").text


def test_a_name_stays_text():
    run = save("F", "<i>b&c", names=["<b>a&b #\ud800"])
    pages = client()
    for path in ("/", f"/runs/{run.id}/cases/0/history"):
        text = pages.get(path).text
        assert "&lt;b&gt;a&amp;b" in text and "<b>a&" not in text and "<i>b" not in text
    assert "Fails since" in text


def assert_readable(page):
    for size in ({"width": 1200, "height": 800}, PHONE):
        page.set_viewport_size(size)
        assert (cut_off(page), serious_findings(page)) == ([], [])


@pytest.mark.slow
def test_a_history_blames_the_right_commit_on_each_branch(page, looks_right):
    good, _, bad = save("PP"), save("EP"), save("FP")
    for _ in range(11):
        save("PP", "fix"), save("FP")
    save("SP"), save(" P", selection=["--filter=track"])
    last, _ = save("FP"), save("SS", "fix")
    with serving() as served:
        page.goto(served.link(f"/runs/{last.id}"))
        page.get_by_role("link", name="History of this case").click()
        main, fix = page.locator(".branch").nth(0), page.locator(".branch").nth(1)
        expect(main).to_contain_text(re.compile(rf"Fails since run {bad.id} .*{bad.commit}: 13"))
        expect(main).to_contain_text(f"It last passed in run {good.id}")
        expect(main).to_contain_text(f"git log {good.commit}..{bad.commit}")
        expect(fix).to_contain_text(re.compile("no verdict in the latest run.*Passes since", re.S))
        assert_readable(page)
        looks_right("history")
        main.get_by_role("link", name="Compare these two runs").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        expect(main.locator(".points :focus")).to_have_count(1)
        for key in ("Shift+Tab", "Home", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator(":focus")).to_have_accessible_name(re.compile("2026-03-01.*FAIL"))
        page.keyboard.press("Enter")
        page.wait_for_url(f"**/runs/{bad.id}#case-0")


@pytest.mark.slow
def test_the_list_filters_and_shows_new_runs(page, looks_right):
    first, wanted = save("PP"), save("FP")
    save("PF"), save("FF", "fix/a-branch-with-a-rather-long-name"), save("SS", None)
    with serving() as served:
        page.goto(served.link())
        rows = page.locator(".runs tr[id]")
        expect(rows.nth(1)).to_contain_text(re.compile("refund, track.*no comparable run", re.S))
        assert_readable(page)
        looks_right("filters")
        page.set_viewport_size({"width": 1200, "height": 800})
        expect(page.get_by_role("columnheader", name="Failed cases")).to_be_visible()
        page.locator("[name=branch]").select_option("main")
        page.locator("[name=verdict]").select_option("failed")
        page.get_by_label("Failed case").fill("REF")
        page.keyboard.press("Enter")
        page.wait_for_url("**/?branch=main&verdict=failed&case=REF")
        expect(rows).to_contain_text([wanted.id])
        expect(rows).to_have_count(1)
        expect(page.locator("[name=a]")).to_have_value(first.id)
        page.locator("[name=b]").select_option(first.id)
        save("FP", "other")
        new = save("FP")
        expect(rows).to_contain_text([new.id, wanted.id])
        expect(rows).to_have_count(2)
        page.locator("[name=branch]").select_option("other")
        rows.first.get_by_role("link", name="refund").click()
        expect(page.locator("h1")).to_have_text("refund history")


@pytest.mark.slow
def test_a_page_says_that_it_has_lost_its_server_and_recovers(page):
    for _ in range(12):
        save("P")
    with serving() as served:
        page.set_viewport_size(PHONE)
        page.goto(served.link())
        page.locator(".runs tr").last.scroll_into_view_if_needed()
        note = page.locator("#offline[role=alert]")
        page.context.set_offline(True)
        expect(note).to_contain_text("does not answer")
        expect(note).to_be_in_viewport(ratio=1)
        page.evaluate("scrollTo(0, 0)")
        expect(note).to_be_in_viewport(ratio=1)
        assert serious_findings(page) == []
        new = save("F")
        page.context.clear_cookies()
        page.context.set_offline(False)
        expect(note).to_contain_text("new token")
        page.context.request.get(served.link())
        expect(page.locator(f"#run-{new.id}")).to_be_visible()
        expect(note).to_be_empty()
