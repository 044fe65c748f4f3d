"""Metrics, weights and thresholds, and the checks that read their evidence from the trace."""

import itertools
import json
import re

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.agents import FRAMEWORKS, by_hand, script
from support.calls import say
from support.command import command, echo_project, report, write
from support.loopback import as_json, ask, messages_of

from agentic_test import (
    AgentRun,
    EvalCase,
    EvalCheck,
    EvalSuite,
    FakeChatModel,
    FakeReply,
    Judge,
    capture,
    require,
)
from agentic_test.evals.checks.metrics import _holds_id
from agentic_test.evals.checks.trajectory import _most_in_any_order, _most_in_order

pytestmark = pytest.mark.usefixtures("keys")
YES, NO = EvalCheck.answer_contains("a"), EvalCheck.answer_contains("z")
UNKNOWN = EvalCheck.max_steps(9)  # No model call is seen.


def trial_of(*checks, agent=str, message="a", **options):
    return EvalSuite("s", [EvalCase.text("c", message, checks, **options)]).run(agent).trials[0]


def metric(value, **options):
    return EvalCheck.metric("m", lambda run: value, **options)


@pytest.mark.parametrize(
    ("checks", "threshold", "passes", "credit"),
    [
        ([YES, NO], None, False, 0.5),
        ([YES, NO], 0.5, True, 0.5),
        ([YES.weighted(3), NO], 0.75, True, 0.75),
        ([YES, NO.weighted(3)], 0.5, False, 0.25),
        ([YES, NO.weighted(0), UNKNOWN.weighted(0)], None, True, 1),
        ([~YES.weighted(3), YES], 0.5, False, 0.25),
        ([YES, UNKNOWN], 0.6, False, 0.5),
        ([YES, ~UNKNOWN], 0.6, False, 0.5),
        ([YES, UNKNOWN], 0.5, True, 0.5),
        ([YES, metric(7)], 0.5, False, 0.5),
        ([YES, EvalCheck.judged_by(lambda *_: 1 / 0, "Right?")], 0.5, False, 0.5),
        ([YES, metric(0.4)], 0.7, True, 0.7),
        ([metric(0.4, at_least=0.4)], None, True, 0.4),
        ([metric(0.4, at_least=0.5)], None, False, 0.4),
        *[([metric(bad, at_least=0)], None, False, 0) for bad in (1.5, "1", None, float("nan"))],
    ],
)
def test_credit(checks, threshold, passes, credit):
    trial = trial_of(*checks, threshold=threshold)
    assert (trial.passed, trial.credit) == (passes, pytest.approx(credit))
    assert bool(trial.reasons) != passes


def test_an_agent_that_raises_fails_whatever_the_threshold():
    trial = trial_of(EvalCheck.custom("c", lambda _: None), agent=lambda _: 1 / 0, threshold=0.1)
    assert trial.outcome == "failed"


def test_a_metric_has_the_mean_and_the_interval_of_its_cases():
    values = [0.2, 0.5, 0.4, 0.7, 0.6]
    check = EvalCheck.metric("m", lambda run: float(run.answer), 0)
    cases = [EvalCase.text(str(text), str(text), [check]) for text in (*values, "broken")]
    result = EvalSuite("s", cases).run(str, repeat=2)
    summary = result.metrics["m"]
    assert (summary.mean, summary.count, summary.missing) == (pytest.approx(0.48), 10, 2)
    assert summary.interval == pytest.approx((0.22, 0.75), abs=0.005)
    assert "| m | 0.48 (2 missing) |" in result.to_markdown()


@pytest.mark.parametrize(("weight", "code"), [(1, 1), (0, 0)])
def test_eval_files_have_scores_and_compare_tests_them(weight, code):
    expect = {
        "metric": {"function": "bot:size", "at_least": 0, "weight": weight},
        "python": ["bot:is_short", "bot:CHECK"],
        "contains": {"text": "z", "weight": 0.5},
    }
    tests = [
        {"name": f"c{n}", "message": "a", "threshold": 0.5, "expect": expect} for n in range(8)
    ]
    same = {"name": "same", "message": "a", "expect": {"contains": "a"}}
    source = """
import os
from agentic_test import EvalCheck
reply, CHECK = str, EvalCheck.answer_contains("a")
def size(run): return float(os.environ["SIZE"])
def is_short(run): return None if len(run.answer) < 9 else "it is long"
"""
    echo_project([*tests, same], source)
    for size in ("0.9", "0.6"):
        assert report("run", SIZE=size)["metrics"]["size"]["mean"] == pytest.approx(float(size))
    done = command("compare", "previous", "latest", "--fail-on-regression")
    assert done.returncode == code and "-0.30, p = 0.008: worse" in done.stdout
    assert done.stdout.index("Totals") < done.stdout.index("size 0.90 -> 0.60")
    assert "› same" not in done.stdout and "1 case did not change" in done.stdout


def reading_judge(request):
    """A judge's reply: a sentence is supported if its words are in the evidence."""
    evidence, _, answer = messages_of(request)[-1].text.partition("<answer_sentences>")
    entries = []
    for number, sentence in re.findall(r"^(\d+)\. (.*)", answer, re.M):
        verdict = "supported" if sentence.rstrip(".") in evidence else "unsupported"
        entries.append(
            {"number": int(number), "verdict": "no_claim" if "?" in sentence else verdict}
        )
    return json.dumps({"sentences": entries})


def search(query: str):
    return [{"id": "doc-1", "text": "Returns take 30 days", "rank": 2}, {"id": 17, "text": "x"}]


def answering(text):
    def answer(request):
        if request.body.fields["model"] == "judge":
            return reading_judge(request)
        return text if messages_of(request)[-1].results else ask("search", query="returns")

    return answer


@pytest.mark.parametrize("make", [by_hand, *FRAMEWORKS])
def test_faithful_lists_the_claims_that_the_evidence_lacks(make, server):
    server.answer = answering("Returns take 30 days. Shipping is free.\n- Anything else?")
    trial = trial_of(EvalCheck.faithful("openai:judge"), agent=make(search))
    assert (trial.outcome, trial.metrics, trial.steps) == ("failed", {"faithful": 0.5}, 2)
    assert trial.reasons[0].endswith('1 of 2 are unsupported: "Shipping is free."')


def test_the_evidence_is_only_what_the_answering_model_was_given(server):
    def agent(message):
        client, found = openai.OpenAI(), "Returns take 30 days. Shipping is free."
        client.responses.create(model="m", input=f"Is this relevant? {found}")
        history = [{"role": "assistant", "content": "Shipping is free"}]
        asked = [*history, {"role": "user", "content": found[:21]}]
        answer = client.responses.create(model="answers", input=asked).output_text
        client.responses.create(model="m", input=f"Is this safe? {answer}")
        return answer

    def judge(rubric, text):
        evidence, _, claim = text.partition("<claim>")
        return claim.split("\n")[1].rstrip(".") in evidence

    answer = "Returns take 30 days. Shipping is free."
    server.answer = lambda request: answer if b"answers" in request.data else "OK"
    shown = []
    sees = EvalCheck.judged_by(lambda r, text: shown.append(text) or True, "Right?", sees="trace")
    assert trial_of(EvalCheck.faithful(judge), sees, agent=agent).metrics == {"faithful": 0.5}
    assert (shown[0].count("30 days"), shown[0].count("Shipping")) == (2, 1)


@pytest.mark.parametrize(
    "reply",
    [
        '{"sentences": [{"number": 1, "verdict": "supported"}]}',
        '{"sentences": [{"number": 1, "verdict": "supported"}, {"number": 2, "verdict": "supp',
        '{"passed": true}',
    ],
)
def test_a_judge_that_skips_a_claim_is_an_error(reply, server):
    server.answer = lambda _: "One. Two."
    check = EvalCheck.faithful(Judge(lambda system, user: reply), at_least=0)
    assert trial_of(check, agent=lambda message: say(server, message)).outcome == "error"


def test_a_judge_is_shown_the_reference_and_the_question():
    def judge(rubric, text):
        return "Oslo" in rubric or "Capital?" in rubric

    checks = EvalCheck.matches_reference(judge), EvalCheck.relevant(judge)
    for reference, value in (("Oslo", 1), ("Rome", 0), (None, None)):
        trial = trial_of(*checks, message="Capital?", reference=reference)
        assert trial.metrics == {"matches_reference": value, "relevant": 1}


@pytest.mark.parametrize(
    ("answer", "expected", "holds"),
    [
        (" a\n", "a", True),
        ("A", "a", False),
        ("7", "007", False),
        ("7.0", 7, True),
        ({"b": 1, "a": [2]}, '{"a": [2], "b": 1}', True),
        ({"a": 1}, {"a": True}, False),
    ],
)
def test_answer_equals(answer, expected, holds):
    assert trial_of(EvalCheck.answer_equals(expected), agent=lambda _: answer).passed == holds
    assert (
        trial_of(EvalCheck.answer_equals(), agent=lambda _: answer, reference=expected).passed
        == holds
    )


def test_similar_takes_each_kind_of_embedder_and_replays(server):
    vectors = {"a": [3, 4], "b": [4, 3]}
    server.answer = lambda request: as_json(
        {"data": [{"embedding": vectors[text]} for text in request.body.value["input"]]}
    )
    for embedder in (
        lambda text: vectors[text],
        lambda texts: [*map(vectors.get, texts)],
        "openai:e",
    ):
        suite = EvalSuite(
            "s", [EvalCase.text("c", "a", [EvalCheck.similar(embedder, 0.97)], reference="b")]
        )
        for mode in ("record", "replay"):
            (trial,) = suite.run(str, cassettes="takes", mode=mode).trials
            assert (trial.outcome, trial.metrics) == ("failed", {"similar": pytest.approx(0.96)})
    assert len(server.requests) == 1
    assert trial_of(EvalCheck.similar(lambda text: [0, 0], 0), reference="b").outcome == "failed"


@pytest.mark.parametrize(
    ("ids", "tool", "recall"),
    [
        (["doc-1", 17], None, 1),
        ("doc-1, doc-9", "search", 0.5),
        (["doc", "2", "1", "30"], None, 0),
        (["doc-1"], "other", 0),
    ],
)
def test_retrieved(ids, tool, recall, server):
    server.answer = answering("doc-9")
    trial = trial_of(EvalCheck.retrieved(ids, tool), agent=FRAMEWORKS[0](search), message="doc-9")
    assert trial.metrics == {"retrieved": recall}


@pytest.mark.parametrize(
    ("result", "id", "found"),
    [
        ([{"id": 9, "user_id": 3}], "3", False),
        ([{"productId": 3}], "3", True),
        ("Found 3 documents: [id=8]", "3", False),
        ("Found 3 documents: [id=8]", "8", True),
        ([3, 4], "3", True),
        ("Error: doc-7 not found", "doc-7", False),
        ({"error": "not found", "id": "doc-7"}, "doc-7", False),
    ],
)
def test_what_counts_as_an_id(result, id, found):
    assert _holds_id(result, id) == found


def test_retrieved_reads_the_prompt_of_an_agent_without_tools(server):
    agent = lambda message: say(server, f"[doc-10] Text. Question: {message}")  # noqa: E731
    check = EvalCheck.retrieved(["doc-10", "doc-1", "doc-2"])
    assert trial_of(check, agent=agent, message="doc-2").metrics == {"retrieved": 1 / 3}


def trace_of(*calls, tools=()):
    replies = [FakeReply.tool_call(name, arguments) for name, arguments in calls]
    with FakeChatModel([*replies, "Done."]), capture() as trace:
        for _ in range(len(calls) + 1):
            client = openai.OpenAI()
            client.responses.create(model="m", input="a", tools=list(tools))
    return trace


def value_of(check, trace):
    return check.result(AgentRun(trace)).value


FIND, PAY = ("find", {"q": "a", "page": {"n": 1, "at": "now"}}), ("pay", {"sum": 9.99, "ok": True})


@pytest.mark.parametrize(
    ("calls", "options", "value"),
    [
        ([FIND, PAY], {}, 1),
        (["find", {"name": "pay", "args": PAY[1]}], {}, 1),
        ([PAY, FIND], {}, 0.5),
        ([PAY, FIND], {"order": "any_order"}, 1),
        ([PAY], {}, 0.5),
        ([PAY], {"order": "in_order"}, 1),
        ([PAY, PAY], {"order": "any_order"}, 0.5),
        ([], {}, 0),
        ([["search", "find"], {"any_of": ["refund", PAY]}], {}, 1),
        ([("find", {"page": {"n": 1}}), "pay"], {}, 0.5),
        ([("find", {"page": {"n": 1}}), "pay"], {"arguments": "subset"}, 1),
        ([("find", {"q": "b"}), "pay"], {"arguments": "ignore"}, 1),
        ([("find", {"q": "a", "page": {"n": 1}}), "pay"], {"ignore": "page.at"}, 1),
        ([("find", {"q": "a", "page": {"n": 1}}), "pay"], {"ignore": ["$..at"]}, 1),
        (["find", ("pay", {"sum": 10, "ok": True})], {"tolerance": 0.01}, 1),
        (["find", ("pay", {"sum": 10, "ok": True})], {"tolerance": 0.001}, 0.5),
        (["find", ("pay", {"sum": 9.99, "ok": 1})], {"tolerance": 0.5}, 0.5),
    ],
)
def test_trajectory(calls, options, value):
    assert value_of(EvalCheck.trajectory(calls, **options), trace_of(FIND, PAY)) == value


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), max_size=4))
def test_the_matchings_are_the_largest(fits):
    def largest(arrangements):
        return max(
            size
            for size in range(len(fits) + 1)
            for wanted in itertools.combinations(range(len(fits)), size)
            for made in arrangements(range(4), size)
            if all(fits[w][m] for w, m in zip(wanted, made, strict=True))
        )

    arguments = (lambda w, m: fits[w][m]), len(fits), 4
    assert len(_most_in_order(*arguments)) == largest(itertools.combinations)
    assert len(_most_in_any_order(*arguments)) == largest(itertools.permutations)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (("pay", {"sum": 1}), None),
        (("pay", {"sum": "1"}), r"at \$.sum: '1' is not of type 'number'"),
        (("pay", {}), "'sum' is a required property"),
        (("steal", {}), "no such tool"),
    ],
)
def test_valid_tool_arguments(call, problem):
    schema = {"type": "object", "properties": {"sum": {"type": "number"}}, "required": ["sum"]}
    trace = trace_of(call, tools=[{"type": "function", "name": "pay", "parameters": schema}])
    if problem is None:
        return require(trace, EvalCheck.valid_tool_arguments())
    with pytest.raises(AssertionError, match=problem):
        require(trace, EvalCheck.valid_tool_arguments())


def test_geminis_own_form_of_a_schema_is_understood(server):
    from google import genai

    def pay(amount: float, note: str | None = None):
        """Pay."""

    config = {"tools": [pay], "automatic_function_calling": {"disable": True}}
    for arguments, holds in (({"amount": 1, "note": None}, True), ({"amount": "x"}, False)):
        server.answer = script([ask("pay", **arguments)])
        with genai.Client() as client, capture() as trace:
            client.models.generate_content(model="m", contents="a", config=config)
        check = EvalCheck.valid_tool_arguments()
        require(trace, check if holds else ~check)


def test_no_repeated_calls():
    again = ("find", {"page": {"at": "now", "n": 1}, "q": "a"})
    require(trace_of(FIND, ("find", {"q": "b"})), EvalCheck.no_repeated_calls())
    require(trace_of(FIND, again), EvalCheck.no_repeated_calls(allow="f*"))
    with pytest.raises(AssertionError, match="was called 2 times"):
        require(trace_of(FIND, PAY, again), EvalCheck.no_repeated_calls())


def test_each_check_has_a_form_in_eval_files(server):
    expect = {
        "faithful": True,
        "relevant": {"judge": "bot:agree"},
        "matches_reference": {"judge": "bot:agree", "weight": 2},
        "answer_equals": True,
        "similar": 0.9,
        "retrieved": {"ids": "{{ids}}", "tool": "search"},
        "trajectory": "{{calls}}",
        "valid_tool_arguments": True,
        "no_repeated_calls": True,
        "judge": {"rubric": "Right?", "sees": "trace", "judge": "bot:agree"},
    }
    source = """
from support.agents import with_pydantic_ai
def search(query: str): return [{"id": "doc-1", "text": "Returns take 30 days"}]
reply, agree, embed = with_pydantic_ai(search), lambda rubric, text: True, lambda text: [1, 2]
"""
    settings = 'judge = "openai:judge"\nembedder = "bot:embed"'
    echo_project([{"dataset": "a.csv", "expect": expect}], source, settings)
    calls = '"[{""name"": ""search"", ""arguments"": {""query"": ""returns""}}]"'
    write("evals/a.csv", f"input,target,ids,calls\nReturns?,Returns take 30 days.,doc-1,{calls}")
    server.answer = answering("Returns take 30 days.")
    for variables in ({}, {"CI": "1"}):
        checks = report("run", **variables)["cases"][0]["attempts"][0]["checks"]
        assert [check["passed"] for check in checks] == [True] * len(expect)
    assert len(server.requests) == 3


@given(
    st.lists(st.sampled_from("abc"), min_size=1, max_size=5),
    st.lists(st.sampled_from("abc"), min_size=1, max_size=5),
)
def test_the_calls_in_order_are_those_that_pydantic_evals_counts(expected, made):
    from pydantic_evals.evaluators.agentic import _longest_common_subsequence_length

    found = _most_in_order(lambda w, m: expected[w] == made[m], len(expected), len(made))
    assert len(found) == _longest_common_subsequence_length(made, expected)


@pytest.mark.parametrize(
    ("limit", "words"),
    [(0.995, "at least 99.5%"), (0.001, "at least 0.1%"), (0.875, "at least 88%"), (1, "all")],
)
def test_a_limit_never_reads_as_all_or_none_unless_it_is(limit, words):
    assert EvalCheck.retrieved("a", at_least=limit).description.startswith(f"{words} of ")
