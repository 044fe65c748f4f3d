"""Note which calls could have run at the same time. `storage.ordering` sorts them by this."""

import sys
import threading
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from agentic_test.wire.progress import tick
from agentic_test.wire.scope import current_job


class Timing(NamedTuple):
    """`ready` is the tick at which the call's task or thread could first have made it.

    `by_opener` says whether that task or thread is the one that opened the cassette.
    """

    ready: int
    by_opener: bool


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio and asyncio.current_task()
    except RuntimeError:  # No event loop runs in this thread.
        return None


class ConcurrencyTracker:
    """Notes when each task and thread began. Two that existed together may have raced."""

    def __init__(self) -> None:
        self._opener = _current_task() or current_job() or threading.current_thread()
        self._first_seen: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._has_called: WeakSet[Any] = WeakSet()

    def timing(self) -> Timing:
        """The timing of a call that starts now, in this task or thread."""
        now, task, job = tick(), _current_task(), current_job()
        caller = task or job or threading.current_thread()
        if caller is self._opener or caller in self._has_called:
            return Timing(now, caller is self._opener)
        self._has_called.add(caller)
        if not task:
            return Timing(job.created if job else now, False)
        if task not in self._first_seen:
            for other in sys.modules["asyncio"].all_tasks():
                self._first_seen.setdefault(other, now)
        return Timing(self._first_seen[task], False)
