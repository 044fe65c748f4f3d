"""Convert the arguments and results of a `cassette_function` to JSON and back."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from agentic_test.errors import CassetteError
from agentic_test.wire.jsontext import compact

_TAGS = ("$model", "$tuple", "$dict")


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def to_json(value: Any, *, typed: bool) -> Any:
    """A value as JSON. With `typed`, `from_json` can rebuild tuples and pydantic models."""
    if isinstance(value, BaseModel):
        fields = value.model_dump(mode="json", by_alias=True, round_trip=True)
        return {"$model": _name(type(value)), "fields": fields} if typed else fields
    if isinstance(value, list | tuple):
        items = [to_json(item, typed=typed) for item in value]
        return {"$tuple": items} if typed and isinstance(value, tuple) else items
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        fields = {str.__str__(key): to_json(inner, typed=typed) for key, inner in value.items()}
        return {"$dict": fields} if typed and not fields.keys().isdisjoint(_TAGS) else fields
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # The text of an enum member, too.
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return int(value) if isinstance(value, int) else float(value)
    raise CassetteError(
        f"cassette_function cannot store this {type(value).__name__}. It takes JSON values (text "
        "keys, finite numbers) and pydantic models; convert the value inside the function."
    )


def _subclasses(kind: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for subclass in reversed(kind.__subclasses__()):  # The newest first, if one was redefined.
        yield subclass
        yield from _subclasses(subclass)


def _model(name: str, fields: Any) -> BaseModel:
    # Only among the classes that exist: a file must not make us import anything.
    kind = next((kind for kind in _subclasses(BaseModel) if _name(kind) == name), None)
    if kind is None:
        raise CassetteError(
            f"The recording holds a {name}, which is not imported. Import it in the test, or "
            "record again if it has moved."
        )
    try:
        return kind.model_validate_json(compact(fields))
    except ValidationError as error:
        raise CassetteError(f"The recording no longer fits {name}; record again. {error}") from None


def from_json(value: Any) -> Any:
    """The value that `to_json` stored."""
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$model" in value:
        return _model(value["$model"], value.get("fields"))
    if "$tuple" in value:
        return tuple(from_json(value["$tuple"]))
    return {key: from_json(inner) for key, inner in value.get("$dict", value).items()}
