"""FakeClock: sleeping takes no time, and still counts.

time-machine does not fit: it moves the date, and leaves sleeping and the monotonic clock alone.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self
from unittest.mock import patch

from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Call
from agentic_test.wire.messages import Request, StubResponse


class Stopwatch(scope.Handler):
    """A handler that times something, and wants to hear of the time that was skipped."""

    def skip(self, seconds: float) -> None:
        raise NotImplementedError


class FakeClock(scope.Handler):
    """In its block `time.sleep`, `asyncio.sleep` and `anyio.sleep` return at once.

    `now` is the seconds that have passed so, and `sleeps` lists them. An eval's `timeout`, `Budget`
    and `max_duration` count them. Threads that began outside the block sleep as usual.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.sleeps: list[float] = []
        self._lock = threading.Lock()
        self._exit = ExitStack()

    def advance(self, seconds: float) -> None:
        """Let time pass, for the trial that this is called in."""
        if seconds < 0:
            raise ValueError("Time cannot go back.")
        with self._lock:
            self.now += seconds
        for handler in scope.inherited():
            if isinstance(handler, Stopwatch):
                handler.skip(seconds)

    def _skipped(self, seconds: float) -> bool:
        if not 0 < seconds <= sys.float_info.max or self not in scope.inherited():
            return False
        self.sleeps.append(seconds)
        self.advance(seconds)
        return True

    def _instead(self, sleep: Callable[[float], None]) -> Callable[[float], None]:
        return lambda seconds: sleep(0 if self._skipped(seconds) else seconds)

    def _instead_async(self, sleep: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def skipping(delay: float, *args: Any, **kwargs: Any) -> Any:
            return await sleep(0 if self._skipped(delay) else delay, *args, **kwargs)

        return skipping

    def __enter__(self) -> Self:
        # A module that is first imported inside the block would keep our function for good.
        modules = [asyncio]
        if find_spec("anyio"):
            import_module("anyio._backends._asyncio")
            modules.append(import_module("anyio"))
        self._exit.enter_context(interception.attached(self))
        self._exit.enter_context(patch.object(time, "sleep", self._instead(time.sleep)))
        for module in modules:
            self._exit.enter_context(
                patch.object(module, "sleep", self._instead_async(module.sleep))
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def wants(self, request: Request) -> bool:
        return False

    def handle(self, call: Call) -> StubResponse | None:
        return None
