"""Which replies a check on text reads, and what else a user may have been shown."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.evals.agent_run import AgentRun, Turn
from agentic_test.evals.checks.check import Check, Finding, NoEvidence, has_spoken
from agentic_test.evals.checks.logic import combined
from agentic_test.trace.turns import made_by_sub_agents

Replies = Literal["last", "some", "each"]


def beside_tool_calls(run: AgentRun) -> list[str]:
    """What the model wrote as it called tools. A chat shows that, unless a sub-agent wrote it."""
    own = zip(run.calls, made_by_sub_agents(run.calls), strict=True)
    calls = [call for call, is_inside in own if call.tool_calls and not is_inside]
    texts = (text for call in calls for text in (without_reasoning(call.text), call.commentary))
    return [text for text in texts if text.strip()]


class OnReplies(Check):
    """A check on the last reply, or with `replies` on some or each of them. Silence is no reply."""

    replies: Replies = "last"

    @property
    def _subject(self) -> str:
        return "the answer" if self.replies == "last" else f"{self.replies} reply"

    def _examine_last(self, run: AgentRun) -> Finding:
        """Decide whether the check holds of the last reply."""
        raise NotImplementedError

    def _further_texts(self, run: AgentRun) -> list[str]:
        """What counts as a reply besides those that the agent returned."""
        return []

    def _endings(self, run: AgentRun) -> Iterator[tuple[str, list[Turn]]]:
        """The conversation up to each reply, with a label for that reply."""
        for number, turn in enumerate(run.turns, 1):
            if turn.reply:
                yield f"in turn {number}", run.turns[:number]
        for text in self._further_texts(run):
            yield "beside a tool call", [Turn("", text, "replied", text)]

    def examine(self, run: AgentRun) -> Finding:
        if self.replies == "last":
            return self._examine_last(run)
        has_spoken(run)
        questions = [
            (label, partial(self._examine_last, replace(run, turns=turns)))
            for label, turns in self._endings(run)
        ]
        if questions:
            return combined(questions, needs_all=self.replies == "each")
        if self.replies == "each":
            raise NoEvidence("the agent gave no reply")
        return Finding(False, "the agent gave no reply")
