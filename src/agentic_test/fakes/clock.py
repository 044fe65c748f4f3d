"""`FakeClock`: sleeping takes no real time, and still counts toward time limits.

time-machine cannot do this. It moves the date, and leaves `sleep` and the monotonic clock alone.
"""

import sys
import threading
import time
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Self

from agentic_test.patching import CallPatch, Original, Patch, Patcher
from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Handler


class Stopwatch(Handler):
    """A handler that measures time, and so must be told about time that a FakeClock skips."""

    def skip(self, seconds: float) -> None:
        """Count these seconds as if they had passed."""
        raise NotImplementedError


class FakeClock(Handler):
    """Inside its `with` block, `time.sleep`, `asyncio.sleep` and `anyio.sleep` return at once.

    `now` is the number of seconds skipped so far, and `sleeps` lists each sleep. An eval's
    `timeout`, `Budget` and `max_duration` count the skipped time. Threads that began outside the
    block sleep as usual.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.sleeps: list[float] = []
        self._lock = threading.Lock()
        self._while_open = ExitStack()

    def advance(self, seconds: float) -> None:
        """Let time pass on this clock, and in the trial that calls this."""
        if seconds < 0:
            raise ValueError("Time cannot go back.")
        with self._lock:
            self.now += seconds
        for handler in scope.inherited():
            if isinstance(handler, Stopwatch):
                handler.skip(seconds)

    def __enter__(self) -> Self:
        self._while_open.enter_context(_PATCHER.held())
        self._while_open.enter_context(interception.attached(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._while_open.close()


def _real_seconds(seconds: float) -> float:
    """How long to really sleep: 0 if the innermost clock in scope takes the time instead."""
    clocks = [handler for handler in scope.inherited() if isinstance(handler, FakeClock)]
    if not clocks or not 0 < seconds <= sys.float_info.max:
        return seconds
    clocks[-1].sleeps.append(seconds)
    clocks[-1].advance(seconds)
    return 0


def _sleep(sleep: Original, seconds: float) -> None:
    sleep(_real_seconds(seconds))


async def _async_sleep(sleep: Original, delay: float, *args: Any, **kwargs: Any) -> Any:
    return await sleep(_real_seconds(delay), *args, **kwargs)


def _async_sleep_patches(module: ModuleType) -> list[Patch]:
    return [CallPatch(module, "sleep", _async_sleep)]


_PATCHER = Patcher(
    CallPatch(time, "sleep", _sleep),
    on_import={"asyncio": _async_sleep_patches, "anyio": _async_sleep_patches},
)
