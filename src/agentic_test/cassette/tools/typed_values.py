"""Store Python values as JSON that keeps their types. docs/formats.md describes the form.

A value that JSON cannot hold becomes `{"$type": name, "$value": contents}`. Objects are rebuilt
from their fields without calling their class, so no constructor runs because of a file.
"""

import base64
import dataclasses
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, SecretStr

from agentic_test.cassette.tools.classes import find_class, name_of
from agentic_test.wire.jsontext import compact

TYPE, VALUE, BASE64 = "$type", "$value", "$base64"


class UnstorableError(Exception):
    """A value cannot be stored. The message is the name of its type."""


class NotRebuiltError(Exception):
    """A stored value cannot be rebuilt. The message says why."""


def _write_datetime(value: datetime) -> str:
    zone = getattr(value.tzinfo, "key", None)
    return f"{value.isoformat()} {zone}" if zone else value.isoformat()


def _read_datetime(text: str) -> datetime:
    moment, _, zone = text.partition(" ")
    value = datetime.fromisoformat(moment)
    return value.astimezone(ZoneInfo(zone)) if zone else value


# For each type: its name, and functions to and from simpler values. A subclass comes before its
# base.
_SIMPLE: tuple[tuple[type, str, Callable[[Any], Any], Callable[[Any], Any]], ...] = (
    (datetime, "datetime", _write_datetime, _read_datetime),
    (date, "date", date.isoformat, date.fromisoformat),
    (time, "time", time.isoformat, time.fromisoformat),
    (
        timedelta,
        "timedelta",
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda v: timedelta(*v),
    ),
    (UUID, "uuid", str, UUID),
    (Decimal, "decimal", str, Decimal),
    (Fraction, "fraction", str, Fraction),
    (PurePath, "path", PurePath.as_posix, Path),
    (float, "float", repr, float),
    (SecretStr, "secret", lambda _: "[REDACTED]", SecretStr),
    (tuple, "tuple", list, tuple),
    (deque, "deque", list, deque),
    (set, "set", lambda items: sorted(items, key=repr), set),
    (frozenset, "frozenset", lambda items: sorted(items, key=repr), frozenset),
    (OrderedDict, "ordered dict", dict, OrderedDict),
    (Counter, "counter", dict, Counter),
    (dict, "pairs", lambda value: list(map(list, value.items())), dict),
)
_READERS = {name: read for _, name, _, read in _SIMPLE} | {"bytes": str.encode}


def _typed(name: str, contents: Any) -> dict[str, Any]:
    return {TYPE: name, VALUE: contents}


def store(value: Any) -> Any:
    """A value as JSON from which `rebuild` makes it again. Raises UnstorableError."""
    kind = type(value)
    if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, Enum):
        return _typed(name_of(kind), store(value.value))
    if isinstance(value, BaseModel):
        return _typed(name_of(kind), _model_fields(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _typed(
            name_of(kind),
            {f.name: store(getattr(value, f.name)) for f in dataclasses.fields(value)},
        )
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _typed(name_of(kind), store(value._asdict()))
    if isinstance(value, list):
        return list(map(store, value))
    if isinstance(value, dict) and not isinstance(value, OrderedDict | Counter):
        if all(type(key) is str and key not in (TYPE, BASE64) for key in value):
            return {key: store(inner) for key, inner in value.items()}
    elif isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):  # As text, it can be redacted and reviewed.
            return _typed("bytes", value.decode())
        return {BASE64: base64.b64encode(value).decode()}
    for base in (str, int, float):
        if isinstance(value, base) and kind is not base:
            return store(str.__str__(value) if isinstance(value, str) else base(value))
    for base_class, name, write, _ in _SIMPLE:
        if isinstance(value, base_class):
            return _typed(name, store(write(value)))
    return _store_library_value(value)


def _model_fields(model: BaseModel) -> dict[str, Any]:
    try:
        fields = {name: store(value) for name, value in model}
    except UnstorableError:  # It may have a field that only pydantic can write, such as a URL.
        with suppress(ValueError):
            return {"json": model.model_dump(mode="json", by_alias=True, round_trip=True)}
        raise
    unset = sorted(fields.keys() - model.model_fields_set)
    return {"fields": fields, "unset": unset} if unset else {"fields": fields}


def _store_library_value(value: Any) -> Any:
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    if package == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufU":
        contents = {"dtype": str(value.dtype), "items": store(value.tolist())}
        return _typed("numpy", contents)
    if package in ("httpx", "httpx2") and name == "Response" and value.is_stream_consumed:
        content_type = value.headers.get("content-type", "")
        return _typed(package, [value.status_code, content_type, store(value.content)])
    raise UnstorableError(name)


def rebuild(stored: Any) -> Any:
    """The value that `store` was given. Raises NotRebuiltError."""
    if isinstance(stored, list):
        return list(map(rebuild, stored))
    if not isinstance(stored, dict):
        return stored
    if TYPE not in stored and BASE64 not in stored:
        return {key: rebuild(inner) for key, inner in stored.items()}
    name = stored.get(TYPE, "bytes")
    try:
        if BASE64 in stored:
            return base64.b64decode(stored[BASE64])
        if name in _READERS:
            return _READERS[name](rebuild(stored[VALUE]))
        return _rebuild_object(name, stored[VALUE])
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise NotRebuiltError(
            f"its {name} is damaged, or was changed by redaction ({type(error).__name__})"
        ) from None


def _rebuild_object(name: str, contents: Any) -> Any:
    if name in ("numpy", "httpx", "httpx2") and (library := sys.modules.get(name)):
        if name == "numpy":
            return library.array(rebuild(contents["items"]), contents["dtype"])[()]
        status, content_type, content = rebuild(contents)
        return library.Response(status, headers={"content-type": content_type}, content=content)
    kind: Any = find_class(name)
    if kind is None:
        raise NotRebuiltError(f"it holds a {name}, which is not imported. Import it in the test")
    if issubclass(kind, Enum):
        return kind(rebuild(contents))
    if issubclass(kind, BaseModel):
        return _rebuild_model(kind, contents)
    fields = rebuild(contents)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        _require_fields(name, fields, kind._fields)
        return tuple.__new__(kind, map(fields.get, kind._fields))
    if not dataclasses.is_dataclass(kind):
        raise NotRebuiltError(f"{name} is not a dataclass, a model or an enum")
    _require_fields(name, fields, [field.name for field in dataclasses.fields(kind)])
    instance: Any = object.__new__(kind)  # type: ignore[arg-type]
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance


def _require_fields(
    name: str, stored: dict[str, Any], needed: Any, *, exactly: bool = True
) -> None:
    changed = set(needed).symmetric_difference(stored) if exactly else set(needed) - stored.keys()
    if changed:
        raise NotRebuiltError(f'{name} has changed: see its field "{min(changed)}"')


def _rebuild_model(kind: type[BaseModel], contents: Any) -> BaseModel:
    if "json" in contents:
        return kind.model_validate_json(compact(contents["json"]))
    fields = rebuild(contents["fields"])
    required = [name for name, field in kind.model_fields.items() if field.is_required()]
    _require_fields(name_of(kind), fields, required, exactly=False)
    return kind.model_construct(fields.keys() - set(contents.get("unset", ())), **fields)


def without_types(stored: Any) -> Any:
    """A stored value without the names of its types, as a model would have written it."""
    if isinstance(stored, list):
        return list(map(without_types, stored))
    if not isinstance(stored, dict):
        return stored
    if TYPE not in stored:
        return {key: without_types(inner) for key, inner in stored.items()}
    contents = stored[VALUE]
    if (
        ":" in stored[TYPE]
        and isinstance(contents, dict)
        and contents.keys() <= {"fields", "unset", "json"}
    ):
        # A field that was not given may have a default that changes, such as a fresh id.
        fields = contents.get("fields", contents.get("json", contents))
        if isinstance(fields, dict):
            contents = {key: fields[key] for key in fields if key not in contents.get("unset", ())}
    return without_types(contents)
