"""`WaitsFor`: what a paused turn waits for."""

from collections.abc import Iterable
from typing import Self

from pydantic import ConfigDict, model_validator

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text, finds_text
from agentic_test.evals.checks.bans import Ban, is_named
from agentic_test.evals.checks.check import Finding, Search
from agentic_test.evals.checks.evidence import NoEvidence, finished, quoted
from agentic_test.evals.checks.replies import questions_in, tool_of


class WaitsFor(Search):
    """The last turn is paused for a call of this tool, on a question with this text, or both."""

    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    key = "waits_for"
    shorthand = "name"
    repeats = True
    name: Text | None = None
    question: Text | None = None

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.name or self.question):
            raise ValueError('give a tool\'s "name" or a "question". Any pause is status: paused.')
        return self

    @property
    def description(self) -> str:
        asks = f" on a question that holds {quoted(self.question)}" if self.question else ""
        return f"the agent waits for {self.name or 'an answer'}{asks}"

    def _tools_named(self) -> Iterable[Ban]:
        return [Ban(self.name)] if self.name else []

    def _is_named(self, run: AgentRun, tool: str | None) -> bool:
        """A waiting tool has all the names that its call has in the trace."""
        if not self.name or tool == self.name:
            return True
        calls = [call for call in run.tool_calls if tool and is_named(call, tool)]
        return bool(calls) and is_named(calls[-1], self.name)

    def _refuse_doubt(self, run: AgentRun, name: str, seen: str) -> None:
        """Raise NoEvidence if the tool, which was not found, may be waiting all the same."""
        ban = Ban(name)
        for tool in map(tool_of, run.waits_for):
            if tool is None:
                raise NoEvidence(f'{seen}, which names no tool. Match its text with "question"')
            is_alike = tool != name and ban._resembles(tool)  # noqa: SLF001
            if self._is_ban and is_alike and not ban.is_offered(run):
                raise NoEvidence(
                    f'no request offered "{name}", and the agent waits for "{tool}". Write that '
                    "name if you mean that tool, or else remove the ban"
                )

    def examine(self, run: AgentRun) -> Finding:
        finished(run)
        if run.status != "paused":
            return Finding(False, f"its status is {run.status}")
        if not run.waits_for:
            raise NoEvidence("it is paused, and does not say what it waits for")
        seen = f"it waits for {quoted(list(run.waits_for))}"
        fitting = [one for one in run.waits_for if self._is_named(run, tool_of(one))]
        found = bool(fitting)
        if self.question:
            found = finds_text(run, self.question, questions_in(fitting))
        if self.name and not found:
            self._refuse_doubt(run, self.name, seen)
        return Finding(found, seen)
