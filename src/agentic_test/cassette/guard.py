"""The live calls that must not happen."""

from collections.abc import Callable

from agentic_test.cassette.modes import ResolvedMode
from agentic_test.cassette.placeholders import placeholder_in
from agentic_test.dialects.routing import may_be_model_call, route_of
from agentic_test.errors import CassetteError
from agentic_test.wire.calls import Call
from agentic_test.wire.messages import Request, StubResponse
from agentic_test.wire.scope import Handler, Layer


def refuse_placeholder(request: Request) -> None:
    if variable := placeholder_in([request.url, *request.headers.values()]):
        raise CassetteError(
            f"A live call to {request.host} was refused: it carries the placeholder that stood in "
            f"{variable} during replay. Set {variable}, or give the client a key of its own."
        )


def refuse_spending(request: Request, resolved_mode: ResolvedMode) -> None:
    if not (resolved_mode.may_spend or request.loopback):
        mode = "live" if resolved_mode.mode == "replay" else resolved_mode.mode
        raise CassetteError(
            f"A live call to {request.host} was refused: CI is set, and neither a flag nor a "
            f"variable asked for live calls. To allow it, start the run with AGENTIC_MODE={mode}."
        )


class LiveCalls(Handler):
    """Stands in a cassette's place where calls go live unrecorded, and keeps to the same rules."""

    layer = Layer.CASSETTE
    active = True

    def __init__(
        self, resolved_mode: ResolvedMode, seen: Callable[[Request], None] | None = None
    ) -> None:
        self._resolved_mode, self._seen = resolved_mode, seen

    def wants(self, request: Request) -> bool:
        return may_be_model_call(request)

    def handle(self, call: Call) -> StubResponse | None:
        if self._seen:
            self._seen(call.request)
        if route_of(call.request):
            refuse_spending(call.request, self._resolved_mode)
            refuse_placeholder(call.request)
        return None
