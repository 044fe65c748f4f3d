"""The cassette file, version 1. docs/formats.md describes it.

It is checked by hand and not by pydantic: opening a cassette is on the path of every test.
"""

import base64
import json
import re
from collections.abc import Collection
from typing import Any

from agentic_test.cassette.event_lines import EventLines, parse_with_event_lines
from agentic_test.cassette.exchange import Contents, Exchange, Question
from agentic_test.cassette.layout import OnePerLine, Spread, lay_out
from agentic_test.cassette.references import Packer, Unpacker
from agentic_test.dialects.loose import Json
from agentic_test.dialects.routing import DIALECTS
from agentic_test.errors import CassetteFormatError
from agentic_test.wire.bodies import ANSWER_KINDS, REQUEST_KINDS, Body
from agentic_test.wire.jsontext import NOT_JSON, parse
from agentic_test.wire.messages import Response

FORMAT = "agentic-test cassette"
VERSION = 1
HEAD_SIZE = 400

_RESTORE = "Restore it from version control, or record it again with AGENTIC_RECORD=1."
_CONFLICT = re.compile(rb"^(?:<{7}|>{7}|={7})(?: |\r?$)", re.M)
_TOP = {"format": str, "version": int, "incomplete": bool, "exchanges": list}
_EXCHANGE = {"purpose": str, "request": dict, "response": dict}
_BODIES: dict[str, Any] = {
    "json": object,
    "text": str,
    "base64": str,
    "form": dict,
    "multipart": dict,
}
_REQUEST: dict[str, type] = {"dialect": str, "method": str, "url": str}
_REQUEST |= {kind: _BODIES.get(kind, dict) for kind in REQUEST_KINDS}
_RESPONSE = {"status": int, "headers": dict, "cut": bool}
_RESPONSE |= {kind: _BODIES.get(kind, (list, EventLines)) for kind in ANSWER_KINDS}
_EVENT = {"data": object, "headers": dict, "envelope": dict, "unterminated": bool}
_EVENT |= dict.fromkeys(("event", "text", "id", "retry", "raw"), str)


def _write_body(body: Body) -> Json:
    if body.kind == "empty":
        return {}
    return {body.kind: OnePerLine(body.value) if body.streamed else body.value}


def _write_exchange(exchange: Exchange) -> Json:
    question, response = exchange.request, exchange.response
    request = {"dialect": question.dialect, "method": question.method, "url": question.url}
    answer = {"status": response.status, "headers": dict(response.headers)}
    return {
        **({"purpose": exchange.purpose} if exchange.purpose else {}),
        "request": request | _write_body(question.body),
        "response": answer | ({"cut": True} if response.cut else {}) | _write_body(response.body),
    }


def write(contents: Contents) -> str:
    packer = Packer()
    exchanges = []
    for exchange in contents.exchanges:
        packed = packer.pack(_write_exchange(exchange))
        exchanges.append(Spread(packed, response=Spread(packed["response"])))
    top = Spread(format=FORMAT, version=VERSION)
    if contents.incomplete:
        top["incomplete"] = True
    top["exchanges"] = exchanges
    return lay_out(top) + "\n"


def _check(value: Any, what: str, types: dict[str, Any], required: Collection[str] = ()) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is no JSON object")
    for key, inner in value.items():
        if key not in types:
            raise ValueError(f'{what} has the unknown key "{key}"')
        if not isinstance(inner, types[key]):
            raise ValueError(f'"{key}" in {what} is a {type(inner).__name__}, which it cannot be')
    for key in required:
        if key not in value:
            raise ValueError(f'{what} lacks "{key}"')


def _read_body(holder: Json, kinds: Collection[str]) -> Body:
    present = [kind for kind in holder if kind in kinds]
    if len(present) > 1:
        raise ValueError(f"it has two bodies, {' and '.join(present)}")
    return Body(present[0], holder[present[0]]) if present else Body()


def _read_response(response: Json) -> Response:
    _check(response, "the response", _RESPONSE, ("status", "headers"))
    body = _read_body(response, ANSWER_KINDS)
    texts = list(response["headers"].values())
    if body.streamed:
        for event in body.value.odd if isinstance(body.value, EventLines) else body.value:
            if not (type(event) is dict and len(event) == 1 and "data" in event):
                _check(event, "an event", _EVENT)
                texts += event.get("headers", {}).values()
    elif body.kind == "base64":
        base64.b64decode(body.value, validate=True)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a header's value is no text")
    return Response(response["status"], response["headers"], body, response.get("cut", False))


def _read_exchange(exchange: Any, unpacker: Unpacker) -> Exchange:
    _check(exchange, "it", _EXCHANGE, ("request", "response"))
    request = exchange["request"]
    _check(request, "the request", _REQUEST, ("dialect", "method", "url"))
    if request["dialect"] not in DIALECTS:
        raise ValueError(f'the dialect "{request["dialect"]}" is unknown to this version')
    if not (
        request["method"].isascii() and request["method"].isalpha() and request["method"].isupper()
    ):
        raise ValueError(f"{request['method']!r} is no HTTP method")
    unpacker.unpack(exchange)
    body = _read_body(request, REQUEST_KINDS)
    question = Question(request["dialect"], request["method"], request["url"], body)
    return Exchange(question, _read_response(exchange["response"]), exchange.get("purpose", ""))


def is_ours(data: bytes) -> bool:
    """Whether a file that starts so is a cassette, damaged or not."""
    return f'"{FORMAT}"'.encode() in data[:HEAD_SIZE]


def damaged(name: str, line: int, cause: str, remedy: str = _RESTORE) -> CassetteFormatError:
    return CassetteFormatError(f"{name}, line {line}: {cause}. {remedy}")


def _line(data: bytes, pattern: bytes) -> int:
    found = re.search(pattern, data, re.M)
    return data.count(b"\n", 0, found.start()) + 1 if found else 1


def _parse(data: bytes, name: str) -> Any:
    if (value := parse_with_event_lines(data) or parse(data)) is not NOT_JSON:
        return value
    try:
        return json.loads(data)  # It also reads a BOM and UTF-16, and says where an error is.
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise damaged(name, 1, "the file is empty") from None
        if _CONFLICT.search(data):
            line = _line(data, _CONFLICT.pattern)
            remedy = "Keep one side whole, or record it again with AGENTIC_RECORD=1."
            raise damaged(name, line, "the file has an unresolved merge conflict", remedy) from None
        if data.startswith(b"version https://git-lfs"):
            raise damaged(name, 1, "this is a Git LFS pointer", "Run git lfs pull.") from None
        text = error.doc.strip()
        last_line = error.doc.rstrip().count("\n") + 1
        ran_out = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        if text[0] == "{" and (ran_out or (error.lineno >= last_line and text[-1] != "}")):
            raise damaged(name, last_line, "the file is truncated: it ends too early") from None
        raise damaged(name, error.lineno, f"this is not valid JSON ({error.msg})") from None
    except UnicodeDecodeError as error:
        cut = error.end >= len(error.object)
        cause = "the file is truncated inside a character" if cut else "this is not UTF-8 text"
        raise damaged(name, data.count(b"\n", 0, error.start) + 1, cause) from None
    except (ValueError, RecursionError):
        raise damaged(name, 1, "a value is nested too deeply or a number is too long") from None


def read(data: bytes, name: str) -> Contents:
    top = _parse(data, name)
    version = top.get("version") if isinstance(top, dict) else None
    if isinstance(top, dict) and "interactions" in top:
        remedy = f"Convert it with: agentic-test cassette import {name}"
        raise damaged(name, 1, "this is a vcrpy cassette in JSON", remedy)
    if isinstance(version, int) and version > VERSION:
        cause = f"format version {version} is newer than this release reads ({VERSION})"
        raise damaged(name, _line(data, rb'"version"'), cause, "Upgrade agentic-test.")
    try:
        _check(top, "the file", _TOP, ("format", "version", "exchanges"))
        if (top["format"], version) != (FORMAT, VERSION):
            raise ValueError(f"its format is {top['format']!r}, version {version}")
    except ValueError as error:
        raise damaged(name, 1, f"this is no agentic-test cassette: {error}") from None
    unpacker = Unpacker()
    exchanges: list[Exchange] = []
    for exchange in top["exchanges"]:
        try:
            exchanges.append(_read_exchange(exchange, unpacker))
        except (ValueError, RecursionError) as error:
            number = len(exchanges)
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            line = _exchange_line(data, number)
            raise damaged(name, line, f"exchange #{number} is damaged: {cause}") from None
    return Contents(exchanges, top.get("incomplete", False))


def _exchange_line(data: bytes, number: int) -> int:
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    opening = re.search(r'"exchanges"\s*:\s*\[\s*', text)
    position = opening.end() if opening else 0
    gap = re.compile(r"\s*,?\s*")
    for _ in range(number if opening else 0):
        end = json.JSONDecoder().raw_decode(text, position)[1]
        position = found.end() if (found := gap.match(text, end)) else end
    return text.count("\n", 0, position) + 1
