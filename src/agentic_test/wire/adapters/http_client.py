"""The adapter for `http.client`, which also covers `urllib.request`."""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from http.client import HTTPS_PORT, HTTPConnection, HTTPResponse, responses
from itertools import chain
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from msgspec import Struct, field

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire import interception
from agentic_test.wire.adapters import early_connect
from agentic_test.wire.adapters.chunk_reader import ChunkReader
from agentic_test.wire.bodies import body_bytes
from agentic_test.wire.callers import is_called_by
from agentic_test.wire.calls import Call, is_sending, resending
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

# The requests that wait for `getresponse`.
_pending: WeakKeyDictionary[HTTPConnection, "_Exchange"] = WeakKeyDictionary()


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


class _Exchange(Struct, eq=False):
    """One request, which is sent again if it fails in `request` or in `getresponse`.

    It does not hold its connection, which `_pending` would then keep alive.
    """

    send: Original
    method: str
    url: str
    address: str
    body: Any
    headers: dict[Any, Any]
    options: dict[str, Any]
    # The latest attempt, and its answer if it did not go live.
    call: Call | None = None
    stub: StubResponse | None = None
    is_sent: bool = False

    def start(self) -> Call | None:
        """Begin an attempt."""
        ours = Request(self.method, self.address, lowercase_headers(self.headers.items()))
        if isinstance(self.body, bytes | str):
            ours.headers.setdefault("content-length", str(len(self.body)))
        ours.can_change = True
        return start_call(ours)

    def deliver(self, connection: HTTPConnection, call: Call | None) -> None:
        """Give an attempt to the handlers, and send it if none answers."""
        if self.is_sent:
            connection.close()  # It forgets the failed attempt, and opens again by itself.
        self.call, self.stub, self.is_sent = call, None, True
        url, body, headers = self.url, self.body, self.headers
        if call is None:
            self.send(connection, self.method, url, body, headers, **self.options)
            return
        if call.needs_body and body is not None:
            if isinstance(body, str):
                body = body.encode("latin-1")
            body = self.body = call.request.data = body_bytes(body)
        self.stub = call.dispatch(_error)
        if self.stub:
            return
        if call.is_changed:
            body, headers = call.request.data, dict(without_transit_headers(headers.items()))
            url = _target(call.request.url, like=url)
        with call.sending():
            self.send(connection, self.method, url, body, headers, **self.options)


def _request(
    send: Original,
    connection: Any,
    method: str,
    url: str,
    body: Any = None,
    headers: Any = (),
    **options: Any,
) -> None:
    _pending.pop(connection, None)
    exchange = _Exchange(send, method, url, _address(connection, url), body, dict(headers), options)
    resending(exchange.start, lambda call: exchange.deliver(connection, call), lambda _: None)
    _pending[connection] = exchange


def _target(url: str, like: str) -> str:
    if like.startswith("/"):
        return urlsplit(url)._replace(scheme="", netloc="").geturl()
    return url


def _getresponse(receive: Original, connection: HTTPConnection) -> Any:
    if draft := _drafts.pop(connection, None):
        draft.finish(connection)
    if (exchange := _pending.pop(connection, None)) is None:
        return receive(connection)
    already_sent = [exchange.call]

    def start() -> Call | None:
        if already_sent:
            return already_sent.pop()
        return exchange.start()

    def attempt(call: Call | None) -> Any:
        if call is not exchange.call:
            exchange.deliver(connection, call)
        return _receive(receive, connection, exchange)

    return resending(start, attempt, HTTPResponse.read)


def _receive(receive: Original, connection: HTTPConnection, exchange: _Exchange) -> Any:
    method = exchange.method
    if stub := exchange.stub:
        status, (headers, data) = stub.response.status, stub.to_wire()
        chunks = stub.chunks(data, _error)
        return _response(method, status, responses.get(status, ""), headers.items(), chunks)
    if exchange.call is None or (collector := exchange.call.collector) is None:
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


class _Draft(Struct, eq=False):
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


def _has_plain_request(connection: HTTPConnection) -> bool:
    """A subclass with its own `request`, such as urllib3's, expects a real socket."""
    owner = next(kind for kind in type(connection).__mro__ if "request" in vars(kind))
    return owner.__module__ == "http.client"


def _putrequest(
    put: Original, connection: Any, method: str, url: str, *args: Any, **kw: Any
) -> Any:
    _drafts.pop(connection, None)
    if _has_plain_request(connection) and not (is_sending.get() or is_called_by(("http.client",))):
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
        with early_connect.writing():
            return send(connection, data)
    draft.data += body_bytes(data)
    if draft.is_whole:
        del _drafts[connection]
        draft.finish(connection)
    return None


def _connect(connect: Original, connection: Any) -> Any:
    if not _has_plain_request(connection):
        return connect(connection)
    origin = _address(connection, "/").removesuffix("/")
    return early_connect.connect(connect, connection, origin, lambda: connection in _drafts)


@cache
def _connect_patch(kind: type) -> Patch:
    return CallPatch(kind, "connect", _connect)


def _init(init: Original, connection: Any, /, *args: Any, **kwargs: Any) -> None:
    """A subclass may connect in its own way, as those of httplib2 do."""
    init(connection, *args, **kwargs)
    owner = next(kind for kind in type(connection).__mro__ if "connect" in vars(kind))
    if owner.__module__ != "http.client" and _has_plain_request(connection):
        interception.add_patch(_connect_patch(owner))


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `http.client`."""
    functions = {
        "__init__": _init,
        "connect": _connect,
        "request": _request,
        "getresponse": _getresponse,
        "putrequest": _putrequest,
        "putheader": _putheader,
        "endheaders": _endheaders,
        "send": _send,
    }
    kinds = real_class("http.client", "HTTPConnection")
    return [CallPatch(kind, *pair) for kind in kinds for pair in functions.items()]
