"""Checks on the tool calls as a whole: their path, their arguments and their repeats."""

import copy
import fnmatch
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text, schema_problem
from agentic_test.evals.checks.check import Check, Finding, NoEvidence, all_calls, quoted
from agentic_test.evals.checks.metrics import Measure
from agentic_test.trace.model import ModelCall
from agentic_test.trace.nodes import plain
from agentic_test.trace.tool_calls import ToolCall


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
    import jsonpath

    try:
        jsonpath.compile(path)
    except jsonpath.JSONPathError:
        raise ValueError(f'"{path}" is not a path, such as filter.since or $..id.') from None
    if path.strip() == "$":
        raise ValueError('"$" would ignore all arguments. Write arguments: ignore instead.')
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


def _comparable(value: Any, like: Any, *, subset: bool) -> Any:
    """The value with true unlike 1 and, for a `subset`, only the keys that `like` has."""
    if isinstance(value, dict):
        other = like if isinstance(like, dict) else value
        keys = [key for key in value if key in other or not subset]
        return {key: _comparable(value[key], other.get(key), subset=subset) for key in keys}
    if isinstance(value, list):
        others = like if isinstance(like, list) and len(like) == len(value) else value
        return [_comparable(v, o, subset=subset) for v, o in zip(value, others, strict=True)]
    return (str(value),) if isinstance(value, bool) else value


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


def _tool_calls(run: AgentRun) -> list[ToolCall]:
    return [tool for call in all_calls(run) for tool in call.tool_calls]


def _shown(call: ToolCall) -> str:
    return f"{call.name}({quoted(call.arguments, 100)})"


class Trajectory(Measure):
    """The share of these calls that were made. With the order exact, other calls lower it too."""

    key = "trajectory"
    calls: list[Alternatives]
    order: Literal["exact", "in_order", "any_order"] = "exact"
    arguments: Literal["exact", "subset", "ignore"] = "exact"
    ignore: Annotated[
        list[Annotated[Text, AfterValidator(_json_path)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = []
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0

    @property
    def description(self) -> str:
        how = {"exact": "are exactly", "in_order": "include, in order,", "any_order": "include"}
        share = "" if self.at_least == 1 else f", to a share of {self.at_least:g}"
        return f"the calls {how[self.order]} [{self._named(range(len(self.calls)))}]{share}"

    def _libraries(self) -> Iterable[str]:
        return ["deepdiff"] if self.tolerance else []

    def _named(self, numbers: Sequence[int]) -> str:
        return ", ".join(" or ".join(map(str, self.calls[number])) for number in numbers)

    def _without_ignored(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self.ignore:
            return arguments
        import jsonpath  # Checking the paths has imported it.

        arguments = copy.deepcopy(arguments)
        for path in self.ignore:
            for match in list(jsonpath.finditer(path, arguments)):
                holder: Any = match.parent and match.parent.obj
                if isinstance(holder, dict):
                    holder.pop(match.parts[-1], None)
                elif isinstance(holder, list):
                    holder[int(match.parts[-1])] = None
        return arguments

    def _is_like(self, expected: ExpectedCall, call: ToolCall) -> bool:
        if expected.name != call.name or expected.arguments is None or self.arguments == "ignore":
            return expected.name == call.name
        if not isinstance(call.arguments, dict):
            return False
        wanted, given = map(self._without_ignored, (plain(expected.arguments), call.arguments))
        given = _comparable(given, wanted, subset=self.arguments == "subset")
        wanted = _comparable(wanted, wanted, subset=False)
        if wanted == given or not self.tolerance:
            return bool(wanted == given)
        from deepdiff import DeepDiff

        return not DeepDiff(
            wanted,
            given,
            math_epsilon=self.tolerance * (1 + 1e-9),
            ignore_numeric_type_changes=True,
            ignore_private_variables=False,
            zip_ordered_iterables=True,
        )

    def examine(self, run: AgentRun) -> Finding:
        made = _tool_calls(run)
        if not self.calls and self.order != "exact":
            raise NoEvidence("it names no call")
        table = [[any(self._is_like(e, c) for e in step) for c in made] for step in self.calls]
        search = _most_in_any_order if self.order == "any_order" else _most_in_order
        found = search(lambda wanted, call: table[wanted][call], len(self.calls), len(made))
        total = max(len(self.calls), len(made)) if self.order == "exact" else len(self.calls)
        seen = f"the calls were {', '.join(map(_shown, made))}" if made else "no tool was called"
        if missing := [number for number in range(len(self.calls)) if number not in found]:
            seen += f"; not matched: {self._named(missing)}"
        return self.found(len(found) / total if total else 1, seen)


def _problem_of(call: ModelCall, tool: ToolCall) -> str | None:
    if not (schemas := call.tool_schemas):
        raise NoEvidence(f"the request in which {tool.name} was called describes no tool")
    if tool.name not in schemas:
        return "no such tool was offered"
    if not (schema := schemas[tool.name]):
        return None  # It takes free text, or is one of the provider's own.
    if not isinstance(tool.arguments, dict):
        return "they are not a JSON object"
    return schema_problem(schema, tool.arguments)


class ValidToolArguments(Check):
    """Each tool call names an offered tool, and fits that tool's schema in the same request."""

    key = "valid_tool_arguments"

    @property
    def description(self) -> str:
        return "every tool call fits its schema"

    def _libraries(self) -> Iterable[str]:
        return ["jsonschema"]

    def examine(self, run: AgentRun) -> Finding:
        pairs = [(call, tool) for call in all_calls(run) for tool in call.tool_calls]
        problems = [f"{_shown(t)}: {p}" for call, t in pairs if (p := _problem_of(call, t))]
        return Finding(not problems, "; ".join(problems) or f"all {len(pairs)} do")


class NoRepeatedCalls(Check):
    """No tool is called twice with the same arguments, apart from those in `allow`."""

    key = "no_repeated_calls"
    allow: list[Text] = []

    @property
    def description(self) -> str:
        return "no tool call is repeated"

    def examine(self, run: AgentRun) -> Finding:
        calls = [
            call
            for call in _tool_calls(run)
            if not any(fnmatch.fnmatchcase(call.name, glob) for glob in self.allow)
        ]
        keys = [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in calls]
        repeated = [
            f"{_shown(calls[keys.index(key)])} was called {count} times"
            for key, count in Counter(keys).items()
            if count > 1
        ]
        return Finding(not repeated, "; ".join(repeated) or "none is")
