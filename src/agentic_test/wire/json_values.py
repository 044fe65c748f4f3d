"""Check, copy and take apart a JSON value, with no function call for each text or number in it.

A tool's result may have millions of those.
"""

import math
from collections.abc import Container, Iterator
from itertools import chain
from typing import Any, NamedTuple

from agentic_test.wire.jsontext import NOT_JSON

# JSON holds every value of these types. It does not hold every float.
ATOMS = frozenset((str, int, bool, type(None)))
SCALARS = ATOMS | {float}
_DEEPEST_COPY = 100


def is_json(value: Any) -> bool:
    """Whether a value is made of JSON's own types, and not of their subclasses."""
    if type(value) is dict:
        for key, inner in value.items():
            if type(key) is not str or not (type(inner) in SCALARS or is_json(inner)):
                return False
        return True
    if type(value) is list:
        return SCALARS.issuperset(map(type, value)) or all(map(is_json, value))
    return type(value) in SCALARS


def copy_if_json(value: Any, reserved: Container[str] = ()) -> Any:
    """A copy of a JSON value that shares its texts and numbers, or NOT_JSON.

    It is NOT_JSON too if it has a `reserved` key, NaN or infinity, or is very deeply nested.
    """
    try:
        return _copy([value], reserved, _DEEPEST_COPY)[0]
    except (ValueError, RecursionError):
        return NOT_JSON


def _copy(value: Any, reserved: Container[str], depth: int) -> Any:
    is_dict = type(value) is dict
    if not (depth and (is_dict or type(value) is list)):
        raise ValueError
    copy = value.copy()
    for key, inner in copy.items() if is_dict else enumerate(copy):
        if is_dict and (type(key) is not str or key in reserved):
            raise ValueError
        if type(inner) not in ATOMS and not (type(inner) is float and math.isfinite(inner)):
            copy[key] = _copy(inner, reserved, depth - 1)
    return copy


class Level(NamedTuple):
    """The values at one depth of a JSON value."""

    texts: list[str]
    lists: list[list[Any]]
    objects: list[dict[str, Any]]
    others: list[Any]


def levels_of(value: Any) -> Iterator[Level]:
    """A value's levels, from the outside in. It must not contain itself."""
    values = [value]
    while values:
        level = Level([], [], [], [])
        texts, lists, objects, others = level
        for one in values:
            if isinstance(one, str):
                texts.append(one)
            elif isinstance(one, dict):
                objects.append(one)
            elif isinstance(one, list):
                lists.append(one)
            else:
                others.append(one)
        yield level
        values = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, objects))]
