"""`Workers`: the threads that run trials. There are few, unless the trials' code blocks them."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentic_test.wire import scope

# This many may do our own work at once. More would only take turns with the event loop.
_BUSY = 1

_own = threading.local()


class Workers:
    """A pool of daemon threads, so that an agent which hangs cannot keep the process alive."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads = self._idle = self._blocked = 0
        self._closed = False
        self._changed = threading.Condition()

    def submit(self, job: Callable[[], None]) -> None:
        """Run a job, which must not raise."""
        with self._changed:
            self._jobs.append(job)
            self._find_thread()

    def close(self) -> None:
        """Let each thread end once there is no job."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _find_thread(self) -> None:
        if not self._jobs or self._threads - self._idle - self._blocked >= _BUSY:
            return
        if self._idle:
            self._idle -= 1
            self._changed.notify()
        elif self._threads < self._most:
            self._threads += 1
            with scope.using(()):  # The thread belongs to no one trial.
                threading.Thread(target=self._work, name="agentic-test trial", daemon=True).start()

    def _work(self) -> None:
        _own.workers = self
        while job := self._next():
            job()
            del job

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while not (self._jobs or self._closed):
                self._idle += 1
                self._changed.wait()
            if self._jobs:
                return self._jobs.popleft()
            self._threads, self._idle = self._threads - 1, 0
            return None

    @contextmanager
    def without_this_thread(self) -> Iterator[None]:
        """Let another thread take the waiting jobs during a block."""
        with self._changed:
            self._blocked += 1
            self._find_thread()
        try:
            yield
        finally:
            with self._changed:
                self._blocked -= 1


@contextmanager
def blocking() -> Iterator[None]:
    """Wrap code that may wait for long, such as a sync agent, so that other trials go on."""
    workers: Workers | None = getattr(_own, "workers", None)
    if workers is None:
        yield
        return
    _own.workers = None  # An inner block changes nothing.
    try:
        with workers.without_this_thread():
            yield
    finally:
        _own.workers = workers
