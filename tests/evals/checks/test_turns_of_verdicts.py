"""Which turn a verdict belongs to, what can be labelled in it, and how the terminal shows it."""

import json
from pathlib import Path

import pytest
from support.command import command, report, write
from support.desk import desk_model, desk_project

from agentic_test import CheckResult, EvalCase, EvalCheck, EvalSuite, Judgement
from agentic_test.analysis.labels import LabelFile, Question
from agentic_test.evals.execution.transcript import redact_check
from agentic_test.evals.results.verdicts import HIDDEN_SENTENCE, Claim, Evidence, JudgedClaims
from agentic_test.project.settings import find_project
from agentic_test.redaction.redactor import Redactor
from agentic_test.reports import terminal
from agentic_test.reports.store import Store


def case_of(*steps):
    return EvalSuite("s", [EvalCase("c", steps)]).run(str).cases[0]


def is_not_b(rubric, text):
    return not text.endswith("b")


EACH = EvalCheck.judged_by(is_not_b, "Fine?", replies="each")
HAS_A = EvalCheck.answer_contains("a")


@pytest.mark.parametrize(
    ("steps", "turns"),
    [
        (["a", HAS_A, "b", HAS_A.in_last_turn(), "c", HAS_A], [1, 2, 3]),
        (["a", "b", "c", EACH, ~EACH, EACH.weighted(2), EACH.in_last_turn()], [2, 2, 2, 3]),
        (["b", "a", "c", EvalCheck.answer_contains("a", replies="some")], [2]),
        (["b", "c", EvalCheck.answer_contains("a", replies="some")], [2]),
        (["a", "c", EACH], [2]),
    ],
)
def test_a_result_has_the_turn_that_it_looked_at(steps, turns):
    assert [check.turn for check in case_of(*steps).attempts[0].checks] == turns


def test_every_judgement_is_kept_even_if_another_check_decides():
    last = EvalCheck.judged_by(is_not_b, "Last?")
    (result,) = case_of("a", "b", EvalCheck.any_of(EACH, last, ~HAS_A)).attempts[0].checks
    assert result.passed
    assert [(one.rubric, one.text, one.turn, one.accepted) for one in result.judgements] == [
        ("Fine?", "a", 1, True),
        ("Fine?", "b", 2, False),
        ("Last?", "b", 2, False),
    ]
    assert "?" not in result.without_text().model_dump_json()


def test_the_key_of_a_judgement_does_not_depend_on_its_turn():
    asked = Judgement(rubric="r", text="t", input="i", accepted=True, turn=2)
    assert asked.key == "76276e8bb15d757a"


def test_the_terminal_shows_a_verdict_with_its_reply():
    case = case_of("a", "b", "c", EACH, HAS_A)
    lines = [line.strip() for line in terminal.case_lines(case).splitlines()]
    assert lines[2::2] == ["reply in turn 2: b", "reply in turn 3: c"]
    whole = terminal.conversation(case, case.attempts[0])
    assert "agent (replied): a\n      accepted for Fine?: it said yes\nuser: b" in whole
    assert "agent (replied): b\nFAIL  the judge accepts each reply" in whole
    for_model = terminal.conversation(case, case.attempts[0], source=False)
    assert "agent (replied): b\nuser: c\nagent (replied): c\n\nFAIL" in for_model

    for check in case.attempts[0].checks:  # As an earlier release saved it.
        check.turn, check.inner_judgements, check.judgement = None, [], None
    assert "reply: c" in terminal.case_lines(case)
    assert "agent (replied): c\n\nFAIL" in terminal.conversation(case, case.attempts[0])

    case.attempts[0].outcome = "stale"
    assert "assertions" not in terminal.case_lines(case)
    assert "FAIL" not in terminal.conversation(case, case.attempts[0])


def test_a_claim_takes_no_label_unless_it_was_kept_whole():
    def redacted(evidence):
        sentences = [Claim(text=text, supported=True) for text in ("Hi.", "Use one.", "Two now.")]
        judged = JudgedClaims(
            sentences=sentences,
            evidence=[Evidence(source="user", text=evidence)],
            reply="Hi. Use one. Two now.",
        )
        redactor = Redactor(None)
        redactor.secrets.learn(["one. Two now"])
        redact_check(CheckResult(description="", passed=True, reason="", claims=[judged]), redactor)
        return judged

    judged = redacted("short")
    assert [claim.text for claim in judged.sentences] == ["Hi.", HIDDEN_SENTENCE, HIDDEN_SENTENCE]
    assert [bool(key) for key in judged.keys] == [True, False, False]
    assert redacted("long " * 5000).keys == [None] * 3


@pytest.fixture
def desk(server, keys):
    server.answer = desk_model
    desk_project()


@pytest.mark.slow
def test_a_node_and_a_text_beside_a_tool_call_belong_to_their_own_turn(desk):
    from agentic_test.evals.checks.judged import Judged
    from agentic_test.evals.checks.nodes import Address, NodeValue

    agent = find_project().load("desk:reply")
    first, last = (Address(node="get_order", selector=one) for one in ("first", "last"))
    checks = [NodeValue(address=one, how="exists") for one in (first, last)]
    checks += [Judged(judge=is_not_b, rubric="Fine?", about=first)]
    checks += [~EvalCheck.answer_contains("Let me", replies="some")]
    case = EvalCase("c", ("Say a", "Track 1", "Track 2", "Say b", *checks))
    (attempt,) = EvalSuite("s", [case]).run(agent, mode="live").trials
    assert [check.turn for check in attempt.checks] == [2, 3, 2, 3]
    assert attempt.checks[2].judgement.turn == 2


@pytest.mark.slow
def test_calibrate_asks_about_labelled_claims_as_faithful_did(desk, server):
    asked = []

    def model(request):
        if b"You check" in request.data:
            asked.append(json.loads(request.data)["messages"])
        return desk_model(request)

    server.answer = model
    write(
        "desk.py", Path("desk.py").read_text().replace(', "api_key": "hunter2-hunter2-hunter2"', "")
    )
    id = report("run", "--filter", "Tracks", "--model", "gpt-4o-mini", code=1)["id"]
    project = find_project()
    (attempt,) = Store(project.root).load(id).trials
    (judged,) = (one for check in attempt.checks for one in check.claims)
    for place in (0, 1):
        LabelFile(project).save(Question.of_claim(judged, place), True)
    output = command("calibrate", "--repeats", "1").stdout
    assert "Rows: 2\n" in output and "False fails: 1\n" in output
    assert "labelled pass: 'It arrives tomorrow.'" in output
    assert asked == [asked[0]] * 2

    write("labels.jsonl", Path("labels.jsonl").read_text().replace('"number": 2', '"number": 3'))
    assert "label the claim again" in command("calibrate").stderr
