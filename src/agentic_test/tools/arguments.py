"""Which arguments of a tool are stored and matched."""

import inspect
import re
from functools import lru_cache
from types import FunctionType
from typing import Any

from agentic_test.tools.typed_values import CONTAINERS, Untyped
from agentic_test.wire.tool_dispatch import ToolUse

_INJECTED_TYPE = re.compile(
    r"Injected|RunContext|ToolContext|ToolRuntime|RunnableConfig|\bContext\b|Depends"
)
_INJECTED_NAMES = ("ctx", "context", "deps", "runtime", "run_manager", "callbacks")


@lru_cache(maxsize=256)
def _injected_parameters(function: FunctionType) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    by_type = (
        p.name for p in parameters if _INJECTED_TYPE.search(f"{p.annotation!r} {type(p.default)}")
    )
    return frozenset(("self", "cls", *by_type))


def _is_injected(name: str, value: Any, *, holds_live_object: bool) -> bool:
    """Whether an argument of a function is a context, a connection or the settings."""
    if any(kind.__name__ == "BaseSettings" for kind in type(value).__mro__):
        return True
    if name in _INJECTED_NAMES:
        return holds_live_object or not isinstance(value, str | int | float | list | dict | None)
    return holds_live_object and not isinstance(value, CONTAINERS)


def arguments_of(use: ToolUse) -> dict[str, Any]:
    """The arguments that are stored and matched, as JSON. Injected ones are left out."""
    by_type = _injected_parameters(use.function) if use.function else ()
    arguments = {}
    for name, value in use.arguments.items():
        if name in by_type:
            continue
        converter = Untyped()
        try:
            converted = converter.convert(value)
        except RecursionError:
            if isinstance(value, CONTAINERS):
                raise
            continue  # It is an object that refers to itself.
        is_live = converter.met_live_object
        if not ((use.function or is_live) and _is_injected(name, value, holds_live_object=is_live)):
            arguments[name] = converted
    return arguments
