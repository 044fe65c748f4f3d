"""A tool's arguments as JSON: which of them are injected, and what counts of the others."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

from pydantic import BaseModel

from agentic_test.tools.typed_values import UnstorableError, store, without_types
from agentic_test.wire.tool_dispatch import ToolUse

_INJECTED_TYPE = re.compile(
    r"Injected|RunContext|ToolContext|ToolRuntime|RunnableConfig|\bContext\b|Depends"
)
_INJECTED_NAMES = ("ctx", "context", "deps", "runtime", "run_manager", "callbacks")
_CONTAINERS = (list, dict, set, tuple, BaseModel)


@lru_cache(maxsize=256)
def _injected_parameters(function: FunctionType) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    by_type = (
        p.name for p in parameters if _INJECTED_TYPE.search(f"{p.annotation!r} {type(p.default)}")
    )
    return frozenset(("self", "cls", *by_type))


def _model_fields(model: BaseModel) -> Iterator[tuple[str, Any]]:
    """The fields, without those that got a fresh default such as an id or the time."""
    for name, value in model:
        field = type(model).model_fields.get(name)
        is_fresh = field and field.default_factory and name not in model.model_fields_set
        if not is_fresh or isinstance(value, _CONTAINERS):
            yield name, value


def _only_holds_data(value: Any) -> bool:
    """Whether an object of an ordinary class is a value. A connection has methods and no `==`."""
    kind = type(value)
    if callable(value) or inspect.ismodule(value) or not getattr(value, "__dict__", None):
        return False
    methods = (n for n in dir(kind) if not n.startswith("_") and callable(getattr(kind, n, None)))
    return "__eq__" in vars(kind) or not any(methods)


class _Converter:
    """Turns a value into JSON. A live object becomes the name of its type."""

    def __init__(self) -> None:
        self.met_live_object = False

    def convert(self, value: Any) -> Any:
        if isinstance(value, BaseModel):
            value = dict(_model_fields(value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {self._key(key): self.convert(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.convert, value))
        try:
            return without_types(store(value))
        except UnstorableError:
            if _only_holds_data(value):
                return self.convert(vars(value))
        self.met_live_object = True
        return f"<{type(value).__name__}>"

    def _key(self, key: Any) -> str:
        return key if type(key) is str else str(self.convert(key))


def as_json(value: Any) -> Any:
    """A value as a model would have written it, without the names of its types."""
    return _Converter().convert(value)


def _is_injected(name: str, value: Any, *, holds_live_object: bool) -> bool:
    """Whether an argument of a function is a context, a connection or the settings."""
    if any(kind.__name__ == "BaseSettings" for kind in type(value).__mro__):
        return True
    if name in _INJECTED_NAMES:
        return holds_live_object or not isinstance(value, str | int | float | list | dict | None)
    return holds_live_object and not isinstance(value, _CONTAINERS)


def arguments_of(use: ToolUse) -> dict[str, Any]:
    """The arguments that are stored and matched, as JSON. Injected ones are left out."""
    by_type = _injected_parameters(use.function) if use.function else ()
    arguments = {}
    for name, value in use.arguments.items():
        if name in by_type:
            continue
        converter = _Converter()
        try:
            converted = converter.convert(value)
        except RecursionError:
            if isinstance(value, _CONTAINERS):
                raise
            continue  # It is an object that refers to itself.
        is_live = converter.met_live_object
        if not ((use.function or is_live) and _is_injected(name, value, holds_live_object=is_live)):
            arguments[name] = converted
    return arguments
