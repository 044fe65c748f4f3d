"""The adapter for httpx and httpx2, which have the same API but share no class.

It sits between a client and the transport that the client chose. So it covers clients that were
made earlier and custom transports, and it sees the headers that authentication added.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from agentic_test.patching import AttributePatch, Patch
from agentic_test.wire.calls import Call
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import NetworkFault, Request, StubResponse
from agentic_test.wire.scope import start_call

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# The key in `Response.extensions` that marks a response whose body ends in an error.
CUT = "agentic_test_cut"

_FAULTS = {"connect": "ConnectError", "timeout": "ReadTimeout", "broken": "RemoteProtocolError"}
# These transports lead to the application under test. We record its own model calls instead.
_IN_PROCESS = ("ASGITransport", "WSGITransport", "_TestClientTransport")


class _StubStream:
    """A response body that raises an error after its data."""

    def __init__(self, data: bytes, make_error: Callable[[], Exception]) -> None:
        self._data, self._make_error = data, make_error

    def __iter__(self) -> Iterator[bytes]:
        yield self._data
        raise self._make_error()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._data
        raise self._make_error()


class _CopyingStream:
    """A live response body that also feeds a collector."""

    def __init__(self, stream: Any, collector: ResponseCollector, is_error: bool) -> None:
        self._stream, self._collector = stream, collector
        self._is_error = is_error
        self._begun = False

    def __iter__(self) -> Iterator[bytes]:
        self._begun = True
        with self._collector.reading():
            for chunk in self._stream:
                self._collector.feed(chunk)
                yield chunk

    def __aiter__(self) -> AsyncIterator[bytes]:
        # After [DONE], openai drains the stream with a second iterator, which may start afresh.
        begun, self._begun = self._begun, True
        return aiter(self._stream) if begun else self._copying()

    async def _copying(self) -> AsyncIterator[bytes]:
        with self._collector.reading():
            async for chunk in self._stream:
                self._collector.feed(chunk)
                yield chunk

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

    def _library_error(self, error: Exception) -> Exception:
        if isinstance(error, NetworkFault):
            error = getattr(self._module, _FAULTS[error.kind])(str(error))
        return error

    def _decode(self, data: bytes, encoding: str) -> bytes:
        response = self._module.Response(200, headers={"content-encoding": encoding}, content=data)
        return bytes(response.content)

    def dispatch(self, call: Call) -> Any:
        """The library's response from the handler that answers the call, or None if none does."""
        try:
            stub = call.dispatch()
        except NetworkFault as fault:
            raise self._library_error(fault) from None
        return stub and self._response(stub)

    def _response(self, stub: StubResponse) -> Any:
        headers, data = stub.to_wire()
        if make_error := stub.error_after_body:
            stream = self._stub_stream(data, lambda: self._library_error(make_error()))
        else:
            stream = self._module.ByteStream(data)
        response = self._module.Response(stub.response.status, headers=headers, stream=stream)
        if make_error:
            response.extensions[CUT] = True
        return response

    def copy(self, response: Any, collector: ResponseCollector | None) -> Any:
        """Make a live response feed the collector as the client reads it."""
        if collector is None:
            return response
        headers = dict(response.headers.items())
        if response.is_stream_consumed:  # A transport may hand over a response already read.
            collector.begin(response.status_code, headers, lambda data, _: data)
            collector.feed(response.content)
            collector.end("whole")
        else:
            collector.begin(response.status_code, headers, self._decode)
            response.stream = self._copying_stream(response.stream, collector, response.is_error)
        return response


def _start(request: Any) -> Call | None:
    return start_call(Request(request.method, str(request.url), request.headers.raw))


class _Transport:
    """Offers each request to the handlers before the real transport gets it."""

    def __init__(self, library: _Library, real: Any) -> None:
        self.library, self.real = library, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def handle_request(self, request: Any) -> Any:
        if (call := _start(request)) is None:
            return self.real.handle_request(request)
        if call.needs_body:
            call.request.data = request.read()
        if response := self.library.dispatch(call):
            return response
        with call.sending():
            return self.library.copy(self.real.handle_request(request), call.collector)

    async def handle_async_request(self, request: Any) -> Any:
        if (call := _start(request)) is None:
            return await self.real.handle_async_request(request)
        if call.needs_body:
            call.request.data = await request.aread()
        if response := self.library.dispatch(call):
            return response
        with call.sending():
            return self.library.copy(await self.real.handle_async_request(request), call.collector)


def patches(module: ModuleType) -> list[Patch]:
    """The patches for httpx or httpx2."""
    library = _Library(module)

    def wrap(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def transport_for_url(client: Any, url: Any) -> Any:
            real = original(client, url)
            return real if type(real).__name__ in _IN_PROCESS else _Transport(library, real)

        return transport_for_url

    # From the module that defines them: a test may have replaced `httpx.Client` with a mock.
    clients = module._client.Client, module._client.AsyncClient  # noqa: SLF001
    return [AttributePatch(client, "_transport_for_url", wrap) for client in clients]
