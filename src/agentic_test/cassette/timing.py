"""Note which calls could have run at the same time. `storage.ordering` sorts them by this."""

import sys
import threading
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from agentic_test.wire.progress import tick
from agentic_test.wire.scope import current_job, current_task, main_tasks


class Timing(NamedTuple):
    """`ready` is the tick at which the call's task or thread could first have made it.

    `by_opener` says whether that task or thread is the one that opened the cassette. Calls with the
    same `caller` were made one after the other, for one piece of work.
    """

    ready: int
    by_opener: bool
    caller: int = 0


class ConcurrencyTracker:
    """Notes when each task and thread began. Two that existed together may have raced."""

    def __init__(self) -> None:
        self._opener = current_task() or current_job() or threading.current_thread()
        self._first_seen: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._first_call: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def timing(self) -> Timing:
        """The timing of a call that starts now, in this task or thread."""
        now, task, job = tick(), current_task(), current_job()
        caller = self._opener if task in main_tasks else task or job or threading.current_thread()
        first_call = self._first_call.setdefault(caller, now)
        if caller is self._opener or first_call < now:
            # A plain thread may be a pool's worker, which does one unrelated job after another.
            one_job = caller is self._opener or task or (job and job.pooled)
            return Timing(now, caller is self._opener, first_call if one_job else now)
        if not task:
            return Timing(job.created if job else now, False, now)
        if task not in self._first_seen:
            for other in sys.modules["asyncio"].all_tasks():
                self._first_seen.setdefault(other, now)
        return Timing(self._first_seen[task], False, now)
