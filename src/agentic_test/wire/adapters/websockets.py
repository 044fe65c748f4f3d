"""The adapter for the websockets package, sync and async."""

import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any, Self
from uuid import uuid4

from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed, ConnectionClosedError, ConnectionClosedOK
from websockets.frames import Close
from websockets.protocol import State

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.adapters.socket_driver import AsyncDriver
from agentic_test.wire.messages import lowercase_headers
from agentic_test.wire.websocket import (
    ABNORMAL_CLOSE,
    NORMAL_CODES,
    Closed,
    Conversation,
    Frame,
    conversation_for,
)

# A connector keeps them only inside a closure.
_SUBPROTOCOLS = "agentic_test_subprotocols"
# A reader of a live connection looks this often for frames that a recording has answered.
_POLL_SECONDS = 0.05


def _init(init: Original, connector: Any, *args: Any, **kwargs: Any) -> None:
    init(connector, *args, **kwargs)
    setattr(connector, _SUBPROTOCOLS, kwargs.get("subprotocols") or ())


def _conversation(connector: Any) -> Conversation | None:
    headers = lowercase_headers(
        Headers(getattr(connector, "additional_headers", None) or {}).raw_items()
    )
    if not hasattr(connector, "uri"):
        return None
    return conversation_for(connector.uri, headers, getattr(connector, _SUBPROTOCOLS, ()))


def _closed(error: Any) -> Closed:
    return Closed(error.rcvd.code, error.rcvd.reason) if error.rcvd else Closed(ABNORMAL_CLOSE, "")


def _error(closed: Closed) -> Any:
    frame = Close(*closed)
    if closed.code in NORMAL_CODES:
        return ConnectionClosedOK(frame, frame, True)
    if closed.code == ABNORMAL_CLOSE:
        return ConnectionClosedError(None, None)
    return ConnectionClosedError(frame, frame, True)


def _to_send(message: Any, text: bool | None) -> Frame:
    if not isinstance(message, str | bytes | bytearray | memoryview):
        pieces = list(message)
        message = pieces[0][:0].join(pieces)
    return _decoded(message if isinstance(message, str) else bytes(message), text)


def _decoded(frame: Frame | Closed, decode: bool | None) -> Frame:
    if isinstance(frame, Closed):
        raise _error(frame)
    if decode is None or decode == isinstance(frame, str):
        return frame
    return frame.encode() if isinstance(frame, str) else frame.decode()


class _Connection:
    """What the sync and the async connection have in common. The rest is the real one's."""

    _conversation: Conversation
    real: Any

    def __getattr__(self, name: str) -> Any:
        if self.real is not None:
            return getattr(self.real, name)
        response = SimpleNamespace(status_code=101, headers=Headers())
        values = {"response": response, "latency": 0.0, "id": uuid4()}
        values["subprotocol"] = self._conversation.subprotocol
        if name not in values:
            raise AttributeError(f"A replayed WebSocket has no attribute {name!r}.")
        return values[name]

    @property
    def state(self) -> Any:
        if self._conversation.closed:
            return State.CLOSED
        return getattr(self.real, "state", State.OPEN)

    @property
    def close_code(self) -> int | None:
        return self._conversation.closed.code if self._conversation.closed else None

    @property
    def close_reason(self) -> str | None:
        return self._conversation.closed.reason if self._conversation.closed else None

    def _require_open(self) -> None:
        if self._conversation.closed:
            raise _error(self._conversation.closed)


class _AsyncConnection(_Connection):
    """Stands in for `websockets.asyncio.client.ClientConnection`."""

    def __init__(self, conversation: Conversation, connect: Callable[[], Any]) -> None:
        self._conversation = conversation
        self.driver = AsyncDriver(
            conversation, connect, lambda real, frame: real.send(frame), self._read
        )

    @property
    def real(self) -> Any:
        return self.driver.real

    @staticmethod
    async def _read(real: Any) -> Frame | Closed:
        try:
            frame: Frame = await real.recv()
        except ConnectionClosed as error:
            return _closed(error)
        return frame

    async def send(self, message: Any, text: bool | None = None) -> None:
        self._require_open()
        await self.driver.send(_to_send(message, text))

    async def recv(self, decode: bool | None = None) -> Frame:
        return _decoded(await self.driver.receive(), decode)

    async def recv_streaming(self, decode: bool | None = None) -> AsyncIterator[Frame]:
        yield await self.recv(decode)

    async def __aiter__(self) -> AsyncIterator[Frame]:
        with suppress(ConnectionClosedOK):
            while True:
                yield await self.recv()

    async def close(self, *args: Any, **kwargs: Any) -> None:
        self.driver.close()
        if self.real is not None:
            await self.real.close(*args, **kwargs)

    async def wait_closed(self) -> None:
        if self.real is not None:
            await self.real.wait_closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _SyncConnection(_Connection):
    """Stands in for `websockets.sync.client.ClientConnection`."""

    def __init__(self, conversation: Conversation, connect: Callable[[], Any]) -> None:
        self._conversation, self._connect = conversation, connect
        self.real = None
        self._changed = threading.Event()
        if conversation.open():
            self._go_live()

    def _go_live(self) -> None:
        with self._conversation.going_live():
            self.real = self._connect().__enter__()

    def send(self, message: Any, text: bool | None = None) -> None:
        self._require_open()
        frames = self._conversation.send(_to_send(message, text))
        if frames and self.real is None:
            self._go_live()
        self._changed.set()
        for frame in frames:
            self.real.send(frame)

    def recv(self, timeout: float | None = None, decode: bool | None = None) -> Frame:
        conversation = self._conversation
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            self._changed.clear()
            left = max(deadline - time.monotonic(), 0)
            if (frame := conversation.next_replayed()) is not None:
                return _decoded(frame, decode)
            if conversation.reads_live:
                if (frame := self._read(min(left, _POLL_SECONDS))) is not None:
                    return _decoded(frame, decode)
            elif not self._changed.wait(min(left, conversation.patience)) and timeout is None:
                raise conversation.starved()
            if not left:
                raise TimeoutError("timed out waiting for a frame")

    def _read(self, timeout: float) -> Frame | None:
        try:
            frame: Frame = self.real.recv(timeout)
        except TimeoutError:
            return None
        except ConnectionClosed as error:
            self._conversation.server_closed(*_closed(error))
            raise
        return frame if self._conversation.received(frame) else None

    def recv_streaming(self, decode: bool | None = None) -> Iterator[Frame]:
        yield self.recv(decode=decode)

    def __iter__(self) -> Iterator[Frame]:
        with suppress(ConnectionClosedOK):
            while True:
                yield self.recv()

    def close(self, *args: Any, **kwargs: Any) -> None:
        self._conversation.close()
        self._changed.set()
        if self.real is not None:
            self.real.close(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _await(wait: Original, connector: Any) -> Generator[Any, None, Any]:
    if (conversation := _conversation(connector)) is None:
        return (yield from wait(connector))
    real = type("Connecting", (), {"__await__": lambda _: wait(connector)})
    connection = _AsyncConnection(conversation, real)
    yield from connection.driver.open().__await__()
    return connection


def _connect_sync(connect: Original, connector: Any) -> Any:
    if (conversation := _conversation(connector)) is None:
        return connect(connector)
    return _SyncConnection(conversation, lambda: connect(connector))


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `websockets.asyncio.client` or `websockets.sync.client`."""
    if "asyncio" in module.__name__:
        connector = module.connect
        connecting = CallPatch(connector, "__await__", _await)
    elif connector := getattr(module, "reconnect", None):
        connecting = CallPatch(connector, "connect", _connect_sync)
    else:
        return []  # The calls of an older release are refused.
    return [connecting, CallPatch(connector, "__init__", _init)]
