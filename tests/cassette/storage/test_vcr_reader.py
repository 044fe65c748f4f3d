import gzip
import json
from pathlib import Path

import pytest
import requests
import vcr
import yaml
from support.calls import CHAT, body, say
from support.clients import run
from support.environment import DUMMY_KEYS
from support.loopback import Raw, as_json, echo, in_dialect
from support.peers import VCRPY_RECORDS

from agentic_test import (
    CassetteFormatError,
    CassetteMismatchError,
    CassetteWarning,
    load_trace,
    use_cassette,
)

OLD = Path("old.yaml")


def agent(server):
    requests.get(f"{server.url}/stock")
    direct = requests.post(server.url + CHAT, json=body("c")).json()["choices"][0]["message"]
    return [run("openai_chat", "a", False), run("anthropic_messages", "b", True), direct["content"]]


@pytest.fixture
def by_vcrpy(server, keys):
    def answer(request):
        if request.method == "GET":
            return as_json({})
        raw = in_dialect(request, echo(request))
        if isinstance(raw.body, list):
            return raw
        return Raw(gzip.compress(raw.body), headers={"content-encoding": "gzip"})

    server.answer = answer
    with vcr.use_cassette(str(OLD)):
        answers = agent(server)
    server.requests.clear()
    return answers


@VCRPY_RECORDS
def test_a_vcrpy_cassette_replays_with_our_matching(by_vcrpy, server):
    with use_cassette(OLD) as cassette:
        assert agent(server) == by_vcrpy == ["You said: a", "You said: b", "You said: c"]
        cassette.verify_exhausted()
    assert [request.method for request in server.requests] == ["GET"]
    assert load_trace(OLD).steps == 3
    with pytest.raises(CassetteMismatchError, match=r"(?s)old\.yaml.*old\.json"), use_cassette(OLD):
        run("openai_chat", "changed", False)


@pytest.mark.parametrize(("mode", "live"), [("record", 2), ("update", 1)])
@VCRPY_RECORDS
def test_recording_goes_to_the_json_beside_it(mode, live, by_vcrpy, server):
    before = OLD.read_bytes()
    with (
        pytest.warns(CassetteWarning, match=r"Recorded to old\.json"),
        use_cassette(OLD, mode=mode),
    ):
        run("openai_chat", "a", False), run("openai_chat", "new", False)
    with use_cassette(OLD):
        assert run("openai_chat", "new", False) == "You said: new"
    assert (OLD.read_bytes(), len(server.requests)) == (before, live)
    assert DUMMY_KEYS["OPENAI_API_KEY"] not in Path("old.json").read_text()


def test_a_file_with_aliases_and_a_zipped_answer_replays_with_any_vcrpy(server):
    answer = gzip.compress(b'{"choices": [{"message": {"content": "Stored."}}]}')
    request = {"method": "POST", "uri": server.url + CHAT, "headers": {}}
    interaction = {
        "request": request | {"body": json.dumps(body("a"))},
        "response": {
            "status": {"code": 200, "message": "OK"},
            "headers": {"Content-Type": ["application/json"], "Content-Encoding": ["gzip"]},
            "body": {"string": answer},
        },
    }
    OLD.write_text(yaml.safe_dump({"version": 1, "interactions": [interaction, {**interaction}]}))
    assert "*id" in OLD.read_text()
    with use_cassette(OLD):
        assert [say(server, "a"), say(server, "a")] == ["Stored."] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the file is empty"),
        ("interactions:\n- a: [\n", "line 3: this is not valid YAML"),
        ("a: 1\n<<<<<<< HEAD\nb: 2\n", "merge conflict"),
        ("version: 1", "lacks 'interactions'"),
        ("a: 1\nb: !!python/object/apply:os.mkdir [made]", "line 2: .*would run code"),
        ("[" * 201, "over 200 levels"),
    ],
    ids=range(6),
)
def test_a_damaged_one_is_a_format_error(text, message):
    OLD.write_text(text)
    with pytest.raises(CassetteFormatError, match=message):
        load_trace(OLD)
    assert not Path("made").exists()
