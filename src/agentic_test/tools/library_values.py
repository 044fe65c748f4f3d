"""The results of other libraries that tools often return, as simpler values and back.

A library is used only if it is already imported.
"""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

_HTTP_LIBRARIES = ("httpx", "httpx2")


def simplified(value: Any) -> tuple[str, Any] | None:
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


def _array(numpy: Any, contents: Any) -> Any:
    return numpy.array(contents["items"], contents["dtype"])[()]


def _row(sqlite3: Any, columns: Any) -> Any:
    """A row takes its names from a cursor, so an empty database in memory makes one."""
    pairs = [pair for column in columns for pair in column.items()]
    names = ", ".join('0 AS "{}"'.format(name.replace('"', '""')) for name, _ in pairs)
    with closing(sqlite3.Connection(":memory:")) as database:
        return sqlite3.Row(database.execute(f"SELECT {names}"), tuple(v for _, v in pairs))


def _request(library: Any, contents: Any) -> Any:
    return library.Request(*contents)


def _response(library: Any, contents: Any) -> Any:
    status, content_type, content, *request = contents
    headers = {"content-type": content_type}
    return library.Response(
        status, headers=headers, content=content, request=next(iter(request), None)
    )


_READERS: dict[str, Callable[[Any, Any], Any]] = {
    "numpy": _array,
    "sqlite3": _row,
    **dict.fromkeys(_HTTP_LIBRARIES, _response),
    **{f"{library} request": _request for library in _HTTP_LIBRARIES},
}


def reader_for(name: str) -> Callable[[Any], Any] | None:
    """The function that makes such a value from its contents, if its library is imported."""
    library = sys.modules.get(name.partition(" ")[0])
    if name not in _READERS or library is None:
        return None
    return lambda contents: _READERS[name](library, contents)
