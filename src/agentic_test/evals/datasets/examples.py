"""A dataset's rows as examples, and `load_cases`, which makes an eval case of each."""

import hashlib
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from agentic_test.errors import InputError
from agentic_test.evals.cases import CaseOptions, EvalCase, only_checks
from agentic_test.evals.checks.answer import Succeeded
from agentic_test.evals.checks.check import Check, as_text
from agentic_test.evals.checks.metrics import AnswerEquals, listed
from agentic_test.evals.datasets.table import Cells, Row, column_key, read_rows, row_error
from agentic_test.files import shown
from agentic_test.redaction import credentials
from agentic_test.redaction.secrets import Secrets
from agentic_test.text import printable
from agentic_test.validation_messages import did_you_mean

ROLES = {
    "message": ("input", "question", "user_input", "prompt", "message"),
    "reference": ("expected_output", "reference", "target"),
    "name": ("id", "name"),
    "tags": ("tags",),
}
PLACEHOLDER = re.compile(r"\{\{\s*([^{}\n]+?)\s*\}\}")


def column_named(written: Any) -> str | None:
    """The column that a text names, with or without braces, if that is all it holds."""
    if not isinstance(written, str):
        return None
    if whole := PLACEHOLDER.fullmatch(written):
        return whole[1]
    return None if PLACEHOLDER.search(written) else written


def is_blank(cell: Any) -> bool:
    """Whether a cell is empty."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def find_column(path: Path, role: str, names: Sequence[str], columns: Iterable[str]) -> str | None:
    """The one column that has one of these names. Raises InputError if several have."""
    found = [column for column in columns if column_key(column) in names]
    if len(found) > 1:
        both = f'"{found[0]}" and "{found[1]}"'
        raise InputError(
            printable(f"{shown(path)}: the columns {both} could both be the {role}. Rename one.")
        )
    return found[0] if found else None


def columns_of(rows: Iterable[Row]) -> list[str]:
    """The names of the columns. In JSON, a row may lack some."""
    return list({name: None for row in rows for name in row.cells})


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
            return Cells(self.row.cells)[column]
        except KeyError:
            hint = did_you_mean(column, self.row.cells)
            raise self.error(f'there is no column "{column}".{hint}') from None

    def value_of(self, written: str) -> Any:
        """The cell of the column with this name, or else this text with its cells filled in."""
        column = column_named(written)
        return self.cell(column) if column else self.fill(written)

    def checked_name(self, name: str) -> str:
        """The name of its case. Names are not redacted, so it must hold no credential."""
        if Secrets().scrub(name) != name or any(credentials.in_text(name)):
            raise self.error("its name would hold a credential. Give the row an id.")
        return name

    def fill(self, template: str, escape: Callable[[str], str] = str) -> str:
        """The text with each {{column}} replaced. What a cell holds is never replaced in turn."""

        def text(found: re.Match[str]) -> str:
            return "" if (cell := self.cell(found[1])) is None else escape(as_text(cell))

        return PLACEHOLDER.sub(text, template)

    def checked_message(self, message: Any) -> str:
        """The message as text. Raises InputError if it is blank or is no text."""
        if is_blank(message):
            raise self.error("its message is empty. Fill it in, or delete the row.")
        if isinstance(message, list | dict | bool):
            raise self.error(f"its message must be text, not a {type(message).__name__}.")
        return str(message)


def _name_from_content(cells: dict[str, Any]) -> str:
    """A name that stays the same when rows or columns are sorted or inserted."""
    filled = {column_key(name): as_text(cell) for name, cell in cells.items() if not is_blank(cell)}
    return "row-" + hashlib.sha256(json.dumps(filled, sort_keys=True).encode()).hexdigest()[:10]


def _tags(path: Path, row: Row, cell: Any) -> tuple[str, ...]:
    tags = [] if is_blank(cell) else listed(cell)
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
    for row in rows:
        cells = dict.fromkeys(columns) | row.cells
        by_role = {role: cells[column] for role, column in found.items() if column}
        values = {name: cell for name, cell in row.cells.items() if name not in hidden}
        if found["name"] and is_blank(by_role["name"]):
            raise row_error(path, row.number, f'its "{found["name"]}" is empty. Fill it in.')
        name = as_text(by_role["name"]) if found["name"] else _name_from_content(values)
        reference = None if is_blank(by_role.get("reference")) else by_role["reference"]
        tags = _tags(path, row, by_role.get("tags"))
        example = Example(
            path, Row(row.number, cells), name, by_role.get("message"), reference, tags, values
        )
        examples.append(example)
    return _with_unique_names(examples, are_given=bool(found["name"]))


Message = str | Callable[[dict[str, Any]], str] | None


def _message(example: Example, message: Message) -> Any:
    if message is None:
        return example.message
    return message(Cells(example.row.cells)) if callable(message) else example.value_of(message)


def _refuse_templates(checks: list[Check], example: Example) -> None:
    columns = set(map(column_key, example.row.cells))
    for check in checks:
        for column in PLACEHOLDER.findall(repr(check)):
            if column_key(column) in columns:
                raise ValueError(
                    f"{{{{{column}}}}} is not filled in a list of checks. Give a function of the "
                    "row instead: checks=lambda row: [...]."
                )


def load_cases(
    path: str | os.PathLike[str],
    message: Message = None,
    checks: Iterable[Check] | Callable[[dict[str, Any]], Iterable[Check]] | None = None,
    **options: Unpack[CaseOptions],
) -> list[EvalCase]:
    """One case for each row of a CSV, TSV, JSONL or JSON file. Raises InputError.

    `message` is a column's name, a text with {{column}} in it, or a function of the row. By default
    it is the column with a usual name, such as `input`. `reference` may be given in the first two
    ways too. `checks` is a list or a function of the row. By default the answer must equal the
    row's reference. The other arguments are those of `EvalCase.text`, for every case.
    """
    written = options.pop("reference", None)
    texts = [text for text in (message, written) if isinstance(text, str)]
    used = [column for text in texts for column in PLACEHOLDER.findall(text) or [text]]
    examples = read_examples(
        Path(path), used, needs_message=message is None, reference=column_named(written)
    )
    same = None if checks is None or callable(checks) else only_checks(checks)
    _refuse_templates(same or [], examples[0])
    cases = []
    for example in examples:
        reference = example.value_of(written) if isinstance(written, str) else written
        reference = example.reference if is_blank(reference) else reference
        given: Any = {**options, "reference": reference, "row": example.row.number}
        given["vars"] = {**options.get("vars", {}), **example.vars}
        given["tags"] = (*listed(options.get("tags", ())), *example.tags)
        try:
            text = example.checked_message(_message(example, message))
            own = only_checks(checks(Cells(example.row.cells))) if callable(checks) else same
            if own is None:
                own = [Succeeded() if reference is None else AnswerEquals()]
            cases.append(EvalCase(example.checked_name(example.name), (text, *own), **given))
        except KeyError as error:
            columns = ", ".join(example.row.cells)
            raise example.error(f"there is no {error}. The columns are: {columns}.") from error
        except ValueError as error:
            raise example.error(" ".join(str(error).split())) from error
    if checks is None and all(case.reference is None for case in cases):
        warnings.warn(
            f"{shown(Path(path))} has no reference and no checks are given, so any answer passes. "
            f"Pass checks=, or reference= with one of: {', '.join(examples[0].row.cells)}.",
            stacklevel=2,
        )
    return cases
