"""Which handlers own the code that is running now."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from agentic_test.errors import CassetteError
from agentic_test.wire.messages import Request, StubResponse

if TYPE_CHECKING:
    from agentic_test.wire.calls import Call

# Orders events without reading the time, which a test may have frozen.
tick = itertools.count().__next__


class Layer(IntEnum):
    """Handlers see a call in this order, until one answers."""

    TRACE = 0
    MOCK = 1
    FAKE = 2
    CASSETTE = 3


class Handler:
    """Watches or answers HTTP calls. It does no I/O, so sync and async code share it."""

    layer = Layer.TRACE
    active = False
    # Whether the code under it has been given all of its handlers, and is to look for no other.
    encloses = False

    def wants(self, request: Request) -> bool:
        """Whether it needs the body. Other uploads are left to stream."""
        raise NotImplementedError

    def handle(self, call: "Call") -> StubResponse | None:
        """Answer the call, refuse it by raising, or return None to pass it on."""
        raise NotImplementedError

    def handle_unowned(self, call: "Call") -> StubResponse | None:
        """Deal with a call that may as well belong to another open block."""
        if self.wants(call.request):
            raise CassetteError(
                f"Cannot tell who owns the call to {call.request.host}: several cassettes, fakes "
                f"or traces are open, and thread {threading.current_thread().name!r} or its task "
                "began outside all of them. Start the worker inside the block that it serves, or "
                "hand it each job with contextvars.copy_context().run."
            )
        return None


Scope = tuple[Handler, ...]


@dataclass(frozen=True, eq=False)
class Job:
    """A thread, or one piece of work in a pool, with the scope that started it."""

    scope: Scope
    born: int = field(default_factory=tick)


_scope: ContextVar[Scope | None] = ContextVar("agentic_test_scope", default=None)
_jobs: WeakKeyDictionary[threading.Thread, Job] = WeakKeyDictionary()
# The scope that each open block made, by layer, for callers that inherited none.
_open: dict[Layer, dict[Handler, Scope]] = {layer: {} for layer in Layer}
_active, _encloses = attrgetter("active"), attrgetter("encloses")


def current_job() -> Job | None:
    return _jobs.get(threading.current_thread())


def _given() -> Scope:
    scope = _scope.get()
    if scope is None:
        return job.scope if (job := current_job()) else ()
    return scope


def inherited() -> Scope:
    """The active handlers of this task or thread, outermost first."""
    return tuple(filter(_active, _given()))


def owners() -> tuple[Scope, bool]:
    """The handlers for a call made here, and whether it is certain that they own it.

    A worker that began before a block opened inherits nothing from it. While one block is open,
    the worker can only be serving that one.
    """
    own = inherited()
    # Usually no other block is open.
    if any(map(_encloses, own)) or set(own).issuperset(itertools.chain(*_open.values())):
        return own, True
    layers = {handler.layer for handler in own}
    stray = not own or len(own) < len(_given())  # It began outside, or outlived its block.
    lacking = [Layer.TRACE] if stray else []
    if Layer.MOCK not in layers:
        lacking.append(Layer.MOCK)
    if layers.isdisjoint((Layer.FAKE, Layer.CASSETTE)):
        lacking += Layer.FAKE, Layer.CASSETTE
    scopes = [s for layer in lacking for s in list(_open[layer].values()) if s[-1] not in own]
    if not scopes:
        return own, True
    innermost = max(scopes, key=len)
    if all(scope[-1] in innermost for scope in scopes):
        return (*(h for h in innermost if h.active and h not in own), *own), True
    return tuple({h: None for scope in scopes for h in scope if h.active}), False


def enter(handler: Handler) -> None:
    handler.active = True
    scope = (*inherited(), handler)
    _scope.set(scope)
    _open[handler.layer][handler] = scope


def retire(handler: Handler) -> None:
    """From now on it gets only the calls of those who inherited it."""
    _open[handler.layer].pop(handler, None)


def leave(handler: Handler) -> None:
    # No token is reset: a fixture may be torn down in another context than it was set up in.
    handler.active = False
    retire(handler)
    _scope.set(inherited())


@contextmanager
def using(scope: Scope) -> Iterator[None]:
    """Run a block that does not yield under exactly these handlers."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def inheriting_start(start: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Thread.start`. A ContextVar alone does not reach a new thread."""

    def wrapper(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        _jobs[thread] = Job(inherited())
        start(thread, *args, **kwargs)

    return wrapper


def inheriting_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `ThreadPoolExecutor.submit`: work belongs to who sent it, whoever made the pool."""

    def wrapper(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        job = Job(inherited())

        def work() -> Any:
            thread = threading.current_thread()
            _jobs[thread] = job
            try:
                with using(job.scope):
                    return function(*args, **kwargs)
            finally:
                del _jobs[thread]

        return submit(pool, work)

    return wrapper
