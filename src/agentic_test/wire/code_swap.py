"""Take over a function everywhere that it is already referenced.

`mock.patch` misses a function that was imported by name or registered as a framework's tool, and
then the real one runs. All those references share one function object, so we replace its code.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakSet

from agentic_test.patching import AttributePatch

__tracebackhide__ = True

# It is given the function, a callable that runs the real code, and the arguments by name. For an
# async function, it returns an awaitable.
Interceptor = Callable[[FunctionType, Callable[[], Any], dict[str, Any]], Any]

# The compiled code holds this constant, which is then replaced with the `_Swap` that it calls.
_MARK = "<swap>"
_originals: WeakSet[FunctionType] = WeakSet()


def is_original(function: FunctionType) -> bool:
    """Whether we have made this function, to run the real code of one that is taken over."""
    return function in _originals


class _Swap:
    """Makes the code that stands in for a function's own, and receives its calls."""

    def __init__(self, function: FunctionType, code: CodeType, interceptor: Interceptor) -> None:
        self._code = code
        self._function, self._interceptor = function, interceptor
        self._real = FunctionType(
            code, function.__globals__, code.co_name, None, function.__closure__
        )
        self._signature = inspect.signature(self._real)
        _originals.add(self._real)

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


def is_stand_in(code: CodeType) -> bool:
    """Whether we have made this code, for a function that is taken over."""
    return any(type(const) is _Swap for const in code.co_consts)


@lru_cache(maxsize=256)
def _stand_in(function: FunctionType, code: CodeType, interceptor: Interceptor) -> CodeType:
    return _Swap(function, code, interceptor).compile()


def swap_patch(function: FunctionType, interceptor: Interceptor) -> AttributePatch:
    """The patch that sends a function's calls to an interceptor, which may change its arguments."""
    return AttributePatch(function, "__code__", lambda code: _stand_in(function, code, interceptor))
