"""`capture`: watch model calls without changing them."""

from contextlib import ExitStack

from agentic_test.dialects.base import Route
from agentic_test.dialects.failures import live_outage, response_of
from agentic_test.dialects.handler import ModelCallHandler, describe_call
from agentic_test.dialects.routing import route_of
from agentic_test.project.settings import find_project
from agentic_test.trace.model import Trace
from agentic_test.trace.observed import FORKED, ObservedCall
from agentic_test.trace.tool_calls import ToolLog, ToolWitness
from agentic_test.wire import interception
from agentic_test.wire.calls import Call
from agentic_test.wire.messages import StubResponse
from agentic_test.wire.tool_dispatch import TOOL_HOOKS, new_listed_tools


class PendingCall:
    """A call whose response may still be arriving."""

    def __init__(self, route: Route, call: Call) -> None:
        self.route, self.request, self.collector = route, call.request.body, call.watch()
        self._url, self._query = call.request.plain_url, call.request.parts.query

    def observed(self) -> ObservedCall:
        """The call with as much of its response as has arrived."""
        collector = self.collector
        if isinstance(collector.observed, ObservedCall):
            return collector.observed
        ended = collector.ending is not None
        response = response_of(collector, self.route.dialect)
        outage = live_outage(collector, response)
        observed = ObservedCall(
            self.route,
            self.request,
            response,
            collector.replayed,
            outage,
            url=self._url,
            query=self._query,
            served_by=collector.served_by,
        )
        if ended:
            collector.observed = observed
        return observed


class Capture(ModelCallHandler, ToolWitness):
    """What `capture` returns: a sync or async context manager that gives a `Trace`."""

    def __init__(self, exclude: tuple[str, ...] = ()) -> None:
        self.exclude = exclude
        self.pending: list[PendingCall] = []
        self.tool_log = ToolLog(self.pending.__len__)
        self._unseen: list[ObservedCall] = []
        self._while_open = ExitStack()

    def new_trace(self) -> Trace:
        """A trace that grows with its calls. It is not stored here, to avoid a reference cycle."""
        return Trace(self.observed_calls, self.tool_log)

    def observed_calls(self) -> list[ObservedCall]:
        """The agent's calls so far."""
        return [*map(PendingCall.observed, self.pending.copy()), *self._unwatched()]

    def _unwatched(self) -> list[ObservedCall]:
        if self.fork and self.fork.called:
            return [*self._unseen, FORKED]
        return self._unseen

    def handle(self, call: Call) -> StubResponse | None:
        """Watch the call if it is one of the agent's model calls."""
        if not call.purpose and (route := route_of(call.request)):
            self._watch(route, call)
        return None

    def _watch(self, route: Route, call: Call) -> PendingCall:
        self.pending.append(pending := PendingCall(route, call))
        if self.fork and self.in_forked_child:
            self.fork.report()
        return pending

    def handle_unrecordable(self, call: Call) -> None:
        """Note a model call whose content we cannot see."""
        self._note_unseen(call, f"it was {describe_call(call.request)}")

    def note_unowned(self, call: Call) -> None:
        """Note a model call that may be this block's."""
        self._note_unseen(call, "it may belong to another open block")

    def _note_unseen(self, call: Call, reason: str) -> None:
        if not call.purpose and self.claims(call.request):
            self._unseen.append(ObservedCall.unseen(reason))
            if self.fork and self.in_forked_child:
                self.fork.report()

    def __enter__(self) -> Trace:
        self._while_open.enter_context(TOOL_HOOKS.held())
        self.listed_tools = new_listed_tools()
        self._while_open.enter_context(self.listed_tools)
        self._while_open.enter_context(interception.attached(self))
        return self.new_trace()

    def __exit__(self, *_: object) -> None:
        self._while_open.close()

    async def __aenter__(self) -> Trace:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self._while_open.close()


def capture() -> Capture:
    """`with capture() as trace:` reads a block's model calls, whether live, replayed or faked."""
    project = find_project()
    project.load_plugins()
    return Capture(project.exclude)
