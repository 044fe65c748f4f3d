import gzip
import io
import json
import threading

import aiohttp
import openai
import pytest
import requests
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient
from support.calls import CHAT, body, python, say
from support.clients import turns
from support.loopback import Raw, as_json
from support.stacks import STACKS, fetch

from agentic_test import CassetteMismatchError, CassetteWarning, load_trace, use_cassette

SENT = json.dumps(body("a")).encode()
FIRST = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
REST = b'data: {"choices":[{"delta":{"content":"b"}}]}\n\ndata: [DONE]\n\n'

each_stack = pytest.mark.parametrize("send", STACKS.values(), ids=STACKS)


@pytest.fixture
def gate(server):
    """The server sends the first event, and the rest only once this is set."""
    opened = threading.Event()

    def events():
        yield FIRST
        assert opened.wait(10), "the caller never saw the first event"
        yield REST

    server.answer = lambda _: Raw(events(), "text/event-stream")
    yield opened
    opened.set()


@each_stack
def test_events_pass_through_as_they_arrive(send, server, gate, path):
    with use_cassette(path), send(server.url + CHAT, SENT) as chunks:
        assert next(chunks) == FIRST
        gate.set()
        assert b"".join(chunks) == REST
    for other in STACKS.values():
        with use_cassette(path):
            assert fetch(other, server.url + CHAT, SENT) == FIRST + REST
    assert len(server.requests) == 1


@each_stack
def test_an_abandoned_stream_replays_only_as_far_as_it_was_read(send, server, gate, path):
    for _ in range(2):
        with use_cassette(path), send(server.url + CHAT, SENT) as chunks:
            assert next(chunks) == FIRST
    assert len(server.requests) == 1
    with pytest.raises(CassetteMismatchError, match="read further"), use_cassette(path):
        fetch(send, server.url + CHAT, SENT)


def test_a_stream_left_open_by_an_sdk_is_kept_as_cut(server, keys, gate, path):
    for _ in range(2):
        with use_cassette(path):
            sdk = openai.OpenAI()
            events = sdk.chat.completions.create(model="m", messages=turns("a"), stream=True)
            assert next(events).choices[0].delta.content == "a"
    assert '"cut": true' in path.read_text()


@each_stack
def test_a_stream_that_breaks_reaches_the_caller_and_is_not_recorded(send, server, path):
    def events():
        yield FIRST
        raise ConnectionResetError

    server.answer = lambda _: Raw(events(), "text/event-stream")
    with pytest.warns(CassetteWarning, match="never recorded"), use_cassette(path):
        with pytest.raises(Exception, match=r"(?i)incomplete|prematurely|not completed"):
            fetch(send, server.url + CHAT, SENT)
        assert not path.exists()
    assert not path.exists()


@each_stack
@pytest.mark.parametrize("chunked", [False, True])
def test_gzip_is_stored_readable(send, chunked, server, path):
    packed = gzip.compress(b'{"said": "readable"}')
    sent = [packed[:9], packed[9:]] if chunked else packed
    server.answer = lambda _: Raw(sent, headers={"content-encoding": "gzip"})
    for _ in range(2):
        with use_cassette(path):
            data = fetch(send, server.url + CHAT, gzip.compress(SENT), {"content-encoding": "gzip"})
            assert json.loads(data) == {"said": "readable"}
    assert '"said": "readable"' in path.read_text()
    assert '"content": "a"' in path.read_text()
    assert len(server.requests) == 1


@each_stack
def test_an_iterator_is_sent_whole_and_binary_comes_back_exact(send, server, path):
    audio = bytes(range(256)) * 900
    server.answer = lambda _: Raw(audio, "audio/mpeg")
    for _ in range(2):
        with use_cassette(path):
            assert fetch(send, f"{server.url}/v1/audio/speech", iter([SENT[:7], SENT[7:]])) == audio
    assert [request.data for request in server.requests] == [SENT]


async def test_an_upload_matches_whatever_its_boundary_and_stack(server, keys, path):
    audio, url = b"\xff\xfe\r\n--x\r\n" * 50, f"{server.url}/v1/audio/transcriptions"
    server.answer = lambda _: as_json({"text": "heard"})

    def transcribe(content):
        file = ("a.wav", io.BytesIO(content), "audio/wav")
        return openai.OpenAI().audio.transcriptions.create(model="m", file=file).text

    for _ in range(2):
        with use_cassette(path):
            assert transcribe(audio) == "heard"
    with use_cassette(path):
        answer = requests.post(url, {"model": "m"}, files={"file": ("a.wav", audio, "audio/wav")})
        assert answer.json() == {"text": "heard"}
    form = aiohttp.FormData({"model": "m"})
    form.add_field("file", audio, filename="a.wav", content_type="audio/wav")
    async with use_cassette(path), aiohttp.ClientSession() as session:
        assert await (await session.post(url, data=form)).json() == {"text": "heard"}
    assert len(server.requests) == 1
    assert audio in server.requests[0].data
    with pytest.raises(CassetteMismatchError, match=r"\$\.file\.content"), use_cassette(path):
        transcribe(audio + b"\xff")


def test_an_application_in_the_same_process_runs_and_its_own_call_is_recorded(server, path):
    runs = []

    def gateway(_):
        runs.append(1)
        return JSONResponse(say(server, "inner"))

    application = TestClient(Starlette(routes=[Route(CHAT, gateway, methods=["POST"])]))
    for _ in range(2):
        with use_cassette(path):
            assert application.post(CHAT, json=body("outer")).json() == "You said: inner"
    assert (len(runs), len(server.requests), load_trace(path).steps) == (2, 1, 1)


NESTED_BLOCKS = """
import aiohttp, httpx2, pytest, threading, urllib3
from concurrent.futures import ThreadPoolExecutor
from agentic_test import use_cassette

classes = (httpx2.Client, urllib3.HTTPConnectionPool, aiohttp.ClientSession)
classes += (threading.Thread, ThreadPoolExecutor)
before = [dict(vars(kind)) for kind in classes]
with pytest.raises(ZeroDivisionError), use_cassette("outer.json"), use_cassette("inner.json"):
    assert all(dict(vars(kind)) != was for kind, was in zip(classes, before, strict=True))
    raise ZeroDivisionError
assert [dict(vars(kind)) for kind in classes] == before
"""


def test_nothing_stays_patched():
    """It needs a process of its own: a thread that outlives an earlier test keeps the patches."""
    result = python("-c", NESTED_BLOCKS)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_stack_that_is_not_installed_is_left_out(server, path):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['httpx2', 'aiohttp', 'botocore', 'aiobotocore']))\n"
        "import agentic_test, httpx\n"
        f"with agentic_test.use_cassette({str(path)!r}):\n"
        f"    httpx.post({server.url + CHAT!r}, content={SENT!r})"
    )
    assert python("-c", script).stderr == ""
    assert load_trace(path).answer == "You said: a"
