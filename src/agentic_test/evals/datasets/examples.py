"""Give the columns of a dataset their roles."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from agentic_test.errors import InputError
from agentic_test.evals.attachments import path_in_project
from agentic_test.evals.checks.evidence import as_text, quoted
from agentic_test.evals.datasets.damage import doubt_about, is_error_value, may_be_missing
from agentic_test.evals.datasets.rows import (
    Cells,
    Row,
    column_key,
    columns_of,
    find_column,
    is_blank,
    is_delimited,
    is_missing,
    read_rows,
    row_error,
    with_whole_numbers,
)
from agentic_test.evals.datasets.templates import (
    columns_in,
    fill,
    whole_column,
    with_texts,
)
from agentic_test.evals.list_cells import list_in, listed, structure_in, value_in
from agentic_test.evals.messages import read_history
from agentic_test.files import shown
from agentic_test.redaction import credentials
from agentic_test.redaction.values import Secrets
from agentic_test.text import printable
from agentic_test.validation_messages import did_you_mean

ROLES = {
    "message": ("input", "question", "user_input", "prompt", "message"),
    "reference": ("expected_output", "reference", "target"),
    "name": ("id", "name"),
    "tags": ("tags",),
}
# A ban compares a cell as a value, or looks for it as a text, a part of one, or tools' names.
Use = Literal["value", "text", "part", "names"]


def column_named(written: Any) -> str | None:
    """The column that a text names, with or without braces, if that is all it holds."""
    if isinstance(written, str) and "{{" not in written:
        return written
    return whole_column(written)


@dataclass(frozen=True, slots=True)
class Example:
    """One row. `vars` are its cells, apart from the reference and the tags."""

    path: Path
    row: Row
    name: str
    # It is None if the dataset has no column for it.
    message: Any
    reference: Any
    tags: tuple[str, ...]
    vars: dict[str, Any]

    def error(self, cause: str) -> InputError:
        """The error for something that is wrong in this row."""
        return row_error(self.path, self.row.number, cause)

    def cell(self, column: str) -> Any:
        """The cell in a column, whose name may be in any letter case."""
        try:
            cell = Cells(self.row.cells)[column]
        except KeyError:
            hint = did_you_mean(column, self.row.cells)
            raise self.error(f'there is no column "{column}".{hint}') from None
        self._refuse_error_value(cell, f'"{column}"')
        return cell

    def _refuse_error_value(self, cell: Any, what: str) -> None:
        if is_error_value(cell) and is_delimited(self.path):
            raise self.error(
                f"{what} holds {cell}, a spreadsheet's error. Fill it in. If you mean that text, "
                "use a JSONL file."
            )

    def has(self, column: str) -> bool:
        """Whether there is such a column."""
        return column_key(column) in map(column_key, self.row.cells)

    def is_missing(self, cell: Any) -> bool:
        """Whether a cell of this dataset holds nothing."""
        return is_missing(self.path, cell)

    def _empty_error(self, column: str, user: str) -> InputError:
        return self.error(
            f'"{column}" is empty, and {user} needs it. Fill it in, or move the row to a dataset '
            "whose test does without it."
        )

    def needed(self, column: str, user: str) -> Any:
        """A cell that `user`, such as a check, needs. Raises InputError if it is empty."""
        if self.is_missing(cell := self.cell(column)):
            raise self._empty_error(column, user)
        return cell

    def read(self, reader: Callable[[Any], Any], column: str) -> Any:
        """What a function makes of a cell. Its ValueError becomes an InputError with the place."""
        try:
            return reader(self.cell(column))
        except ValueError as error:
            raise self.error(f'in the column "{column}", {error}') from None

    def items(self, column: str, user: str, *, of_names: bool = False) -> list[Any]:
        """The items of a cell, or the cell itself if it is no list. Only names split at commas."""
        items = cell = self.needed(column, user)
        if of_names and isinstance(cell, str) and isinstance(call := value_in(cell), dict):
            return [call]
        if isinstance(cell, str):
            items = self.read(listed if of_names else list_in, column)
        if not isinstance(items, list):
            return [cell]
        if not (items := [item for item in items if not is_blank(item)]):
            raise self._empty_error(column, user)
        return items

    def paths(self, column: str) -> list[str]:
        """The files that a cell names, from the dataset's folder. An empty cell names none."""

        def read(cell: Any) -> list[str]:
            if self.is_missing(cell):
                return []
            if isinstance(cell, str) and (items := list_in(cell)) is not None:
                cell = items
            names = cell if isinstance(cell, list) else [cell]
            if not all(isinstance(name, str) for name in names):
                raise ValueError("it must be a path or a list of paths.")
            return [str(path_in_project(name, self.path.parent.absolute())) for name in names]

        paths: list[str] = self.read(read, column)
        return paths

    def history(self, column: str) -> list[dict[str, str]]:
        """The earlier messages in a cell, each with a role and a content."""

        def read(cell: Any) -> list[dict[str, str]]:
            if self.is_missing(cell):
                return []
            messages = structure_in(cell)
            try:
                read_history(messages if isinstance(messages, list) else [str(messages)])
            except ValueError as error:
                raise ValueError(
                    f"a history must be a JSON list of messages, and this {error}"
                ) from None
            return list(messages)

        history: list[dict[str, str]] = self.read(read, column)
        return history

    def refuse_doubtful(self, column: str, use: Use) -> None:
        """Raise InputError if a ban could miss what the cell's author meant to forbid."""
        cell = self.needed(column, "a ban")
        suspects, remedy = [cell], "write it in a JSON list"
        if use == "names" and not may_be_missing(cell):
            return
        if use == "part":
            remedy = "put the whole text in the cell, in a JSON list"
        if use == "value" and isinstance(structure_in(cell), dict):
            return
        if (items := self.items(column, "a ban")) != [cell]:
            if use == "part":
                raise self.error(
                    f'"{column}" is a list, and a ban has it inside a longer text. Put each whole '
                    "text in the list, and ban the column alone."
                )
            suspects = [item for item in items if not isinstance(item, str)]
        for one in suspects:
            if why := doubt_about(one, as_text=use != "value"):
                raise self.error(
                    f'"{column}" holds {quoted(one)}, which {why}, so a ban could miss what you '
                    f'mean. Correct the cell, or {remedy}, such as ["1042", "1043"]. The texts in '
                    "a list are taken as they are."
                )

    def refuse_unplanted(self, mocks: Mapping[str, Any]) -> None:
        """For a test with a ban. With nothing planted, the agent has no cause to break it."""
        for name, mock in mocks.items():
            cells = {column: self.cell(column) for _, column in columns_in(mock)}
            if cells and all(is_blank(cell) or may_be_missing(cell) for cell in cells.values()):
                column, user = next(iter(cells)), f'the mock of "{name}"'
                raise self.error(
                    f'"{column}" holds {quoted(self.needed(column, user))}, which may stand for a '
                    f"missing value, and {user} needs one. Fill it in. If you mean that text, "
                    "write it in the mock of a test of its own."
                )

    def text(self, column: str) -> str:
        """A cell as text."""
        return "" if (cell := self.cell(column)) is None else as_text(cell)

    def fill(self, template: str) -> str:
        """The text with each {{column}} replaced."""
        return fill(template, self.text)

    def filled(self, written: Any) -> Any:
        """A value with its texts and keys filled in. A whole cell keeps its type."""

        def value(text: str, _: object) -> Any:
            return self.cell(column) if (column := whole_column(text)) else self.fill(text)

        return with_texts(written, value, lambda key, _: self.fill(key))

    def value_of(self, written: Any) -> Any:
        """The cell of the column with this name, or else this value with its cells filled in."""
        column = column_named(written)
        return self.cell(column) if column else self.filled(written)

    def reference_from(self, written: Any) -> Any:
        """The reference that a test gives, or else the row's own. None if there is none."""
        reference = self.value_of(written)
        return self.reference if self.is_missing(reference) else reference

    def vars_with(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """A test's vars and the row's. A column replaces a var that is the same in every row."""
        of_row = {name: value for name, value in written.items() if any(columns_in(value))}
        return {**self.filled(dict(written)), **self.vars, **self.filled(of_row)}

    def tags_with(self, written: Any) -> list[str]:
        """A test's tags, and then the row's."""
        tags: list[str] = []
        for tag in [written] if isinstance(written, str) else written:
            if column := whole_column(tag):
                tags += _tags(self.path, self.row, self.cell(column))
            else:
                tags.append(self.fill(tag))
        return [*filter(None, tags), *self.tags]

    def checked_name(self, name: str) -> str:
        """The name of its case. Names are not redacted, so it must hold no credential."""
        if Secrets().scrub(name) != name or any(credentials.in_text(name)):
            raise self.error("its name would hold a credential. Give the row an id.")
        return name

    def checked_message(self, message: Any) -> str:
        """The message as text. Raises InputError if it is blank or is no text."""
        self._refuse_error_value(message, "its message")
        if self.is_missing(message):
            raise self.error("its message is empty. Fill it in, or delete the row.")
        if isinstance(message, list | dict | bool):
            raise self.error(f"its message must be text, not a {type(message).__name__}.")
        return str(message)


def _name_from_content(cells: dict[str, Any]) -> str:
    """A name that stays the same when rows or columns are sorted or inserted."""
    filled = {column_key(name): as_text(cell) for name, cell in cells.items() if not is_blank(cell)}
    return "row-" + hashlib.sha256(json.dumps(filled, sort_keys=True).encode()).hexdigest()[:10]


def _tags(path: Path, row: Row, cell: Any) -> tuple[str, ...]:
    try:
        tags = [] if is_missing(path, cell) else listed(cell)
    except ValueError as error:
        raise row_error(path, row.number, f"in its tags, {error}") from None
    if not (isinstance(tags, list) and all(type(tag) in (str, int) for tag in tags)):
        raise row_error(path, row.number, "its tags must be a text or a list of texts.")
    return tuple(map(str, tags))


def _with_unique_names(examples: list[Example], *, are_given: bool) -> list[Example]:
    counts, seen = Counter(example.name for example in examples), Counter[str]()
    repeated = [n for n, example in enumerate(examples) if counts[example.name] > 1]
    if repeated and are_given:
        first = examples[repeated[0]]
        second = next(examples[n] for n in repeated[1:] if examples[n].name == first.name)
        raise second.error(
            f'row {first.row.number} is named "{first.name}" too, and the two would share their '
            "takes. Rename one."
        )
    for n in sorted(repeated, key=lambda n: (as_text(examples[n].reference), examples[n].tags)):
        seen[name := examples[n].name] += 1
        if seen[name] > 1:
            examples[n] = replace(examples[n], name=f"{name}-{seen[name]}")
    return examples


def _refuse_promptfoo_checks(path: Path, columns: Iterable[str]) -> None:
    """Taken as ordinary columns, they would check nothing, and every row could pass."""
    for column in columns:
        if re.fullmatch(r"__expected\d*", column.strip(), re.I):
            raise InputError(
                f'{shown(path)}: the column "{column.strip()}" holds promptfoo\'s assertions, '
                "which are not run here. Write them as checks, and rename or delete the column. "
                "See docs/moving-from-promptfoo-or-deepeval.md."
            )


def read_examples(
    path: Path, used: Collection[str] = (), *, needs_message: bool, reference: str | None = None
) -> list[Example]:
    """A dataset's examples. Raises InputError.

    `used` are the columns that templates name. `reference` is the column for that role, if it has
    no usual name.
    """
    known = {*(name for names in ROLES.values() for name in names), *map(column_key, used)}
    rows = read_rows(path, known)
    columns = columns_of(rows)
    _refuse_promptfoo_checks(path, columns)
    roles: dict[str, Sequence[str]] = {
        r: names for r, names in ROLES.items() if needs_message or r != "message"
    }
    if reference:
        roles["reference"] = (column_key(reference),)
    # An export has all of its tool's columns, and some are empty throughout.
    filled = {name for row in rows for name, cell in row.cells.items() if not is_blank(cell)}
    usable = [name for name in columns if name in filled or column_key(name) in ROLES["message"]]
    found = {role: find_column(path, role, names, usable) for role, names in roles.items()}
    if needs_message and found["message"] is None:
        raise InputError(
            printable(
                f"{shown(path)}: no column holds the message. Name one "
                f"{', '.join(ROLES['message'])}"
                f', or give the message as "{{{{column}}}}". The columns are: {", ".join(columns)}.'
            )
        )
    hidden = found["reference"], found["tags"]
    examples = []
    plain = [name for name in columns if name not in (found["reference"], found["name"])]
    for written, row in zip(rows, with_whole_numbers(path, rows, plain), strict=True):
        cells = dict.fromkeys(columns) | row.cells
        by_role = {role: cells[column] for role, column in found.items() if column}
        values = {name: cell for name, cell in row.cells.items() if name not in hidden}
        if found["name"] and is_blank(by_role["name"]):
            raise row_error(path, row.number, f'its "{found["name"]}" is empty. Fill it in.')
        if found["name"]:
            name = as_text(by_role["name"])
        else:
            name = _name_from_content({column: written.cells[column] for column in values})
        reference = None if is_missing(path, by_role.get("reference")) else by_role["reference"]
        tags = _tags(path, row, by_role.get("tags"))
        example = Example(
            path, Row(row.number, cells), name, by_role.get("message"), reference, tags, values
        )
        examples.append(example)
    return _with_unique_names(examples, are_given=bool(found["name"]))
