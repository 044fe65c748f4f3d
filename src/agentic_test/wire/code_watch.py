"""Note the Python code that a block runs, also in the tasks and threads to which it gives work.

It uses `sys.setprofile`, because coverage.py and debuggers need `sys.settrace`. Each thread has its
own profile function, and Python 3.11 cannot set another's, so work sets it where it arrives.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from agentic_test.patching import Patch, Patcher
from agentic_test.wire.code_swap import Interceptor, swap_patch

# The code that has run, by its id: equal code objects may come from different files.
Seen = dict[int, CodeType]

# It is given the arguments of a profile function. The event LOST says that it has missed some.
Watch = Callable[[FrameType, str, Any], None]
LOST = "lost"

_watches: ContextVar[tuple[Watch, ...]] = ContextVar("agentic_test_code_watches", default=())
# The watches of all threads that still want events.
_active: set[Watch] = set()


class _Thread(threading.local):
    def __init__(self) -> None:
        # The profile function that ours has replaced.
        self.earlier: Any = None
        # The watches whose work has come to this thread. Those that are active need our function.
        self.watches: set[Watch] = set()


_thread = _Thread()


def _set_profile(function: Any) -> None:
    """It retries, because Python 3.11 refuses while another thread's audit hook has this call."""
    while True:
        try:
            return sys.setprofile(function)
        except RuntimeError as error:
            if "another profile function" not in str(error):
                raise


def _profile(frame: FrameType, event: Any, argument: Any) -> None:
    """Every thread's profile function. It gives way to the earlier one once no block is watched.

    It must never be freed: Python 3.11 may collect garbage between reading a profile function and
    calling it, and crashes if a finalizer's event has removed the last reference meanwhile.
    """
    for watch in _watches.get():
        if watch in _active:
            watch(frame, event, argument)
    earlier = _thread.earlier
    if not _active:
        # Before Python 3.12, cProfile is here as an object that cannot be called.
        _set_profile(earlier if callable(earlier) else None)
        if hasattr(earlier, "enable") and not callable(earlier):
            earlier.enable()
    if callable(earlier):
        earlier(frame, event, argument)


def _report_loss() -> None:
    """A profiler may replace our function, and Python drops it if anything is raised in it."""
    _thread.watches &= _active
    if sys.getprofile() is not _profile:
        while _thread.watches:
            _thread.watches.pop()(sys._getframe(), LOST, None)  # noqa: SLF001


def _profile_this_thread() -> None:
    _report_loss()
    _thread.watches.update(_watches.get())
    if (earlier := sys.getprofile()) is not _profile:
        _thread.earlier = earlier
        _set_profile(_profile)


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, watched in any thread by the blocks that watch this code."""
    watches = _watches.get()

    def work(*args: Any, **kwargs: Any) -> Any:
        token = _watches.set(watches)
        if watches:
            _profile_this_thread()
        try:
            return function(*args, **kwargs)
        finally:
            _report_loss()
            _thread.watches.difference_update(watches)
            _watches.reset(token)

    return work


def _start_thread(_: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    thread = arguments.get("self")
    if thread and _watches.get() and thread.ident is None:
        run = _carried(thread.run)

        def run_once() -> None:
            vars(thread).pop("run", None)
            run()

        vars(thread)["run"] = run_once
    return real()


def _give_work(_: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    kinds = {kind.__name__ for kind in type(arguments.get("self")).__mro__}
    if "ThreadPool" in kinds or "Pool" not in kinds:  # Work for a process must be pickled.
        for name in arguments.keys() & {"fn", "func", "sync_fn"}:
            arguments[name] = _carried(arguments[name])
    return real()


def _wake_loop(_: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """The context carries the watches to an event loop in another thread."""
    if _watches.get() and "callback" in arguments:
        callback, arguments["callback"] = arguments["callback"], _profile_this_thread
        given, arguments["args"] = arguments["args"], ()
        real()
        arguments.update(callback=callback, args=given)
    return real()


def _patches(interceptor: Interceptor, paths: str, module: ModuleType) -> list[Patch]:
    """They replace code. As wrappers they would pile up with those of `wire.interception`."""
    functions = (inspect.unwrap(attrgetter(path)(module)) for path in paths.split())
    return [swap_patch(one, interceptor) for one in functions if type(one) is FunctionType]


_PATCHER = Patcher(
    on_import={
        "anyio.to_thread": partial(_patches, _give_work, "run_sync"),
        "asyncio.base_events": partial(_patches, _wake_loop, "BaseEventLoop.call_soon_threadsafe"),
        "concurrent.futures.thread": partial(_patches, _give_work, "ThreadPoolExecutor.submit"),
        "multiprocessing.pool": partial(
            _patches, _give_work, "Pool.apply_async Pool._map_async Pool.imap Pool.imap_unordered"
        ),
        "threading": partial(_patches, _start_thread, "Thread.start"),
        "trio.to_thread": partial(_patches, _give_work, "run_sync"),
    },
)


def stop(watch: Watch) -> None:
    """Give a watch no more events, although its block goes on."""
    _active.discard(watch)


@contextmanager
def reporting(watch: Watch) -> Iterator[None]:
    """Give a watch the events of a block. Other code that runs meanwhile is left out."""
    with _PATCHER.held():
        earlier = _watches.get()
        _watches.set((*earlier, watch))
        _active.add(watch)
        _profile_this_thread()
        try:
            yield
        finally:
            _report_loss()
            _thread.watches.discard(watch)
            _watches.set(earlier)  # An abandoned coroutine is closed in another context.
            stop(watch)


@contextmanager
def unwatched() -> Iterator[None]:
    """Keep a block of our own from the watches, under which it is several times slower."""
    is_watched = sys.getprofile() is _profile
    if is_watched:
        watches, _thread.watches = _thread.watches, set()
        _set_profile(None)
    try:
        yield
    finally:
        if is_watched:
            _set_profile(_profile)
            _thread.watches = watches


@contextmanager
def watching(seen: Seen, on_loss: Callable[[], object]) -> Iterator[None]:
    """Add the code that a block runs to `seen`, and call `on_loss` if some may be missing."""
    # The frames that called the block resume whenever it does, after an `await`.
    callers = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame not in callers:
            seen[id(frame.f_code)] = frame.f_code
        elif event == LOST:
            on_loss()

    try:
        with reporting(note):
            yield
    finally:
        callers.clear()
