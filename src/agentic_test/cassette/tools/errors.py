"""Store the exception that a tool raised, and make an equal one in replay."""

from contextlib import suppress
from typing import Any

from agentic_test.cassette.tools.classes import find_class, name_of
from agentic_test.cassette.tools.typed_values import (
    TYPE,
    VALUE,
    NotRebuiltError,
    UnstorableError,
    rebuild,
    store,
)

# OSError keeps these outside its __dict__.
_OS_ERROR_FIELDS = ("errno", "strerror", "filename")


def _store_or_describe(value: Any) -> Any:
    with suppress(UnstorableError, RecursionError):
        return store(value)
    return str(value)


def store_error(error: Exception) -> dict[str, Any]:
    """An exception as JSON: its classes, message, arguments and storable attributes."""
    attributes = dict(vars(error))
    if isinstance(error, OSError):
        attributes |= {
            n: getattr(error, n) for n in _OS_ERROR_FIELDS if getattr(error, n) is not None
        }
    kept = {}
    for name, value in attributes.items():
        with suppress(UnstorableError, RecursionError):
            kept[name] = store(value)
    bases = [kind for kind in type(error).__mro__[1:] if issubclass(kind, Exception)][:-1]
    contents = {
        "message": str(error),
        "args": list(map(_store_or_describe, error.args)),
        "attributes": kept,
        "bases": [{TYPE: name_of(base)} for base in bases],
    }
    return {
        TYPE: name_of(type(error)),
        VALUE: {key: value for key, value in contents.items() if value},
    }


def _instance(kind: Any, contents: dict[str, Any]) -> Exception:
    error: Exception = kind.__new__(kind)
    error.args = tuple(rebuild(contents.get("args", [])))
    for name, value in contents.get("attributes", {}).items():
        with suppress(NotRebuiltError):
            (setattr if name in _OS_ERROR_FIELDS and isinstance(error, OSError) else _put)(
                error, name, rebuild(value)
            )
    return error


def _put(error: Exception, name: str, value: Any) -> None:
    vars(error)[name] = value


def rebuild_error(stored: dict[str, Any]) -> Exception:
    """An exception of the stored class, with the same message.

    If that class is not imported, or its message needs what was not stored, it is a stand-in with
    the same name, derived from the nearest class that will do.
    """
    name, contents = stored[TYPE], stored.get(VALUE, {})
    message = contents.get("message", "")
    module, _, short_name = name.partition(":")
    members = {"__module__": module, "__str__": lambda _: message}
    for candidate in (name, *(base[TYPE] for base in contents.get("bases", ()))):
        if kind := find_class(candidate, Exception):
            with suppress(Exception):  # The class's own methods may fail on what is missing.
                if candidate == name and str(error := _instance(kind, contents)) == message:
                    return error
            with suppress(Exception):
                return _instance(type(short_name.rpartition(".")[2], (kind,), members), contents)
    stand_in: Exception = type(short_name.rpartition(".")[2], (Exception,), members)(message)
    return stand_in
