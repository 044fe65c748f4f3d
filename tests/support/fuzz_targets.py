"""What must hold for any bytes given to our parsers. tests/fuzz.py searches for a breach."""

import json
from contextlib import suppress
from pathlib import Path

from agentic_test.cassette import audit
from agentic_test.cassette.api.reading import PLAIN, read_file
from agentic_test.cassette.interactions import Contents, HttpExchange, RecordedRequest
from agentic_test.cassette.matching.keys import Matcher
from agentic_test.cassette.redaction.redactor import Redactor
from agentic_test.cassette.storage import file_format
from agentic_test.dialects.failures import outage
from agentic_test.errors import CassetteFormatError, InputError
from agentic_test.evals.files.loading import Loader
from agentic_test.reports.cassettes import show
from agentic_test.reports.journal import read_run
from agentic_test.reports.junit import to_junit
from agentic_test.settings import Project
from agentic_test.wire.bodies import EmptyBody
from agentic_test.wire.body_parsing import parse_response_body
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import MEDIA_TYPES

TYPES = [*MEDIA_TYPES, "application/json"]
ROUTES = [
    ("openai-chat", "/v1/chat/completions"),
    ("openai-responses", "/v1/responses"),
    ("anthropic", "/v1/messages"),
    ("gemini", "/v1/models/m:streamGenerateContent"),
    ("bedrock-converse", "/model/m/converse-stream"),
    ("bedrock-invoke", "/model/m/invoke"),
    ("cohere", "/v2/chat"),
    ("ollama", "/api/chat"),
]
NODES = {"hook": {"type": "webhook", "url": "http://*"}, "f": {"type": "tool", "target": "a:f"}}
PROJECT = Project(Path(), {"agent": "a:b", "judge": "openai:m", "nodes": NODES})


def _saved(contents):
    return file_format.write(contents).encode(errors="backslashreplace")


def _value(body):
    return json.dumps(body.value, sort_keys=True)


def answer(data):
    """The first two bytes choose the content type and the dialect."""
    content_type = TYPES[sum(data[:1]) % len(TYPES)]
    dialect, url = ROUTES[sum(data[1:2]) % len(ROUTES)]
    parse_response_body(data[2:], content_type, whole=False)
    body = parse_response_body(data[2:], content_type)
    question, response = RecordedRequest(dialect, "POST", url, EmptyBody()), Response(200, {}, body)
    outage(response)
    with suppress(RecursionError):  # Closing a cassette reports it.
        HttpExchange(question, response).with_redacted_result(Redactor(str.lower))
        stored = file_format.read(_saved(Contents([HttpExchange(question, response)])), "f")
        show(stored)
        replayed = parse_response_body(stored.exchanges[0].response.body.to_bytes(), content_type)
        assert (replayed.kind, _value(replayed)) == (body.kind, _value(body))


def _usable(name, data):
    Path(name).write_bytes(data)
    try:
        contents = read_file(Path(name))
    except CassetteFormatError as error:
        assert str(error).startswith(f"{name}, line ")
        return
    show(contents)
    for exchange in contents.exchanges:
        exchange.response.body.to_bytes()
        with suppress(RecursionError):  # A call reports it.
            Matcher(PLAIN).key(exchange.request)
    with suppress(RecursionError):  # Closing a cassette reports it.
        again = file_format.read(_saved(contents), "f")
        for one, other in zip(contents.exchanges, again.exchanges, strict=True):
            assert _value(one.request.body) == _value(other.request.body)
            assert _value(one.response.body) == _value(other.response.body)


def cassette(data):
    _usable("f.json", data)
    audit.check(Path("f.json"))


def vcrpy_cassette(data):
    _usable("v.yaml", data)


def eval_file(data):
    for name in ("e.yaml", "e.json"):
        Path(name).write_bytes(data)
        loader = Loader(PROJECT, mocks=Path(name))
        loader.load(Path(name))
        assert all(problem.startswith(f"{name}:") for problem in loader.problems), loader.problems


def saved_run(data):
    Path("run.jsonl").write_bytes(data)
    with suppress(InputError):
        run = read_run(Path("run.jsonl"))
        run.to_json(), run.to_markdown(), to_junit(run), run.to_html()


TARGETS = {f.__name__: f for f in (answer, cassette, vcrpy_cassette, eval_file, saved_run)}
