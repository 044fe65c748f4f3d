"""One intercepted HTTP call, and the handlers that may watch or answer it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from enum import IntEnum
from operator import attrgetter

from agentic_test.errors import CassetteError
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import Request, StubResponse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# True while the real transport sends a call that the handlers have already seen.
is_sending: ContextVar[bool] = ContextVar("agentic_test_sending", default=False)
# Labels the calls that are not the agent's own, such as a judge's.
purpose: ContextVar[str] = ContextVar("agentic_test_purpose", default="")
_layer_of = attrgetter("layer")


class Layer(IntEnum):
    """Handlers see a call in this order, until one of them answers it."""

    TRACE = 0
    MOCK = 1
    FAKE = 2
    CASSETTE = 3


class Handler:
    """Watches or answers HTTP calls. It does no I/O, so sync and async code can share it.

    A subclass sets `layer` and overrides `wants` and `handle`. It gets the calls that are made
    inside `with interception.attached(handler)`.
    """

    layer = Layer.TRACE
    # False before and after its block. An inactive handler gets no calls.
    active = False
    # If true, calls in this scope use only its handlers and never those of another open block.
    encloses = False

    def wants(self, request: Request) -> bool:
        """Whether it needs the request's body. A body that nobody needs is left to stream."""
        return False

    def handle(self, call: "Call") -> StubResponse | None:
        """Answer the call, refuse it by raising, or return None to pass it on."""
        return None

    def handle_unowned(self, call: "Call") -> StubResponse | None:
        """Like `handle`, for a call that could equally belong to another open block."""
        if self.wants(call.request):
            raise CassetteError(
                f"Cannot tell who owns the call to {call.request.host}: several cassettes, fakes "
                f"or traces are open, and thread {threading.current_thread().name!r} or its task "
                "began outside all of them. Start the worker inside the block that it serves, or "
                "hand it each job with contextvars.copy_context().run."
            )
        return None

    def error_for_client(self, error: Exception, request: Request) -> Exception:
        """The error that the HTTP client should see after this handler raised `error`."""
        return error


class Call:
    """A request on its way from an adapter, through the handlers, to the real transport.

    `handlers` are given outermost first. `owned` is false if it is uncertain whose call this is.
    """

    def __init__(self, request: Request, handlers: Sequence[Handler], owned: bool) -> None:
        self.request = request
        self.purpose = purpose.get()
        self.collector: ResponseCollector | None = None
        self._owned = owned
        innermost_first = handlers[::-1]
        self._handlers = sorted(innermost_first, key=_layer_of)

    @property
    def needs_body(self) -> bool:
        """Whether the adapter must read the body into `request.data` before `dispatch`."""
        return any(handler.wants(self.request) for handler in self._handlers)

    def reaches(self, layer: Layer) -> bool:
        """Whether one of the call's handlers is in this layer."""
        return any(handler.layer is layer for handler in self._handlers)

    def watch(self) -> ResponseCollector:
        """Ask the adapter to copy the response into the returned collector as it arrives."""
        if self.collector is None:
            self.collector = ResponseCollector()
        return self.collector

    def dispatch(self) -> StubResponse | None:
        """Offer the call to each handler. None means that the real transport is to send it."""
        for handler in self._handlers:
            if stub := self._offer(handler):
                if self.collector:
                    self.collector.complete(stub.response)
                return stub
            if self._owned and handler.layer is Layer.CASSETTE:
                break  # The innermost cassette hides those around it.
        return None

    def _offer(self, handler: Handler) -> StubResponse | None:
        try:
            return handler.handle(self) if self._owned else handler.handle_unowned(self)
        except Exception as error:
            if self.collector:
                self.collector.fail(error)
            if (replacement := handler.error_for_client(error, self.request)) is not error:
                raise replacement from None
            raise

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Wrap the real transport, so that an HTTP library under it is not intercepted too."""
        token = is_sending.set(True)
        try:
            with self.collector.noting_failure() if self.collector else nullcontext():
                yield
        finally:
            is_sending.reset(token)
