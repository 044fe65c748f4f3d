"""A case's history follows the commits, and the list says what its line and its failures are."""

import re
import subprocess
from itertools import count
from pathlib import Path

import pytest
from playwright.sync_api import expect
from starlette.testclient import TestClient
from support.browser import PHONE, cut_off, serious_findings, serving
from support.command import write

from agentic_test import CaseResult, RunReport, Trial
from agentic_test.project.settings import find_project
from agentic_test.reports.store import Store
from agentic_test.server.app import create_app

OUTCOMES = {"P": "passed", "F": "failed", "S": "stale"}
NUMBERS = count()


def git(arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments.split()]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture
def commits():
    """Five commits on main, oldest first."""
    git("init -q -b main")
    for number in range(5):
        git(f"commit -q --allow-empty -m {number}")
    return git("log --reverse --format=%h").split()


def save(letters, commit=None, branch="main"):
    """Save a run with one letter for each case's outcome. A small letter is an advisory case."""
    n = next(NUMBERS)
    cases = [
        CaseResult(name=name, advisory=letter.islower())
        for name, letter in zip(("wifi", "seats"), letters, strict=False)
    ]
    id = f"20260301-{n // 60:02}{n % 60:02}00-000abcd"
    run = RunReport(id=id, name="shop", cases=cases, branch=branch, commit=commit)
    write("pyproject.toml", "[tool.agentic-test]\n")
    with Store(Path.cwd()).journal(run) as journal:
        for case, letter in zip(run.cases, letters.upper(), strict=True):
            trial = Trial(attempt=1, outcome=OUTCOMES[letter], source="replayed", thread_id=id)
            case.attempts.append(trial)
            journal.add(case, trial)
    return id


def client():
    app = create_app(find_project(), "token", 1)
    return TestClient(app, "http://127.0.0.1:1", headers={"authorization": "Bearer token"})


def history(pages=None):
    page = (pages or client()).get("/history?case=wifi&branch=main").text
    return re.sub("<[^>]*>", "", page)


def test_running_an_old_commit_again_blames_no_other(commits, monkeypatch):
    a, _, c, d, e = commits
    _, first, _ = save("P", a), save("F", c), save("F", d)
    pages = client()
    assert "An older commit" not in history(pages)
    for letter, commit in (("P", a), ("F", e)):
        save(letter, commit)
        text = history(pages)
        assert f"Fails since run {first}" in text and f"git log {a}..{c}" in text
        assert "An older commit" in text
    monkeypatch.setattr(subprocess, "run", None)  # Git is not asked again.
    assert history(pages) == text


def test_detached_runs_narrow_the_suspects(commits):
    a, b, c, d, e = commits
    save("P", a), save("F", d)
    save("P", e, None), save("F", f"{b}-dirty", None), save("S", b, None)
    assert f"git log {a}..{d}" in history()
    save("F", c, None)
    assert f"git log {a}..{c}" in history()
    save("P", b, None)
    assert f"git log {b}..{c}" in history()


def test_a_commit_that_a_reset_dropped_is_not_the_newest_state(commits):
    *_, d, e = commits
    save("P", d), save("F", e)
    git(f"reset -q --hard {d}")
    last, text = save("P", d), history()
    assert f"Passes since run {last}" in text and f"git diff {e} {d}" in text


def test_unknown_commits_go_by_time_and_only_hashes_go_in_a_command(commits):
    save("P", commits[4]), save("F", "0000000-dirty")
    text = history()
    assert f"git log {commits[4]}..0000000" in text and "uncommitted changes" in text
    save("P", "a; b")
    text = history()
    assert "Passes since" in text and "git log" not in text


@pytest.mark.slow
def test_the_pages_name_the_suspects_the_plots_branch_and_advisory_failures(page, commits):
    a, b, c, d, e = commits
    save("Pf", a), save("fF", c)
    last, _, _ = save("Ff", c), save("PP", d, "feature"), save("SS", e)
    save("SS", b)
    with serving() as served:
        page.goto(served.link())
        expect(page.locator("#trend")).to_contain_text("The line follows the branch main")
        expect(page.locator("[name=b]")).to_have_value(last)
        expect(page.locator(".runs td:nth-child(4)")).to_have_text(
            ["-", "-", "-", "wifi, seats (advisory)", "seats, wifi (advisory)", "seats (advisory)"]
        )
        for path in ("/", "/history?case=wifi"):
            page.goto(served.link(path) if path == "/" else served.url + path)
            for size in ({"width": 1200, "height": 800}, PHONE):
                page.set_viewport_size(size)
                page.wait_for_timeout(100)
                assert (serious_findings(page), cut_off(page)) == ([], [])
        expect(page.locator("#branch-main")).to_contain_text(f"git log {a}..{c}")
