"""Read a vcrpy cassette as if we had recorded it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import yaml
from vcr.serialize import deserialize
from vcr.serializers import jsonserializer, yamlserializer

from agentic_test.cassette.interactions import Contents, HttpExchange, Interaction, RecordedRequest
from agentic_test.cassette.matching.keys import MAX_DEPTH
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage.damage import damaged
from agentic_test.dialects.failures import outage
from agentic_test.dialects.routing import is_login, route_of
from agentic_test.files import decode_text
from agentic_test.redaction.redactor import Redactor
from agentic_test.wire.bodies import body_bytes, parse_response_body
from agentic_test.wire.messages import (
    Request,
    Response,
    TooLargeError,
    decompress,
    lowercase_headers,
)

# A small file can expand to a huge one. These limit what aliases repeat and bodies unpack to.
MAX_REPEATED_VALUES = 500_000
MAX_GROWTH = 2**28
_LEAST_WEIGHT = MAX_GROWTH // MAX_REPEATED_VALUES
_HARMLESS_PYTHON_TAGS = (
    *("str", "unicode", "tuple"),
    *("object/new:_io.BytesIO", "object/apply:builtins.iter"),
)

# One of vcrpy's requests, and its response.
StoredPair = tuple[Any, dict[str, Any]]


def _refuse_unsafe_yaml(text: str, name: str) -> None:
    """Refuse YAML that vcrpy cannot load safely.

    Older releases run the code that a tag names, and all releases overflow on deep nesting.
    """
    weight = repeated = 0
    anchors: dict[str | None, int] = {}
    begun: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            # An alias of an anchor that is still open would expand for ever.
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


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _headers(headers: Any) -> dict[str, str]:
    return lowercase_headers(
        (name, value)
        for name, values in headers.items()
        if values
        # A repeated header is mostly vcrpy's doing, but each cookie has a header of its own.
        for value in _listed(values)[: None if str(name).lower() == "set-cookie" else 1]
    )


class _Unzipper:
    """Decompresses the bodies of one file, up to a limit for all of them together."""

    def __init__(self) -> None:
        self._left = MAX_GROWTH

    def plain(self, data: bytes, headers: dict[str, str]) -> bytes:
        """The body without its Content-Encoding, which is removed from the headers."""
        if not (encoding := headers.pop("content-encoding", "")):
            return data
        try:
            data = decompress(data, encoding, limit=self._left)
        except httpx.DecodingError:  # Some of vcrpy's stubs store the plain body with the header.
            if data.startswith(b"\x1f\x8b"):
                raise ValueError("a gzip body is damaged") from None
        self._left -= len(data)
        return data


def _request(stored: Any, unzipper: _Unzipper) -> Request:
    headers = _headers(stored.headers)
    data = unzipper.plain(body_bytes(stored.body), headers)
    return Request(stored.method, stored.uri, headers, data)


def request_of(stored: Any) -> Request:
    """One of vcrpy's requests as one of ours."""
    return _request(stored, _Unzipper())


def _response(stored: dict[str, Any], unzipper: _Unzipper) -> Response:
    headers = _headers(stored["headers"])
    if "status_code" in stored:  # vcrpy stored httpx responses this way before version 6.
        status, data = stored["status_code"], body_bytes(stored["content"])
    else:
        status, data = stored["status"]["code"], body_bytes(stored["body"]["string"])
    data = unzipper.plain(data, headers)
    body = parse_response_body(data, headers.get("content-type", ""))
    return Response(int(status), headers, body, raw=data)


def deserialized(data: bytes, name: str, serializer: Any = None) -> list[StoredPair]:
    """A file's requests and responses as vcrpy holds them. A project may have its `serializer`."""
    with _reporting_damage(name, data):
        text = decode_text(data)
        if not text.strip():
            raise damaged(name, 1, "the file is empty")
        in_json = text.lstrip().startswith("{")
        if serializer in (None, yamlserializer, jsonserializer):
            serializer = jsonserializer if in_json else yamlserializer
        if serializer is yamlserializer:
            _refuse_unsafe_yaml(text, name)
        requests, responses, *_ = deserialize(text, serializer)
        return list(zip(requests, responses, strict=True))


def converted(pairs: Iterable[StoredPair], name: str) -> list[tuple[Request, Response]]:
    """vcrpy's requests and responses as ours. `name` is that of their file."""
    unzipper = _Unzipper()
    with _reporting_damage(name):
        return [(_request(sent, unzipper), _response(answer, unzipper)) for sent, answer in pairs]


@contextmanager
def _reporting_damage(name: str, data: bytes = b"") -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        raise damaged(name, 1, f"its bodies unpack to over {MAX_GROWTH // 2**20} MB") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"this is not valid YAML ({error.problem})"
        if b"\n<<<<<<< " in b"\n" + data:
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
    """The model calls in a vcrpy cassette, and the calls that `include=` names, redacted."""
    interactions = converted(deserialized(data, name), name)
    redactor.secrets.learn_from(*(request for request, _ in interactions))
    # Leave out an outage that a retry got past: it would only make the SDK sleep in replay.
    answered = {(sent.url, sent.data) for sent, response in interactions if not outage(response)}
    exchanges: list[Interaction] = []
    for request, response in interactions:
        route = route_of(request)
        retried = (
            outage(response, is_service_call=not route) and (request.url, request.data) in answered
        )
        if (route or options.includes(request)) and not (retried or is_login(request)):
            recorded = RecordedRequest.of(request, route).redacted(redactor)
            exchanges.append(HttpExchange(recorded, response).with_redacted_result(redactor))
    return Contents(exchanges)
