"""Switch interception on for a block of code.

Use `attached` to give a handler the calls of a block. Use `activated` for a handler that gets
only the calls made under `scope.using` or `scope.receiving`.
"""

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from agentic_test.patching import AttributePatch, Patch, Patcher, PatchFactory
from agentic_test.wire import scope, threads
from agentic_test.wire.calls import Handler
from agentic_test.wire.forks import ForkWatch

_active: dict[Handler, None] = {}


def _adapter(name: str) -> PatchFactory:
    """The `patches` function of a module in `adapters`, which is imported when it is needed."""

    def patches(library: ModuleType) -> list[Patch]:
        return list(importlib.import_module(f"{__package__}.adapters.{name}").patches(library))

    return patches


def _executor_patches(module: ModuleType) -> list[Patch]:
    wrap = partial(threads.wrap_executor_submit, activated)
    return [AttributePatch(module.ThreadPoolExecutor, "submit", wrap)]


def _thread_pool_patches(module: ModuleType) -> list[Patch]:
    # A pool of processes shares these methods, and must be left alone.
    return [
        AttributePatch(module.ThreadPool, name, threads.wrap_thread_pool_method, in_subclass=True)
        for name in ("apply_async", "_map_async", "imap", "imap_unordered")
    ]


@contextmanager
def activated(*handlers: Handler) -> Iterator[None]:
    """Keep the libraries patched and these handlers active, without changing the scope."""
    with _PATCHER.held():
        for handler in handlers:
            handler.active, _active[handler] = True, None
        try:
            yield
        finally:
            for handler in handlers:
                handler.active = False
                _active.pop(handler, None)


@contextmanager
def attached(handler: Handler) -> Iterator[None]:
    """Give a handler the calls of a block, and of the tasks and threads that the block starts."""
    earlier_tasks = pending_tasks()
    with activated(handler), scope.receiving(handler):
        try:
            yield
        finally:
            left_behind = pending_tasks() - earlier_tasks
            scope.note_end(handler, left_behind)
            hold_until_done(left_behind)


def pending_tasks(loop: Any = None) -> set[Any]:
    """The unfinished asyncio tasks of an event loop, by default the running one, but not this."""
    current = scope.current_task()
    if not (loop or current):
        return set()
    tasks: set[Any] = sys.modules["asyncio"].all_tasks(loop)
    return tasks - {current}


def hold_until_done(tasks: set[Any]) -> None:
    """Keep the libraries patched for tasks that outlive their block."""
    for task in tasks:
        held = ExitStack()
        held.enter_context(activated())
        task.get_loop().call_soon_threadsafe(task.add_done_callback, partial(_release, held))


def _release(held: ExitStack, task: object) -> None:
    held.close()


def _before_fork() -> None:
    for handler in list(_active):
        handler.fork = handler.fork or ForkWatch()


def _after_fork_in_child() -> None:
    for handler in list(_active):
        if handler.fork:
            handler.fork.in_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)

_PATCHER: Patcher = Patcher(
    AttributePatch(threading.Thread, "start", partial(threads.wrap_thread_start, activated)),
    on_import={
        "concurrent.futures.thread": _executor_patches,
        "multiprocessing.pool": _thread_pool_patches,
        "httpx": _adapter("httpx"),
        "httpx2": _adapter("httpx"),
        "urllib3": _adapter("urllib3"),
        "aiohttp": _adapter("aiohttp"),
        "botocore.httpsession": _adapter("botocore"),
        "aiobotocore.httpsession": _adapter("aiobotocore"),
        "dspy._vendor.lm15.transports._sync": _adapter("lm15"),
        "dspy._vendor.lm15.transports._async": _adapter("lm15"),
        "websockets.asyncio.client": _adapter("websockets"),
        "websockets.sync.client": _adapter("websockets"),
        "socket": _adapter("sockets"),
        "ssl": _adapter("sockets"),
        "grpc._channel": _adapter("grpc"),
        "grpc.aio._channel": _adapter("grpc"),
    },
)
