"""`AgentRun`: what an agent did in one attempt. Checks read it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from agentic_test.api.take import Take
from agentic_test.dialects.conversation import Usage
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.evals.executor import Executor
from agentic_test.evals.messages import Answer, EarlierMessage, Said
from agentic_test.project.schema import Node
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.trace.model import ModelCall, Trace, TraceMark
from agentic_test.trace.nodes import NodeRun
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.wire.jsontext import NOT_JSON, parse

Status = Literal["replied", "handed_off", "no_reply", "paused"]


def status_of(reply: str | None) -> Status:
    """The status of a turn whose agent did not give one."""
    return "replied" if reply else "no_reply"


@dataclass(frozen=True, slots=True)
class Turn:
    """One message to the agent, and how the agent answered it.

    `reply` is None if the agent said nothing. `output` is what it returned, before that became
    text. `message` is `said` as text. A paused turn has in `waits_for` what a person is to answer:
    `{"tool": NAME, "arguments": {...}}` for a tool call, or else the agent's own value.
    """

    message: str
    reply: str | None
    status: Status
    output: Any = None
    said: Said | None = None
    waits_for: tuple[Any, ...] = ()

    @property
    def reply_or_silence(self) -> str:
        """The agent's side of the turn, as a transcript has it."""
        if self.status == "paused":
            return f"{self.reply or ''} (paused until a person answers)".lstrip()
        silence = {"handed_off": "(handed off to a person)", "no_reply": "(no reply)"}
        return self.reply or silence.get(self.status, "")


class _TurnStart(NamedTuple):
    """How far a run had come when a turn began."""

    trace: TraceMark
    turns: int
    node_runs: int
    duration: float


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
    _turn_starts: tuple[_TurnStart, ...] = field(default=(), repr=False)
    # In the run of one turn: the turns and the number of node runs that it leaves out.
    _earlier_turns: tuple[Turn, ...] = field(default=(), repr=False)
    _earlier_node_runs: int = field(default=0, repr=False)

    def begin_turn(self) -> TraceMark:
        """Note that the agent is about to be spoken to. The attempt calls this."""
        counts = len(self.turns), len(self.node_runs)
        self._turn_starts += (_TurnStart(self.trace.mark(), *counts, self.duration or 0),)
        return self._turn_starts[-1].trace

    def last_turn(self) -> "AgentRun":
        """The last turn as a run of its own, with only its reply, calls, tools, nodes and time."""
        if self._earlier_turns:
            return self
        if not self._turn_starts:
            raise ValueError("only an eval case knows where its last turn began")
        return self._since(self._turn_starts[-1])

    def _since(self, start: _TurnStart) -> "AgentRun":
        if not start.turns:
            return replace(self, history=())
        return replace(
            self,
            trace=self.trace.since(start.trace),
            turns=self.turns[start.turns :],
            duration=(self.duration or 0) - start.duration,
            history=(),
            _earlier_turns=tuple(self.turns[: start.turns]),
            _earlier_node_runs=start.node_runs,
        )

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
    def waits_for(self) -> tuple[Any, ...]:
        """What the last turn waits for, if it is paused."""
        return self._last_turn.waits_for if self._last_turn else ()

    @property
    def asked(self) -> str:
        """What the last reply answers, as a judge is shown it.

        That is the last message, with the case's history before it and any answers after it.
        """
        said: list[str] = []
        for turn in reversed([*self._earlier_turns, *self.turns]):
            said.insert(0, turn.message)
            if not isinstance(turn.said, Answer):
                break
        if self.history:
            before = replace(self, turns=self.turns[: -len(said)]).transcript()
            return f"{before}\n\nUser: " + "\n".join(said)
        return "\n".join(said)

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
        return self._context.nodes.runs[self._earlier_node_runs :] if self._context.nodes else []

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
        speakers = {"user": "User (earlier)", "assistant": "Agent (earlier)"}
        earlier = [f"{speakers[message.role]}: {message.content}" for message in self.history]
        turns = [f"User: {turn.message}\n\nAgent: {turn.reply_or_silence}" for turn in self.turns]
        return "\n\n".join(earlier + turns)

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


def turn_number(run: AgentRun) -> int | None:
    """The number of the run's last turn in the whole conversation, from 1. None before that."""
    # A turn that ended in an error is not among the turns.
    return len(run._earlier_turns) + len(run.turns) + bool(run.error) or None  # noqa: SLF001


def latest_turn(run: AgentRun, has_it: Callable[[AgentRun], bool]) -> int | None:
    """The number of the latest turn from which on the run has what it is known to have.

    It is None if the run does not know where its turns began.
    """
    starts = run._turn_starts  # noqa: SLF001
    if run._earlier_turns:  # noqa: SLF001
        return turn_number(run)
    for start in reversed(starts):
        if not start.turns or has_it(run._since(start)):  # noqa: SLF001
            return start.turns + 1
    return None
