"""Notice a worker that takes jobs from more than one trial.

An agent may start a worker in its first trial and feed it through a queue from then on. The worker
has inherited the first trial's scope, so the calls that it makes for the others would be credited
to that one. While trials run side by side, the queues are watched to find such a worker.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from agentic_test.patching import AttributePatch, Patcher
from agentic_test.wire import scope


class _QueueState:
    """Who put each item into one queue, and who has taken items out. Items are known by id."""

    def __init__(self) -> None:
        self.senders: dict[int, list[scope.Scope]] = {}
        self.last_taken: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


_states: WeakKeyDictionary[Any, _QueueState] = WeakKeyDictionary()


def _caller() -> Any:
    return scope.current_task() or threading.current_thread()


def _note_put(channel: Any, item: object) -> None:
    sender = scope.inherited()
    if item is None or isinstance(channel, queue.LifoQueue | asyncio.LifoQueue):
        return  # That is a signal to stop, or a pool of connections.
    if any(handler.encloses for handler in sender):
        state = _states.setdefault(channel, _QueueState())
        # Whoever returns the item that it took is using a pool of resources, not sending a job.
        if state.last_taken.get(_caller()) != id(item):
            state.senders.setdefault(id(item), []).append(sender)


def _note_get(channel: Any, item: object) -> None:
    state = _states.setdefault(channel, _QueueState())
    state.last_taken[_caller()] = id(item)
    if senders := state.senders.get(id(item)):
        scope.note_work_for(senders.pop(0))
        if not senders:
            state.senders.pop(id(item), None)


def _wrap_put(put: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(channel: Any, item: object, *args: Any, **kwargs: Any) -> Any:
        _note_put(channel, item)
        return put(channel, item, *args, **kwargs)

    return wrapper


def _wrap_get(get: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(channel: Any, *args: Any, **kwargs: Any) -> Any:
        item = get(channel, *args, **kwargs)
        _note_get(channel, item)
        return item

    return wrapper


def _watched_subclass(simple_queue: Any) -> type:
    """SimpleQueue is written in C and cannot be patched, so new ones get a subclass."""
    methods = {name: _wrap_put(getattr(simple_queue, name)) for name in ("put", "put_nowait")}
    methods |= {name: _wrap_get(getattr(simple_queue, name)) for name in ("get", "get_nowait")}
    return type("SimpleQueue", (simple_queue,), methods)


QUEUE_WATCHER = Patcher(
    AttributePatch(queue.Queue, "put", _wrap_put),
    AttributePatch(queue.Queue, "get", _wrap_get),
    AttributePatch(asyncio.Queue, "put_nowait", _wrap_put),
    AttributePatch(asyncio.Queue, "get_nowait", _wrap_get),
    AttributePatch(queue, "SimpleQueue", _watched_subclass),
)
