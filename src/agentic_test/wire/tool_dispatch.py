"""Offer each call of a tool to the handlers, and then run the tool unless one has answered."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from agentic_test.wire import scope
from agentic_test.wire.calls import Handler, Layer
from agentic_test.wire.takeover import swapped
from agentic_test.wire.tool_use import Reach, ToolUse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


class ToolScope(Handler):
    """Is in the scope while a tool runs for a recording, and so marks the calls that it makes."""

    active = True

    def __init__(self) -> None:
        # Set when the tool ends, if it is to be replayed whole.
        self.hides_inner_calls = False
        # Each returns one run of a node inside the tool, as JSON.
        self.nodes: list[Callable[[], dict[str, Any]]] = []


def tool_scopes() -> list[ToolScope]:
    """The recorded tools inside which the current code runs."""
    return [handler for handler in scope.inherited() if isinstance(handler, ToolScope)]


@dataclass
class Asked:
    """The model's name and id for a call, which a framework may rename on its way to the tool."""

    name: str
    call_id: str
    reached_tool: bool = False


asked: ContextVar[Asked | None] = ContextVar("agentic_test_asked", default=None)


def as_asked(name: str) -> tuple[str, str]:
    """The model's name and id for the call that has now reached its tool under this name."""
    current = asked.get()
    if current is None or current.reached_tool:
        return name, ""
    current.reached_tool = True
    return current.name, current.call_id


def note_tools(names: Collection[str], reach: Reach) -> None:
    """Tell the handlers of tools that the agent has."""
    for handler in scope.owners()[0] if names else ():
        handler.note_tools(names, reach)


def _offer(use: ToolUse) -> None:
    handlers, certain = scope.owners()
    use.handlers = handlers
    refusals = [] if certain else [h.refuse_tool(use, late=False) for h in handlers]
    if not any(handler.layer is Layer.CASSETTE for handler in handlers):
        refusals += [handler.refuse_tool(use, late=True) for handler in scope.outlived()]
    if refusal := next(filter(None, refusals), None):
        raise refusal
    # A mock goes before a recording, and an inner handler before an outer one.
    for handler in sorted(handlers[::-1] if certain else (), key=_order):
        handler.handle_tool(use)


def _order(handler: Handler) -> tuple[bool, Layer]:
    return handler.layer is Layer.BESIDE_CASSETTE, handler.layer


@contextmanager
def _running(use: ToolUse) -> Iterator[list[Any]]:
    """Yield a list for the result, and tell the listeners how the call ended."""
    result: list[Any] = []
    inner = use.inner_handlers
    try:
        with scope.using((*scope.to_pass_on(), *inner)) if inner else nullcontext():
            yield result
    except BaseException as error:
        for listener in use.listeners:
            listener(None, error)
        raise
    for listener in use.listeners:
        listener(result[0], None)


def run_tool(use: ToolUse, real: Callable[[], Any]) -> Any:
    """The result of a call: a handler's, or that of the real tool."""
    _offer(use)
    with _running(use) as result:
        result.append((use.answer or real)())
    return result[0]


async def run_async_tool(use: ToolUse, real: Callable[[], Awaitable[Any]]) -> Any:
    """The same for an async tool."""
    _offer(use)
    with _running(use) as result:
        result.append(use.answer() if use.answer else await real())
    return result[0]


def _intercept(function: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    use = ToolUse(function.__name__, arguments, function=function)
    return (run_async_tool if inspect.iscoroutinefunction(function) else run_tool)(use, real)


def taken_over(function: FunctionType) -> AbstractContextManager[None]:
    """Offer a function's calls to the handlers during a block, wherever they are made."""
    return swapped(function, _intercept)
