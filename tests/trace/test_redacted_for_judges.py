"""Checks read a production trace as it is. It is redacted on its way out."""

import json

import pytest
from support.command import write

from agentic_test import EvalCheck, Judge, load_traces, require

KEY = "sk-proj-Ab3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6kL9n"
# Only the name of the tool's argument shows that it is a secret.
TOKEN = "k3y0a1b2c3d4e5f6"
SAID = f"Jane has {KEY} and {TOKEN} at pg://ann:hunter@db."


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write("pyproject.toml", '[tool.agentic-test]\nredact = "no_jane:hide"')
    write("no_jane.py", 'def hide(text): return text.replace("Jane", "<NAME>")')
    function = {"name": "log_in", "arguments": json.dumps({"api_key": TOKEN})}
    messages = [
        {"role": "user", "content": SAID},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": SAID},
        {"role": "assistant", "content": SAID},
    ]
    write("log.jsonl", json.dumps(messages))
    return load_traces("log.jsonl")


def leaked(text):
    return [secret for secret in (KEY, TOKEN, "hunter", "Jane") if secret in str(text)]


def test_a_check_sees_the_secret_and_its_message_does_not(traces):
    require(traces, EvalCheck.answer_contains(SAID))
    with pytest.raises(AssertionError, match="REDACTED") as caught:
        require(traces, ~EvalCheck.answer_contains(KEY), EvalCheck.answer_contains("other"))
    assert not leaked(caught.value)


@pytest.mark.parametrize("is_model", [False, True])
@pytest.mark.parametrize(
    "check",
    [
        lambda judge: EvalCheck.judged_by(judge, "Polite?"),
        lambda judge: EvalCheck.judged_by(judge, "Polite?", sees="trace"),
        lambda judge: EvalCheck.judged_by(judge, "Polite?", sees="conversation"),
        EvalCheck.relevant,
        EvalCheck.faithful,
    ],
)
def test_a_judge_sees_no_secret(check, is_model, traces):
    seen = []

    def judge(*texts):
        seen.append(texts)
        sentences = [{"number": 1, "verdict": "supported"}]
        return not is_model or json.dumps({"passed": True, "sentences": sentences})

    require(traces, check(Judge(judge) if is_model else judge))
    assert "REDACTED" in str(seen) and not leaked(seen)
