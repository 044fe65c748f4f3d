"""The one hook on tools: offer each call to the handlers, and run the tool unless one answers.

Calls arrive from a framework's dispatch, or from a function that has been taken over. A mock and a
recording are the two ways to answer.
"""

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Literal
from weakref import WeakValueDictionary

from msgspec import Struct, field

from agentic_test.errors import CassetteError, InjectedToolError
from agentic_test.patching import Patch, Patcher, PatchFactory
from agentic_test.wire import interception, queued_work, scope
from agentic_test.wire.calls import Handler, Layer
from agentic_test.wire.code_swap import swap_patch
from agentic_test.wire.code_watch import unwatched
from agentic_test.wire.listed_tools import ListedTools, function_in
from agentic_test.wire.patch_table import FRAMEWORKS, factories

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# A tool is "watched" if we see it run, "unreachable" if we cannot, and "exempt" if it only ends or
# hands off a turn. It is "named" if we watch only a function with its name.
Reach = Literal["watched", "named", "unreachable", "exempt"]
# It is given the tool's result and None, or None and the tool's error.
Listener = Callable[[Any, BaseException | None], None]


def _raise(error: Exception) -> Any:
    raise error


def _as_it_is(result: Any, error: Exception | None) -> Any:
    if error is not None:
        raise error
    return result


# What a tool raises to wait for a person, by package.
_PAUSES = {
    ("langgraph", "GraphInterrupt"),
    ("pydantic_ai", "ApprovalRequired"),
    ("pydantic_ai", "CallDeferred"),
    ("strands", "InterruptException"),
    ("workflows", "WaitingForEvent"),
}

# The `before_pause` of a tool that is known to have done nothing.
NOTHING = "nothing"


def can_pause() -> bool:
    """Whether a package is imported whose tools can stop to wait."""
    return any(package in sys.modules for package, _ in _PAUSES)


def is_pause(error: BaseException) -> bool:
    """Whether a tool that raises this has stopped to wait for a person."""
    kinds = type(error).__mro__
    return any((kind.__module__.partition(".")[0], kind.__name__) in _PAUSES for kind in kinds)


class HiddenCalls(Struct):
    """The sums of the model calls inside a recorded tool that no trace shows. Limits count them."""

    cost: float | Literal["unknown"] = 0.0
    steps: int = 0
    tokens: int | Literal["unknown"] = 0
    # True if a recording answered the tool, so that the calls were not made.
    replayed: bool = False

    def take(
        self, cost: float | Literal["unknown"], steps: int, tokens: int | Literal["unknown"]
    ) -> None:
        """Set the sums."""
        self.cost, self.steps, self.tokens = cost, steps, tokens


class ToolUse(Struct, eq=False, weakref=True):
    """What is called, and what the handlers have decided about it."""

    name: str
    arguments: dict[str, Any]
    # The model's id of the call, if it is known.
    call_id: str = ""
    # Set if we took over this function itself, and not a framework's dispatch.
    function: Any = None
    # The framework's object for the tool, which holds its functions.
    tool: object = None
    # Set if we stand in for the tool's body. `tool` is then the code that it holds.
    frameworks_tool: object = None
    # Reads what the tool can change in the framework's context.
    state: Callable[[], Any] | None = None
    # For a tool of an MCP server: whether its session's messages are being recorded.
    mcp: Literal["", "recorded", "unrecorded"] = ""
    # These turn a mock's output, and its error, into what the framework expects.
    from_output: Callable[[Any], Any] = lambda output: output
    from_error: Callable[[Exception], Any] = _raise
    # The framework's context, and the other values that it gives the tool besides the arguments.
    injected: Sequence[Any] = ()
    # Whether this error means that the framework has checked the arguments further in, and refused.
    is_refusal: Callable[[BaseException], bool] = lambda _: False
    # Whether this error may be a failure on the way to the tool, and so is not to be recorded.
    is_outage: Callable[[Exception], bool] | None = None

    # Set if an MCP server put a question to the client that no cassette could see.
    asked_unseen: bool = False
    # If it has paused: what it did first, such as "called shop.pay". Empty if that is unknown.
    before_pause: str = ""
    # None until a trace has seen it. False if it is no tool, or was seen further out.
    counts_by_itself: bool | None = None
    # The number of the calls directly inside it that count by themselves.
    inner_tools: int = 0

    # All the handlers that see it, outermost first.
    handlers: Sequence["ToolHandler"] = ()
    # The call inside which this one is made.
    outer: "ToolUse | None" = None
    is_async: bool = False
    # Returns or raises in place of the tool.
    answer: Callable[[], Any] | None = None
    # The seconds to wait before that. A thread waits only until the event is set.
    delay: tuple[float, threading.Event] | None = None
    # True if a mock answers it, here or further in.
    mocked: bool = False
    # True once a cassette has dealt with it.
    taken: bool = False
    hidden_calls: HiddenCalls = field(default_factory=HiddenCalls)
    # Repeats the runs of nodes that a recording holds. False if their mocks have changed.
    restore_nodes: Callable[[list[dict[str, Any]]], bool] | None = None
    # Handlers for the calls that the real tool makes.
    inner_handlers: list[Handler] = field(default_factory=list)
    # These are entered while the tool runs.
    around: list[AbstractContextManager[object]] = field(default_factory=list)
    # Given the real tool's result or error, it returns or raises what the caller gets.
    hand_over: Callable[[Any, Exception | None], Any] = _as_it_is
    listeners: list[Listener] = field(default_factory=list)

    def fail(self, name: str) -> None:
        """Raise InjectedToolError in place of the tool, its mock or its recording."""
        answer = partial(self.from_error, InjectedToolError(f"{name} failed. Try again."))

        @contextmanager
        def answering() -> Iterator[None]:
            self.answer = answer  # All handlers have seen the call now, so no mock replaces it.
            yield

        self.answer, self.taken = answer, True
        self.around.append(answering())


class ToolHandler:
    """Watches or answers the calls of tools. It joins the scope by also being a `Handler`."""

    layer: Layer
    # Whether it answers for tools by the model's name, and so cannot work without the hooks.
    needs_hooks = False
    # Set if it wants the calls of a framework's tools that go around the framework.
    listed_tools: ListedTools | None = None

    def handle_tool(self, use: ToolUse) -> None:
        """Watch a call of a tool, or answer it by setting `use.answer` if nobody has."""

    def takes_tool(self, use: ToolUse) -> bool:
        """Whether it would answer the call, or knowingly let the tool run."""
        return False

    def refuse_tool(self, use: ToolUse, *, late: bool) -> Exception | None:
        """The error for a tool call of uncertain owner, or a `late` one, if it must not run."""
        return None

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Learn of tools that the agent has, and whether we can see them run."""

    def refuse_unreachable(self, name: str) -> None:
        """Raise if it should answer for a tool that could run with no sign of it."""

    def note_mcp_tools(self, tools: Sequence[Any]) -> None:
        """Learn of the tools that an MCP server has listed, as the `mcp` package has them."""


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


def note_tools(names: Collection[str], reach: Reach) -> None:
    """Tell the handlers of tools that the agent has."""
    if not names or (_unhooked and reach in ("watched", "named")):
        return
    for handler in _tool_handlers(scope.owners()[0]):
        handler.note_tools(names, reach)


def note_code(name: str, code: Any) -> None:
    """Offer the calls of a tool's function as the tool's, also where no framework makes them."""
    for handler in _tool_handlers(scope.owners()[0]):
        if handler.listed_tools:
            handler.listed_tools.add(name, code)


def refuse_unreachable(name: str) -> None:
    """Raise if a cassette chooses a tool that could run with no sign of it."""
    for handler in _tool_handlers(scope.owners()[0]):
        handler.refuse_unreachable(name)


def note_mcp_tools(tools: Sequence[Any]) -> None:
    """Tell the handlers of the tools that an MCP server has listed."""
    note_tools([tool.name for tool in tools], "watched")
    for handler in _tool_handlers(scope.owners()[0]):
        handler.note_mcp_tools(tools)


_current_use: ContextVar[ToolUse | None] = ContextVar("agentic_test_tool_use", default=None)


def current_use() -> ToolUse | None:
    """The call inside which the current code runs."""
    return _current_use.get()


def is_taken(use: ToolUse) -> bool:
    """Whether a mock or a cassette would deal with such a call."""
    return any(handler.takes_tool(use) for handler in _tool_handlers(scope.owners()[0]))


class Asked(Struct):
    """The model's name and id for a call, which a framework may rename on its way to the tool."""

    name: str
    call_id: str
    reached_tool: bool = False


asked: ContextVar[Asked | None] = ContextVar("agentic_test_asked", default=None)


@contextmanager
def asked_as(name: str, call_id: str) -> Iterator[Asked]:
    """Give this name and id to the first call that reaches a tool during a block."""
    call = Asked(name, call_id)
    token = asked.set(call)
    try:
        yield call
    finally:
        asked.reset(token)


# For each function that is taken over: how many open blocks have asked for that.
_in_open_blocks: Counter[FunctionType] = Counter()


def _refuse(use: ToolUse, handlers: list[ToolHandler], *, late: bool) -> None:
    refusals = [handler.refuse_tool(use, late=late) for handler in handlers]
    if refusal := next(filter(None, refusals), None):
        raise refusal


def _offer(use: ToolUse) -> None:
    owners, certain = scope.owners()
    use.handlers = handlers = _tool_handlers(owners)
    use.outer = _current_use.get()
    outlived = _tool_handlers(scope.outlived() or queued_work.outlived())
    if not certain:
        _refuse(use, handlers, late=False)
    # An open cassette takes over from one that has closed, but only for the tools that it chooses.
    if outlived and not (certain and any(handler.takes_tool(use) for handler in handlers)):
        _refuse(use, outlived, late=True)
    # Another test's thread may keep a function taken over, which must not change what we see.
    if certain and (use.function is None or use.function in _in_open_blocks):
        # A mock goes before a recording, and an inner handler before an outer one.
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
            # No token is reset: a coroutine that is dropped ends in another context.
            _current_use.set(use)
            stack.callback(_current_use.set, use.outer)
            if use.inner_handlers:
                stack.enter_context(scope.using((*scope.to_pass_on(), *use.inner_handlers)))
            for manager in use.around:
                stack.enter_context(manager)
            yield result
    except BaseException as error:
        _end(use, None, error)
        raise
    _end(use, result[0], None)


def _end(use: ToolUse, result: Any, error: BaseException | None) -> None:
    with unwatched():  # An outer tool's code may be watched.
        for listener in use.listeners:
            listener(result, error)
    # These refer to the call, and such a cycle would keep its whole cassette in memory.
    use.listeners, use.answer, use.hand_over = [], None, _as_it_is


def run_tool(use: ToolUse, real: Callable[[], Any]) -> Any:
    """The result of a call: a handler's, or that of the real tool."""
    _offer(use)
    with _running(use) as result:
        if use.delay:
            seconds, ended = use.delay
            ended.wait(seconds)
        try:
            value = (use.answer or real)()
        except Exception as error:
            result.append(use.hand_over(None, error))
        else:
            result.append(use.hand_over(value, None))
    return result[0]


async def run_async_tool(use: ToolUse, real: Callable[[], Awaitable[Any]]) -> Any:
    """The same for an async tool."""
    use.is_async = True
    _offer(use)
    with _running(use) as result:
        if use.delay and scope.current_task():  # A FakeClock would skip `sleep`.
            asyncio = sys.modules["asyncio"]
            await asyncio.wait([asyncio.Future()], timeout=use.delay[0])
        try:
            value = use.answer() if use.answer else await real()
        except Exception as error:
            result.append(use.hand_over(None, error))
        else:
            result.append(use.hand_over(value, None))
    return result[0]


_lock = threading.Lock()
# A function has a patcher only while some block holds it.
_patchers: WeakValueDictionary[FunctionType, Patcher] = WeakValueDictionary()


def _listed_name(function: FunctionType, arguments: dict[str, Any]) -> str | None:
    """The name of the framework's tool that has this function."""
    handlers = (*scope.owners()[0], *(scope.outlived() or queued_work.outlived()))
    lists = (handler.listed_tools for handler in _tool_handlers(handlers) if handler.listed_tools)
    return next(filter(None, (one.name_of(function, arguments.get("self")) for one in lists)), None)


def _is_dispatched(function: FunctionType, name: str) -> bool:
    """Whether the framework has made this call, which was then offered already."""
    outer = current_use()
    if outer is None or outer.function:
        return False
    return outer.name == name or (callable(outer.tool) and function_in(outer.tool) is function)


def _intercept(function: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    run: Callable[[ToolUse, Any], Any] = run_tool
    if inspect.iscoroutinefunction(function):
        run = run_async_tool
    name = _listed_name(function, arguments)
    is_late = bool(scope.outlived() or queued_work.outlived())
    if function in _in_open_blocks or (is_late and not name):
        real = partial(run, ToolUse(function.__name__, arguments, function=function), real)
    if not name or _is_dispatched(function, name):
        return real()
    given = {key: value for key, value in arguments.items() if key not in ("self", "cls")}
    return run(ToolUse(name, given, tool=function, frameworks_tool=function), real)


def _intercepted(function: FunctionType) -> AbstractContextManager[None]:
    with _lock:
        if (patcher := _patchers.get(function)) is None:
            patcher = _patchers[function] = Patcher(swap_patch(function, _intercept))
    return interception.held_with_threads(patcher)


def new_listed_tools() -> ListedTools:
    """A handler's `listed_tools`. It takes over functions while it is entered."""
    return ListedTools(_intercepted)


@contextmanager
def taken_over(function: FunctionType) -> Iterator[None]:
    """Offer a function's calls to the handlers during a block, wherever they are made."""
    with _lock:
        _in_open_blocks[function] += 1
    try:
        with _intercepted(function):
            yield
    finally:
        with _lock:
            _in_open_blocks[function] -= 1
            if not _in_open_blocks[function]:
                del _in_open_blocks[function]
