"""A cassette holds what was said, without the passwords that any part of it gives away."""

import json

import httpx2
import pytest
from support.loopback import ask

from agentic_test import cassette_function, cassette_of, use_cassette

PASSWORD = "hunter2pw"


def spoil(value):
    """Edit every list and dict in a value."""
    if isinstance(value, dict):
        for inner in value.values():
            spoil(inner)
        value["EDITED"] = True
    elif isinstance(value, list):
        for inner in value:
            spoil(inner)
        value.append("EDITED")


def converse(server, result):
    """Ask Gemini, whose tool calls and results are JSON values, and give its tool a result."""
    url = f"{server.url}/v1beta/models/m:generateContent"
    tool = {"name": "find", "parameters": {"type": "object", "properties": {"rows": {}}}}
    history = [{"role": "user", "parts": [{"text": "hi"}]}]
    body = {"contents": history, "tools": [{"functionDeclarations": [tool]}]}
    history.append(httpx2.post(url, json=body).json()["candidates"][0]["content"])
    response = {"id": "call_1", "name": "find", "response": result()}
    history.append({"role": "user", "parts": [{"functionResponse": response}]})
    return httpx2.post(url, json=body).json()


def test_no_edit_of_a_trace_is_saved(server, path):
    said = iter([ask("find", rows=[{"id": n} for n in range(20)]), "Done."])
    server.answer = lambda _: next(said)
    with use_cassette(path, mode="record") as cassette:
        converse(server, lambda: {"found": {"id": 3}, "more": False})
        trace = cassette.trace
        spoil([[tool.arguments, tool.result] for tool in trace.tool_calls])
        for call in trace.calls:
            spoil([call.request, call.tools, call.tool_schemas, call.documents])
            for message in call.messages:
                spoil([ask.arguments for ask in message.asks])
                spoil([result.value for result in message.results])
    assert "EDITED" not in path.read_text()


def users():
    return {"user": "ann", "password": PASSWORD, "others": [{"password": "required"}]}


@pytest.mark.parametrize("as_text", [False, True])
def test_a_password_that_is_sent_leaves_the_result_that_it_came_from(as_text, server, path):
    server.answer = lambda _: "Done."

    def find():
        return json.dumps(users()) if as_text else users()

    for mode in ("record", "replay"):
        result = cassette_function(path, live=lambda: lambda *_: find(), mode=mode)
        found = json.loads(result()) if as_text else result()
        result({"password": found["password"]})
        cassette_of(result).close()
        assert found["others"] == [{"password": "required"}]
    assert PASSWORD not in path.read_text()


def test_it_leaves_a_tools_result(server, path):
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, tools=[f"{__name__}:users"]):
            converse(server, users)
    assert PASSWORD not in path.read_text()


def test_a_model_that_copies_it_into_a_tool_call_still_gives_it_to_the_tool(server, path):
    said = iter([ask("find"), ask("log_in", id="call_2", password=PASSWORD)])
    server.answer = lambda _: next(said)
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode):
            assert PASSWORD in json.dumps(converse(server, users))
    assert PASSWORD not in path.read_text()
