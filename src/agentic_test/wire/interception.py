"""Switch interception on for a block of code.

Use `attached` to give a handler the calls of a block. Use `activated` for a handler that gets
only the calls made under `scope.using` or `scope.receiving`.
"""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from agentic_test.patching import AttributePatch, Patch, Patcher, PatchFactory
from agentic_test.wire import scope
from agentic_test.wire.calls import Handler


def _adapter(name: str) -> PatchFactory:
    """The `patches` function of a module in `adapters`, which is imported when it is needed."""

    def patches(library: ModuleType) -> list[Patch]:
        return list(importlib.import_module(f"{__package__}.adapters.{name}").patches(library))

    return patches


def _thread_pool_patches(module: ModuleType) -> list[Patch]:
    return [AttributePatch(module.ThreadPoolExecutor, "submit", scope.wrap_pool_submit)]


_PATCHER = Patcher(
    AttributePatch(threading.Thread, "start", scope.wrap_thread_start),
    on_import={
        "concurrent.futures.thread": _thread_pool_patches,
        "httpx": _adapter("httpx"),
        "httpx2": _adapter("httpx"),
        "urllib3": _adapter("urllib3"),
        "aiohttp": _adapter("aiohttp"),
        "botocore.httpsession": _adapter("botocore"),
        "aiobotocore.httpsession": _adapter("aiobotocore"),
    },
)


@contextmanager
def activated(*handlers: Handler) -> Iterator[None]:
    """Keep the HTTP libraries patched and these handlers active, without changing the scope."""
    with _PATCHER.held():
        for handler in handlers:
            handler.active = True
        try:
            yield
        finally:
            for handler in handlers:
                handler.active = False


@contextmanager
def attached(handler: Handler) -> Iterator[None]:
    """Give a handler the calls of a block, and of the tasks and threads that the block starts."""
    with activated(handler), scope.receiving(handler):
        yield
