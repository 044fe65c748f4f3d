"""Put the adapters in place while anyone needs them, and take them out again."""

import importlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache, wraps
from importlib.util import find_spec
from typing import Any

from agentic_test.wire import scope

# A class, the name of its method, and what wraps that method.
Patch = tuple[type, str, Callable[[Any], Any]]

# An installed package, and the module here whose `patches(package)` adapts it.
_ADAPTERS = {
    "httpx2": "httpx",
    "httpx": "httpx",
    "urllib3": "urllib3",
    "botocore": "botocore",
    "aiohttp": "aiohttp",
    "aiobotocore": "aiobotocore",
}

_lock = threading.RLock()
_users = 0


@cache
def _patches() -> list[Patch]:
    patches: list[Patch] = [
        (threading.Thread, "start", scope.inheriting_start),
        (ThreadPoolExecutor, "submit", scope.inheriting_submit),
    ]
    for package, adapter in _ADAPTERS.items():
        if find_spec(package):
            module = importlib.import_module(f"{__package__}.adapters.{adapter}")
            patches += module.patches(importlib.import_module(package))
    return patches


_originals: list[tuple[type, str, Any]] = []


@lru_cache(maxsize=64)
def _wrapped(wrap: Callable[[Any], Any], original: Any) -> Any:
    return wraps(original)(wrap(original))


def hold() -> None:
    global _users
    patches = _patches()
    with _lock:
        if not _users:
            for owner, name, wrap in patches:
                original = vars(owner)[name]
                _originals.append((owner, name, original))
                setattr(owner, name, _wrapped(wrap, original))
        _users += 1


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        while _originals and not _users:
            setattr(*_originals.pop())


def attach(handler: scope.Handler) -> None:
    hold()
    scope.enter(handler)


def detach(handler: scope.Handler) -> None:
    scope.leave(handler)
    release()


@contextmanager
def attached(handler: scope.Handler) -> Iterator[None]:
    attach(handler)
    try:
        yield
    finally:
        detach(handler)


@contextmanager
def installed() -> Iterator[None]:
    """Keep the adapters in place across many short blocks."""
    hold()
    try:
        yield
    finally:
        release()


def stand_by(handler: scope.Handler) -> None:
    """Keep a handler ready for `scope.using`, without giving it the calls made here."""
    hold()
    handler.active = True


def stand_down(handler: scope.Handler) -> None:
    handler.active = False
    release()


@contextmanager
def standing_by(handler: scope.Handler) -> Iterator[None]:
    stand_by(handler)
    try:
        yield
    finally:
        stand_down(handler)
