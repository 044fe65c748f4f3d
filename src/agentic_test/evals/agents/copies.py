"""Give each attempt its own copy of an agent that keeps its conversation in itself."""

import copy
import dis
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import WRAPPER_ASSIGNMENTS, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from agentic_test.files import is_installed

T = TypeVar("T")

_MAPPINGS = (dict, defaultdict, OrderedDict, weakref.WeakKeyDictionary)
_CONTAINERS = (list, deque, set, *_MAPPINGS)
_MADE_ANEW = {type(make()): make for make in (threading.Lock, threading.RLock, threading.Event)}


def _is_users_object(value: Any) -> bool:
    """Whether its class is neither Python's nor an installed package's."""
    module = type(value).__module__
    if module.partition(".")[0] in sys.stdlib_module_names or isinstance(value, type | Enum):
        return False
    file = getattr(sys.modules.get(module), "__file__", "")
    return not is_installed(file) and hasattr(value, "__dict__")


def _held_by(value: Any, is_part: Callable[[Any], bool]) -> list[Any]:
    """What a value refers to, if it is of a kind that we can copy."""
    kind = type(value)
    if kind in _MAPPINGS:
        return [one for item in list(value.items()) for one in item]
    if kind in (list, deque, tuple):
        return list(value)
    if kind in (MethodType, BuiltinMethodType):
        return [value.__self__]
    if kind is weakref.ref:
        return [value()]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__]
    if kind is CellType:
        with suppress(ValueError):  # It is empty.
            return [value.cell_contents]
    if is_part(value) or _is_users_object(value):
        private = value.__pydantic_private__ if isinstance(value, BaseModel) else None
        return [*vars(value).values(), *(private or {}).values()]
    return []


def _survey(agent: Any, is_part: Callable[[Any], bool]) -> tuple[dict[int, Any], dict[int, Any]]:
    """What must be copied, and the shared values that it refers to. Both are by their id.

    The first is the agent's parts and containers, and whatever leads back to one of them, such as
    a tool that is a closure. If that were shared, it would change the original and not the copy.
    """
    own: dict[int, Any] = {}
    todo, outside = [agent], []
    while todo:
        if id(value := todo.pop()) in own:
            continue
        kind = type(value)
        if kind in _CONTAINERS or is_part(value):
            own[id(value)] = value
            todo += _held_by(value, is_part)
        elif kind in _MADE_ANEW:
            own[id(value)] = value
        elif kind not in (str, int, float):
            outside.append(value)
            if kind in (tuple, MethodType, weakref.ref):
                todo += filter(is_part, _held_by(value, is_part))
    shared: dict[int, Any] = {}
    holders = defaultdict(list)
    while outside:
        value = outside.pop()
        if id(value) in own or id(value) in shared or type(value) in _CONTAINERS or is_part(value):
            continue
        shared[id(value)] = value
        for held in _held_by(value, is_part):
            holders[id(held)].append(value)
            outside.append(held)
    todo = list(own.values())
    while todo:
        for holder in holders.pop(id(todo.pop()), ()):
            own[id(holder)] = holder
            todo.append(holder)
    return own, shared


def global_use(agent: Any, is_part: Callable[[Any], bool]) -> str | None:
    """Says which of an agent's functions reads it from a global variable, if one does."""
    for value in _survey(agent, is_part)[1].values():
        function = value.__func__ if type(value) is MethodType else value
        if type(function) is not FunctionType:
            continue
        code = function.__code__
        for name in code.co_names:  # These include the names of attributes.
            if function.__globals__.get(name) is agent and any(
                (op.opname, op.argval) == ("LOAD_GLOBAL", name) for op in dis.get_instructions(code)
            ):
                return f"{function.__name__} uses the agent through the global variable `{name}`"
    return None


def own_copy(
    agent: T,
    is_part: Callable[[Any], bool] = lambda _: False,
    adjust: Callable[[Any], None] | None = None,
) -> T:
    """Copy an agent's parts, their containers and locks, and what refers to those. Share all else.

    `adjust` may change the copy of each part. A deep copy would fail on a model's client, and
    would hide the effects of a tool from the test that made it.
    """
    own, _ = _survey(agent, is_part)
    copies: dict[int, Any] = {}

    def fill(new: MutableMapping[Any, Any]) -> None:
        items = [(copied(key), copied(value)) for key, value in list(new.items())]
        new.clear()
        new.update(items)

    def copied(value: Any) -> Any:
        kind, key = type(value), id(value)
        if key in copies or key not in own:
            return copies.get(key, value)
        if kind in (list, deque):
            new = copies[key] = value.copy()
            new.clear()
            new.extend(map(copied, value))
        elif kind in _MAPPINGS:
            fill(copies.setdefault(key, value.copy()))
        elif kind is CellType:
            copies[key] = CellType()
            copies[key].cell_contents = copied(value.cell_contents)
        elif is_part(value) or _is_users_object(value):
            new = copies[key] = _shallow(value)
            fill(vars(new))
            if isinstance(new, BaseModel):
                fill(new.__pydantic_private__ or {})
            if adjust and is_part(value):
                adjust(new)
        else:
            copies.setdefault(key, _rebuilt(value, copied))
        return copies[key]

    return cast(T, copied(agent))


def _rebuilt(value: Any, copied: Callable[[Any], Any]) -> Any:
    """The copy of a value that cannot be made empty and filled afterwards."""
    kind = type(value)
    if kind is set:
        return set(value)
    if kind is tuple:
        return tuple(map(copied, value))
    if kind is weakref.ref:
        return weakref.ref(copied(value()))
    if kind is MethodType:
        return MethodType(value.__func__, copied(value.__self__))
    if kind is BuiltinMethodType:
        return getattr(copied(value.__self__), value.__name__)
    new: Any
    if kind is partial:
        keywords = {name: copied(one) for name, one in value.keywords.items()}
        new = partial(copied(value.func), *map(copied, value.args), **keywords)
    elif kind is FunctionType:
        cells = tuple(map(copied, value.__closure__ or ()))
        new = FunctionType(
            value.__code__, value.__globals__, None, copied(value.__defaults__), cells
        )
        for name in (*WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
            setattr(new, name, getattr(value, name))
    else:
        return _MADE_ANEW[kind]()
    vars(new).update({name: copied(one) for name, one in vars(value).items()})
    return new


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
