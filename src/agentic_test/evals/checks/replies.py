"""Which replies a check on text reads, and what else a user may have been shown."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.evals.agent_run import AgentRun, Turn, latest_turn, turn_number
from agentic_test.evals.checks.check import Check, Finding
from agentic_test.evals.checks.equality import parts_of
from agentic_test.evals.checks.evidence import NoEvidence, finished
from agentic_test.evals.checks.logic import combined
from agentic_test.trace.turns import made_by_sub_agents

Replies = Literal["last", "some", "each"]


def beside_tool_calls(run: AgentRun) -> list[str]:
    """What the model wrote as it called tools. A chat shows that, unless a sub-agent wrote it."""
    own = zip(run.calls, made_by_sub_agents(run.calls), strict=True)
    calls = [call for call, is_inside in own if call.tool_calls and not is_inside]
    texts = (text for call in calls for text in (without_reasoning(call.text), call.commentary))
    return [text for text in texts if text.strip()]


def tool_of(waiting: Any) -> str | None:
    """The tool that an item of `waits_for` names, if it names one."""
    name = waiting.get("tool") if isinstance(waiting, dict) else None
    return name if isinstance(name, str) else None


def questions_in(waits_for: Iterable[Any]) -> list[str]:
    """The texts and numbers that a pause puts to a person, apart from a tool and its arguments."""
    asked = [
        [v for key, v in one.items() if key not in ("tool", "arguments")] if tool_of(one) else one
        for one in waits_for
    ]
    return [str(part) for part in parts_of(asked) if isinstance(part, str | int | float)]


def questions_of(run: AgentRun) -> list[str]:
    """The same for every pause of a run."""
    return questions_in(one for turn in run.turns for one in turn.waits_for)


class OnReplies(Check):
    """A check on the last reply, or with `replies` on some or each of them. Silence is no reply."""

    replies: Replies = "last"

    @property
    def _subject(self) -> str:
        return "the answer" if self.replies == "last" else f"{self.replies} reply"

    def _examine_last(self, run: AgentRun) -> Finding:
        """Decide whether the check holds of the last reply."""
        raise NotImplementedError

    def _further_texts(self, run: AgentRun) -> Iterable[tuple[str, str]]:
        """What counts as a reply besides those that the agent returned, each with a label."""
        return []

    def _examine_up_to(self, run: AgentRun, turns: int) -> Finding:
        finding = self._examine_last(part := replace(run, turns=run.turns[:turns]))
        return replace(finding, turn=finding.turn or turn_number(part))

    def _examine_further(self, run: AgentRun, label: str, text: str) -> Finding:
        finding = self._examine_last(replace(run, turns=[Turn("", text, "replied", text)]))
        if not finding.holds:  # It decides nothing, so its turn is not worth a search.
            return finding
        turn = latest_turn(run, lambda part: (label, text) in self._further_texts(part))
        return replace(finding, turn=turn)

    def _questions(self, run: AgentRun) -> Iterator[tuple[str, Callable[[], Finding]]]:
        """The check on each reply, with a label for that reply."""
        for number, turn in enumerate(run.turns, 1):
            if turn.reply:
                yield f"in turn {number}", partial(self._examine_up_to, run, number)
        for label, text in self._further_texts(run):
            yield label, partial(self._examine_further, run, label, text)

    def examine(self, run: AgentRun) -> Finding:
        if self.replies == "last":
            return self._examine_last(run)
        finished(run)
        if questions := list(self._questions(run)):
            return combined(questions, needs_all=self.replies == "each")
        if self.replies == "each":
            raise NoEvidence("the agent gave no reply")
        return Finding(False, "the agent gave no reply")
