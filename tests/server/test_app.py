import json
from pathlib import Path

import httpx
import jsonschema
import pytest
from support.browser import serving
from support.command import command, copy_shop, report
from support.scripted import shop_model

TEST, BASELINE = "/agents/Shop/test", "/agents/Shop/eval-mock-baseline"


@pytest.fixture
def api(server, keys):
    copy_shop()
    server.answer = shop_model
    with serving() as (url, token), httpx.Client(base_url=url, timeout=60) as client:
        client.headers["authorization"], client.token = f"Bearer {token}", token
        yield client


@pytest.mark.slow
def test_a_plain_client_talks_judges_mocks_and_clears(api):
    document = api.get("/openapi.json").json()
    first = api.post(TEST, json={"message": "Where is my parcel?"}).json()
    id = first["conversationId"]
    second = api.post(TEST, json={"message": "Order 77", "conversationId": id}).json()
    jsonschema.validate(second, document | {"$ref": "#/components/schemas/Said"})
    assert (first["toolsUsed"], second["toolsUsed"]) == ([], ["get_order"])
    assert (second["status"], second["replies"]) == ("replied", ["It is on its way with DHL."])
    rulings = api.post(f"/test-conversations/{id}/judge", json={"criteria": ["a", "b"]}).json()
    assert [(r["criterion"], r["passed"], bool(r["reason"])) for r in rulings["results"]] == [
        ("a", True, True),
        ("b", True, True),
    ]

    assert api.get(BASELINE).json()["mocks"]["send_invoice"]["response"]["status"] == 200
    silent = {
        "mocks": {"send_invoice": {"mode": "staticResponse", "response": {"noResponse": True}}}
    }
    assert api.put(BASELINE, json=silent).json() == api.get(BASELINE).json() == silent
    assert command("validate").returncode == 0
    assert api.post(TEST, json={"message": "Invoice order 5."}).json()["status"] == "handed_off"

    by_key = {"authorization": f"ApiKey {api.token}"}
    assert api.delete("/test-conversations", headers=by_key).json() == {"deleted": 2}
    assert api.post(TEST, json={"message": "a", "conversationId": id}).status_code == 404


def test_each_wrong_request_gets_a_clear_4xx(api, server):
    mocks = Path("evals/mocks.yaml").read_bytes()
    hi = {"message": "Hi"}
    for status, says, method, path, options in [
        (401, "Bearer", "POST", TEST, {"json": hi, "headers": {"authorization": ""}}),
        (401, "Bearer", "GET", "/", {"headers": {"authorization": "Bearer wrong"}}),
        (403, "Host", "POST", TEST, {"json": hi, "headers": {"host": "other.invalid"}}),
        (403, "Origin", "POST", TEST, {"json": hi, "headers": {"origin": "http://other.invalid"}}),
        (400, "not JSON", "POST", TEST, {"content": "{"}),
        (422, 'Did you mean "message"', "POST", TEST, {"json": {"mesage": "Hi"}}),
        (413, "limit", "POST", TEST, {"content": json.dumps({"message": "a" * 2**20})}),
        (404, "No agent is named", "POST", "/agents/shop.agent:reply/test", {"json": hi}),
        (
            404,
            "no conversation",
            "POST",
            "/test-conversations/x/judge",
            {"json": {"criteria": ["a"]}},
        ),
        (
            422,
            "at most 10",
            "POST",
            "/test-conversations/x/judge",
            {"json": {"criteria": ["a"] * 11}},
        ),
        (
            422,
            "not a node",
            "PUT",
            BASELINE,
            {"json": {"mocks": {"x": {"response": {"output": 1}}}}},
        ),
        (404, "", "GET", "/runs/..%2F..%2Fpyproject.toml", {}),
        (404, "no such run", "GET", "/runs/latest", {}),
    ]:
        answer = api.request(method, path, **options)
        assert (answer.status_code, says in answer.json()["error"]) == (status, True), answer.text
    assert (server.requests, Path("evals/mocks.yaml").read_bytes()) == ([], mocks)


@pytest.mark.slow
def test_the_printed_link_opens_the_pages_and_nothing_else(api):
    id = report("run", "evals/silence.yaml")["id"]
    with httpx.Client(base_url=api.base_url, follow_redirects=True) as browser:
        assert id in browser.get("/", params={"token": api.token}).text
        assert "Gate: PASS" in browser.get(f"/runs/{id}").text
        assert browser.delete("/test-conversations").status_code == 401
