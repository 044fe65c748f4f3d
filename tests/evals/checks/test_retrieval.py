"""The judged checks on what an agent retrieved."""

import json

import openai
import pytest

from agentic_test import (
    EvalCase,
    EvalCheck,
    EvalSuite,
    FakeChatModel,
    FakeReply,
    Judge,
    capture,
    require,
)

pytestmark = pytest.mark.usefixtures("keys")
QUESTION = "How long do refunds take?"
DOCUMENTS = ["All refunds take five days.", "We ship to Norway."]
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


def talk(messages, result=None):
    """One turn. With a result, the model searches first."""
    create = openai.OpenAI().chat.completions.create
    if result is not None:
        asked = create(model="m", messages=messages, tools=TOOLS).choices[0].message
        messages.append(asked.model_dump(exclude_none=True))
        call = asked.tool_calls[0].id
        messages.append({"role": "tool", "tool_call_id": call, "content": json.dumps(result)})
    reply = create(model="m", messages=messages, tools=TOOLS).choices[0].message.content
    messages.append({"role": "assistant", "content": reply})
    return reply


def result_of(check, result=None, system="Be kind.", reference=None, verdicts=()):
    def agent(message):
        said = [{"role": "system", "content": system}, {"role": "user", "content": message}]
        return talk(said, result)

    case = EvalCase.text("c", QUESTION, [check], reference=reference)
    replies = [FakeReply.tool_call("search")] * (result is not None) + ["Soon."]
    with FakeChatModel([*replies, *verdicts]):
        (trial,) = EvalSuite("s", [case]).run(agent).trials
    assert not trial.traceback
    return trial.checks[0]


def mentions_refunds(rubric, text):
    return "refunds" in text


def holds_the_fact(rubric, text):
    return rubric.splitlines()[2] in text


@pytest.mark.parametrize(
    ("result", "options", "value"),
    [
        (DOCUMENTS, {}, 0.5),
        (DOCUMENTS[:1] * 3 + DOCUMENTS, {}, 0.5),
        ({"query": "refunds", "hits": [{"text": text} for text in DOCUMENTS]}, {}, 0.5),
        ({"text": DOCUMENTS[0], "tags": ["a", "b"]}, {}, 1),
        (f"Nothing found for {QUESTION}", {}, 0),
        ({"query": QUESTION, "hits": []}, {}, None),
        ({"error": "refunds are down"}, {}, None),
        (DOCUMENTS, {"tool": "serch"}, None),
        (None, {}, None),
    ],
)
def test_the_share_of_relevant_passages(result, options, value):
    found = result_of(EvalCheck.evidence_relevant(mentions_refunds, **options), result, "refunds")
    assert (found.metric, found.value, found.passed) == ("evidence_relevant", value, value == 1)
    assert found.undecided == ("no evidence" if value is None else None)


def test_the_prompt_is_evidence_only_if_the_check_says_so():
    def value(fact, **options):
        check = EvalCheck.evidence_has_reference(holds_the_fact, **options)
        return result_of(check, system=DOCUMENTS[0], reference=fact).value

    assert value(DOCUMENTS[0]) is None
    assert value(DOCUMENTS[0], in_prompt=True) == 1
    assert value(QUESTION, in_prompt=True) == 0


def test_only_the_last_turn_of_a_trace_is_graded_for_relevance():
    with FakeChatModel([FakeReply.tool_call("search"), "Yes."] * 2), capture() as trace:
        talk(said := [{"role": "user", "content": "Norway?"}], DOCUMENTS[1:])
        talk([*said, {"role": "user", "content": QUESTION}], DOCUMENTS[:1])
    require(trace, EvalCheck.evidence_relevant(mentions_refunds))


@pytest.mark.parametrize(
    ("make", "name", "verdicts", "value"),
    [
        (EvalCheck.evidence_relevant, "passages", ["relevant", "irrelevant"], 0.5),
        (EvalCheck.evidence_relevant, "passages", ["relevant"], None),
        (EvalCheck.evidence_has_reference, "sentences", ["no_fact", "found", "missing"], 0.5),
        (EvalCheck.evidence_has_reference, "sentences", ["no_fact"] * 3, None),
    ],
)
def test_a_model_grades_each_item(make, name, verdicts, value):
    entries = [{"number": n, "verdict": verdict} for n, verdict in enumerate(verdicts, 1)]
    replies = [json.dumps({name: entries})] * (2 if len(verdicts) == 1 else 1)
    reference = "Hello. Five days. It is free."
    found = result_of(make(Judge("openai:m")), DOCUMENTS, reference=reference, verdicts=replies)
    assert (found.value, found.passed) == (value, False)
    assert found.undecided != "error"
