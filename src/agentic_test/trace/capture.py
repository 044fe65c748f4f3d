"""`capture`: watch model calls without changing them."""

from contextlib import ExitStack

from agentic_test.dialects.base import Route
from agentic_test.dialects.failures import response_of
from agentic_test.dialects.handler import ModelCallHandler
from agentic_test.dialects.routing import route_of
from agentic_test.settings import find_project
from agentic_test.trace.model import ObservedCall, Trace
from agentic_test.wire import interception
from agentic_test.wire.bodies import RequestBody
from agentic_test.wire.calls import Call
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import StubResponse


class PendingCall:
    """A call whose response may still be arriving."""

    def __init__(self, route: Route, request: RequestBody, collector: ResponseCollector) -> None:
        self.route, self.request, self.collector = route, request, collector
        self._final: ObservedCall | None = None

    def observed(self) -> ObservedCall:
        """The call with as much of its response as has arrived."""
        if self._final:
            return self._final
        ended = self.collector.ending is not None
        response = response_of(self.collector, self.route.dialect)
        observed = ObservedCall(self.route, self.request, response, self.collector.replayed)
        self._final = observed if ended else None
        return observed


class Capture(ModelCallHandler):
    """What `capture` returns: a sync or async context manager that gives a `Trace`."""

    def __init__(self) -> None:
        self.pending: list[PendingCall] = []
        self.trace = Trace(self.observed_calls)
        self._while_open = ExitStack()

    def observed_calls(self) -> list[ObservedCall]:
        """The agent's calls so far."""
        return [pending.observed() for pending in list(self.pending)]

    def handle(self, call: Call) -> StubResponse | None:
        """Watch the call if it is one of the agent's model calls."""
        if not call.purpose and (route := route_of(call.request)):
            self.pending.append(PendingCall(route, call.request.body, call.watch()))
        return None

    def __enter__(self) -> Trace:
        self._while_open.enter_context(interception.attached(self))
        return self.trace

    def __exit__(self, *_: object) -> None:
        self._while_open.close()

    async def __aenter__(self) -> Trace:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self._while_open.close()


def capture() -> Capture:
    """`with capture() as trace:` reads a block's model calls, whether live, replayed or faked."""
    find_project().load_plugins()
    return Capture()
