"""Copies of values, for user code that may edit them."""

import marshal
from copy import deepcopy
from typing import Any, TypeVar, cast

from agentic_test.wire.json_values import copy_if_json
from agentic_test.wire.jsontext import NOT_JSON

T = TypeVar("T")


def copied(value: T) -> T:
    """A copy that shares no list or dict with a value, which may be on its way to a cassette."""
    try:  # marshal is quicker than deepcopy, and goes deeper.
        copy: T = marshal.loads(marshal.dumps(cast(Any, value)))
    except ValueError:
        return deepcopy(value)
    return copy


def plain(value: Any) -> Any:
    """A copy of any value as JSON. What JSON cannot hold becomes its `repr`."""
    if (copy := copy_if_json(value)) is not NOT_JSON:
        return copy
    from pydantic_core import to_jsonable_python  # It is slow to import.

    try:
        return to_jsonable_python(
            _without_iterators(value), fallback=repr, bytes_mode="base64", inf_nan_mode="strings"
        )
    except (ValueError, TypeError, RecursionError):
        return repr(value)


def _without_iterators(value: Any) -> Any:
    """Serialising an iterator would use it up before the agent reads it."""
    if hasattr(type(value), "__next__"):
        return repr(value)
    if type(value) is dict:
        return {key: _without_iterators(inner) for key, inner in value.items()}
    return list(map(_without_iterators, value)) if type(value) in (list, tuple) else value
