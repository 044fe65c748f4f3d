"""`FakeClock`: sleeping takes no real time, and still counts toward time limits.

time-machine cannot do this. It moves the date, and leaves `sleep` and the monotonic clock alone.
"""

import threading
from contextlib import ExitStack
from typing import Self

from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Handler
from agentic_test.wire.sleeps import SLEEPS, SleepHandler


class Stopwatch(Handler):
    """A handler that measures time, and so must be told about time that a FakeClock skips."""

    def skip(self, seconds: float) -> None:
        """Count these seconds as if they had passed."""
        raise NotImplementedError


class FakeClock(Handler, SleepHandler):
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

    def real_seconds(self, seconds: float) -> float:
        """Take the time of a sleep on this clock instead."""
        self.sleeps.append(seconds)
        self.advance(seconds)
        return 0

    def __enter__(self) -> Self:
        self._while_open.enter_context(SLEEPS.held())
        self._while_open.enter_context(interception.attached(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._while_open.close()
