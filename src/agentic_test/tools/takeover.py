"""Take over a function wherever it is already known.

`mock.patch` misses a function that was imported by name or registered as a framework's tool, and
the real one runs. Every holder shares the function object, so we replace the code inside it.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

# Gets the function, a call of its real code, and its arguments by name.
Interceptor = Callable[[FunctionType, Callable[[], Any], dict[str, Any]], Any]

# Where LangChain, pydantic-ai, openai-agents, functools and methods keep the function.
_HOLDERS = ("func", "coroutine", "function", "fn", "__wrapped__", "__func__")
_MARK = "<the way back>"
_lock = threading.Lock()


def functions_in(target: Any, depth: int = 0) -> list[FunctionType]:
    """The Python functions that do the work of a tool, a decorated function or a method."""
    if isinstance(target, FunctionType) and not hasattr(target, "__wrapped__"):
        return [target]
    if depth > 8 or inspect.isclass(target):
        return []
    held = [inner for name in _HOLDERS if callable(inner := getattr(target, name, None))]
    return list({found: None for inner in held for found in functions_in(inner, depth + 1)})


class _Swap:
    def __init__(self, function: FunctionType, interceptor: Interceptor) -> None:
        self.users = 0
        self.code = code = function.__code__
        self._function, self._interceptor = function, interceptor
        self._real = FunctionType(
            code, function.__globals__, code.co_name, None, function.__closure__
        )
        self._signature = inspect.signature(self._real)
        self.stand_in = self._compile()

    def _compile(self) -> CodeType:
        """Code with the same parameters, closure and kind, which calls `enter`."""
        code = self.code
        values = ", ".join(f"{name!r}: {name}" for name in self._signature.parameters)
        waits = inspect.iscoroutinefunction(self._real)
        source = (
            f"def outer({', '.join(code.co_freevars)}):\n"
            f" {'async ' * waits}def inner{self._signature}:\n"
            f"  return {'await ' * waits}{_MARK!r}.enter({{{values}}})\n"
            f"  [{', '.join(code.co_freevars)}]\n"
        )
        made = compile(source, code.co_filename, "exec")
        for _ in ("outer", "inner"):
            made = next(const for const in made.co_consts if isinstance(const, CodeType))
        return made.replace(
            co_consts=tuple(self if const == _MARK else const for const in made.co_consts),
            co_name=code.co_name,
            co_qualname=code.co_qualname,
            co_firstlineno=code.co_firstlineno,
        )

    def enter(self, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self._signature, arguments)
        return self._interceptor(
            self._function, lambda: self._real(*bound.args, **bound.kwargs), arguments
        )


_swaps: dict[FunctionType, _Swap] = {}


@contextmanager
def swapped(function: FunctionType, interceptor: Interceptor) -> Iterator[None]:
    """Blocks may overlap. For an async function, the interceptor returns an awaitable."""
    with _lock:
        if function not in _swaps:
            _swaps[function] = _Swap(function, interceptor)
            function.__code__ = _swaps[function].stand_in
        _swaps[function].users += 1
    try:
        yield
    finally:
        with _lock:
            _swaps[function].users -= 1
            if not _swaps[function].users:
                function.__code__ = _swaps.pop(function).code
