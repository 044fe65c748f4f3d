"""`use_cassette`: every model call of a block or a function."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, TypeVar, Unpack, cast

from agentic_test.cassette.cassette import Cassette, StrPath
from agentic_test.cassette.modes import parse_mode
from agentic_test.cassette.options import Arguments, resolve_options

F = TypeVar("F", bound=Callable[..., Any])


def _end(cassette: Cassette, error: BaseException | None) -> None:
    # The first miss replaces whatever it caused, but never a request to stop.
    stopping = type(error).__name__ in ("KeyboardInterrupt", "SystemExit", "CancelledError")
    cassette._finish(clean=error is None, quiet=stopping or error is cassette._recorder.error)


class CassetteBlock:
    """A context manager, sync or async, and a decorator. Each use opens the file afresh."""

    def __init__(self, path: StrPath, arguments: Arguments) -> None:
        self._path, self._arguments = path, arguments
        self._open: list[Cassette] = []

    def __enter__(self) -> Cassette:
        cassette = Cassette(self._path, resolve_options(self._arguments), ambient=True)
        self._open.append(cassette)
        return cassette

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _end(self._open.pop(), error)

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

    Takes `mode=`, `redact=`, `mask=`, `ignore=` and `include=`.
    """
    if (mode := arguments.get("mode")) is not None:
        parse_mode(mode, "mode=")  # A decorator's would otherwise fail only when its function runs.
    return CassetteBlock(path, arguments)
