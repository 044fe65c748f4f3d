import asyncio
import time

import openai
import pytest
from support.clients import CLIENTS, run, turns
from support.environment import DUMMY_KEYS

from agentic_test import CassetteMismatchError, load_trace, use_cassette
from agentic_test.cassette.wording import Wording


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("name", CLIENTS)
@pytest.mark.slow
def test_a_client_records_once_replays_without_a_key_and_misses_at_once(
    name, stream, server, keys, path, monkeypatch
):
    with use_cassette(path):
        assert run(name, "Où est 1042?", stream) == "You said: Où est 1042?"
    assert len(server.requests) == 1
    assert [call.text for call in load_trace(path).calls] == ["You said: Où est 1042?"]
    assert '"cut"' not in path.read_text()
    assert not any(key in path.read_text() for key in DUMMY_KEYS.values() if len(key) > 12)
    server.stop()
    keys()

    with use_cassette(path) as cassette:
        assert run(name, "Où est 1042?", stream) == "You said: Où est 1042?"
        cassette.verify_exhausted()

    misses = []
    explain = Wording.miss
    monkeypatch.setattr(Wording, "miss", lambda *a, **k: misses.append(1) or explain(*a, **k))
    with pytest.raises(CassetteMismatchError) as caught, use_cassette(path):
        run(name, "Où est 77?", stream)
    assert type(caught.value) is CassetteMismatchError
    assert (caught.value.recorded, caught.value.actual) == ("Où est 1042?", "Où est 77?")
    assert len(misses) == 1, "the client retried"


def test_embeddings_replay_and_are_no_steps(server, keys, path):
    def embed(text):
        return openai.OpenAI().embeddings.create(model="m", input=text).data[0].embedding

    async def embed_async(text):
        async with openai.AsyncOpenAI() as sdk:
            return (await sdk.embeddings.create(model="m", input=text)).data[0].embedding

    for _ in range(2):
        with use_cassette(path) as cassette:
            assert embed("a") == asyncio.run(embed_async("b")) == [0.25, 0.5]
    assert (len(server.requests), cassette.trace.steps) == (2, 0)
    with pytest.raises(CassetteMismatchError, match=r"\$\.input"), use_cassette(path):
        embed("c")


def test_a_client_made_earlier_is_covered_raw_responses_included(server, keys, path):
    completions = openai.OpenAI().chat.completions
    for _ in range(2):
        with use_cassette(path):
            raw = completions.with_raw_response.create(model="m", messages=turns("a"))
            assert raw.headers["content-type"] == "application/json"
            assert raw.parse().choices[0].message.content == "You said: a"
            with completions.with_streaming_response.create(model="m", messages=turns("b")) as raw:
                assert raw.json()["choices"][0]["message"]["content"] == "You said: b"
    assert len(server.requests) == 2


def test_an_outage_that_the_sdk_retried_leaves_only_the_answer(server, keys, path, monkeypatch):
    from support.loopback import as_json

    monkeypatch.setattr(time, "sleep", lambda _: None)
    answers = [as_json({}, 429), as_json({}, 503), "At last."]
    server.answer = lambda _: answers.pop(0)
    for _ in range(2):
        with use_cassette(path) as cassette:
            assert run("openai_chat", "a", False) == "At last."
            cassette.verify_exhausted()
    assert len(server.requests) == 3
    assert "incomplete" not in path.read_text()
