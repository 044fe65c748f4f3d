"""Refuse the live calls that must not happen."""

from collections.abc import Callable

from agentic_test.cassette.options import Options
from agentic_test.dialects.handler import ModelCallHandler
from agentic_test.dialects.placeholders import LOGIN, placeholder_in
from agentic_test.dialects.routing import route_of
from agentic_test.errors import CassetteError
from agentic_test.project.modes import ResolvedMode
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.messages import Request, StubResponse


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
