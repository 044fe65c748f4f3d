"""Turn a test that has a `dataset` into one test for each row."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentic_test.errors import InputError
from agentic_test.evals.checks.check import as_text
from agentic_test.evals.checks.metrics import listed
from agentic_test.evals.datasets.examples import (
    PLACEHOLDER,
    Example,
    column_named,
    is_blank,
    read_examples,
)
from agentic_test.evals.datasets.table import Row
from agentic_test.evals.files.layouts import DatasetTest, ShortTest
from agentic_test.evals.files.source import Place, Source
from agentic_test.validation_messages import cause_of
from agentic_test.wire.jsontext import NOT_JSON, parse

_TAKE_TEXTS = ("contains", "not_contains", "answer_contains")
_TAKE_TOOLS = ("tools", "no_tools", "did_not_call_tool")


def _texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, (*place, key))
    elif isinstance(value, list):
        for number, inner in enumerate(value):
            yield from _texts(inner, (*place, number))


def _names_code(place: Place) -> bool:
    entry, inside = place[0], [step for step in place[1:] if isinstance(step, str)]
    if entry in ("python", "metric") and not inside:
        return True
    return inside in (["function"], ["embedder"], ["judge"])


class _Filled:
    """An `expect` with one row's cells in it."""

    def __init__(self, template: dict[str, Any], example: Example) -> None:
        self._example = example
        # The column of each value that is one whole cell.
        self.columns: dict[Place, str] = {}
        self.value = self._fill(template, ())

    def _fill(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._fill(inner, (*place, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._fill(inner, (*place, n)) for n, inner in enumerate(value)]
        if not isinstance(value, str):
            return value
        is_argument = not {"where", "arguments", "args"}.isdisjoint(place[:-1])
        may_be_empty = is_argument or place[0] == "trajectory"
        for column in PLACEHOLDER.findall(value):
            cell = self._example.cell(column)
            if not may_be_empty and (is_blank(cell) or cell == []):
                raise self._example.error(f'"{column}" is empty, and {place[0]} needs it.')
        if not (whole := PLACEHOLDER.fullmatch(value.strip())):
            return self._example.fill(value, re.escape if place[0] == "answer_matches" else str)
        self.columns[place], cell = whole[1], self._example.cell(whole[1])
        if len(place) == 1 and isinstance(cell, str):
            # Taken as one text, a list would never be found, and `not_contains` could not fail.
            is_list = place[0] in _TAKE_TEXTS and isinstance(parse(cell), list)
            if is_list or place[0] in _TAKE_TOOLS:
                return list(map(as_text, listed(cell)))
        if len(place) == 1 and isinstance(cell, dict | bool) and place[0] != "answer_is":
            # Taken as it is, it would set the check's options.
            return as_text(cell)
        return cell

    def place_of(self, error: ErrorDetails) -> Place:
        """Where an error is in the value. Steps that only pydantic has are skipped."""
        value, place = self.value, list[str | int]()
        for step in error["loc"][1:]:
            in_list = isinstance(value, list) and isinstance(step, int) and step < len(value)
            if in_list or (isinstance(value, dict) and step in value):
                value = value[step]
                place.append(step)
        return tuple(place)

    def convert(self, error: ErrorDetails) -> bool:
        """Read a cell as the type that its place needs. False if that cannot be done."""
        if (place := self.place_of(error)) not in self.columns:
            return False
        holder = self.value
        for step in place[:-1]:
            holder = holder[step]
        cell = holder[place[-1]]
        if error["type"] == "string_type":
            converted = as_text(cell)
        elif not (isinstance(cell, str) and error["type"].endswith("_type")):
            return False
        elif error["type"] == "list_type":
            converted = listed(cell)
        elif error["type"] == "bool_type":
            converted = parse(cell.lower())
        else:
            converted = parse(cell)
        if converted is NOT_JSON or converted == cell:
            return False
        holder[place[-1]] = converted
        return True


@dataclass(frozen=True, slots=True)
class _Inline(Example):
    """The `vars` of a test without a dataset. An error in them is at the test's line."""

    describe: Callable[[str], str]

    @classmethod
    def of(cls, source: Source, place: Place, values: dict[str, Any]) -> Self:
        describe = partial(source.problem, place)
        return cls(source.path, Row(1, values), "", None, None, (), values, describe)

    def error(self, cause: str) -> InputError:
        return InputError(self.describe(cause))


class DatasetRows:
    """The tests that one test with a `dataset` stands for. `model` is that of a short test."""

    def __init__(
        self, source: Source, place: Place, test: DatasetTest, model: type[ShortTest]
    ) -> None:
        self._source, self._place, self._test, self._model = source, place, test, model
        self.path = Path(source.path.parent, test.dataset) if test.dataset else None
        self._shared = {
            name: getattr(test, name) for name in test.model_fields_set - {"dataset", "expect"}
        }

    def __iter__(self) -> Iterator[tuple[ShortTest, int | None]]:
        """Each test, with the number of its row. Raises InputError."""
        test = self._test
        for place, text in _texts(test.expect):
            if PLACEHOLDER.search(text) and _names_code(place):
                cause = "a cell cannot name code or a model. Write the name here."
                raise InputError(self._source.problem((*self._place, "expect", *place), cause))
        templates = _texts(
            [test.name, test.message, test.messages, test.reference, test.tags, test.expect]
        )
        used = {column for _, text in templates for column in PLACEHOLDER.findall(text)}
        said = [test.message] if test.message else test.messages or []
        if self.path is None:  # Its `vars` are its only row.
            yield self._test_for(_Inline.of(self._source, self._place, test.vars), said), None
            return
        reference = column_named(test.reference)
        for example in read_examples(self.path, used, needs_message=not said, reference=reference):
            yield self._test_for(example, said), example.row.number

    def _name(self, example: Example) -> str:
        name = self._test.name
        if name and PLACEHOLDER.search(name):
            return example.fill(name)
        return ": ".join(filter(None, (name, example.name)))

    def _test_for(self, example: Example, said: Sequence[str]) -> ShortTest:
        test, filled = self._test, _Filled(self._test.expect, example)
        messages = list(map(example.fill, said)) or [example.message]
        if isinstance(reference := test.reference, str):
            reference = example.value_of(reference) if self.path else example.fill(reference)
        fields = self._shared | {
            "name": example.checked_name(self._name(example)),
            "message": None,
            "messages": list(map(example.checked_message, messages)),
            "vars": test.vars | example.vars,
            "tags": [*filter(None, map(example.fill, test.tags)), *example.tags],
            "reference": example.reference if reference is None else reference,
            "expect": filled.value,
        }
        aliased = {self._model.model_fields[name].alias or name: v for name, v in fields.items()}
        for _ in range(3):  # A cell may need two readings, as a list and then its items.
            try:
                return self._model.model_validate(aliased)
            except ValidationError as invalid:
                errors = invalid.errors()
            if not sum(map(filled.convert, errors)):
                break
        raise self._error(example, filled, errors[0])

    def _error(self, example: Example, filled: _Filled, error: ErrorDetails) -> InputError:
        place = filled.place_of(error)
        steps = ["expect", *place]
        cause = cause_of(error, self._model.model_json_schema(), steps)
        columns = (c for at, c in filled.columns.items() if at == place[: len(at)])
        if column := next(columns, None):
            return example.error(f'in the column "{column}", {cause}')
        return InputError(self._source.problem((*self._place, *steps), cause))
