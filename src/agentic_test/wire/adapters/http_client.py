"""The adapter for `http.client`, which also covers `urllib.request`."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from http.client import HTTPS_PORT, HTTPConnection, HTTPResponse, responses
from itertools import chain
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.adapters.chunk_reader import ChunkReader
from agentic_test.wire.bodies import body_bytes
from agentic_test.wire.callers import is_called_by
from agentic_test.wire.calls import Call, is_sending
from agentic_test.wire.messages import (
    NetworkFault,
    Request,
    StubResponse,
    bracketed,
    lowercase_headers,
    without_transit_headers,
)
from agentic_test.wire.patch_table import PYTHON, private_attribute, real_class
from agentic_test.wire.scope import start_call

# Between `request` and `getresponse`: the answer, or the call that went live.
_pending: WeakKeyDictionary[HTTPConnection, tuple[str, StubResponse | Call]] = WeakKeyDictionary()


def _address(connection: HTTPConnection, url: str) -> str:
    if not url.startswith("/"):  # It is sent to a proxy.
        return url
    host, port = connection.host, connection.port
    if tunnel := private_attribute(PYTHON, connection, "_tunnel_host"):
        host, port = tunnel, private_attribute(PYTHON, connection, "_tunnel_port")
    scheme = "https" if connection.default_port == HTTPS_PORT else "http"
    host = bracketed(host)
    if port != connection.default_port:
        host = f"{host}:{port}"
    return f"{scheme}://{host}{url}"


def _response(
    method: str,
    status: int,
    reason: str,
    headers: Iterable[tuple[str, str]],
    chunks: Iterable[bytes],
    on_close: Callable[[], None] | None = None,
) -> HTTPResponse:
    lines = [f"HTTP/1.1 {status} {reason}"]
    lines += [f"{name}: {value}" for name, value in headers if name.lower() != "transfer-encoding"]
    head = "\r\n".join([*lines, "", ""]).encode("latin-1", "replace")
    file = io.BufferedReader(ChunkReader(chain([head], chunks), on_close))
    connection: Any = SimpleNamespace(makefile=lambda mode: file)
    response = HTTPResponse(connection, method=method)
    response.begin()
    return response


def _error(fault: NetworkFault) -> Exception:
    kind = TimeoutError if fault.kind == "timeout" else ConnectionError
    return kind(str(fault))


def _request(
    send: Original,
    connection: Any,
    method: str,
    url: str,
    body: Any = None,
    headers: Any = (),
    **options: Any,
) -> Any:
    _pending.pop(connection, None)
    headers = dict(headers)
    ours = Request(method, _address(connection, url), lowercase_headers(headers.items()))
    if isinstance(body, bytes | str):
        ours.headers.setdefault("content-length", str(len(body)))
    ours.can_change = True
    if (call := start_call(ours)) is None:
        return send(connection, method, url, body, headers, **options)
    if call.needs_body and body is not None:
        ours.data = body_bytes(body.encode("latin-1") if isinstance(body, str) else body)
        body = ours.data
    if (stub := call.dispatch(_error)) is None:
        if call.is_changed:
            body, headers = call.request.data, dict(without_transit_headers(headers.items()))
            url = _target(call.request.url, like=url)
        with call.sending():
            send(connection, method, url, body, headers, **options)
    _pending[connection] = method, stub or call
    return None


def _target(url: str, like: str) -> str:
    if like.startswith("/"):
        return urlsplit(url)._replace(scheme="", netloc="").geturl()
    return url


def _getresponse(receive: Original, connection: HTTPConnection) -> Any:
    if draft := _drafts.pop(connection, None):
        draft.finish(connection)
    method, answer = _pending.pop(connection, ("", None))
    if isinstance(answer, StubResponse):
        status, (headers, data) = answer.response.status, answer.to_wire()
        chunks = answer.chunks(data, _error)
        return _response(method, status, responses.get(status, ""), headers.items(), chunks)
    if answer is None or (collector := answer.collector) is None:
        return receive(connection)
    with collector.noting_failure():
        real = receive(connection)
    collector.begin(real.status, lowercase_headers(real.getheaders()))

    def close() -> None:
        collector.end("abandoned")
        real.close()

    body: Iterable[bytes] = collector.copying(_read(real))
    kind = real.getheader("content-type", "")
    # As in vcrpy, any other body is read at once, because a caller may ignore it.
    if real.length is not None or not ("stream" in kind or "ndjson" in kind):
        body = list(body)
    return _response(method, real.status, real.reason, real.getheaders(), body, close)


def _read(real: HTTPResponse) -> Iterator[bytes]:
    if real.length is not None:
        yield real.read()  # Unlike `read1`, it notices a body that is too short.
    while chunk := real.read1():
        yield chunk


@dataclass
class _Draft:
    """A request that is made step by step, from `putrequest` on. It is sent once it is whole."""

    method: str
    url: str
    headers: list[tuple[Any, Any]] = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)

    @property
    def is_whole(self) -> bool:
        """Whether the headers announce a length, and that much of the body is here."""
        length = lowercase_headers(self.headers).get("content-length")
        return length is not None and len(self.data) >= int(length)

    def finish(self, connection: HTTPConnection) -> None:
        """Make the request in one step."""
        headers = lowercase_headers(self.headers)
        spelled = {headers.spellings[name]: value for name, value in headers.items()}
        connection.request(self.method, self.url, bytes(self.data) or None, spelled)


_drafts: WeakKeyDictionary[HTTPConnection, _Draft] = WeakKeyDictionary()


def _putrequest(
    put: Original, connection: Any, method: str, url: str, *args: Any, **kw: Any
) -> Any:
    _drafts.pop(connection, None)
    # A subclass with its own `request`, such as urllib3's, expects a real socket.
    owner = next(kind for kind in type(connection).__mro__ if "request" in vars(kind))
    if owner.__module__ == "http.client" and not (
        is_sending.get() or is_called_by(("http.client",))
    ):
        headers = {"content-type": "application/json"}  # It is not known yet, and may be this.
        call = start_call(Request(method, _address(connection, url), headers))
        if call and call.needs_body:
            _drafts[connection] = _Draft(method, url)
            return None
    return put(connection, method, url, *args, **kw)


def _putheader(put: Original, connection: Any, header: Any, *values: Any) -> Any:
    if (draft := _drafts.get(connection)) is None:
        return put(connection, header, *values)
    draft.headers += [(header, value) for value in values]
    return None


def _endheaders(end: Original, connection: Any, message_body: Any = None, **options: Any) -> Any:
    if (draft := _drafts.get(connection)) is None:
        return end(connection, message_body, **options)
    if options.get("encode_chunked"):  # The body goes in one piece, with its length.
        pairs = lowercase_headers(draft.headers).items()
        draft.headers = [pair for pair in pairs if pair[0] != "transfer-encoding"]
    return connection.send(message_body or b"")


def _send(send: Original, connection: Any, data: Any) -> Any:
    if (draft := _drafts.get(connection)) is None:
        return send(connection, data)
    draft.data += body_bytes(data)
    if draft.is_whole:
        del _drafts[connection]
        draft.finish(connection)
    return None


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `http.client`."""
    functions = {
        "request": _request,
        "getresponse": _getresponse,
        "putrequest": _putrequest,
        "putheader": _putheader,
        "endheaders": _endheaders,
        "send": _send,
    }
    kinds = real_class("http.client", "HTTPConnection")
    return [CallPatch(kind, *pair) for kind in kinds for pair in functions.items()]
