"""The adapter for `http.client`, which also covers `urllib.request`.

Only tests that came from vcrpy use it, because their files hold such calls. Other cassettes have
always let them pass, and must keep replaying.
"""

import io
from collections.abc import Iterable
from http.client import HTTPS_PORT, HTTPConnection, HTTPResponse, responses
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from agentic_test.patching import CallPatch, Original, Patcher
from agentic_test.wire.bodies import body_bytes
from agentic_test.wire.calls import Call
from agentic_test.wire.messages import (
    NetworkFault,
    Request,
    StubResponse,
    bracketed,
    lowercase_headers,
)
from agentic_test.wire.patch_table import PYTHON, private_attribute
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
    method: str, status: int, reason: str, headers: Iterable[tuple[str, str]], data: bytes
) -> HTTPResponse:
    lines = [f"HTTP/1.1 {status} {reason}"]
    lines += [f"{name}: {value}" for name, value in headers if name.lower() != "transfer-encoding"]
    head = "\r\n".join([*lines, "", ""]).encode("latin-1", "replace")
    connection: Any = SimpleNamespace(makefile=lambda mode: io.BytesIO(head + data))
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
    if (call := start_call(ours)) is None:
        return send(connection, method, url, body, headers, **options)
    if call.needs_body and body is not None:
        ours.data = body_bytes(body.encode("latin-1") if isinstance(body, str) else body)
        body = ours.data
    if (stub := call.dispatch(_error)) is None:
        with call.sending():
            send(connection, method, url, body, headers, **options)
    _pending[connection] = method, stub or call
    return None


def _getresponse(receive: Original, connection: HTTPConnection) -> Any:
    method, answer = _pending.pop(connection, ("", None))
    if isinstance(answer, StubResponse):
        if answer.error_after_body:
            raise answer.error_after_body()
        status, (headers, data) = answer.response.status, answer.to_wire()
        return _response(method, status, responses.get(status, ""), headers.items(), data)
    if answer is None or answer.collector is None:
        return receive(connection)
    # As in vcrpy, the whole body is read before the caller sees any of it.
    with answer.collector.noting_failure():
        real = receive(connection)
        answer.collector.begin(real.status, lowercase_headers(real.getheaders()))
        answer.collector.feed(data := real.read())
    answer.collector.end("whole")
    return _response(method, real.status, real.reason, real.getheaders(), data)


HTTP_CLIENT_PATCHER = Patcher(
    CallPatch(HTTPConnection, "request", _request),
    CallPatch(HTTPConnection, "getresponse", _getresponse),
)
