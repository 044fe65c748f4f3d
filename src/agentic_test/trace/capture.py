"""Watch model calls without touching them."""

from agentic_test.dialects.base import Route
from agentic_test.dialects.failures import response_of
from agentic_test.dialects.routing import may_be_model_call, route_of
from agentic_test.trace.model import ObservedCall, Trace
from agentic_test.wire import interception
from agentic_test.wire.bodies import Body
from agentic_test.wire.calls import Call
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import Request, StubResponse
from agentic_test.wire.scope import Handler


class PendingCall:
    """A call whose answer may still be arriving."""

    def __init__(self, route: Route, request: Body, collector: ResponseCollector) -> None:
        self.route, self.request, self.collector = route, request, collector
        self._final: ObservedCall | None = None

    def observed(self) -> ObservedCall:
        if self._final:
            return self._final
        over = self.collector.ending is not None
        response = response_of(self.collector, self.route.dialect)
        observed = ObservedCall(self.route, self.request, response, self.collector.replayed)
        self._final = observed if over else None
        return observed


class Capture(Handler):
    def __init__(self) -> None:
        self.pending: list[PendingCall] = []
        self.trace = Trace(self.observed_calls)

    def observed_calls(self) -> list[ObservedCall]:
        return [pending.observed() for pending in list(self.pending)]

    def wants(self, request: Request) -> bool:
        return may_be_model_call(request)

    def handle(self, call: Call) -> StubResponse | None:
        if not call.purpose and (route := route_of(call.request)):
            self.pending.append(PendingCall(route, call.request.body, call.watch()))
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
