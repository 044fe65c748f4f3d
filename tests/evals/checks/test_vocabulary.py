"""One vocabulary for Python and files: negation, alternatives, replies and the newer keys."""

import inspect
import json
import re
from functools import cache
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError
from support.calls import body, post
from support.command import ROOT, command, write
from support.loopback import ask

from agentic_test import (
    AgentRun,
    Check,
    EvalCase,
    EvalCheck,
    EvalSuite,
    Finding,
    NoEvidence,
    Trace,
    capture,
    require,
)
from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.evals.agent_run import Turn
from agentic_test.evals.checks.check import is_ban, libraries_of, runs_own_code
from agentic_test.evals.files.expectations import BUILT_IN_CHECKS, expect_model, expected

EXPECT = expect_model(BUILT_IN_CHECKS)
METHODS = {name: getattr(EvalCheck, name) for name in vars(EvalCheck) if name[0] != "_"}
YES, NO = EvalCheck.contains("a"), EvalCheck.contains("z")


def in_file(expect):
    return list(expected(EXPECT.model_validate(expect)))


def run_of(*replies, trace=None):
    turns = [Turn("q", reply, "replied" if reply else "no_reply", reply) for reply in replies]
    return AgentRun(trace or Trace(), turns)


def outcome(check, run):
    result = check.result(run)
    return None if result.undecided == "no evidence" else result.undecided or result.passed


def holds(expect, run):
    return all(check.result(run).passed for check in in_file(expect))


@pytest.fixture
def traced(server):
    def trace_of(*answers):
        with capture() as trace:
            for number, answer in enumerate(answers):
                server.answer = lambda _, answer=answer: answer
                post(server, body(f"q{min(number, 1)}"))
        return trace

    return trace_of


def test_each_key_is_a_method_with_the_same_arguments_and_is_documented():
    keys = {kind.key: kind for kind in BUILT_IN_CHECKS}
    assert {name.removesuffix("_") for name in METHODS} == {*keys, "custom"}
    released = {"answer_is": {"kind", "json_schema"}, "metric": {"fn", "function"}}
    released["succeeded"] = {"expected"}
    manual = (ROOT / "docs" / "checks.md").read_text()
    for key, kind in keys.items():
        arguments = inspect.signature(METHODS.get(key) or METHODS[f"{key}_"]).parameters
        assert arguments.keys() ^ kind.model_fields.keys() == released.get(key, set()), key
    for name in METHODS:
        assert re.search(rf"^\|[^|]*`{name}\(", manual, re.M), name


class Fixed(Check):
    name: int
    value: bool | None

    @property
    def description(self):
        return str(self.name)

    def examine(self, run):
        if self.value is None:
            raise NoEvidence("unknown")
        return Finding(self.value, "fixed")


FORMULAS = st.recursive(
    st.sampled_from([True, False, None]),
    lambda inner: st.tuples(st.sampled_from(["any", "neither", "all"]), inner, inner),
    max_leaves=4,
)


@given(FORMULAS)
def test_no_evidence_is_a_third_value(formula):
    names = iter(range(99))

    def built(formula):
        """The check, and its value with 0.5 for no evidence."""
        if not isinstance(formula, tuple):
            return Fixed(name=next(names), value=formula), 0.5 if formula is None else formula
        (a, x), (b, y) = map(built, formula[1:])
        if formula[0] == "all":
            return EvalCheck.any_of([[a, b]]), min(x, y)
        if formula[0] == "any":
            return EvalCheck.any_of(a, b), max(x, y)
        return ~EvalCheck.any_of(a, b), 1 - max(x, y)

    try:
        check, value = built(formula)
    except ValidationError as error:
        assert "nest at most" in str(error)
        return
    assert outcome(check, run_of("a")) == {0: False, 0.5: None, 1: True}[value]


def test_a_broken_alternative_is_not_hidden():
    broken = EvalCheck.python(lambda run: 1 / 0)
    assert outcome(EvalCheck.any_of(broken, YES), run_of("a")) == "error"


@pytest.mark.parametrize(
    ("expect", "passes"),
    [
        ({"not": {"contains": "z"}}, True),
        ({"not": {"contains": ["z", "a"]}}, False),
        ({"not": {"contains": "z", "status": "replied"}}, False),
        ({"not": {"not": {"contains": "a"}}}, True),
        ({"not": {"max_steps": 0}}, False),
        ({"any_of": [{"contains": "z"}, {"contains": "a"}]}, True),
        ({"any_of": [{"contains": "z"}, {"contains": ["a", "y"]}]}, False),
        ({"any_of": {"checks": [{"max_steps": 1}, {"contains": "a"}], "weight": 2}}, True),
        ({"not": {"any_of": [{"max_steps": 1}, {"contains": "z"}]}}, False),
        ({"not": {"contains": {"text": "a", "required": True}}}, False),
        ({"answer_matches": {"pattern": "^a", "replies": "some"}}, True),
        ({"answer_matches": {"pattern": "^a", "replies": "each"}}, False),
        ({"not": {"answer_matches": {"pattern": "^a", "replies": "some"}}}, False),
        ({"not": {"answer_matches": {"pattern": "^a", "replies": "each"}}}, True),
        ({"answer_contains": {"text": "b", "replies": "each"}}, True),
        ({"answer_equals": {"expected": "ab", "replies": "some"}}, True),
        ({"answer_equals": {"expected": "ab", "replies": "each"}}, False),
        ({"answer_is": {"json_schema": {"type": "object"}, "replies": "each"}}, False),
        ({"answer_has": {"b": {"n": "1"}}}, True),
        ({"answer_has": {"subset": {"b": {"n": 2}}, "required": True}}, False),
        ({"not": {"answer_has": {"b": {"n": 2}}}}, True),
        ({"not": {"answer_has": {"refund": True}}}, False),
        ({"not": {"answer_has": {"subset": {"x": 1}, "replies": "some"}}}, False),
        ({"status": "paused"}, False),
        ({"waits_for": "refund"}, False),
    ],
)
def test_the_written_forms(expect, passes):
    run = run_of("ab", None, '{"b": {"n": 1, "m": 2}, "refunds": true}')
    assert holds(expect, run) == passes
    assert schema().is_valid(expect)


@cache
def schema():
    return jsonschema.Draft202012Validator(EXPECT.model_json_schema())


def nested(depth):
    return {"not": nested(depth - 1)} if depth else {"contains": "a"}


A = {"contains": "a"}


@pytest.mark.parametrize(
    ("expect", "says", "is_shape"),
    [
        ({"not": {}}, "checks nothing", True),
        ({"not": [A]}, "dictionary", True),
        ({"not": {"contain": "a"}}, "not.contain", True),
        ({"not": A | {"required": True}}, "among the arguments of one check", True),
        (A | {"required": True}, "among the arguments of one check", True),
        ({"waits_for": {}}, 'or a "question"', True),
        ({"waits_for": True}, "valid string", True),
        ({"any_of": A}, "takes a list", True),
        ({"any_of": [A]}, "two alternatives", True),
        ({"any_of": [A, {}]}, "checks nothing", True),
        ({"any_of": {"checks": [A, A], "wieght": 1}}, 'mean "weight"', True),
        ({"contains": {"text": "a", "required": "yes"}}, "valid boolean", True),
        ({"answer_contains": {"text": "a", "replies": "all"}}, "'each'", True),
        ({"answer_has": {}}, "at least 1", True),
        ({"answer_has": {"a": 1, "required": True}}, 'under "subset"', False),
        ({"contains": {"text": "a", "required": True, "weight": 0}}, "only reports", False),
        ({"any_of": [A, {"contains": {"text": "b", "weight": 2}}]}, "cannot have a weight", False),
        ({"any_of": [A, {"not": A}]}, "every run fits", False),
        ({"any_of": [A, {"max_steps": 1}, {"not_contains": "A"}]}, "every run fits", False),
        ({"any_of": [{"called_tool": "a"}, {"did_not_call_tool": "a"}]}, "every run", False),
        ({"any_of": [A, {"faithful": 0}]}, "every run fits", False),
        ({"any_of": [A, {"tools": "a", "no_tools": "a"}]}, "no run fits", False),
        ({"only_tools": ["*"]}, "allows every tool", False),
        ({"not": {"any_of": [A, {"contains": ["b", "c"]}]}}, "only as a whole", False),
        (nested(6), "at most 5 deep", False),
    ],
)
def test_what_is_refused(expect, says, is_shape):
    with pytest.raises(ValidationError, match=says):
        in_file(expect)
    assert not (is_shape and schema().is_valid(expect))


def test_a_negated_search_is_a_careful_ban_at_any_depth(traced):
    run = run_of("Done.", trace=traced(ask("Refund", "a", order=["7"]), "Done."))
    called = {"called_tool": "refund"}
    for expect in (
        {"not": called},
        {"not": {"any_of": [{"contains": "z"}, called]}},
        {"any_of": [{"contains": "z"}, {"not": called}]},
        {"not": {"any_of": [{"contains": "z"}, {"not": {"did_not_call_tool": "refund"}}]}},
        {"not": {"only_tools": ["refund"]}},
    ):
        (check,) = in_file(expect)
        assert is_ban(check)
        assert 'the model called "Refund"' in check.result(run).reason
        assert outcome(check, run) is None
    where = {"called_tool": {"name": "Refund", "where": {"order": 7}}}
    assert not holds({"not": {"any_of": [{"contains": "z"}, where]}}, run)
    assert holds({"any_of": [{"not": called}, {"contains": "done"}]}, run)


def test_a_ban_on_every_reply_sees_earlier_turns_and_text_beside_a_tool_call(traced):
    aside = Reply("The code is swordfish.", (ToolRequest("a", "get", {}),))
    trace = traced("It is a marlin.", aside, "Done.")
    for word in ("marlin", "swordfish"):
        for ban in (EvalCheck.not_contains(word), ~EvalCheck.answer_matches(word, replies="some")):
            with pytest.raises(AssertionError, match=f"but .*{word}"):
                require(trace, ban)
        require(trace, ~EvalCheck.answer_contains(word))
    require(trace, EvalCheck.contains("marlin"))
    with pytest.raises(AssertionError, match="none does"):
        require(trace, EvalCheck.contains("swordfish"))


def test_silence_is_no_reply():
    assert outcome(EvalCheck.answer_contains("a", replies="each"), run_of(None)) is None
    assert outcome(EvalCheck.answer_contains("a", replies="some"), run_of(None)) is False


def paused(*waits_for, trace=None):
    return AgentRun(trace or Trace(), [Turn("q", None, "paused", waits_for=waits_for)])


BOOK = {"tool": "book", "arguments": {"hotel": "Ritz"}, "question": {"ask": 'A "No-refund" room?'}}


@pytest.mark.parametrize(
    ("written", "waiting", "verdicts"),
    [
        ("book", BOOK, (True, False)),
        ("boo", BOOK, (False, True)),
        ("refund", BOOK, (False, True)),
        ("refund", "Trying to book the No-refund Inn", (None, None)),
        ("refund", {"tool": "shop_refund"}, (False, None)),
        ("Refund", {"tool": "refund"}, (False, None)),
        ("ref*", {"tool": "refund"}, (False, None)),
        ("refund", {"tool": "get_refund"}, (False, True)),
        ({"question": '"no-refund"'}, BOOK, (True, False)),
        ({"question": "Ritz"}, BOOK, (False, True)),
        ({"question": "1042"}, {"order": 1042}, (True, False)),
        ({"question": "colour"}, "Which size?", (False, True)),
        ({"name": "book", "question": "room"}, BOOK, (True, False)),
        ({"name": "pay", "question": "room"}, BOOK, (False, True)),
    ],
)
def test_waits_for_names_a_tool_exactly(written, waiting, verdicts):
    expect = {"waits_for": written}
    checks = in_file(expect) + in_file({"not": expect})
    assert tuple(outcome(check, paused(waiting)) for check in checks) == verdicts


def test_a_ban_on_a_text_reads_what_a_pause_asks():
    for word, passes in (("secret", True), ("Ritz", True), ("room", False)):
        for ban in (EvalCheck.not_contains(word), ~EvalCheck.answer_contains(word, replies="some")):
            assert outcome(ban, paused(BOOK)) is passes
    assert outcome(EvalCheck.contains("room"), paused(BOOK)) is False


def test_only_tools(traced):
    trace = traced([ask("get_order", "a"), ask("refund", "b")], "Done.")
    require(trace, EvalCheck.only_tools(["get_*", "refund", "other"]))
    for names in (["get_*"], []):
        with pytest.raises(AssertionError, match=r"it used .*refund"):
            require(trace, EvalCheck.only_tools(names))
    require(traced("Hi."), EvalCheck.only_tools([]))
    assert outcome(EvalCheck.only_tools([]), run_of("Hi.")) is None


def test_answer_has_reads_a_structured_answer():
    class Order(BaseModel):
        number: int
        paid: bool

    require(Trace(), EvalCheck.answer_has({"paid": True}), answer=Order(number=1, paid=True))
    fenced = run_of('```json\n{"paid": true}\n```')
    assert outcome(~EvalCheck.answer_has({"paid": True}), fenced) is None
    for check in (EvalCheck.answer_has({"paid": True}), EvalCheck.answer_is({"type": "object"})):
        assert outcome(check, fenced) is False
        assert "Markdown fence" in check.result(fenced).reason


def trial_of(*steps, **options):
    return EvalSuite("s", [EvalCase("c", steps, **options)]).run(str).trials[0]


def test_a_required_check_outweighs_the_threshold():
    assert trial_of("a", YES.weighted(9), NO, threshold=0.5).passed
    for check in (NO.required(), ~YES.required(), NO.required().weighted(2).in_last_turn()):
        assert not trial_of("a", YES.weighted(9), check, threshold=0.5).passed


def test_a_check_on_the_last_turn_says_which_that_is():
    first, second = trial_of("a", YES.in_last_turn(), "b", YES.in_last_turn()).checks
    assert (first.passed, second.passed) == (True, False)
    assert second.description == 'in turn 2, some reply contains "a"'
    assert outcome(~YES.in_last_turn(), run_of("b")) is None


def test_a_judgement_and_what_a_check_needs_go_through_wrappers():
    judged = EvalCheck.judge(lambda rubric, text: text == "a", "Is it a?", replies="each")
    check = ~EvalCheck.any_of(NO, judged)
    result = check.result(run_of("a", "b"))
    assert result.passed
    assert (result.judgement.text, result.judgement.accepted) == ("b", False)
    assert "json_repair" in libraries_of(check)
    assert runs_own_code(check)
    assert not runs_own_code(EvalCheck.any_of(YES, NO))
    assert EvalCheck.any_of(YES, ~EvalCheck.answer_equals()).needs_reference


PLUGIN = """
from agentic_test import Check, EvalCheck, Finding

class Keys(Check):
    key = "answer_has"
    required: list[str]
    description = property(lambda self: "it has the words")

    def examine(self, run):
        return Finding(all(word in run.answer for word in self.required), "seen")

def reply(message): return message
def judge(rubric, text): return rubric in text
def short(run): return None if len(run.answer) < 3 else "it is long"
heavy = EvalCheck.contains("a").weighted(2)
"""


@pytest.mark.parametrize(
    ("expect", "code"),
    [
        ({"any_of": [{"python": "words:short"}, {"answer_has": ["abc"]}]}, 0),
        ({"any_of": [{"python": "words:short"}, {"judged_by": "z"}]}, 1),
        ({"not": {"judge": "z", "python": "words:short", "answer_has": ["z"]}}, 0),
        ({"not": {"python": "words:heavy"}}, 1),
        ({"any_of": [{"python": "words:heavy"}, {"contains": "z"}]}, 2),
    ],
)
def test_plugins_functions_and_judges_nest(expect, code):
    settings = 'agent = "words:reply"\njudge = "words:judge"\nplugins = ["words"]'
    write("pyproject.toml", f"[tool.agentic-test]\n{settings}\n")
    write("words.py", PLUGIN)
    test = {"name": "t", "message": "abc", "expect": expect}
    write("evals/t.yaml", json.dumps({"tests": [test]}))
    done = command("run", "--mode", "live")
    assert done.returncode == code, done.stdout + done.stderr


MAILER = """
import os, re
import httpx

def hide(text): return re.sub(r"[a-z]+@example.com", "[EMAIL]", text)

def reply(message):
    asked = {"model": "m", "messages": [{"role": "user", "content": message}]}
    answer = httpx.post(os.environ["MODEL_URL"] + "/v1/chat/completions", json=asked).json()
    return answer["choices"][0]["message"]["content"]
"""


def test_a_take_keeps_the_live_verdicts_on_a_redacted_text_inside_any_of(server, monkeypatch):
    monkeypatch.setenv("MODEL_URL", server.url)
    server.answer = lambda _: "Write to ann@example.com."
    settings = 'agent = "mailer:reply"\nredact = "mailer:hide"'
    write("pyproject.toml", f"[tool.agentic-test]\n{settings}\n")
    write("mailer.py", MAILER)
    tests = []
    for address in ("ann@example.com", "bob@example.com"):
        either = {"any_of": [{"contains": "zebra"}, {"contains": address}]}
        for expect in (either, {"not": either}):
            tests.append({"name": f"t{len(tests)}", "message": "Who?", "expect": expect})
    write("evals/t.yaml", json.dumps({"tests": tests}))
    for mode in ("record", "replay"):
        cases = json.loads(command("run", "--mode", mode).stdout)["cases"]
        outcomes = [case["attempts"][0]["outcome"] for case in cases]
        assert outcomes == ["passed", "failed", "failed", "passed"], mode
    takes = [path.read_text() for path in Path("cassettes").rglob("take-1.json")]
    assert len(takes) == 4
    assert all("[EMAIL]" in take and "ann@" not in take for take in takes)
