"""What the pages are made from. These need no browser."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from support.command import ROOT, command, report, write
from support.desk import desk_project
from support.loopback import ask, messages_of

from agentic_test import CaseResult, EvalCase, EvalCheck, EvalReport, EvalSuite, Trial
from agentic_test.evals.results.status import status_of
from agentic_test.pages.highlight import highlighted
from agentic_test.pages.plots import histogram
from agentic_test.reports.comparison import UNDECIDED, compare
from agentic_test.reports.journal import read_run
from agentic_test.reports.store import Store

TEXTS = st.text("ab \n.<", max_size=30)
ATTEMPTS = st.lists(st.booleans(), min_size=1, max_size=4)


def result(name, passes, **more):
    attempts = [
        Trial(
            attempt=n + 1,
            outcome="passed" if p else "failed",
            source="live",
            thread_id=f"{name}{n}",
        )
        for n, p in enumerate(passes)
    ]
    return CaseResult(name=str(name), attempts=attempts, **{"repeats": len(passes)} | more)


@given(TEXTS, TEXTS)
def test_a_highlight_keeps_both_texts_and_marks_all_that_differs(old, new):
    sides = highlighted(old, new)
    assert ["".join(piece.text for piece in side) for side in sides] == [old, new]
    kept = {"".join(piece.text for piece in side if not piece.differs) for side in sides}
    assert len(kept) == 1


@given(st.lists(st.integers(0, 100), min_size=1))
def test_a_histogram_puts_each_value_in_its_own_bar(hundredths):
    bars = histogram([value / 100 for value in hundredths], 1)
    wanted = [min(value // 10, 9) for value in hundredths]
    assert [(bar.x, bar.size) for bar in bars] == [
        (10 * n, wanted.count(n)) for n in sorted(set(wanted))
    ]


@given(st.lists(st.tuples(ATTEMPTS, ATTEMPTS), min_size=1, max_size=9))
def test_cannot_tell_never_stands_beside_an_interval_without_zero(pairs):
    runs = [
        EvalReport(name="r", cases=[result(n, pair[side]) for n, pair in enumerate(pairs)])
        for side in (0, 1)
    ]
    found = compare(*runs, "a")
    if found.verdict == UNDECIDED and found.interval:
        assert found.interval[0] <= 0 <= found.interval[1]
    assert ("interval" in found.sentence) == bool(found.interval)


@given(ATTEMPTS, st.integers(1, 3), st.sampled_from([0.5, 0.75, 1]))
def test_an_unfinished_case_fails_only_once_it_cannot_pass(passes, left, rate):
    case = result("a", passes, repeats=len(passes) + left, min_pass_rate=rate)
    can_pass = Fraction(sum(passes) + left, case.repeats) >= rate
    assert status_of(case) == ("NOT RUN" if can_pass else "FAIL")
    assert not EvalReport(name="r", cases=[case]).gate.passed


def test_a_frameworks_tool_is_shown_as_run_or_replayed(server, keys):
    server.answer = lambda r: "Done." if messages_of(r)[-1].results else ask("look_up", order="1")

    def look_up(order: str) -> str:
        return "shipped"

    agent = Agent(OpenAIChatModel("gpt-4o"), tools=[look_up])
    suite = EvalSuite("s", [EvalCase.text("c", "Hi", [EvalCheck.succeeded()])])
    for folder, tools, wanted in (("a", ["*"], ["ran", "replayed"]), ("b", [], ["ran", "ran"])):
        trials = [suite.run(agent, cassettes=folder, tools=tools).trials[0] for _ in range(2)]
        assert [trial.turns[0].nodes[0].execution for trial in trials] == wanted


def test_no_new_field_holds_a_secret_and_cleanup_keeps_no_text(desk):
    sees = {"judge": [{"rubric": "Is it polite?", "sees": "trace"}], "faithful": True}
    desk_project({"name": "Sees", "message": "Track bob@shop.example", "expect": sees})
    write("prompt.md", "Write to bob@shop.example about orders.")
    write("hide.py", "def mail(text): return text.replace('bob@shop.example', '[MAIL]')")
    settings = Path("pyproject.toml").read_text()
    write("pyproject.toml", settings.replace("]\n", ']\nredact = "hide:mail"\n', 1))
    run = report("run", "--model", "gpt-4o-mini", code=1)
    trial = run["cases"][3]["attempts"][0]
    assert trial["systemPrompts"] == ["Write to [MAIL] about orders."]
    assert any("DHL" in piece["text"] for check in trial["checks"] for piece in check["evidence"])
    assert read_run(Store(Path()).find()).to_dict()["cases"] == run["cases"]

    def saved():
        return "".join(file.read_text() for file in Path(".agentic-test").rglob("*.*"))

    assert "bob@" not in saved() and "hunter2" not in saved()
    shutil.rmtree(".agentic-test")
    report("run", "--model", "gpt-4o-mini", "--cleanup", code=1)
    assert [text for text in ("DHL", "tomorrow", "MAIL", "polite") if text in saved()] == []


@pytest.mark.parametrize("name", ["run-1.jsonl", "run-1-with-steps.jsonl"])
def test_a_run_of_an_earlier_release_is_listed_shown_and_found(name):
    run = read_run(ROOT / "tests/frozen" / name)
    folder = Path(".agentic-test/runs", run.id)
    write("pyproject.toml", "[tool.agentic-test]\n")
    write(folder / "summary.json", {"id": run.id, "state": "passed", "cases": 1, "points": {}})
    shutil.copy(ROOT / "tests/frozen" / name, folder / "run.jsonl")
    for _ in range(2):  # The second time, from the files that the first one derived.
        (listed,) = json.loads(command("runs", "list", "--json").stdout)
        assert (listed["state"], listed["cases"]) == (run.state, len(run.cases))
        assert "attempt 1" in command("runs", "show", run.trials[0].thread_id).stdout
    assert run.trials[0].turns[0].nodes[0].id in run.to_html()


def test_showing_a_run_reads_no_other(desk, monkeypatch):
    first, _ = report("run"), report("run")
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    for name in (first["id"], first["id"][:-1], first["cases"][0]["attempts"][0]["threadId"]):
        assert command("runs", "show", name).returncode == 0
    assert {path.parent.name for path in read if path.suffix == ".jsonl"} == {first["id"]}
