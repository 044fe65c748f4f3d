"""A real HTTP server on loopback, and a scripted model to put behind it."""

import json
import selectors
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentic_test.dialects.conversation import Reply, ToolRequest, Usage
from agentic_test.dialects.routing import route_of
from agentic_test.wire.bodies import StreamBody
from agentic_test.wire.messages import Request, lowercase_headers


@dataclass
class Raw:
    """`body` is bytes, or an iterable of chunks that are sent as they come."""

    body: object = b""
    content_type: str = "application/json"
    status: int = 200
    headers: dict = field(default_factory=dict)


def as_json(value, status=200, **headers):
    return Raw(json.dumps(value).encode(), status=status, headers=headers)


def ask(name, id="call_1", **arguments):
    return ToolRequest(id, name, arguments)


def in_dialect(request, said):
    """`said` is text, an Ask, a list of them, or a whole Reply."""
    route = route_of(request)
    if not isinstance(said, Reply):
        asks = (
            ()
            if isinstance(said, str)
            else (said,)
            if isinstance(said, ToolRequest)
            else tuple(said)
        )
        model = route.model or request.body.fields.get("model", "")
        said = Reply("" if asks else said, asks, Usage(10, 5), model=model, id="reply_1")
    response = route.dialect.write(said, route.operation, request.body.fields)
    data = response.body.to_bytes()
    return Raw(
        [data] if isinstance(response.body, StreamBody) else data, response.headers["content-type"]
    )


def messages_of(request):
    return route_of(request).dialect.messages(request.body.fields)


def echo(request):
    if request.parts.path.endswith("/embeddings"):
        item = {"object": "embedding", "index": 0, "embedding": [0.25, 0.5]}
        return as_json({"object": "list", "model": "m", "data": [item]})
    return f"You said: {messages_of(request)[-1].text}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def _body(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)

    def do_POST(self):
        url = self.server.url + self.path
        request = Request(self.command, url, lowercase_headers(self.headers.items()), self._body())
        self.server.requests.append(request)
        answer = self.server.answer(request)
        raw = answer if isinstance(answer, Raw) else in_dialect(request, answer)
        self.send_response(raw.status)
        whole = isinstance(raw.body, bytes)
        framing = {"content-length": len(raw.body)} if whole else {"transfer-encoding": "chunked"}
        for name, value in {"content-type": raw.content_type, **framing, **raw.headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if whole:
            self.wfile.write(raw.body)
            return
        for chunk in raw.body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_DELETE = do_PUT = do_POST

    def log_message(self, *_):
        pass


class Loopback(ThreadingHTTPServer):
    """`answer(request)` returns a Raw, or anything that `in_dialect` takes."""

    request_queue_size = 512

    def __init__(self, answer=echo):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests, self.connections = answer, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._stopped, self._stop = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        """`serve_forever` polls, so each test would wait for it to notice the end."""
        with selectors.DefaultSelector() as selector, self._stopped:
            selector.register(self, selectors.EVENT_READ)
            selector.register(self._stopped, selectors.EVENT_READ)
            while [key.fileobj for key, _ in selector.select()] == [self]:
                self._handle_request_noblock()

    def handle_error(self, request, client_address):
        with suppress(ConnectionError):  # Tests hang up, and break streams, on purpose.
            raise

    def stop(self):
        with suppress(OSError), self._stop:  # A test may have stopped it already.
            self._stop.shutdown(socket.SHUT_WR)
        self._thread.join()
        self.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.stop()
