"""Every argument of a recorded tool counts, and its exception comes back whole."""

import dataclasses
import functools
import io
import json
import logging
import re
import sqlite3
import sys
import threading
import types
import urllib.error
import urllib.request
from email.message import EmailMessage
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import aiohttp
import attrs
import httpx
import msgspec
import numpy
import openai
import pydantic
import pytest
import requests
from pydantic import BaseModel, ConfigDict, Field, SecretBytes, model_serializer
from pydantic_settings import BaseSettings

from agentic_test import CassetteError, CassetteMismatchError, use_cassette
from agentic_test.tools.errors import rebuild_error, store_checked_error
from agentic_test.tools.typed_values import UnstorableError, store

RAN = []


def send(message, context=None):
    RAN.append(message)
    return "sent"


def attempt(action):
    return action()


def add(basket):
    basket.to += "!"


@pytest.fixture
def recorded(path, monkeypatch):
    module = types.ModuleType("mail_tools")
    module.send, module.attempt, module.add = send, attempt, add
    monkeypatch.setitem(sys.modules, "mail_tools", module)
    RAN.clear()
    tools = [f"mail_tools:{name}" for name in ("send", "attempt", "add")]
    return functools.partial(use_cassette, path, tools=tools)


class Plain:
    def __init__(self, to):
        self.to, self.lock, self.me = to, threading.Lock(), self

    def render(self):
        return self.to


class Private:
    __slots__ = ("_to",)

    def __init__(self, to):
        self._to = to


@attrs.define
class Attrs:
    to: str


class Struct(msgspec.Struct):
    to: str


@dataclasses.dataclass
class Deps:
    to: str
    database: object = dataclasses.field(default_factory=lambda: sqlite3.connect(":memory:"))


def email(to):
    message = EmailMessage()
    message.set_content("Your invoice")
    message.add_attachment(to.encode(), maintype="text", subtype="plain")
    return message


MAKERS = {
    "a plain class": Plain,
    "slots": Private,
    "attrs": Attrs,
    "msgspec": Struct,
    "a dataclass with a connection": Deps,
    "an email": email,
    "in a list": lambda to: [{"to": Plain(to)}],
    "in a set": lambda to: {Plain(to), Plain("bob")},
    "a file": lambda to: io.StringIO(to),
    "a pattern": re.compile,
    "a range": lambda to: range(len(to)),
    "an array": lambda to: numpy.array([to, None]),
    "a closure": lambda to: lambda: to,
    "a partial": lambda to: functools.partial(print, to),
    "a view": lambda to: {to: 1}.keys(),
    "a mock": lambda to: mock.Mock(to=to),
    "a URL": lambda to: httpx.URL(f"http://127.0.0.1/{to}"),
    "a request": lambda to: httpx.Request("POST", "http://127.0.0.1/", json=to),
    "only its class": lambda to: dataclasses.make_dataclass(to, ["amount"])(5),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("name", ["message", "context"])
def test_an_argument_of_any_class_counts(kind, name, recorded):
    def run(to):
        with recorded():
            return send(**{"message": "", name: MAKERS[kind](to)})

    assert (run("ann"), run("ann"), len(RAN)) == ("sent", "sent", 1)
    with pytest.raises(CassetteMismatchError):
        run("everyone")


class Settings(BaseSettings):
    region: str = "north"


def test_connections_clients_loggers_and_settings_do_not_count(recorded, path):
    client = openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:9")
    others = [client, httpx.Client(), requests.Session(), logging.getLogger(), Settings()]
    with recorded():
        for other in others:
            send("hi", other)
        send({"settings": Settings(), "client": client})
    stored = [one["request"]["json"] for one in json.loads(path.read_text())["exchanges"]]
    assert stored[:-1] == [{"message": "hi"}] * len(others)
    assert "north" not in path.read_text() and "dummy" not in path.read_text()


@pytest.mark.parametrize("ignore", [None, "$.context"])
def test_an_argument_that_cannot_be_read_must_be_ignored(ignore, recorded, path):
    def run():
        with recorded(ignore=ignore):
            send("hi", [Plain("ann"), (row for row in "ab")])

    if ignore:
        run(), run()
        assert len(RAN) == 1 and "ann" not in path.read_text()
    else:
        with pytest.raises(CassetteError, match=r'context\[1\] is a generator.*"\$.context"'):
            run()
        assert not RAN


def test_an_argument_that_a_tool_has_changed_fails_the_recording(recorded):
    basket = Plain("ann")
    with pytest.raises(CassetteError, match=r"add has changed message.*run_tools"), recorded():
        add(basket)
        send(basket)


class User(BaseModel):
    name: str
    ssn: str = Field("078-05-1120", exclude=True)
    pin: int = Field(4711, exclude=True)
    _code: int = 0


@pydantic.dataclasses.dataclass
class Card:
    number: str = Field("078-05-1120", exclude=True)


def test_an_older_recording_matches_without_what_it_lacks(recorded, path):
    def run(name):
        with recorded():
            send([Plain("ann"), User(name=name), types.SimpleNamespace(_id=1)], Deps("ann"))

    run("Ann")
    contents = json.loads(path.read_text())
    older = ["<Plain>", {"name": "Ann", "ssn": "078-05-1120", "pin": 4711}, {"_id": 1}]
    contents["exchanges"][0]["request"]["json"] = {"message": older}
    path.write_text(json.dumps(contents))
    run("Ann")
    assert len(RAN) == 1
    with pytest.raises(CassetteMismatchError):
        run("Bob")


def test_what_a_model_keeps_to_itself_is_never_stored(recorded, path):
    def refuse():
        raise ValueError(user)

    user, login = User(name="Ann"), Plain(SecretBytes(b"hunter2"))
    user._code, login._password = 4712, "hunter3"
    with recorded():
        send([user, Card(), {"a": Plain(user)}], login)
        attempt(lambda: [user, Card()])
        with pytest.raises(ValueError):
            attempt(refuse)
    assert not re.search(r"078-05|\b471[12]\b|hunter", path.read_text())


class Wrapped(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    amount: complex
    ssn: str = Field("078-05-1120", exclude=True)


class Talkative(Wrapped):
    @model_serializer(mode="wrap")
    def everything(self, write):
        return write(self) | {"ssn": self.ssn}


def test_nor_is_it_stored_of_a_model_that_only_pydantic_can_write():
    assert store(Wrapped(amount=1j))["$value"] == {"json": {"amount": "1j"}}
    with pytest.raises(UnstorableError):
        store(Talkative(amount=1j))


@pytest.fixture(scope="module")
def busy():
    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(429)
            self.send_header("Retry-After", "7")
            self.send_header("Set-Cookie", "id=hunter2")
            self.end_headers()
            self.wfile.write(b'{"error": "busy"}')

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def again(error):
    text = json.dumps(store_checked_error(error))
    assert "hunter" not in text
    return rebuild_error(json.loads(text))


def of_response(error):
    return error.response.status_code, error.response.headers["retry-after"], error.response.json()


def by_openai(url):
    openai.OpenAI(api_key="hunter3", base_url=url, max_retries=0).models.list()


LOGIN = {"Authorization": "Bearer hunter3"}
CLIENTS = {
    "requests": (lambda url: requests.get(url, headers=LOGIN).raise_for_status(), of_response),
    "httpx": (lambda url: httpx.get(url, headers=LOGIN).raise_for_status(), of_response),
    "openai": (by_openai, of_response),
    "urllib": (urllib.request.urlopen, lambda e: (e.code, e.headers["retry-after"], json.load(e))),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_an_http_error_keeps_its_response(client, busy):
    get, read = CLIENTS[client]
    with pytest.raises(Exception) as live:
        get(busy)
    replayed = again(live.value)
    assert read(replayed) == read(live.value) == (429, "7", {"error": "busy"})
    assert (type(replayed), str(replayed)) == (live.type, str(live.value))


@pytest.mark.parametrize("client", CLIENTS)
def test_a_refused_connection_can_be_recorded(client):
    with pytest.raises(Exception) as live:
        CLIENTS[client][0]("http://127.0.0.1:9/")
    replayed = again(live.value)
    assert isinstance(replayed, live.type) and str(replayed) == str(live.value)
    if client == "urllib":
        assert isinstance(replayed.reason, ConnectionRefusedError)


async def test_the_errors_of_aiohttp(busy):
    async with aiohttp.ClientSession(headers=LOGIN, raise_for_status=True) as session:
        with pytest.raises(aiohttp.ClientResponseError) as live:
            await session.get(busy)
        assert again(live.value).headers["retry-after"] == "7"
        with pytest.raises(aiohttp.ClientConnectorError) as live:
            await session.get("http://127.0.0.1:9/")
        assert again(live.value).port == 9


class OutOfStock(Exception):
    __slots__ = ("left",)


def test_attributes_outside_the_dict_and_inner_errors_are_kept():
    error = OutOfStock()
    error.left, error.tries = 0, [KeyError("a")]
    assert (again(error).left, repr(again(error).tries)) == (0, "[KeyError('a')]")
    assert again(ImportError("no", name="shop")).name == "shop"
    assert again(UnicodeDecodeError("ascii", b"\xff", 0, 1, "no")).object == b"\xff"


def test_an_attribute_that_cannot_be_stored_fails_the_recording(recorded):
    def refuse():
        error = OutOfStock()
        error.order = Plain("ann")
        raise error

    with pytest.raises(CassetteError, match="attribute order of the OutOfStock"), recorded():
        attempt(refuse)
