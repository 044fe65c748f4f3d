"""`Conversation`: what to implement for a kind of agent, and how an agent's turn ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from agentic_test.errors import AgenticTestError
from agentic_test.evals.agent_run import AgentRun, Status
from agentic_test.evals.agents.copies import global_use, own_copy
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.messages import Answer, Said, UserMessage
from agentic_test.redaction.messages import excerpt, safe_to_show
from agentic_test.trace.nodes import plain
from agentic_test.wire.jsontext import NOT_JSON, compact, parse

USE_A_FUNCTION = "Use a function as the agent"


class CannotTakeError(AgenticTestError):
    """The agent cannot take what the case gives it. The attempt fails with just this message."""


class UnfinishedTurnError(RuntimeError):
    """A framework gave back a failure as if it were an answer."""


@dataclass(frozen=True, slots=True)
class AgentResult:
    """Return this from an agent to say how its turn ended: replied, handed_off, no_reply or paused.

    A paused turn may list in `waits_for` what a person is to answer.
    """

    reply: Any = None
    status: Status | None = None
    waits_for: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.status is not None and self.status not in get_args(Status):
            raise ValueError(f"status is one of {', '.join(get_args(Status))}, not {self.status!r}")
        if not isinstance(self.waits_for, list | tuple):
            object.__setattr__(self, "waits_for", [self.waits_for])
        if self.waits_for and self.status != "paused":
            raise ValueError('waits_for goes only with status="paused".')


def waiting_call(name: str, arguments: Any) -> dict[str, Any]:
    """An item of `waits_for`."""
    if isinstance(arguments, str) and (value := parse(arguments)) is not NOT_JSON:
        arguments = value
    return {"tool": name, "arguments": arguments or {}}


def paused(waits_for: Sequence[Any], reply: Any = None) -> AgentResult:
    """The result of a turn that waits for these."""
    return AgentResult(reply, "paused", waits_for)


def history_of(
    run: AgentRun, attached: Callable[[Attachment], Any] | None = None
) -> list[dict[str, Any]]:
    """The case's history and the turns so far, as messages with a `role` and a `content`.

    A message with files also has `attachments`, if `attached` gives their form.
    """
    messages: list[dict[str, Any]] = [{"role": m.role, "content": m.content} for m in run.history]
    for turn in run.turns:
        if isinstance(said := turn.said, UserMessage):
            messages.append({"role": "user", "content": said.text})
            if attached and said.attachments:
                messages[-1]["attachments"] = list(map(attached, said.attachments))
        if turn.reply is not None:
            messages.append({"role": "assistant", "content": turn.reply})
    return messages


def text_of(output: Any) -> str | None:
    """A reply as text. Blank text is silence, and a structured reply is its JSON."""
    if output is not None and not isinstance(output, str):
        output = compact(plain(output))
    return output if output and not output.isspace() else None


def why_paused(run: AgentRun) -> str:
    """The start of a message about a paused turn."""
    if not run.waits_for:
        return "the agent is paused"
    return f"the agent is paused for {excerpt(compact(safe_to_show(plain(run.waits_for))))}"


class Conversation:
    """One attempt's talk with an agent. Implement `say`, and `resume` if a turn can pause.

    Both may be async, and return the agent's output or an `AgentResult`. The agent is to start
    from `run.history`. Raise CannotTakeError for a history or an attachment that it cannot take.
    """

    # Whether a plain message can follow a paused turn.
    takes_message_while_paused = False

    def __init__(self, agent: Any, run: AgentRun, deps: Any) -> None:
        self.agent, self.run, self.deps = agent, run, deps
        self.start()

    def start(self) -> None:
        """Set up what the turns share."""

    def named_deps(self, used_as: str) -> dict[str, Any]:
        """A copy of `deps`, for an agent that takes them by name."""
        if self.deps is not None and not isinstance(self.deps, Mapping):
            kind = type(self.deps).__name__
            raise CannotTakeError(f"deps become {used_as}, so give a dict, not a {kind}")
        return own_copy(dict(self.deps or {}))

    def vars_and_deps(self, used_as: str) -> dict[str, Any]:
        """The same, with the case's `vars`."""
        return self.run.vars | self.named_deps(used_as)

    def own_agent(
        self, is_part: Callable[[Any], bool], adjust: Callable[[Any], None] | None = None
    ) -> Any:
        """A copy of the agent for this attempt alone. The arguments are those of `own_copy`."""
        if found := global_use(self.agent, is_part):
            raise CannotTakeError(
                f"{found}, so it would not see this attempt's copy of the agent. Use `factory` "
                "to make a new agent for each attempt, with tools that refer to that one."
            )
        return own_copy(self.agent, is_part, adjust)

    def needs_approval(self) -> CannotTakeError:
        """The error for a value that is given to a pause which takes only yes or no."""
        return CannotTakeError(
            f"{why_paused(self.run)}, which takes no value. Answer with {{approve: true}} or "
            "{approve: false}."
        )

    def needs_value(self, reason: str) -> CannotTakeError:
        """The error for a yes or no that is given to a pause which takes a value."""
        return CannotTakeError(
            f"{why_paused(self.run)}, {reason}. Give the result with {{resume: VALUE}}."
        )

    def method_for(self, said: Said) -> Callable[[Any], Any]:
        """`say` or `resume`. Raises CannotTakeError if the last turn does not allow it."""
        is_paused = self.run.status == "paused"
        if isinstance(said, UserMessage):
            if is_paused and not self.takes_message_while_paused:
                raise CannotTakeError(
                    f"{why_paused(self.run)}, and cannot take a message. Answer it first with "
                    "{approve: true}, {approve: false} or {resume: VALUE}."
                )
            return self.say
        if not is_paused:
            raise CannotTakeError(
                "the case answers a pause, but the agent did not wait for a person: its last turn "
                f"ended as {self.run.status or 'nothing'}."
            )
        return self.resume

    def say(self, message: UserMessage) -> Any:
        """Send a message."""
        raise NotImplementedError

    def resume(self, answer: Answer) -> Any:
        """Answer a paused turn."""
        raise CannotTakeError("this kind of agent cannot be resumed")
