"""The adapter for httpx and httpx2, which have the same API but share no class.

It sits between a client and the transport that the client chose. So it covers clients that were
made earlier and custom transports, and it sees the headers that authentication added.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import methodcaller
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.calls import Call, resending, resending_async
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import NetworkFault, Request, lowercase_headers
from agentic_test.wire.scope import start_call

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# The key in `Response.extensions` that marks a response whose body ends in an error.
CUT = "agentic_test_cut"

_FAULTS = {"connect": "ConnectError", "timeout": "ReadTimeout", "broken": "RemoteProtocolError"}
# These transports lead to the application under test. We record its own model calls instead.
_IN_PROCESS = ("ASGITransport", "WSGITransport", "_TestClientTransport")
_MAX_WRAPPERS = 5

Kind = Literal["network", "mock", "custom"]


def _header_bytes(value: str) -> bytes:
    try:
        return value.encode("latin-1")
    except UnicodeEncodeError:  # Redaction has put other characters into it.
        return value.encode(errors="replace")


def _encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), _header_bytes(value)) for name, value in headers.items()]


class _StubStream:
    """A response body that raises an error after its data."""

    def __init__(self, chunks: Callable[[], Iterator[bytes]]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


class _CopyingStream:
    """A live response body that also feeds a collector."""

    def __init__(self, stream: Any, collector: ResponseCollector, is_error: bool) -> None:
        self._stream, self._collector = stream, collector
        self._is_error = is_error
        self._begun = False

    def __iter__(self) -> Iterator[bytes]:
        self._begun = True
        return self._collector.copying(self._stream)

    def __aiter__(self) -> AsyncIterator[bytes]:
        # After [DONE], openai drains the stream with a second iterator, which may start afresh.
        begun, self._begun = self._begun, True
        return aiter(self._stream) if begun else self._collector.copying_async(self._stream)

    # An error's body is read even if the client ignores it, because it may report an outage.

    def close(self) -> None:
        if self._is_error and not self._begun:
            with suppress(Exception):
                list(self)
        self._collector.end("abandoned")
        self._stream.close()

    async def aclose(self) -> None:
        if self._is_error and not self._begun:
            with suppress(Exception):
                _ = [chunk async for chunk in self]
        self._collector.end("abandoned")
        await self._stream.aclose()


class _Library:
    """Builds the responses, streams and errors of one of the two packages."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        streams = (module.SyncByteStream, module.AsyncByteStream)
        self._stub_stream = type("StubStream", (_StubStream, *streams), {})
        self._copying_stream = type("CopyingStream", (_CopyingStream, *streams), {})

    def _error(self, fault: NetworkFault) -> Any:
        return getattr(self._module, _FAULTS[fault.kind])(str(fault))

    def _decode(self, data: bytes, encoding: str) -> bytes:
        if not encoding:
            return data
        response = self._module.Response(200, headers={"content-encoding": encoding}, content=data)
        return bytes(response.content)

    def dispatch(self, call: Call) -> Any:
        """The library's response from the handler that answers the call, or None if none does."""
        if (stub := call.dispatch(self._error)) is None:
            return None
        headers, data = stub.to_wire()
        stream, extensions = self._module.ByteStream(data), {}
        if stub.error_after_body:
            stream = self._stub_stream(partial(stub.chunks, data, self._error))
            extensions[CUT] = True
        return self._module.Response(
            stub.response.status, headers=_encoded(headers), stream=stream, extensions=extensions
        )

    def to_send(self, request: Any, call: Call) -> Any:
        """The library's request, with any change that a handler has made."""
        if not call.is_changed:
            return request
        ours = call.request
        headers = _encoded(ours.headers)
        return self._module.Request(
            ours.method, ours.url, headers=headers, content=ours.data, extensions=request.extensions
        )

    def copy(self, response: Any, collector: ResponseCollector | None) -> Any:
        """Make a live response feed the collector as the client reads it."""
        if collector is None:
            return response
        headers = lowercase_headers(response.headers.raw)
        if response.is_stream_consumed:  # A transport may hand over a response already read.
            collector.begin(response.status_code, headers, lambda data, _: data)
            collector.feed(response.content)
            collector.end("whole")
        else:
            collector.begin(response.status_code, headers, self._decode)
            response.stream = self._copying_stream(response.stream, collector, response.is_error)
        return response


def _leads_to_an_application(transport: object, depth: int = 0) -> bool:
    """Whether a transport is an in-process one, a subclass of one, or a wrapper that holds one."""
    if any(kind.__name__ in _IN_PROCESS for kind in type(transport).__mro__):
        return True
    held = [
        value
        for value in getattr(transport, "__dict__", {}).values()
        if hasattr(type(value), "handle_request") or hasattr(type(value), "handle_async_request")
    ]
    # A wrapper that also holds a real transport may send some requests to the network.
    deeper = (_leads_to_an_application(inner, depth + 1) for inner in held)
    return bool(held) and depth < _MAX_WRAPPERS and all(deeper)


class _Transport:
    """Offers each request to the handlers before the real transport gets it."""

    def __init__(self, library: _Library, real: Any, kind: Kind) -> None:
        self.library, self.real, self._kind = library, real, kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def _start(self, request: Any) -> Call | None:
        ours = Request(request.method, str(request.url), request.headers.raw)
        ours.transport, ours.can_change = self._kind, True
        return start_call(ours)

    def handle_request(self, request: Any) -> Any:
        def send(call: Call | None) -> Any:
            if call is None:
                return self.real.handle_request(request)
            if call.needs_body:
                call.request.data = request.read()
            if response := self.library.dispatch(call):
                return response
            with call.sending():
                response = self.real.handle_request(self.library.to_send(request, call))
                return self.library.copy(response, call.collector)

        return resending(lambda: self._start(request), send, methodcaller("close"))

    async def handle_async_request(self, request: Any) -> Any:
        async def send(call: Call | None) -> Any:
            if call is None:
                return await self.real.handle_async_request(request)
            if call.needs_body:
                call.request.data = await request.aread()
            if response := self.library.dispatch(call):
                return response
            with call.sending():
                response = await self.real.handle_async_request(self.library.to_send(request, call))
                return self.library.copy(response, call.collector)

        return await resending_async(lambda: self._start(request), send, methodcaller("aclose"))


def patches(module: Any) -> list[Patch]:
    """The patches for httpx or httpx2."""
    library = _Library(module)
    # From the modules that define them: a test may have replaced `httpx.Client` with a mock.
    clients, transports = module._client, module._transports  # noqa: SLF001
    network = transports.default.HTTPTransport, transports.default.AsyncHTTPTransport

    def transport_for_url(choose: Original, client: Any, url: Any) -> Any:
        real = choose(client, url)
        if isinstance(real, network):
            return _Transport(library, real, "network")
        if isinstance(real, transports.mock.MockTransport):
            return _Transport(library, real, "mock")
        if isinstance(real, _Transport) or _leads_to_an_application(real):
            return real
        return _Transport(library, real, "custom")

    # These two see the requests that a custom transport passes on to the network.

    def handle(send: Original, transport: Any, request: Any) -> Any:
        real = SimpleNamespace(handle_request=partial(send, transport))
        return _Transport(library, real, "network").handle_request(request)

    async def handle_async(send: Original, transport: Any, request: Any) -> Any:
        real = SimpleNamespace(handle_async_request=partial(send, transport))
        return await _Transport(library, real, "network").handle_async_request(request)

    return [
        CallPatch(clients.Client, "_transport_for_url", transport_for_url),
        CallPatch(clients.AsyncClient, "_transport_for_url", transport_for_url),
        CallPatch(network[0], "handle_request", handle),
        CallPatch(network[1], "handle_async_request", handle_async),
    ]
