"""`subprocesses=True`: give the child processes of a block the proxy of `agentic-test exec`.

The variables are changed only for each child. In this process they would send our own clients
through the proxy, and their calls would be recorded twice.
"""

import atexit
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.handler import ModelCallHandler
from agentic_test.project.settings import find_project
from agentic_test.proxy.server import Proxy, running_proxy
from agentic_test.redaction import credentials
from agentic_test.wire import interception
from agentic_test.wire.adapters import processes
from agentic_test.wire.bodies import BytesBody
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.messages import Response, StubResponse, without_transit_headers

_ASSIGNMENT = re.compile(r"""(?<![\w-])(\w++)=["']?([^\s"';&|]+)""")
# A process that set-up starts goes on into the tests, and its calls go to their cassettes.
_for_lasting_children = ExitStack()
# Any later, the proxy's thread no longer runs, and stopping it would wait for ever.
atexit.register(_for_lasting_children.close)


class _Children(ModelCallHandler, processes.ChildRouter):
    """Marks the scope whose children get the proxy. In a forked child, it sends calls there."""

    layer = Layer.BESIDE_CASSETTE

    def __init__(self, proxy: Proxy, exclude: tuple[str, ...]) -> None:
        self.proxy, self.exclude = proxy, exclude
        self.url_for_forks = ""
        self.has_started_one = False

    def note_child(self) -> None:
        self.has_started_one = True

    def route_child(self, environment: Mapping[str, str], command: Any) -> dict[str, str]:
        if command is not None:
            credentials.note_child(environment)
            note_assignments(command)
        return self.proxy.variables(environment)

    def handle(self, call: Call) -> StubResponse | None:
        request = call.request
        if not (self.in_forked_child and self.claims(request)):
            return None
        import httpx

        headers = dict(without_transit_headers(request.headers.items()))
        headers.pop("host", None)
        # A new client, because the parent's connections must not be used here.
        with call.sending(), httpx.Client(timeout=600, trust_env=False) as client:
            url = f"{self.url_for_forks}/{request.url}"
            answer = client.request(request.method, url, headers=headers, content=request.data)
        kept = dict(without_transit_headers(answer.headers.items()))
        return StubResponse(Response(answer.status_code, kept, BytesBody(answer.content)))


def note_assignments(command: Any) -> None:
    """Note the variables that a command sets itself, as in `env NAME=value program`."""
    if not isinstance(command, list | tuple):
        command = [command]
    for argument in command:
        if isinstance(argument, str | bytes):
            credentials.note_child(dict(_ASSIGNMENT.findall(os.fsdecode(argument))))


@contextmanager
def proxying_children(recorder: Recorder) -> Iterator[Callable[[], None]]:
    """Run the proxy during a block. Call what it yields once the recorder is in the scope."""
    project = recorder.options.project or find_project()
    with ExitStack() as own:
        proxy = own.enter_context(running_proxy(project, replaying=recorder.lookup.is_offline))
        children = _Children(proxy, recorder.options.exclude)

        def route_forks() -> None:
            children.url_for_forks = proxy.route_to("", "fork")

        with interception.attached(children):
            yield route_forks
        if recorder.is_setup and children.has_started_one:
            _for_lasting_children.enter_context(own.pop_all())
