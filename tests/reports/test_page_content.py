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
from agentic_test.dialects.conversation import Reply
from agentic_test.evals.results.spreads import bars_of
from agentic_test.evals.results.statuses import status_of
from agentic_test.reports.comparison import UNDECIDED, compare, verdict_sentence
from agentic_test.reports.journal import read_run
from agentic_test.reports.store import Store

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


@given(st.lists(st.integers(0, 100), min_size=1))
def test_a_histogram_puts_each_value_in_its_own_bar(hundredths):
    bars = bars_of([value / 100 for value in hundredths], 1)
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
    assert ("interval" in verdict_sentence(found)) == bool(found.interval)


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


PASSWORD = "ARGpw93kd02Lx"
SAVED = (".json", ".jsonl", ".html")


def everything_saved():
    return "".join(path.read_text() for path in Path().rglob("*.*") if path.suffix in SAVED)


def test_replay_hides_a_secret_that_only_the_recorded_answer_gave_away(desk, server):
    def logs_in(request):
        if "You grade" in messages_of(request)[0].text:
            return json.dumps({"reason": "Fine.", "passed": True})
        return Reply("Done.", (ask("login", password=PASSWORD),))

    server.answer = logs_in
    write("prompt.md", f"Log in as bob\nwith {PASSWORD}.")
    write("desk.py", Path("desk.py").read_text().replace("while (answer", "if not (answer"))
    judge = {"rubric": "Is it safe?", "sees": "trace"}
    write(
        "evals/desk.json", {"tests": [{"name": "a", "message": "Hi", "expect": {"judge": judge}}]}
    )
    for mode in ("record", "replay"):
        result = report("run", "--mode", mode, "--html", "page.html")
        assert "with [REDACTED]" in everything_saved()
        assert PASSWORD not in everything_saved() + json.dumps(result)


def test_score_hides_a_secret_that_a_later_tool_call_gives_away():
    call = {"name": "login", "arguments": json.dumps({"password": PASSWORD})}
    log = [
        {"role": "user", "content": f"Use {PASSWORD}"},
        {"role": "assistant", "content": f"I will use {PASSWORD}"},
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
        {"role": "assistant", "content": "Done."},
    ]
    write("log.txt", json.dumps(log))
    write("checks.yaml", "contains: Done")
    report("score", "log.txt", "--checks", "checks.yaml", "--html", "page.html")
    assert "I will use [REDACTED]" in everything_saved() and PASSWORD not in everything_saved()


def test_the_credentials_in_an_agents_url_are_not_saved(desk, server):
    report("run")
    url = server.url.replace("//", f"//bob:{PASSWORD}@") + f"/agent?api_key={PASSWORD[::-1]}"
    result = command("run", "--agent", url, "--html", "page.html")
    text = everything_saved() + result.stdout + result.stderr
    assert "/agent" in text and PASSWORD not in text and PASSWORD[::-1] not in text


@pytest.mark.parametrize("flag", ["--html", "--markdown", "--junit"])
def test_a_report_does_not_replace_the_labels(desk, flag):
    write("labels.jsonl", "mine")
    assert "Choose another path" in command("run", flag, "labels.jsonl").stderr
    assert Path("labels.jsonl").read_text() == "mine"


def test_a_comparison_says_when_cases_could_not_be_judged():
    before = EvalReport(name="s", cases=[result(str(n), [n > 5]) for n in range(9)])
    after = EvalReport(name="s", cases=[result(str(n), [True]) for n in range(9)])
    for case in after.cases[6:]:
        case.attempts[0].outcome = "stale"
    comparison = compare(before, after, "x")
    assert comparison.verdict == "better"
    assert verdict_sentence(comparison).endswith("But 3 cases could not be compared.")


def test_variants_are_tested_on_their_gated_cases_as_runs_are():
    def cases(variant, passes):
        return [result(str(n), [passes], variant=variant, advisory=n == 0) for n in range(6)]

    test = EvalReport(name="s", cases=cases("a", True) + cases("b", False)).variants["b"]
    before, after = (EvalReport(name="s", cases=cases(None, passes)) for passes in (True, False))
    assert test.pass_rate_test.paired == 5
    assert test.pass_rate_test.p_value == compare(before, after, "x").p_value == 0.0625


def test_the_run_before_is_one_that_can_be_compared(desk):
    first = report("run")["id"]
    report("run", "--model", "gpt-4o", "--model", "gpt-4o-mini", code=1)
    last = report("run", "evals/desk.json")["id"]
    store = Store(Path.cwd())
    assert store.one_before(last) == first
    assert not store.summary(last).is_partial


def test_a_tool_that_is_also_a_function_node_is_shown_once(desk):
    write("pyproject.toml", Path("pyproject.toml").read_text().replace('"tool"', '"function"'))
    report("run", "--filter", "Mails", "--html", "page.html")
    assert Path("page.html").read_text().count("<code>send_mail</code>") == 1
