"""The adapter for aiohttp, with its WebSockets.

It adds itself to every request as the innermost middleware.
"""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from http.client import responses
from operator import methodcaller
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import aiohttp
from aiohttp import WSMessage, WSMsgType
from multidict import CIMultiDict, CIMultiDictProxy

from agentic_test.errors import CassetteError
from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.adapters.socket_driver import AsyncDriver
from agentic_test.wire.calls import Call, resending_async
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import (
    NetworkFault,
    Request,
    StubResponse,
    lowercase_headers,
    without_transit_headers,
)
from agentic_test.wire.patch_table import private_attribute
from agentic_test.wire.scope import start_call
from agentic_test.wire.websocket import ABNORMAL_CLOSE, Closed, Frame, conversation_for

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


async def _middleware(decompresses: bool, request: Any, send: Original) -> Any:
    async def send_once(call: Call | None) -> Any:
        if call is None:
            return await send(request)
        if call.needs_body and isinstance(request.body, aiohttp.Payload):
            call.request.data = await request.body.as_bytes()
        if stub := call.dispatch(_library_error):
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

    return await resending_async(partial(_start, request), send_once, methodcaller("read"))


async def _request(
    send: Original, session: Any, method: str, str_or_url: Any, **options: Any
) -> Any:
    def option(name: str) -> Any:
        if options.get(name) is None:
            return private_attribute("aiohttp", session, f"_{name}")
        return options[name]

    if hasattr(aiohttp.Payload, "as_bytes"):  # It was added just after middlewares were.
        ours = partial(_middleware, option("auto_decompress"))
        options["middlewares"] = (*(option("middlewares") or ()), ours)
    elif (call := start_call(Request(method, str(str_or_url), {}))) and call.needs_body:
        raise CassetteError(
            f"aiohttp {aiohttp.__version__} cannot be intercepted, so the call to "
            f"{call.request.host} was refused. Install aiohttp 3.12.1 or later."
        )
    return await send(session, method, str_or_url, **options)


async def _write(real: Any, frame: Frame) -> None:
    if isinstance(frame, str):
        await real.send_str(frame)
    else:
        await real.send_bytes(frame)


async def _read(real: Any) -> Frame | Closed:
    while (message := await real.receive()).type in (WSMsgType.PING, WSMsgType.PONG):
        pass
    if message.type is WSMsgType.TEXT and isinstance(message.data, bytes):
        return message.data.decode()
    if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
        frame: Frame = message.data
        return frame
    if message.type is WSMsgType.CLOSE:
        return Closed(message.data, message.extra or "")
    return Closed(real.close_code or ABNORMAL_CLOSE, "")


_Base: Any = aiohttp.ClientWebSocketResponse


class _Connection(_Base):  # type: ignore[misc]
    """Stands in for a connection. The inherited methods, such as those for JSON, call these."""

    def __init__(self, driver: AsyncDriver, decodes_text: bool) -> None:
        self._driver, self._decodes_text = driver, decodes_text
        self._told_of_close = False

    @property
    def closed(self) -> bool:
        return self._driver.conversation.closed is not None

    @property
    def close_code(self) -> int | None:
        closed = self._driver.conversation.closed
        return closed.code if closed else None

    @property
    def protocol(self) -> str | None:
        return getattr(self._driver.real, "protocol", None)

    def exception(self) -> BaseException | None:
        return self._driver.real.exception() if self._driver.real else None

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._driver.real.get_extra_info(name, default) if self._driver.real else default

    async def ping(self, message: bytes = b"") -> None:
        if self._driver.real:
            await self._driver.real.ping(message)

    async def send_str(self, data: str, compress: int | None = None) -> None:
        await self._driver.send(data)

    async def send_bytes(self, data: bytes, compress: int | None = None) -> None:
        await self._driver.send(bytes(data))

    async def send_frame(
        self, message: bytes, opcode: WSMsgType, compress: int | None = None
    ) -> None:
        await self._driver.send(message.decode() if opcode is WSMsgType.TEXT else message)

    async def receive(self, timeout: float | None = None) -> WSMessage:
        if self._told_of_close:
            return WSMessage(WSMsgType.CLOSED, None, None)
        async with asyncio.timeout(timeout):
            frame = await self._driver.receive()
        if isinstance(frame, Closed):
            self._told_of_close = True
            return WSMessage(WSMsgType.CLOSE, *frame)
        if isinstance(frame, bytes):
            return WSMessage(WSMsgType.BINARY, frame, "")
        return WSMessage(WSMsgType.TEXT, frame if self._decodes_text else frame.encode(), "")

    async def close(self, **options: Any) -> bool:
        was_open = not self.closed
        self._driver.close()
        if self._driver.real:
            await self._driver.real.close(**options)
        return was_open


async def _ws_connect(connect: Original, session: Any, url: Any, **options: Any) -> Any:
    build_url = private_attribute("aiohttp", session, "_build_url")
    address = build_url(url).extend_query(options.get("params") or {})
    headers = lowercase_headers({**session.headers, **dict(options.get("headers") or {})}.items())
    conversation = conversation_for(str(address), headers, options.get("protocols") or ())
    if conversation is None:
        return await connect(session, url, **options)
    driver = AsyncDriver(conversation, lambda: connect(session, url, **options), _write, _read)
    await driver.open()
    return _Connection(driver, options.get("decode_text", True))


def patches(module: ModuleType) -> list[Patch]:
    """The patches for aiohttp."""
    session = module.client.ClientSession
    return [
        CallPatch(session, "_request", _request),
        CallPatch(session, "_ws_connect", _ws_connect),
    ]
