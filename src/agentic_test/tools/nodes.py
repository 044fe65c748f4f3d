"""Watch the nodes that the settings name, and answer for those that have a mock."""

import copy
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from agentic_test.dialects.handler import refuse_late
from agentic_test.errors import AgenticTestError, FakeError, NodeError
from agentic_test.project.schema import Node
from agentic_test.project.settings import Project
from agentic_test.tools.mock_schema import Mock, MockAnswer
from agentic_test.trace.nodes import NodeRun, plain
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire.bodies import EmptyBody, JsonBody, TextBody
from agentic_test.wire.body_parsing import parse_response_body
from agentic_test.wire.calls import Call, Handler, Layer, unowned_error
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import NetworkFault, Request, Response, StubResponse
from agentic_test.wire.takeover import functions_in, returns_a_value
from agentic_test.wire.tool_dispatch import taken_over, tool_scopes
from agentic_test.wire.tool_use import ToolUse


def mock_problem(name: str, mock: Mock, nodes: Mapping[str, Node]) -> str | None:
    """Why this mock cannot be used with these nodes, or None if it can."""
    if name not in nodes and mock.by_name:
        misfit = mock.misfit("tool")
        return misfit and f'the mock of "{name}" does not fit: {misfit}'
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
        # The tools that are known only by the name that the model uses.
        self.tool_names = {name for name, node in nodes.items() if not (node.url or node.target)}
        self.functions: dict[FunctionType, str] = {}
        self._caches: list[Any] = []
        for name, node in nodes.items():
            if node.target:
                target = project.load(node.target)
                self._add(name, node.target, functions_in(target))
                self._caches += [target] if hasattr(target, "cache_clear") else []

    def with_tools(self, names: Iterable[str]) -> "NodeSet":
        """These nodes, and the tools with these names that are not among them."""
        if not (more := set(names) - self.nodes.keys()):
            return self
        wider = copy.copy(self)
        wider.nodes = {**self.nodes, **dict.fromkeys(more, Node.model_construct(type="tool"))}
        wider.tool_names = self.tool_names | more
        return wider

    def _add(self, name: str, target: str, functions: list[FunctionType]) -> None:
        if not functions or not all(map(returns_a_value, functions)):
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
                stack.enter_context(taken_over(function))
            yield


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

    def __init__(
        self,
        named: NodeSet,
        mocks: Mapping[str, Mock],
        *,
        strict: bool = False,
        count_steps: Callable[[], int] = int,
    ) -> None:
        self.named, self.mocks = named, mocks
        self._count_steps = count_steps
        # For each run, how many steps the agent had begun when it began.
        self.steps_before: list[int] = []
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
        self._finish_webhooks()
        return list(self._runs)

    def _finish_webhooks(self) -> None:
        for run, collector, began in self._under_way:
            if run.status == "pending" and collector.ending:
                response = collector.response
                body = _parsed_body(response) if response else None
                status = response.status if response else 0
                run.output = {"status": status, "body": "" if body is None else body}
                run.status = "ok" if 0 < status < 400 else "error"
                run.error, run.replayed = collector.error or None, collector.replayed
                run.duration_ms = (collector.ended_at - began) * 1000

    def _begin(self, name: str, given: Any) -> tuple[NodeRun, MockAnswer | None]:
        run, answer = NodeRun(name, self.named.nodes[name].type, given), None
        with self._lock:
            self.steps_before.append(self._count_steps())
            self._runs.append(run)
            if mock := self.mocks.get(name):
                answer = mock.answers[min(self._served[name], len(mock.answers) - 1)]
                self._served[name] += 1
        for tool_scope in tool_scopes():
            tool_scope.nodes.append(partial(self._as_stored, run))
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

    def _node_of(self, use: ToolUse) -> str | None:
        if use.function:
            return self.named.functions.get(use.function)
        return use.name if use.name in self.named.tool_names else None

    def refuse_tool(self, use: ToolUse, *, late: bool) -> Exception | None:
        """A node must not run unless it is known whose mocks apply."""
        if late or self._node_of(use) is None:
            return None
        error = FakeError(
            f"Cannot tell which attempt called {use.name}: its thread began outside all of them, "
            "or serves more than one. Start the thread inside the agent, or run with a concurrency "
            "of 1."
        )
        self.uncertain = self.uncertain or error
        return error

    def handle_tool(self, use: ToolUse) -> None:
        """Answer a call from its mock, or note its result."""
        watchers = [h for h in use.handlers if isinstance(h, NodeWatcher)]
        if self is watchers[-1]:
            use.restore_nodes = partial(_restore, watchers)
        if not use.function:
            self._watch_function_behind(use)
        knowing = [watcher for watcher in watchers if watcher.knows(use)]
        if knowing and self is ([w for w in knowing if w.mocks_call(use)] or knowing)[-1]:
            self._take(use, self._node_of(use) or "")

    def knows(self, use: ToolUse) -> bool:
        """Whether the call is one of a node."""
        return self._node_of(use) is not None

    def mocks_call(self, use: ToolUse) -> bool:
        """Whether the call is one of a node that has a mock here."""
        return self._node_of(use) in self.mocks

    def _watch_function_behind(self, use: ToolUse) -> None:
        """If a framework's tool is a mocked function, no recording may answer before the mock."""
        functions = functions_in(use.tool) if self.mocks and self.named.functions else ()
        if any(self.named.functions.get(function) in self.mocks for function in functions):
            use.mocked = True

    def _take(self, use: ToolUse, name: str) -> None:
        given = {key: value for key, value in use.arguments.items() if key not in ("self", "cls")}
        run, answer = self._begin(name, plain(given))
        began = time.perf_counter()

        def mocked() -> Any:
            if run.type != "webhook" and run.error is not None:
                return use.from_error(NodeError(run.error))
            return use.from_output(copy.deepcopy(run.output))

        def note_result(result: Any, error: BaseException | None) -> None:
            run.duration_ms = (time.perf_counter() - began) * 1000
            run.replayed = use.answer is not None
            if error is None:
                run.output, run.status = plain(result), "ok"
            elif isinstance(error, Exception):
                run.status, run.error = "error", f"{type(error).__name__}: {error}"

        if answer:
            use.answer, use.mocked = mocked, True
        else:
            use.listeners.append(note_result)

    def mock_hash(self, name: str) -> str:
        """A value that changes with the node's mock. It is empty if there is none."""
        mock = self.mocks.get(name)
        return mock.digest() if mock else ""

    def _as_stored(self, run: NodeRun) -> dict[str, Any]:
        self._finish_webhooks()
        fields = {name: getattr(run, name) for name in ("id", "input", "output", "status", "error")}
        return dict(plain(fields), mock=self.mock_hash(run.id))

    def restore(self, stored: dict[str, Any]) -> None:
        """Repeat a run of a node inside a replayed tool."""
        name = stored["id"]
        fields = {key: stored[key] for key in ("input", "output", "status", "error")}
        run = NodeRun(name, self.named.nodes[name].type, **fields, mocked=bool(stored["mock"]))
        run.replayed = True
        with self._lock:
            self.steps_before.append(self._count_steps())
            self._runs.append(run)
            self._served[name] += run.mocked


def _restore(watchers: list[NodeWatcher], nodes: list[dict[str, Any]]) -> bool:
    pairs = []
    for stored in nodes:
        knowing = [watcher for watcher in watchers if stored["id"] in watcher.named.nodes]
        mocking = [watcher for watcher in knowing if stored["id"] in watcher.mocks]
        pairs += [(watcher, stored) for watcher in (mocking or knowing)[-1:]]
    if any(watcher.mock_hash(stored["id"]) != stored["mock"] for watcher, stored in pairs):
        return False
    for watcher, stored in pairs:
        watcher.restore(stored)
    return True
