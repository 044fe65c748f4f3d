"""The one codec between Python values and JSON, for tools and for `cassette_function`.

A result is stored with its types, as docs/formats.md describes: what JSON cannot hold becomes
`{"$type": name, "$value": contents}`. Keys beside those two hold what matching leaves out.

A file must never make us import anything or run a constructor. So a class is looked for among those
that are imported, and an object is rebuilt from its fields.
"""

import base64
import dataclasses
import ipaddress
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel, SecretStr
from pydantic_core import TzInfo

from agentic_test.files import is_installed
from agentic_test.redaction.credentials import REDACTED
from agentic_test.tools import library_values
from agentic_test.tools.ordered_sets import in_order
from agentic_test.wire.json_values import SCALARS
from agentic_test.wire.jsontext import compact

TYPE, VALUE, BASE64 = "$type", "$value", "$base64"
_ORDER, _ZONE = "$order", "$zone"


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
    (SecretStr, "secret", lambda v: v.get_secret_value() and REDACTED, SecretStr),
    (tuple, "tuple", list, tuple),
    (deque, "deque", list, deque),
    (OrderedDict, "ordered dict", dict, OrderedDict),
    (Counter, "counter", dict, Counter),
    (dict, "pairs", lambda value: list(map(list, value.items())), dict),
)
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool)}
_READERS: dict[str, Callable[[Any], Any]] = {
    **{name: read for _, name, _, read in _SIMPLE},
    "bytes": str.encode,
    "set": set,
    "frozenset": frozenset,
    "defaultdict": lambda pair: defaultdict(_FACTORIES[pair[0]], pair[1]),
}
# These are made from their text.
_WRITTEN_AS_TEXT = (AnyUrl, ipaddress.IPv4Address, ipaddress.IPv6Address)
# The key for the attributes that an object has besides its fields or items.
_MORE = "__dict__"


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
        given = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        fields = _stored_fields(value, given)
        return _typed(name_of(kind), fields | _other_attributes(value, fields))
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _typed(name_of(kind), store(value._asdict()))
    if isinstance(value, _WRITTEN_AS_TEXT):
        return _typed(name_of(kind), str(value))
    if kind is list:
        return list(map(store, value))
    if kind is defaultdict:
        if value.default_factory not in _FACTORIES.values():
            raise UnstorableError("defaultdict with a factory of its own")
        return _typed("defaultdict", [value.default_factory.__name__, store(dict(value))])
    if isinstance(value, dict | list) and kind not in (dict, OrderedDict, Counter):
        items = store(dict(value) if isinstance(value, dict) else list(value))
        return _typed(name_of(kind), {"items": items} | _other_attributes(value, ()))
    if kind is dict:
        if all(type(key) is str and key not in (TYPE, BASE64) for key in value):
            return {key: store(inner) for key, inner in value.items()}
    elif isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):  # As text, it can be redacted and reviewed.
            return _typed("bytes", value.decode())
        return {BASE64: base64.b64encode(value).decode()}
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float):
        if isinstance(value, base) and kind is not base:
            return store(base(value))
    if isinstance(value, set | frozenset):
        return _stored_set(value)
    for base_class, name, write, _ in _SIMPLE:
        if isinstance(value, base_class):
            stored = _typed(name, store(write(value)))
            if isinstance(value, datetime | time) and isinstance(value.tzinfo, TzInfo):
                stored[_ZONE] = "pydantic"  # A model prints the class of the zone.
            return stored
    if simple := library_values.simplified(value):
        return _typed(simple[0], store(simple[1]))
    raise UnstorableError(name_of(kind).removeprefix("builtins:").replace(":", "."))


def _stored_set(value: Set[Any]) -> dict[str, Any]:
    """The items are sorted, so that equal sets match. Their order is noted beside them."""
    items = sorted(value, key=repr)
    stored = _typed("set", store(items))
    if isinstance(value, frozenset):
        stored[TYPE] = "frozenset"
    if len(items) > 1:
        places = {item: place for place, item in enumerate(items)}
        stored[_ORDER] = [places[item] for item in value]
    return stored


def _storable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an object's further attributes that can be stored. A lock or a client cannot."""
    kept = {}
    for name, value in attributes.items():
        with suppress(UnstorableError, RecursionError):
            kept[name] = store(value)
    return kept


def _other_attributes(value: Any, fields: Container[str]) -> dict[str, Any]:
    others = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in fields}
    return {_MORE: kept} if (kept := _storable(others)) else {}


def _hidden(value: Any) -> Any:
    """What may be stored of a value that its model keeps to itself, since it may be a secret."""
    if isinstance(value, str):
        return value and REDACTED
    if type(value) in (list, dict, set, tuple):
        return type(value)()
    if value is None or isinstance(value, bool):
        return value
    return 0 if isinstance(value, int | float) else None


def _is_placeholder(value: Any) -> bool:
    return value == REDACTED or (type(value) is int and value == 0)


def excluded_fields(value: Any) -> set[str]:
    """The names of the fields that a pydantic model or dataclass does not show."""
    kind = type(value)
    declared = getattr(kind, "__pydantic_fields__", None) or getattr(kind, "model_fields", {})
    return {
        name
        for name, field in declared.items()
        if field.exclude
        or (getattr(field, "exclude_if", None) and field.exclude_if(getattr(value, name, None)))
    }


def _stored_fields(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    hidden = {name: _hidden(fields[name]) for name in excluded_fields(value) & fields.keys()}
    return {name: store(inner) for name, inner in (fields | hidden).items()}


def private_fields(value: Any) -> Iterator[tuple[str, Any]]:
    """The names and values that the models inside a value keep to themselves."""
    if isinstance(value, BaseModel):
        yield from (value.__pydantic_private__ or {}).items()
        yield from ((name, getattr(value, name, None)) for name in excluded_fields(value))
        value = dict(iter(value))
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from private_fields(inner)


def dumped(model: BaseModel) -> Any:
    """A model as the JSON from which pydantic would make it again."""
    return model.model_dump(mode="json", by_alias=True, round_trip=True)


def _model_fields(model: BaseModel) -> dict[str, Any]:
    try:
        fields = _stored_fields(model, dict(iter(model)))
    except UnstorableError:  # It may have a field that only pydantic can write.
        with suppress(ValueError):
            written = dumped(model)
            # A serializer of the model's own may write what the model otherwise keeps to itself.
            text, kept = compact(written), private_fields(model)
            shows_private = any(v and isinstance(v, str) and compact(v) in text for _, v in kept)
            if not shows_private and type(model).model_validate_json(text) == model:
                return {"json": written}
        raise
    private = {
        name.lstrip("_"): _hidden(value)
        for name, value in (model.__pydantic_private__ or {}).items()
        if isinstance(value, str | int | float | None)  # The model makes the others anew.
    }
    more = {"unset": sorted(fields.keys() - model.model_fields_set), "private": _storable(private)}
    return {"fields": fields} | {key: value for key, value in more.items() if value}


def rebuild(stored: Any) -> Any:
    """The value that `store` was given. Raises NotRebuiltError."""
    if isinstance(stored, list):
        return [item if type(item) in SCALARS else rebuild(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if TYPE not in stored and BASE64 not in stored:
        return {key: one if type(one) in SCALARS else rebuild(one) for key, one in stored.items()}
    name = stored.get(TYPE, "bytes")
    try:
        if BASE64 in stored:
            return base64.b64decode(stored[BASE64])
        if name not in _READERS:
            return _rebuild_object(name, stored[VALUE])
        contents = rebuild(stored[VALUE])
        if _ORDER in stored:
            return in_order([contents[place] for place in stored[_ORDER]], name == "frozenset")
        value = _READERS[name](contents)
        if _ZONE in stored:
            return value.replace(tzinfo=TzInfo(value.utcoffset().total_seconds()))
        return value
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise NotRebuiltError(
            f"its {name} is damaged, or was changed by redaction ({type(error).__name__})"
        ) from None


def _rebuild_object(name: str, contents: Any) -> Any:
    if name in library_values.NAMES and (library := sys.modules.get(name.partition(" ")[0])):
        return library_values.rebuilt(name, library, rebuild(contents))
    kind: Any = find_class(name)
    if kind is None:
        raise NotRebuiltError(f"it holds a {name}, which is not imported. Import it in the test")
    if issubclass(kind, (Enum, *_WRITTEN_AS_TEXT)):
        return kind(rebuild(contents))
    if issubclass(kind, BaseModel):
        return _rebuild_model(kind, contents)
    fields = rebuild(contents)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        _require_fields(name, fields, kind._fields)
        return tuple.__new__(kind, map(fields.get, kind._fields))
    more = fields.pop(_MORE, {})
    instance: Any
    if dataclasses.is_dataclass(kind):
        _require_fields(name, fields, [field.name for field in dataclasses.fields(kind)])
        instance, more = object.__new__(kind), fields | more  # type: ignore[arg-type]
    elif issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        base.update(instance := base.__new__(kind), fields["items"])
    elif issubclass(kind, list):
        list.extend(instance := list.__new__(kind), fields["items"])
    else:
        raise NotRebuiltError(f"{name} is not a dataclass, a model or an enum")
    for field, value in more.items():
        object.__setattr__(instance, field, value)
    return instance


def _require_fields(
    name: str, stored: dict[str, Any], needed: Any, *, exactly: bool = True
) -> None:
    changed = set(needed) - stored.keys()
    if exactly:
        changed |= stored.keys() - set(needed)
    if changed:
        raise NotRebuiltError(f'{name} has changed: see its field "{min(changed)}"')


def _rebuild_model(kind: type[BaseModel], contents: Any) -> BaseModel:
    if "json" in contents:
        return kind.model_validate_json(compact(contents["json"]))
    fields = rebuild(contents["fields"])
    # A library's new optional field must not make every recording stale. A field of yours does.
    is_ours = not is_of_a_library(kind.__module__)
    needed = [name for name, field in kind.model_fields.items() if is_ours or field.is_required()]
    _require_fields(name_of(kind), fields, needed, exactly=False)
    # `model_construct` would take a field's name for another's alias, or for its own argument.
    model, given = kind.__new__(kind), fields.keys() - set(contents.get("unset", ()))
    values: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        if name not in fields:
            fields[name] = field.get_default(call_default_factory=True)
        values[name] = fields.pop(name)
    extra = fields if kind.model_config.get("extra") == "allow" else None
    state = {"__dict__": values, "__pydantic_fields_set__": given, "__pydantic_extra__": extra}
    model.__setstate__(state | {"__pydantic_private__": None})
    if kind.__pydantic_post_init__:
        model.model_post_init(None)
        # That makes the private attributes. What it does to a field is in the stored value already.
        vars(model).update({k: v for k, v in rebuild(contents["fields"]).items() if k in values})
    private = rebuild(contents.get("private", {}))
    for name in kind.__private_attributes__:
        if (key := name.lstrip("_")) in private and not (
            _is_placeholder(private[key]) and getattr(model, name, None)  # It has made its own.
        ):
            setattr(model, name, private[key])
    return model


def without_types(stored: Any) -> Any:
    """A stored value without the names of its types, for matching and for people to read."""
    if isinstance(stored, list):
        return list(map(without_types, stored))
    if not isinstance(stored, dict):
        return stored
    if TYPE not in stored:
        return {key: without_types(inner) for key, inner in stored.items()}
    contents = stored.get(VALUE)
    if isinstance(contents, dict) and contents.keys() <= {"fields", "unset", "private", "json"}:
        contents = contents.get("fields", contents.get("json", contents))
    return without_types(contents)


# Classes.


def name_of(kind: type) -> str:
    """The name under which a class is stored."""
    return f"{kind.__module__}:{kind.__qualname__}"


def _subclasses(base: type) -> Iterator[type]:
    seen, pending = set[int](), [base]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                yield kind


def find_class(name: str, base: type = object) -> type | None:
    """The imported subclass of `base` with this name, or None."""
    module, _, qualified_name = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        # A module's __getattr__ could import something.
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    # It is defined in a function, or is a generic model. The newest counts if there are several.
    named = [
        k for k in _subclasses(base) if k.__qualname__ == qualified_name and name_of(k) == name
    ]
    return named[-1] if named else None


def is_of_a_library(module_name: str) -> bool:
    """Whether an imported module is part of Python or of an installed package."""
    file = str(getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__"))
    return is_installed(file) or module_name.partition(".")[0] in sys.stdlib_module_names
