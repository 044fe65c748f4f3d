"""Checks on the tools that the model called."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text
from agentic_test.evals.checks.check import (
    Check,
    Finding,
    NoEvidence,
    all_calls,
    holds_subset,
    quoted,
)
from agentic_test.trace.tool_calls import ToolCall

Where = dict[str, Any] | SkipJsonSchema[Callable[[dict[str, Any]], Any]]


def _names(run: AgentRun) -> list[str]:
    return [tool.name for call in all_calls(run) for tool in call.tool_calls]


def _all_tool_calls(run: AgentRun) -> list[ToolCall]:
    """The tool calls for the application, and those that the provider ran."""
    calls = all_calls(run)
    asked = {tool.id for call in calls for tool in call.tool_calls if tool.id}
    # A tool that the provider ran after the application approved it counts once.
    return [
        tool
        for call in calls
        for tool in (*(t for t in call.provider_tool_calls if t.id not in asked), *call.tool_calls)
    ]


def _listed(names: list[str]) -> str:
    return f"the tools called were {', '.join(names)}" if names else "no tool was called"


class _AboutCalls(Check):
    """A check on the calls of one tool, or on those whose arguments fit `where`."""

    name: Text
    where: Where | None = None
    ran: bool | None = None

    def _subject(self) -> str:
        running = {
            None: "",
            True: ", counting calls that ran",
            False: ", counting calls that did not run",
        }[self.ran]
        if self.where is None:
            return running
        arguments = quoted(self.where) if isinstance(self.where, dict) else "fitting arguments"
        return f" with {arguments}{running}"

    def _fits(self, arguments: dict[str, Any]) -> bool:
        if callable(self.where):
            return bool(self.where(arguments))
        return holds_subset(self.where, arguments)

    def _count(self, run: AgentRun, *, exact: bool) -> tuple[int, str]:
        """How many calls fit, and a description of what was called."""
        if self.ran is None:
            return self._count_among(_all_tool_calls(run), exact=exact)
        calls = _all_tool_calls(run)
        count, seen = self._count_among([c for c in calls if c.ran is self.ran], exact=exact)
        unknown = [call for call in calls if call.ran is None]
        if (exact or not count) and self._count_among(unknown, exact=exact)[0]:
            raise NoEvidence('we cannot see whether it ran. Pass tools=["module:function"] for it')
        if not count and self._count_among(calls, exact=exact)[0]:
            seen = f"the model asked for it, and it {'did not run' if self.ran else 'ran'}"
        return count, seen

    def _count_among(self, calls: list[ToolCall], *, exact: bool) -> tuple[int, str]:
        names = [call.name for call in calls]
        given = [call.arguments for call in calls if call.name == self.name]
        if self.where is None or not given:
            return len(given), _listed(names)
        readable = [arguments for arguments in given if isinstance(arguments, dict)]
        fitting = [arguments for arguments in readable if self._fits(arguments)]
        if len(readable) < len(given) and (exact or not fitting):
            broken = next(arguments for arguments in given if isinstance(arguments, str))
            raise NoEvidence(f"a call's arguments are not valid JSON: {quoted(broken)}")
        if fitting:
            seen = f"it was called {len(fitting)} times, first with {quoted(fitting[0])}"
            return len(fitting), seen
        wanted = self.where.items() if isinstance(self.where, dict) else ()
        nearest = max(readable, key=lambda args: sum(holds_subset({k: v}, args) for k, v in wanted))
        return 0, f"its nearest arguments were {quoted(nearest)}"


class CalledTool(_AboutCalls):
    """The model called this tool: at least once, or exactly `times`."""

    key = "called_tool"
    repeats = True
    times: Annotated[int, Field(ge=0)] | None = None

    @property
    def description(self) -> str:
        often = "" if self.times is None else f" {self.times} times"
        return f"{self.name} is called{often}{self._subject()}"

    def examine(self, run: AgentRun) -> Finding:
        count, seen = self._count(run, exact=self.times is not None)
        if self.times is None:
            return Finding(count > 0, seen)
        return Finding(count == self.times, seen)


class DidNotCallTool(_AboutCalls):
    """The model never called this tool."""

    key = "did_not_call_tool"
    repeats = True

    @property
    def description(self) -> str:
        return f"{self.name} is not called{self._subject()}"

    def examine(self, run: AgentRun) -> Finding:
        count, seen = self._count(run, exact=False)
        return Finding(count == 0, seen)


class ToolSequence(Check):
    """These tools were called: exactly these, or in this order among others, or in any order."""

    key = "tool_sequence"
    names: list[Text]
    order: Literal["exact", "in_order", "any_order"] = "exact"

    @property
    def description(self) -> str:
        how = {"exact": "are exactly", "in_order": "include, in order,", "any_order": "include"}
        return f"the tools called {how[self.order]} [{', '.join(self.names)}]"

    def examine(self, run: AgentRun) -> Finding:
        called = _names(run)
        if self.order == "exact":
            return Finding(called == self.names, _listed(called))
        if not self.names:
            raise NoEvidence("it names no tool")
        remaining = iter(called)
        in_order = all(name in remaining for name in self.names)
        holds = in_order if self.order == "in_order" else Counter(self.names) <= Counter(called)
        return Finding(holds, _listed(called))


class UsedTool(Check):
    """A tool was used whose name contains this text, in any letter case."""

    key = "tools"
    repeats = True
    text: Text

    @property
    def description(self) -> str:
        return f"a tool whose name contains {quoted(self.text)} is used"

    def examine(self, run: AgentRun) -> Finding:
        used = [node.id for node in run.node_runs if node.type == "tool"]
        found = any(self.text.casefold() in name.casefold() for name in used)
        # A node that ran is proof enough. Without one, the trace must be complete.
        calls = run.tool_calls if found else _all_tool_calls(run)
        used += [call.name for call in calls]
        found = any(self.text.casefold() in name.casefold() for name in used)
        return Finding(found, f"used: {', '.join(dict.fromkeys(used)) or 'none'}")

    def explain(self, finding: Finding) -> str:
        return f"no tool whose name contains {quoted(self.text)} was used; {finding.seen}"


class UnusedTool(UsedTool):
    """No tool was used whose name contains this text, in any letter case."""

    key = "no_tools"

    @property
    def description(self) -> str:
        return f"no tool whose name contains {quoted(self.text)} is used"

    def examine(self, run: AgentRun) -> Finding:
        finding = super().examine(run)
        return Finding(not finding.holds, finding.seen)

    def explain(self, finding: Finding) -> str:
        return f"a tool whose name contains {quoted(self.text)} was used; {finding.seen}"
