"""The values of other libraries that tools often return, or that their exceptions hold.

The name of a stored value starts with the module that rebuilds it.
"""

import io
import re
from contextlib import closing, suppress
from typing import Any

_HTTPX = ("httpx", "httpx2")
NAMES = (
    *("numpy", "sqlite3", "yarl", "multidict", "http.client", "requests", "requests request"),
    "pydantic_core",
    *(f"{package}{kind}" for package in _HTTPX for kind in ("", " request", " url", " headers")),
)
# Credentials, and the headers that describe one transfer.
_UNSTORED_HEADER = re.compile(
    r"cookie|authoriz|(auth|key|token|secret|jwt|session|password)$|^(date|connection|keep-alive)$"
    r"|^(content|transfer)-(encoding|length)$",
    re.I,
)


def _headers(headers: Any) -> dict[str, str]:
    return {str(k): str(v) for k, v in headers.items() if not _UNSTORED_HEADER.search(k)}


def _url(url: Any) -> str:
    return re.sub(r"^(\w+://)[^/?#]*@", r"\1", str(url))


def _httpx_response(response: Any) -> list[Any]:
    content, request = b"", None
    with suppress(RuntimeError):  # It was streamed.
        content = response.content
    with suppress(RuntimeError):  # One that was made by hand has no request.
        request = response.request
    return [response.status_code, _headers(response.headers), content, request]


def _requests_response(response: Any) -> dict[str, Any]:
    content = b""
    with suppress(RuntimeError, OSError):  # It was streamed, or has been closed.
        content = response.content or b""
    names = ("status_code", "reason", "encoding", "request")
    return {name: getattr(response, name) for name in names} | {
        "url": _url(response.url),
        "headers": _headers(response.headers),
        "content": content,
    }


def simplified(value: Any) -> tuple[str, Any] | None:
    """The name under which the value is stored, and its contents. None for any other type."""
    package = type(value).__module__.partition(".")[0]
    match package, type(value).__name__:
        case "numpy", _ if hasattr(value, "dtype") and value.dtype.kind in "biufU":
            return "numpy", {"dtype": str(value.dtype), "items": value.tolist()}
        case "sqlite3", "Row":
            return "sqlite3", [{name: value[n]} for n, name in enumerate(value.keys())]
        case "httpx" | "httpx2", "Request":
            return f"{package} request", [value.method, _url(value.url)]
        case "httpx" | "httpx2", "Response" if value.is_stream_consumed or value.is_closed:
            return package, _httpx_response(value)
        case "httpx" | "httpx2", "URL":
            return f"{package} url", _url(value)
        case "httpx" | "httpx2", "Headers":
            return f"{package} headers", _headers(value)
        case "requests", "PreparedRequest":
            return "requests request", [value.method, _url(value.url)]
        case "requests", "Response":
            return "requests", _requests_response(value)
        case "pydantic_core", "ArgsKwargs":  # The input in an error of `validate_call`.
            return "pydantic_core", [list(value.args), value.kwargs]
        case "yarl", "URL":
            return "yarl", _url(value)
        case "multidict", "CIMultiDict" | "CIMultiDictProxy":
            return "multidict", _headers(value)
        case ("http", "HTTPMessage"):
            return "http.client", _headers(value)
    return None


def rebuilt(name: str, library: Any, contents: Any) -> Any:
    """The value of which `simplified` gave this name and these contents."""
    match name.split():
        case ["numpy"]:
            return library.array(contents["items"], contents["dtype"])[()]
        case ["sqlite3"]:  # A row takes its names from a cursor, so an empty database makes one.
            pairs = [pair for column in contents for pair in column.items()]
            columns = ", ".join('0 AS "{}"'.format(key.replace('"', '""')) for key, _ in pairs)
            with closing(library.Connection(":memory:")) as database:
                cursor = database.execute(f"SELECT {columns}")
                return library.Row(cursor, tuple(value for _, value in pairs))
        case ["requests", "request"]:
            request = library.PreparedRequest()
            request.method, request.url = contents
            request.prepare_headers({})
            return request
        case ["requests"]:
            response = library.Response()
            response.headers.update(contents.pop("headers"))
            response.raw = io.BytesIO(contents.pop("content"))
            vars(response).update(contents)
            return response
        case ["pydantic_core"]:
            return library.ArgsKwargs(tuple(contents[0]), contents[1])
        case ["multidict"]:
            return library.CIMultiDictProxy(library.CIMultiDict(contents))
        case ["http.client"]:
            message = library.HTTPMessage()
            for header, value in contents.items():
                message[header] = value
            return message
        case ["yarl"] | [_, "url"]:
            return library.URL(contents)
        case [_, "headers"]:
            return library.Headers(contents)
        case [_, "request"]:
            return library.Request(*contents)
    status, headers, content, *rest = contents
    if isinstance(headers, str):  # An older recording has only this header.
        headers = {"content-type": headers}
    headers = {header: value.encode() for header, value in headers.items()}
    request = next(iter(rest), None)
    return library.Response(status, headers=headers, content=content, request=request)
