"""Notice the model calls that no cassette or fake is responsible for."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentic_test.dialects.handler import ModelCallHandler, describe_call
from agentic_test.errors import CassetteError
from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.messages import StubResponse


class OutsideWatcher(ModelCallHandler):
    """Notes or refuses such calls.

    It waits until a call reaches a socket, so a test that mocks HTTP in its own way is left alone.
    """

    layer = Layer.OUTSIDE

    def __init__(self, exclude: tuple[str, ...], *, refusing: bool) -> None:
        self.exclude, self._refusing = exclude, refusing
        self._hosts: list[str] = []
        self._refusals: list[CassetteError] = []

    def handle(self, call: Call) -> StubResponse | None:
        """Ask to see a model call again when it reaches the network."""
        if self.claims(call.request):
            call.await_network(self)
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
        if self._refusing:
            error = CassetteError(
                f"Replay refused {describe_call(call.request)}: it was made outside any cassette, "
                "and the setting strict is true. Mark the test with @pytest.mark.cassette and "
                "record it, or use FakeChatModel. If it is not a model call, add its URL to the "
                "setting exclude."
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
