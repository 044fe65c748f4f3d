"""Hook a framework from a description of where it calls a tool's body, and where it lists tools.

At such a site the framework is handed a stand-in for its tool, in which only the body is ours. So
its validation, callbacks, limits and handling of errors go on as they would.
"""

import functools
import inspect
import re
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType, SimpleNamespace, TracebackType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire import queued_work, scope
from agentic_test.wire.code_swap import swap_patch
from agentic_test.wire.listed_tools import function_in
from agentic_test.wire.patch_table import FRAMEWORKS, private_attribute
from agentic_test.wire.tool_dispatch import (
    ToolUse,
    asked_as,
    current_use,
    is_taken,
    note_code,
    note_tools,
    refuse_unreachable,
    run_async_tool,
    run_tool,
)

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# The arguments of the framework's function, as attributes. At a site, `tool` is the tool.
Arguments = Any

_OF_MCP = re.compile(r"mcpadapt|(agno|crewai\w*|dspy|google\.adk|llama_index|strands)\.[\w.]*mcp")


@dataclass
class Yielded:
    """What a tool that is a generator has yielded. Cassettes hold the name of this class."""

    items: list[Any]


class _StandIn:
    """An object with some attributes replaced. Its methods and its state are the object's own."""

    def __init__(self, real: object, replaced: Mapping[str, Any]) -> None:
        object.__setattr__(self, "parts", (real, replaced))

    def __getattribute__(self, name: str) -> Any:
        real, replaced = object.__getattribute__(self, "parts")
        return replaced[name] if name in replaced else getattr(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "parts")[0], name, value)


def source_of(code: Any) -> str:
    """Where a callable or an object's class is defined, as "module:name"."""
    while isinstance(code := inspect.unwrap(code), functools.partial):
        code = code.func
    if not hasattr(code, "__qualname__"):
        code = type(code)
    return f"{code.__module__}:{code.__qualname__}"


def _by_name(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = []
    with suppress(TypeError, ValueError):  # A function that is written in C may have no signature.
        parameters = inspect.signature(body).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.name != "self"]
    named = dict(zip(names, args, strict=False))
    if others := args[len(names) :]:
        named["args"] = list(others)
    return named | kwargs


def _is_refusal(code: Any, error: BaseException) -> bool:
    """Whether the tool's arguments were refused before its first line."""
    name = source_of(code).partition(":")[2]
    if type(error).__name__ == "ValidationError":  # pydantic's `validate_call` names the function.
        return getattr(error, "title", None) in (name, name.rpartition(".")[2])
    if isinstance(error, TypeError):
        return bool(re.match(rf"{re.escape(name)}\(\) (missing|takes|got) ", str(error)))
    return False


def _is_our_frame(frame: FrameType) -> bool:
    """A function whose code we have replaced holds one of our objects as a constant."""
    modules = [frame.f_globals.get("__name__", "")]
    modules += (type(value).__module__ for value in frame.f_code.co_consts)
    return any(module.startswith("agentic_test.") for module in modules)


def format_error(_: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """Intercepts a function that writes a tool's traceback for the model.

    Our frames must not change the request. A recorded error has no traceback in replay, so it has
    none while it is recorded either.
    """
    error = next(value for value in arguments.values() if isinstance(value, BaseException))
    before = error.__traceback__, error.__cause__, error.__suppress_context__
    entries, entry, shown = [], error.__traceback__, None
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    uses = (one.tb_frame.f_locals.get("use") for one in entries if _is_our_frame(one.tb_frame))
    if any(isinstance(use, ToolUse) and use.taken for use in uses):
        entries, error.__cause__ = [], None
    for one in reversed(entries):
        if not _is_our_frame(one.tb_frame):
            shown = TracebackType(shown, one.tb_frame, one.tb_lasti, one.tb_lineno)
    error.__traceback__ = shown
    try:
        return real()
    finally:
        error.__traceback__, error.__cause__, error.__suppress_context__ = before


def _run(use: ToolUse, real: Callable[[], Any]) -> Any:
    def whole() -> Any:
        result = real()
        return Yielded(list(result)) if use.taken and inspect.isgenerator(result) else result

    result = run_tool(use, whole)
    return (item for item in result.items) if isinstance(result, Yielded) else result


async def _stream(use: ToolUse, real: Callable[[], Any]) -> AsyncGenerator[Any, None]:
    async def whole() -> Any:
        return Yielded([item async for item in real()]) if use.taken else real()

    result = await run_async_tool(use, whole)
    if inspect.isasyncgen(result):
        async with aclosing(result):
            async for item in result:
                yield item
    else:
        for item in result.items if isinstance(result, Yielded) else [result]:
            yield item


def _offering(body: Any, use_of: Callable[..., ToolUse]) -> Any:
    """A function of the same kind as the body, which offers each call to the handlers."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        return _run(use_of(args, kwargs), lambda: body(*args, **kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await run_async_tool(use_of(args, kwargs), lambda: body(*args, **kwargs))

    async def streamed(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        use = use_of(args, kwargs)
        async with aclosing(_stream(use, lambda: body(*args, **kwargs))) as items:
            async for item in items:
                yield item

    def generated(*args: Any, **kwargs: Any) -> Iterator[Any]:
        result = plain(*args, **kwargs)
        yield from result if inspect.isgenerator(result) else [result]  # A mock gives one item.

    ours: Any = plain
    for one in (body, type(body).__call__):
        if inspect.iscoroutinefunction(one):
            ours = awaited
        elif inspect.isasyncgenfunction(one):
            ours = streamed
        elif inspect.isgeneratorfunction(one):
            ours = generated
    return functools.wraps(body)(ours)  # Frameworks read its signature to decide what to pass.


def _renaming(body: Any, name: str, call_id: str) -> Any:
    """The same for a tool of an MCP server. The hook of its session takes the call."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with asked_as(name, call_id):
            return body(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with asked_as(name, call_id):
            return await body(*args, **kwargs)

    return functools.wraps(body)(awaited if inspect.iscoroutinefunction(body) else plain)


@dataclass(frozen=True, eq=False)
class Site:
    """Functions of a framework that call the body of a tool. Each callable is given `Arguments`."""

    # The paths of the functions in the module, with spaces between them.
    paths: str
    # The attributes of the tool that hold a body. Without any, the tool is its own body.
    bodies: str = ""
    # The argument that is the tool, or "argument.attribute".
    tool: str = "self"
    # A pattern for the source of a body that leads to another site, which takes the call.
    passes: str = ""
    call_id: Callable[[Arguments], str | None] = lambda _: ""
    # The model's arguments, if the body gets others too. Otherwise the names of those others.
    arguments: Callable[[Arguments], Mapping[str, Any] | None] | None = None
    injected: Callable[[Arguments], Collection[str]] = lambda _: ()
    # A copy of what the tool can change in the framework's context.
    state: Callable[[Arguments], Any] | None = None
    # Turns a mock's output into what the body returns.
    from_output: Callable[[Arguments, Any], Any] = lambda _, output: output
    # More attributes to replace if a mock or a cassette takes the tool.
    if_taken: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Listing:
    """Functions of a framework that see all the tools of an agent before the model is called."""

    paths: str
    tools: Callable[[Arguments], Iterable[Any]]
    # Whether a site would see this tool run.
    reaches: Callable[[Arguments, Any], bool] = lambda frame, tool: True
    # Whether the model calls them in code. No request then shows that one has run unseen.
    called_in_code: Callable[[Arguments], bool] = lambda _: False


def has_function(code: Any) -> bool:
    """Whether we would see this code run even if no site called it."""
    return function_in(code) is not None


def inherits(tool: object, method: str, *classes: str) -> bool:
    """Whether a tool has its method from one of the classes with these names."""
    owner = next((base for base in type(tool).__mro__ if method in vars(base)), object)
    package = owner.__module__.partition(".")[0]
    return owner.__name__ in classes and any(name.startswith(package) for name in FRAMEWORKS)


@dataclass(frozen=True, eq=False)
class Framework:
    """How to read the tools of one framework. `hooks` has the sites and listings of each module."""

    hooks: Mapping[str, Collection[Site | Listing]]
    # The name by which the model knows a tool.
    name: Callable[[Any], str] = lambda tool: tool.name
    # The attributes in which a tool may hold the user's own code. The first that it has counts.
    code: str = ""
    # A pattern for the source of a tool's code, if that only ends or hands off a turn.
    exempt: str = ""
    # The names under which its modules may have a function that sends a traceback to the model.
    formats_errors: str = ""

    def patches(self, module: ModuleType) -> list[Patch]:
        """The patches for one of its modules."""
        library = FRAMEWORKS[module.__name__].library
        patches = [
            self._patch(hook, library, module, path)
            for hook in self.hooks[module.__name__]
            for path in hook.paths.split()
        ]
        formatters = (getattr(module, name, None) for name in self.formats_errors.split())
        return [*patches, *(swap_patch(one, format_error) for one in formatters if one)]

    def _patch(self, hook: Site | Listing, library: str, module: ModuleType, path: str) -> Patch:
        function = inspect.unwrap(private_attribute(library, module, *path.split("|")))
        if not inspect.isasyncgenfunction(function):
            # Replacing its code also reaches a method that the framework has bound earlier.
            enter = self._aenter if inspect.iscoroutinefunction(function) else self._enter
            return swap_patch(function, functools.partial(enter, hook))
        signature = inspect.signature(function)

        def call(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            self._prepare(hook, bound.arguments)
            return original(*bound.args, **bound.kwargs)

        owner, _, name = path.rpartition(".")
        return CallPatch(private_attribute(library, module, owner), name, call)

    def _enter(self, hook: Any, _: FunctionType, real: Callable[[], Any], given: Any) -> Any:
        restore = self._prepare(hook, given)
        try:
            return real()
        finally:
            restore()

    async def _aenter(self, hook: Any, _: FunctionType, real: Callable[[], Any], given: Any) -> Any:
        restore = self._prepare(hook, given)
        try:
            return await real()
        finally:
            restore()

    def _prepare(self, hook: Site | Listing, given: dict[str, Any]) -> Callable[[], None]:
        """Note the tools, or put the stand-in among the arguments. Returns what undoes that."""
        if not (scope.owners()[0] or scope.outlived() or queued_work.outlived()):
            return lambda: None
        frame = SimpleNamespace(**given)
        if isinstance(hook, Listing):
            for tool in hook.tools(frame):
                self._note(tool, hook, frame)
            return lambda: None
        holder, (key, _, attribute) = given, hook.tool.partition(".")
        if attribute:
            holder, key = vars(given[key]), attribute
        tool = frame.tool = holder[key]
        holder[key] = self._stand_in(hook, frame)
        return lambda: holder.update({key: tool})

    def _code_of(self, tool: Any) -> Any:
        held = (getattr(tool, name, None) for name in self.code.split())
        return next(filter(callable, held), tool)

    def _is_exempt(self, tool: Any) -> bool:
        return bool(self.exempt and re.match(self.exempt, source_of(self._code_of(tool))))

    def _is_of_mcp(self, tool: Any) -> bool:
        return any(_OF_MCP.match(source_of(one)) for one in (tool, self._code_of(tool)))

    def _note(self, tool: Any, listing: Listing, frame: Arguments) -> None:
        name = self.name(tool)
        if self._is_exempt(tool):
            note_tools([name], "exempt")
        elif self._is_of_mcp(tool):
            return
        elif listing.reaches(frame, tool):
            note_tools([name], "watched")
            note_code(name, self._code_of(tool))
        else:
            note_tools([name], "unreachable")
            if listing.called_in_code(frame):
                refuse_unreachable(name)

    def _stand_in(self, site: Site, frame: Arguments) -> Any:
        tool, outer = frame.tool, current_use()
        code, name, call_id = self._code_of(tool), self.name(tool), site.call_id(frame) or ""
        if self._is_exempt(tool) or (outer and outer.frameworks_tool is tool):
            return tool

        def use_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolUse:
            given, injected = _by_name(code, args, kwargs), site.injected(frame)
            arguments = {key: value for key, value in given.items() if key not in injected}
            if site.arguments:
                arguments = dict(site.arguments(frame) or {})
            use = ToolUse(name, arguments, call_id, tool=code, frameworks_tool=tool)
            use.injected = [value for key, value in given.items() if key not in arguments]
            use.from_output = functools.partial(site.from_output, frame)
            use.is_refusal = functools.partial(_is_refusal, code)
            if site.state:
                use.state = functools.partial(site.state, frame)
            return use

        def ours(body: Any) -> Any:
            if not callable(body) or (site.passes and re.match(site.passes, source_of(body))):
                return body
            if self._is_of_mcp(tool):
                return _renaming(body, name, call_id)
            return _offering(body, use_of)

        if not site.bodies:
            return ours(tool)
        bodies = {key: getattr(tool, key) for key in site.bodies.split() if hasattr(tool, key)}
        replaced = {key: ours(body) for key, body in bodies.items()}
        if replaced == bodies:
            return tool
        if site.if_taken and is_taken(ToolUse(name, {}, tool=code)):
            replaced |= site.if_taken
        return _StandIn(tool, replaced)
