"""Refuse the live calls that must not happen, and notice those that no cassette is open for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentic_test.cassette.options import Options, resolve_options
from agentic_test.dialects.base import JSON_HEADERS
from agentic_test.dialects.handler import ModelCallHandler, describe_call
from agentic_test.dialects.placeholders import LOGIN, placeholder_in
from agentic_test.dialects.routing import is_telemetry, route_of
from agentic_test.errors import CassetteError
from agentic_test.project.modes import ResolvedMode
from agentic_test.wire import interception, scope
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.known_traffic import is_export
from agentic_test.wire.messages import Request, Response, StubResponse

DROPPED_TELEMETRY = StubResponse(Response(200, JSON_HEADERS, JsonBody({})))


def refuse_placeholder(request: Request) -> None:
    """Raise if a live request carries one of our placeholder keys."""
    variable = placeholder_in([request.url, *request.headers.values()])
    if variable == LOGIN:
        raise CassetteError(
            f"A live call to {request.host} was refused: it carries the placeholder token that its "
            "client was given in a replay. Make a new client for live calls."
        )
    if variable:
        raise CassetteError(
            f"A live call to {request.host} was refused: it carries the placeholder that replay "
            f"put in {variable}. Set {variable}, or give the client a key of its own."
        )


def refuse_spending(request: Request, resolved_mode: ResolvedMode) -> None:
    """Raise if a live model call would be made in CI although nobody asked for live calls."""
    if not (resolved_mode.may_spend or request.loopback):
        mode = "live" if resolved_mode.mode == "replay" else resolved_mode.mode
        raise CassetteError(
            f"A live call to {request.host} was refused: CI is set, and neither a flag nor a "
            f"variable asked for live calls. To allow it, start the run with AGENTIC_MODE={mode}."
        )


class LiveCallGuard(ModelCallHandler):
    """Takes a cassette's place where calls go live unrecorded, and applies the same refusals."""

    layer = Layer.CASSETTE
    active = True

    def __init__(
        self,
        options: Options,
        on_request: Callable[[Request], None] | None = None,
        *,
        hides_others: bool = True,
    ) -> None:
        self._resolved_mode, self._on_request = options.resolved_mode, on_request
        self.exclude, self.hides_others = options.exclude, hides_others

    def handle(self, call: Call) -> StubResponse | None:
        """Refuse the call, or let it go live."""
        if self._on_request:
            self._on_request(call.request)
        if route_of(call.request):
            refuse_spending(call.request, self._resolved_mode)
            refuse_placeholder(call.request)
        return None

    def handle_unrecordable(self, call: Call) -> None:
        """The same refusals apply."""
        self.handle(call)

    def handle_late(self, call: Call) -> None:
        """The same refusals apply."""
        self.handle(call)


def _is_late_export(request: Request) -> bool:
    """Whether an exporter's own thread is sending what the replayed tests have left it."""
    if threading.current_thread() is threading.main_thread() or request.is_local:
        return False
    is_report = is_telemetry(request) or is_export(request)
    return is_report and not resolve_options({}, import_late=True).may_reach(request)


class OutsideWatcher(ModelCallHandler):
    """Notes or refuses the model calls that are made outside any cassette.

    It waits until a call reaches a socket, so a test that mocks HTTP in its own way is left alone.
    """

    layer = Layer.OUTSIDE

    def __init__(self, exclude: tuple[str, ...], *, refusing: bool) -> None:
        self.exclude, self.refusing = exclude, refusing
        self._hosts: list[str] = []
        self._refusals: list[CassetteError] = []

    @property
    def replay_only(self) -> bool:
        """Whether it refuses the calls."""
        return self.refusing

    def handle(self, call: Call) -> StubResponse | None:
        """Ask to see a model call again when it reaches the network."""
        if self.claims(call.request):
            call.await_network()
        elif self.refusing and _is_late_export(call.request):
            return DROPPED_TELEMETRY
        return None

    def handle_unowned(self, call: Call) -> StubResponse | None:
        """It makes no difference whose call it is."""
        return self.handle(call)

    def handle_unrecordable(self, call: Call) -> None:
        """Such a call is already at its socket."""
        if self.claims(call.request):
            self.handle_on_network(call)

    def handle_on_network(self, call: Call) -> None:
        """Note the call, and refuse it if that was asked for."""
        self._hosts.append(call.request.host)
        if self.refusing:
            error = CassetteError(
                f"Replay refused {describe_call(call.request)}: it was made outside any cassette. "
                "Mark the test with @pytest.mark.cassette and record it, or use FakeChatModel. To "
                'keep it live, mark it cassette(mode="live"). If it is not a model call, add its '
                "URL to the setting exclude."
            )
            self._refusals.append(error)
            raise error

    def take_hosts(self) -> list[str]:
        """The hosts that have been called since this was last asked."""
        hosts, self._hosts = self._hosts, []
        return hosts

    def take_refusal(self) -> CassetteError | None:
        """The first refusal since this was last asked, unless a test expected it."""
        refusals, self._refusals = self._refusals, []
        return next((error for error in refusals if not error.expected), None)


@contextmanager
def watching_outside(exclude: tuple[str, ...], *, refusing: bool) -> Iterator[OutsideWatcher]:
    """Watch the calls of every thread during a block."""
    watcher = OutsideWatcher(exclude, refusing=refusing)
    with interception.activated(watcher):
        scope.everywhere.append(watcher)
        try:
            yield watcher
        finally:
            scope.everywhere.remove(watcher)
