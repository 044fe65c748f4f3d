"""`mock_nodes`: mock nodes for a block of Python."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pydantic import ValidationError

from agentic_test.errors import FakeError
from agentic_test.project.schema import Node
from agentic_test.project.settings import find_project
from agentic_test.tools.mock_schema import Mock
from agentic_test.tools.nodes import NodeSet, NodeWatcher, mock_problem
from agentic_test.tools.targets import suggest_import_path
from agentic_test.trace.capture import Capture
from agentic_test.validation_messages import cause_of, did_you_mean
from agentic_test.wire import interception


def read_mocks(mocks: Mapping[str, Any]) -> dict[str, Mock]:
    """Check mocks given in Python, where one answer is a static mock and a list is a sequence."""
    read = {}
    for name, given in mocks.items():
        if isinstance(given, list):
            given = {"responses": given}
        elif isinstance(given, dict) and given.keys().isdisjoint(Mock.model_fields):
            given = {"response": given}
        elif not isinstance(given, dict | Mock):
            raise FakeError(f'The mock of "{name}" is wrong: write it as {{"output": {given!r}}}.')
        try:
            read[name] = Mock.model_validate(given)
        except ValidationError as error:
            cause = cause_of(error.errors()[0], Mock.model_json_schema())
            raise FakeError(f'The mock of "{name}" is wrong: {cause}') from None
    return read


def _refuse_unused_mock(name: str, calls: Capture, nodes: list[str]) -> None:
    """Raise if a mock by name never answered because its tool is out of reach or does not exist."""
    trace = calls.new_trace()
    if any(c.name == name and c.has_result and c.is_unwatched for c in trace.tool_calls):
        raise FakeError(
            f"The tool {name} ran without its mock, because no framework that we know ran it. Name "
            f'its function instead, as in "{suggest_import_path(name)}".'
        )
    offered = [str(tool["name"]) for call in trace.calls for tool in call.tools]
    if name not in (known := [*nodes, *calls.tool_log.reach, *offered]):
        raise FakeError(
            f'"{name}" is not a node in the settings, nor a tool that the agent has, so it cannot '
            f"be mocked.{did_you_mean(name, known)}"
        )


@contextmanager
def mock_nodes(mocks: Mapping[str, Any], *, strict: bool = False) -> Iterator[NodeWatcher]:
    """Mock nodes during a block. It yields an object whose `runs` lists every node that ran.

    A key is a node from the settings, a `module:function`, a URL pattern, or the name by which the
    model knows a tool of a framework or of an MCP server. With `strict`, a webhook that has no mock
    is refused.
    """
    project, read = find_project(), read_mocks(mocks)
    nodes = dict(project.settings.nodes) if project.table else {}
    for name, mock in list(read.items()):
        same = (known for known, node in nodes.items() if name in (node.target, node.url))
        if name not in nodes and (known := next(same, None)):
            read[name := known] = read.pop(nodes[known].target or nodes[known].url or "")
        elif name not in nodes and "/" in name:
            nodes[name] = Node(type="webhook", url=name)
        elif name not in nodes and ":" in name:
            nodes[name] = Node(type=mock.type or "function", target=name)
        elif name not in nodes and not mock.misfit("tool"):
            nodes[name] = Node.model_construct(type="tool")
        if problem := mock_problem(name, mock, nodes):
            raise FakeError(problem)
    handler = NodeWatcher(NodeSet(project, nodes), read, strict=strict)
    by_name, calls = handler.named.tool_names, Capture(project.exclude)
    with ExitStack() as stack:
        stack.enter_context(handler.named.in_place())
        if by_name:
            stack.enter_context(calls)
        stack.enter_context(interception.attached(handler))
        yield handler
    for name in sorted(by_name - {run.id for run in handler.runs}):
        _refuse_unused_mock(name, calls, [known for known in nodes if known not in by_name])
    if error := handler.refused or handler.uncertain:
        raise error
