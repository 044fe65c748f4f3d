"""Run the sync and async code of attempts: on few threads, one event loop, and within a timeout."""

import asyncio
import contextvars
import inspect
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar, cast

from agentic_test.wire import scope

# This many may do our own work at once. More would only take turns with the event loop.
_BUSY = 1

_own = threading.local()

# The jobs of one thread. None ends it.
_Inbox = queue.SimpleQueue[Callable[[], None] | None]


class Workers:
    """A pool of daemon threads, so that an agent which hangs cannot keep the process alive."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._urgent: deque[Callable[[], None]] = deque()
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads = self._idle = self._blocked = 0
        self._closed = False
        self._lock = threading.Lock()
        # Each item wakes one idle thread.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def submit(self, job: Callable[[], None], *, is_urgent: bool = False) -> None:
        """Run a job, which must not raise. Urgent jobs go before all others."""
        with self._lock:
            (self._urgent if is_urgent else self._jobs).append(job)
            self._find_thread()

    def close(self) -> None:
        """Let each thread end once there is no job."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._wake_one()

    @property
    def _busy(self) -> int:
        return self._threads - self._idle - self._blocked

    def _wake_one(self) -> None:
        self._idle -= 1
        self._wake_ups.put(None)

    def _find_thread(self) -> None:
        if not (self._urgent or self._jobs) or self._busy >= _BUSY:
            return
        if self._idle:
            self._wake_one()
        elif self._threads < self._most:
            self._threads += 1
            with scope.using(()):  # The thread belongs to no one attempt.
                threading.Thread(
                    target=self._work, name="agentic-test attempt", daemon=True
                ).start()

    def _work(self) -> None:
        _own.workers = self
        while job := self._next():
            job()
            del job

    def _next(self) -> Callable[[], None] | None:
        while True:
            with self._lock:
                jobs = self._urgent or self._jobs
                # A thread that was blocked leaves the jobs to the one that took its place.
                if jobs and (self._busy <= _BUSY or self._closed):
                    return jobs.popleft()
                if self._closed:
                    self._threads -= 1
                    return None
                self._idle += 1
            self._wake_ups.get()

    @contextmanager
    def without_this_thread(self) -> Iterator[None]:
        """Let another thread take the waiting jobs during a block."""
        with self._lock:
            self._blocked += 1
            self._find_thread()
        try:
            yield
        finally:
            with self._lock:
                self._blocked -= 1


@contextmanager
def blocking() -> Iterator[None]:
    """Wrap code that may wait for long, such as a sync agent, so that other attempts go on."""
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
T = TypeVar("T")


def _do_nothing() -> None:
    pass


class RunningCall:
    """A call that runs in another thread or on the event loop."""

    def __init__(self, time_left: Callable[[], float] | None) -> None:
        self._time_left = time_left
        self._ending: Ending | None = None
        self._then: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self.context = contextvars.copy_context()
        self.cancel: Callable[[], object] = _do_nothing
        # The seconds for which its event loop was seen not to answer.
        self.loop_blocked = 0.0

    def end(self, ending: Ending) -> None:
        """Give the call its result or its error, unless we have stopped waiting for it."""
        with self._lock:
            if self._ending:
                return
            self._ending, then, self._then = ending, self._then, None
        if then:
            then()

    def when_ended(self, then: Callable[[], None]) -> None:
        """Call a function, in any thread, once there is a `result`. A call has one such waiter."""
        with self._lock:
            if not self._ending:
                self._then = then
                return
        then()

    def end_if_late(self) -> None:
        """Stop waiting for the call if its time is up."""
        if self._time_left and self._time_left() <= 0 and not self._ending:
            self.end((None, OutOfTime()))
            self.cancel()

    def wait(self) -> None:
        """Wait until the call ends or its time is up."""
        ended = threading.Event()
        self.when_ended(ended.set)
        with blocking():
            while not self._ending:
                # The time left may grow, because the attempt's clock stops during a retry.
                left = self._time_left and min(max(self._time_left(), 0.001), threading.TIMEOUT_MAX)
                ended.wait(left)
                self.end_if_late()

    def result(self) -> Any:
        """What the call returned, once it has ended. It raises the call's error, or OutOfTime."""
        result, error = cast(Ending, self._ending)
        if not isinstance(error, OutOfTime):
            for variable, value in self.context.items():  # The next turn sees what this one set.
                variable.set(value)
        if error:
            raise error
        return result


class Timeouts:
    """Ends the async calls that are late, and notes for how long their loop was blocked."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop, self._checked = loop, time.perf_counter()
        self._has_answered = threading.Event()
        self._has_answered.set()

    def check(self, calls: Sequence[RunningCall]) -> None:
        """Call this often, from a thread that is not the loop's."""
        since, self._checked = self._checked, time.perf_counter()
        if not self._has_answered.is_set():
            for call in calls:
                call.loop_blocked += self._checked - since
        elif calls:
            self._has_answered.clear()
            with suppress(RuntimeError):  # The caller of `arun` has closed its loop.
                (self._loop or shared_loop()).call_soon_threadsafe(self._has_answered.set)
        for call in calls:
            call.end_if_late()


# Work that yields each async call that it must wait for, and so needs no thread meanwhile.
Resumable = Generator[RunningCall, None, T]


def run_to_completion(work: Resumable[T]) -> T:
    """Do such work in this thread, and return its result."""
    try:
        while True:
            next(work).wait()
    except StopIteration as end:
        return cast(T, end.value)


class Executor:
    """Runs one attempt's code with the same context variables, and its sync code in one thread."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop | None = None,
        time_left: Callable[[], float] | None = None,
    ) -> None:
        self._loop, self._time_left = loop, time_left
        self._inbox: _Inbox | None = None
        self._lock = threading.Lock()
        self._running = 0
        self._when_idle: Callable[[], None] | None = None
        # The seconds for which the loop was blocked during its async calls.
        self.loop_blocked = 0.0

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, and await its result if needed. Raises OutOfTime at the timeout."""
        if kwargs:
            function = partial(function, **kwargs)
        return run_to_completion(self.calling(function, *args))

    def calling(
        self, function: Callable[..., Any], /, *args: Any, then: Callable[[], None] = _do_nothing
    ) -> Resumable[Any]:
        """The same as work that can be resumed.

        An async call runs `then` as it ends, since the work may have to wait for its turn.
        """
        if inspect.iscoroutinefunction(function):
            result = function(*args)
        elif self._time_left is None:
            with blocking():
                result = function(*args)
        else:
            running = self._in_thread(partial(function, *args))
            running.wait()
            result = running.result()
        if not inspect.isawaitable(result):
            return result
        yield (running := self._on_loop(result, then))
        self.loop_blocked += running.loop_blocked
        return running.result()

    def release_thread(self) -> None:
        """End the thread. Later sync code gets a new one."""
        if self._inbox:
            self._inbox.put(None)
            self._inbox = None

    def close(self, then: Callable[[], None]) -> None:
        """Stop the thread. `then` runs once every call that timed out has really ended."""
        self.release_thread()
        with self._lock:
            if self._running:
                self._when_idle = then
                return
        then()

    def _in_thread(self, work: Callable[[], Any]) -> RunningCall:
        if self._inbox is None:
            self._inbox = _Inbox()
            threading.Thread(target=_serve, args=(self._inbox,), daemon=True).start()
        running = self._begin()

        def job() -> None:
            try:
                ending: Ending = running.context.run(work), None
            except BaseException as error:
                ending = None, error
            self._end(running, ending)

        self._inbox.put(job)
        return running

    def _on_loop(self, awaitable: Awaitable[Any], then: Callable[[], None]) -> RunningCall:
        loop, running = self._loop or shared_loop(), self._begin()
        tasks: list[asyncio.Task[None]] = []

        async def job() -> None:
            scope.main_tasks.add(asyncio.current_task())
            try:
                ending: Ending = await awaitable, None
            except BaseException as error:  # Even SystemExit, which would stop the loop.
                ending = None, error
            then()
            running.cancel = _do_nothing  # Without this cycle, the task is freed at once.
            self._end(running, ending)

        def cancel() -> None:
            with suppress(RuntimeError):  # The caller of `arun` has closed its loop.
                # One more round of the loop lets a task that has not begun get to its `try`.
                loop.call_soon_threadsafe(loop.call_soon, lambda: tasks[0].cancel())

        running.cancel = cancel
        loop.call_soon_threadsafe(
            lambda: tasks.append(loop.create_task(job(), context=running.context))
        )
        return running

    def _begin(self) -> RunningCall:
        with self._lock:
            self._running += 1
        return RunningCall(self._time_left)

    def _end(self, running: RunningCall, ending: Ending) -> None:
        with self._lock:
            self._running -= 1
            then = None if self._running else self._when_idle
        running.end(ending)
        if then:
            then()


def _serve(inbox: _Inbox) -> None:
    while job := inbox.get():
        job()
        del job
