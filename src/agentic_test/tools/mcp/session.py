"""`Session`: stands between an MCP client and its transport, and starts that only if it must.

Each request goes to the cassette of the code that sends it. So a session that a fixture opened can
serve many tests, of which some replay and some record.

What the server said is recorded, and so is a call that ended because the client gave up or the
server's process died. A failure of an HTTP transport is an outage, and so is a server that does not
start.
"""

import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Container
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, cast

import anyio
import anyio.abc
import anyio.lowlevel
from mcp import types
from mcp.shared.message import SessionMessage
from pydantic import TypeAdapter

from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.interactions import Invocation, McpCall, describes_server
from agentic_test.dialects.failures import REQUEST_STATUSES
from agentic_test.dialects.json_access import Json, obj
from agentic_test.errors import CassetteError
from agentic_test.tools.mcp import messages
from agentic_test.tools.mcp.tape import Tape
from agentic_test.trace.plain import copied
from agentic_test.wire.bodies import StreamBody
from agentic_test.wire.calls import Call, Handler, unintercepted
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import Request

_MESSAGE: TypeAdapter[Any] = TypeAdapter(types.JSONRPCMessage)
_HANDSHAKE = ("initialize", "notifications/initialized")
_LISTEN = "subscriptions/listen"  # It stays open for as long as the client likes.
_GONE = "an MCP server that did not start or went away"
# A client starts a task for each notification. This lets that run before the next message arrives.
_TURNS_FOR_A_CALLBACK = 5
# In replay: the seconds that a client may take, beyond what it took live, to reach an ending.
_PATIENCE = 5.0


@dataclass
class _Live:
    """A request that the real server is working on, and what it has sent for it so far."""

    tape: Tape | None = None
    call: CallRecord | None = None
    progress_token: Any = None
    method: str = ""
    # How many requests the client had sent, with this one.
    number: int = 0
    sent: list[Json] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)

    def note_given_up(self) -> None:
        """End it without an answer, also if one has arrived too late for the client."""
        self.sent[:] = [message for message in self.sent if "method" in message]
        self.sent.append(messages.given_up(math.ceil(time.monotonic() - self.started)))

    def store(self) -> None:
        if self.call:
            self.call.complete(McpCall(cast(Invocation, self.call.request), self.sent))


class _Replayed(NamedTuple):
    """A request that a recording answers."""

    message: Json
    tape: Tape | None = None
    call: CallRecord | None = None
    number: int = 0


class _Question(NamedTuple):
    """A request of the server. `go_on` replays what follows the client's reply."""

    tape: Tape
    about: Json
    asked: Json
    go_on: Callable[[], Any] | None = None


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


async def _let_callbacks_run() -> None:
    for _ in range(_TURNS_FOR_A_CALLBACK):
        await anyio.lowlevel.checkpoint()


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
        *,
        is_process: bool,
    ) -> None:
        self._open_transport, self._find_tape, self._tasks = open_transport, find_tape, tasks
        self._to_client, self.incoming = anyio.create_memory_object_stream[Any](math.inf)
        # The real transport's streams, once it has been started.
        self.transport: Any = None
        # Why the real transport could not be started or has ended, if it did so by itself.
        self.outage: str | None = None
        self._http = _HttpWatcher()
        self._is_process = is_process
        self._has_greeted = self._has_answered = self._has_ended = False
        # How many pings the client has sent, and how many requests that are not descriptions.
        self._pings = self._requests = 0
        self._failed_probe: _Live | None = None
        self._connecting, self._closing = anyio.Lock(), anyio.Event()
        self._ids = (f"agentic-test-{number}" for number in itertools.count())
        self._replayed_handshake: list[SessionMessage] = []
        self._hidden_answers: dict[str, anyio.Event] = {}
        self._live: dict[Any, _Live] = {}
        self._last_live: _Live | None = None
        self._answered: dict[Any, _Live] = {}
        self._questions: dict[Any, _Question] = {}
        # The replayed requests that the client has yet to give up.
        self._unanswered: dict[Any, anyio.Event] = {}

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
        for event in (*self._hidden_answers.values(), *self._unanswered.values()):
            event.set()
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
        else:
            if message["method"] == messages.CANCELLED:
                self._give_up(obj(message, "params").get("requestId"))
            if self.transport:
                await self._forward(outgoing)
            elif message["method"] in _HANDSHAKE:
                self._replayed_handshake.append(outgoing)

    def _give_up(self, id: Any) -> None:
        """The client has timed out or was cancelled, and will not see an answer that comes now."""
        if id in self._unanswered:
            self._unanswered.pop(id).set()
        elif id in self._answered:
            self._answered.pop(id).note_given_up()
        elif id in self._live and self._live[id].method not in messages.HANDSHAKES:
            self._complete(id)

    def _tape_for_ping(self, ping: Json) -> Tape | None:
        """How many pings there are depends on time, so only one that met a death is recorded."""
        with suppress(CassetteError):
            tape = self._find_tape() if self._is_process else None
            if tape and (self._has_died or tape.has_ping(ping)):
                return tape
        return None

    @property
    def _has_died(self) -> bool:
        return self._has_ended and self._is_process and self._has_answered

    async def _request(self, outgoing: SessionMessage, message: Json) -> None:
        method = message["method"]
        if method == "ping":
            self._pings += 1
            message["params"] = {"number": self._pings}
            tape = self._tape_for_ping(message)
            if not (tape or self.transport):
                return await self._replay(_Replayed(message), [{"result": {}}])
        else:
            self._requests += not describes_server(method)
            tape = self._find_tape()
            if tape and tape.passes_on(message):
                tape = None
        call = tape.begin_request(message) if tape else None
        if call and isinstance(call.recording, McpCall):
            if method in _HANDSHAKE and not self.transport:
                self._replayed_handshake.append(outgoing)
            stored = copied(call.recording.messages)  # The client may edit what it gets.
            replayed = _Replayed(message, tape, call, self._requests)
            if any(messages.GAVE_UP in obj(item, "params") for item in stored):
                self._unanswered[message["id"]] = anyio.Event()
            if len(stored) == 1 and stored[0].keys() <= {"result", "error"}:
                await self._replay(replayed, stored)
            else:
                self._tasks.start_soon(self._replay, replayed, stored)
            return None
        token = message.get("params", {}).get("_meta", {}).get("progressToken")
        live = _Live(tape, call, token, method, self._requests)
        try:
            await self.connect()
        except Exception as error:
            if call:
                call.progress.fail(error)
            raise
        self._live[message["id"]] = live
        if self._has_ended:
            return self._end_open_calls()
        return await self._forward(outgoing)

    async def _reply(self, outgoing: SessionMessage, message: Json) -> None:
        question = self._questions.pop(message.get("id"), None)
        if question:
            with suppress(CassetteError):  # The cassette has it, and nobody here could catch it.
                is_live = question.go_on is None
                question.tape.check_reply(question.about, question.asked, message, live=is_live)
        if question and question.go_on:
            self._tasks.start_soon(question.go_on)
        elif self.transport:
            await self._forward(outgoing)

    async def _replay(self, replayed: _Replayed, stored: list[Json]) -> None:
        request, tape, call, _ = replayed
        for number, item in enumerate(stored):
            params = obj(item, "params")
            if item.get("closed"):
                return await self._die(replayed.number + params.get(messages.LATER_REQUESTS, 0))
            if tape and messages.GAVE_UP in params:
                return await self._wait_for_giving_up(tape, request, params[messages.GAVE_UP])
            if message := messages.to_send(item, request, next(self._ids)):
                self._deliver(SessionMessage(_MESSAGE.validate_python(message)))
                if tape and call and item.get("asks"):
                    go_on = partial(self._replay, replayed, stored[number + 1 :])
                    question = _Question(tape, tape.question_of(call), item, go_on)
                    self._questions[message["id"]] = question
                    break
                if "method" in item:
                    await _let_callbacks_run()
        return None

    async def _die(self, requests: int) -> None:
        """Replay the server's death, once the client has sent all that it had sent by then."""
        with anyio.move_on_after(_PATIENCE):
            while self._requests < requests and not self._closing.is_set():
                await anyio.sleep(0.01)
        await _let_callbacks_run()
        self._to_client.close()

    async def _wait_for_giving_up(self, tape: Tape, request: Json, seconds: int) -> None:
        """The client's own timeout ends the call, as it did live. Without one it would hang."""
        with anyio.move_on_after(seconds + _PATIENCE):
            if given_up := self._unanswered.get(request["id"]):
                await given_up.wait()
            return
        problem = str(tape.fail_for_waiting(request, seconds))
        error = {"error": {"code": types.INTERNAL_ERROR, "message": problem}}
        await self._replay(_Replayed(request), [error])

    def _deliver(self, item: Any) -> None:
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._to_client.send_nowait(item)

    async def _forward(self, outgoing: SessionMessage) -> None:
        if not self._has_ended:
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
                if "id" in message and not (self._has_ended or self._closing.is_set()):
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
        self._has_ended = True
        for answered in self._hidden_answers.values():
            answered.set()
        # A death between two calls waits for the next request, which can be recorded with it.
        if self._live or not self._has_died:
            self._end_open_calls()

    def _end_open_calls(self) -> None:
        """The transport has ended, and now the client learns of it."""
        if self._has_died:
            for live in self._live.values():
                if live.method == "ping" and not live.call:
                    ping = {"method": "ping", "params": {"number": self._pings}}
                    if tape := self._tape_for_ping(ping):
                        live.call = tape.begin_request(ping)
                live.sent.append(messages.closed(self._requests - live.number))
                live.store()
            self._live.clear()
        else:
            self._break_off(_GONE)
        self._to_client.close()

    def _note(self, incoming: SessionMessage) -> bool:
        """Add a server's message to the request that caused it. True if it is only for us."""
        message = _as_json(incoming)
        self._has_answered = self._has_answered or "result" in message
        if "method" in message:
            if message["method"] != "ping" and (live := self._cause_of(message)):
                live.sent.append(stored := messages.to_store(message))
                if "id" in message and live.tape and live.call:
                    about = live.tape.question_of(live.call)
                    self._questions[message["id"]] = _Question(live.tape, about, stored)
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
        if answer:
            self._last_live = live
            if live.method not in messages.HANDSHAKES:
                self._answered[id] = live
        elif live.method not in (*messages.HANDSHAKES, _LISTEN):
            live.note_given_up()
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
                self._live[id] = _Live()


@asynccontextmanager
async def open_session(
    open_transport: Callable[[], AbstractAsyncContextManager[Any]],
    find_tape: Callable[[], Tape | None],
    *,
    is_process: bool,
) -> AsyncIterator[Session]:
    """A session that ends with the block. `is_process` says that the transport is stdio."""
    try:
        async with anyio.create_task_group() as tasks:
            session = Session(open_transport, find_tape, tasks, is_process=is_process)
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
