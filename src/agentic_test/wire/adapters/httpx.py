"""httpx and httpx2, which have the same shape and no class in common.

We stand between a client and whichever transport it picked. That covers clients made earlier and
transports of any make, after authentication has added its headers.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from agentic_test.wire.calls import Call, start_call
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.interception import Patch
from agentic_test.wire.messages import NetworkFault, Request, StubResponse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# The extension of a response whose body ends in an error.
CUT = "agentic_test_cut"

_FAULTS = {"connect": "ConnectError", "timeout": "ReadTimeout", "broken": "RemoteProtocolError"}
# They lead to the application under test. Its own calls to a model are the ones to record.
_IN_PROCESS = ("ASGITransport", "WSGITransport", "_TestClientTransport")


class _Served:
    def __init__(self, data: bytes, then: Callable[[], Exception]) -> None:
        self._data, self._then = data, then

    def __iter__(self) -> Iterator[bytes]:
        yield self._data
        raise self._then()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._data
        raise self._then()


class _Copied:
    def __init__(self, stream: Any, collector: ResponseCollector) -> None:
        self._stream, self._collector = stream, collector
        self._begun = False

    def __iter__(self) -> Iterator[bytes]:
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

    def close(self) -> None:
        self._collector.end("abandoned")
        self._stream.close()

    async def aclose(self) -> None:
        self._collector.end("abandoned")
        await self._stream.aclose()


class _Library:
    """Builds the responses, streams and errors of one of the two packages."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        streams = (module.SyncByteStream, module.AsyncByteStream)
        self._served = type("Served", (_Served, *streams), {})
        self._copied = type("Copied", (_Copied, *streams), {})

    def _own(self, error: Exception) -> Exception:
        if isinstance(error, NetworkFault):
            error = getattr(self._module, _FAULTS[error.kind])(str(error))
        return error

    def _decode(self, data: bytes, encoding: str) -> bytes:
        response = self._module.Response(200, headers={"content-encoding": encoding}, content=data)
        return bytes(response.content)

    def answer(self, call: Call) -> Any:
        try:
            answer = call.dispatch()
        except NetworkFault as fault:
            raise self._own(fault) from None
        return answer and self._response(answer)

    def _response(self, answer: StubResponse) -> Any:
        headers, data = answer.to_wire()
        if then := answer.then:
            stream = self._served(data, lambda: self._own(then()))
        else:
            stream = self._module.ByteStream(data)
        response = self._module.Response(answer.response.status, headers=headers, stream=stream)
        if then:
            response.extensions[CUT] = True
        return response

    def copy(self, response: Any, collector: ResponseCollector | None) -> Any:
        if collector is None:
            return response
        headers = dict(response.headers.items())
        if response.is_stream_consumed:  # A transport may hand over a response already read.
            collector.begin(response.status_code, headers, lambda data, _: data)
            collector.feed(response.content)
            collector.end("whole")
        else:
            collector.begin(response.status_code, headers, self._decode)
            response.stream = self._copied(response.stream, collector)
        return response


def _start(request: Any) -> Call | None:
    return start_call(Request(request.method, str(request.url), request.headers.raw))


@dataclass(slots=True)
class _Transport:
    library: _Library
    real: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def handle_request(self, request: Any) -> Any:
        if (call := _start(request)) is None:
            return self.real.handle_request(request)
        if call.needs_body:
            call.request.data = request.read()
        if response := self.library.answer(call):
            return response
        with call.sending():
            return self.library.copy(self.real.handle_request(request), call.collector)

    async def handle_async_request(self, request: Any) -> Any:
        if (call := _start(request)) is None:
            return await self.real.handle_async_request(request)
        if call.needs_body:
            call.request.data = await request.aread()
        if response := self.library.answer(call):
            return response
        with call.sending():
            return self.library.copy(await self.real.handle_async_request(request), call.collector)


def patches(module: ModuleType) -> list[Patch]:
    library = _Library(module)

    def wrap(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def transport_for_url(client: Any, url: Any) -> Any:
            real = original(client, url)
            return real if type(real).__name__ in _IN_PROCESS else _Transport(library, real)

        return transport_for_url

    return [(client, "_transport_for_url", wrap) for client in (module.Client, module.AsyncClient)]
