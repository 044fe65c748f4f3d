"""The adapter for urllib3, which also covers requests."""

import inspect
import io
import re
from collections.abc import Generator
from functools import partial
from http.client import HTTPMessage, responses
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any

from urllib3 import HTTPResponse
from urllib3.exceptions import MaxRetryError, NewConnectionError, ProtocolError, ReadTimeoutError
from urllib3.util import parse_url

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.adapters.chunk_reader import ChunkReader
from agentic_test.wire.bodies import body_bytes
from agentic_test.wire.calls import Call, resending
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import (
    NetworkFault,
    Request,
    StubResponse,
    bracketed,
    lowercase_headers,
    without_transit_headers,
)
from agentic_test.wire.patch_table import private_attribute
from agentic_test.wire.scope import start_call

_CHUNK = 2**16
_BETWEEN_COOKIES = re.compile(r", (?=[^\s;,=]+=)")


class _Response(HTTPResponse):
    """A response that streams from `ChunkReader` without delay."""

    def __init__(self, chunks: ChunkReader, **options: Any) -> None:
        self._reader = io.BufferedReader(chunks)
        super().__init__(self._reader, **options)

    def stream(
        self, amt: int | None = _CHUNK, decode_content: bool | None = None
    ) -> Generator[bytes, None, None]:
        # The base class waits until it has `amt` bytes, which would hold events back.
        while not self._reader.closed and (chunk := self._reader.read1(amt or _CHUNK)):
            yield chunk


def stub_response(stub: StubResponse, *, preload: bool = False) -> HTTPResponse:
    """A handler's answer as a urllib3 response."""
    headers, data = stub.to_wire()
    status = stub.response.status
    return _Response(
        ChunkReader(stub.chunks(data, lambda fault: ProtocolError(str(fault)))),
        status=status,
        reason=responses.get(status, ""),
        headers=headers,
        preload_content=preload,
        original_response=_with_cookies(headers["set-cookie"]) if "set-cookie" in headers else None,
    )


def _with_cookies(joined: str) -> Any:
    """requests reads cookies from the response of http.client. Only a vcrpy file holds any."""
    message = HTTPMessage()
    for cookie in _BETWEEN_COOKIES.split(joined):
        message["set-cookie"] = cookie
    return SimpleNamespace(msg=message, isclosed=lambda: True, close=lambda: None)


def copying_response(
    real: Any, collector: ResponseCollector, *, preload: bool = False
) -> HTTPResponse:
    """A response that reads from `real`, decompressed, and also feeds the collector."""
    headers = real.headers.items()
    if "content-encoding" in real.headers:
        headers = without_transit_headers(headers)
    headers = [(name, value) for name, value in headers if name.lower() != "transfer-encoding"]
    collector.begin(real.status, lowercase_headers(headers))

    source = real.stream(_CHUNK, decode_content=True)
    if not real.chunked and hasattr(real, "read1"):  # From urllib3 2.2.
        source = iter(lambda: real.read1(_CHUNK, decode_content=True), b"")

    def close() -> None:
        collector.end("abandoned")
        real.close()
        real.release_conn()

    return _Response(
        ChunkReader(collector.copying(source), close),
        status=real.status,
        reason=real.reason,
        headers=headers,
        preload_content=preload,
        retries=real.retries,
        request_method=None if real.length_remaining != 0 else "HEAD",
        # requests reads cookies from it.
        original_response=private_attribute("urllib3", real, "_original_response"),
    )


def _start(pool: Any, method: str, url: str, options: dict[str, Any]) -> Call | None:
    host = bracketed(pool.host)
    if pool.port not in (None, pool.ConnectionCls.default_port):
        host += f":{pool.port}"
    if url.startswith("/"):
        url = f"{pool.scheme}://{host}{url}"
    headers = lowercase_headers((options.get("headers") or pool.headers).items())
    if isinstance(body := options.get("body"), bytes | str):
        headers.setdefault("content-length", str(len(body)))
    ours = Request(method, url, headers)
    ours.can_change = True
    return start_call(ours)


def _error(pool: Any, url: str, fault: NetworkFault) -> Exception:
    if fault.kind == "timeout":
        return ReadTimeoutError(pool, url, str(fault))
    return MaxRetryError(pool, url, NewConnectionError(pool, str(fault)))


def _urlopen(
    urlopen: Original, pool: Any, method: str, url: str, *args: Any, **options: Any
) -> Any:
    if args:
        names = list(inspect.signature(urlopen).parameters)[3:]
        options |= dict(zip(names, args, strict=False))

    def send_once(call: Call | None) -> Any:
        if call is None:
            return urlopen(pool, method, url, **options)
        if call.needs_body and options.get("body") is not None:
            options["body"] = call.request.data = body_bytes(options["body"])
        preload = options.get("preload_content", True)
        if stub := call.dispatch(partial(_error, pool, url)):
            return stub_response(stub, preload=preload)
        target, sent = url, options
        if call.is_changed:
            ours = call.request
            target = parse_url(ours.url).request_uri if url.startswith("/") else ours.url
            sent = options | {"body": ours.data, "headers": ours.headers}
        with call.sending():
            if call.collector is None:
                return urlopen(pool, method, target, **sent)
            real = urlopen(pool, method, target, **sent | {"preload_content": False})
        return copying_response(real, call.collector, preload=preload)

    return resending(partial(_start, pool, method, url, options), send_once, attrgetter("data"))


def patches(module: ModuleType) -> list[Patch]:
    """The patches for urllib3."""
    return [CallPatch(module.connectionpool.HTTPConnectionPool, "urlopen", _urlopen)]
