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
from typing import Any
from urllib.parse import unquote

import h11
import httpx

from agentic_test.cassette.placeholders import placeholders_for_process
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import proxied
from agentic_test.errors import AgenticTestError, SettingsError
from agentic_test.settings import Project
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire import scope
from agentic_test.wire.adapters.httpx import CUT
from agentic_test.wire.client import http_client
from agentic_test.wire.messages import NetworkFault, without_transit_headers

MAX_REQUEST = 2**28
_HOP_HEADERS = ("host", "connection", "keep-alive", "accept-encoding", "expect", "upgrade", "te")
# How long a client may take to hang up on a stream that was abandoned when it was recorded.
_HANG_UP_SECONDS = 5
_CHUNKED_REQUEST_HEAD = b"POST / HTTP/1.1\r\nHost: proxy\r\nTransfer-Encoding: chunked\r\n\r\n"


def _upstreams(project: Project) -> dict[str, str]:
    """For each base URL variable that the command is given, the real URL behind it."""
    providers = {p.name: p for p in known_providers().all if p.base_url_variable}
    urls = {provider.base_url_variable: provider.current_url() for provider in providers.values()}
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

    server: "_Server"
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

    def _url(self) -> str | None:
        for prefix, upstream in self.server.routes.items():
            if self.path.startswith(f"{prefix}/") and ".." not in unquote(self.path).split("/"):
                return upstream + self.path.removeprefix(prefix)
        return None

    def _serve(self) -> None:
        try:
            url, data = self._url(), self._body()
        except (ValueError, h11.RemoteProtocolError):
            return self._refuse(413, f"The request is malformed or over {MAX_REQUEST} bytes.")
        if url is None:
            return self._refuse(404, "This proxy forwards only to the providers that it was given.")
        dropped = (*_HOP_HEADERS, "content-length", "transfer-encoding")
        # http.server has read the headers as Latin-1, so this gives back the bytes that were sent.
        headers = [
            (name.encode("latin-1"), value.encode("latin-1"))
            for name, value in self.headers.items()
            if name.lower() not in dropped
        ]
        proxied.set(True)
        with self.server.busy(), scope.using(self.server.handlers):
            request = http_client().build_request(self.command, url, headers=headers, content=data)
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
        self.send_header(*(("content-length", "0") if empty else ("transfer-encoding", "chunked")))
        self.end_headers()
        for chunk in response.iter_bytes():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            wait = _HANG_UP_SECONDS if response.extensions.get(CUT) else 0
            if select.select([self.connection], [], [], wait)[0]:
                return  # The client has hung up: it sends nothing else while it waits.
        self.wfile.write(b"" if empty else b"0\r\n\r\n")
        self.close_connection = False

    do_POST = do_GET = do_PUT = do_PATCH = do_DELETE = _serve


class _Server(ThreadingHTTPServer):
    """`routes` maps the start of a path to the URL that it is forwarded to."""

    request_queue_size = 256

    def __init__(self, routes: Mapping[str, str]) -> None:
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.routes, self.handlers = routes, scope.inherited()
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


@contextmanager
def proxied_environment(project: Project, *, replaying: bool) -> Iterator[dict[str, str]]:
    """Run the proxy during a block. Yields the environment for a command that is to use it."""
    # A secret in the path keeps other users of this machine out.
    secret = secrets.token_hex(8)
    upstreams = _upstreams(project)
    server = _Server({f"/{secret}/{variable}": url for variable, url in upstreams.items()})
    base = f"http://127.0.0.1:{server.server_port}/{secret}"
    environment = os.environ | {variable: f"{base}/{variable}" for variable in upstreams}
    for name in ("NO_PROXY", "no_proxy"):
        environment[name] = ",".join(filter(None, (environment.get(name), "127.0.0.1")))
    if replaying:  # Real keys are replaced too: a client that ignores the proxy spends nothing.
        others = [name for name in known_providers().token_variables if name in environment]
        environment |= placeholders_for_process([*project.settings.placeholder_env, *others])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield environment
    finally:
        server.drain()
        server.shutdown()
        server.server_close()
