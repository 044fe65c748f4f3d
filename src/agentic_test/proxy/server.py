"""A loopback proxy, through which another process's model calls meet our handlers.

It sends each request on with our own client, under the handlers of whoever started it. So modes,
matching, streaming and the file are those of a call made in this process.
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

import httpx

from agentic_test.cassette.placeholders import placeholders_for
from agentic_test.dialects.providers import PROVIDERS, Provider
from agentic_test.dialects.routing import proxied
from agentic_test.errors import AgenticTestError, SettingsError
from agentic_test.settings import Project
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire import scope
from agentic_test.wire.adapters.httpx import CUT
from agentic_test.wire.client import http_client
from agentic_test.wire.messages import NetworkFault, without_transit

MAX_REQUEST = 2**28
_HOP_HEADERS = ("host", "connection", "keep-alive", "accept-encoding", "expect", "upgrade", "te")
# How long a client may take to hang up on a stream that was abandoned when it was recorded.
_HANG_UP_SECONDS = 5
# Credentials that a client would prefer to a placeholder key.
_OTHER_CREDENTIALS = ("ANTHROPIC_AUTH_TOKEN", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK")


def _providers() -> dict[str, Provider]:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    url = f"https://bedrock-runtime.{region}.amazonaws.com"
    bedrock = Provider("bedrock-converse", url, "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", ())
    cohere = Provider("cohere", "https://api.cohere.com", "CO_API_URL", ())
    named = {name: provider for name, provider in PROVIDERS.items() if name != "gemini"}
    return named | {"bedrock": bedrock, "cohere": cohere}


def _upstreams(project: Project) -> dict[str, str]:
    """For each variable that the command is given, the URL that it stands for."""
    providers = _providers()
    urls = {provider.base_variable: provider.current_url() for provider in providers.values()}
    for name, url in project.settings.upstreams.items():
        if name not in providers and not name.isupper():
            raise SettingsError(
                f'{project.place("upstreams", name)}: "{name}" is no provider, nor a variable '
                f"in capitals.{did_you_mean(name, providers)}"
            )
        urls[providers[name].base_variable if name in providers else name] = url.rstrip("/")
    return urls


class _Forwarder(BaseHTTPRequestHandler):
    server: "_Server"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        """URLs may hold keys."""

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            if not 0 <= (size := int(self.headers.get("content-length", 0))) <= MAX_REQUEST:
                raise ValueError
            return self.rfile.read(size)
        data = bytearray()
        while size := int(self.rfile.readline(99).partition(b";")[0], 16):
            if not 0 < size <= MAX_REQUEST - len(data):
                raise ValueError
            data += self.rfile.read(size + 2)[:size]
        self.rfile.readline(99)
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
        except ValueError:
            return self._refuse(413, f"The request is malformed or over {MAX_REQUEST} bytes.")
        if url is None:
            return self._refuse(404, "This proxy forwards only to the providers that it was given.")
        dropped = (*_HOP_HEADERS, "content-length", "transfer-encoding")
        headers = [(k, v) for k, v in self.headers.items() if k.lower() not in dropped]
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
            self.close_connection = True  # Unless the answer gets through whole.
            with suppress(OSError, httpx.HTTPError, AgenticTestError):
                self._relay(response)
            response.close()

    def _relay(self, response: httpx.Response) -> None:
        self.send_response_only(response.status_code)
        for name, value in without_transit(response.headers.multi_items()):
            if name not in _HOP_HEADERS:
                self.send_header(name, value)
        empty = response.status_code in (204, 304)
        self.send_header(*(("content-length", "0") if empty else ("transfer-encoding", "chunked")))
        self.end_headers()
        for chunk in response.iter_bytes():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            wait = _HANG_UP_SECONDS if response.extensions.get(CUT) else 0
            if select.select([self.connection], [], [], wait)[0]:
                return  # A client that is waiting for its answer sends nothing but its goodbye.
        self.wfile.write(b"" if empty else b"0\r\n\r\n")
        self.close_connection = False

    do_POST = do_GET = do_PUT = do_PATCH = do_DELETE = _serve


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, routes: Mapping[str, str]) -> None:
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.routes, self.handlers = routes, scope.inherited()
        self._under_way = 0
        self._changed = threading.Condition()

    @contextmanager
    def busy(self) -> Iterator[None]:
        with self._changed:
            self._under_way += 1
        try:
            yield
        finally:
            with self._changed:
                self._under_way -= 1
                self._changed.notify_all()

    def drain(self) -> None:
        """The command may exit on its last event, a moment before we have seen the stream end."""
        with self._changed:
            self._changed.wait_for(lambda: not self._under_way, timeout=1)

    def handle_error(self, request: Any, client_address: Any) -> None:
        with suppress(ConnectionError):  # The command has exited.
            raise


@contextmanager
def proxied_environment(project: Project, *, replaying: bool) -> Iterator[dict[str, str]]:
    """The environment for a command whose model calls are to pass through the active handlers."""
    # Other users of the machine cannot guess the way in.
    secret = secrets.token_hex(8)
    upstreams = _upstreams(project)
    server = _Server({f"/{secret}/{variable}": url for variable, url in upstreams.items()})
    base = f"http://127.0.0.1:{server.server_port}/{secret}"
    environment = os.environ | {variable: f"{base}/{variable}" for variable in upstreams}
    for name in ("NO_PROXY", "no_proxy"):
        environment[name] = ",".join(filter(None, (environment.get(name), "127.0.0.1")))
    if replaying:  # Real keys are replaced too: a client that ignores the proxy spends nothing.
        others = [name for name in _OTHER_CREDENTIALS if name in environment]
        environment |= placeholders_for([*project.settings.placeholder_env, *others])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield environment
    finally:
        server.drain()
        server.shutdown()
        server.server_close()
