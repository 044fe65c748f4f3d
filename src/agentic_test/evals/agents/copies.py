"""Give each attempt its own copy of an agent that keeps its conversation in itself."""

import copy
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from types import MethodType
from typing import Any, TypeVar, cast

from pydantic import BaseModel

T = TypeVar("T")

_MAPPINGS = (dict, defaultdict, weakref.WeakKeyDictionary)
_MADE_ANEW = {type(make()): make for make in (threading.Lock, threading.RLock, threading.Event)}


def own_copy(
    agent: T,
    is_part: Callable[[Any], bool] = lambda _: False,
    adjust: Callable[[Any], None] | None = None,
) -> T:
    """Copy an agent's parts, with the lists, dicts, sets and locks in them. Share all else.

    `adjust` may change the copy of each part. A deep copy would fail on a model's client, and
    would hide the effects of a tool from the test that made it.
    """
    copies: dict[int, Any] = {}

    def fill(new: MutableMapping[Any, Any]) -> None:
        items = [(copied(key), copied(value)) for key, value in list(new.items())]
        new.clear()
        new.update(items)

    def copied(value: Any) -> Any:
        kind = type(value)
        if id(value) in copies:
            return copies[id(value)]
        if kind is MethodType and is_part(value.__self__):
            return MethodType(value.__func__, copied(value.__self__))
        if kind is weakref.ref and is_part(value()):
            return weakref.ref(copied(value()))
        if kind in _MADE_ANEW:
            copies[id(value)] = _MADE_ANEW[kind]()
        elif kind is set:
            copies[id(value)] = set(value)
        elif kind is list:
            copies[id(value)] = []
            copies[id(value)].extend(map(copied, value))
        elif kind in _MAPPINGS:
            fill(copies.setdefault(id(value), value.copy()))
        elif is_part(value):
            new = copies[id(value)] = _shallow(value)
            fill(vars(new))
            if isinstance(new, BaseModel):
                fill(new.__pydantic_private__ or {})
            if adjust:
                adjust(new)
        return copies.get(id(value), value)

    return cast(T, copied(agent))


def classes_of(value: Any) -> Iterator[tuple[str, str]]:
    """The package and the name of a value's class, and of each base of it."""
    return ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__)


def of_class(package: str, *names: str) -> Callable[[Any], bool]:
    """A test of whether a value is of one of these classes. It imports none of them."""
    return lambda value: any(home == package and name in names for home, name in classes_of(value))


def _shallow(value: Any) -> Any:
    if hasattr(type(value), "__copy__"):
        return copy.copy(value)
    new = object.__new__(type(value))  # What a class leaves out of a pickle is needed here.
    vars(new).update(vars(value))
    return new
