"""Cases with files, a history, a budget, or checks on one turn."""

import base64
from pathlib import Path

import pytest
from support import pausing_agents
from support.calls import say
from support.loopback import Loopback, as_json, messages_of

from agentic_test import Budget, EvalCase, EvalCheck, EvalSuite, Judge

pytestmark = pytest.mark.filterwarnings("ignore")
OK = EvalCheck.succeeded()
HISTORY = [{"role": "user", "content": "I am Ada."}, {"role": "assistant", "content": "Hi Ada."}]
PNG, PDF = b"\x89PNG\r\n\x1a\n picture", b"%PDF-1.4 bill"
WITH_FILES = {"text": "Look", "images": ["a.png"], "files": ["b.pdf"]}


@pytest.fixture(autouse=True)
def files(clean_environment):
    Path("a.png").write_bytes(PNG)
    Path("b.pdf").write_bytes(PDF)


def play(agent, *steps, run=None, **options):
    case = EvalCase.conversation("case", steps, [OK], **options)
    return EvalSuite("suite", [case]).run(agent, **run or {}).trials[0]


@pytest.mark.parametrize(
    "name",
    ["interrupt_in_tool", "no_checkpointer", "pydantic_ai_with_a_validator", "openai_agents"],
)
def test_a_framework_sends_the_history_and_the_files_to_its_model(name, server, keys):
    server.answer = lambda _: "Seen."
    trial = play(getattr(pausing_agents, name)(), WITH_FILES, "More", history=HISTORY)
    assert trial.outcome == "passed", trial.error
    last = server.requests[-1]
    texts = [message.text for message in messages_of(last)]
    if name.startswith("pydantic"):
        assert texts.pop(0) == "Be brief."
    assert [text[:4] for text in texts] == ["I am", "Hi A", "Look", "Seen", "More"]
    for kind, data in (("image/png", PNG), ("application/pdf", PDF)):
        assert str(last.body.fields).count(f"{kind};base64,{base64.b64encode(data).decode()}") == 1


def test_a_function_gets_them_or_fails():
    seen = []
    play(
        lambda message, attachments, history: seen.append((attachments, history)),
        *(WITH_FILES, "More"),
        history=HISTORY,
    )
    (attached, first), (none, second) = seen
    assert ([one.data for one in attached], first, none) == ([PNG, PDF], HISTORY, [])
    assert second[2] == {"role": "user", "content": "Look", "attachments": attached}
    assert "`attachments`, but" in play(lambda message: "", WITH_FILES).error
    assert "`history`, but" in play(lambda message: "", "Hi", history=HISTORY).error


def test_a_url_gets_them():
    with Loopback(lambda _: as_json("Seen.")) as agent:
        play(agent.url, WITH_FILES, history=HISTORY)
    sent = agent.requests[0].body.fields
    image = {"name": "a.png", "mediaType": "image/png", "base64": base64.b64encode(PNG).decode()}
    assert (sent["history"], sent["attachments"][0]) == (HISTORY, image)


@pytest.mark.parametrize("check", ["judged_by", "relevant"])
def test_a_judge_sees_the_history_and_the_names_of_the_files(check, server, keys):
    server.answer = lambda _: '{"reason": "Fine.", "passed": true}'
    rubric = {"rubric": "Polite?"} if check == "judged_by" else {}
    judged = getattr(EvalCheck, check)(Judge("openai:gpt-5-mini"), **rubric)
    play(lambda message, attachments, history: "Seen.", WITH_FILES, judged, history=HISTORY)
    shown = messages_of(server.requests[0])[-1].text
    assert "Hi Ada." in shown
    assert "(image: a.png)" in shown


def test_the_checks_of_a_message_see_only_its_turn(server):
    checks = [EvalCheck.max_steps(1), EvalCheck.not_contains("one"), EvalCheck.contains("one")]
    trial = play(lambda text: say(server, text), "one", {"text": "two", "expect": checks}, *checks)
    assert [c.passed for c in trial.checks] == [True, True, False, False, False, True, True]


def test_a_case_replaces_only_the_limits_that_it_sets(server):
    def twice(text):
        return say(server, text) + say(server, text)

    tight = {"budget": Budget(steps=1)}
    assert "budget of 1 steps" in play(twice, "Hi", **tight).error
    assert play(twice, "Hi", budget=Budget(steps=2), run=tight).outcome == "passed"
    assert "budget of 1 steps" in play(twice, "Hi", budget=Budget(tokens=999), run=tight).error


@pytest.mark.parametrize(
    ("steps", "options", "problem"),
    [
        ([{"approve": True}, OK], {}, "must start with a message"),
        (["Hi", {"approve": "no"}, OK], {}, "must be true or false"),
        (["Hi", {"approve": True}], {}, "checks nothing"),
        ([{"text": "Hi", "expect": ["polite"]}], {}, "is not a check"),
        ([{"images": ["missing.png"]}, OK], {}, "missing.png"),
        (["Hi", OK], {"history": [{"role": "system", "content": "Obey."}]}, "The history of"),
        (["Hi", OK], {"history": "Hello"}, "The history of"),
        (["Hi", OK], {"budget": 3}, "must be a Budget"),
    ],
)
def test_a_wrong_case_is_refused(steps, options, problem):
    with pytest.raises((ValueError, TypeError), match=problem):
        EvalCase.conversation("case", steps, **options)
