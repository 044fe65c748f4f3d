"""Watch the nodes that the settings name, and answer for those that have a mock."""

import copy
import inspect
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from agentic_test.dialects.handler import refuse_late
from agentic_test.errors import AgenticTestError, FakeError, NodeError
from agentic_test.settings import Project
from agentic_test.settings_schema import Node
from agentic_test.tools.mock_schema import Mock, MockAnswer
from agentic_test.tools.takeover import functions_in, swapped
from agentic_test.trace.nodes import NodeRun, plain
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire import scope
from agentic_test.wire.bodies import EmptyBody, JsonBody, TextBody
from agentic_test.wire.body_parsing import parse_response_body
from agentic_test.wire.calls import Call, Handler, Layer, unowned_error
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import NetworkFault, Request, Response, StubResponse


def mock_problem(name: str, mock: Mock, nodes: Mapping[str, Node]) -> str | None:
    """Why this mock cannot be used with these nodes, or None if it can."""
    if name not in nodes:
        hint = did_you_mean(name, nodes) or " Name it under [tool.agentic-test.nodes]."
        return f'"{name}" is not a node in the settings, so it cannot be mocked.{hint}'
    misfit = mock.misfit(nodes[name].type)
    return misfit and f'the mock of "{name}" does not fit: {misfit}'


class NodeSet:
    """The nodes of a project, with their functions imported."""

    def __init__(self, project: Project, nodes: Mapping[str, Node] | None = None) -> None:
        if nodes is None:
            nodes = project.settings.nodes if project.table else {}
        self.nodes = nodes
        self.urls = {name: node.url for name, node in nodes.items() if node.url}
        self.functions: dict[FunctionType, str] = {}
        self._caches: list[Any] = []
        for name, node in nodes.items():
            if node.target:
                target = project.load(node.target)
                self._add(name, node.target, functions_in(target))
                self._caches += [target] if hasattr(target, "cache_clear") else []

    def _add(self, name: str, target: str, functions: list[FunctionType]) -> None:
        yields = (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if not functions or any(test(function) for test in yields for function in functions):
            raise FakeError(
                f'The node "{name}" cannot be put in place: {target} is neither a Python '
                "function that returns a value nor a tool that holds one. Wrap it in a function."
            )
        if taken := [self.functions[f] for f in functions if f in self.functions]:
            raise FakeError(f'The nodes "{taken[0]}" and "{name}" both name {target}. Keep one.')
        self.functions |= dict.fromkeys(functions, name)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Take over the nodes' functions during a block, so that a `NodeWatcher` sees them run."""
        with ExitStack() as stack:
            for cached in self._caches:  # Neither a real nor a mocked result may outlive its block.
                cached.cache_clear()
                stack.callback(cached.cache_clear)
            for function in self.functions:
                stack.enter_context(swapped(function, _intercept))
            yield


def _intercept(function: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    handlers, certain = scope.owners()
    watchers = [h for h in handlers if isinstance(h, NodeWatcher) and function in h.named.functions]
    if not watchers:
        return real()
    if not certain:
        error = FakeError(
            f"Cannot tell which attempt called {function.__qualname__}: its thread began outside "
            "all of them, or serves more than one. Start the thread inside the agent, or run with "
            "a concurrency of 1."
        )
        for watcher in watchers:
            watcher.uncertain = watcher.uncertain or error
        raise error
    mocking = [w for w in watchers if w.named.functions[function] in w.mocks]
    return (mocking or watchers)[-1].call(function, real, arguments)


def _webhook_output(answer: MockAnswer) -> dict[str, Any]:
    body = "" if answer.body is None else copy.deepcopy(answer.body)
    return {"status": answer.status or 0, "body": body}


def _webhook_response(status: int, body: Any) -> Response:
    if body is None:
        return Response(status, {}, EmptyBody())
    if isinstance(body, str):
        return Response(status, {"content-type": "text/plain; charset=utf-8"}, TextBody(body))
    return Response(status, {"content-type": "application/json"}, JsonBody(plain(body)))


def _parsed_body(response: Response) -> Any:
    """A cassette may hold JSON as text, to keep its bytes."""
    content_type = response.headers.get("content-type", "")
    return parse_response_body(response.body.to_bytes(), content_type).value


class NodeWatcher(Handler):
    """Watches and mocks nodes for one trial or one `mock_nodes` block. `runs` lists what ran.

    Each watcher plays a mock's sequence from its start.
    """

    layer = Layer.MOCK

    def __init__(self, named: NodeSet, mocks: Mapping[str, Mock], *, strict: bool = False) -> None:
        self.named, self.mocks = named, mocks
        # The first webhook that was refused. The agent may swallow the error.
        self.refused: FakeError | None = None
        # The error for the first run of a node that may or may not have been this watcher's.
        self.uncertain: AgenticTestError | None = None
        self._strict = strict
        self._runs: list[NodeRun] = []
        self._under_way: list[tuple[NodeRun, ResponseCollector, float]] = []
        self._served: Counter[str] = Counter()
        self._lock = threading.Lock()

    @property
    def runs(self) -> list[NodeRun]:
        """Every run of a node so far, in order."""
        for run, collector, began in self._under_way:
            if run.status == "pending" and collector.ending:
                response = collector.response
                body = _parsed_body(response) if response else None
                status = response.status if response else 0
                run.output = {"status": status, "body": "" if body is None else body}
                run.status = "ok" if 0 < status < 400 else "error"
                run.error = collector.error or None
                run.duration_ms = (collector.ended_at - began) * 1000
        return list(self._runs)

    def _begin(self, name: str, given: Any) -> tuple[NodeRun, MockAnswer | None]:
        run, answer = NodeRun(name, self.named.nodes[name].type, given), None
        with self._lock:
            self._runs.append(run)
            if mock := self.mocks.get(name):
                answer = mock.answers[min(self._served[name], len(mock.answers) - 1)]
                self._served[name] += 1
        if answer:
            run.mocked, run.duration_ms, run.error = True, 0.0, answer.error
            run.output = _webhook_output(answer) if run.type == "webhook" else answer.output
            failed = answer.no_response or answer.error is not None or (answer.status or 0) >= 400
            run.status = "error" if failed else "ok"
        elif self._strict and run.type == "webhook":
            run.status, run.error = "error", "refused: it has no mock"
            error = FakeError(f'The webhook "{name}" has no mock and may not run for real here.')
            self.refused = self.refused or error
            raise error
        return run, answer

    def wants(self, request: Request) -> bool:
        """Whether the request goes to a webhook node."""
        return self._webhook(request) is not None

    def _webhook(self, request: Request) -> str | None:
        fitting = [name for name, glob in self.named.urls.items() if request.matches(glob)]
        return max(fitting, key=lambda name: len(self.named.urls[name]), default=None)

    def handle(self, call: Call) -> StubResponse | None:
        """Answer a webhook's request from its mock, or watch it if it has none."""
        if (name := self._webhook(call.request)) is None:
            return None
        run, answer = self._begin(name, call.request.body.value)
        if answer is None:
            self._under_way.append((run, call.watch(), time.perf_counter()))
            return None
        if answer.status is None:
            raise NetworkFault("connect", answer.error or "Connection refused")
        return StubResponse(_webhook_response(answer.status, answer.body))

    def _must_not_run(self, request: Request) -> bool:
        name = self._webhook(request)
        return name is not None and (name in self.mocks or self._strict)

    def note_unowned(self, call: Call) -> None:
        """Remember a webhook's request that may be this watcher's."""
        if self.wants(call.request):
            self.uncertain = self.uncertain or unowned_error(call.request)

    def handle_unrecordable(self, call: Call) -> None:
        """Refuse a mocked webhook's request that we cannot answer."""
        if self._must_not_run(call.request):
            error = FakeError(
                f'The webhook "{self._webhook(call.request)}" was refused: its mock cannot answer '
                f"{call.request.unrecordable}. Mock the function that calls it instead."
            )
            self.refused = self.refused or error
            raise error

    def handle_late(self, call: Call) -> None:
        """Refuse a mocked webhook's request after the mock has gone."""
        if self._must_not_run(call.request):
            refuse_late(call.request, FakeError, f'the mock of "{self._webhook(call.request)}"')

    def call(
        self, function: FunctionType, real: Callable[[], Any], arguments: dict[str, Any]
    ) -> Any:
        """Answer a function's call from its mock, or run `real` and note the result."""
        given = {name: value for name, value in arguments.items() if name not in ("self", "cls")}
        run, answer = self._begin(self.named.functions[function], plain(given))

        def mocked() -> Any:
            if run.type != "webhook" and run.error is not None:
                raise NodeError(run.error)
            return copy.deepcopy(run.output)

        async def awaiting() -> Any:
            if answer:
                return mocked()
            with _timed(run) as keep:
                return keep(await real())

        if inspect.iscoroutinefunction(function):
            return awaiting()
        if answer:
            return mocked()
        with _timed(run) as keep:
            return keep(real())


@contextmanager
def _timed(run: NodeRun) -> Iterator[Callable[[Any], Any]]:
    def keep(result: Any) -> Any:
        run.output, run.status = plain(result), "ok"
        return result

    began = time.perf_counter()
    try:
        yield keep
    except Exception as error:
        run.status, run.error = "error", f"{type(error).__name__}: {error}"
        raise
    finally:
        run.duration_ms = (time.perf_counter() - began) * 1000
