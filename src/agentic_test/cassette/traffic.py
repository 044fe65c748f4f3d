"""`Traffic`: which HTTP requests a cassette records, and what it does with the others."""

from collections.abc import Callable

from agentic_test.cassette import guard
from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.cassette.lookup import Lookup
from agentic_test.dialects.base import JSON_HEADERS
from agentic_test.dialects.handler import describe_call
from agentic_test.dialects.placeholders import LOGIN_ANSWER
from agentic_test.dialects.routing import is_login, is_telemetry, route_of
from agentic_test.errors import CassetteError
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import EmptyBody, JsonBody
from agentic_test.wire.calls import Call, unowned_error
from agentic_test.wire.messages import Request, Response, StubResponse

_DROPPED_TELEMETRY = StubResponse(Response(204, {}, EmptyBody()))
PLACEHOLDER_LOGIN = StubResponse(Response(200, JSON_HEADERS, JsonBody(LOGIN_ANSWER)))
_MAX_IGNORED_URLS = 20
_REMEDY = (
    "Have its client use HTTP through httpx, requests, aiohttp or botocore, or record the function "
    "that makes the call with cassette_function. If it is not a model call, add its URL to "
    "exclude=."
)


# Replays a request, or lets it go live and returns None. It is also given the short cut's guess.
Answer = Callable[[Call, RecordedRequest, int | None], StubResponse | None]


class Traffic:
    """Decides for one cassette which HTTP requests it records, lets pass, drops or refuses."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup, self._options = lookup, lookup.options
        self._ignored_urls: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        # Stand for the model calls that went live and could not be recorded.
        self.unseen: list[ObservedCall] = []

    def claims(self, request: Request) -> bool:
        """Whether the request is a model call, or `include=` names it."""
        return route_of(request) is not None or self._options.includes(request)

    def handle(self, call: Call, answer: Answer) -> StubResponse | None:
        """Hand a request to `answer` if it is one that the cassette records."""
        request, shortcut = call.request, self._lookup.shortcut
        guess = shortcut.guess(request) if shortcut else None  # It saves parsing the body.
        route = route_of(request)
        if not route and is_login(request):
            return PLACEHOLDER_LOGIN if self._lookup.replay_only else None
        if route or self._options.includes(request):
            return answer(call, RecordedRequest.of(request, route), guess)
        return self.let_pass(request)

    def handle_on_network(self, request: Request) -> None:
        """Check a request that reaches a socket, after `call.await_network`."""

    def let_pass(self, request: Request) -> StubResponse | None:
        """Deal with an HTTP request that is neither a model call nor included."""
        if not is_telemetry(request):
            self.refuse_blocked(request)
            guard.refuse_placeholder(request)
        elif self._lookup.replay_only:
            return _DROPPED_TELEMETRY
        if len(self._ignored_urls) < _MAX_IGNORED_URLS:
            self._ignored_urls[f"{request.method} {request.plain_url}"] = None
        return None

    def refuse_blocked(self, request: Request) -> None:
        """Raise if this is a replay, and the setting `block_network` forbids the request."""
        if self._lookup.replay_only and self._options.blocks(request):
            raise CassetteError(
                f"block_network refused a call to {request.host} during replay. Add the host to "
                "allow_hosts, record the call with include=, or mock the tool."
            )

    def handle_unrecordable(self, request: Request) -> None:
        """Refuse a model call that we could not replay, or let it pass with a warning."""
        if route_of(request) is None:
            self.refuse_blocked(request)
            if request.protocol == "HTTP" and self._options.includes(request):
                self.warn(
                    f"include= cannot record the call to {request.host} through "
                    f"{request.unrecordable}, so it goes live in replay too."
                )
            return
        call = describe_call(request)
        if self._lookup.replay_only:
            raise CassetteError(f"Replay refused {call}, which no cassette can answer. {_REMEDY}")
        guard.refuse_spending(request, self._options.resolved_mode)
        guard.refuse_placeholder(request)
        self.unseen.append(ObservedCall.unseen(f"it was {call}"))
        self.warn(f"We cannot record {call}, so replay will refuse it. {_REMEDY}")

    def note_unowned(self, request: Request) -> None:
        """Note a refused call that may have been meant for this cassette."""
        self.unseen.append(ObservedCall.unseen("it may belong to another open block"))
        self.warn(str(unowned_error(request)))

    def objection(self) -> str:
        """Why a run that records would not replay, although its code succeeded. Empty if none."""
        return ""

    def warn(self, message: str) -> None:
        """Remember a warning, to be given once when the cassette closes."""
        self.warnings[message] = None

    def ignored_urls(self) -> str:
        """The first few requests that passed by, each as its method and redacted URL."""
        return ", ".join(map(self._lookup.redactor().text, list(self._ignored_urls)))
