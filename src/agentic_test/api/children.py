"""`subprocesses=True`: give the child processes of a block the proxy of `agentic-test exec`.

The variables are changed only for each child. In this process they would send our own clients
through the proxy, and their calls would be recorded twice.
"""

import inspect
import multiprocessing.process
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.handler import ModelCallHandler
from agentic_test.patching import CallPatch, Original, Patcher
from agentic_test.project.settings import find_project
from agentic_test.proxy.server import Proxy, running_proxy
from agentic_test.redaction import credentials
from agentic_test.wire import interception, scope
from agentic_test.wire.adapters import processes
from agentic_test.wire.bodies import BytesBody
from agentic_test.wire.calls import Call, Layer, is_sending
from agentic_test.wire.messages import Response, StubResponse, without_transit_headers
from agentic_test.wire.patch_table import check_module

_ASSIGNMENT = re.compile(r"""(?<![\w-])(\w++)=["']?([^\s"';&|]+)""")
# A process that set-up starts goes on into the tests, and its calls go to their cassettes.
_for_lasting_children = ExitStack()


class _Children(ModelCallHandler):
    """Marks the scope whose children get the proxy. In a forked child, it sends calls there."""

    layer = Layer.BESIDE_CASSETTE

    def __init__(self, proxy: Proxy, exclude: tuple[str, ...]) -> None:
        self.proxy, self.exclude = proxy, exclude
        self.url_for_forks = ""
        self.has_started_one = False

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


def _innermost() -> _Children | None:
    """The handler for a child that is about to start, if there is one."""
    if is_sending.get():
        return None
    found = [h for h in scope.owners()[0] if isinstance(h, _Children)]
    if not found or found[-1].in_forked_child:
        return None
    found[-1].has_started_one = True
    return found[-1]


def note_assignments(command: Any) -> None:
    """Note the variables that a command sets itself, as in `env NAME=value program`."""
    if not isinstance(command, list | tuple):
        command = [command]
    for argument in command:
        if isinstance(argument, str | bytes):
            credentials.note_child(dict(_ASSIGNMENT.findall(os.fsdecode(argument))))


def _popen(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if children := _innermost():
        bound = inspect.signature(init).bind(*args, **kwargs)
        given = bound.arguments.get("env")
        environment = processes.as_text(os.environ if given is None else given)
        credentials.note_child(environment)
        note_assignments(bound.arguments.get("args"))
        bound.arguments["env"] = {**environment, **children.proxy.variables(environment)}
        args, kwargs = bound.args, bound.kwargs
    init(*args, **kwargs)


def _start(start: Original, process: Any) -> Any:
    if (children := _innermost()) is None:
        return start(process)
    check_module("multiprocessing.context")
    if processes.start_method(process) == "fork":
        return start(process)
    values = children.proxy.variables(os.environ)
    return processes.start_with_variables(start, process, values, "_agentic_test_variables")


def _system(system: Callable[[Any], int], command: Any) -> int:
    if _innermost() is None:
        return system(command)
    return processes.system_through_popen(command)


_PATCHER = Patcher(
    CallPatch(os, "system", _system),
    CallPatch(subprocess.Popen, "__init__", _popen),
    CallPatch(multiprocessing.process.BaseProcess, "start", _start),
)


@contextmanager
def proxying_children(recorder: Recorder) -> Iterator[Callable[[], None]]:
    """Run the proxy during a block. Call what it yields once the recorder is in the scope."""
    project = recorder.options.project or find_project()
    with ExitStack() as own, _PATCHER.held():
        proxy = own.enter_context(running_proxy(project, replaying=recorder.replay_only))
        children = _Children(proxy, recorder.options.exclude)

        def route_forks() -> None:
            children.url_for_forks = proxy.route_to("", "fork")

        with interception.attached(children):
            yield route_forks
        if recorder.is_setup and children.has_started_one:
            _for_lasting_children.enter_context(own.pop_all())
