"""Watch what is written to sockets, to catch the calls that no other adapter sees.

We cannot answer such a call, so the handlers only refuse or report it. The first plaintext that a
connection writes decides whether it speaks HTTP or SMTP. If not, it is never looked at again.
"""

import re
import socket
from contextlib import suppress
from types import ModuleType
from typing import Any, Literal
from weakref import WeakKeyDictionary

from agentic_test.patching import CallPatch, Original, Patch, Patcher
from agentic_test.wire import scope
from agentic_test.wire.callers import writing_library
from agentic_test.wire.calls import Call, is_sending, network_check
from agentic_test.wire.messages import Request, bracketed, lowercase_headers
from agentic_test.wire.patch_table import real_class

_REQUEST_LINE = rb"(GET|POST|PUT|PATCH|DELETE|HEAD|OPTIONS|CONNECT|PRI) (\S+) HTTP/\d\.\d\r?\n"
_START_OF_REQUEST_LINE = rb"[A-Z]{1,7}( \S*( [HTP/\d.]*\r?)?)?"
_SMTP_COMMAND = rb"(?i)(EHLO|HELO|LHLO) \S+\r\n|MAIL FROM:"
_MAX_HEAD = 2**16
_MAX_BODY = 2**26
# A WebSocket frame from this opcode up only closes or pings.
_FIRST_CONTROL_OPCODE = 8

# The name that each address was last looked up under, because `allow_hosts` lists names.
_names: dict[str, str] = {}


def _host_name(host: object) -> str:
    if isinstance(host, bytes):
        return host.decode()
    return str(host or "localhost")


def _offer_connection(host: str, protocol: Literal["SMTP", "TCP"]) -> None:
    request = Request("CONNECT", f"{protocol.lower()}://{bracketed(host)}", {})
    request.protocol, request.unrecordable = protocol, writing_library()
    if call := scope.start_call(request):
        call.dispatch()


def _peer(connection: Any) -> str:
    """The host that a connection goes to, for a request that does not name one."""
    if name := getattr(connection, "server_hostname", None):
        return str(name)
    with suppress(AttributeError, OSError):
        if isinstance(address := connection.getpeername(), tuple):
            return _names.get(address[0], str(address[0]))
    return "localhost"


def _is_unix_socket(connection: Any) -> bool:
    return getattr(getattr(connection, "family", None), "name", "") == "AF_UNIX"


class _HttpWatcher:
    """Reads the requests that one connection writes, and offers each to the handlers."""

    def __init__(self) -> None:
        self._parser: Any = None
        self._call: Call | None = None
        self._body = bytearray()
        self._websocket: Request | None = None
        self._last_scope: scope.Scope = ()

    def see(self, connection: Any, data: memoryview) -> None:
        """Look at one write before it is sent. Raises if a handler refuses the request."""
        if self._websocket:
            self._see_frame(self._websocket, data)
            return
        import h11

        if line := re.match(_REQUEST_LINE, data):
            self._parser, self._call = h11.Connection(h11.SERVER, _MAX_HEAD), None
            self._body.clear()
        if self._parser is None:
            return
        self._parser.receive_data(bytes(data))
        try:
            while self._parser and (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._begin(connection, event.method, event.target, event.headers)
                elif isinstance(event, h11.Data) and len(self._body) < _MAX_BODY:
                    self._body += event.data
                else:
                    self._offer()
        except h11.RemoteProtocolError:  # It is not strictly HTTP/1.1, so judge what we have.
            if line and not self._call:
                self._begin(connection, line[1], line[2], [])
            self._offer()

    def _begin(self, connection: Any, method: bytes, target: bytes, pairs: Any) -> None:
        headers, path = lowercase_headers(pairs), target.decode("latin-1")
        host = "localhost" if _is_unix_socket(connection) else headers.get("host")
        if method == b"CONNECT":  # It asks a proxy for a tunnel to the target.
            url = f"http://{path}"
        elif path.startswith(("/", "*")):
            url = f"http://{host or bracketed(_peer(connection))}{path.lstrip('*')}"
        else:
            url = path
        try:
            request = Request(method.decode(), url, headers)
        except ValueError:
            request = Request(method.decode(), f"http://{bracketed(_peer(connection))}", headers)
        request.unrecordable = writing_library()
        if method == b"PRI":
            request.protocol = "HTTP/2"
        self._call = scope.start_call(request)
        if request.is_websocket:
            self._websocket, self._last_scope = request, scope.inherited()
        if not (self._call and self._call.needs_body):
            self._offer()

    def _offer(self) -> None:
        call, self._call, self._parser = self._call, None, None
        if call:
            call.request.data = bytes(self._body)
            call.dispatch()

    def _see_frame(self, handshake: Request, data: memoryview) -> None:
        """A WebSocket that was opened earlier is offered again to each block that uses it."""
        if data[0] & 0x0F < _FIRST_CONTROL_OPCODE and scope.inherited() != self._last_scope:
            if call := scope.start_call(handshake):
                call.dispatch()
            self._last_scope = scope.inherited()


class _SmtpWatcher:
    """Offers each greeting and each mail, because a connection may serve several blocks."""

    def see(self, connection: Any, data: memoryview) -> None:
        """Look at one write before it is sent. Raises if a handler refuses it."""
        if re.match(_SMTP_COMMAND, data):
            _offer_connection(_peer(connection), "SMTP")


# None stands for a connection that is not watched: it speaks neither, or an adapter owns it.
_watchers: WeakKeyDictionary[Any, _HttpWatcher | _SmtpWatcher | None] = WeakKeyDictionary()
# What a connection has written, while that is too little to tell.
_first_bytes: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()


def _check_network(connection: Any = None) -> None:
    # An event loop wakes itself through a Unix socket.
    if (check := network_check.get()) and not _is_unix_socket(connection):
        check()


def _connect(connect: Original, connection: Any, address: Any) -> Any:
    _check_network(connection)
    return connect(connection, address)


def _getaddrinfo(getaddrinfo: Original, host: Any, *args: Any, **kwargs: Any) -> Any:
    _check_network()  # Without a network, a call gets no further than this.
    found = getaddrinfo(host, *args, **kwargs)
    _names.update((address[0], _host_name(host)) for *_, address in found)
    return found


async def _loop_getaddrinfo(getaddrinfo: Original, *args: Any, **kwargs: Any) -> Any:
    _check_network()  # The look-up itself runs in a thread that lacks this context.
    return await getaddrinfo(*args, **kwargs)


def _smtp_connect(
    connect: Original,
    client: Any,
    host: str = "localhost",
    port: int = 0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    name = _host_name(host)
    if not port and name.count(":") == 1:
        name = name.partition(":")[0]
    _offer_connection(name, "SMTP")
    return connect(client, host, port, *args, **kwargs)


def _see_first_bytes(connection: Any, view: memoryview) -> None:
    earlier = _first_bytes.pop(connection, b"")
    start = earlier + view[:_MAX_HEAD]
    if not is_sending.get() and re.match(_REQUEST_LINE, start):
        watcher = _watchers[connection] = _HttpWatcher()
        watcher.see(connection, memoryview(earlier + view) if earlier else view)
    elif re.match(_SMTP_COMMAND, start):
        _watchers[connection] = mail = _SmtpWatcher()
        mail.see(connection, memoryview(start))
    elif len(start) < _MAX_HEAD and re.fullmatch(_START_OF_REQUEST_LINE, start):
        _first_bytes[connection] = start
    else:
        _watchers[connection] = None


def _see(connection: Any, data: Any) -> None:
    _check_network(connection)
    if _watchers.get(connection, True) is None:
        return
    try:
        view = memoryview(data).cast("B")
    except TypeError:  # The socket itself will say what is wrong with it.
        return
    with view:
        if view and connection not in _watchers:
            _see_first_bytes(connection, view)
        elif view and (watcher := _watchers[connection]):
            watcher.see(connection, view)


def _write(write: Original, connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    _see(connection, data)
    return write(connection, data, *args, **kwargs)


def _sendmsg(sendmsg: Original, connection: Any, buffers: Any, *args: Any) -> Any:
    _check_network(connection)
    if _watchers.get(connection, True) is not None:
        for data in (buffers := list(buffers)):
            _see(connection, data)
    return sendmsg(connection, buffers, *args)


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `socket`, or for a module of the standard library that builds on it."""
    if module.__name__ == "smtplib":
        return [CallPatch(kind, "connect", _smtp_connect) for kind in real_class("smtplib", "SMTP")]
    if module.__name__ == "asyncio.base_events":
        return [CallPatch(module.BaseEventLoop, "getaddrinfo", _loop_getaddrinfo)]
    if module.__name__ == "ssl":  # It sees the plaintext of an encrypted socket.
        return [
            CallPatch(module.SSLSocket, "send", _write),
            CallPatch(module.SSLSocket, "write", _write),
            CallPatch(module.SSLObject, "write", _write),
        ]
    functions = {"send": _write, "sendall": _write, "sendmsg": _sendmsg, "connect": _connect}
    return [
        CallPatch(module, "getaddrinfo", _getaddrinfo),
        *(
            CallPatch(module.socket, name, function, in_subclass=True)
            for name, function in functions.items()
            if hasattr(module.socket, name)
        ),
    ]


# With `block_network = "all"`, every new TCP connection is offered to the handlers too.


def _any_getaddrinfo(getaddrinfo: Original, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
    if port:  # Without a port it is only a question about a name.
        _offer_connection(_host_name(host), "TCP")
    return getaddrinfo(host, port, *args, **kwargs)


def _any_connect(connect: Original, connection: socket.socket, address: Any) -> Any:
    if isinstance(address, tuple) and connection.type == socket.SOCK_STREAM:
        name = _host_name(address[0])
        _offer_connection(_names.get(name, name), "TCP")
    return connect(connection, address)


CONNECTION_WATCHER = Patcher(
    CallPatch(socket, "getaddrinfo", _any_getaddrinfo),
    CallPatch(socket.socket, "connect", _any_connect, in_subclass=True),
    CallPatch(socket.socket, "connect_ex", _any_connect, in_subclass=True),
)
