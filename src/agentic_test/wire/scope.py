"""Decide which handlers own the code that is running now.

A scope is a tuple of handlers, outermost first. Tasks inherit it through a context variable, and
threads through the two wrappers at the end of this module.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from agentic_test.wire.calls import Call, Handler, Layer, is_sending
from agentic_test.wire.messages import Request
from agentic_test.wire.progress import tick

Scope = tuple[Handler, ...]


class Job:
    """A thread, or one piece of work in a thread pool, with the scope that started it."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.created = tick()


_is_active = attrgetter("active")
_scope: ContextVar[Scope | None] = ContextVar("agentic_test_scope", default=None)
_jobs: WeakKeyDictionary[threading.Thread, Job] = WeakKeyDictionary()
# The scope that each open block made, by layer. Code that inherited no scope may borrow one.
_open: dict[Layer, dict[Handler, Scope]] = {layer: {} for layer in Layer}


def current_job() -> Job | None:
    """The job that this thread is running, if it was started while a block was open."""
    return _jobs.get(threading.current_thread())


def _given() -> Scope:
    """This task's or thread's scope, including the handlers whose block has ended."""
    scope = _scope.get()
    if scope is None:
        return job.scope if (job := current_job()) else ()
    return scope


def inherited() -> Scope:
    """The active handlers of this task or thread, outermost first."""
    return tuple(filter(_is_active, _given()))


def owners() -> tuple[Scope, bool]:
    """The handlers for a call made here, and whether it is certain that they own it.

    A worker that began before a block opened inherits nothing from that block. If only one block
    is open, the worker must be serving it. If several are, the owner is uncertain.
    """
    own = inherited()
    no_other_block = set(own).issuperset(itertools.chain(*_open.values()))
    if no_other_block or any(handler.encloses for handler in own):
        return own, True
    scopes = [
        scope
        for layer in _layers_to_borrow(own)
        for scope in list(_open[layer].values())
        if scope[-1] not in own
    ]
    if not scopes:
        return own, True
    innermost = max(scopes, key=len)
    if all(scope[-1] in innermost for scope in scopes):
        return (*(h for h in innermost if h.active and h not in own), *own), True
    return tuple({h: None for scope in scopes for h in scope if h.active}), False


def _layers_to_borrow(own: Scope) -> list[Layer]:
    """The layers in which code with these handlers may use those of another open block."""
    present = {handler.layer for handler in own}
    layers = []
    if not own or len(own) < len(_given()):  # It began outside all blocks, or outlived its own.
        layers.append(Layer.TRACE)
    if Layer.MOCK not in present:
        layers.append(Layer.MOCK)
    if present.isdisjoint((Layer.FAKE, Layer.CASSETTE)):
        layers += Layer.FAKE, Layer.CASSETTE
    return layers


def start_call(request: Request) -> Call | None:
    """Begin an intercepted call. None means that no handler applies, so just send it."""
    if is_sending.get():
        return None
    scope, owned = owners()
    return Call(request, scope, owned) if scope else None


@contextmanager
def receiving(handler: Handler) -> Iterator[None]:
    """Add a handler to the current scope, and offer it to workers that inherited no scope."""
    scope = (*inherited(), handler)
    _scope.set(scope)
    _open[handler.layer][handler] = scope
    try:
        yield
    finally:
        _open[handler.layer].pop(handler, None)
        # No token is reset: a fixture's set-up and teardown may run in different contexts.
        _scope.set(tuple([other for other in inherited() if other is not handler]))


@contextmanager
def using(scope: Scope) -> Iterator[None]:
    """Run a block under exactly these handlers. It must end in the context where it began."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def wrap_thread_start(start: Callable[..., None]) -> Callable[..., None]:
    """Make a new thread inherit the scope. A context variable alone does not reach it."""

    def wrapper(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        _jobs[thread] = Job(inherited())
        start(thread, *args, **kwargs)

    return wrapper


def wrap_pool_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """Make work in a thread pool belong to the code that submitted it, whoever made the pool."""

    def wrapper(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        job = Job(inherited())

        def work() -> Any:
            thread = threading.current_thread()
            _jobs[thread] = job
            try:
                with using(job.scope):
                    return function(*args, **kwargs)
            finally:
                _jobs.pop(thread, None)

        return submit(pool, work)

    return wrapper
