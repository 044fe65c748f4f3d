"""`AgentRun`: what an agent did in one attempt. Checks read it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from agentic_test.api.take import Take
from agentic_test.dialects.conversation import Usage
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.evals.executor import Executor
from agentic_test.evals.messages import EarlierMessage
from agentic_test.project.schema import Node
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.trace.model import ModelCall, Trace
from agentic_test.trace.nodes import NodeRun
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.wire.jsontext import NOT_JSON, parse

Status = Literal["replied", "handed_off", "no_reply"]


def status_of(reply: str | None) -> Status:
    """The status of a turn whose agent did not give one."""
    return "replied" if reply else "no_reply"


@dataclass(frozen=True, slots=True)
class Turn:
    """One message to the agent, and how the agent answered it.

    `reply` is None if the agent said nothing. `output` is what it returned, before that became
    text.
    """

    message: str
    reply: str | None
    status: Status
    output: Any = None


def is_text_of(call: ModelCall, reply: str) -> bool:
    """Whether a reply holds what the model wrote in this call, or is the JSON value of that."""
    written = without_reasoning(call.text).strip()
    if written and written in reply:
        return True
    return (value := parse(written)) is not NOT_JSON and value == parse(reply)


@dataclass
class AttemptContext:
    """The parts of a running attempt that its `AgentRun` uses. Outside one there are none."""

    nodes: NodeWatcher | None = None
    take: Take | None = None
    executor: Executor = field(default_factory=Executor)


@dataclass(eq=False)
class AgentRun:
    """The conversation so far, with the model calls behind it.

    `error` says why the agent stopped, if it did. `duration` is the agent's own time in seconds.
    `vars`, `reference`, `tags` and `history` are those of the case.
    """

    trace: Trace
    turns: list[Turn] = field(default_factory=list)
    error: str | None = None
    duration: float | None = None
    _context: AttemptContext = field(default_factory=AttemptContext, repr=False)
    vars: dict[str, Any] = field(default_factory=dict)
    reference: Any = None
    tags: tuple[str, ...] = ()
    history: tuple[EarlierMessage, ...] = ()

    @property
    def _last_turn(self) -> Turn | None:
        return self.turns[-1] if self.turns and not self.error else None

    @property
    def answer(self) -> str | None:
        """The agent's last reply as text. None if it said nothing or stopped with an error."""
        return self._last_turn.reply if self._last_turn else None

    @property
    def output(self) -> Any:
        """What the agent returned in its last turn, before that became text."""
        return self._last_turn.output if self._last_turn else None

    @property
    def status(self) -> Status | None:
        """How the last turn ended. None if the agent stopped with an error."""
        return self._last_turn.status if self._last_turn else None

    @property
    def calls(self) -> list[ModelCall]:
        """The agent's answered model calls."""
        return self.trace.calls

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls that the model asked the application to run."""
        return self.trace.tool_calls

    @property
    def steps(self) -> int:
        """The number of answered model calls."""
        return self.trace.steps

    @property
    def usage(self) -> Usage:
        """The tokens of all the agent's model calls."""
        return self.trace.usage

    @property
    def node_runs(self) -> list[NodeRun]:
        """The runs of the nodes that the settings name."""
        return self._context.nodes.runs if self._context.nodes else []

    @property
    def named_nodes(self) -> Mapping[str, Node]:
        """The nodes that the settings name."""
        return self._context.nodes.named.nodes if self._context.nodes else {}

    @property
    def tools_offered(self) -> list[str]:
        """The names of the tools that any request offered to the model."""
        return list({str(tool["name"]): None for call in self.calls for tool in call.tools})

    @property
    def replaying(self) -> bool:
        """Whether this attempt replays its take, and so may make no live call."""
        return self._context.take is not None and self._context.take.replaying

    def transcript(self) -> str:
        """The conversation as text, as a judge is shown it."""
        silence = {"handed_off": "(handed off to a person)", "no_reply": "(no reply)"}
        return "\n\n".join(
            f"User: {turn.message}\n\nAgent: {turn.reply or silence.get(turn.status, '')}"
            for turn in self.turns
        )

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a sync or async function and return its result. This lets a check use async code."""
        return self._context.executor.call(function, *args, **kwargs)

    def remember(self, name: str, given: dict[str, Any], work: Callable[[], Any]) -> Any:
        """Call `work` and keep its result in the take. On replay, return the kept result instead.

        `given` and the result are JSON values. If `given` changes, the take is stale. Without a
        take, this just calls `work`.
        """
        take = self._context.take
        return take.remember(name, given, work) if take else work()
