"""Drive a `Conversation` from asyncio, for any library's WebSocket."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from agentic_test.wire.websocket import Closed, Conversation, Frame


class AsyncDriver:
    """Sends and receives through a conversation, and opens the `real` connection when it must.

    `read` returns the real connection's next frame, or how it was closed.
    """

    def __init__(
        self,
        conversation: Conversation,
        connect: Callable[[], Awaitable[Any]],
        write: Callable[[Any, Frame], Awaitable[None]],
        read: Callable[[Any], Awaitable[Frame | Closed]],
    ) -> None:
        self.conversation = conversation
        self._connect, self._write, self._read = connect, write, read
        self.real: Any = None
        self._changed = asyncio.Event()
        self._reading: asyncio.Future[Frame | Closed] | None = None

    async def open(self) -> None:
        """Begin the conversation."""
        if self.conversation.open():
            await self._go_live()

    async def _go_live(self) -> None:
        with self.conversation.going_live():
            self.real = await self._connect()

    async def send(self, frame: Frame) -> None:
        """Send a frame."""
        frames = self.conversation.send(frame)
        if frames and self.real is None:
            await self._go_live()
        self._changed.set()
        for one in frames:
            await self._write(self.real, one)

    async def receive(self) -> Frame | Closed:
        """The next frame, or how the connection was closed."""
        conversation = self.conversation
        while (frame := conversation.next_replayed()) is None:
            self._changed.clear()
            if not conversation.reads_live:
                try:
                    await asyncio.wait_for(self._changed.wait(), conversation.patience)
                except TimeoutError:
                    raise conversation.starved() from None
            elif isinstance(frame := await self._read_unless_changed(), Closed):
                conversation.server_closed(*frame)
                return frame
            elif frame is not None and conversation.received(frame):
                return frame
        return frame

    async def _read_unless_changed(self) -> Frame | Closed | None:
        """A live frame, or None if a send comes first: a recording may have answered that."""
        self._reading = self._reading or asyncio.ensure_future(self._read(self.real))
        changed = asyncio.ensure_future(self._changed.wait())
        try:
            await asyncio.wait((self._reading, changed), return_when=asyncio.FIRST_COMPLETED)
        finally:
            changed.cancel()
        if not self._reading.done():
            return None
        reading, self._reading = self._reading, None
        return reading.result()

    def close(self) -> None:
        """End the conversation. The adapter closes the real connection."""
        self.conversation.close()
        self._changed.set()
