"""`use_cassette`, and the `Cassette` that it gives: record every model call of a block."""

import functools
import inspect
import os
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

from agentic_test.cassette.lookup import Source
from agentic_test.cassette.options import Arguments, resolve_options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.stored_verdicts import failures_in
from agentic_test.cassette.supervision import Runner
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import parse_mode

if TYPE_CHECKING:
    from agentic_test.trace.model import Trace

StrPath = str | os.PathLike[str]


class Cassette:
    """An open cassette, as `use_cassette`, `cassette_of` and the pytest fixture give it to you."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.path: Path = recorder.path
        self.mode: CassetteMode = recorder.mode

    @functools.cached_property
    def trace(self) -> "Trace":
        """The model calls of this run, redacted in the same way as the file."""
        from agentic_test.trace.model import Trace

        recorder = self._recorder
        trace = Trace(recorder.observed_calls, recorder.tool_log)
        trace._redact = lambda value: recorder.redactor().data(value)  # noqa: SLF001
        return trace

    @property
    def closed(self) -> bool:
        """Whether it has stopped recording and replaying."""
        return self._recorder.closed

    def verify_exhausted(self) -> None:
        """Raise if a call missed, or if the code made fewer calls than were recorded."""
        if self._recorder.error:
            raise self._recorder.error
        self._recorder.verify_used()

    def close(self) -> None:
        """Save what was recorded, and raise the first miss if there was one."""
        self._recorder.finish(succeeded=True)

    def __repr__(self) -> str:
        return f"<Cassette {self._recorder.name} in mode {self.mode}>"


def opened(recorder: Recorder, *, ambient: bool = True) -> Recorder:
    """Start intercepting for a recorder, until its `finish`. `ambient` is as in `Recorder.open`.

    The handlers for tools, MCP and child processes are imported only if the options ask for them.
    """
    options = recorder.options
    has_tools = options.tools or options.run_tools or options.mcp
    if not (has_tools or options.include or options.subprocesses or options.is_branch):
        return recorder.open(ambient=ambient)
    # They are attached first, so that a worker which borrows the recorder's scope gets them too.
    with ExitStack() as beside:
        tools = route_forks = None
        if options.branch:
            beside.enter_context(options.branch(recorder))
        elif options.faults:
            from agentic_test.branching.faults import FaultBranch, checked_faults

            beside.enter_context(FaultBranch(recorder, checked_faults(options.faults)).strict())
        if has_tools:
            from agentic_test.tools.recording import ToolRecorder

            tools = beside.enter_context(ToolRecorder(recorder).attached())
        if (options.mcp or options.include) and recorder.mode is not CassetteMode.LIVE:
            from agentic_test.tools.mcp.recording import McpRecorder

            beside.enter_context(McpRecorder(recorder).attached())
        if options.subprocesses:
            from agentic_test.api.children import proxying_children

            route_forks = beside.enter_context(proxying_children(recorder))
        recorder.open(ambient=ambient).keep_while_open(beside.pop_all())
    try:
        if route_forks:
            route_forks()
        if tools:  # Their modules may call a model, or need a key, when they are imported.
            recorder.keep_while_open(tools.taking_over_functions())
    except BaseException:
        recorder.finish(succeeded=False, raise_error=False)
        raise
    return recorder


_AfterBlock = Callable[[BaseException | None], None]


def watch_test(recorder: Recorder) -> _AfterBlock | None:
    """Without pytest, which does this itself: store the test's verdict, or let a failure stand."""
    if type(recorder.lookup.run.part(Runner)) is not Runner:
        return None
    if not (recorder.saver.can_save or failures_in(recorder)):
        return None
    from agentic_test.api.verdicts import watch

    return watch(recorder)


F = TypeVar("F", bound=Callable[..., Any])


class CassetteBlock:
    """What `use_cassette` returns: a sync or async context manager, and a decorator.

    Each use opens the file again.
    """

    def __init__(self, path: StrPath, arguments: Arguments) -> None:
        self._path = path if isinstance(path, Path) else Path(path)
        self._arguments = arguments
        self._open: list[tuple[Recorder, _AfterBlock | None]] = []

    def __enter__(self) -> Cassette:
        recorder = opened(Recorder(Source(self._path), resolve_options(self._arguments)))
        self._open.append((recorder, watch_test(recorder)))
        return Cassette(recorder)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        recorder, after_block = self._open.pop()
        # The first miss replaces any error that it caused, but never a request to stop.
        stopping = type(error).__name__ in ("KeyboardInterrupt", "SystemExit", "CancelledError")
        already_raised = error is not None and error is recorder.error
        recorder.finish(succeeded=error is None, raise_error=not (stopping or already_raised))
        if after_block:
            after_block(error)

    async def __aenter__(self) -> Cassette:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        if inspect.isclass(function):
            raise TypeError("use_cassette decorates a function. Decorate each method of the class.")

        def block() -> CassetteBlock:
            return CassetteBlock(self._path, self._arguments)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with block():
                return function(*args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with block():
                return await function(*args, **kwargs)

        def yielding(*args: Any, **kwargs: Any) -> Any:
            with block():
                return (yield from function(*args, **kwargs))

        async def async_yielding(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            with block():
                async with aclosing(function(*args, **kwargs)) as items:
                    async for item in items:
                        yield item

        kinds = (
            (inspect.iscoroutinefunction, awaiting),
            (inspect.isgeneratorfunction, yielding),
            (inspect.isasyncgenfunction, async_yielding),
        )
        wrapper: Any = next((wrapper for fits, wrapper in kinds if fits(function)), plain)
        return cast(F, functools.wraps(function)(wrapper))


def use_cassette(path: StrPath, **arguments: Unpack[Arguments]) -> CassetteBlock:
    """Record or replay the model calls of a block, and of the tasks and threads that it starts.

    Takes `mode=`, `redact=`, `mask=`, `ignore=`, `include=` and `exclude=`. To record more than
    model calls, pass `tools=`, `run_tools=`, `mcp=`, `shared=` or `subprocesses=`. With
    `faults={2: "server_error"}`, it only replays, and the second step goes wrong.
    """
    if (mode := arguments.get("mode")) is not None:
        parse_mode(mode, "mode=")  # Check it now, and not when a decorated function runs.
    return CassetteBlock(path, arguments)
