"""What an exchange of an old file is allowed, and that a new one is not."""

import json

import httpx
import pytest
from support.calls import CHAT, body, post, say
from support.loopback import as_json

from agentic_test import CassetteMismatchError, load_trace, use_cassette

ANSWER = {"choices": [{"message": {"role": "assistant", "content": "Old."}}]}
GUARDRAIL = {"x-amzn-bedrock-guardrailidentifier": "g1"}
TITAN = "/model/amazon.titan-embed/invoke"


def exchange(method, url, dialect="provider", **request):
    response = {"status": 200, "headers": {"content-type": "application/json"}, "json": ANSWER}
    request = {"dialect": dialect, "method": method, "url": url, **request}
    return {"request": request, "response": response}


def write_old(path, version, *exchanges):
    top = {"format": "agentic-test cassette", "version": version, "exchanges": exchanges}
    path.write_text(json.dumps(top))


def without_a_key(server):
    return exchange("GET", f"{server.url}/issues"), lambda: httpx.get(
        f"{server.url}/issues?key=A-2"
    )


def without_headers(server):
    stored = exchange("POST", TITAN, "bedrock-invoke", json={"inputText": "a"})
    return stored, lambda: post(server, {"inputText": "a"}, TITAN, GUARDRAIL)


def as_a_service_call(server):
    stored = exchange("POST", f"{server.url}/gateway", json=body("a"))
    return stored, lambda: post(server, body("a"), "/gateway")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", [without_a_key, without_headers, as_a_service_call])
def test_an_allowance_stays_with_its_exchange(case, version, server, path):
    stored, call = case(server)

    def replay():
        with use_cassette(path, mode="replay", include=["*/issues", "*/gateway"]):
            return call().json()

    write_old(path, version, stored)
    assert replay() == ANSWER
    # A run that is cut short keeps what an incomplete file holds.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"incomplete": True}))
    with pytest.raises(KeyError), use_cassette(path):
        say(server, "new")
        raise KeyError
    top = json.loads(path.read_text())
    assert (top["version"], ["allows" in one for one in top["exchanges"]]) == (3, [False, True])
    assert replay() == ANSWER
    del top["exchanges"][1]["allows"]
    path.write_text(json.dumps(top))
    with pytest.raises(CassetteMismatchError):
        replay()


def test_update_records_again_the_call_that_lacks_its_parameters(server, path):
    stored, call = without_headers(server)
    write_old(path, 1, stored)
    server.answer = lambda _: as_json({"embedding": [1]})
    with use_cassette(path, mode="update") as cassette:
        call()
        cassette.verify_exhausted()
    (new,) = json.loads(path.read_text())["exchanges"]
    assert (new["request"]["headers"], "allows" in new) == (GUARDRAIL, False)


@pytest.mark.parametrize("mode", ["auto", "replay", "update"])
def test_a_file_is_not_written_only_to_change_its_version(mode, server, path):
    write_old(path, 2, exchange("POST", CHAT, "openai-chat", via="lm15", json=body("a")))
    before = path.read_bytes()
    with use_cassette(path, mode=mode):
        assert say(server, "a") == "Old."
    assert (path.read_bytes(), server.requests) == (before, [])


def test_a_stored_login_may_stay_unused(server, path):
    login = exchange("POST", "/v1/oauth/token", json={"grant_type": "jwt-bearer"})
    write_old(path, 1, login, exchange("POST", CHAT, "openai-chat", json=body("a")))
    with use_cassette(path) as cassette:
        say(server, "a")
    cassette.verify_exhausted()
    assert cassette.trace.answer == "Old."


def test_a_reference_that_counts_backwards_is_followed(path):
    history = [{"$items": "-1/request/json/messages", "from": 0, "to": 1}]
    history += [
        {"role": "assistant", "content": {"$same": "-1/response/json/choices/0/message/content"}}
    ]
    write_old(
        path,
        1,
        *(exchange("POST", CHAT, "openai-chat", json=sent) for sent in (body("a"), body(*history))),
    )
    assert [message.text for message in load_trace(path).calls[1].messages] == ["a", "Old."]
