"""`McpRecorder`: record and replay the MCP sessions of a block, in a recorder's cassette.

The other modules import the MCP SDK or the machinery for redaction, and so are imported only when a
session opens.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Self

from agentic_test.cassette.interactions import HttpExchange
from agentic_test.cassette.recorder import Recorder
from agentic_test.errors import CassetteError
from agentic_test.patching import Patch, Patcher
from agentic_test.project.mode_names import CassetteMode
from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Handler, Layer, is_sending
from agentic_test.wire.code_swap import swap_patch
from agentic_test.wire.patch_table import MCP_TRANSPORTS, factories, private_attribute

if TYPE_CHECKING:
    from agentic_test.tools.mcp.servers import Server
    from agentic_test.tools.mcp.session import Session
    from agentic_test.tools.mcp.tape import Tape

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

_open_sessions: "dict[Session, Server]" = {}


class McpRecorder(Handler):
    """Takes the sessions that `mcp=` or `include=` asks for."""

    layer = Layer.BESIDE_CASSETTE

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._tapes: dict[Hashable, Tape] = {}
        self._alike: dict[str, list[str]] = {}
        self._sessions: dict[Hashable, Session] = {}

    @contextmanager
    def attached(self) -> Iterator[Self]:
        """Get the MCP requests of a block."""
        for session, server in list(_open_sessions.items()):
            if self.takes(server):
                self.note_session(server, session)
        with _TRANSPORTS.held(), interception.attached(self):
            yield self
        if not self.recorder.replay_only:
            for key, session in self._sessions.items():
                if session.outage:
                    self._tapes[key].note_outage(session.outage)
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
        # An old recording may hold an included server's HTTP requests, and those still replay.
        recordings = self.recorder.lookup.index.recordings
        exchanges = (
            r for r in recordings if isinstance(r, HttpExchange) and "other_kind" in r.allows
        )
        as_http = any(exchange.request.url.startswith(url.plain_url) for exchange in exchanges)
        return not (as_http and self.recorder.replay_only)

    def note_session(self, server: "Server", session: "Session") -> None:
        """Learn of the latest session with a server."""
        self.tape(server)
        self._sessions[server.key] = session

    def tape(self, server: "Server") -> "Tape":
        """The tape for a server."""
        if server.key not in self._tapes:
            from agentic_test.tools.mcp.tape import Tape

            self._tapes[server.key] = Tape(self.recorder, server, self._alike)
        return self._tapes[server.key]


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

    def find_tape() -> "Tape | None":
        if handler := _recorder_for(server):
            return handler.tape(server)
        if opener.recorder.mode is CassetteMode.REPLAY:
            raise CassetteError(
                f"Replay refused a request to the MCP server {server.label}: its session was "
                "opened in a cassette, and is used outside any that has mcp=True."
            )
        return None

    async with open_session(real, find_tape, is_process=server.url is None) as session:
        opener.note_session(server, session)
        if not opener.recorder.may_answer:  # A server that cannot start fails here, as it would.
            await session.connect()
        _open_sessions[session] = server
        try:
            yield (session.incoming, session, session.id)[:streams]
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
