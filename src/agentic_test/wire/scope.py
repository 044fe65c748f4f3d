"""Decide which handlers own the code that is running now.

A scope is a tuple of handlers, outermost first. Tasks inherit it through a context variable, and
threads through the wrappers in `wire.interception`.
"""

import copy
import itertools
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from agentic_test.wire.callers import writing_library
from agentic_test.wire.calls import Call, Handler, Layer, carrier_watcher, is_sending
from agentic_test.wire.collector import tick
from agentic_test.wire.messages import Request
from agentic_test.wire.strands import Strand

Scope = tuple[Handler, ...]


class Job:
    """A thread, or one piece of work in a thread pool, with the scope that started it."""

    def __init__(self, scope: Scope, *, pooled: bool) -> None:
        self.scope = scope
        self.pooled = pooled
        self.created = tick()
        self.strand = current_strand().child()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function as this job, in the current thread."""
        thread = threading.current_thread()
        _jobs[thread] = self
        self.strand = copy.copy(self.strand)  # The items of a `map` are copies of one job.
        try:
            with using(self.scope):
                return function(*args, **kwargs)
        finally:
            _jobs.pop(thread, None)
            self.strand.end()


class _End(NamedTuple):
    """The thread in which a block ended, and the asyncio tasks that it left running there."""

    thread: int
    tasks: Collection[Any]


_is_active = attrgetter("active")
_scope: ContextVar[Scope | None] = ContextVar("agentic_test_scope", default=None)
_jobs: WeakKeyDictionary[threading.Thread, Job] = WeakKeyDictionary()
# The strands of tasks, and of threads that have no job.
_strands: WeakKeyDictionary[Any, Strand] = WeakKeyDictionary()
# The scope that each open block made, by layer. Code that inherited no scope may borrow one.
_open: dict[Layer, dict[Handler, Scope]] = {layer: {} for layer in Layer}
_ends: WeakKeyDictionary[Handler, _End] = WeakKeyDictionary()
# For a worker thread or task: the scopes of the other trials whose jobs it has taken.
_served: WeakKeyDictionary[Any, set[Scope]] = WeakKeyDictionary()
# The tasks in which a trial runs its async agent. Each stands for the code that opened its take.
main_tasks: WeakSet[Any] = WeakSet()
# These handlers get the calls of every thread, whatever its scope.
everywhere: list[Handler] = []


def current_job() -> Job | None:
    """The job that this thread is running, if it was started while a block was open."""
    return _jobs.get(threading.current_thread())


def assign(thread: threading.Thread, job: Job) -> None:
    """Give a thread that is about to start its job."""
    _jobs[thread] = job


def current_task() -> Any:
    """The running asyncio task, or None. It does not import asyncio."""
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio and asyncio.current_task()
    except (RuntimeError, AttributeError):  # No loop runs here, or asyncio is half imported.
        return None


def current_caller() -> Any:
    """The running asyncio task, or else this thread."""
    return current_task() or threading.current_thread()


def current_strand() -> Strand:
    """The strand of the running task, job or thread."""
    task = current_task()
    if not task and (job := current_job()):
        return job.strand
    caller = task or threading.current_thread()
    return _strands.get(caller) or _strands.setdefault(caller, Strand())


def follow_task(task: Any) -> None:
    """Make a new task a child of the current strand."""
    if not is_sending.get():  # Replay would not make the tasks of an HTTP library.
        strand = _strands.setdefault(task, current_strand().child())
        task.add_done_callback(lambda _: strand.end())


def _given() -> Scope:
    """This task's or thread's scope, including the handlers whose block has ended."""
    scope = _scope.get()
    if scope is None:
        return job.scope if (job := current_job()) else ()
    return scope


def inherited() -> Scope:
    """The active handlers of this task or thread, outermost first."""
    return tuple(filter(_is_active, _given()))


def outlived() -> Scope:
    """The handlers whose block has ended while this thread or task goes on running."""
    ended = []
    for handler in _given():
        if not handler.active:
            end = _ends.get(handler)
            # The block's own thread may still have it in a context that a fixture copied.
            own_thread = end is not None and end.thread == threading.get_ident()
            if not own_thread or (current_task() and end and not all(t.done() for t in end.tasks)):
                ended.append(handler)
    return tuple(ended)


def note_end(handler: Handler, tasks: Collection[Any]) -> None:
    """Note that a handler's block ends in this thread, and leaves these tasks running."""
    _ends[handler] = _End(threading.get_ident(), WeakSet(tasks) if tasks else ())


def to_pass_on() -> Scope:
    """The scope for a thread that is started here."""
    return (*outlived(), *inherited())


def _worker() -> Any:
    """The running task, or else this thread's job if nothing gave it a scope of its own."""
    if _scope.get() is not None:
        return current_task()
    return current_task() or current_job()


def note_work_for(sender: Scope) -> None:
    """Note that this worker has taken a job from code with another scope."""
    if (worker := _worker()) and not set(sender).issubset(_given()):
        _served.setdefault(worker, set()).add(sender)


def _has_served_others() -> bool:
    worker = _worker()
    return worker is not None and worker in _served


def owners() -> tuple[Scope, bool]:
    """The handlers for a call made here, and whether it is certain that they own it.

    A worker that began before a block opened inherits nothing from that block. If only one block
    is open, the worker must be serving it. If several are, the owner is uncertain.
    """
    own = inherited()
    no_other_block = set(own).issuperset(itertools.chain(*_open.values()))
    if no_other_block:
        return own, True
    if any(handler.encloses for handler in own):
        if not (_served and (worker := _worker())):
            return own, True
        others = list(_served.get(worker, ()))
        shared = [h for scope in others for h in scope if h.active and h not in own]
        if any(handler.encloses for handler in shared):
            return (*own, *dict.fromkeys(shared)), False
        return own, True
    if any(handler.timed_out for handler in _given()) and not _has_served_others():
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


def has_cassette() -> bool:
    """Whether a cassette is responsible for the calls made here."""
    return any(handler.layer is Layer.CASSETTE for handler in owners()[0])


def is_answered_here() -> bool:
    """Whether a model call made here will get its answer without going live."""
    handlers = owners()[0]
    fakes = [handler for handler in handlers if handler.layer is Layer.FAKE]
    cassettes = [handler for handler in handlers if handler.layer is Layer.CASSETTE]
    return any(handler.always_answers for handler in (*fakes, *cassettes[-1:]))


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
        watcher = carrier_watcher.get()
        if watcher is None:
            return None
        return Call(request, (watcher,), owned=True)
    scope, owned = owners()
    ended = outlived()
    if ended:  # An open block that answers the same kind of call takes over from them.
        answers = any(h.layer in (Layer.FAKE, Layer.CASSETTE) or h.encloses for h in scope)
        mocks = any(h.layer is Layer.MOCK for h in scope)
        if mocks:
            ended = tuple(h for h in ended if h.layer is not Layer.MOCK)
        if answers:
            ended = tuple(h for h in ended if h.layer is Layer.MOCK)
    if not (scope or ended or everywhere):
        return None
    if request.is_websocket:
        request.protocol = "WebSocket"
        request.unrecordable = request.unrecordable or writing_library()
    return Call(request, (*everywhere, *scope), owned, ended)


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
