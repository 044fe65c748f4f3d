"""Record that a tool's caller stopped waiting for it, so that it stops waiting in replay too.

A replayed tool answers at once, and so would beat every timeout. One that was cancelled or given up
on is therefore stored with the seconds for which replay holds back its ending.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch, Patcher
from agentic_test.wire import scope
from agentic_test.wire.calls import Handler
from agentic_test.wire.collector import tick
from agentic_test.wire.strands import Strand
from agentic_test.wire.tool_dispatch import ToolUse

# How much longer than in the recording a timeout may take to fire.
_MARGIN = 0.3


def _rounded(seconds: float) -> float:
    return math.ceil(seconds * 10) / 10


@dataclass(eq=False)
class Watch:
    """Times one real run of a tool. `cut_off` stores it as cancelled, with those seconds."""

    use: ToolUse
    cut_off: Callable[[float], None]
    strand: Strand = field(default_factory=scope.current_strand)
    began: float = field(default_factory=time.perf_counter)
    # When its caller stopped waiting, or 0.
    given_up: float = 0.0


class Timeouts:
    """Watches the tools that really run under one cassette."""

    def __init__(self) -> None:
        self._opened = time.perf_counter()
        self._running: set[Watch] = set()
        # The tick of the latest timeout of each strand. None is for one that may be any thread's.
        self._timeouts: dict[Strand | None, int] = {}
        self._jobs_with_a_tool: set[scope.Job] = set()

    @contextmanager
    def watching(self, owner: Handler) -> Iterator[None]:
        """Notice the waits that time out in a handler's scope, during a block.

        At its end, cut off the tools that nobody waits for.
        """
        _watchers[owner] = self
        try:
            with _WAITS.held():
                yield
        finally:
            del _watchers[owner]
        for watch in list(self._running):
            if watch.given_up:  # Replay needs this limit only if its caller now waits for ever.
                watch.cut_off(_rounded(2 * (time.perf_counter() - self._opened) + 5))

    def begin(self, use: ToolUse, cut_off: Callable[[float], None]) -> Watch:
        """Note that a tool starts here."""
        self._running.add(watch := Watch(use, cut_off))
        if use.outer:
            use.outer.listeners.append(lambda *_: self._give_up(watch))
        if self._job_was_given_up(watch):
            self._give_up(watch)
        return watch

    def _job_was_given_up(self, watch: Watch) -> bool:
        """Whether a timeout has fired while this thread's job was on its way to its first tool."""
        job = scope.current_job()
        if job is None or watch.use.is_async or job in self._jobs_with_a_tool:
            return False
        self._jobs_with_a_tool.add(job)
        return any(
            fired > job.created and (waiter is None or watch.strand.descends_from(waiter))
            for waiter, fired in self._timeouts.copy().items()
        )

    def _give_up(self, watch: Watch) -> None:
        if watch in self._running:
            watch.given_up = time.perf_counter()

    def note_timeout(self, *, of_any_thread: bool = False) -> None:
        """Note that the code here has stopped waiting for what it started."""
        here = scope.current_strand()
        self._timeouts[None if of_any_thread else here] = tick()
        for watch in list(self._running):
            if watch.strand.descends_from(here) or (of_any_thread and not watch.use.is_async):
                self._give_up(watch)

    def note_call(self) -> None:
        """Note that the code here makes a call, and so does not wait for what it started."""
        for watch in list(self._running):
            if not watch.given_up and watch.strand.descends_from(scope.current_strand()):
                self._give_up(watch)

    def end(self, watch: Watch, error: BaseException | None) -> float:
        """Note that a tool has ended. Returns the seconds for which replay must hold that back."""
        self._running.discard(watch)
        now, task = time.perf_counter(), scope.current_task()
        if is_cancellation(error):
            if task and not task.cancelling():  # Nobody cancelled it: it has raised that itself.
                return 0
            # The deadline may have been set before model calls that take no time in replay.
            return _rounded(now - self._opened + _MARGIN)
        if not watch.given_up:
            return 0
        return _rounded(min(now, watch.given_up + _MARGIN) - watch.began)


def is_cancellation(error: BaseException | None) -> bool:
    """Whether an error is asyncio's way to cancel a task."""
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)


_watchers: dict[Handler, Timeouts] = {}


def _note_timeout(*, of_any_thread: bool = False) -> None:
    for handler in scope.inherited():
        if watcher := _watchers.get(handler):
            watcher.note_timeout(of_any_thread=of_any_thread)


def _wait(wait: Original, condition: threading.Condition, timeout: float | None = None) -> Any:
    """Futures, events and queues all wait through this."""
    was_notified = wait(condition, timeout)
    if timeout and not was_notified:
        _note_timeout()
    return was_notified


def _join(join: Original, thread: threading.Thread, timeout: float | None = None) -> None:
    join(thread, timeout)
    if timeout and thread.is_alive():
        _note_timeout()


def _cancel(cancel: Original, future: Any) -> Any:
    """asyncio calls this from its loop, and not from the task that was waiting."""
    if future.running():
        _note_timeout(of_any_thread=True)
    return cancel(future)


def _future_patches(module: ModuleType) -> list[Patch]:
    return [CallPatch(module.Future, "cancel", _cancel)]


_WAITS = Patcher(
    CallPatch(threading.Condition, "wait", _wait),
    CallPatch(threading.Thread, "join", _join),
    on_import={"concurrent.futures": _future_patches},
)
