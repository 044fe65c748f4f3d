"""Read a vcrpy cassette as if we had recorded it."""

from typing import Any

import yaml
from vcr.serialize import deserialize
from vcr.serializers import jsonserializer, yamlserializer

from agentic_test.cassette import credentials
from agentic_test.cassette.cleaning import Cleaner
from agentic_test.cassette.exchange import Contents, Exchange, Question
from agentic_test.cassette.file_format import damaged
from agentic_test.cassette.matching import MAX_DEPTH
from agentic_test.cassette.options import Options
from agentic_test.dialects.endings import outage
from agentic_test.dialects.routing import route_of
from agentic_test.wire.bodies import read_answer, read_body
from agentic_test.wire.messages import Request, Response, decompress, lowered

MAX_ALIASES = 1000
_HARMLESS_PYTHON_TAGS = (
    *("str", "unicode", "tuple"),
    *("object/new:_io.BytesIO", "object/apply:builtins.iter"),
)


def _screen(text: str, name: str) -> None:
    """Older vcrpy releases run the code that a YAML tag names, and all overflow on deep nesting."""
    depth = aliases = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        _, python, tag = (getattr(event, "tag", None) or "").partition(":python/")
        line = event.start_mark.line + 1 if event.start_mark else 1
        if python and tag not in _HARMLESS_PYTHON_TAGS:
            raise damaged(name, line, f"the tag !!python/{tag} would run code")
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            raise damaged(name, line, f"it has over {MAX_DEPTH} levels or {MAX_ALIASES} aliases")


def _headers(headers: Any) -> dict[str, str]:
    return lowered((k, v[0] if isinstance(v, list) else v) for k, v in headers.items() if v)


def request_of(stored: Any) -> Request:
    return Request(stored.method, stored.uri, _headers(stored.headers), read_body(stored.body))


def _response(stored: dict[str, Any]) -> Response:
    headers = _headers(stored["headers"])
    if "status_code" in stored:  # How vcrpy stored httpx answers before its version 6.
        status, data = stored["status_code"], read_body(stored["content"])
    else:
        status, data = stored["status"]["code"], read_body(stored["body"]["string"])
    try:
        data = decompress(data, headers.get("content-encoding", ""))
    except Exception:  # Some of its stubs store the plain body and keep the header.
        if data.startswith(b"\x1f\x8b"):
            raise ValueError("a gzip answer is damaged") from None
    return Response(int(status), headers, read_answer(data, headers.get("content-type", "")))


def _interactions(data: bytes, name: str) -> list[tuple[Request, Response]]:
    try:
        text = data.decode("utf-8-sig")
        if not text.strip():
            raise damaged(name, 1, "the file is empty")
        in_json = text.lstrip().startswith("{")
        if not in_json:
            _screen(text, name)
        requests, responses, *_ = deserialize(text, jsonserializer if in_json else yamlserializer)
        return [
            (request_of(q), _response(answer))
            for q, answer in zip(requests, responses, strict=True)
        ]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"this is not valid YAML ({error.problem})"
        if "\n<<<<<<< " in f"\n{text}":
            cause = "the file has an unresolved merge conflict"
        raise damaged(name, line, cause) from None
    except (
        yaml.YAMLError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as e:
        detail = f"it lacks {e}" if isinstance(e, KeyError) else type(e).__name__
        raise damaged(name, 1, f"vcrpy cannot read this as a cassette ({detail})") from None


def read(data: bytes, name: str, options: Options, cleaner: Cleaner) -> Contents:
    interactions = _interactions(data, name)
    for request, _ in interactions:
        cleaner.secrets.learn(credentials.in_request(request))
    # An outage that a retry got past would only make the replay sleep.
    answered = {(q.url, q.data) for q, response in interactions if not outage(response)}
    exchanges = []
    for request, response in interactions:
        route = route_of(request)
        retried = outage(response, foreign=not route) and (request.url, request.data) in answered
        if (route or options.includes(request)) and not retried:
            question = cleaner.request(Question.of(request, route))
            exchanges.append(Exchange(question, cleaner.response(response, question)))
    return Contents(exchanges)
