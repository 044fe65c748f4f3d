"""Give each attempt its own copy of an agent that keeps its conversation in itself."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

T = TypeVar("T")


def own_copy(agent: T, *kinds: type) -> T:
    """Copy an agent, with its lists, dicts and sets and its parts that are of these kinds.

    All else is shared. A deep copy would fail on a client's locks, and would hide the effects of
    a tool from the test that made it.
    """
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, MethodType) and isinstance(value.__self__, kinds):
            return MethodType(value.__func__, copied(value.__self__))
        if isinstance(value, kinds):
            new = copies[id(value)] = _shallow(value)
            for attributes in (vars(new), getattr(new, "__pydantic_private__", None) or {}):
                _replace_values(attributes, copied)
        elif type(value) is list:
            new = copies[id(value)] = []
            new.extend(map(copied, value))
        elif type(value) in (dict, set):
            new = copies[id(value)] = value.copy()
            if isinstance(new, dict):
                _replace_values(new, copied)
        else:
            return value
        return new

    return cast(T, copied(agent))


def _shallow(value: Any) -> Any:
    if hasattr(type(value), "__copy__"):
        return copy.copy(value)
    new = object.__new__(type(value))  # What a class leaves out of a pickle is needed here.
    vars(new).update(vars(value))
    return new


def _replace_values(mapping: dict[Any, Any], change: Callable[[Any], Any]) -> None:
    mapping.update({name: change(value) for name, value in mapping.items()})
