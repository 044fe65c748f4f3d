"""Notice a worker that takes jobs from more than one trial.

An agent may start a worker in its first trial and feed it through a queue from then on. The worker
has inherited the first trial's scope, so the calls that it makes for the others would be credited
to that one. While trials run side by side, the queues are watched to find such a worker.
"""

import asyncio
import queue
from typing import Any
from weakref import WeakKeyDictionary

from agentic_test.patching import AttributePatch, Original, Patcher, call_patches, wrapped
from agentic_test.wire import scope


class _QueueState:
    """Who put each item into one queue, and who has taken items out. Items are known by id."""

    def __init__(self) -> None:
        self.senders: dict[int, list[scope.Scope]] = {}
        self.last_taken: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


_states: WeakKeyDictionary[Any, _QueueState] = WeakKeyDictionary()


def _put(put: Original, channel: Any, item: object, *args: Any, **kwargs: Any) -> Any:
    # None is a signal to stop, and a LIFO queue is a pool of connections.
    if item is None or isinstance(channel, queue.LifoQueue | asyncio.LifoQueue):
        return put(channel, item, *args, **kwargs)
    sender = scope.inherited()
    if any(handler.encloses for handler in sender):
        state = _states.setdefault(channel, _QueueState())
        # Whoever returns the item that it took is using a pool of resources, not sending a job.
        if state.last_taken.get(scope.current_caller()) != id(item):
            state.senders.setdefault(id(item), []).append(sender)
    return put(channel, item, *args, **kwargs)


def _get(get: Original, channel: Any, *args: Any, **kwargs: Any) -> Any:
    item = get(channel, *args, **kwargs)
    state = _states.setdefault(channel, _QueueState())
    state.last_taken[scope.current_caller()] = id(item)
    if senders := state.senders.get(id(item)):
        scope.note_work_for(senders.pop(0))
        if not senders:
            state.senders.pop(id(item), None)
    return item


def _watched_subclass(simple_queue: Any) -> type:
    """SimpleQueue is written in C and cannot be patched, so new ones get a subclass."""
    methods = {name: wrapped(_put, getattr(simple_queue, name)) for name in ("put", "put_nowait")}
    methods |= {name: wrapped(_get, getattr(simple_queue, name)) for name in ("get", "get_nowait")}
    return type("SimpleQueue", (simple_queue,), methods)


QUEUE_WATCHER = Patcher(
    *call_patches(queue.Queue, put=_put, get=_get),
    *call_patches(asyncio.Queue, put_nowait=_put, get_nowait=_get),
    AttributePatch(queue, "SimpleQueue", _watched_subclass),
)
