"""Take over a function everywhere that it is already referenced.

`mock.patch` misses a function that was imported by name or registered as a framework's tool, and
then the real one runs. All those references share one function object, so we replace its code.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

from agentic_test.patching import AttributePatch, Patcher

# It is given the function, a callable that runs the real code, and the arguments by name.
Interceptor = Callable[[FunctionType, Callable[[], Any], dict[str, Any]], Any]

# Where LangChain, pydantic-ai, openai-agents, functools and methods keep the function.
_HOLDERS = ("func", "coroutine", "function", "fn", "__wrapped__", "__func__")
# The compiled code holds this constant, which is then replaced with the `_Swap` that it calls.
_MARK = "<swap>"
_lock = threading.Lock()


def returns_a_value(function: FunctionType) -> bool:
    """Whether a function can be taken over: it does not yield."""
    return not (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function))


def functions_in(target: Any, depth: int = 0) -> list[FunctionType]:
    """The Python functions that do the work of a tool, a decorated function or a method."""
    if isinstance(target, FunctionType) and not hasattr(target, "__wrapped__"):
        return [target]
    if depth > 8 or inspect.isclass(target):
        return []
    held = [inner for name in _HOLDERS if callable(inner := getattr(target, name, None))]
    return list({found: None for inner in held for found in functions_in(inner, depth + 1)})


class _Swap:
    """Makes the code that stands in for a function's own, and receives its calls."""

    def __init__(self, function: FunctionType, code: CodeType, interceptor: Interceptor) -> None:
        self._code = code
        self._function, self._interceptor = function, interceptor
        self._real = FunctionType(
            code, function.__globals__, code.co_name, None, function.__closure__
        )
        self._signature = inspect.signature(self._real)

    def compile(self) -> CodeType:
        """Code with the same parameters, closure and kind, which calls `enter`."""
        code = self._code
        values = ", ".join(f"{name!r}: {name}" for name in self._signature.parameters)
        define, give = "def", "return"
        if inspect.iscoroutinefunction(self._real):
            define, give = "async def", "return await"
        source = (
            f"def outer({', '.join(code.co_freevars)}):\n"
            f" {define} inner{self._signature}:\n"
            f"  {give} {_MARK!r}.enter({{{values}}})\n"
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


@lru_cache(maxsize=256)
def _stand_in(function: FunctionType, code: CodeType, interceptor: Interceptor) -> CodeType:
    return _Swap(function, code, interceptor).compile()


def swap_patch(function: FunctionType, interceptor: Interceptor) -> AttributePatch:
    """The patch that sends a function's calls to an interceptor, which may change its arguments."""
    return AttributePatch(function, "__code__", lambda code: _stand_in(function, code, interceptor))


# A function has a patcher only while some block holds it.
_patchers: WeakValueDictionary[FunctionType, Patcher] = WeakValueDictionary()


@contextmanager
def swapped(function: FunctionType, interceptor: Interceptor) -> Iterator[None]:
    """Send the function's calls to the interceptor during a block.

    Blocks may overlap, and must then give the same interceptor. For an async function, the
    interceptor returns an awaitable.
    """
    with _lock:
        patcher = _patchers.setdefault(function, Patcher(swap_patch(function, interceptor)))
    with patcher.held():
        yield
