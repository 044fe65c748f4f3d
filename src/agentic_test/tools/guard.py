"""`RealToolGuard`: in a case with `realTools`, a tool runs for real only if that list names it."""

import json
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.handler import ModelCallHandler
from agentic_test.dialects.json_access import Json, objs, text
from agentic_test.dialects.routing import route_of
from agentic_test.errors import FakeError
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.tools.targets import suggest_import_path
from agentic_test.trace.tool_calls import KnowsTools, caller_of_tool
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.tool_dispatch import Reach, ToolHandler, ToolUse, require_hooks, tool_scopes

# The application runs these, and a request gives them no name.
_NAMELESS_TOOLS = ("shell", "local_shell", "apply_patch", "computer")


def offered_tools(dialect: Dialect, request: Json) -> Iterator[str]:
    """The tools in a request that act on the application's side."""
    if dialect.runs_tools(request):
        yield "mcp"
    own, _ = dialect.without_provider_tools(request)
    yield from (str(tool["name"]) for tool in dialect.tools(own))
    for tool in objs(request, "tools"):
        # A shell runs on the application's side, unless it is given a container.
        is_hosted = text(tool, "environment", "type").startswith("container")
        if "name" not in tool and text(tool, "type").startswith(_NAMELESS_TOOLS) and not is_hosted:
            yield text(tool, "type")


class RealToolGuard(ModelCallHandler, ToolHandler):
    """Refuses each tool that has no mock. It must come before its watcher in the scope.

    A tool that we would not see run cannot be refused when it is called. So the request that offers
    it to the model is refused instead.
    """

    layer = Layer.MOCK
    needs_hooks = True

    def __init__(
        self, watcher: NodeWatcher, allowed: Sequence[str], exclude: tuple[str, ...]
    ) -> None:
        require_hooks()
        self._watcher, self._allowed, self.exclude = watcher, allowed, exclude
        nodes = watcher.named.nodes
        # The declared nodes, by each name that a model may know them by.
        self._nodes = {n.target.rpartition(":")[2]: name for name, n in nodes.items() if n.target}
        self._nodes |= {name: name for name in nodes.keys() - watcher.named.tool_names}
        self._reach: dict[str, Reach] = {}
        self._offered: set[str] = set()
        self._offered_nodes: set[str] = set()

    def _allows(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self._allowed)

    def _refusal(self, problem: str, names: Sequence[str]) -> FakeError:
        allowed = json.dumps([*self._allowed, *names])
        error = FakeError(f'{problem}\nOr let it run for real, with "realTools": {allowed}')
        self._watcher.refused = self._watcher.refused or error
        return error

    def note_tools(self, names: Collection[str], reach: Reach) -> None:
        """Note which tools we would see run."""
        self._reach |= dict.fromkeys(names, reach)

    def handle(self, call: Call) -> None:
        """Refuse a request that offers the model a tool which no mock could replace."""
        if (route := route_of(call.request)) is None:
            return
        unseen = []
        for name in offered_tools(route.dialect, call.request.body.fields):
            self._offered.add(name)
            if name in self._nodes:
                self._offered_nodes.add(self._nodes[name])
            elif self._reach.get(name, "unreachable") == "unreachable" and not self._allows(name):
                unseen.append(name)
        if unseen:
            tables = "".join(
                f'\n[tool.agentic-test.nodes.{name}]\ntype = "tool"\n'
                f'target = "{suggest_import_path(name)}"'
                for name in unseen
            )
            raise self._refusal(
                f"This case runs no real tool, and no mock can replace {', '.join(unseen)}: no "
                f"framework that we know runs it. Name its function in pyproject.toml:{tables}",
                unseen,
            )

    def _is_called_in_code(self, use: ToolUse) -> bool:
        """Whether `tools` names a function that runs neither inside nor for an allowed tool."""
        if use.outer or tool_scopes() or caller_of_tool():
            return False
        if use.name not in self._offered and any(map(self._allows, self._offered)):
            return False  # It may do the work of that tool.
        knowing = (handler for handler in use.handlers if isinstance(handler, KnowsTools))
        return any(handler.known_tool(use) for handler in knowing)

    def handle_tool(self, use: ToolUse) -> None:
        """Refuse a call of a tool that no mock answers."""
        named, name = self._watcher.named, use.name
        if use.function:
            name = named.node_of(use) or ""
            if not name and self._is_called_in_code(use):
                name = use.name
            elif not (name in self._offered_nodes or (name and named.nodes[name].type == "tool")):
                return
        elif self._nodes.get(name) in (*self._watcher.mocks, *named.urls):
            return  # The watcher takes it further in.
        if not (use.mocked or self._allows(name) or self._allows(use.name)):
            error = self._refusal(
                f"This case runs no real tool, and {name} has no mock. Add one to its nodeMocks.",
                [name],
            )
            use.answer, use.mocked = lambda: use.from_error(error), True
