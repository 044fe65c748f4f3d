"""Find out, from the call stack, which library is making a request."""

import sys
from collections.abc import Iterator

# These only carry, retry or trace a request that other code has made.
_HTTP_PACKAGES = (
    *("httpx", "httpx2", "httpcore", "httpcore2", "httpx_aiohttp", "httpx_sse", "urllib3"),
    *("requests", "aiohttp", "anyio", "trio", "websockets", "websocket", "tenacity", "wrapt"),
    *("opentelemetry", "ddtrace", "sentry_sdk"),
)
_SOCKET_MODULES = (
    "socket",
    "ssl",
    "asyncio",
    "contextlib",
    "http.client",
    "anyio",
    "trio",
    "gevent",
)


def is_in(module: str, packages: tuple[str, ...]) -> bool:
    """Whether a module is one of these packages, or is inside one."""
    return any(module == name or module.startswith(f"{name}.") for name in packages)


def _modules_on_stack() -> Iterator[str]:
    """The modules of the calling frames, innermost first, without ours."""
    frame = sys._getframe()  # noqa: SLF001
    while frame.f_back:
        frame = frame.f_back
        module = str(frame.f_globals.get("__name__"))
        if module == "asyncio.events":  # Whoever runs the event loop did not start this task.
            return
        if not is_in(module, ("agentic_test",)):
            yield module


def sending_module(skipping: tuple[str, ...] = ()) -> str:
    """The module that asked an HTTP library for the request that is being made now."""
    for module in _modules_on_stack():
        in_standard_library = module.partition(".")[0] in sys.stdlib_module_names
        if not (in_standard_library or is_in(module, _HTTP_PACKAGES + skipping)):
            return module
    return ""


def is_called_by(packages: tuple[str, ...]) -> bool:
    """Whether code of one of these packages is on the call stack."""
    return any(is_in(module, packages) for module in _modules_on_stack())


def writing_library() -> str:
    """The name of the library that is writing to a socket now, for a message."""
    module = next((m for m in _modules_on_stack() if not is_in(m, _SOCKET_MODULES)), "asyncio")
    if module == "__main__":
        return "a raw socket"
    return module if module == "urllib.request" else module.partition(".")[0]
