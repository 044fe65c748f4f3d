"""Watch the nodes that the settings name, and answer for those that have a mock."""

import copy
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from agentic_test.dialects.handler import refuse_late
from agentic_test.errors import AgenticTestError, FakeError, NodeError
from agentic_test.project.schema import Node
from agentic_test.project.settings import Project
from agentic_test.tools.arguments import arguments_of
from agentic_test.tools.known import known_tool
from agentic_test.tools.mock_schema import Mock, MockAnswer
from agentic_test.tools.targets import TargetError, Targets, functions_in, name_in
from agentic_test.trace.nodes import NodeRun
from agentic_test.trace.plain import plain
from agentic_test.trace.tool_calls import KnownTool, KnowsTools
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire.bodies import EmptyBody, JsonBody, TextBody, parse_response_body
from agentic_test.wire.calls import Call, Handler, Layer, unowned_error
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import NetworkFault, Request, Response, StubResponse
from agentic_test.wire.tool_dispatch import ToolHandler, ToolUse, require_hooks, tool_scopes


def mock_problem(name: str, mock: Mock, nodes: Mapping[str, Node]) -> str | None:
    """Why this mock cannot be used with these nodes, or None if it can."""
    if name not in nodes and not mock.by_name:
        hint = did_you_mean(name, nodes) or " Name it under [tool.agentic-test.nodes]."
        return f'"{name}" is not a node in the settings, so it cannot be mocked.{hint}'
    misfit = mock.misfit(nodes[name].type if name in nodes else "tool")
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
        self.targets = Targets()
        for name, node in nodes.items():
            if not node.target:
                continue
            try:
                taken = self.targets.add(project, node.target, name)
            except TargetError as error:
                raise FakeError(f'The node "{name}" cannot be put in place: {error}') from None
            if taken:
                raise FakeError(
                    f'The nodes "{taken[0]}" and "{name}" both name {node.target}. Keep one.'
                )

    def with_tools(self, names: Iterable[str]) -> "NodeSet":
        """These nodes, and the tools with these names that are not among them."""
        if not (more := set(names) - self.nodes.keys()):
            return self
        wider = copy.copy(self)
        wider.nodes = {**self.nodes, **dict.fromkeys(more, Node.model_construct(type="tool"))}
        wider.tool_names = self.tool_names | more
        return wider

    def node_of(self, use: ToolUse) -> str | None:
        """The name of the node that is being called, if it is one."""
        if use.function:
            return name_in(self.targets.names, use.function)
        return use.name if use.name in self.tool_names else None

    def in_place(self) -> AbstractContextManager[None]:
        """Take over the nodes' functions during a block, so that a `NodeWatcher` sees them run."""
        return self.targets.taken_over()


def _webhook_output(status: int | None, body: Any) -> dict[str, Any]:
    return {"status": status or 0, "body": "" if body is None else body}


def _webhook_response(status: int, body: Any) -> Response:
    if body is None:
        return Response(status, {}, EmptyBody())
    if isinstance(body, str):
        return Response(status, {"content-type": "text/plain; charset=utf-8"}, TextBody(body))
    return Response(status, {"content-type": "application/json"}, JsonBody(plain(body)))


class NodeWatcher(Handler, ToolHandler, KnowsTools):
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
        self.needs_hooks = not named.tool_names.isdisjoint(mocks)
        if self.needs_hooks:
            require_hooks()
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

    @property
    def unused_mocks(self) -> list[str]:
        """The mocks that gave no answer, either now or inside a tool that was replayed."""
        return sorted(name for name in self.mocks if not self._served[name])

    def missing_call(self, needed: Mapping[str, int]) -> str | None:
        """Why an attempt fails if a mock was called less often than it needs to give its cells.

        A count of 0 is for a mock whose columns the dataset lacks, and which must not be called.
        """
        for name, count in needed.items():
            if self._served[name] and not count:
                return (
                    f'the mock of "{name}" in the mocks file names a column that this test\'s '
                    "dataset lacks. Correct the name, or give the test a mock of its own."
                )
            if (served := self._served[name]) < count:
                what = f"gave only {served} of the {count} answers" if served else "was not called"
                return (
                    f'the mock of "{name}" holds a column and {what}, so the agent never saw that '
                    "cell. Send a message that makes the agent call it."
                )
        return None

    def _finish_webhooks(self) -> None:
        for run, collector, began in self._under_way:
            if run.status == "pending" and collector.ending:
                status, body = 0, None
                if response := collector.response:
                    # A cassette may hold JSON as text, to keep its bytes.
                    data, kind = response.body.to_bytes(), response.headers.get("content-type", "")
                    status, body = response.status, parse_response_body(data, kind).value
                run.output = _webhook_output(status, body)
                run.status = "ok" if 0 < status < 400 else "error"
                run.error, run.replayed = collector.error or None, collector.replayed
                run.duration_ms = (collector.ended_at - began) * 1000

    def _begin(
        self, name: str, given: Any, *, is_answered: bool = False
    ) -> tuple[NodeRun, MockAnswer | None]:
        run, answer = NodeRun(name, self.named.nodes[name].type, given), None
        with self._lock:
            self.steps_before.append(self._count_steps())
            self._runs.append(run)
            if not is_answered and (mock := self.mocks.get(name)):
                answer = mock.answers[min(self._served[name], len(mock.answers) - 1)]
                self._served[name] += 1
        for tool_scope in tool_scopes():
            tool_scope.nodes.append(partial(self._as_stored, run))
        if answer:
            run.mocked, run.duration_ms, run.error = True, 0.0, answer.error
            run.output = answer.output
            if run.type == "webhook":
                run.output = _webhook_output(answer.status, copy.deepcopy(answer.body))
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

    def known_tool(self, use: ToolUse) -> KnownTool | None:
        """A node is a tool by its type. So is a function that only a mock without a type names."""
        if (name := self.named.node_of(use)) is None:
            return None
        node, mock = self.named.nodes[name], self.mocks.get(name)
        if node.target == name and mock and not mock.type:
            return known_tool(use, use.name, arguments_of)
        return known_tool(use, name, arguments_of if node.type == "tool" else None)

    def takes_tool(self, use: ToolUse) -> bool:
        """Whether a mock would answer the call."""
        return self.named.node_of(use) in self.mocks

    def refuse_tool(self, use: ToolUse, *, late: bool) -> Exception | None:
        """A node must not run unless it is known whose mocks apply."""
        if late or self.named.node_of(use) is None:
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
        # If a framework's tool is a mocked function, no recording may answer before the mock.
        if not use.function and self.mocks and (names := self.named.targets.names):
            use.mocked |= any(name_in(names, f) in self.mocks for f in functions_in(use.tool))
        if self is _responsible({watcher: watcher.named.node_of(use) for watcher in watchers}):
            self._take(use, self.named.node_of(use) or "")

    def _take(self, use: ToolUse, name: str) -> None:
        given = {key: value for key, value in use.arguments.items() if key not in ("self", "cls")}
        # A call that a fault has made fail leaves the mock's answer for the next try.
        run, answer = self._begin(name, plain(given), is_answered=use.taken)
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


def _responsible(nodes: Mapping[NodeWatcher, str | None]) -> NodeWatcher | None:
    """The innermost watcher that mocks its name for a node, or else the innermost that knows it."""
    knowing = [watcher for watcher, name in nodes.items() if name in watcher.named.nodes]
    mocking = [watcher for watcher in knowing if nodes[watcher] in watcher.mocks]
    return next(reversed(mocking or knowing), None)


def _restore(watchers: list[NodeWatcher], nodes: list[dict[str, Any]]) -> bool:
    pairs = []
    for stored in nodes:
        if watcher := _responsible(dict.fromkeys(watchers, stored["id"])):
            pairs.append((watcher, stored))
    if any(watcher.mock_hash(stored["id"]) != stored["mock"] for watcher, stored in pairs):
        return False
    for watcher, stored in pairs:
        watcher.restore(stored)
    return True
