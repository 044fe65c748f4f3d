"""A request and its answer as a cassette holds them: clean, and without the headers."""

from msgspec import Struct

from agentic_test.dialects.base import Route
from agentic_test.dialects.routing import route_of_path
from agentic_test.trace.model import ObservedCall
from agentic_test.wire.bodies import Body
from agentic_test.wire.messages import Request, Response

# The method under which `cassette_function` files a call.
FUNCTION_CALL = "CALL"


class RecordedRequest(Struct, frozen=True):
    """`url` is a path and query. It has a host only for `include=`, where the host counts."""

    dialect: str
    method: str
    url: str
    body: Body

    @classmethod
    def of(cls, request: Request, route: Route | None) -> "RecordedRequest":
        """Not yet clean. `route` is None for a request that `include=` added."""
        url = request.parts.path if route else request.plain_url
        if query := request.parts.query:
            url = f"{url}?{query}"
        return cls(route.dialect.name if route else "provider", request.method, url, request.body)

    @property
    def route(self) -> Route:
        return route_of_path(self.method, self.url.partition("?")[0], self.dialect)

    @property
    def foreign(self) -> bool:
        """It follows no provider's protocol, so every field is the user's data."""
        return self.method == FUNCTION_CALL or not self.url.startswith("/")


class HttpExchange(Struct, frozen=True, eq=False):
    """`purpose` is empty for the agent's own calls; see `wire.calls.purpose`."""

    request: RecordedRequest
    response: Response
    purpose: str = ""

    def observed(self, *, replayed: bool = True) -> ObservedCall:
        return ObservedCall(self.request.route, self.request.body, self.response, replayed)


class Contents(Struct, frozen=True):
    exchanges: list[HttpExchange]
    incomplete: bool = False
