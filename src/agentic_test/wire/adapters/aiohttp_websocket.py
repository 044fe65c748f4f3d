"""The adapter for aiohttp's WebSockets."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import WSMessage, WSMsgType

from agentic_test.wire.adapters.socket_driver import AsyncDriver
from agentic_test.wire.messages import lowercase_headers
from agentic_test.wire.websocket import Closed, Frame, conversation_for

_ABNORMAL = 1006


async def _write(real: Any, frame: Frame) -> None:
    await (real.send_str if isinstance(frame, str) else real.send_bytes)(frame)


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
    return Closed(real.close_code or _ABNORMAL, "")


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


def wrap_connect(connect: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """The replacement for `ClientSession._ws_connect`."""

    async def wrapper(session: Any, url: Any, **options: Any) -> Any:
        address = session._build_url(url).extend_query(options.get("params") or {})  # noqa: SLF001
        headers = lowercase_headers(
            {**session.headers, **dict(options.get("headers") or {})}.items()
        )
        conversation = conversation_for(str(address), headers, options.get("protocols") or ())
        if conversation is None:
            return await connect(session, url, **options)
        driver = AsyncDriver(conversation, lambda: connect(session, url, **options), _write, _read)
        await driver.open()
        return _Connection(driver, options.get("decode_text", True))

    return wrapper
