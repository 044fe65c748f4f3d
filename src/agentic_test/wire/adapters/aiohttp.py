"""The adapter for aiohttp. It adds itself to every request as the innermost middleware."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from http.client import responses
from operator import methodcaller
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy

from agentic_test.errors import CassetteError
from agentic_test.patching import AttributePatch, Patch
from agentic_test.wire.adapters.aiohttp_websocket import wrap_connect
from agentic_test.wire.calls import Call
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import (
    NetworkFault,
    Request,
    StubResponse,
    lowercase_headers,
    without_transit_headers,
)
from agentic_test.wire.resending import resending_async
from agentic_test.wire.scope import start_call

_FAULTS: dict[str, Callable[[str], Exception]] = {
    "connect": aiohttp.ClientConnectionError,
    "timeout": aiohttp.ServerTimeoutError,
    "broken": aiohttp.ClientPayloadError,
}
_TAKES_WRITER = "stream_writer" in inspect.signature(aiohttp.ClientResponse.__init__).parameters
_NO_CONNECTION = SimpleNamespace(
    _reading_paused=False,
    pause_reading=lambda: None,
    resume_reading=lambda **_: None,
)


class _Reader(aiohttp.StreamReader):
    """A stream reader with no connection. A subclass supplies more data in `_wait`."""

    def __init__(self, limit: int) -> None:
        super().__init__(cast(Any, _NO_CONNECTION), limit, loop=asyncio.get_running_loop())


class _StubStream(_Reader):
    """The body of a handler's answer, which may end in an error."""

    def __init__(self, data: bytes, make_error: Callable[[], Exception] | None) -> None:
        super().__init__(max(len(data), 2**16))
        self._make_error = make_error
        self.feed_data(data)
        if make_error is None:
            self.feed_eof()

    async def _wait(self, func_name: str) -> None:
        assert self._make_error
        raise _library_error(self._make_error())


class _CopyingStream(_Reader):
    """A live response body that also feeds a collector."""

    def __init__(self, source: aiohttp.StreamReader, collector: ResponseCollector) -> None:
        super().__init__(getattr(source, "_low_water", 2**16))
        self._source, self._collector = source, collector

    async def _wait(self, func_name: str) -> None:
        try:
            chunk = await self._source.readany()
        except Exception as error:
            self._collector.fail(error)
            raise
        self._collector.feed(chunk)
        self.feed_data(chunk)
        if self._source.at_eof():
            self._collector.end("whole")
            self.feed_eof()

    def set_exception(self, exc: Any, *args: Any) -> None:
        # This is how a response tells its reader that it was closed.
        self._collector.end("abandoned")
        self._source.set_exception(exc, *args)
        super().set_exception(exc, *args)


def _library_error(error: Exception) -> Exception:
    return _FAULTS[error.kind](str(error)) if isinstance(error, NetworkFault) else error


def _response(request: Any, stub: StubResponse) -> Any:
    headers, data = stub.to_wire()
    response = request.response_class(
        request.method,
        request.original_url,
        writer=None,
        continue100=None,
        timer=None,
        request_info=request.request_info,
        traces=[],
        loop=asyncio.get_running_loop(),
        session=request.session,
        **({"stream_writer": SimpleNamespace(output_size=0)} if _TAKES_WRITER else {}),
    )
    response.version = aiohttp.HttpVersion11
    response.status = stub.response.status
    response.reason = responses.get(response.status, "")
    response._headers = CIMultiDictProxy(CIMultiDict(headers))  # noqa: SLF001
    response._raw_headers = tuple((k.encode(), v.encode()) for k, v in headers.items())  # noqa: SLF001
    response.content = _StubStream(data, stub.error_after_body)
    return response


def _start(request: Any) -> Call | None:
    headers = lowercase_headers(request.headers.items())
    if request.compress:  # aiohttp compresses the body after we have read it.
        headers.pop("content-encoding", None)
    ours = Request(request.method, str(request.url), headers)
    ours.can_change = hasattr(request, "update_body")
    return start_call(ours)


def _middleware(decompresses: bool) -> Callable[[Any, Any], Awaitable[Any]]:
    async def send_once(
        request: Any, send: Callable[[Any], Awaitable[Any]], call: Call | None
    ) -> Any:
        if call is None:
            return await send(request)
        if call.needs_body and isinstance(request.body, aiohttp.Payload):
            call.request.data = await request.body.as_bytes()
        try:
            stub = call.dispatch()
        except NetworkFault as fault:
            raise _library_error(fault) from None
        if stub:
            return _response(request, stub)
        if call.is_changed:
            request.url = type(request.url)(call.request.url, encoded=True)
            await request.update_body(call.request.data)
        with call.sending():
            response = await send(request)
        if call.collector:
            seen = response.headers.items()
            if decompresses and "content-encoding" in response.headers:
                seen = without_transit_headers(seen)
            call.collector.begin(response.status, lowercase_headers(seen))
            response.content = _CopyingStream(response.content, call.collector)
        return response

    async def intercept(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        once = partial(send_once, request, send)
        return await resending_async(partial(_start, request), once, methodcaller("read"))

    return intercept


def _wrap(send: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def wrapper(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        def option(name: str) -> Any:
            return getattr(session, f"_{name}") if options.get(name) is None else options[name]

        if hasattr(aiohttp.Payload, "as_bytes"):  # It was added just after middlewares were.
            ours = _middleware(option("auto_decompress"))
            options["middlewares"] = (*(option("middlewares") or ()), ours)
        elif (call := start_call(Request(method, str(str_or_url), {}))) and call.needs_body:
            raise CassetteError(
                f"aiohttp {aiohttp.__version__} cannot be intercepted, so the call to "
                f"{call.request.host} was refused. Install aiohttp 3.12.1 or later."
            )
        return await send(session, method, str_or_url, **options)

    return wrapper


def patches(module: ModuleType) -> list[Patch]:
    """The patches for aiohttp."""
    session = module.client.ClientSession
    return [
        AttributePatch(session, "_request", _wrap),
        AttributePatch(session, "_ws_connect", wrap_connect),
    ]
