"""The one codec between Python values and JSON, for tools and for `cassette_function`.

A result is stored with its types, as docs/formats.md describes: what JSON cannot hold becomes
`{"$type": name, "$value": contents}`. An argument is only matched, and so loses its types.

A file must never make us import anything or run a constructor. So a class is looked for among those
that are imported, and an object is rebuilt from its fields.
"""

import base64
import dataclasses
import inspect
import ipaddress
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import closing, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel, SecretStr

from agentic_test.redaction.credentials import REDACTED
from agentic_test.redaction.lazy import LazyRedactor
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
    (SecretStr, "secret", lambda _: REDACTED, SecretStr),
    (tuple, "tuple", list, tuple),
    (deque, "deque", list, deque),
    (set, "set", lambda items: sorted(items, key=repr), set),
    (frozenset, "frozenset", lambda items: sorted(items, key=repr), frozenset),
    (OrderedDict, "ordered dict", dict, OrderedDict),
    (Counter, "counter", dict, Counter),
    (dict, "pairs", lambda value: list(map(list, value.items())), dict),
)
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool)}
_READERS: dict[str, Callable[[Any], Any]] = {
    **{name: read for _, name, _, read in _SIMPLE},
    "bytes": str.encode,
    "defaultdict": lambda pair: defaultdict(_FACTORIES[pair[0]], pair[1]),
}
# These are made from their text.
_WRITTEN_AS_TEXT = (AnyUrl, ipaddress.IPv4Address, ipaddress.IPv6Address)
CONTAINERS = (list, dict, set, tuple, BaseModel)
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
        fields = {f.name: store(getattr(value, f.name)) for f in dataclasses.fields(value)}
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
    for base_class, name, write, _ in _SIMPLE:
        if isinstance(value, base_class):
            return _typed(name, store(write(value)))
    if simple := _library_value(value):
        return _typed(simple[0], store(simple[1]))
    raise UnstorableError(name_of(kind).removeprefix("builtins:").replace(":", "."))


def storable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an object's further attributes that can be stored. A lock or a client cannot."""
    kept = {}
    for name, value in attributes.items():
        with suppress(UnstorableError, RecursionError):
            kept[name] = store(value)
    return kept


def _other_attributes(value: Any, fields: Container[str]) -> dict[str, Any]:
    others = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in fields}
    return {_MORE: kept} if (kept := storable(others)) else {}


def _hidden(value: Any) -> Any:
    """What may be stored of a value that its model keeps to itself, since it may be a secret."""
    if isinstance(value, str):
        return value and REDACTED
    if type(value) in (list, dict, set, tuple):
        return type(value)()
    return value if isinstance(value, int | float) else None


def _model_fields(model: BaseModel) -> dict[str, Any]:
    try:
        declared = type(model).model_fields
        excluded = {name for name, field in declared.items() if field.exclude}
        fields = {
            name: store(_hidden(value) if name in excluded else value) for name, value in model
        }
    except UnstorableError:  # It may have a field that only pydantic can write.
        with suppress(ValueError):
            written = model.model_dump(mode="json", by_alias=True, round_trip=True)
            if type(model).model_validate_json(compact(written)) == model:
                return {"json": written}
        raise
    private = {
        name.lstrip("_"): _hidden(value)
        for name, value in (model.__pydantic_private__ or {}).items()
        if isinstance(value, str | int | float | None)  # The model makes the others anew.
    }
    more = {"unset": sorted(fields.keys() - model.model_fields_set), "private": storable(private)}
    return {"fields": fields} | {key: value for key, value in more.items() if value}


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
    if name in _LIBRARY_VALUES and (library := sys.modules.get(name.partition(" ")[0])):
        return _rebuild_library_value(name, library, rebuild(contents))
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
    private = rebuild(contents.get("private", {}))
    for name in kind.__private_attributes__:
        if (key := name.lstrip("_")) in private and not (
            private[key] == REDACTED and getattr(model, name, None)  # It has made its own.
        ):
            setattr(model, name, private[key])
    return model


def store_checked(value: Any, redactor: LazyRedactor) -> Any:
    """Like `store`, but it also raises if replay could not rebuild the value."""
    try:
        stored = store(value)
        if not _is_json(value):
            rebuild(stored)
            # The stored form may part a credential from the name that gives it away.
            redactor().result(Untyped().convert(value))
    except NotRebuiltError:
        raise UnstorableError(type(value).__name__) from None
    except RecursionError:
        raise UnstorableError("value that is nested too deeply") from None
    return stored


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(inner) for key, inner in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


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


def _given_fields(model: BaseModel) -> Iterator[tuple[str, Any]]:
    """The fields, without those that got a fresh default such as an id or the time."""
    for name, value in model:
        field = type(model).model_fields.get(name)
        is_fresh = field and field.default_factory and name not in model.model_fields_set
        if not is_fresh or isinstance(value, CONTAINERS):
            yield name, value


def _only_holds_data(value: Any) -> bool:
    """Whether an object of an ordinary class is a value. A connection has methods and no `==`."""
    kind = type(value)
    if callable(value) or inspect.ismodule(value) or not getattr(value, "__dict__", None):
        return False
    methods = (n for n in dir(kind) if not n.startswith("_") and callable(getattr(kind, n, None)))
    return "__eq__" in vars(kind) or not any(methods)


class Untyped:
    """Turns values into JSON as a model would have written them, for matching.

    A live object, such as a connection, becomes the name of its type. With `exact`, it raises
    UnstorableError instead, and a pydantic model counts with all that pydantic writes of it.
    """

    def __init__(self, *, exact: bool = False) -> None:
        self._exact = exact
        self.met_live_object = False

    def convert(self, value: Any) -> Any:
        """One value as JSON."""
        if isinstance(value, BaseModel) and self._exact:
            return value.model_dump(mode="json", by_alias=True, round_trip=True)
        if isinstance(value, BaseModel):
            value = dict(_given_fields(value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {self._key(key): self.convert(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.convert, value))
        try:
            return without_types(store(value))
        except UnstorableError:
            if self._exact:
                raise
            if _only_holds_data(value):
                return self.convert(vars(value))
        self.met_live_object = True
        return f"<{type(value).__name__}>"

    def _key(self, key: Any) -> str:
        return key if type(key) is str else str(self.convert(key))


# The results of other libraries that tools often return.

_HTTP_LIBRARIES = ("httpx", "httpx2")
_LIBRARY_VALUES = ("numpy", "sqlite3", *_HTTP_LIBRARIES, "httpx request", "httpx2 request")


def _library_value(value: Any) -> tuple[str, Any] | None:
    """The name under which the value is stored, and its contents. None for any other type."""
    package, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if package == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufU":
        return "numpy", {"dtype": str(value.dtype), "items": value.tolist()}
    if package == "sqlite3" and kind == "Row":
        return "sqlite3", [{name: value[n]} for n, name in enumerate(value.keys())]
    if package in _HTTP_LIBRARIES and kind == "Request":
        return f"{package} request", [value.method, str(value.url.copy_with(userinfo=b""))]
    if package in _HTTP_LIBRARIES and kind == "Response" and value.is_stream_consumed:
        contents = [value.status_code, value.headers.get("content-type", ""), value.content]
        with suppress(RuntimeError):  # One that was made by hand has no request.
            contents.append(value.request)
        return package, contents
    return None


def _rebuild_library_value(name: str, library: Any, contents: Any) -> Any:
    if name == "numpy":
        return library.array(contents["items"], contents["dtype"])[()]
    if name == "sqlite3":  # A row takes its names from a cursor, so an empty database makes one.
        pairs = [pair for column in contents for pair in column.items()]
        columns = ", ".join('0 AS "{}"'.format(key.replace('"', '""')) for key, _ in pairs)
        with closing(library.Connection(":memory:")) as database:
            return library.Row(database.execute(f"SELECT {columns}"), tuple(v for _, v in pairs))
    if name.endswith(" request"):
        return library.Request(*contents)
    status, content_type, content, *rest = contents
    headers, request = {"content-type": content_type}, next(iter(rest), None)
    return library.Response(status, headers=headers, content=content, request=request)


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
    return "site-packages" in file or module_name.partition(".")[0] in sys.stdlib_module_names
