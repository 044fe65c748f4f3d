"""What an agent did in one trial. Checks read this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from agentic_test.cassette.take import Take
from agentic_test.dialects.conversation import Usage
from agentic_test.evals.executor import TrialExecutor
from agentic_test.settings_schema import Node
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.trace.model import ModelCall, Trace
from agentic_test.trace.nodes import NodeRun
from agentic_test.trace.tool_calls import ToolCall

Status = Literal["replied", "handed_off", "no_reply"]


@dataclass(frozen=True, slots=True)
class Turn:
    """`reply` is None for silence. `output` is what the agent returned, before it became text."""

    message: str
    reply: str | None
    status: Status
    output: Any = None


@dataclass(eq=False)
class AgentRun:
    """The conversation so far. `error` says why the agent stopped, if it did."""

    trace: Trace
    turns: list[Turn] = field(default_factory=list)
    error: str | None = None
    duration: float | None = None
    _nodes: NodeWatcher | None = None
    _take: Take | None = None
    _executor: TrialExecutor = field(default_factory=TrialExecutor)

    @property
    def answer(self) -> str | None:
        """What the agent returned in its last turn."""
        return self.turns[-1].reply if self.turns and not self.error else None

    @property
    def output(self) -> Any:
        return self.turns[-1].output if self.turns and not self.error else None

    @property
    def status(self) -> Status | None:
        return self.turns[-1].status if self.turns and not self.error else None

    @property
    def calls(self) -> list[ModelCall]:
        return self.trace.calls

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.trace.tool_calls

    @property
    def steps(self) -> int:
        return self.trace.steps

    @property
    def usage(self) -> Usage:
        return self.trace.usage

    @property
    def node_runs(self) -> list[NodeRun]:
        """The runs of the nodes that the settings name."""
        return self._nodes.runs if self._nodes else []

    @property
    def named_nodes(self) -> Mapping[str, Node]:
        return self._nodes.named.nodes if self._nodes else {}

    @property
    def tools_offered(self) -> list[str]:
        return list({str(tool["name"]): None for call in self.calls for tool in call.tools})

    def transcript(self) -> str:
        silence = {"handed_off": "(handed off to a person)", "no_reply": "(no reply)"}
        return "\n\n".join(
            f"User: {turn.message}\n\nAgent: {turn.reply or silence.get(turn.status, '')}"
            for turn in self.turns
        )

    def _remembered(self, name: str, given: dict[str, Any], work: Callable[[], Any]) -> Any:
        return self._take.remembered(name, given, work) if self._take else work()
