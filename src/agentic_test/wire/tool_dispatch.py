"""The one hook on tools: offer each call to the handlers, and run the tool unless one answers.

Calls arrive from a framework's dispatch, or from a function that has been taken over. A mock and a
recording are the two ways to answer.
"""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Literal

from agentic_test.errors import CassetteError
from agentic_test.patching import Patch, Patcher, PatchFactory
from agentic_test.wire import scope
from agentic_test.wire.calls import Handler, Layer
from agentic_test.wire.patch_table import FRAMEWORKS, factories
from agentic_test.wire.takeover import swapped

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# A tool is "watched" if we see it run, "unreachable" if we cannot, and "exempt" if it only ends or
# hands off a turn.
Reach = Literal["watched", "unreachable", "exempt"]
# It is given the tool's result and None, or None and the tool's error.
Listener = Callable[[Any, BaseException | None], None]


def _unchanged(output: Any) -> Any:
    return output


def _raise(error: Exception) -> Any:
    raise error


@dataclass(eq=False)
class ToolUse:
    """What is called, and what the handlers have decided about it."""

    name: str
    arguments: dict[str, Any]
    # The model's id of the call, if it is known.
    call_id: str = ""
    # Set if we took over this function itself, and not a framework's dispatch.
    function: Any = None
    # The framework's object for the tool, which holds its functions.
    tool: object = None
    # For a tool of an MCP server: whether its session's messages are being recorded.
    mcp: Literal["", "recorded", "unrecorded"] = ""
    # These turn a mock's output, and its error, into what the framework expects.
    from_output: Callable[[Any], Any] = _unchanged
    from_error: Callable[[Exception], Any] = _raise
    # Returns what a person has answered since the tool paused.
    resumed_with: Callable[[], list[Any]] = list
    # For a framework that checks the arguments further in: whether this error is its refusal.
    is_refusal: Callable[[BaseException], bool] | None = None
    # Whether this error may be a failure on the way to the tool, and so is not to be recorded.
    is_outage: Callable[[Exception], bool] | None = None

    # All the handlers that see it, outermost first.
    handlers: Sequence["ToolHandler"] = ()
    # Returns or raises in place of the tool.
    answer: Callable[[], Any] | None = None
    # True if a mock answers it, here or further in.
    mocked: bool = False
    # True once a cassette has dealt with it.
    taken: bool = False
    # Repeats the runs of nodes that a recording holds. False if their mocks have changed.
    restore_nodes: Callable[[list[dict[str, Any]]], bool] | None = None
    # Handlers for the calls that the real tool makes.
    inner_handlers: list[Handler] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)


class ToolHandler:
    """Watches or answers the calls of tools. It joins the scope by also being a `Handler`."""

    layer: Layer
    # Whether it answers for tools by the model's name, and so cannot work without the hooks.
    needs_hooks = False

    def handle_tool(self, use: ToolUse) -> None:
        """Watch a call of a tool, or answer it by setting `use.answer` if nobody has."""

    def refuse_tool(self, use: ToolUse, *, late: bool) -> Exception | None:
        """The error for a tool call of uncertain owner, or a `late` one, if it must not run."""
        return None

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Learn of tools that the agent has, and whether we can see them run."""


def _tool_handlers(handlers: scope.Scope) -> list[ToolHandler]:
    return [handler for handler in handlers if isinstance(handler, ToolHandler)]


# The errors for the frameworks whose dispatch we could not hook.
_unhooked: list[CassetteError] = []


def _hook(factory: PatchFactory, module: ModuleType) -> Sequence[Patch]:
    """A framework that has changed is an error only for a run that mocks or records its tools."""
    try:
        return factory(module)
    except CassetteError as error:
        if any(handler.needs_hooks for handler in _tool_handlers(scope.owners()[0])):
            raise
        _unhooked.append(error)
        return []


TOOL_HOOKS = Patcher(
    on_import={name: partial(_hook, factory) for name, factory in factories(FRAMEWORKS).items()}
)


def require_hooks() -> None:
    """Raise if a framework that is imported could run a tool without our seeing it."""
    with TOOL_HOOKS.held():
        if _unhooked:
            raise CassetteError(*_unhooked[0].args)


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
    if not names or (_unhooked and reach == "watched"):
        return
    for handler in _tool_handlers(scope.owners()[0]):
        handler.note_tools(names, reach)


def _offer(use: ToolUse) -> None:
    owners, certain = scope.owners()
    use.handlers = handlers = _tool_handlers(owners)
    refusals = []
    if not certain:
        refusals += [handler.refuse_tool(use, late=False) for handler in handlers]
    if not any(owner.layer is Layer.CASSETTE for owner in owners):
        refusals += [h.refuse_tool(use, late=True) for h in _tool_handlers(scope.outlived())]
    if refusal := next(filter(None, refusals), None):
        raise refusal
    if certain:  # A mock goes before a recording, and an inner handler before an outer one.
        innermost_first = handlers[::-1]
        for handler in sorted(innermost_first, key=_order):
            handler.handle_tool(use)


def _order(handler: ToolHandler) -> tuple[bool, Layer]:
    return handler.layer is Layer.BESIDE_CASSETTE, handler.layer


@contextmanager
def _running(use: ToolUse) -> Iterator[list[Any]]:
    """Yield a list for the result, and tell the listeners how the call ended."""
    result: list[Any] = []
    try:
        with ExitStack() as stack:
            if use.inner_handlers:
                stack.enter_context(scope.using((*scope.to_pass_on(), *use.inner_handlers)))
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
    if inspect.iscoroutinefunction(function):
        return run_async_tool(use, real)
    return run_tool(use, real)


def taken_over(function: FunctionType) -> AbstractContextManager[None]:
    """Offer a function's calls to the handlers during a block, wherever they are made."""
    return swapped(function, _intercept)
