"""What must hold for any bytes given to our parsers. tests/fuzz.py searches for a breach."""

import json
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

from mcp.types import jsonrpc_message_adapter

from agentic_test import (
    CaseResult,
    CassetteError,
    EvalCheck,
    RunReport,
    load_cases,
    load_traces,
    use_cassette,
)
from agentic_test.analysis import audit
from agentic_test.analysis.scoring import Expectation, score
from agentic_test.api.reading import PLAIN, read_file
from agentic_test.cassette.interactions import Contents, HttpExchange, McpCall, RecordedRequest
from agentic_test.cassette.matching.keys import Matcher
from agentic_test.cassette.storage import file_format, writing
from agentic_test.dialects.failures import outage
from agentic_test.errors import CassetteFormatError, InputError
from agentic_test.evals.files.loading import Loader
from agentic_test.project.settings import Project
from agentic_test.redaction.redactor import Redactor
from agentic_test.reports.cassettes import show
from agentic_test.reports.journal import read_run
from agentic_test.reports.reporters import to_junit
from agentic_test.tools.mcp import messages as mcp
from agentic_test.wire.bodies import EmptyBody, parse_response_body
from agentic_test.wire.jsontext import NOT_JSON, parse
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import MEDIA_TYPES
from agentic_test.wire.websocket import conversation_for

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
SOCKET_PATHS = [
    "/v1/responses",
    "/v1/realtime",
    "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent",
]
NODES = {"hook": {"type": "webhook", "url": "http://*"}, "f": {"type": "tool", "target": "a:f"}}
PROJECT = Project(Path(), {"agent": "a:b", "judge": "openai:m", "nodes": NODES})


def _saved(contents):
    return writing.write(contents).encode(errors="backslashreplace")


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


def dataset(data):
    for name in ("d.csv", "d.tsv", "d.jsonl", "d.json"):
        Path(name).write_bytes(data)
        with _refused_by_name(name), warnings.catch_warnings(action="ignore"):
            names = [case.name for case in load_cases(name)]
            assert names and len(set(names)) == len(names)


@contextmanager
def _refused_by_name(name):
    try:
        yield
    except InputError as error:
        assert str(error).startswith(name), error


def traces(data):
    Path("t.json").write_bytes(data)
    checks = [EvalCheck.valid_tool_arguments(), EvalCheck.max_tokens(9), EvalCheck.stable_prefix()]
    with _refused_by_name("t.json"):
        for trace in load_traces("t.json"):
            trial = score(trace, Expectation(checks, None), Redactor())
            # The first may fail on a tool's schema, which is the user's data.
            errors = [check.reason for check in trial.checks[1:] if check.undecided == "error"]
            assert all("RecursionError" in reason for reason in errors), errors
            run = RunReport(name="t", cases=[CaseResult(name="c", attempts=[trial])])
            run.to_json(), run.to_html()


def mcp_messages(data):
    """The first line is a client's request, and the others are a server's messages for it."""
    try:
        # The client lets nothing else through.
        parsed = map(jsonrpc_message_adapter.validate_json, data.splitlines())
        request, *answers = (
            one.model_dump(by_alias=True, mode="json", exclude_unset=True) for one in parsed
        )
    except (ValueError, RecursionError):
        return
    if not {"id", "method"} <= request.keys():
        return
    with suppress(RecursionError):  # Closing a cassette reports it.
        asked = mcp.request_of("server", request).redacted(Redactor())
        call = McpCall(asked, list(map(mcp.to_store, answers))).with_redacted_result(Redactor())
        stored = file_format.read(_saved(Contents([call])), "f")
        show(stored)
        [again] = stored.interactions
        assert Matcher(PLAIN).key(again.request) == Matcher(PLAIN).key(asked)
        assert len([mcp.to_send(one, request, "1") for one in again.messages]) == len(answers)


def _talk(url, sent, answers):
    """Send one frame, and return those that come back. A server is played if one is needed."""
    conversation, replayed = conversation_for(url, {}), []
    conversation.live = conversation.open()
    if conversation.send(sent):
        conversation.live = True
        for frame in answers:
            conversation.received(frame)
    while (frame := conversation.next_replayed()) is not None:
        replayed.append(frame)
    conversation.close()
    return replayed


def websocket_frames(data):
    """The first byte chooses the API. Then come a client's frame and a server's, a line each."""
    url = f"ws://127.0.0.1:9{SOCKET_PATHS[sum(data[:1]) % len(SOCKET_PATHS)]}"
    sent, *answers = (
        line if line.startswith(b" ") else line.decode(errors="replace")  # A space makes it binary.
        for line in data[1:].split(b"\n")
    )
    Path("w.json").unlink(missing_ok=True)
    with warnings.catch_warnings(action="ignore"):
        try:
            with use_cassette("w.json", mode="record") as recorded:
                _talk(url, sent, answers)
        except CassetteError as error:
            assert "too deeply" in str(error) or "levels" in str(error), error
            return
        recorded.trace.missing_evidence, recorded.trace.tool_calls, recorded.trace.usage  # noqa: B018
        if Path("w.json").exists() and not read_file(Path("w.json")).incomplete:
            with use_cassette("w.json", mode="replay"):  # A fresh recording always replays.
                replayed = _talk(url, sent, answers)
            assert len(replayed) <= len(answers)
            for frame, answer in zip(replayed, answers, strict=False):
                is_same = frame == answer or parse(frame) == parse(answer) is not NOT_JSON
                assert is_same or "REDACTED" in str(frame), (frame, answer)
            show(read_file(Path("w.json")))


_OF_FILES = cassette, vcrpy_cassette, eval_file, saved_run, dataset, traces
TARGETS = {f.__name__: f for f in (*_OF_FILES, answer, mcp_messages, websocket_frames)}
