"""Checks on nodes: how often they ran, and what went in and came out."""

import json
import operator
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Literal

from pydantic import BaseModel

from agentic_test.evals.agent_run import AgentRun, latest_turn
from agentic_test.evals.checks.bans import Ban, is_named
from agentic_test.evals.checks.check import Check, Finding, Search, ban_equality
from agentic_test.evals.checks.equality import LENIENT, number_in
from agentic_test.evals.checks.evidence import NoEvidence, asked_tools, quoted
from agentic_test.evals.checks.placeholders import finds, finds_pattern
from agentic_test.trace.nodes import NodeRun
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire.jsontext import NOT_JSON, parse
from agentic_test.wire.jsontext import as_compact_text as as_compact_text

Comparison = Literal["eq", "neq", "gt", "gte", "lt", "lte"]
Operator = Literal[Comparison, "contains", "matches", "exists"]

_ORDER = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_WORDS = {
    "eq": "is",
    "neq": "is not",
    "gt": "is over",
    "gte": "is at least",
    "lt": "is under",
    "lte": "is at most",
    "contains": "contains",
    "matches": "matches",
}
_SEGMENT = re.compile(r"\[[^\]]*\]|[^.\[\]]+")


class NothingThere(NoEvidence):
    """The node ran, and the path finds nothing in it."""


def runs_of(run: AgentRun, node: str) -> list[NodeRun]:
    """The runs of a named node or of a tool. Raises NoEvidence if the name is unknown."""
    if node in run.named_nodes:
        return [one for one in run.node_runs if one.id == node]
    known = [*run.named_nodes, *run.tools_offered, *(call.name for call in run.tool_calls)]
    known += [name for call in run.tool_calls for name in (call.full_name, *call.aliases)]
    known += run.trace.watches()
    if node not in known and not any(node in call.tool_schemas for call in run.calls):
        raise NoEvidence(
            f'"{node}" is neither a node in the settings nor a tool that was offered to the model.'
            + did_you_mean(node, known)
        )
    return [NodeRun.of_tool(call) for call in asked_tools(run) if is_named(call, node)]


def _runs_of_type(run: AgentRun, kind: str) -> list[NodeRun]:
    named = [one for one in run.node_runs if one.type == kind]
    if kind != "tool":
        kinds = {node.type for node in run.named_nodes.values()}
        if kind not in kinds:
            raise NoEvidence(
                f'no node has the type "{kind}".{did_you_mean(kind, {"tool", *kinds})}'
            )
        return named
    # A tool that the settings name too is seen twice: on the wire and as it runs.
    calls = asked_tools(run)
    asked = list(map(NodeRun.of_tool, calls))
    on_wire = {name for call in calls for name in (call.name, *call.aliases)}

    def names(one: NodeRun) -> set[str]:
        return {one.id, re.split("[.:]", run.named_nodes[one.id].target or "")[-1]}

    return asked + [one for one in named if on_wire.isdisjoint(names(one))]


def _that_ran(run: AgentRun) -> str:
    names = [one.id for one in run.node_runs] + [call.name for call in run.tool_calls]
    return f"these ran: {', '.join(dict.fromkeys(names))}" if names else "no node ran"


def path_steps(path: str) -> list[str]:
    """`result.items[0].title` as one JSONPath for each step. Raises ValueError."""
    from agentic_test.json_paths import compile_path

    bare = path.removeprefix("$")
    steps = [s if s[0] == "[" else f"[{json.dumps(s)}]" for s in _SEGMENT.findall(bare)]
    try:
        if _SEGMENT.sub("", bare).strip(".") or ".." in bare or "*" in bare:
            raise ValueError("it must lead to one value")
        compile_path("$" + "".join(steps))
    except ValueError:
        raise ValueError(f'"{path}" is not a path such as result.items[0].title.') from None
    return steps


def _follow(value: Any, path: str) -> Any:
    from agentic_test.json_paths import compile_path

    reached = "$"
    for step in path_steps(path):
        if isinstance(value, str) and (parsed := parse(value)) is not NOT_JSON:
            value = parsed
        if isinstance(value, list) and step[2:-2].isdecimal() and step[1] == '"':
            step = f"[{step[2:-2]}]"
        found = compile_path(step).find(value).values()
        if not found:
            there = f"a list of {len(value)}" if isinstance(value, list) else quoted(value)
            if isinstance(value, dict):
                there = f"an object with the keys {', '.join(value)}" if value else "empty"
            raise NothingThere(f"the path {path} finds nothing; {reached} is {there}")
        value, reached = found[0], reached + step
    return value


class Address(BaseModel, frozen=True):
    """Points at a value in one run of a node."""

    node: str
    selector: Literal["last", "first"] = "last"
    source: Literal["output", "input", "record"] = "output"
    path: str = ""

    def __str__(self) -> str:
        place = f"{self.path} in " if self.path else ""
        return f"{place}the {self.source} of the {self.selector} run of {self.node}"

    def turn(self, run: AgentRun) -> int | None:
        """The number of the turn in which that run of the node took place, if it is known."""

        def count(part: AgentRun) -> int:
            try:
                return len(runs_of(part, self.node))
            except NoEvidence:
                return 0

        if len(run.turns) < 2 or not (total := count(run)):
            return None
        wanted = total if self.selector == "first" else 1
        return latest_turn(run, lambda part: count(part) >= wanted)

    def value(self, run: AgentRun) -> Any:
        """The value. Raises NoEvidence if the node did not run or the path finds nothing."""
        if not (runs := runs_of(run, self.node)):
            raise NoEvidence(f"{self.node} never ran; {_that_ran(run)}")
        one = runs[0 if self.selector == "first" else -1]
        if self.source == "output" and one.status != "ok" and one.output is None:
            raise NoEvidence(f"{self.node} gave no output: {one.error or 'no result was seen'}")
        if self.source == "input" and one.type == "tool" and isinstance(one.input, str):
            raise NoEvidence(f"its arguments are not valid JSON: {quoted(one.input)}")
        record = {"status": one.status, "error": one.error, "mocked": one.mocked}
        record |= {"duration": one.duration_ms, "durationMs": one.duration_ms}  # type: ignore[dict-item]
        sources = {"output": one.output, "input": one.input, "record": record}
        return _follow(sources[self.source], self.path)


def _equal(wanted: Any, actual: Any) -> bool:
    """It is always lenient, because a tool's result is text on the wire. Takes store this name."""
    return LENIENT.same_json(wanted, actual)


def compare(actual: Any, how: str, wanted: Any) -> bool:
    """Apply an operator, such as `eq` or `contains`, to two values."""
    if how in ("eq", "neq"):
        return _equal(wanted, actual) == (how == "eq")
    if how == "matches":
        return re.search(as_compact_text(wanted), as_compact_text(actual)) is not None
    if how == "contains":
        if isinstance(actual, list):
            return any(LENIENT.holds_subset(wanted, item) for item in actual)
        if isinstance(actual, dict) and isinstance(wanted, dict):
            return LENIENT.holds_subset(wanted, actual)
        return as_compact_text(wanted) in as_compact_text(actual)
    if (number := number_in(actual)) is None:
        raise NoEvidence(f"{quoted(actual)} is not a number")
    limit: Any = number_in(wanted)
    return bool(_ORDER[how](number, limit))


def allows_none(how: Any, count: Any) -> bool:
    """Whether a count of runs is a ban."""
    return how in ("eq", *_ORDER) and type(count) is int and compare(0, how, count)


def _is_in(wanted: Any, actual: Any) -> bool:
    return compare(actual, "contains", wanted)


class NodeCount(Search):
    """Compares the number of runs of one node, or of all nodes of a type."""

    node: str | None = None
    kind: str | None = None
    how: Comparison = "eq"
    count: int

    @property
    def description(self) -> str:
        subject = self.node or f"{self.kind} nodes"
        return f"the number of runs of {subject} {_WORDS[self.how]} {self.count}"

    @property
    def _wants_none(self) -> bool:
        return allows_none(self.how, self.count)

    def _tools_named(self) -> Iterable[Ban]:
        if self.node:
            yield Ban(self.node, counts_nodes=True)

    def examine(self, run: AgentRun) -> Finding:
        runs = runs_of(run, self.node) if self.node else _runs_of_type(run, self.kind or "")
        seen = f"it is {len(runs)}"
        if not runs:
            seen += f"; {_that_ran(run)}"
        return Finding(compare(len(runs), self.how, self.count), seen)


class NodeValue(Check):
    """Compares a value that went into a node or came out of it."""

    address: Address
    how: Operator = "eq"
    value: Any = None

    @property
    def description(self) -> str:
        if self.how == "exists":
            return f"{self.address} {'does not exist' if self.value is False else 'exists'}"
        return f"{self.address} {_WORDS[self.how]} {quoted(self.value)}"

    def _libraries(self) -> Iterable[str]:
        return ["agentic_test.json_paths"]

    def examine(self, run: AgentRun) -> Finding:
        return replace(self._compared(run), turn=self.address.turn(run))

    def _compared(self, run: AgentRun) -> Finding:
        try:
            actual = self.address.value(run)
        except NothingThere as nothing:
            if self.how != "exists":
                raise
            return Finding(self.value is False, str(nothing))
        seen = f"it is {quoted(actual)}"
        if self.how == "exists":
            return Finding(self.value is not False, seen)
        if self.how == "matches":
            pattern = as_compact_text(self.value)
            return Finding(finds_pattern(run, pattern, 0, as_compact_text(actual)), seen)
        if self.how == "contains":
            return Finding(finds(run, _is_in, self.value, actual), seen)
        if self.how == "eq":
            return Finding(finds(run, _equal, self.value, actual), seen)
        if self.how == "neq":
            is_banned = wraps(_equal)(partial(ban_equality(run).same_json))  # Takes store its name.
            return Finding(not finds(run, is_banned, self.value, actual), seen)
        return Finding(compare(actual, self.how, self.value), seen)
