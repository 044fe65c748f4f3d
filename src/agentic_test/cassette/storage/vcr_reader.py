"""Read a vcrpy cassette as if we had recorded it."""

from collections.abc import Callable, Iterator
from typing import Any

import httpx
import yaml
from vcr.serialize import deserialize
from vcr.serializers import jsonserializer, yamlserializer

from agentic_test.cassette.interactions import Contents, HttpExchange, RecordedRequest
from agentic_test.cassette.matching.keys import MAX_DEPTH
from agentic_test.cassette.options import Options
from agentic_test.cassette.redaction import credentials
from agentic_test.cassette.redaction.redactor import Redactor
from agentic_test.cassette.storage.damage import damaged
from agentic_test.dialects.failures import outage
from agentic_test.dialects.routing import route_of
from agentic_test.wire.bodies import read_answer, read_body
from agentic_test.wire.messages import Request, Response, lowered

# A small file can stand for a huge one. These bound what aliases repeat and answers unpack to.
MAX_REPEATED_VALUES = 500_000
MAX_GROWTH = 2**28
_LEAST_WEIGHT = MAX_GROWTH // MAX_REPEATED_VALUES
_HARMLESS_PYTHON_TAGS = (
    *("str", "unicode", "tuple"),
    *("object/new:_io.BytesIO", "object/apply:builtins.iter"),
)


def _screen(text: str, name: str) -> None:
    """Older vcrpy releases run the code that a YAML tag names, and all overflow on deep nesting."""
    weight = repeated = 0
    anchors: dict[str | None, int] = {}
    begun: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            # An anchor that is still open holds itself, which has no end.
            size = anchors.get(event.anchor, MAX_GROWTH + 1)
            weight, repeated = weight + size, repeated + size
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = max(len(event.value), _LEAST_WEIGHT)
            weight += anchors[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            begun.append((event.anchor, weight))
            weight += _LEAST_WEIGHT
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = begun.pop()
            anchors[anchor] = weight - before
        _, python, tag = (getattr(event, "tag", None) or "").partition(":python/")
        line = event.start_mark.line + 1 if event.start_mark else 1
        if python and tag not in _HARMLESS_PYTHON_TAGS:
            raise damaged(name, line, f"the tag !!python/{tag} would run code")
        if len(begun) > MAX_DEPTH:
            raise damaged(name, line, f"it has over {MAX_DEPTH} levels")
        if repeated > MAX_GROWTH:
            limits = f"{MAX_REPEATED_VALUES:,} values or {MAX_GROWTH // 2**20} MB"
            raise damaged(name, line, f"its aliases lead nowhere, or repeat over {limits}")


def _headers(headers: Any) -> dict[str, str]:
    return lowered((k, v[0] if isinstance(v, list) else v) for k, v in headers.items() if v)


def request_of(stored: Any) -> Request:
    return Request(stored.method, stored.uri, _headers(stored.headers), read_body(stored.body))


def _unpacked(data: bytes, encoding: str) -> Iterator[bytes]:
    pieces = (data[start : start + 2**14] for start in range(0, len(data), 2**14))
    return httpx.Response(200, headers={"content-encoding": encoding}, content=pieces).iter_bytes()


def _response(stored: dict[str, Any], grow: Callable[[bytes], bytes]) -> Response:
    headers = _headers(stored["headers"])
    if "status_code" in stored:  # How vcrpy stored httpx answers before its version 6.
        status, data = stored["status_code"], read_body(stored["content"])
    else:
        status, data = stored["status"]["code"], read_body(stored["body"]["string"])
    try:
        if encoding := headers.get("content-encoding"):
            data = b"".join(map(grow, _unpacked(data, encoding)))
    except httpx.DecodingError:  # Some of its stubs store the plain body and keep the header.
        if data.startswith(b"\x1f\x8b"):
            raise ValueError("a gzip answer is damaged") from None
    return Response(int(status), headers, read_answer(data, headers.get("content-type", "")))


def _interactions(data: bytes, name: str) -> list[tuple[Request, Response]]:
    unpacked = 0

    def grow(piece: bytes) -> bytes:
        nonlocal unpacked
        if (unpacked := unpacked + len(piece)) > MAX_GROWTH:
            raise damaged(name, 1, f"its answers unpack to over {MAX_GROWTH // 2**20} MB")
        return piece

    try:
        text = data.decode("utf-8-sig")
        if not text.strip():
            raise damaged(name, 1, "the file is empty")
        in_json = text.lstrip().startswith("{")
        if not in_json:
            _screen(text, name)
        requests, responses, *_ = deserialize(text, jsonserializer if in_json else yamlserializer)
        return [
            (request_of(q), _response(answer, grow))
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


def read(data: bytes, name: str, options: Options, redactor: Redactor) -> Contents:
    interactions = _interactions(data, name)
    for request, _ in interactions:
        redactor.secrets.learn(credentials.in_request(request))
    # An outage that a retry got past would only make the replay sleep.
    answered = {(q.url, q.data) for q, response in interactions if not outage(response)}
    exchanges = []
    for request, response in interactions:
        route = route_of(request)
        retried = outage(response, foreign=not route) and (request.url, request.data) in answered
        if (route or options.includes(request)) and not retried:
            question = redactor.request(RecordedRequest.of(request, route))
            exchanges.append(HttpExchange(question, redactor.response(response, question)))
    return Contents(exchanges)
