"""Watch model calls without touching them."""

from agentic_test.dialects.base import Route
from agentic_test.dialects.failures import response_of
from agentic_test.dialects.routing import may_be_model_call, route_of
from agentic_test.trace.model import Sighting, Trace
from agentic_test.wire import interception
from agentic_test.wire.bodies import Body
from agentic_test.wire.calls import Call
from agentic_test.wire.collector import Outcome
from agentic_test.wire.messages import Answer, Request
from agentic_test.wire.scope import Handler


class Watched:
    """A call whose answer may still be arriving."""

    def __init__(self, route: Route, request: Body, outcome: Outcome) -> None:
        self.route, self.request, self.outcome = route, request, outcome
        self._final: Sighting | None = None

    def sighting(self) -> Sighting:
        if self._final:
            return self._final
        over = self.outcome.ending is not None
        response = response_of(self.outcome, self.route.dialect)
        sighting = Sighting(self.route, self.request, response, self.outcome.replayed)
        self._final = sighting if over else None
        return sighting


class Capture(Handler):
    def __init__(self) -> None:
        self.watched: list[Watched] = []
        self.trace = Trace(self.sightings)

    def sightings(self) -> list[Sighting]:
        return [watched.sighting() for watched in list(self.watched)]

    def wants(self, request: Request) -> bool:
        return may_be_model_call(request)

    def handle(self, call: Call) -> Answer | None:
        if not call.purpose and (route := route_of(call.request)):
            self.watched.append(Watched(route, call.request.body, call.watch()))
        return None

    def __enter__(self) -> Trace:
        interception.attach(self)
        return self.trace

    def __exit__(self, *_: object) -> None:
        interception.detach(self)

    async def __aenter__(self) -> Trace:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        interception.detach(self)


def capture() -> Capture:
    """`with capture() as trace:` reads the model calls of a block, live, replayed or faked."""
    return Capture()
