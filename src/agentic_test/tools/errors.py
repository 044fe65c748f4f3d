"""Store the exception that a tool raised, and make an equal one in replay."""

import io
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any
from urllib.error import HTTPError

from pydantic_core import PydanticCustomError, ValidationError

from agentic_test.redaction.credentials import REDACTED
from agentic_test.tools.connections import is_connection, is_settings
from agentic_test.tools.typed_values import (
    TYPE,
    VALUE,
    NotRebuiltError,
    UnstorableError,
    find_class,
    is_of_a_library,
    name_of,
    private_fields,
    rebuild,
    store,
)

# The stored type of an exception that another one holds.
_EXCEPTION = "exception"
# What urllib's error is made from, besides its body. Its other attributes wrap an open socket.
_HTTP_ERROR_FIELDS = ("filename", "code", "msg", "hdrs")
# How many errors deep a chain of causes is kept.
_MAX_CAUSES = 4


def _store_or_describe(value: Any) -> Any:
    with suppress(UnstorableError, RecursionError):
        return store(value)
    return str(value)


def _slots(kind: type) -> dict[str, Any]:
    """The attributes that are kept outside `__dict__`, such as `errno` or those in `__slots__`."""
    return {
        name: member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
        and not name.startswith("__")
        and base is not BaseExceptionGroup
        and (base, name) != (AttributeError, "obj")  # Python sets it, only to suggest a name.
    }


def _read_body(error: HTTPError) -> bytes:
    """Read the body of urllib's error, and leave it there for the caller to read."""
    body = b""
    with suppress(Exception):  # It has none, or the tool has closed it.
        body = error.fp.read()
    for name in [name for name, value in vars(error).items() if hasattr(value, "__wrapped__")]:
        del vars(error)[name]  # It keeps the methods of its file.
    HTTPError.__init__(error, error.filename, error.code, error.msg, error.hdrs, io.BytesIO(body))
    return body


def _attributes(error: Exception) -> dict[str, Any]:
    if isinstance(error, HTTPError):
        body = _read_body(error)
        wrapper = ("file", "name", "delete", "_closer")
        kept = {name: value for name, value in vars(error).items() if name not in wrapper}
        return kept | {"filename": error.filename, "fp": body}
    attributes = dict(vars(error))
    for name, slot in _slots(type(error)).items():
        with suppress(AttributeError):
            value = slot.__get__(error)
            if value is not None or slot.__objclass__.__module__ != "builtins":
                attributes[name] = value
    return attributes


def _store_part(value: Any, depth: int) -> Any:
    """An argument or an attribute, which may hold further exceptions."""
    if isinstance(value, Exception):
        if depth >= _MAX_CAUSES:
            return str(value)
        return {TYPE: _EXCEPTION, VALUE: store_error(value, depth + 1)}
    if type(value) is list:
        return [_store_part(item, depth) for item in value]
    return store(value)


def _rebuild_part(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(_rebuild_part, stored))
    if isinstance(stored, dict) and stored.get(TYPE) == _EXCEPTION:
        return rebuild_error(stored[VALUE])
    return rebuild(stored)


def _stored_attributes(error: Exception, depth: int) -> dict[str, Any]:
    stored = {}
    for name, value in _attributes(error).items():
        if is_connection(value.__class__) or is_settings(value.__class__):
            continue
        try:
            stored[name] = _store_part(value, depth)
        except (UnstorableError, RecursionError):
            # A library's bookkeeping, and the errors that led to its error, are not for callers.
            is_internal = name.startswith("_") or depth > 0
            if not (is_internal and is_of_a_library(type(error).__module__)):
                raise _lost(error, value, f"the attribute {name}") from None
    return stored


def _stored_argument(error: Exception, value: Any, depth: int) -> Any:
    with suppress(UnstorableError, RecursionError):
        return _store_part(value, depth)
    if is_connection(value.__class__) or is_of_a_library(type(value).__module__):
        return str(value)
    raise _lost(error, value, "the arguments")


def _lost(error: Exception, value: Any, place: str) -> UnstorableError:
    return UnstorableError(
        f"{type(value).__name__}, in {place} of the {type(error).__name__} that it raised"
    )


def _message(error: Exception) -> str:
    """Its text. A model that is printed in it shows even the fields that it excludes."""
    message = str(error)
    for name, value in private_fields([error.args, vars(error)]):
        message = message.replace(f"{name}={value!r}", f"{name}={REDACTED!r}")
    return message


def store_error(error: Exception, depth: int = 0) -> dict[str, Any]:
    """An exception as JSON: its classes, message, arguments and attributes.

    Connections are left out. Raises UnstorableError if anything else would be lost.
    """
    bases = [kind for kind in type(error).__mro__[1:] if issubclass(kind, Exception)][:-1]
    contents: dict[str, Any] = {
        "message": _message(error),
        "args": [_stored_argument(error, value, depth) for value in error.args],
        "attributes": _stored_attributes(error, depth),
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
    with suppress(NotRebuiltError):
        if isinstance(rebuild_error(stored), type(error)):
            return stored
    raise UnstorableError(type(error).__name__)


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


def _instance(kind: Any, contents: dict[str, Any], attributes: dict[str, Any]) -> Exception:
    args = tuple(_rebuild_part(contents.get("args", [])))
    if kind is ValidationError:
        return _validation_error(args[0], rebuild(contents["errors"]))
    if issubclass(kind, ExceptionGroup):
        args = args[0], list(map(rebuild_error, contents["errors"]))
        error: Exception = ExceptionGroup.__new__(kind, *args)
    else:
        error = kind.__new__(kind)
    error.args = args
    if isinstance(error, HTTPError):
        url, code, message, headers = map(attributes.get, _HTTP_ERROR_FIELDS)
        body = io.BytesIO(attributes.get("fp") or b"")
        HTTPError.__init__(error, url, code, message, headers, body)  # type: ignore[arg-type]
        attributes = {name: value for name, value in attributes.items() if name != "fp"}
    slots = _slots(kind)
    for name, value in attributes.items():
        if name in slots:
            with suppress(AttributeError):  # It cannot be set, and follows from the arguments.
                slots[name].__set__(error, value)
        else:
            vars(error)[name] = value
    return error


def _rebuilt_attributes(name: str, contents: dict[str, Any]) -> dict[str, Any]:
    attributes = {}
    for attribute, value in contents.get("attributes", {}).items():
        try:
            attributes[attribute] = _rebuild_part(value)
        except NotRebuiltError:
            # Code that has not imported the error's class does not know of its attributes.
            kind = find_class(name, Exception)
            if kind and not is_of_a_library(kind.__module__):
                raise
    return attributes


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
    attributes = _rebuilt_attributes(name, contents)
    for candidate in (name, *(base[TYPE] for base in contents.get("bases", ()))):
        if kind := find_class(candidate, Exception):
            with suppress(Exception):  # The class's own methods may fail on what is missing.
                error = _instance(kind, contents, attributes)
                # pydantic's error can have no subclass, and its class matters more than its words.
                if candidate == name and (kind is ValidationError or str(error) == message):
                    return error
            with suppress(Exception):
                return _instance(
                    type(short_name.rpartition(".")[2], (kind,), members), contents, attributes
                )
    stand_in: Exception = type(short_name.rpartition(".")[2], (Exception,), members)(message)
    vars(stand_in).update(attributes)
    return stand_in
