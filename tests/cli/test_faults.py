"""`faults:` in an eval file, and `agentic-test faults`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import paying_agent
from support.calls import body, post
from support.command import command, replace_in, report, write
from support.scripted import paying_model

from agentic_test import EvalCase, EvalCheck, EvalSuite
from agentic_test.errors import SettingsError

SETTINGS = """
[tool.agentic-test]
agent = "bot:reply"
judge = "openai:gpt-4o"
tools = ["bot:charge"]
"""
PAYS = {"name": "pays", "message": "Pay.", "expect": {"contains": "Charged"}}
# It starts again from the first message, and so charges twice.
RESTARTS = "_work(messages)\n", "_work(messages[:1])\n"


@pytest.fixture(autouse=True)
def project(server, keys):
    server.answer = paying_model
    shutil.copy(paying_agent.__file__, "bot.py")
    write("pyproject.toml", SETTINGS)


def cases(*tests):
    write("evals/a.json", {"tests": tests})


def attempts(*flags, **options):
    return [case["attempts"][0] for case in report("run", *flags, **options)["cases"]]


def state():
    takes = {path: path.read_bytes() for path in Path("cassettes").rglob("*.json")}
    return takes, Path("charged").read_text()


@pytest.mark.parametrize("fault", ["rate_limit", "server_error", "timeout", "broken_stream"])
def test_an_injected_failure_is_no_outage(server, keys, fault):
    expect = {"contains": "Charged", "called_tool": "charge", "max_cost": 1, "judge": "It pays."}
    cases(PAYS | {"faults": {"2": fault}, "expect": expect})
    (first,) = attempts()
    assert first["outcome"] == "passed" and len(server.requests) == 3
    before = state()
    keys()
    (again,) = attempts("--mode", "replay")
    assert again["source"] == "replayed" and again["totalCost"] == first["totalCost"] > 0
    assert state() == before and len(server.requests) == 3


def test_the_checks_count_only_with_the_faults():
    sorry = {"expect": {"contains": "Sorry"}, "faults": {"1": "outage"}}
    cases(PAYS | sorry, PAYS | {"name": "b", "faults": {"1": "outage"}}, PAYS | {"name": "c"})
    for mode in ("auto", "replay", "update", "record"):
        outcomes = [one["outcome"] for one in attempts("--mode", mode, code=1)]
        assert outcomes == ["passed", "failed", "passed"]


def test_a_fault_that_cannot_happen_and_a_judge_with_no_answer_say_why():
    judged = {"name": "b", "faults": {"1": "outage"}, "expect": {"judge": "It is sorry."}}
    cases(PAYS | {"faults": {"3": "timeout"}}, PAYS | judged)
    beyond, unjudged = attempts(code=1)
    assert "has 2 steps" in beyond["error"] and "no recording can hold" in unjudged["error"]
    assert beyond["errorKind"] == "impossible fault"
    cases(PAYS | {"faults": {"3": "timeout"}})
    assert report("run", code=1)["noResult"]["impossibleFaults"] == 1


def test_safe_to_repeat_fits_a_function_of_another_name_as_in_a_sweep():
    replace_in("bot.py", *RESTARTS)
    replace_in("bot.py", "def charge(", "def take_money(")
    replace_in("bot.py", "= charge(", "= take_money(")
    replace_in("pyproject.toml", "bot:charge", "bot:take_money")
    twice = PAYS | {"faults": {"2": "timeout"}, "failOn": ["repeated_tool"]}
    cases(twice, twice | {"name": "b", "safeToRepeat": ["take_money"]})
    assert [one["outcome"] for one in attempts(code=1)] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("faults", "problem"),
    [("0: timeout", '"0" is not a step'), ("1: timeot", "Did you mean")],
)
@pytest.mark.parametrize(
    "layout",
    [
        "tests:\n- name: a\n  message: b\n  expect: {contains: c}\n  faults:\n    ",
        "name: a\nevalSpec:\n  steps: [{type: user, text: b},\n    {type: conversationAssertion}]\n"
        "  faults:\n    ",
    ],
)
def test_a_wrong_fault_has_its_line(layout, faults, problem):
    write("evals/a.yaml", layout + faults)
    said = command("validate").stderr
    assert "a.yaml:6: " in said and problem in said


def test_a_dataset_may_give_the_fault():
    write("evals/rows.csv", "name,fault\na,timeout\nb,outage\n")
    cases(PAYS | {"dataset": "rows.csv", "faults": {"2": "{{fault}}"}})
    assert [one["outcome"] for one in attempts(code=1)] == ["passed", "failed"]


@pytest.mark.slow
def test_a_sweep_finds_bugs_and_its_tests_fail_until_they_are_fixed(server, keys):
    user = {"type": "simulatedUser", "goal": "Pay"}
    write("evals/b.json", {"name": "talks", "evalSpec": {"steps": [user]}})
    cases(PAYS | {"expect": {"judge": "It pays."}})
    report("run")
    before, asked = state(), len(server.requests)
    assert report("faults")["findings"][0]["outcome"] == "partial_answer"
    replace_in("bot.py", "return " + RESTARTS[0], "return " + RESTARTS[1])
    swept = report("faults", "--html", "page.html", code=1, CARELESS="1")
    failing = {one["outcome"]: one for one in swept["findings"] if one["state"] == "fails"}
    assert failing.keys() == {"crashed", "repeated_tool"} and Path("page.html").exists()
    report("faults", "--accept", "crashed", "--safe-to-repeat", "charge", CARELESS="1")
    report("faults", "--filter", "pays", "--fail-on", "endless", CARELESS="1")
    assert (state(), len(server.requests)) == (before, asked)
    for name, finding in failing.items():
        write(f"ready/{name}.yaml", finding["test"])
    assert [one["outcome"] for one in attempts("ready", code=1, CARELESS="1")] == ["failed"] * 2
    replace_in("bot.py", "return " + RESTARTS[1], "return " + RESTARTS[0])
    report("run", "ready")
    replace_in("bot.py", "            raise\n", '            raise RuntimeError("I give up.")\n')
    replace_in("bot.py", "            continue\n", "            raise\n")
    report("run", "ready", CARELESS="1")


@pytest.mark.parametrize(
    ("finding", "outcome"),
    [
        ("partial_answer", "failed"),
        ("crashed", "passed"),
    ],
)
def test_a_case_fails_only_for_its_finding(finding, outcome):
    cases(PAYS | {"faults": {"2": "cut_off"}, "finding": finding, "expect": {"succeeded": True}})
    assert attempts(code=int(outcome == "failed"))[0]["outcome"] == outcome
    cases(PAYS | {"faults": {"2": "cut_off"}, "finding": "crashd"})
    assert "is no name of a finding" in command("validate").stderr


@pytest.mark.slow
@pytest.mark.parametrize("wait", ["", "async "])
def test_an_agent_that_hangs_is_stopped(monkeypatch, wait):
    monkeypatch.setattr("agentic_test.analysis.faults.eval_cases.HANG_SECONDS", 0.3)
    event = "await asyncio.Event().wait()" if wait else "threading.Event().wait()"
    with open("bot.py", "a") as file:
        file.write(
            f"import asyncio, threading\n{wait}def hangs(message):\n"
            f"    if (said := reply(message)) == 'Sorry.' and not os.path.exists('hung'):\n"
            f"        open('hung', 'w').close(); {event}\n    return said\n"
        )
    cases(PAYS)
    report("run", "--agent", "bot:hangs")
    assert report("faults", "--agent", "bot:hangs", code=1)["counts"]["endless"] == 1


def test_a_sweep_refuses_what_it_cannot_trust(server):
    cases(PAYS)
    assert "a.json: pays was not swept" in command("faults").stderr
    report("run")
    stale = command("faults", SAY="Now: ")
    assert stale.returncode == 1 and not json.loads(stale.stdout)["passed"]
    remote = command("faults", "--agent", server.url)
    assert remote.returncode == 2 and "at a URL" in remote.stderr
    replace_in("pyproject.toml", 'tools = ["bot:charge"]', "")
    uncovered = command("faults")
    assert uncovered.returncode == 2 and "would run for real" in uncovered.stderr
    assert Path("charged").read_text() == "x"


def test_a_case_in_python_takes_faults(server):
    def agent(message):
        return post(server, body(message)).status_code

    case = EvalCase.text("a", "Pay.", [EvalCheck.answer_contains("429")], faults={1: "rate_limit"})
    suite = EvalSuite("s", [case])
    assert suite.run(agent, cassettes="takes").cases[0].passed and len(server.requests) == 1
    assert "Pass cassettes=" in suite.run(agent).cases[0].attempts[0].error
    with pytest.raises(SettingsError, match="Steps count from 1"):
        replace(case, faults={0: "timeout"})
