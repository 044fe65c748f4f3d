import itertools
import json
import re
from pathlib import Path

import anthropic
import openai
import pytest
import record_helpdesk
from google import genai
from support.calls import say
from support.command import ROOT, command, write
from support.environment import DUMMY_KEYS
from support.loopback import Loopback, as_json, ask, messages_of

from agentic_test import use_cassette
from agentic_test.dialects.routing import DIALECTS

HELPDESK = [ROOT / "examples/helpdesk/tests/cassettes"]


def drift(*arguments, code=0, **variables):
    done = command("drift", *arguments, "--json", "drift.json", **variables)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(Path("drift.json").read_text()) if code < 2 else done.stderr


def findings(result):
    return {(one["kind"], one["text"]) for one in result["findings"]}


def keys_in(request):
    return {
        key
        for key in DUMMY_KEYS.values()
        if key in " ".join(request.headers.values()) and len(key) > 9
    }


def record(server, *questions, **fields):
    for question in questions:
        with use_cassette(f"cassettes/{question}.json"):
            say(server, question, **{"model": "gpt-4o"} | fields)
    server.requests.clear()


def test_three_planted_changes_are_all_that_is_reported(server):
    def model(request):
        said = record_helpdesk.answer(request)
        planted = {
            "refund": "I cannot refund that.",
            "get_order": ask("get_order", "1", order="1043"),
            "escalate": ask("close_ticket", "2"),
        }
        return planted.get(getattr(said, "name", ""), said)

    server.answer = record_helpdesk.answer
    steps = drift(*HELPDESK)["counts"]["same"]
    server.answer = model
    result = drift(*HELPDESK, "--model", "gpt-5", "--fail-on", "action", code=1)
    assert result["counts"] == {
        "same": steps - 3,
        "arguments": 1,
        "action": 2,
        "text": 0,
        "error": 0,
    }
    assert findings(result) == {
        ("action", "`refund` is no longer called"),
        ("action", "`escalate` is no longer called"),
        ("action", "`close_ticket` is now called"),
        ("arguments", "`get_order` gets another `order`"),
    }
    assert server.requests[-1].body.value["model"] == "gpt-5"
    assert result["before"]["inputTokens"] == result["after"]["inputTokens"] == 10 * steps


def test_a_model_that_only_rewords_takes_no_other_action(server):
    def model(request):
        said = record_helpdesk.answer(request)
        return f"Well. {said}" if isinstance(said, str) else said

    server.answer = model
    counts = drift(*HELPDESK, "--fail-on", "arguments")["counts"]
    assert counts["text"] and counts["action"] == counts["arguments"] == counts["error"] == 0


def test_the_judge_splits_the_texts(server):
    record(server, "a", "b")
    write("pyproject.toml", '[tool.agentic-test]\njudge = "judges:judge"')
    write("judges.py", "def judge(rubric, text): return text == 'Fine.'")
    server.answer = lambda request: "Fine." if messages_of(request)[0].text == "a" else "No."
    result = drift("--judge", "cassettes", "--fail-on", "meaning", code=1)
    assert result["meaning"] == {"same": 1, "changed": 1, "unknown": 0}


def test_a_models_own_noise_is_told_from_the_change(server):
    record(server, "noisy", "changed")
    turns = itertools.count()

    def model(request):
        question = messages_of(request)[0].text
        if question == "noisy":
            return ask("search") if next(turns) % 2 else "You said: noisy"
        return ask("refund") if request.body.value["model"] == "new" else "You said: changed"

    server.answer = model
    result = drift("--model", "new", "--repeats", "4")
    assert (result["counts"]["action"], result["noise"]["action"]) == (2, 1)
    assert findings(result) == {("action", "`refund` is now called")}
    assert len(server.requests) == 16
    drift("cassettes/noisy.json", "--model", "new", "--repeats", "4", "--fail-on", "action")


def test_the_destination_is_never_guessed(server, monkeypatch):
    record(server, "a")
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert "stores no host" in drift("--model", "gpt-5", code=2)
    assert "not that of anthropic" in drift("--model", "anthropic:claude", code=2)
    with Loopback() as other:
        write("pyproject.toml", f'[tool.agentic-test.upstreams]\nopenai = "{other.url}/up/v1"')
        drift()
        for end in ("", "/v1/", "/gateway/openai"):
            drift("--base-url", other.url + end, "--header", "X-Team: a")
        drift(
            "--model",
            "groq:llama",
            GROQ_BASE_URL=other.url,
            GROQ_API_KEY="for-groq",
            OPENAI_API_KEY="x",
        )
    starts = [request.parts.path.removesuffix("/chat/completions") for request in other.requests]
    assert starts == ["/up/v1", "/v1", "/v1", "/gateway/openai", "/openai/v1"]
    assert other.requests[1].headers["x-team"] == "a"
    assert other.requests[-1].headers["authorization"] == "Bearer for-groq"
    assert not server.requests


def test_ci_and_replay_spend_nothing(server):
    record(server, "a")
    assert "CI is set" in drift("--base-url", "https://models.invalid/v1", code=2, CI="true")
    assert "mode is replay" in drift(code=2, AGENTIC_MODE="replay")
    assert not server.requests


def test_cost_limits_and_samples(server):
    record(server, *"abcdef")
    assert "nothing was sent" in drift("--max-cost", "0.00001", code=2)
    assert "cannot be kept" in drift("--max-cost", "1", "--model", "unknown", code=2)
    assert not server.requests
    assert len(drift("--sample", "2")["steps"]) == len(server.requests) == 2
    assert command("drift").stdout.startswith("Estimated cost: $0.000")
    usage = {"prompt_tokens": 10**6, "completion_tokens": 1}
    server.answer = lambda _: as_json({"choices": [{"message": {"content": "a"}}], "usage": usage})
    result = drift("--max-cost", "1", "--concurrency", "1", code=1)
    assert len(result["steps"]) == 1 and "the limit is $1" in result["stopped"]


def test_a_rate_limit_is_waited_out_and_an_error_fails_the_gate(server):
    record(server, "a", "b")
    echo, limited = server.answer, iter([True, True])
    server.answer = lambda r: as_json({}, 429, retry_after_ms="5") if next(limited, 0) else echo(r)
    assert drift("--fail-on", "text")["counts"]["same"] == 2
    server.answer = lambda r: as_json({}, 400) if messages_of(r)[0].text == "a" else echo(r)
    assert drift("--fail-on", "action", code=1)["counts"]["error"] == 1


def test_a_key_that_the_provider_repeats_is_not_shown(server):
    record(server, "a")
    secret = "gateway-0123456789-secret"
    server.answer = lambda request: as_json({"error": {"message": f"bad {secret}"}}, 401)
    done = command("drift", "--header", f"X-Gate: {secret}", "--json", "drift.json")
    assert done.returncode == 1 and "refused the key" in done.stdout
    assert secret not in done.stdout + done.stderr + Path("drift.json").read_text()


@pytest.mark.slow
def test_each_api_is_asked_as_its_sdk_asks_without_state_or_the_providers_tools(server, keys):
    own = {"name": "get_order", "input_schema": {"type": "object"}}
    with use_cassette("c.json", redact=lambda text: re.sub(r"\w+@\w+", "<EMAIL>", text)):
        remote = {"type": "mcp", "server_label": "mail", "server_url": server.url}
        first = openai.OpenAI().responses.create(model="m", input="ann@shop", tools=[remote])
        openai.OpenAI().responses.create(model="m", input="b", previous_response_id=first.id)
        tools = [own, {"type": "web_search_20250305", "name": "web_search"}]
        messages = [{"role": "user", "content": "c"}]
        list(
            anthropic.Anthropic().messages.create(
                model="m", max_tokens=9, messages=messages, tools=tools, stream=True
            )
        )
        client = genai.Client()
        client.models.generate_content(
            model="m", contents="d", config={"tools": [{"google_search": {}}]}
        )
    before, sent = Path("c.json").read_bytes(), server.requests[:]
    server.requests.clear()
    result = drift("--model", "new", "--concurrency", "1")
    assert [step["kind"] for step in result["steps"]] == ["same"] * 3
    assert [step["removedTools"] for step in result["steps"]] == [
        ["mcp"],
        ["web_search"],
        ["googleSearch"],
    ]
    assert [step["redacted"] for step in result["steps"]] == [True, False, False]
    assert "state at the provider" in result["skipped"][0]["reason"]
    assert [request.body.value.get("tools") for request in server.requests] == [None, [own], None]
    for theirs, ours in zip([sent[0], *sent[2:]], server.requests, strict=True):
        assert ours.url == theirs.url.replace("/m:", "/new:")
        assert keys_in(ours) == keys_in(theirs) != set()
    assert Path("c.json").read_bytes() == before


def test_a_header_goes_to_one_provider_only(server):
    record(server, "a")
    with Loopback() as other:
        drift(
            "--model", "groq:n", "--repeats", "2", "--header", "X-Key: k", GROQ_BASE_URL=other.url
        )
    assert [r.headers.get("x-key") for r in server.requests + other.requests] == [
        None,
        None,
        "k",
        "k",
    ]
    assert "write it as" in drift("--base-url", "http://[127.0.0.1", code=2)


def test_steady_new_arguments_are_not_the_old_models_noise(server):
    server.answer = lambda request: ask("refund", amount=10)
    record(server, "a")
    old = itertools.cycle([11, 10])
    server.answer = lambda r: ask(
        "refund", amount=999 if r.body.value["model"] == "new" else next(old)
    )
    drift("--model", "new", "--repeats", "2", "--fail-on", "arguments", code=1)


OWN, REMOTE = {"type": "function", "name": "own"}, {"type": "mcp", "server_label": "mail"}


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        (
            {"input": [{"type": "additional_tools", "tools": [OWN, REMOTE]}]},
            {"input": [{"type": "additional_tools", "tools": [OWN]}]},
        ),
        (
            {"tools": [{"type": "namespace", "tools": [REMOTE, OWN]}]},
            {"tools": [{"type": "namespace", "tools": [OWN]}]},
        ),
        ({"additionalModelRequestFields": {"tools": [{"type": "web_search_1"}]}}, {}),
        ({"data_sources": [{}], "enable_search": True, "mcp_servers": [{}]}, {}),
        ({"tools": [OWN, {"type": "future"}], "tool_choice": {"type": "future"}}, {"tools": [OWN]}),
        (
            {"toolConfig": {"tools": [{"toolSpec": OWN}, {"systemTool": {}}]}},
            {"toolConfig": {"tools": [{"toolSpec": OWN}]}},
        ),
    ],
)
def test_the_providers_tools_are_removed_wherever_they_are(sent, kept):
    dialect = next(one for one in DIALECTS.values() if one.history_field == "input")
    assert dialect.without_provider_tools(sent)[0] == kept
