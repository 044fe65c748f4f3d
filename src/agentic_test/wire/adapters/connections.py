"""Offer every new TCP connection to the handlers, for the setting `block_network = "all"`."""

import socket
from collections.abc import Callable
from typing import Any

from agentic_test.patching import AttributePatch, Patcher
from agentic_test.wire import scope
from agentic_test.wire.callers import writing_library
from agentic_test.wire.messages import Request

# The name that each address was looked up under, because `allow_hosts` lists names.
_names: dict[str, str] = {}


def _offer(host: object) -> None:
    name = host.decode() if isinstance(host, bytes) else str(host or "localhost")
    name = _names.get(name, name)
    request = Request("CONNECT", f"tcp://[{name}]" if ":" in name else f"tcp://{name}", {})
    request.protocol, request.unrecordable = "TCP", writing_library()
    if call := scope.start_call(request):
        call.dispatch()


def _wrap_getaddrinfo(getaddrinfo: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        if port:  # Without a port it is only a question about a name.
            _offer(host)
        found = getaddrinfo(host, port, *args, **kwargs)
        name = host.decode() if isinstance(host, bytes) else host
        _names.update((address[0], name) for *_, address in found if name and name != address[0])
        return found

    return wrapper


def _wrap_connect(connect: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(connection: socket.socket, address: Any) -> Any:
        if isinstance(address, tuple) and connection.type == socket.SOCK_STREAM:
            _offer(address[0])
        return connect(connection, address)

    return wrapper


CONNECTION_WATCHER = Patcher(
    AttributePatch(socket, "getaddrinfo", _wrap_getaddrinfo),
    AttributePatch(socket.socket, "connect", _wrap_connect, in_subclass=True),
    AttributePatch(socket.socket, "connect_ex", _wrap_connect, in_subclass=True),
)
