"""The short cuts that make a large export load faster change nothing that is read."""

import json

import pytest

from agentic_test import load_traces
from agentic_test.errors import InputError
from agentic_test.trace.importers import spans

QUESTION = {"role": "user", "content": "Where is order 7?"}
ASK = {"role": "assistant", "tool_calls": [{"id": "c", "name": "find", "arguments": {"n": 1}}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "lost"}
ANSWER = {"role": "assistant", "content": "It is lost."}


def span(number, sent, reply, trace="t", more=None):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(sent),
        "gen_ai.output.messages": json.dumps([reply]),
    } | (more or {})
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    one = {"traceId": trace, "spanId": str(number), "startTimeUnixNano": number}
    return json.dumps(
        {"resourceSpans": [{"scopeSpans": [{"spans": [one | {"attributes": pairs}]}]}]}
    )


@pytest.fixture
def load(tmp_path):
    def load(*lines):
        (path := tmp_path / "export.jsonl").write_text("\n".join(lines))
        return load_traces(path)

    return load


def test_a_history_that_is_sent_again_is_read_once_in_its_trace(load, monkeypatch):
    read, read_message = [], spans.read_message
    monkeypatch.setattr(spans, "read_message", lambda one: read.append(one) or read_message(one))
    load(span(1, [QUESTION], ASK), span(2, [QUESTION, ASK, RESULT], ANSWER))
    assert read.count(QUESTION) == 1


def test_messages_that_only_python_takes_for_equal_stay_apart(load):
    other = json.loads(json.dumps(ASK).replace("1", "true"))
    (trace,) = load(span(1, [QUESTION, ASK], ANSWER), span(2, [QUESTION, other], ANSWER))
    assert [call.messages[1].asks[0].arguments_text for call in trace.calls] == [
        '{"n":1}',
        '{"n":true}',
    ]


def test_a_result_that_failed_in_one_request_is_not_marked_in_another(load):
    failure = {"messages": [{"content": [{"tool_use_id": "c", "is_error": True}]}]}
    (trace,) = load(
        span(1, [QUESTION, ASK, RESULT], ANSWER),
        span(2, [QUESTION, ASK, RESULT], ANSWER, more={"input.value": json.dumps(failure)}),
    )
    assert [call.messages[-1].results[0].is_error for call in trace.calls] == [False, True]


@pytest.mark.parametrize(
    "odd",
    [
        '{"resourceSpans": [], "n": NaN}',
        r'{"resourceSpans": [], "text": "\ud800"}',
        '{"resourceSpans":\n[]}',
        "{} {}",
    ],
)
def test_lines_after_one_that_is_not_strict_json_are_read_and_counted(load, odd):
    lines = [span(1, [QUESTION], ANSWER), odd, span(2, [QUESTION], ANSWER, trace="u")]
    assert len(load(*lines)) == 2
    cut_line = 4 + odd.count("\n")
    with pytest.raises(InputError, match=f"export.jsonl:{cut_line}: this is not JSON"):
        load(*lines, '{"resourceSpans": [')
