"""A loopback proxy that passes another process's model calls to our handlers.

It forwards each request with our own client, under the handlers of the code that started it. So
modes, matching, streaming and the file work just as for a call made in this process.
"""

import json
import os
import secrets
import select
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import unquote

import h11
import httpx

from agentic_test.dialects.placeholders import placeholders_for_process
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import proxied
from agentic_test.errors import AgenticTestError, SettingsError
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire import interception, scope
from agentic_test.wire.adapters.httpx import CUT
from agentic_test.wire.client import http_client
from agentic_test.wire.messages import NetworkFault, without_transit_headers

MAX_REQUEST = 2**28
_HOP_HEADERS = ("host", "connection", "keep-alive", "accept-encoding", "expect", "upgrade", "te")
# How long a client may take to hang up on a stream that was abandoned when it was recorded.
_HANG_UP_SECONDS = 5
_CHUNKED_REQUEST_HEAD = b"POST / HTTP/1.1\r\nHost: proxy\r\nTransfer-Encoding: chunked\r\n\r\n"


class _Route(NamedTuple):
    """Where requests are forwarded to, and the handlers that see them."""

    upstream: str
    handlers: scope.Scope


def _upstreams(project: Project, environment: Mapping[str, str]) -> dict[str, str]:
    """For each base URL variable that the command is given, the real URL behind it."""
    providers = {p.name: p for p in known_providers().all if p.base_url_variable}
    urls = {provider.base_url_variable: provider.current_url() for provider in providers.values()}
    own = {name: url for name in urls if (url := environment.get(name)) != os.environ.get(name)}
    urls |= {name: url.rstrip("/") for name, url in own.items() if url and "://" in url}
    for name, url in project.settings.upstreams.items():
        if name not in providers and not name.isupper():
            raise SettingsError(
                f'{project.place("upstreams", name)}: "{name}" is neither a provider nor '
                f"a variable in capitals.{did_you_mean(name, providers)}"
            )
        if provider := providers.get(name):
            urls[provider.base_url_variable] = url.rstrip("/").removesuffix(provider.api_path)
        else:
            urls[name] = url.rstrip("/")
    return urls


class _Forwarder(BaseHTTPRequestHandler):
    """Forwards the requests of one connection."""

    server: "Proxy"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because a URL may hold a key."""

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            if not 0 <= (size := int(self.headers.get("content-length", 0))) <= MAX_REQUEST:
                raise ValueError
            return self.rfile.read(size)
        # http.server does not read chunked bodies, so h11 is given this one to read.
        parser, data = h11.Connection(h11.SERVER), bytearray()
        parser.receive_data(_CHUNKED_REQUEST_HEAD)
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(self.rfile.read1(2**16))
            elif isinstance(event, h11.Data):
                data += event.data
            if len(data) > MAX_REQUEST:
                raise ValueError
        return bytes(data)

    def _refuse(self, status: int, message: str) -> None:
        error = {"type": "agentic_test_error", "message": message}
        data = json.dumps({"type": "error", "error": error, "message": message}).encode()
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def _target(self) -> _Route | None:
        """The request's route, with the whole URL as its `upstream`."""
        prefix = "/".join(self.path.split("/")[:3])
        route = self.server.routes.get(prefix)
        if route is None or ".." in unquote(self.path).split("/"):
            return None
        rest = self.path.removeprefix(prefix)
        if not route.upstream:  # It serves a forked child, whose clients already have their URLs.
            return route._replace(upstream=rest.removeprefix("/"))
        return route._replace(upstream=route.upstream + rest) if rest.startswith("/") else None

    def _serve(self) -> None:
        try:
            target, data = self._target(), self._body()
        except (ValueError, h11.RemoteProtocolError):
            return self._refuse(413, f"The request is malformed or over {MAX_REQUEST} bytes.")
        if target is None:
            return self._refuse(404, "This proxy forwards only to the providers that it was given.")
        dropped = (*_HOP_HEADERS, "content-length", "transfer-encoding")
        # http.server has read the headers as Latin-1, so this gives back the bytes that were sent.
        headers = [
            (name.encode("latin-1"), value.encode("latin-1"))
            for name, value in self.headers.items()
            if name.lower() not in dropped
        ]
        proxied.set(True)
        with self.server.busy(), interception.activated(), scope.using(target.handlers):
            request = http_client().build_request(
                self.command, target.upstream, headers=headers, content=data
            )
            try:
                response = http_client().send(request, stream=True)
            except AgenticTestError as error:  # No SDK retries status 400.
                return self._refuse(400, str(error))
            except (httpx.HTTPError, NetworkFault) as error:
                return self._refuse(
                    502, f"The provider could not be reached: {type(error).__name__}"
                )
            self.close_connection = True  # `_relay` resets this if the whole response gets through.
            with suppress(OSError, httpx.HTTPError, AgenticTestError):
                self._relay(response)
            response.close()

    def _relay(self, response: httpx.Response) -> None:
        self.send_response_only(response.status_code)
        pairs = [
            (k.decode("latin-1").lower(), v.decode("latin-1")) for k, v in response.headers.raw
        ]
        for name, value in without_transit_headers(pairs):
            if name not in _HOP_HEADERS:
                self.send_header(name, value)
        empty = response.status_code in (204, 304)
        if empty:
            self.send_header("content-length", "0")
        else:
            self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in response.iter_bytes():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            wait = _HANG_UP_SECONDS if response.extensions.get(CUT) else 0
            if select.select([self.connection], [], [], wait)[0]:
                return  # The client has hung up: it sends nothing else while it waits.
        if not empty:
            self.wfile.write(b"0\r\n\r\n")
        self.close_connection = False

    do_POST = do_GET = do_PUT = do_PATCH = do_DELETE = _serve


class Proxy(ThreadingHTTPServer):
    """The proxy's server. Each process that is to use it gets routes of its own."""

    request_queue_size = 256

    def __init__(self, project: Project, *, replaying: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self._project, self._replaying = project, replaying
        # By the start of the path.
        self.routes: dict[str, _Route] = {}
        self._in_progress = 0
        self._changed = threading.Condition()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Count a request as in progress during a block."""
        with self._changed:
            self._in_progress += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_progress -= 1
                self._changed.notify_all()

    def drain(self) -> None:
        """Wait for requests in progress. A command may exit just before we see its stream end."""
        with self._changed:
            self._changed.wait_for(lambda: not self._in_progress, timeout=1)

    def handle_error(self, request: Any, client_address: Any) -> None:
        with suppress(ConnectionError):  # The command has exited.
            raise

    def route_to(self, upstream: str, name: str) -> str:
        """A URL that leads to `upstream`, under the handlers of the code that asks for it."""
        # A secret in the path keeps other users of this machine out.
        prefix = f"/{secrets.token_hex(8)}/{name}"
        self.routes[prefix] = _Route(upstream, scope.owners()[0])
        return f"http://127.0.0.1:{self.server_port}{prefix}"

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The variables to change in a process's environment, so that it uses the proxy."""
        upstreams = _upstreams(self._project, environment)
        changed = {name: self.route_to(url, name) for name, url in upstreams.items()}
        for name in ("NO_PROXY", "no_proxy"):
            changed[name] = ",".join(filter(None, (environment.get(name), "127.0.0.1")))
        if self._replaying:  # Real keys are replaced too: a client that ignores us spends nothing.
            others = [name for name in known_providers().token_variables if name in environment]
            changed |= placeholders_for_process([*self._project.settings.placeholder_env, *others])
        return changed


@contextmanager
def running_proxy(project: Project, *, replaying: bool) -> Iterator[Proxy]:
    """Run the proxy during a block."""
    with Proxy(project, replaying=replaying) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True)
        with scope.using(()):
            thread.start()
        try:
            yield proxy
        finally:
            if thread.is_alive():  # It is not in a forked child.
                proxy.drain()
                proxy.shutdown()


@contextmanager
def proxied_environment(project: Project, *, replaying: bool) -> Iterator[dict[str, str]]:
    """Run the proxy during a block. Yields the environment for a command that is to use it."""
    with running_proxy(project, replaying=replaying) as proxy:
        yield os.environ | proxy.variables(os.environ)
