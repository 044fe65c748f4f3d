"""Checks on the tools that the model called."""

import fnmatch
import json
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text, schema_problem
from agentic_test.evals.checks.bans import Ban, has_in_name, is_named, name_to_search
from agentic_test.evals.checks.check import Check, Finding, Search
from agentic_test.evals.checks.evidence import NoEvidence, all_calls, asked_tools, quoted
from agentic_test.evals.checks.placeholders import as_live, finds, finds_by_function
from agentic_test.evals.checks.trajectory import (
    ORDERS,
    Order,
    call_text,
    matched,
    need_a_call,
    need_every_call,
)
from agentic_test.evals.checks.where import Where
from agentic_test.trace.model import ModelCall
from agentic_test.trace.tool_calls import ToolCall

_RAN = {None: "", True: ", counting calls that ran", False: ", counting calls that did not run"}
# The tools by which a framework's agent gives its answer. Its hand-offs are not among them.
_ANSWERING = ["final_answer", "final_result*", "submit", "finish*", "set_model_response"]


def _paused_late(call: ToolCall) -> NoEvidence:
    return NoEvidence(
        f"{call.name} {call.before_pause} before it paused, so it may have had an effect. Pause "
        'first. Or put that work in a function, name it in tools=["module:function"], and check '
        "its calls. Then record again"
    )


def _all_tool_calls(run: AgentRun) -> list[ToolCall]:
    """The tool calls for the application, and those that the provider ran."""
    own = asked_tools(run)
    ids = {tool.id for tool in own if tool.id}
    # A tool that the provider ran after the application approved it counts once.
    provided = [tool for tool in run.trace.provider_tool_calls if tool.id not in ids]
    return sorted([*provided, *own], key=lambda tool: tool.step)


def _listed(names: list[str]) -> str:
    return f"the tools called were {', '.join(names)}" if names else "no tool was called"


class _AboutCalls(Search):
    """A check on the calls of one tool, or on those whose arguments fit `where`."""

    name: Text
    where: Where = None
    ran: bool | None = None

    def _tools_named(self) -> Iterable[Ban]:
        return [Ban(self.name, self.where)]

    def _claim(self) -> tuple[str, bool]:
        times = getattr(self, "times", None) or None
        return repr(("called", self.name, self.where, self.ran, times)), not self._wants_none

    def _subject(self) -> str:
        if self.where is None:
            return _RAN[self.ran]
        arguments = quoted(self.where) if isinstance(self.where, dict) else "fitting arguments"
        return f" with {arguments}{_RAN[self.ran]}"

    def _fits(self, run: AgentRun, arguments: dict[str, Any], place: tuple[Any, ...]) -> bool:
        if callable(self.where):
            return finds_by_function(run, self.where, arguments, place)
        return finds(run, self._equality(run).holds_subset, self.where, arguments, place=place)

    def _count(self, run: AgentRun, *, exact: bool) -> tuple[int, str]:
        """How many calls fit, and a description of what was called."""
        if self.ran is None:
            return self._count_among(run, _all_tool_calls(run), exact=exact)
        calls = _all_tool_calls(run)
        count, seen = self._count_among(run, [c for c in calls if c.ran is self.ran], exact=exact)
        for call in (call for call in calls if call.before_pause):
            # Once it is resumed it has run, but what came before the pause has then run twice.
            matters = exact if call.ran else exact or not count
            if matters and self._count_among(run, [call], exact=exact)[0]:
                raise _paused_late(call)
        unknown = [call for call in calls if call.ran is None]
        if (exact or not count) and self._count_among(run, unknown, exact=exact)[0]:
            if run.trace.is_imported:
                raise NoEvidence("the log does not show whether it ran. Leave `ran` out")
            raise NoEvidence('we cannot see whether it ran. Pass tools=["module:function"] for it')
        if not count and self._count_among(run, calls, exact=exact)[0]:
            seen = f"the model asked for it, and it {'did not run' if self.ran else 'ran'}"
        return count, seen

    def _count_among(self, run: AgentRun, calls: list[ToolCall], *, exact: bool) -> tuple[int, str]:
        names = [call.full_name for call in calls]
        given = [call.arguments for call in calls if is_named(call, self.name)]
        if self.where is None or not given:
            return len(given), _listed(names)
        readable = [arguments for arguments in given if isinstance(arguments, dict)]
        fitting = [
            call.arguments
            for number, call in enumerate(calls)
            if is_named(call, self.name)
            and isinstance(call.arguments, dict)
            and self._fits(run, call.arguments, (number, call.id))
        ]
        if len(readable) < len(given) and (exact or not fitting):
            broken = next(arguments for arguments in given if isinstance(arguments, str))
            raise NoEvidence(f"a call's arguments are not valid JSON: {quoted(broken)}")
        if fitting:
            seen = f"it was called {len(fitting)} times, first with {quoted(fitting[0])}"
            return len(fitting), seen
        wanted = self.where.items() if isinstance(self.where, dict) else ()
        fits = self._equality(run).holds_subset
        nearest = max(readable, key=lambda args: sum(fits({k: v}, args) for k, v in wanted))
        return 0, f"its nearest arguments were {quoted(nearest)}"


class CalledTool(_AboutCalls):
    """The model called this tool: at least once, or exactly `times`."""

    key = "called_tool"
    repeats = True
    times: Annotated[int, Field(ge=0)] | None = None

    @property
    def _wants_none(self) -> bool:
        return self.times == 0

    @property
    def description(self) -> str:
        often = "" if self.times is None else f" {self.times} times"
        return f"{self.name} is called{often}{self._subject()}"

    def examine(self, run: AgentRun) -> Finding:
        count, seen = self._count(run, exact=self.times is not None)
        if self.times is None:
            return Finding(count > 0, seen)
        if count == self.times:
            need_every_call(run, lambda name: name == self.name)
        return Finding(count == self.times, seen)


class DidNotCallTool(_AboutCalls):
    """The model never called this tool."""

    key = "did_not_call_tool"
    repeats = True

    @property
    def _wants_none(self) -> bool:
        return True

    @property
    def description(self) -> str:
        return f"{self.name} is not called{self._subject()}"

    def examine(self, run: AgentRun) -> Finding:
        count, seen = self._count(run, exact=False)
        return Finding(count == 0, seen)


class ToolSequence(Search):
    """These tools were called: exactly these, or in this order among others, or in any order."""

    key = "tool_sequence"
    names: list[Text]
    order: Order = "exact"

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        need_a_call(self.names, self.order)
        return self

    def _tools_named(self) -> Iterable[Ban]:
        return map(Ban, self.names)

    @property
    def description(self) -> str:
        return f"the tools called {ORDERS[self.order]} [{', '.join(self.names)}]"

    def examine(self, run: AgentRun) -> Finding:
        made = asked_tools(run)
        table = [[is_named(call, name) for call in made] for name in self.names]
        found, total = matched(table, len(made), self.order)
        if len(found) == total and self.order == "exact":
            need_every_call(run)
        return Finding(len(found) == total, _listed([call.full_name for call in made]))


class UsedTool(Search):
    """A tool was used whose name contains this text, in any letter case."""

    key = "tools"
    repeats = True
    text: Text

    @property
    def description(self) -> str:
        return f"a tool whose name contains {quoted(self.text)} is used"

    def _tools_named(self) -> Iterable[Ban]:
        return [Ban(self.text, is_part=True)]

    def _claim(self) -> tuple[str, bool]:
        return f"used {self.text.casefold()}", not self._wants_none

    def examine(self, run: AgentRun) -> Finding:
        used = [node.id for node in run.node_runs if node.type == "tool"]
        found = any(has_in_name(name, self.text) for name in used)
        # A node that ran is proof enough. Without one, the trace must be complete.
        calls = run.tool_calls if found else _all_tool_calls(run)
        used += [name_to_search(call, self.text) for call in calls]
        used += [alias for call in calls for alias in call.aliases]
        found = any(has_in_name(name, self.text) for name in used)
        return Finding(found, f"used: {', '.join(dict.fromkeys(used)) or 'none'}")

    def explain(self, finding: Finding) -> str:
        return f"no tool whose name contains {quoted(self.text)} was used; {finding.seen}"


class UnusedTool(UsedTool):
    """No tool was used whose name contains this text, in any letter case."""

    key = "no_tools"

    @property
    def _wants_none(self) -> bool:
        return True

    @property
    def description(self) -> str:
        return f"no tool whose name contains {quoted(self.text)} is used"

    def examine(self, run: AgentRun) -> Finding:
        finding = super().examine(run)
        return Finding(not finding.holds, finding.seen)

    def explain(self, finding: Finding) -> str:
        return f"a tool whose name contains {quoted(self.text)} was used; {finding.seen}"


def _problem_of(call: ModelCall, tool: ToolCall) -> str | None:
    if not (schemas := call.tool_schemas):
        raise NoEvidence(f"the request in which {tool.name} was called describes no tool")
    if tool.full_name not in schemas:
        return "no such tool was offered"
    if not (schema := schemas[tool.full_name]):
        return None  # It takes free text, or is one of the provider's own.
    if not isinstance(tool.arguments, dict):
        return "they are not a JSON object"
    return schema_problem(schema, tool.arguments)


class ValidToolArguments(Check):
    """Each tool call names an offered tool, and fits that tool's schema in the same request."""

    key = "valid_tool_arguments"
    description: ClassVar[str] = "every tool call fits its schema"

    def _libraries(self) -> Iterable[str]:
        return ["jsonschema"]

    def examine(self, run: AgentRun) -> Finding:
        pairs = [(call, tool) for call in all_calls(run) for tool in call.tool_calls]
        if not pairs and run.tool_calls and not run.tools_offered:
            raise NoEvidence("the tools were called in code or text, and no request has a schema")
        problems = [f"{call_text(t)}: {p}" for call, t in pairs if (p := _problem_of(call, t))]
        return Finding(not problems, "; ".join(problems) or f"all {len(pairs)} do")


def _narrow_glob(glob: str) -> str:
    if not glob.strip("*"):
        raise ValueError(f'"{glob}" allows every tool, so the check could not fail. Name some.')
    return glob


Globs = list[Annotated[Text, AfterValidator(_narrow_glob)]]


def _is_among(names: Iterable[str], globs: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for name in names for glob in globs)


class OnlyTools(Search):
    """No tool was used apart from these, which may be globs. An empty list allows none."""

    key = "only_tools"
    names: Globs

    @property
    def description(self) -> str:
        return (
            f"no tool is used apart from {', '.join(self.names)}"
            if self.names
            else "no tool is used"
        )

    def _tools_named(self) -> Iterable[Ban]:
        """Its negation would pass because of a misspelt name."""
        return [Ban(name) for name in self.names if not set(name) & set("*?[")]

    def examine(self, run: AgentRun) -> Finding:
        calls = _all_tool_calls(run)
        answering = [name for name in run.trace.exempt() if _is_among([name], _ANSWERING)]
        # Of a call's other names only a node's counts. One function may serve every tool.
        allowed_nodes = run.named_nodes.keys() & self.names
        others = [
            call.full_name
            for call in calls
            if not _is_among((call.name, call.full_name), self.names)
            and allowed_nodes.isdisjoint(call.aliases)
            and call.name not in answering
        ]
        known = {name for call in calls for name in (call.name, call.full_name, *call.aliases)}
        nodes = [node.id for node in run.node_runs if node.type == "tool" and node.id not in known]
        others += [name for name in nodes if not _is_among([name], self.names)]
        if others:
            return Finding(False, f"it used {', '.join(dict.fromkeys(others))}")
        need_every_call(run, lambda name: not _is_among([name], self.names))
        return Finding(True, _listed([*(call.full_name for call in calls), *nodes]))


class NoRepeatedCalls(Check):
    """No tool is called twice with the same arguments, apart from those in `allow`."""

    key = "no_repeated_calls"
    allow: Globs = []
    description: ClassVar[str] = "no tool call is repeated"

    def examine(self, run: AgentRun) -> Finding:
        calls = [
            c
            for c in asked_tools(run)
            if not _is_among((c.name, c.full_name, *c.aliases), self.allow)
        ]
        keys = [(call.full_name, json.dumps(call.arguments, sort_keys=True)) for call in calls]
        repeated = [
            f"{call_text(calls[keys.index(key)])} was called {count} times"
            for key, count in Counter(keys).items()
            if count > 1
        ]
        again = (f"{call_text(call)} ran again" for call in calls if call.repeats_asked)
        repeated = repeated or list(again)
        # Two calls may differ only in what redaction removes.
        seen = [[call.name, call.arguments] for call in calls]
        if as_live(run, self.key, seen, lambda: not repeated):
            need_every_call(run, lambda name: not _is_among([name], self.allow))
            if resumed := next((call for call in calls if call.ran and call.before_pause), None):
                raise _paused_late(resumed)
            return Finding(True, "none is")
        return Finding(False, "; ".join(repeated) or "one was when this take was recorded")
