"""`Trajectory`, and the matching of expected tool calls with those that were made."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text
from agentic_test.evals.checks.bans import Ban, is_named, uncounted_call
from agentic_test.evals.checks.check import Amount, Finding, Search
from agentic_test.evals.checks.evidence import NoEvidence, asked_tools, quoted
from agentic_test.evals.checks.metrics import Measure
from agentic_test.evals.checks.placeholders import finds
from agentic_test.trace.plain import plain
from agentic_test.trace.tool_calls import ToolCall

Order = Literal["exact", "in_order", "any_order"]
ORDERS = {"exact": "are exactly", "in_order": "include, in order,", "any_order": "include"}


def need_every_call(run: AgentRun, matters: Callable[[str], bool] = lambda _: True) -> None:
    """Raise NoEvidence if a tool that matters may have run without being among the tool calls."""
    if why := uncounted_call(run, matters):
        raise NoEvidence(why)


def need_a_call(expected: Sequence[Any], order: Order) -> None:
    """Raise ValueError if every run fits these expected calls."""
    if not expected and order != "exact":
        raise ValueError(
            f"an empty list with the order {order} fits every run. "
            "Name a tool, or use the order exact to allow no call."
        )


class ExpectedCall(BaseModel):
    """A tool's name, with its arguments if they matter."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    name: Text
    arguments: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("arguments", "args", "input_parameters")
    )

    def __str__(self) -> str:
        return self.name if self.arguments is None else f"{self.name}({quoted(self.arguments)})"


def _as_call(value: Any) -> Any:
    if isinstance(value, tuple) and len(value) == 2 and not isinstance(value[1], str | tuple):
        return {"name": value[0], "arguments": plain(value[1])}
    return {"name": value} if isinstance(value, str) else value


def _as_alternatives(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"any_of"}:
        value = value["any_of"]
    value = _as_call(value)
    return list(map(_as_call, value)) if isinstance(value, list | tuple) else [value]


def _json_path(path: str) -> str:
    from agentic_test.json_paths import compile_path

    try:
        compile_path(path)
    except ValueError:
        raise ValueError(f'"{path}" is not a path, such as filter.since or $..id.') from None
    if not path.strip("$.[*] "):
        raise ValueError(f'"{path}" would ignore all arguments. Write arguments: ignore instead.')
    return path


_OneCall = Text | ExpectedCall
Alternatives = Annotated[
    list[ExpectedCall],
    Field(min_length=1),
    BeforeValidator(
        _as_alternatives,
        json_schema_input_type=_OneCall | list[_OneCall] | dict[Literal["any_of"], list[_OneCall]],
    ),
]


Fits = Callable[[int, int], bool]


def _most_in_order(fits: Fits, expected: int, made: int) -> list[int]:
    """The expected calls of a longest common subsequence."""
    best: list[list[int]] = [[] for _ in range(made + 1)]
    for wanted in range(expected):
        row: list[list[int]] = [[]]
        for call in range(made):
            with_it = [*best[call], wanted] if fits(wanted, call) else []
            row.append(max(best[call + 1], row[call], with_it, key=len))
        best = row
    return best[made]


def _most_in_any_order(fits: Fits, expected: int, made: int) -> list[int]:
    """The expected calls of a largest matching. A first fit could take another's call."""
    owners: dict[int, int] = {}

    def place(wanted: int, tried: set[int]) -> bool:
        for call in range(made):
            if call not in tried and fits(wanted, call):
                tried.add(call)
                if call not in owners or place(owners[call], tried):
                    owners[call] = wanted
                    return True
        return False

    return [wanted for wanted in range(expected) if place(wanted, set())]


def matched(table: list[list[bool]], made: int, order: Order) -> tuple[list[int], int]:
    """The expected calls that were made, and how many make a full match.

    The table has a row for each expected call, which says whether each call that was made fits it.
    """
    search = _most_in_any_order if order == "any_order" else _most_in_order
    found = search(lambda wanted, call: table[wanted][call], len(table), made)
    if order == "exact":
        return found, max(len(table), made)
    return found, len(table)


def call_text(call: ToolCall) -> str:
    """A call as a message shows it."""
    return f"{call.full_name}({quoted(call.arguments, 100)})"


class Trajectory(Measure, Search):
    """The share of these calls that were made. With the order exact, other calls lower it too."""

    key = "trajectory"
    calls: list[Alternatives]
    order: Order = "exact"
    arguments: Literal["exact", "subset", "ignore"] = "exact"
    ignore: Annotated[
        list[Annotated[Text, AfterValidator(_json_path)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = []
    tolerance: Amount = 0

    @property
    def description(self) -> str:
        share = "" if self.at_least == 1 else f", to a share of {self.at_least:g}"
        return f"the calls {ORDERS[self.order]} [{self._named(range(len(self.calls)))}]{share}"

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        need_a_call(self.calls, self.order)
        return self

    def _tools_named(self) -> Iterable[Ban]:
        for expected in (one for step in self.calls for one in step):
            if expected.arguments is None or self.arguments == "ignore":
                yield Ban(expected.name)
            else:
                yield Ban(expected.name, self._without_ignored(expected.arguments))

    def _named(self, numbers: Sequence[int]) -> str:
        return ", ".join(" or ".join(map(str, self.calls[number])) for number in numbers)

    def _without_ignored(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self.ignore:
            return arguments
        from agentic_test.json_paths import compile_path

        arguments = copy.deepcopy(arguments)
        for path in self.ignore:
            for match in compile_path(path).find(arguments):
                holder: Any = match.parent and match.parent.value
                if isinstance(holder, dict):
                    holder.pop(match.location[-1], None)
                elif isinstance(holder, list):
                    holder[int(match.location[-1])] = None
        return arguments

    def _is_like(self, run: AgentRun, expected: ExpectedCall, call: ToolCall, number: int) -> bool:
        is_its_tool = is_named(call, expected.name)
        if not is_its_tool or expected.arguments is None or self.arguments == "ignore":
            return is_its_tool
        if not isinstance(call.arguments, dict):
            return False
        wanted, given = map(self._without_ignored, (plain(expected.arguments), call.arguments))
        equality = replace(self._equality(run), tolerance=self.tolerance)

        def _has_arguments(wanted: Any, given: Any) -> bool:  # Takes store this name.
            if self.arguments == "subset":
                return equality.holds_subset(wanted, given)
            return equality.same_json(wanted, given)

        place = number, self.arguments, self.tolerance
        return finds(run, _has_arguments, wanted, given, place=place)

    def examine(self, run: AgentRun) -> Finding:
        made = asked_tools(run)
        table = [
            [any(self._is_like(run, e, call, n) for e in step) for n, call in enumerate(made)]
            for step in self.calls
        ]
        found, total = matched(table, len(made), self.order)
        if self.order == "exact":
            need_every_call(run)
        seen = f"the calls were {', '.join(map(call_text, made))}" if made else "no tool was called"
        if missing := [number for number in range(len(self.calls)) if number not in found]:
            seen += f"; not matched: {self._named(missing)}"
        return self.found(len(found) / total if total else 1, seen)
