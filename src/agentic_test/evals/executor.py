"""Call sync and async code from a trial's thread, and stop waiting when its time is up."""

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from agentic_test.wire import scope


class OutOfTime(Exception):
    """The call is still running, and we have stopped waiting for it."""


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    with scope.using(()):
        threading.Thread(target=loop.run_forever, name="agentic-test loop", daemon=True).start()
    return loop


_loop_lock = threading.Lock()


def shared_loop() -> asyncio.AbstractEventLoop:
    """The one event loop for async agents. A client made at import cannot change loops."""
    with _loop_lock:
        return _start_loop()


def started_loop() -> asyncio.AbstractEventLoop | None:
    """The shared loop, if anyone has needed it yet."""
    return shared_loop() if _start_loop.cache_info().currsize else None


Ending = tuple[Any, BaseException | None]


class TrialExecutor:
    """Runs one trial's code with the same context variables, and its sync code in one thread."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop | None = None,
        time_left: Callable[[], float] | None = None,
    ) -> None:
        self._loop, self._time_left = loop, time_left
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._lock = threading.Lock()
        self._running = 0
        self._when_idle: Callable[[], None] | None = None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, and await its result if needed. Raises OutOfTime at the timeout."""
        if self._time_left is None or inspect.iscoroutinefunction(function):
            result = function(*args, **kwargs)
        else:
            result = self._in_thread(lambda: function(*args, **kwargs))
        return self._on_loop(result) if inspect.isawaitable(result) else result

    def close(self, then: Callable[[], None]) -> None:
        """Stop the thread. `then` runs once every call that timed out has really ended."""
        if self._jobs:
            self._jobs.put(None)
        with self._lock:
            if self._running:
                self._when_idle = then
                return
        then()

    def _in_thread(self, work: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()
        endings, context = self._begin()

        def job() -> None:
            try:
                ending: Ending = context.run(work), None
            except BaseException as error:
                ending = None, error
            self._end(endings, ending)

        self._jobs.put(job)
        return self._wait(endings, context)

    def _on_loop(self, awaitable: Awaitable[Any]) -> Any:
        loop = self._loop or shared_loop()
        endings, context = self._begin()
        tasks: list[asyncio.Task[None]] = []

        async def job() -> None:
            try:
                ending: Ending = await awaitable, None
            except BaseException as error:  # Even SystemExit, which would stop the loop.
                ending = None, error
            self._end(endings, ending)

        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(job(), context=context)))
        try:
            return self._wait(endings, context)
        except OutOfTime:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            raise

    def _begin(self) -> tuple["queue.SimpleQueue[Ending]", contextvars.Context]:
        with self._lock:
            self._running += 1
        return queue.SimpleQueue(), contextvars.copy_context()

    def _end(self, endings: "queue.SimpleQueue[Ending]", ending: Ending) -> None:
        with self._lock:
            self._running -= 1
            then = None if self._running else self._when_idle
        endings.put(ending)
        if then:
            then()

    def _wait(self, endings: "queue.SimpleQueue[Ending]", context: contextvars.Context) -> Any:
        try:
            left = self._time_left and min(max(self._time_left(), 0), threading.TIMEOUT_MAX)
            result, error = endings.get(timeout=left)
        except queue.Empty:
            raise OutOfTime from None
        for variable, value in context.items():  # The next turn sees what this one set.
            variable.set(value)
        if error:
            raise error
        return result


def _serve(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
