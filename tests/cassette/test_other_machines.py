"""Replay reaches no other machine. Every name here leads to a server on loopback."""

import asyncio
import http.client
import json
import re
import smtplib
import socket
import socketserver
import threading
import tomllib
import urllib.error
import urllib.request
from contextlib import closing, suppress

import boto3
import grpc
import httpx
import pytest
import requests
import respx
from support.calls import CHAT, NO_CERTIFICATES, body, say
from support.command import write
from support.loopback import Loopback, Raw, as_json
from support.stacks import STACKS, fetch

from agentic_test import CassetteError, CassetteMismatchError, load_trace, use_cassette
from agentic_test.wire.messages import Request


@pytest.fixture(autouse=True)
def all_names_lead_to_loopback(clean_environment, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def service():
    with Loopback(lambda _: as_json({"sent": True})) as loopback:
        loopback.at = lambda host, path="/send": f"http://{host}:{loopback.server_port}{path}"
        yield loopback


@pytest.fixture
def recorded(server, path):
    with use_cassette(path):
        say(server, "a")
    return path


def settings(text):
    write("pyproject.toml", f"[tool.agentic-test]\n{text}")


def through_urllib(url, data):
    with urllib.request.urlopen(url, data) as response:
        return response.read()


def through_http_client(url, data):
    parts = Request("POST", url, {}).parts
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request("POST", parts.path, data)
        return connection.getresponse().read()


def step_by_step(url, data):
    parts = Request("POST", url, {}).parts
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.putrequest("POST", parts.path)
        connection.putheader("Content-Length", len(data))
        connection.endheaders()
        connection.send(data[:1])
        connection.send(data[1:])
        return connection.getresponse().read()


STANDARD = [through_urllib, through_http_client, step_by_step]
SENDERS = {name: lambda *a, stack=stack: fetch(stack, *a) for name, stack in STACKS.items()}
SENDERS |= {send.__name__: send for send in STANDARD}


@pytest.mark.parametrize("choice", ["include", "allow_hosts"])
@pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)
def test_recording_fails_with_two_lines_and_either_finishes_it(send, choice, server, service, path):
    def run():
        with use_cassette(path):
            say(server, "a")
            for host in ("mail.example", "crm.example"):
                assert json.loads(send(service.at(host), b"hi")) == {"sent": True}

    with pytest.raises(CassetteError, match="would not replay") as raised:
        run()
    settings(re.search(rf"^ +({choice} = .*)", str(raised.value), re.M)[1])
    run()
    service.requests.clear()
    run()
    assert (len(server.requests), len(service.requests)) == (1, 2 * (choice == "allow_hosts"))


@pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)
def test_replay_refuses_a_call_even_if_the_error_is_swallowed(send, service, recorded):
    refused = pytest.raises(CassetteError, match=r"refused a call to mail\.example")
    with refused, use_cassette(recorded), suppress(Exception):
        send(service.at("mail.example"), b"hi")
    assert not service.connections


def test_a_connection_from_before_the_replay_is_refused_too(service, recorded):
    with requests.Session() as session:
        session.get(service.at("mail.example"))
        with pytest.raises(CassetteError, match="block_network"), use_cassette(recorded):
            session.get(service.at("mail.example"))
    assert len(service.requests) == 1


def test_the_lines_keep_what_the_settings_have(server, service, path):
    settings('include = "*/search"\nallow_hosts = "*.internal"')
    with pytest.raises(CassetteError) as raised, use_cassette(path):
        requests.get(service.at("user:hunter2@mail.example", "/?key=hunter2"))
    assert tomllib.loads("\n".join(re.findall(r"^ +\w+ = .*", str(raised.value), re.M))) == {
        "include": ["*/search", service.at("mail.example", "/*")],
        "allow_hosts": ["*.internal", "mail.example"],
    }


@pytest.mark.parametrize(
    ("host", "is_local"),
    [
        *((host, True) for host in ("127.0.0.2", "[::1]", "[::ffff:127.0.0.1]", "app.localhost")),
        *((host, True) for host in ("qdrant", "host.docker.internal")),
        *((host, False) for host in ("[2001:db8::1]", "3221225985", "localhost.example", "a.b")),
    ],
)
def test_which_hosts_are_local(host, is_local):
    assert Request("GET", f"http://{host}/", {}).is_local == is_local


@pytest.mark.parametrize(
    ("host", "target"),
    [
        ("qdrant", "/collections"),
        ("openaipublic.blob.core.windows.net", "/encodings/o200k_base.tiktoken"),
        ("huggingface.co", "/org/model/resolve/main/tokenizer.json"),
    ],
)
def test_containers_and_downloads_need_no_setting(host, target, server, service, path):
    for _ in range(2):
        with use_cassette(path):
            say(server, "a")
            requests.get(service.at(host, target))
    assert len(service.requests) == 2


def test_a_call_that_a_mock_takes_needs_no_setting(server, path):
    transport = httpx.MockTransport(lambda _: httpx.Response(200))
    for _ in range(2):
        with use_cassette(path):
            say(server, "a")
            httpx.Client(transport=transport).get("http://mail.example/")
            with respx.mock as router, httpx.Client(verify=NO_CERTIFICATES) as client:
                router.get("http://mail.example/").respond(200)
                client.get("http://mail.example/")


@pytest.mark.parametrize(("host", "arrived"), [("otel.example", 1), ("localhost", 2)])
def test_replay_drops_telemetry_to_another_machine(host, arrived, server, service, path):
    for _ in range(2):
        with use_cassette(path):
            say(server, "a")
            assert requests.post(service.at(host, "/v1/traces"), b"spans").ok
    assert len(service.requests) == arrived


def test_replay_drops_an_export_over_grpc(recorded, monkeypatch):
    """grpc looks names up in C, so the channel is on loopback and only claims another target."""
    with grpc.insecure_channel("127.0.0.1:9") as channel, use_cassette(recorded):
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        monkeypatch.setattr(Request, "is_local", False)
        assert export(b"spans", timeout=1) == b""


def test_the_calls_of_a_recorded_tool_need_no_setting(server, service, path):
    write("mailer.py", "import requests\ndef send(url):\n    return requests.post(url).json()")
    for _ in range(2):
        with use_cassette(path, tools="mailer:send"):
            say(server, "a")
            __import__("mailer").send(service.at("mail.example"))
    assert len(service.requests) == 1


@pytest.mark.parametrize("host", ["hooks.example", "localhost"])
def test_a_declared_webhook_is_recorded(host, server, service, path):
    settings(f'[tool.agentic-test.nodes.Notify]\ntype = "webhook"\nurl = "{service.at(host)}"')
    for _ in range(2):
        with use_cassette(path):
            assert requests.post(service.at(host)).json() == {"sent": True}
    assert len(service.requests) == 1


def test_a_recording_that_lacks_a_local_webhook_still_replays(service, recorded):
    settings('[tool.agentic-test.nodes.Notify]\ntype = "webhook"\nurl = "*/send"')
    with use_cassette(recorded):
        requests.post(service.at("localhost"))
    with pytest.raises(CassetteMismatchError), use_cassette(recorded):
        requests.post(service.at("hooks.example"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("send", STANDARD)
def test_a_model_call_through_the_standard_library_replays(send, stream, server, path):
    for _ in range(2):
        with use_cassette(path):
            assert b"said" in send(server.url + CHAT, json.dumps(body("a", stream=stream)).encode())
    assert (len(server.requests), load_trace(path).answer) == (1, "You said: a")


def test_urllib_raises_a_recorded_error(service, path):
    service.answer = lambda _: Raw(b"gone", "text/plain", 404)
    for _ in range(2):
        with use_cassette(path, include="*/send"), pytest.raises(urllib.error.HTTPError) as raised:
            through_urllib(service.at("mail.example"), None)
        assert (raised.value.code, raised.value.read()) == (404, b"gone")
    assert len(service.requests) == 1


@pytest.fixture
def mail_server():
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 hello\r\n")
            for line in self.rfile:
                smtp.lines.append(line)
                self.wfile.write(b"250 ok\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as smtp:
        smtp.daemon_threads, smtp.lines, smtp.port = True, [], smtp.server_address[1]
        threading.Thread(target=smtp.serve_forever, args=(0.005,), daemon=True).start()
        yield smtp
        smtp.shutdown()


def with_smtplib(host, port):
    with closing(smtplib.SMTP(host, port, local_hostname="test")) as client:
        client.helo()


def with_asyncio(host, port):
    async def greet():
        reader, writer = await asyncio.open_connection(host, port)
        with closing(writer):
            await reader.readline()
            writer.write(b"EHLO test\r\n")
            await reader.readline()

    asyncio.run(greet())


@pytest.mark.parametrize("greet", [with_smtplib, with_asyncio])
def test_smtp_is_covered(greet, mail_server, recorded):
    with use_cassette(recorded):
        greet("mailhog", mail_server.port)
    with pytest.raises(CassetteError, match="block_network"), use_cassette(recorded):
        greet("smtp.example", mail_server.port)
    assert len(mail_server.lines) == 1
    objection = pytest.raises(CassetteError, match=r'allow_hosts = \["smtp.example"\]')
    with objection as raised, use_cassette(recorded, mode="record"):
        greet("smtp.example", mail_server.port)
    assert "include =" not in str(raised.value)


def test_replay_does_not_fetch_a_roles_credentials(service, path, monkeypatch):
    role = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c"}
    role["Expiration"] = "2999-01-01T00:00:00Z"
    service.answer = lambda request: as_json(role) if "/latest/" in request.url else Raw()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.at("role.example", "/"))
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(path.parent / "absent"))
    for _ in range(2):
        service.requests.clear()
        with use_cassette(path, include="*//s3.example*"):
            url = service.at("s3.example", "")
            s3 = boto3.Session(region_name="us-east-1").client("s3", endpoint_url=url)
            s3.delete_object(Bucket="b_1", Key="k")
    assert not service.requests


def test_a_thread_that_outlives_a_replay_reaches_no_other_machine(service, recorded):
    ended = threading.Event()

    def later():
        ended.wait(10)
        with suppress(CassetteError):
            requests.post(service.at("mail.example"))

    with use_cassette(recorded):
        (thread := threading.Thread(target=later)).start()
    ended.set()
    thread.join()
    assert not service.connections


def test_recording_under_all_names_a_database(server, service, path):
    settings('block_network = "all"')
    with pytest.raises(CassetteError, match=r'allow_hosts = \["db.example"\]'), use_cassette(path):
        say(server, "a")
        socket.create_connection(("db.example", service.server_port)).close()
