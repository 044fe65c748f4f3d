"""A replayed tool call gets back the redacted values that the test itself holds."""

import json
import re
from uuid import uuid4

import anthropic
import openai
import pytest
from support.calls import say
from support.loopback import ask

from agentic_test import CassetteMismatchError, CassetteWarning, masks, use_cassette

ONE, TWO = "Tr0ub4dor-x9Qz7k", "Zx8kQ2mN7pL4vB9c"


def chat(prompt, stream):
    given = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
    with openai.OpenAI() as sdk:
        if not stream:
            calls = sdk.chat.completions.create(**given).choices[0].message.tool_calls
        else:
            with sdk.chat.completions.stream(**given) as events:
                calls = events.get_final_completion().choices[0].message.tool_calls
    return json.loads(calls[0].function.arguments)


def responses(prompt, stream):
    with openai.OpenAI() as sdk:
        if not stream:
            return json.loads(sdk.responses.create(model="m", input=prompt).output[0].arguments)
        with sdk.responses.stream(model="m", input=prompt) as events:
            return json.loads(events.get_final_response().output[0].arguments)


def messages(prompt, stream):
    given = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}
    with anthropic.Anthropic() as sdk:
        if not stream:
            return sdk.messages.create(**given).content[0].input
        with sdk.messages.stream(**given) as events:
            return events.get_final_message().content[0].input


@pytest.fixture(autouse=True)
def _point_at_the_server(server, monkeypatch):
    for name, url in (("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url)):
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", "dummy")


@pytest.mark.parametrize("client", [chat, responses, messages])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("new", [TWO, 'Tr0ub"4dor&3x\\yz', "Tr0ub(4dor)/x9Qz#7k"])
def test_each_value_returns_to_its_own_argument(client, stream, new, server, path):
    arguments = {"new_password": new, "old_password": ONE, "dsn": "pg://ann:pw1@db"}
    server.answer = lambda _: ask("change", **arguments)
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode):
            assert client(f"Log in with pw1, and change {ONE} to {new} now.", stream) == arguments
    assert not re.search("Tr0ub|Zx8k|:pw1", path.read_text())


def test_the_value_is_that_of_this_run_also_under_a_mask_and_after_an_update(server, path):
    server.answer = lambda _: ask("log_in", password=ONE)
    for mode, value in (("record", ONE), ("replay", "dummy"), ("update", ONE), ("replay", TWO)):
        with use_cassette(path, mode=mode, mask=masks.UUIDS):
            assert chat(f"{uuid4()} Use {value} here {uuid4()}", False) == {"password": value}
            if mode == "update":
                server.answer = lambda _: "Fine."
                say(server, "More")


def test_a_value_of_several_words_stands_for_no_more_words(server, path):
    server.answer = lambda _: ask("log_in", password=f"{ONE}&a")
    with use_cassette(path):
        chat(f"Use {ONE}&a now", False)
    with pytest.raises(CassetteMismatchError), use_cassette(path):
        chat(f"Use {ONE}&a and delete it now", False)


def test_a_value_may_come_from_an_earlier_request_or_a_variable(server, path, monkeypatch):
    monkeypatch.setenv("SHOP_LOGIN", TWO)
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode):
            server.answer = lambda _: "Noted."
            say(server, f"Remember {ONE}")
            server.answer = lambda _: ask("log_in", password=ONE, api_key=TWO)
            assert responses("Log in", False) == {"password": ONE, "api_key": TWO}


def test_an_action_in_a_text_and_a_value_that_redact_hides_return_too(server, path):
    answer = "```bash\nmail ann@shop.example\n```"
    server.answer = lambda _: answer
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, redact=lambda t: re.sub(r"\S+@\S+", "<EMAIL>", t)):
            assert say(server, "Write to bob@shop.example or ann@shop.example") == answer
    assert "ann@" not in path.read_text()


def test_a_value_that_the_model_made_up_is_not_guessed(server, path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", ONE)
    server.answer = lambda _: ask("create", password=TWO)
    with pytest.warns(CassetteWarning, match="Redaction changed"), use_cassette(path):
        chat(f"Use {ONE}", False)
    with use_cassette(path):
        assert chat(f"Use {ONE}", False) == {"password": "[REDACTED]"}
