"""The path of one call: adapter, handlers, and the real transport if nobody answered."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from operator import attrgetter
from typing import cast

from agentic_test.errors import AgenticTestError
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import Request, StubResponse
from agentic_test.wire.scope import Layer, Scope, owners, tick

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

_sending: ContextVar[bool] = ContextVar("agentic_test_sending", default=False)
# Labels the calls that are not the agent's own, such as a judge's.
purpose: ContextVar[str] = ContextVar("agentic_test_purpose", default="")
_layer = attrgetter("layer")


class Call:
    def __init__(self, request: Request, scope: Scope, owned: bool) -> None:
        self.request = request
        self.purpose = purpose.get()
        self.collector: ResponseCollector | None = None
        self._owned = owned
        innermost_first = scope[::-1]
        self._handlers = sorted(innermost_first, key=_layer)

    @property
    def needs_body(self) -> bool:
        return any(handler.wants(self.request) for handler in self._handlers)

    def reaches(self, layer: Layer) -> bool:
        return any(handler.layer is layer for handler in self._handlers)

    def watch(self) -> ResponseCollector:
        """Ask the adapter to copy the answer into the returned outcome as it passes."""
        if self.collector is None:
            self.collector = ResponseCollector(tick)
        return self.collector

    def dispatch(self) -> StubResponse | None:
        try:
            answer = self._ask_handlers()
        except Exception as error:
            if self.collector:
                self.collector.fail(error)
            if isinstance(error, AgenticTestError) and _from_anthropic(self.request):
                raise _unretried(error) from None
            raise
        if answer and self.collector:
            self.collector.settle(answer.response)
        return answer

    def _ask_handlers(self) -> StubResponse | None:
        for handler in self._handlers:
            answer = handler.handle(self) if self._owned else handler.handle_unowned(self)
            if answer or (self._owned and handler.layer is Layer.CASSETTE):
                return answer  # The innermost cassette hides those around it.
        return None

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Surrounds the real transport, so that a stack beneath it does not see the call again."""
        token = _sending.set(True)
        try:
            yield
        except BaseException as error:
            if self.collector:
                self.collector.fail(error)
            raise
        finally:
            _sending.reset(token)


def start_call(request: Request) -> Call | None:
    """None where the request is none of our business."""
    if _sending.get():
        return None
    scope, owned = owners()
    return Call(request, scope, owned) if scope else None


def _from_anthropic(request: Request) -> bool:
    """Its Vertex and Bedrock clients name the version in the body."""
    in_body = "x-stainless-lang" in request.headers and b'"anthropic_version"' in request.data
    return in_body or "anthropic-version" in request.headers


@cache
def _also(ours: type, theirs: type) -> type[AgenticTestError]:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


def _unretried(error: AgenticTestError) -> AgenticTestError:
    """The anthropic SDK wraps and retries every error that is not one of its own."""
    base = getattr(sys.modules.get("anthropic"), "AnthropicError", None)
    if base is None:
        return error
    twin = _also(cast(type, type(error)), base)(*error.args)
    vars(twin).update(vars(error))
    vars(error)["twin"] = twin  # Only the twin's traceback tells who caught it.
    return twin
