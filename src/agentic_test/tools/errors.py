"""Store the exception that a tool raised, and make an equal one in replay."""

from contextlib import suppress
from typing import Any

from pydantic_core import PydanticCustomError, ValidationError

from agentic_test.tools.typed_values import (
    TYPE,
    VALUE,
    NotRebuiltError,
    UnstorableError,
    find_class,
    name_of,
    rebuild,
    storable,
    store,
)

# OSError keeps these outside its __dict__.
_OS_ERROR_FIELDS = ("errno", "strerror", "filename")
# How many errors deep a chain of causes is kept.
_MAX_CAUSES = 4


def _store_or_describe(value: Any) -> Any:
    with suppress(UnstorableError, RecursionError):
        return store(value)
    return str(value)


def store_error(error: Exception, depth: int = 0) -> dict[str, Any]:
    """An exception as JSON: its classes, message, arguments and storable attributes."""
    attributes = dict(vars(error))
    if isinstance(error, OSError):
        attributes |= {
            n: getattr(error, n) for n in _OS_ERROR_FIELDS if getattr(error, n) is not None
        }
    bases = [kind for kind in type(error).__mro__[1:] if issubclass(kind, Exception)][:-1]
    contents: dict[str, Any] = {
        "message": str(error),
        "args": list(map(_store_or_describe, error.args)),
        "attributes": storable(attributes),
        "bases": [{TYPE: name_of(base)} for base in bases],
    }
    if isinstance(error.__cause__, Exception) and depth < _MAX_CAUSES:
        contents["cause"] = store_error(error.__cause__, depth + 1)
    if isinstance(error, ExceptionGroup):
        contents["args"] = [error.message]
        contents["errors"] = [store_error(inner, depth + 1) for inner in error.exceptions]
    if isinstance(error, ValidationError):
        contents["args"], contents["errors"] = [error.title], list(map(_problem, error.errors()))
    return {
        TYPE: name_of(type(error)),
        VALUE: {key: value for key, value in contents.items() if value},
    }


def store_checked_error(error: Exception) -> dict[str, Any]:
    """Like `store_error`, but it raises UnstorableError if replay could not raise an equal one."""
    stored = store_error(error)
    if not isinstance(rebuild_error(stored), type(error)):
        raise UnstorableError(type(error).__name__)
    return stored


def _problem(details: Any) -> dict[str, Any]:
    """One entry of a pydantic error."""
    context = {name: _store_or_describe(value) for name, value in details.get("ctx", {}).items()}
    stored = {name: _store_or_describe(details[name]) for name in ("type", "loc", "msg", "input")}
    if context:
        stored["ctx"] = context
    return stored


def _validation_error(title: str, problems: list[Any]) -> ValidationError:
    for problem in problems:
        if problem["type"] in ("value_error", "assertion_error") and "ctx" in problem:
            problem["ctx"]["error"] = ValueError(problem["ctx"]["error"])
        try:
            ValidationError.from_exception_data(title, [problem])
        except (KeyError, TypeError):  # Its type is the application's own.
            problem["type"] = PydanticCustomError(problem["type"], problem["msg"])
    return ValidationError.from_exception_data(title, problems)


def _instance(kind: Any, contents: dict[str, Any]) -> Exception:
    args = tuple(rebuild(contents.get("args", [])))
    if kind is ValidationError:
        return _validation_error(args[0], rebuild(contents["errors"]))
    if issubclass(kind, ExceptionGroup):
        args = args[0], list(map(rebuild_error, contents["errors"]))
        error: Exception = ExceptionGroup.__new__(kind, *args)
    else:
        error = kind.__new__(kind)
    error.args = args
    for name, value in contents.get("attributes", {}).items():
        with suppress(NotRebuiltError):
            if name in _OS_ERROR_FIELDS and isinstance(error, OSError):
                setattr(error, name, rebuild(value))
            else:
                vars(error)[name] = rebuild(value)
    return error


def rebuild_error(stored: dict[str, Any]) -> Exception:
    """An exception of the stored class, with the same message.

    If that class is not imported, or its message needs what was not stored, it is a stand-in with
    the same name, derived from the nearest class that will do.
    """
    contents = stored.get(VALUE, {})
    error = _without_cause(stored[TYPE], contents)
    if "cause" in contents:
        error.__cause__ = rebuild_error(contents["cause"])
    return error


def _without_cause(name: str, contents: dict[str, Any]) -> Exception:
    message = contents.get("message", "")
    module, _, short_name = name.partition(":")
    members = {"__module__": module, "__str__": lambda _: message}
    for candidate in (name, *(base[TYPE] for base in contents.get("bases", ()))):
        if kind := find_class(candidate, Exception):
            with suppress(Exception):  # The class's own methods may fail on what is missing.
                error = _instance(kind, contents)
                # pydantic's error can have no subclass, and its class matters more than its words.
                if candidate == name and (kind is ValidationError or str(error) == message):
                    return error
            with suppress(Exception):
                return _instance(type(short_name.rpartition(".")[2], (kind,), members), contents)
    stand_in: Exception = type(short_name.rpartition(".")[2], (Exception,), members)(message)
    return stand_in
