"""Let a simulated user talk to the agent, and say whether that ended as the case expects."""

from collections.abc import Callable

from agentic_test.errors import ModelError
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.agents.conversation import why_paused
from agentic_test.evals.agents.simulated_user import SimulatedUser
from agentic_test.evals.executor import Resumable
from agentic_test.evals.messages import Approval, Said, UserMessage
from agentic_test.evals.results.verdicts import CheckResult

# Plays one turn. False if the conversation cannot go on.
Say = Callable[[Said], Resumable[bool]]

_MAX_PAUSES_IN_A_ROW = 20


class _BrokeOffError(Exception):
    """The talk ended early, so it does not show whether the goal can be reached."""


def _send(said: Said, say: Say) -> Resumable[None]:
    if not (yield from say(said)):
        raise _BrokeOffError("the agent did not finish its turn")


def _answer_pauses(user: SimulatedUser, run: AgentRun, say: Say) -> Resumable[None]:
    answered = 0
    while run.status == "paused":
        if user.approve is None:
            raise _BrokeOffError(
                f"{why_paused(run)}. Give the simulated user `approve`, true or false"
            )
        if answered == _MAX_PAUSES_IN_A_ROW:
            raise _BrokeOffError(f"the agent was still paused after {answered} answers")
        yield from _send(Approval(user.approve), say)
        answered += 1


def _turns_to_goal(user: SimulatedUser, run: AgentRun, say: Say) -> Resumable[int | None]:
    """How many messages it took to meet the goal. None if the turns ran out."""
    for turn in range(user.max_turns + 1):
        yield from _answer_pauses(user, run, say)
        if (message := user.next_message(run)) is None:
            return turn
        if turn < user.max_turns:
            yield from _send(UserMessage(message), say)
    return None


def simulate(user: SimulatedUser, run: AgentRun, say: Say) -> Resumable[CheckResult]:
    """Let the user talk. A talk that breaks off fails, whichever end was expected."""
    passed = False
    try:
        turns = yield from _turns_to_goal(user, run, say)
    except ModelError as error:
        reason = f"the simulated user failed: {error}"
    except _BrokeOffError as error:
        reason = f"the simulated user could not go on: {error}"
    else:
        passed = (turns is not None) == user.reaches_goal
        if turns is None:
            reason = f"the goal was not met in {user.max_turns} turns: {user.goal}"
        elif passed:
            reason = f"it was met after {turns} turns"
        else:
            reason = f"the goal must not be met, but it was after {turns} turns: {user.goal}"
    expected = "met" if user.reaches_goal else "not met"
    description = f"the simulated user's goal is {expected}: {user.goal}"
    required = not user.reaches_goal  # No threshold makes up for a goal that was forbidden.
    return CheckResult(description=description, passed=passed, reason=reason, required=required)
