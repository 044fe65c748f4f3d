"""`Conversation`: what to implement for a kind of agent, and how an agent's turn ends."""

from dataclasses import dataclass
from typing import Any, get_args

from agentic_test.evals.agent_run import AgentRun, Status
from agentic_test.evals.messages import Answer, UserMessage
from agentic_test.trace.nodes import plain
from agentic_test.wire.jsontext import compact


@dataclass(frozen=True, slots=True)
class AgentResult:
    """Return this from an agent to say how its turn ended: replied, handed_off or no_reply."""

    reply: Any = None
    status: Status | None = None

    def __post_init__(self) -> None:
        if self.status not in (None, *get_args(Status)):
            raise ValueError(f"status is one of {', '.join(get_args(Status))}, not {self.status!r}")


def history_of(run: AgentRun) -> list[dict[str, str]]:
    """The case's history and the turns so far, as messages with a `role` and a `content`."""
    earlier = [{"role": message.role, "content": message.content} for message in run.history]
    return earlier + [
        {"role": role, "content": said}
        for turn in run.turns
        for role, said in (("user", turn.message), ("assistant", turn.reply))
        if said is not None
    ]


def text_of(output: Any) -> str | None:
    """A reply as text. Blank text is silence, and a structured reply is its JSON."""
    if output is not None and not isinstance(output, str):
        output = compact(plain(output))
    return output if output and not output.isspace() else None


class Conversation:
    """One attempt's talk with an agent. Implement `say`, and `resume` if a turn can pause.

    Both may be async, and return the agent's output or an `AgentResult`. The agent is to start
    from `run.history`.
    """

    def __init__(self, agent: Any, run: AgentRun, deps: Any) -> None:
        self.agent, self.run, self.deps = agent, run, deps
        self.start()

    def start(self) -> None:
        """Set up what the turns share."""

    def say(self, message: UserMessage) -> Any:
        """Send a message."""
        raise NotImplementedError

    def resume(self, answer: Answer) -> Any:
        """Answer a paused turn."""
        raise TypeError("this kind of agent cannot be resumed")
