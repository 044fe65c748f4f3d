"""Make one test for each row of a dataset, in either layout of an eval file."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentic_test.errors import InputError
from agentic_test.evals.checks.check import checks_in
from agentic_test.evals.checks.equality import parts_of
from agentic_test.evals.checks.evidence import as_text
from agentic_test.evals.datasets.examples import Example, Use, column_named, read_examples
from agentic_test.evals.datasets.rows import Row, is_delimited
from agentic_test.evals.datasets.templates import (
    Place,
    calls_needed,
    columns_in,
    fill,
    whole_column,
    with_texts,
)
from agentic_test.evals.files.expectations import item_field
from agentic_test.evals.files.layouts import Mocks, Scenario, ShortTest, checks_of
from agentic_test.evals.files.written import WrittenTest
from agentic_test.evals.files.written_checks import (
    OPTIONS,
    WrittenCheck,
    checks_in_test,
    entries_in,
    expects_in,
    steps_in,
)
from agentic_test.evals.list_cells import listed, structure_in, value_in
from agentic_test.evals.messages import FILE_KEYS
from agentic_test.files import shown
from agentic_test.validation_messages import cause_of, did_you_mean
from agentic_test.wire.jsontext import NOT_JSON

# The fields of a check that name code or a model.
_CODE = ("function", "embedder", "judge")
_ARGUMENTS = {"where", "arguments", "args", "input_parameters"}
_NEEDED_BY_A_STEP = ("goal", "reachesGoal", "approve", "resume")
# With none of these keys, the message is in a column of the dataset.
_SAYING = ("message", "messages", "simulatedUser", "evalSpec")
# The keys of a scenario's file that are about the file, and the same for every row.
_OF_THE_FILE = ("$schema", "agent", "writtenBy", "covers")


class Entry(NamedTuple):
    """A checked test, with its dataset and row if it is from one."""

    test: Scenario | ShortTest
    dataset: Path | None = None
    row: int | None = None
    # How often each mock that holds a column must be called.
    needed_calls: dict[str, int] | None = None


class _Item(str):
    """A `{{column}}` that stands for one item of the list in its cell."""

    value: Any

    def __new__(cls, text: str, value: Any) -> "_Item":
        item = super().__new__(cls, text)
        item.value = value
        return item


def has_rows(written: WrittenTest) -> bool:
    """Whether a short test has a dataset, or braces that its `vars` must fill."""
    test = written.value
    # In a test without rows, a column in a default ban would be a text that is never found.
    shared = {key: v for key, v in written.defaults.items() if key not in ("nodeMocks", "vars")}
    parts = parts_of(test if test.get("vars") else shared)
    texts = (one for part in parts for one in (part if isinstance(part, dict) else [part]))
    return "dataset" in test or any(isinstance(t, str) and "{{" in t for t in texts)


def _check_at(checks: list[WrittenCheck], place: Place) -> WrittenCheck | None:
    return next((one for one in checks if place[: len(one.place)] == one.place), None)


def _names_code(test: dict[str, Any], place: Place) -> bool:
    """Whether the cell for a place could choose a check, or code or a model for one."""
    if any(place[:-1] == at and any(columns_in(place[-1])) for at, _ in steps_in(test)):
        return True
    if not any(place[: len(at)] == at for at, _ in expects_in(test)):
        return False
    if (check := _check_at(list(checks_in_test(test)), place)) is None:
        return place[-1] not in OPTIONS
    inside = [step for step in place[len(check.place) :] if isinstance(step, str)]
    if not inside:
        return check.key in ("python", "metric") or any(columns_in(check.key))
    return len(inside) == 1 and inside[0] in _CODE and not check.takes_a_mapping


def _is_compared(check: WrittenCheck, place: Place) -> bool:
    """Whether a place is in a tool's arguments or in a structured answer."""
    inside = place[len(check.place) :]
    return check.key == "answer_has" or not _ARGUMENTS.isdisjoint(inside[:-1])


def _use_in_ban(text: str, check: WrittenCheck, place: Place) -> Use:
    is_question = (check.key, place[-1]) == ("waits_for", "question")
    if not whole_column(text) or check.key == "answer_matches" or is_question:
        return "part"
    if place[-1] == "value" or _is_compared(check, place):
        return "value"
    return check.looks_for


def _body(test: dict[str, Any]) -> dict[str, Any]:
    """The part of a test that has its vars, tags and reference."""
    body: dict[str, Any] = test.get("evalSpec", test)
    return body


def _mocks(test: dict[str, Any]) -> dict[str, Any]:
    return {**test.get("nodeMocks", {}), **_body(test).get("nodeMocks", {})}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _spelt_by(cell: str) -> Any:
    return value_in(cell.lower() if cell.lower() in ("true", "false") else cell)


class _Filled:
    """A test, as it is written, with one row's cells in it."""

    def __init__(self, template: dict[str, Any], example: Example, folder: Path) -> None:
        self._example, self._folder = example, folder
        test = with_texts(template, lambda text, _: text, lambda key, _: key)
        for entry in list(entries_in(test)):
            reduce(getitem, entry.place[:-1], test)[entry.key] = self._items(entry)
        self._checks = list(checks_in_test(test))
        self._steps = dict(steps_in(test))
        if isinstance(user := test.get("simulatedUser"), dict):
            self._steps["simulatedUser",] = user
        for step in self._steps.values():
            self._drop_empty_options(step)
        # The column of each value that is one whole cell.
        self.columns: dict[Place, str] = {}
        self.value = with_texts(test, self._value, self._text)
        for place in self._steps:
            step = reduce(getitem, place, self.value)
            for key in FILE_KEYS:
                if isinstance(paths := step.get(key), list):
                    step[key] = [path for one in paths for path in _as_list(one)]

    def _drop_empty_options(self, step: dict[str, Any]) -> None:
        """A row may leave these to their defaults. Beside a file, it needs no text."""
        optional = ["persona", "maxTurns"]
        if step.keys() & {"images", "files"}:
            optional.append("text")
        for key in optional:
            column = whole_column(step.get(key))
            if column and self._example.is_missing(self._example.cell(column)):
                del step[key]

    def _items(self, entry: WrittenCheck) -> Any:
        """An entry of `expect`, with one check for each item of a cell that is a list.

        Taken as one text, a list would never be found, and a ban on it could not fail.
        """
        key, written = entry.key, entry.value
        if key == "only_tools":
            return self._names(written)
        if not (field := item_field(key)):
            return written
        entries = [written]
        if isinstance(written, list):
            entries = list(written)
        for number, one in enumerate(list(entries)):
            text = one.get(field) if isinstance(one, dict) else one
            if column := whole_column(text):
                values = self._example.items(column, key, of_names=entry.looks_for == "names")
                items: list[Any] = [_Item(str(text), value) for value in values]
                if isinstance(one, dict):
                    items = [one | {field: item} for item in items]
                # The further items go last, so that every other entry keeps its place in the file.
                entries[number] = items[0]
                entries += items[1:]
        if len(entries) == 1 and not isinstance(written, list):
            return entries[0]
        return entries

    def _names(self, written: Any) -> Any:
        """A list of tools, with the names in a cell in the place of its column."""
        if isinstance(written, dict):
            return {key: self._names(v) if key == "names" else v for key, v in written.items()}
        names = []
        for one in _as_list(written):
            if column := whole_column(one):
                items = self._example.items(column, "only_tools", of_names=True)
                names += [_Item(one, item) for item in items]
            else:
                names.append(one)
        return names

    def _text(self, text: str, place: Place) -> str:
        """A text with its cells in it. Raises InputError if a check needs one that is empty."""
        check = _check_at(self._checks, place)
        for _, column in columns_in(text):
            if check is None:
                if place[:-1] in self._steps and place[-1] in _NEEDED_BY_A_STEP:
                    self._example.needed(column, f'"{place[-1]}"')
            elif check.is_ban and not check.has_option_at(place):
                self._example.refuse_doubtful(column, _use_in_ban(text, check, place))
            elif check.key != "trajectory" and not _is_compared(check, place):
                self._example.needed(column, check.key)
        is_pattern = check is not None and check.has_pattern_at(place)
        return fill(text, self._example.text, re.escape if is_pattern else str)

    def _value(self, text: str, place: Place) -> Any:
        if "{{" not in text:
            return text
        filled = self._text(text, place)
        if not (column := whole_column(text)):
            return filled
        check = _check_at(self._checks, place)
        step = next((at for at in self._steps if place[: len(at)] == at), None)
        # A cell that is a whole message is its text, and so cannot answer or name a file.
        if place[0] in ("name", "message", "messages", "reference") and not step:
            return filled
        self.columns[place] = column
        cell = text.value if isinstance(text, _Item) else self._example.cell(column)
        if check:
            return self._in_check(cell, check, place, is_item=isinstance(text, _Item))
        if place in (("history",), ("evalSpec", "history")):
            return self._example.history(column)
        if step and place[len(step)] == "text":
            return self._example.checked_message(filled)
        if step and place[len(step)] in FILE_KEYS:
            # Shards compare their tests, and may each have the project in another folder.
            start = self._folder.resolve()
            paths = (Path(path) for path in self._example.paths(column))
            return [os.path.relpath(one.parent.resolve() / one.name, start) for one in paths]
        if step and place[len(step)] == "resume" and is_delimited(self._example.path):
            # As a text, "false" would count as a yes for most agents.
            return cell if (value := _spelt_by(filled)) is NOT_JSON else value
        return cell

    def _in_check(self, cell: Any, check: WrittenCheck, place: Place, *, is_item: bool) -> Any:
        """A whole cell as a value in a check."""
        is_compared = _is_compared(check, place)
        if check.key == "nodeAssertion" and place[-1] == "value":
            is_compared = check.value.get("operator") not in ("contains", "matches")
        if is_compared and isinstance(cell, str):
            cell = structure_in(cell)
        is_entry = is_item or place == check.place
        if is_entry and check.key == "answer_has" and isinstance(cell, dict):
            return {"subset": cell}
        is_call = is_item and item_field(check.key) == "name"
        is_alone = is_item or (is_entry and place[-1] == check.key)
        if is_alone and isinstance(cell, dict | bool) and check.key != "answer_is" and not is_call:
            return as_text(cell)  # Taken as it is, it would set the check's options.
        return cell

    def place_of(self, error: ErrorDetails) -> Place:
        """Where an error is in the value. Steps that only pydantic has are skipped."""
        value, place = self.value, list[str | int]()
        for step in error["loc"]:
            in_list = isinstance(value, list) and isinstance(step, int) and step < len(value)
            if in_list or (isinstance(value, dict) and step in value):
                value = value[step]
                place.append(step)
        if error["type"] == "value_error" and (*place, "value") in self.columns:
            place.append("value")  # A step's operator decides what type its value needs.
        return tuple(place)

    def convert(self, error: ErrorDetails) -> bool:
        """Read a cell as the type that its place needs. False if that cannot be done."""
        if (place := self.place_of(error)) not in self.columns:
            return False
        holder = reduce(getitem, place[:-1], self.value)
        cell, kind = holder[place[-1]], error["type"]
        converted: Any
        if kind == "string_type":
            converted = "" if cell is None else as_text(cell)
        elif not isinstance(cell, str):
            converted = int(cell) if type(cell) is float and cell.is_integer() else NOT_JSON
        elif kind == "list_type":
            converted = self._example.read(listed, self.columns[place])
        elif kind.endswith("_type") or place[-1] == "value":
            converted = _spelt_by(cell)
        else:
            return False
        if converted is NOT_JSON or (type(converted), converted) == (type(cell), cell):
            return False
        holder[place[-1]] = converted
        return True


@dataclass(frozen=True, slots=True)
class _Inline(Example):
    """The `vars` of a test without a dataset. An error in them is at the test's line."""

    describe: Callable[[str], str]

    def error(self, cause: str) -> InputError:
        return InputError(self.describe(cause))

    def refuse_doubtful(self, column: str, use: Use) -> None:
        self.needed(column, "a ban")  # No spreadsheet has changed it.


class DatasetRows:
    """The tests that the one at a place stands for. Each is checked against `model`.

    A mock from `shared` becomes the test's own if it names a column.
    """

    def __init__(
        self, written: WrittenTest, model: type[Scenario | ShortTest], shared: Mocks
    ) -> None:
        self._test, self._model, self._shared = written, model, shared
        self._source, self._written = written.source, written.value
        dataset = self._written.get("dataset") or _body(self._written).get("dataset")
        self.path = Path(self._source.path.parent, dataset) if dataset else None

    def _problem(self, place: Place, cause: str) -> InputError:
        return InputError(self._test.problem(place, cause))

    def _examples(self) -> list[Example]:
        test, body = self._written, _body(self._written)
        if self.path is None:  # Its `vars` are its only row.
            describe, cells = partial(self._test.problem, ()), body.get("vars", {})
            return [_Inline(self._source.path, Row(1, cells), "", None, None, (), cells, describe)]
        used = {column for _, column in columns_in(test)}
        is_said = any(map(test.get, _SAYING))
        reference = column_named(body.get("reference"))
        return read_examples(self.path, used, needs_message=not is_said, reference=reference)

    def _template(self, example: Example) -> dict[str, Any]:
        """What is filled in for each row. Raises InputError if it names a column wrongly."""
        test = {key: v for key, v in self._written.items() if key not in ("dataset", *_OF_THE_FILE)}
        if "evalSpec" in test:
            test["evalSpec"] = {k: v for k, v in test["evalSpec"].items() if k != "dataset"}
        mocks = {}
        if self.path is None:
            # Only a name in its vars is a column here, so a mock may hold a template of its own.
            test.pop("vars", None)
            mocks = test.pop("nodeMocks", {})
        else:
            for name in self._shared.keys() - _mocks(test).keys():
                mocks[name] = self._shared[name].as_written()
        for name, mock in sorted(mocks.items()):
            if any(example.has(column) for _, column in columns_in(mock)):
                test["nodeMocks"] = test.get("nodeMocks", {}) | {name: mock}
        for place, column in columns_in(test):
            if _names_code(test, place):
                raise self._problem(place, "a cell cannot name code or a model. Write it here.")
            if not example.has(column):
                where = shown(self.path) if self.path else f'the vars of "{test["name"]}"'
                hint = did_you_mean(column, example.row.cells)
                cause = f'there is no column "{column}" in {where}.{hint}'
                raise self._problem(place, f"{cause} To keep the braces, write \\{{{{.")
        return test

    def __iter__(self) -> Iterator[Entry]:
        """The test of each row. Raises InputError."""
        examples = self._examples()
        template = self._template(examples[0])
        needed = {name: calls_needed(mock) for name, mock in _mocks(template).items()}
        # Another test's dataset may have their columns, so only a call of them is an error.
        shared = self._shared.keys() - needed.keys() if self.path else ()
        unfilled = [name for name in shared if any(columns_in(self._shared[name].as_written()))]
        has_ban = any(check.is_ban for check in checks_in_test(template))
        texts = [part for part in parts_of(template) if isinstance(part, str)]
        for example in examples:
            try:
                while (test := self._test_for(template, example)) is None:
                    self._written = self._test.value
                    template = self._template(example)
            except ValueError as error:
                raise example.error(str(error)) from None
            self._refuse_code_from_a_cell(test, texts, example)
            if self.path and has_ban:
                example.refuse_unplanted(_mocks(template))
            calls = {example.fill(name): count for name, count in needed.items() if count}
            calls |= dict.fromkeys(unfilled, 0)
            yield Entry(test, self.path, example.row.number if self.path else None, calls)

    def _refuse_code_from_a_cell(
        self, test: Scenario | ShortTest, texts: list[str], example: Example
    ) -> None:
        """A cell that is a mapping or a key may have set a field that the test does not show."""
        spec = test.eval_spec if isinstance(test, Scenario) else test
        for check in (one for outer in checks_of(spec.steps) for one in checks_in(outer)):
            for name in (getattr(check, field, None) for field in _CODE):
                if isinstance(name, str) and name not in texts:
                    raise example.error("a cell cannot name code or a model. Write it in the test.")

    def _complete(self, template: dict[str, Any], test: dict[str, Any], example: Example) -> None:
        """Add what a row gives without being asked: its name, message, vars, tags and reference."""
        body, written = _body(test), _body(template)
        if not any(columns_in(template.get("name"))):
            test["name"] = ": ".join(filter(None, (test.get("name"), example.name)))
        example.checked_name(test["name"])
        if not any(map(template.get, _SAYING)):
            test["message"] = example.checked_message(example.message)
        for said in [test.get("message"), *_as_list(test.get("messages"))]:
            if isinstance(said, str):
                example.checked_message(said)
        body["vars"] = example.vars_with(written.get("vars", {}))
        body["tags"] = example.tags_with(written.get("tags", []))
        if self.path:
            body["reference"] = example.reference_from(written.get("reference"))
        else:
            test["nodeMocks"] = self._written.get("nodeMocks", {}) | test.get("nodeMocks", {})

    def _test_for(self, template: dict[str, Any], example: Example) -> Scenario | ShortTest | None:
        """One row's test. None if a value in the file was read anew, which dates the template."""
        filled = _Filled(template, example, self._source.path.parent)
        self._complete(template, filled.value, example)
        for _ in range(4):  # A cell may need several readings, as a list and then its items.
            try:
                return self._model.model_validate(filled.value, context=self._source.path.parent)
            except ValidationError as invalid:
                errors = invalid.errors()
            if not sum(map(filled.convert, errors)):
                break
        place = filled.place_of(errors[0])
        cause = cause_of(errors[0], self._model.model_json_schema(), place)
        # An unknown key is the fault of the mapping that has it, and not of its value.
        faulty = place[:-1] if errors[0]["type"] == "extra_forbidden" else place
        columns = (c for at, c in filled.columns.items() if at == faulty[: len(at)])
        if column := next(columns, None):
            raise example.error(f'in the column "{column}", {cause}')
        if self._source.coerce(self._test.origin(place), errors[0]["type"]):
            return None
        if self.path and any(at[: len(place)] == place for at, _ in columns_in(template)):
            cause = f"with {shown(self.path)}, row {example.row.number}: {cause}"
        raise self._problem((*place, *errors[0]["loc"][-1:]), cause)
