"""`Session`: stands between an MCP client and its transport, and starts that only if it must.

Each request goes to the cassette of the code that sends it. So a session that a fixture opened can
serve many tests, of which some replay and some record.

Only what the server said is recorded. A failure of the transport is an outage, and so is a server
that does not start or that goes away.
"""

import itertools
import math
from collections.abc import AsyncIterator, Callable, Container
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self, cast

import anyio
import anyio.abc
import anyio.lowlevel
from mcp import types
from mcp.shared.message import SessionMessage
from msgspec.structs import replace
from pydantic import TypeAdapter

from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.interactions import Invocation, McpCall, describes_server
from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.failures import REQUEST_STATUSES
from agentic_test.dialects.json_access import Json, obj
from agentic_test.errors import CassetteError
from agentic_test.tools.mcp import messages
from agentic_test.tools.mcp.servers import Server
from agentic_test.wire.bodies import JsonBody, StreamBody
from agentic_test.wire.calls import Call, Handler, unintercepted
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import Request

_MESSAGE: TypeAdapter[Any] = TypeAdapter(types.JSONRPCMessage)
_HANDSHAKE = ("initialize", "notifications/initialized")
_GONE = "an MCP server that did not start or went away"
# A client starts a task for each notification. This lets that run before the next message arrives.
_TURNS_FOR_A_CALLBACK = 5

# A client may keep a server's handshake and lists from one test to the next. A test that then runs
# alone needs them, so each cassette gets a copy. These are the latest, by the server's identity.
_descriptions: dict[str, dict[str, CallRecord]] = {}


class Tape:
    """One cassette's side of the sessions with one server."""

    def __init__(self, recorder: Recorder, server: Server, label: str) -> None:
        self._recorder, self._server, self._label = recorder, server, label
        self.session: Session | None = None
        if not recorder.replay_only or server.secrets:
            recorder.redactor.learn(server.secrets)

    def begin_request(self, message: Json) -> CallRecord:
        """Begin the call for a client's request. Raises if it must be replayed and cannot be."""
        with self._recorder.failing_on_error():
            request = messages.request_of(self._label, message)
            call = self._recorder.begin(request)
        if describes_server(request.name):
            known = _descriptions.setdefault(self._server.identity, {})
            known[repr((request.name, request.body.fields | {"server": ""}))] = call
        return call

    def check_reply(self, asked: Json, reply: Json, *, live: bool) -> None:
        """Match or record the client's reply to a server's request."""
        recorder, request = self._recorder, messages.reply_of(self._label, asked, reply)
        with recorder.failing_on_error():
            call = recorder.begin(request)
            if call.recording is None:
                call.complete(McpCall(request, []))
            if call.recording is None and not live:
                raise CassetteError(
                    f"The client's {request.name} has changed, in the middle of a call that "
                    f"{recorder.name} replays. Record it again: {recorder.wording.record_command()}"
                )

    def note_outage(self) -> None:
        """Lose a call if the latest session broke off. The client may have sent it no request."""
        if self.session and self.session.outage:
            request = messages.request_of(self._label, {"method": "connect"})
            self._recorder.begin(request).progress.lose(self.session.outage)

    def keep_descriptions(self) -> None:
        """Copy into the cassette what is known of the server."""
        for call in list(_descriptions.get(self._server.identity, {}).values()):
            if isinstance(known := call.outcome(), McpCall):
                body = JsonBody(known.request.body.fields | {"server": self._label})
                answer = [
                    message for message in known.messages if message.keys() & {"result", "error"}
                ]
                self._recorder.keep(McpCall(replace(known.request, body=body), answer))


class _Live(NamedTuple):
    """A request that the real server is working on, and what it has sent for it so far."""

    tape: Tape | None
    call: CallRecord | None
    sent: list[Json]
    progress_token: Any = None
    method: str = ""

    def store(self) -> None:
        if self.call:
            self.call.complete(McpCall(cast(Invocation, self.call.request), self.sent))


class _HttpWatcher(Handler):
    """Watches the HTTP requests of one transport.

    The SDK turns a status such as 503, or a broken stream, into a JSON-RPC error. Above the
    transport, that cannot be told from an error that the server sent.
    """

    def __init__(self) -> None:
        # The latest POST of each open request, by its id.
        self._posts: dict[Any, tuple[Request, ResponseCollector]] = {}
        # An answer may also arrive on a stream that the client has opened with GET.
        self._streams: list[ResponseCollector] = []

    def wants(self, request: Request) -> bool:
        return request.method == "POST"

    def handle(self, call: Call) -> None:
        message = call.request.body.fields
        if call.request.method == "GET":
            self._streams.append(call.watch())
        elif "method" in message and "id" in message:
            self._posts[message["id"]] = call.request, call.watch()

    def outage(self, id: Any, answer: Json) -> str | None:
        """The outage in which a request ended, or None. `answer` is empty if it got none."""
        if id not in self._posts:
            return None
        request, post = self._posts.pop(id)
        if "result" in answer:
            return None
        if post.status and post.status >= 300:
            # Here 404 says that the session has expired, or that there is no server at this URL.
            needs_server = request.body.fields["method"] == "initialize"
            is_gone = post.status == 404 and (needs_server or "mcp-session-id" in request.headers)
            if is_gone or post.status not in REQUEST_STATUSES:
                return f"status {post.status}"
            return None
        if not answer:
            return post.error or None
        if any(_holds_error(source, answer["error"]) for source in (post, *self._streams)):
            return None
        return post.error or "an error of the MCP transport"


def _holds_error(collector: ResponseCollector, error: Json) -> bool:
    if (response := collector.response) is None:
        return False
    sent = [obj(response.body.fields, "error")]
    if isinstance(response.body, StreamBody):
        sent = [obj(event, "data", "error") for event in response.body.events]
    return any(all(one.get(key) == error[key] for key in ("code", "message")) for one in sent)


def _as_json(message: SessionMessage) -> Json:
    return dict(message.message.model_dump(by_alias=True, mode="json", exclude_unset=True))


class Session:
    """It is the stream that the client writes to. `incoming` is the one that the client reads."""

    is_recorded = True

    def __init__(
        self,
        open_transport: Callable[[], AbstractAsyncContextManager[Any]],
        find_tape: Callable[[], Tape | None],
        tasks: anyio.abc.TaskGroup,
    ) -> None:
        self._open_transport, self._find_tape, self._tasks = open_transport, find_tape, tasks
        self._to_client, self.incoming = anyio.create_memory_object_stream[Any](math.inf)
        # The real transport's streams, once it has been started.
        self.transport: Any = None
        # Why the real transport could not be started or has ended, if it did so by itself.
        self.outage: str | None = None
        self._http = _HttpWatcher()
        self._has_greeted = False
        self._failed_probe: _Live | None = None
        self._connecting, self._closing = anyio.Lock(), anyio.Event()
        self._ids = (f"agentic-test-{number}" for number in itertools.count())
        self._replayed_handshake: list[SessionMessage] = []
        self._hidden_answers: dict[str, anyio.Event] = {}
        self._live: dict[Any, _Live] = {}
        self._last_live: _Live | None = None
        # For each request of the server: its tape, the request, and what to replay after the reply.
        self._asked: dict[Any, tuple[Tape | None, Json, Callable[[], Any] | None]] = {}

    def id(self) -> str | None:
        """The id that an HTTP server has given to the session, for SDKs before version 2."""
        return self.transport[2]() if self.transport else None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def aclose(self) -> None:
        """End the session."""
        self.close()

    def close(self) -> None:
        """End the session. A request that is still open is stored as unanswered."""
        self._closing.set()
        self._to_client.close()
        for id in list(self._live):
            self._complete(id)

    async def send(self, outgoing: SessionMessage) -> None:
        """Take a message from the client."""
        if self._closing.is_set():
            raise anyio.ClosedResourceError
        message = _as_json(outgoing)
        if "method" not in message:
            await self._reply(outgoing, message)
        elif "id" in message:
            await self._request(outgoing, message)
        elif self.transport:
            await self._forward(outgoing)
        elif message["method"] in _HANDSHAKE:
            self._replayed_handshake.append(outgoing)

    async def _request(self, outgoing: SessionMessage, message: Json) -> None:
        is_ping = message["method"] == "ping"  # How many there are depends on time.
        if is_ping and not self.transport:
            return await self._replay(None, [{"result": {}}], message)
        tape = None if is_ping else self._find_tape()
        call = tape.begin_request(message) if tape else None
        if call and isinstance(call.recording, McpCall):
            if message["method"] in _HANDSHAKE and not self.transport:
                self._replayed_handshake.append(outgoing)
            stored = call.recording.messages
            if len(stored) == 1 and "method" not in stored[0]:
                await self._replay(tape, stored, message)
            else:
                self._tasks.start_soon(self._replay, tape, stored, message)
            return None
        token = message.get("params", {}).get("_meta", {}).get("progressToken")
        try:
            await self.connect()
        except Exception as error:
            if call:
                call.progress.fail(error)
            raise
        self._live[message["id"]] = _Live(tape, call, [], token, message["method"])
        return await self._forward(outgoing)

    async def _reply(self, outgoing: SessionMessage, message: Json) -> None:
        tape, asked, go_on = self._asked.pop(message.get("id"), (None, {}, None))
        if tape:
            with suppress(CassetteError):  # The cassette has it, and nobody here could catch it.
                tape.check_reply(asked, message, live=go_on is None)
        if go_on:
            self._tasks.start_soon(go_on)
        elif self.transport:
            await self._forward(outgoing)

    async def _replay(self, tape: Tape | None, stored: list[Json], request: Json) -> None:
        for number, item in enumerate(stored):
            if item.get("closed"):  # Only an old recording holds a server that went away.
                return self._to_client.close()
            if message := messages.to_send(item, request, next(self._ids)):
                self._deliver(SessionMessage(_MESSAGE.validate_python(message)))
                if item.get("asks"):
                    rest = stored[number + 1 :]
                    self._asked[message["id"]] = (
                        tape,
                        item,
                        partial(self._replay, tape, rest, request),
                    )
                    break
                if "method" in item:
                    for _ in range(_TURNS_FOR_A_CALLBACK):
                        await anyio.lowlevel.checkpoint()
        return None

    def _deliver(self, item: Any) -> None:
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._to_client.send_nowait(item)

    async def _forward(self, outgoing: SessionMessage) -> None:
        with unintercepted(self._http):
            await self.transport[1].send(outgoing)

    async def connect(self) -> None:
        """Start the real transport, and repeat to it the handshake that was replayed."""
        async with self._connecting:
            if self.transport:
                return
            self.transport = await self._tasks.start(self._run_transport)
            for outgoing in self._replayed_handshake:
                message, answered = _as_json(outgoing), anyio.Event()
                if "id" in message:
                    message["id"] = next(self._ids)
                    self._hidden_answers[message["id"]] = answered
                await self._forward(
                    SessionMessage(_MESSAGE.validate_python(message), outgoing.metadata)
                )
                if "id" in message and not self.outage:
                    await answered.wait()

    async def _run_transport(self, *, task_status: anyio.abc.TaskStatus[Any]) -> None:
        try:
            with unintercepted(self._http):
                async with self._open_transport() as streams, anyio.create_task_group() as reading:
                    reading.start_soon(self._read, streams[0])
                    task_status.started(streams)
                    await self._closing.wait()
                    reading.cancel_scope.cancel()
        except Exception as error:
            self._break_off(type(error).__name__)
            raise

    def _break_off(self, reason: str) -> None:
        if not self._closing.is_set():
            self.outage = self.outage or reason
        for live in self._live.values():
            if live.call:
                live.call.progress.lose(reason)

    async def _read(self, stream: Any) -> None:
        with suppress(anyio.ClosedResourceError):
            async for item in stream:
                if isinstance(item, Exception) or not self._note(item):
                    self._deliver(item)
        self._break_off(_GONE)
        for answered in self._hidden_answers.values():
            answered.set()
        self._to_client.close()

    def _note(self, incoming: SessionMessage) -> bool:
        """Add a server's message to the request that caused it. True if it is only for us."""
        message = _as_json(incoming)
        if "method" in message:
            if message["method"] != "ping" and (live := self._cause_of(message)):
                live.sent.append(stored := messages.to_store(message))
                if "id" in message:
                    self._asked[message["id"]] = live.tape, stored, None
        elif answered := self._hidden_answers.pop(message.get("id", ""), None):
            answered.set()
            return True
        elif live := self._live.get(message.get("id")):
            live.sent.append(messages.to_store(message))
            self._complete(message["id"], message)
        return False

    def _cause_of(self, message: Json) -> _Live | None:
        """The request that it names, or else the latest one, since most messages name none."""
        about = messages.related_id(message)
        if about is not None:
            named = (live for id, live in self._live.items() if about in (id, live.progress_token))
            return next(named, None)
        return next(reversed(self._live.values()), self._last_live)

    def _complete(self, id: Any, answer: Json | None = None) -> None:
        live, answer = self._live.pop(id), answer or {}
        outage = self._http.outage(id, answer)
        if live.method in messages.HANDSHAKES and "result" in answer:
            self._has_greeted = True
            if self._failed_probe:  # The server is up, and that is how it takes a newer handshake.
                self._failed_probe.store()
        elif live.method in messages.HANDSHAKES and not (answer or self._has_greeted):
            outage = outage or _GONE
        if live.call is None:
            return
        self._last_live = live
        if outage:
            live.call.progress.lose(outage)
            if live.method == messages.PROBE:
                self._failed_probe = live
        elif live.call.progress.ending is None:
            live.store()

    def end_calls_of(self, tape_calls: Container[CallRecord]) -> None:
        """Store as unanswered the open requests of a cassette that is closing."""
        for id, live in list(self._live.items()):
            if live.call in tape_calls:
                self._complete(id)
                self._live[id] = _Live(None, None, [])


@asynccontextmanager
async def open_session(
    open_transport: Callable[[], AbstractAsyncContextManager[Any]],
    find_tape: Callable[[], Tape | None],
) -> AsyncIterator[Session]:
    """A session that ends with the block."""
    try:
        async with anyio.create_task_group() as tasks:
            session = Session(open_transport, find_tape, tasks)
            try:
                yield session
            finally:
                session.close()
                session.incoming.close()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]  # Our task group must not add a layer around it.
    else:
        return
    raise error
