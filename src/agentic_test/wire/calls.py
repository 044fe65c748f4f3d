"""One intercepted call, and the handlers that may watch, answer or refuse it."""

import mmap
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from enum import IntEnum
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from agentic_test.errors import CassetteError
from agentic_test.wire.bodies import EmptyBody
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import (
    LibraryError,
    NetworkFault,
    Request,
    Response,
    StubResponse,
    lowercase_headers,
    without_transit_headers,
)

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# True while the real transport sends a call that the handlers have already seen.
is_sending: ContextVar[bool] = ContextVar("agentic_test_sending", default=False)
# Labels the calls that are not the agent's own, such as a judge's.
purpose: ContextVar[str] = ContextVar("agentic_test_purpose", default="")
# The socket adapter calls it when the call that is being sent really reaches for the network.
network_check: ContextVar[Callable[[], None] | None] = ContextVar(
    "agentic_test_network_check", default=None
)
# While `is_sending` is true: the one handler that may still watch the calls.
carrier_watcher: ContextVar["Handler | None"] = ContextVar("agentic_test_watcher", default=None)
R = TypeVar("R")
_layer_of = attrgetter("layer")


@contextmanager
def unintercepted(watcher: "Handler | None" = None) -> Iterator[None]:
    """Leave alone the calls of a block, because they only carry one that is already recorded.

    No handler sees them except `watcher`.
    """
    sending, watching = is_sending.set(True), carrier_watcher.set(watcher)
    try:
        yield
    finally:
        carrier_watcher.reset(watching)
        is_sending.reset(sending)


class Layer(IntEnum):
    """Handlers see a call in this order, until one of them answers it."""

    # It works beside a cassette, on tools, MCP or child processes.
    BESIDE_CASSETTE = -1
    TRACE = 0
    MOCK = 1
    FAKE = 2
    CASSETTE = 3
    # It gets only the calls that no cassette is responsible for.
    OUTSIDE = 4


class Retrier(Protocol):
    """Says whether a live request that has failed is sent again. `resending` asks it."""

    def delay(self, request: Request, collector: ResponseCollector) -> float | None:
        """The seconds to wait before another attempt, or None if there is to be none."""

    def waiting(self, seconds: float) -> AbstractContextManager[None]:
        """A block around that wait."""


class ForkWatch:
    """Two flags in memory that a parent and its forked children share."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 2)
        # Each process has its own copy of this attribute.
        self.in_child = False

    def report(self, *, refused: bool = False) -> None:
        """Tell the parent that this child has made a call, and whether the call was refused."""
        self._memory[0] = 1
        if refused:
            self._memory[1] = 1

    @property
    def called(self) -> bool:
        """Whether any child has made a call, which the parent cannot see."""
        return self._memory[0] == 1

    @property
    def refused(self) -> bool:
        """Whether any child's call was refused."""
        return self._memory[1] == 1

    def forget_refusal(self) -> None:
        """Clear `refused`, once the parent has dealt with it."""
        self._memory[1] = 0


class Handler:
    """Watches or answers HTTP calls. It does no I/O, so sync and async code can share it.

    A subclass sets `layer` and overrides `wants` and `handle`. It gets the calls that are made
    inside `with interception.attached(handler)`. The other `handle_` methods are for the calls
    that it cannot answer, and can only refuse or report. To get the calls of tools too, it also
    derives from `tool_dispatch.ToolHandler`.
    """

    layer = Layer.TRACE
    # False before and after its block.
    active = False
    # If true, calls in this scope use only its handlers and never those of another open block.
    encloses = False
    # If true, its block has not waited for its work. What runs on is late, and no other block's.
    timed_out = False
    # It is set if the process has forked while the handler was active.
    fork: ForkWatch | None = None
    # For a handler in the cassette layer: whether it hides a call from the handlers after it.
    hides_others = True
    # Whether it has a `change` method to call.
    changes_requests = False

    @property
    def may_answer(self) -> bool:
        """Whether a model call could get its answer from here, and so need no connection."""
        return self.layer is Layer.FAKE

    @property
    def always_answers(self) -> bool:
        """Whether it lets no model call go live."""
        return self.layer is Layer.FAKE

    @property
    def replay_only(self) -> bool:
        """Whether it stands for a replay, in which no call may go live."""
        return False

    @property
    def in_forked_child(self) -> bool:
        """Whether this is a copy in a forked process, whose state the parent never sees."""
        return self.fork is not None and self.fork.in_child

    def excludes(self, request: Request) -> bool:
        """Whether the user has said that this request is not a model call."""
        return False

    def wants(self, request: Request) -> bool:
        """Whether it needs the request's body. A body that nobody needs is left to stream."""
        return False

    def claims(self, request: Request) -> bool:
        """Whether the request, now with its body, is one that this handler deals with."""
        return self.wants(request)

    def change(self, call: "Call") -> None:
        """Change the request with `call.change`, before any handler deals with it."""

    def handle(self, call: "Call") -> StubResponse | None:
        """Answer the call, refuse it by raising, or return None to pass it on."""
        return None

    def note_unowned(self, call: "Call") -> None:
        """Learn of a call that could equally belong to another block, before anyone refuses it."""

    def handle_unowned(self, call: "Call") -> StubResponse | None:
        """Like `handle`, for a call that could equally belong to another open block."""
        if self.claims(call.request):
            raise unowned_error(call.request)
        return None

    def handle_unrecordable(self, call: "Call") -> None:
        """Refuse or report a call that we can see and cannot answer, such as a WebSocket."""

    def handle_late(self, call: "Call") -> StubResponse | None:
        """Refuse or drop a call from a thread or task that has outlived this handler's block."""
        return None

    def handle_on_network(self, call: "Call") -> None:
        """Refuse or report a call when it reaches a socket, after `call.await_network()`."""

    def child_variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The variables to set for a child process that would otherwise have this environment."""
        return {}

    def error_for_client(self, error: Exception, request: Request) -> Exception:
        """The error that the HTTP client should see after this handler raised `error`."""
        return error


def unowned_error(request: Request) -> CassetteError:
    """The error for a call that could belong to more than one open block."""
    return CassetteError(
        f"Cannot tell who owns the call to {request.host}: several cassettes, fakes or traces are "
        f"open, and thread {threading.current_thread().name!r} or its task began outside all of "
        "them or serves more than one. Start the worker inside the block that it serves, or hand "
        "it each job with contextvars.copy_context().run."
    )


class Call:
    """A request on its way from an adapter, through the handlers, to the real transport.

    `handlers` are given outermost first. `owned` is false if it is uncertain whose call this is.
    `ended` are the handlers whose block the calling thread or task has outlived.
    """

    def __init__(
        self,
        request: Request,
        handlers: Sequence[Handler],
        owned: bool,
        ended: Sequence[Handler] = (),
    ) -> None:
        self.request = request
        self.purpose = purpose.get()
        self.collector: ResponseCollector | None = None
        self.retrier: Retrier | None = None
        # If true, the adapter must send `request.url` and `request.data` in place of its own.
        self.is_changed = False
        # If it is set, the call only gives the client a response that we have already read.
        self.known_answer: StubResponse | None = None
        self._owned = owned
        innermost_first = handlers[::-1]
        self._handlers = sorted(innermost_first, key=_layer_of)
        self._ended = ended
        # The handler that is being offered the call, and those that want it again at a socket.
        self._offered_to: Handler | None = None
        self._awaiting_network: list[Handler] = []
        self._refusal: Exception | None = None
        for handler in (*handlers, *ended):
            request.excluded = request.excluded or handler.excludes(request)

    @property
    def needs_body(self) -> bool:
        """Whether the adapter must read the body into `request.data` before `dispatch`."""
        return any(handler.wants(self.request) for handler in (*self._handlers, *self._ended))

    def reaches(self, layer: Layer) -> bool:
        """Whether one of the call's handlers is in this layer."""
        return any(handler.layer is layer for handler in self._handlers)

    def watch(self) -> ResponseCollector:
        """Ask the adapter to copy the response into the returned collector as it arrives."""
        if self.collector is None:
            self.collector = ResponseCollector()
        return self.collector

    def change(self, url: str, data: bytes) -> None:
        """Give the request another URL and body. Its `can_change` must be true."""
        self.request, self.is_changed = self.request.changed(url, data), True

    def await_network(self) -> None:
        """Offer the call to the current handler again if it reaches a socket, and so no mock."""
        assert self._offered_to
        self._awaiting_network.append(self._offered_to)

    def _reach_network(self) -> None:
        try:
            for handler in self._awaiting_network:
                self._offer(handler, handler.handle_on_network)
        except Exception as error:
            self._refusal = error
            raise
        self._awaiting_network = []

    def dispatch(self, library_error: LibraryError | None = None) -> StubResponse | None:
        """Offer the call to each handler. None means that the real transport is to send it.

        `library_error` turns a simulated failure of the network into the HTTP library's own error.
        """
        try:
            return self._dispatch()
        except NetworkFault as fault:
            if library_error is None:
                raise
            raise library_error(fault) from None

    def _dispatch(self) -> StubResponse | None:
        if self.known_answer:
            return self.known_answer
        for handler in self._ended:
            if stub := self._offer(handler, handler.handle_late):
                return stub
        for handler in self._handlers:
            if not self._owned:
                handler.note_unowned(self)
            elif handler.changes_requests:
                self._offer(handler, handler.change)
        for handler in self._handlers:
            if stub := self._offer(handler, self._method_of(handler)):
                if self.collector:
                    self.collector.complete(stub.response)
                return stub
            if self._owned and handler.layer is Layer.CASSETTE and handler.hides_others:
                break  # The innermost cassette hides those around it.
        return None

    def _method_of(self, handler: Handler) -> Callable[["Call"], StubResponse | None]:
        if self.request.unrecordable:
            return handler.handle_unrecordable
        return handler.handle if self._owned else handler.handle_unowned

    def _offer(
        self, handler: Handler, method: Callable[["Call"], StubResponse | None]
    ) -> StubResponse | None:
        self._offered_to = handler
        try:
            return method(self)
        except Exception as error:
            if self.collector:
                self.collector.fail(error)
            if (replacement := handler.error_for_client(error, self.request)) is not error:
                raise replacement from None
            raise

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Wrap the real transport, so that an HTTP library under it is not intercepted too.

        A custom transport may lead to an application in this process. So unless this call is being
        watched, the calls that such a transport makes are intercepted in their turn.
        """
        if self.collector:
            self.collector.went_live = True
        token = is_sending.set(self.collector is not None or self.request.transport != "custom")
        watching = carrier_watcher.set(None)
        check = None
        if self._awaiting_network:
            check = network_check.set(self._reach_network)
        try:
            if check and self.request.transport == "network" and _has_sockets_in_c():
                self._reach_network()
            yield
        except BaseException as error:
            if self.collector:
                self.collector.fail(error)
            if self._refusal and self._refusal is not error and isinstance(error, Exception):
                raise self._refusal from None  # The library has wrapped it.
            raise
        finally:
            if check:
                network_check.reset(check)
                self._awaiting_network = []  # A connection's task may have copied the context.
            carrier_watcher.reset(watching)
            is_sending.reset(token)


def _has_sockets_in_c() -> bool:
    """Whether uvloop is running here. The socket adapter does not see its connections."""
    if uvloop := sys.modules.get("uvloop"):
        with suppress(RuntimeError):
            return isinstance(sys.modules["asyncio"].get_running_loop(), uvloop.Loop)
    return False


def _delay(call: Call | None) -> float | None:
    """The seconds to wait before sending the call again, or None if it is not sent again."""
    if call and call.retrier and call.collector and call.collector.went_live:
        return call.retrier.delay(call.request, call.collector)
    return None


def _has_unread_refusal(call: Call | None) -> bool:
    """Whether the retrier needs the response's body, which may say how long to wait."""
    if not (call and call.retrier and call.collector):
        return False
    return call.collector.status in (429, 503) and not call.collector.ending


def _repeating(earlier: Call | None, call: Call | None) -> Call | None:
    """Make a call give the response of an earlier one, whose body we have used up."""
    collector = earlier and earlier.collector
    assert collector and collector.status
    if call:
        response = collector.response or Response(collector.status, {}, EmptyBody())
        headers = lowercase_headers(without_transit_headers(collector.headers.items()))
        call.known_answer = StubResponse(Response(response.status, headers, response.body))
    return call


def resending(
    start: Callable[[], Call | None],
    send: Callable[[Call | None], R],
    discard: Callable[[R], object],
) -> R:
    """Send a request until it needs no retry, and return the last response.

    Only the request is repeated, so the code that made it, and any tool, runs once. Each attempt is
    a call of its own, as if the client had retried. `discard` closes an earlier attempt's response.
    """
    while True:
        call = start()
        try:
            response = send(call)
        except Exception:
            if (delay := _delay(call)) is None:
                raise
        else:
            must_read = _has_unread_refusal(call)
            if not must_read and (delay := _delay(call)) is None:
                return response
            with suppress(Exception):
                discard(response)
            if must_read and (delay := _delay(call)) is None:
                return send(_repeating(call, start()))
        assert call and call.retrier and delay is not None
        with call.retrier.waiting(delay):
            threading.Event().wait(delay)  # A FakeClock would skip time.sleep.


async def _sleep(seconds: float) -> None:
    """Really wait, even under a FakeClock."""
    import asyncio

    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        await sys.modules["trio"].sleep(seconds)
    else:
        await asyncio.wait([loop.create_future()], timeout=seconds)


async def resending_async(
    start: Callable[[], Call | None],
    send: Callable[[Call | None], Awaitable[R]],
    discard: Callable[[R], Awaitable[Any]],
) -> R:
    """The same for an async client."""
    while True:
        call = start()
        try:
            response = await send(call)
        except Exception:
            if (delay := _delay(call)) is None:
                raise
        else:
            must_read = _has_unread_refusal(call)
            if not must_read and (delay := _delay(call)) is None:
                return response
            with suppress(Exception):
                await discard(response)
            if must_read and (delay := _delay(call)) is None:
                return await send(_repeating(call, start()))
        assert call and call.retrier and delay is not None
        with call.retrier.waiting(delay):
            await _sleep(delay)
