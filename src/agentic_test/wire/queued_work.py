"""Follow a job through a `queue.Queue` to a worker thread that began outside all blocks.

Such a worker inherits no scope, so only its job shows that it has outlived a block.
"""

import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from agentic_test.patching import Original, Patcher, call_patches
from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Handler

# The scope that sent each waiting item, by the item's id, and the one that each worker serves.
_waiting: WeakKeyDictionary[Any, dict[int, scope.Scope]] = WeakKeyDictionary()
_serving: WeakKeyDictionary[threading.Thread, scope.Scope] = WeakKeyDictionary()
_followed: set[Handler] = set()
_until_exit = ExitStack()


def _put(put: Original, channel: Any, item: object) -> None:
    if not _followed.isdisjoint(sender := scope.inherited()):
        _waiting.setdefault(channel, {})[id(item)] = sender
    put(channel, item)


def _take(take: Original, channel: Any) -> Any:
    """It is called also by a `get` that was already waiting when the patches were applied."""
    item, thread = take(channel), threading.current_thread()
    sender = _waiting.get(channel, {}).pop(id(item), None)
    if sender and not scope.to_pass_on() and thread is not threading.main_thread():
        _serving[thread] = sender
    return item


def _get(get: Original, /, channel: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(channel, queue.LifoQueue):  # That is a pool of connections.
        _serving.pop(threading.current_thread(), None)
    return get(channel, *args, **kwargs)


_QUEUES = Patcher(
    *call_patches(queue.Queue, get=_get, _put=_put, _get=_take),
    *call_patches(queue.PriorityQueue, _put=_put, _get=_take),
)


def outlived() -> scope.Scope:
    """The handlers whose block has ended since it sent this worker its job."""
    return tuple(h for h in _serving.get(threading.current_thread(), ()) if not h.active)


def _values(table: WeakKeyDictionary[Any, Any]) -> list[Any]:
    """`values()` raises if another thread adds a key meanwhile."""
    keys = (reference() for reference in table.keyrefs())
    return [value for key in keys if key is not None and (value := table.get(key))]


@contextmanager
def following(handler: Handler) -> Iterator[None]:
    """Follow the jobs that are sent in a handler's scope. If any is left, all patches stay."""
    _followed.add(handler)
    with interception.held_with_threads(_QUEUES):
        try:
            yield
        finally:
            _followed.discard(handler)
            waiting = [sender for some in _values(_waiting) for sender in list(some.values())]
            if any(handler in sender for sender in (*waiting, *_values(_serving))):
                _until_exit.enter_context(interception.held_with_threads(_QUEUES))
