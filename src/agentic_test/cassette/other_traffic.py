"""What a cassette does with the calls that it does not record."""

from collections.abc import Callable, Iterator

from agentic_test.cassette import guard
from agentic_test.cassette.options import Options
from agentic_test.dialects.base import JSON_HEADERS
from agentic_test.dialects.handler import describe_call
from agentic_test.dialects.placeholders import LOGIN_ANSWER
from agentic_test.dialects.routing import is_telemetry, route_of
from agentic_test.errors import CassetteError
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import EmptyBody, JsonBody
from agentic_test.wire.calls import unowned_error
from agentic_test.wire.messages import Request, Response, StubResponse

_DROPPED_TELEMETRY = StubResponse(Response(204, {}, EmptyBody()))
PLACEHOLDER_LOGIN = StubResponse(Response(200, JSON_HEADERS, JsonBody(LOGIN_ANSWER)))
_MAX_IGNORED_URLS = 20
_REMEDY = (
    "Have its client use HTTP through httpx, requests, aiohttp or botocore, or record the function "
    "that makes the call with cassette_function. If it is not a model call, add its URL to "
    "exclude=."
)


class OtherTraffic:
    """Lets calls pass, drops them or refuses them, for one cassette."""

    def __init__(self, options: Options, *, replay_only: bool) -> None:
        self._options, self._replay_only = options, replay_only
        self._ignored_urls: dict[str, None] = {}
        self._warnings: dict[str, None] = {}
        # Stand for the model calls that went live and could not be recorded.
        self.unseen: list[ObservedCall] = []

    def handle(self, request: Request) -> StubResponse | None:
        """Deal with an HTTP request that is neither a model call nor included."""
        if not is_telemetry(request):
            self.refuse_blocked(request)
            guard.refuse_placeholder(request)
        elif self._replay_only:
            return _DROPPED_TELEMETRY
        if len(self._ignored_urls) < _MAX_IGNORED_URLS:
            self._ignored_urls[f"{request.method} {request.plain_url}"] = None
        return None

    def refuse_blocked(self, request: Request) -> None:
        """Raise if this is a replay, and the setting `block_network` forbids the request."""
        if self._replay_only:
            guard.refuse_blocked(request, self._options)

    def handle_unrecordable(self, request: Request) -> None:
        """Refuse a model call that we could not replay, or let it pass with a warning."""
        if route_of(request) is None:
            self.refuse_blocked(request)
            if request.protocol == "HTTP" and self._options.includes(request):
                self._warnings[
                    f"include= cannot record the call to {request.host} through "
                    f"{request.unrecordable}, so it goes live in replay too."
                ] = None
            return
        call = describe_call(request)
        if self._replay_only:
            raise CassetteError(f"Replay refused {call}, which no cassette can answer. {_REMEDY}")
        guard.refuse_spending(request, self._options.resolved_mode)
        guard.refuse_placeholder(request)
        self.unseen.append(ObservedCall.unseen(f"it was {call}"))
        self._warnings[f"We cannot record {call}, so replay will refuse it. {_REMEDY}"] = None

    def note_unowned(self, request: Request) -> None:
        """Note a refused call that may have been meant for this cassette."""
        self.unseen.append(ObservedCall.unseen("it may belong to another open block"))
        self._warnings[str(unowned_error(request))] = None

    @property
    def warnings(self) -> list[str]:
        """The warnings about the calls that should have been recorded and were not."""
        return list(self._warnings)

    def ignored_urls(self, redact: Callable[[str], str]) -> Iterator[str]:
        """The first few requests that passed by, each as its method and redacted URL."""
        return map(redact, list(self._ignored_urls))
