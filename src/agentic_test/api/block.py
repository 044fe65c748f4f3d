"""`use_cassette`: record every model call of a block or a function."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Any, TypeVar, Unpack, cast

from agentic_test.api.cassette import Cassette, StrPath
from agentic_test.api.opening import opened
from agentic_test.cassette.lookup import Source
from agentic_test.cassette.options import Arguments, resolve_options
from agentic_test.cassette.recorder import Recorder
from agentic_test.project.modes import parse_mode

F = TypeVar("F", bound=Callable[..., Any])


class CassetteBlock:
    """What `use_cassette` returns: a sync or async context manager, and a decorator.

    Each use opens the file again.
    """

    def __init__(self, path: StrPath, arguments: Arguments) -> None:
        self._path = path if isinstance(path, Path) else Path(path)
        self._arguments = arguments
        self._open: list[Recorder] = []

    def __enter__(self) -> Cassette:
        recorder = opened(Recorder(Source(self._path), resolve_options(self._arguments)))
        self._open.append(recorder)
        return Cassette(recorder)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        recorder = self._open.pop()
        # The first miss replaces any error that it caused, but never a request to stop.
        stopping = type(error).__name__ in ("KeyboardInterrupt", "SystemExit", "CancelledError")
        already_raised = error is not None and error is recorder.error
        recorder.finish(succeeded=error is None, raise_error=not (stopping or already_raised))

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
    model calls, pass `tools=`, `mcp=`, `shared=` or `subprocesses=`.
    """
    if (mode := arguments.get("mode")) is not None:
        parse_mode(mode, "mode=")  # Check it now, and not when a decorated function runs.
    return CassetteBlock(path, arguments)
