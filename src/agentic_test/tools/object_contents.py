"""Read the contents of an argument whose class the codec cannot store."""

import copyreg
import inspect
import io
from contextlib import suppress
from typing import Any

from agentic_test.tools import library_values


def is_a(value: Any, package: str, *names: str) -> bool:
    """Whether a value is of one of these classes of a package, which need not be imported."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == package
        for kind in type(value).__mro__
    )


def _file_contents(file: Any) -> Any:
    if isinstance(file, io.BytesIO | io.StringIO):
        return file.getvalue()
    position = file.tell()
    try:
        return file.read()
    finally:
        file.seek(position)


def _pickled_state(value: Any) -> dict[str, Any]:
    """What pickle would keep of an object. That is Python's general way to ask for its contents."""
    if reduce := copyreg.dispatch_table.get(type(value)):
        parts: Any = reduce(value)
    else:
        parts = value.__reduce_ex__(4)
    if isinstance(parts, str):
        return {"name": parts}
    _, arguments, state, items, pairs = (*parts, None, None, None)[:5]
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        with suppress(TypeError):  # These are its `__dict__` and its slots.
            state = (state[0] or {}) | state[1]
    if not isinstance(state, dict | None):
        state = {"state": state}
    more = {
        "$arguments": [argument for argument in arguments or () if argument is not type(value)],
        "$items": [*(items or ()), *(pairs or ())],
    }
    return (state or {}) | {key: inner for key, inner in more.items() if inner}


def contents_of(value: Any) -> dict[str, Any]:
    """What counts of an object that the codec cannot store. It may raise any exception."""
    if inspect.isfunction(value):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        closure = dict(zip(value.__code__.co_freevars, cells, strict=True))
        return {"name": value.__qualname__, "closure": closure}
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return {"name": value.__name__}
    if isinstance(value, io.IOBase) or is_a(value, "tempfile", "_TemporaryFileWrapper"):
        return {"contents": _file_contents(value)}
    if is_a(value, "email", "Message"):  # Its other attributes depend on the version of Python.
        headers = [{name: str(text)} for name, text in value.items()]
        return {"headers": headers, "payload": value.get_payload()}
    if is_a(value, "pandas", "DataFrame", "Series"):
        return {"data": value.to_dict()}
    if is_a(value, "numpy", "ndarray", "generic") or isinstance(value, memoryview):
        return {"items": value.tolist()}
    if is_a(value, "unittest", "NonCallableMock"):
        return {k: v for k, v in vars(value).items() if k[0] != "_" and k != "method_calls"}
    if names := getattr(type(value), "__struct_fields__", None):
        return {name: getattr(value, name) for name in names}
    if fields := getattr(type(value), "__attrs_attrs__", None):
        return {field.name: getattr(value, field.name) for field in fields}
    return _pickled_state(value)


def request_contents(value: Any) -> dict[str, Any] | None:
    """An HTTP request with its body, which the codec leaves out. None for any other value."""
    if is_a(value, "requests", "PreparedRequest"):
        return {"request": library_values.simplified(value), "body": value.body}
    if is_a(value, "httpx", "Request") or is_a(value, "httpx2", "Request"):
        with suppress(RuntimeError):  # Its body is a stream.
            if value.content:
                return {"request": library_values.simplified(value), "body": value.content}
    return None
