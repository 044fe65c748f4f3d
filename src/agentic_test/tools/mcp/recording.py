"""`McpRecorder`: record and replay the MCP sessions of a block, in a recorder's cassette."""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from agentic_test.cassette.call_record import CallRecord
from agentic_test.cassette.interactions import HttpExchange, McpCall, describes_server
from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.json_access import Json
from agentic_test.errors import CassetteError
from agentic_test.patching import Patch, Patcher
from agentic_test.project.mode_names import CassetteMode
from agentic_test.tools.mcp import messages
from agentic_test.wire import interception, scope
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.calls import Handler, Layer, is_sending
from agentic_test.wire.patch_table import MCP_TRANSPORTS, factories, private_attribute
from agentic_test.wire.takeover import swap_patch

if TYPE_CHECKING:
    from agentic_test.tools.mcp.servers import Server
    from agentic_test.tools.mcp.session import Session

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# A client may keep a server's handshake and lists from one test to the next. A test that then runs
# alone needs them, so each cassette gets a copy. These are the latest, by the server's identity.
_descriptions: dict[str, dict[str, CallRecord]] = {}
_open_sessions: "dict[Session, Server]" = {}


class _Tape:
    """One cassette's side of the sessions with one server."""

    def __init__(self, recorder: Recorder, server: "Server", label: str) -> None:
        self._recorder, self._server, self._label = recorder, server, label
        self.session: Session | None = None
        if not recorder.replay_only or server.secrets:
            recorder.redactor.learn(server.secrets)

    def begin_request(self, message: Json) -> CallRecord:
        with self._recorder.failing_on_error():
            request = messages.request_of(self._label, message)
            call = self._recorder.begin(request)
        if describes_server(request.name):
            known = _descriptions.setdefault(self._server.identity, {})
            known[repr((request.name, request.body.fields | {"server": ""}))] = call
        return call

    def check_reply(self, asked: Json, reply: Json, *, live: bool) -> None:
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
        for call in list(_descriptions.get(self._server.identity, {}).values()):
            if isinstance(known := call.outcome(), McpCall):
                body = JsonBody(known.request.body.fields | {"server": self._label})
                answer = [
                    message for message in known.messages if message.keys() & {"result", "error"}
                ]
                self._recorder.keep(McpCall(replace(known.request, body=body), answer))


class McpRecorder(Handler):
    """Takes the sessions that `mcp=` or `include=` asks for."""

    layer = Layer.BESIDE_CASSETTE

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._tapes: dict[str, _Tape] = {}
        self._labels: Counter[str] = Counter()

    @contextmanager
    def attached(self) -> Iterator[Self]:
        """Get the MCP requests of a block."""
        for session, server in list(_open_sessions.items()):
            if self.takes(server):
                self.tape(server).session = session
        with _TRANSPORTS.held(), interception.attached(self):
            yield self
        if not self.recorder.replay_only:
            for tape in self._tapes.values():
                tape.note_outage()
        if self.recorder.saver.can_save and (self.recorder.calls or not self.recorder.is_setup):
            for session in list(_open_sessions):
                session.end_calls_of(self.recorder.calls)
            for tape in self._tapes.values():
                tape.keep_descriptions()

    def takes(self, server: "Server") -> bool:
        """Whether this cassette records the server's sessions."""
        options, url = self.recorder.options, server.url
        if url is not None and any(map(url.matches, options.exclude)):
            return False
        if options.mcp or url is None or not options.includes(url):
            return options.mcp
        # Earlier releases recorded an included server's HTTP requests, and those still replay.
        exchanges = (
            r for r in self.recorder.lookup.index.recordings if isinstance(r, HttpExchange)
        )
        as_http = any(exchange.request.url.startswith(url.plain_url) for exchange in exchanges)
        return not (as_http and self.recorder.replay_only)

    def tape(self, server: "Server") -> _Tape:
        """The tape for a server. Servers with one label are numbered in the order of first use."""
        if server.identity not in self._tapes:
            self._labels[server.label] += 1
            number = self._labels[server.label]
            label = server.label if number == 1 else f"{server.label} ({number})"
            self._tapes[server.identity] = _Tape(self.recorder, server, label)
        return self._tapes[server.identity]


def _recorder_for(server: "Server") -> McpRecorder | None:
    handlers, certain = scope.owners()
    taking = [h for h in handlers if isinstance(h, McpRecorder) and h.takes(server)]
    if taking and not certain:
        error = CassetteError(
            f"Cannot tell which cassette the request to the MCP server {server.label} belongs to: "
            "several are open, and its task began outside all of them. Open the session inside "
            "the block that it serves."
        )
        for handler in taking:
            handler.recorder.fail(error)
        raise error
    return taking[-1] if taking else None


@asynccontextmanager
async def _recorded(
    server: "Server", opener: McpRecorder, real: Callable[[], Any], streams: int
) -> AsyncIterator[Any]:
    from agentic_test.tools.mcp.session import open_session

    def find_tape() -> _Tape | None:
        if handler := _recorder_for(server):
            return handler.tape(server)
        if opener.recorder.mode is CassetteMode.REPLAY:
            raise CassetteError(
                f"Replay refused a request to the MCP server {server.label}: its session was "
                "opened in a cassette, and is used outside any that has mcp=True."
            )
        return None

    async with open_session(real, find_tape) as session:
        opener.tape(server).session = session
        if not opener.recorder.may_answer:  # A server that cannot start fails here, as it would.
            await session.connect()
        _open_sessions[session] = server
        try:
            session_id = lambda: session.transport[2]() if session.transport else None  # noqa: E731
            yield (session.incoming, session, session_id)[:streams]
        finally:
            del _open_sessions[session]


def _intercept(client: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """Stands in for `stdio_client` and the like, which take `*args` and `**kwds`."""
    from agentic_test.tools.mcp.servers import http_server, stdio_server

    signature = inspect.signature(client)
    args, kwargs = arguments.values()
    given = signature.bind(*args, **kwargs).arguments
    if "url" in given:
        headers = given.get("headers") or getattr(given.get("http_client"), "headers", {})
        server = http_server(str(given["url"]), headers)
    else:
        server = stdio_server(given["server"])
    if is_sending.get() or (opener := _recorder_for(server)) is None:
        return real()
    # Before version 2, this transport also gave a function that returns the session's id.
    streams = 3 if "GetSessionIdCallback" in client.__wrapped__.__globals__ else 2  # type: ignore[attr-defined]
    return _recorded(server, opener, real, streams)


def _patches(module: ModuleType) -> list[Patch]:
    name = f"{module.__name__.rpartition('.')[2]}_client"
    client = private_attribute("mcp", module, name, name.replace("streamable_", "streamable"))
    return [swap_patch(client, _intercept)]


_TRANSPORTS = Patcher(on_import=factories(MCP_TRANSPORTS, _patches))
