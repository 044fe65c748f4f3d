"""No model call escapes: unknown URLs, other transports, forks and leftover threads."""

import asyncio
import json
import multiprocessing
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import boto3
import grpc
import httpx
import pytest
import requests
from support.calls import CHAT, body, post, say
from support.command import write
from support.loopback import Raw, as_json
from websockets.sync.client import connect
from websockets.sync.server import serve

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    CassetteWarning,
    EvalCheck,
    FakeChatModel,
    capture,
    load_trace,
    mock_nodes,
    require,
    use_cassette,
)
from agentic_test.errors import FakeError

ANSWER = {"choices": [{"message": {"role": "assistant", "content": "Hi."}}]}
TURN = {"role": "user", "parts": [{"text": "a"}]}


@pytest.fixture
def recorded(server, path):
    """A cassette with one call. The server then answers anything, and has seen nothing."""
    with use_cassette(path):
        say(server, "a")
    server.answer = lambda _: as_json(ANSWER)
    server.requests.clear()
    return path


@pytest.mark.parametrize(
    "sent",
    [
        body("a"),
        body("a", system="s", max_tokens=5),
        {"messages": body("a")["messages"], "max_tokens": 5},
        {"model": "m", "input": body("a")["messages"]},
        {"model": "m", "previous_response_id": "r", "input": "a"},
        {"model": "m", "input": [{"type": "reasoning"}, *body("a")["messages"]]},
        {"contents": [TURN]},
        {"contents": [{"parts": TURN["parts"]}]},
        {"model": "m", "prompt": "a", "stream": False},
    ],
)
@pytest.mark.parametrize("library", [httpx, requests])
def test_a_model_call_is_known_by_its_body_at_any_path(sent, library, server, path):
    server.answer = lambda _: as_json(ANSWER)
    for _ in range(2):
        with use_cassette(path):
            assert library.post(f"{server.url}/gateway/run", json=sent).json() == ANSWER
    assert (len(server.requests), load_trace(path).answer) == (1, "" if "prompt" in sent else "Hi.")
    with pytest.raises(CassetteMismatchError, match="add its URL to exclude="), use_cassette(path):
        library.post(f"{server.url}/gateway/other", json=sent)


@pytest.mark.parametrize(
    "sent",
    [
        {"model": "Golf", "year": 2020},
        {"model": "Golf", "messages": ["brakes worn"]},
        {"messages": [{"role": "user", "content": "a ticket"}]},
        {"model": "m", "messages": [{"role": "owner"}]},
    ],
)
def test_ordinary_json_is_left_alone(sent, server, recorded):
    with use_cassette(recorded):
        httpx.post(f"{server.url}/cars", json=sent)
    assert len(server.requests) == 1


@pytest.mark.parametrize("as_setting", [False, True])
def test_exclude_overrules_what_a_call_looks_like(as_setting, server, recorded):
    write("pyproject.toml", '[tool.agentic-test]\nexclude = "*/tickets"' * as_setting)
    with use_cassette(recorded, exclude=None if as_setting else "*/tickets"), capture() as trace:
        post(server, body("a"), "/tickets")
    assert (len(server.requests), trace.steps) == (1, 0)


def test_whatever_a_boto3_model_service_sends_is_recorded(server, path):
    server.answer = lambda _: Raw(b"0.25", "text/csv")
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "eu-west-1"}
    client = boto3.client("sagemaker-runtime", endpoint_url=server.url, **keys)
    for _ in range(2):
        with use_cassette(path):
            assert client.invoke_endpoint(EndpointName="e", Body="1,2")["Body"].read() == b"0.25"
    assert len(server.requests) == 1


def test_a_providers_login_is_never_stored_and_replay_answers_it(server, path, monkeypatch):
    jwt, token = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJ0ZXN0In0.c2ln", "issued-0a1b2c3d4e5f"
    echo = server.answer
    grant = as_json({"access_token": token, "token_type": "Bearer", "expires_in": 600})
    server.answer = lambda request: grant if "oauth" in request.url else echo(request)
    monkeypatch.setenv("ANTHROPIC_FEDERATION_RULE_ID", "fdrl_1")
    monkeypatch.setenv("ANTHROPIC_ORGANIZATION_ID", "org_1")
    monkeypatch.setenv("ANTHROPIC_IDENTITY_TOKEN", jwt)
    for _ in range(2):
        with use_cassette(path) as cassette:
            credentials = anthropic.WorkloadIdentityCredentials(
                identity_token_provider=lambda: jwt, federation_rule_id="r", organization_id="o"
            )
            client = anthropic.Anthropic(credentials=credentials)
            client.messages.create(model="m", max_tokens=9, messages=body("a")["messages"])
        cassette.verify_exhausted()
    assert [request.parts.path for request in server.requests] == [
        "/v1/oauth/token",
        "/v1/messages",
    ]
    assert not any(text in path.read_text() for text in (jwt, token, "oauth"))


def test_a_tools_own_login_stays_real(server, recorded):
    server.answer = lambda _: as_json({"access_token": "real"})
    with use_cassette(recorded):
        answer = httpx.post(f"{server.url}/oauth/token", data={"grant_type": "client_credentials"})
    assert answer.json() == {"access_token": "real"}


def raw_request(path):
    data = json.dumps(body("a")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n"
    return head[:2].encode(), head[2:9].encode(), head[9:].encode(), data


def over_a_socket(server, path=CHAT):
    with socket.create_connection(server.server_address) as connection:
        for part in raw_request(path):
            connection.sendall(part)
        connection.recv(1)


def over_asyncio(server, path=CHAT):
    async def send():
        reader, writer = await asyncio.open_connection(*server.server_address)
        try:
            writer.write(b"".join(raw_request(path)))
            await reader.read(1)
        finally:
            writer.close()

    asyncio.run(send())


UNRECORDABLE = [over_a_socket, over_asyncio]


@pytest.mark.parametrize("send", UNRECORDABLE)
@pytest.mark.parametrize("target", [CHAT, "/gateway"])
def test_replay_refuses_a_call_that_it_cannot_answer(send, target, server, recorded):
    refused = pytest.raises(CassetteError, match="Replay refused a model call")
    with refused, use_cassette(recorded), suppress(Exception):
        send(server, target)
    assert not [request for request in server.requests if request.data]


def test_recording_warns_of_such_a_call_and_no_check_passes_without_it(server, path):
    with (
        pytest.warns(CassetteWarning, match=r"cannot record a model call .* through"),
        use_cassette(path) as cassette,
    ):
        say(server, "a")
        over_a_socket(server)
    with pytest.raises(AssertionError, match="could not be watched"):
        require(cassette.trace, EvalCheck.did_not_call_tool("refund"))


@pytest.mark.parametrize("send", UNRECORDABLE)
def test_a_fake_refuses_such_a_call(send, server):
    with pytest.raises(FakeError, match="cannot answer"), FakeChatModel([]), suppress(Exception):
        send(server)
    assert not [request for request in server.requests if request.data]


@pytest.fixture
def websocket_url():
    def echo(connection):
        for message in connection:
            connection.send(message)

    with serve(echo, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def test_replay_refuses_a_websocket_to_a_model_and_no_other(websocket_url, recorded):
    with use_cassette(recorded), connect(f"{websocket_url}/prices") as prices:
        prices.send("a")
        assert prices.recv() == "a"
    refused = pytest.raises(CassetteError, match=r"a WebSocket call .* through websockets")
    with refused, use_cassette(recorded):
        connect(f"{websocket_url}/v1/realtime/translations")


def test_a_websocket_that_was_opened_before_the_replay_is_refused_too(websocket_url, recorded):
    with capture():
        connection = connect(f"{websocket_url}/v1/realtime/translations")
    with pytest.raises(CassetteError, match="a WebSocket call"), use_cassette(recorded):
        connection.send("a")
    connection.close()


@pytest.fixture
def grpc_address():
    class Echo(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda request, _: request)

    server = grpc.server(ThreadPoolExecutor(1), [Echo()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None).wait()


def test_replay_refuses_grpc_to_a_model_and_no_other(grpc_address, recorded):
    generate = "/google.ai.generativelanguage.v1beta.GenerativeService/GenerateContent"
    with grpc.insecure_channel(grpc_address) as channel:
        with use_cassette(recorded):
            assert channel.unary_unary("/shop.Orders/Get")(b"a") == b"a"
        with pytest.raises(CassetteError, match="a gRPC call"), use_cassette(recorded):
            channel.unary_unary(generate)(b"a")


@pytest.mark.parametrize("setting", ["true", '"all"'])
def test_block_network_covers_other_tcp_only_under_all(setting, recorded, monkeypatch):
    """Every name leads to a listener on loopback, so nothing leaves this machine."""
    write("pyproject.toml", f"[tool.agentic-test]\nblock_network = {setting}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        found = socket.getaddrinfo(*listener.getsockname(), type=socket.SOCK_STREAM)
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)

        def blocked(first_bytes):
            try:
                with use_cassette(recorded), socket.create_connection(("db.invalid", 5432)) as db:
                    db.sendall(first_bytes)
            except CassetteError as error:
                return "block_network refused a call to db.invalid" in str(error)
            return False

        assert blocked(b"GET / HTTP/1.1\r\nHost: db.invalid\r\n\r\n")
        assert blocked(b"\x00\x00\x00\x08\x04\xd2\x16/") == (setting != "true")
        with use_cassette(recorded), socket.create_connection(("127.0.0.1", 1)) as local:
            local.sendall(b"SELECT 1")


class Wrapper(httpx.BaseTransport):
    def __init__(self, application):
        self.send = lambda request: httpx.WSGITransport(application).handle_request(request)

    def handle_request(self, request):
        return self.send(request)


class Subclass(httpx.WSGITransport):
    pass


@pytest.mark.parametrize("transport", [httpx.WSGITransport, Subclass, Wrapper])
def test_an_application_in_this_process_has_its_own_calls_recorded(transport, server, path):
    def application(environ, start_response):
        start_response("200 OK", [])
        return [say(server, "inner").encode()]

    for _ in range(2):
        with use_cassette(path), httpx.Client(transport=transport(application)) as client:
            assert client.post("http://app/chat", json=body("outer")).text == "You said: inner"
    assert [call.text for call in load_trace(path).calls] == ["You said: inner"]
    assert len(server.requests) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("mode", ["record", "replay"])
def test_a_forked_childs_call_fails_the_block_before_it_is_paid_for(mode, server, recorded):
    def swallow():
        with suppress(Exception):
            say(server, "in the child")

    before = recorded.read_bytes()
    with pytest.raises(CassetteError, match="forked process"), use_cassette(recorded, mode=mode):
        child = multiprocessing.get_context("fork").Process(target=swallow)
        child.start()
        child.join()
    assert (server.requests, recorded.read_bytes()) == ([], before)


@pytest.mark.parametrize("block", ["cassette", "fake", "mock"])
def test_a_thread_that_outlives_its_block_is_refused_and_reported(block, server, recorded):
    ended, errors = threading.Event(), []
    blocks = {
        "cassette": lambda: use_cassette(recorded),
        "fake": lambda: FakeChatModel([]),
        "mock": lambda: mock_nodes({f"*{CHAT}": {"status": 200}}),
    }

    def later():
        ended.wait(10)
        try:
            say(server, "late")
        except (CassetteError, FakeError) as error:
            errors.append(str(error))
        httpx.get(f"{server.url}/health")

    with blocks[block]():
        (thread := threading.Thread(target=later)).start()
    with pytest.warns(CassetteWarning, match="outlived"):
        ended.set()
        thread.join()
    assert "outlived" in errors[0]
    assert [request.parts.path for request in server.requests] == ["/health"]


async def test_a_task_that_outlives_its_block_is_refused(server, recorded):
    async def later():
        async with httpx.AsyncClient() as client:
            await client.post(server.url + CHAT, json=body("late"))

    async with use_cassette(recorded):
        task = asyncio.create_task(later())
    with pytest.warns(CassetteWarning), pytest.raises(CassetteError, match="outlived"):
        await task
    assert not server.requests


@pytest.mark.parametrize("mode", ["auto", "replay"])
def test_a_new_call_to_a_gateway_is_a_mismatch_like_any_other(mode, server, path):
    with use_cassette(path):
        post(server, body("a"))
    with pytest.raises(CassetteMismatchError, match="exclude="), use_cassette(path, mode=mode):
        post(server, body("a")), post(server, body("b"), "/gateway")
    assert len(server.requests) == 1
