"""Read a CSV, TSV, JSON Lines or JSON file, as people and spreadsheets save them, as examples.

`load_cases` makes an eval case of each.
"""

import csv
import hashlib
import io
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from agentic_test.errors import InputError
from agentic_test.evals.cases import CaseOptions, EvalCase, only_checks
from agentic_test.evals.checks.answer import Succeeded
from agentic_test.evals.checks.check import Check, as_text
from agentic_test.evals.checks.metrics import AnswerEquals, listed
from agentic_test.evals.parsing import MAX_DEPTH, Problem, is_too_deep
from agentic_test.files import decode_text, shown
from agentic_test.redaction import credentials
from agentic_test.redaction.values import Secrets
from agentic_test.text import counted, printable
from agentic_test.validation_messages import did_you_mean

MAX_SIZE = 2**26
MAX_ROWS = 100_000
_DELIMITED, _JSON_LINES = (".csv", ".tsv", ".tab", ".txt"), (".jsonl", ".ndjson")
_SUFFIXES = (*_DELIMITED, *_JSON_LINES, ".json")
_DELIMITERS = ",;\t|"
# How many rows are searched for the header.
_HEAD = 30
_OTHER_FILES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")


class Row(NamedTuple):
    """One example. `number` is its row in a spreadsheet, its line, or its place in a JSON list."""

    number: int
    cells: dict[str, Any]


def column_key(name: str) -> str:
    """A column's name in the form in which names are compared."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Cells(dict[str, Any]):
    """A row's cells. A column is also found by its name in another letter case."""

    def __missing__(self, column: str) -> Any:
        for name, cell in self.items():
            if column_key(name) == column_key(str(column)):
                return cell
        raise KeyError(column)


def row_error(path: Path, number: int, cause: str) -> InputError:
    """The error for something that is wrong in a row."""
    unit = "line" if path.suffix.lower() in _JSON_LINES else "row"
    return InputError(printable(f"{shown(path)}, {unit} {number}: {cause}").replace("\n", "\\n"))


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    before = csv.field_size_limit(MAX_SIZE)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its number."""
    lines = io.StringIO(text, newline=None)
    number = 0
    try:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        for number, record in enumerate(reader, 1):
            if any(cells := [cell.strip() for cell in record]):
                yield number, cells
    except csv.Error:
        cause = 'a quote is not closed, or text follows it. Inside quotes, write a quote as "".'
        raise Problem(number + 1, cause) from None


def _head(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    head: list[tuple[int, list[str]]] = []
    with suppress(Problem):  # It is reported when the whole file is read.
        head.extend(islice(_records(text, delimiter), _HEAD))
    return head


def _header_in(head: list[tuple[int, list[str]]], known: Collection[str]) -> tuple[int, ...]:
    """The header's rank against those under other delimiters, and then its row's number.

    It is the first row that has a known name and is no title. A title fills few of its cells.
    """
    candidates = []
    for place, (number, cells) in enumerate(head):
        later = [other for _, other in head[place + 1 :]]
        names = len({column_key(cell) for cell in cells}.intersection(known))
        filled = sum(map(bool, cells))
        is_full = 2 * filled > max((sum(map(bool, other)) for other in later), default=0)
        agreeing = sum(len(other) == len(cells) for other in later)
        fits = 2 * agreeing > len(later)
        rank = names, filled if fits or names else 0, agreeing, number
        candidates.append(((bool(names), is_full and (fits or bool(names)), -number), rank))
    return max(candidates)[1]


def _find_header(text: str, delimiters: str, known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the number of the header's row."""
    heads = {delimiter: _head(text, delimiter) for delimiter in delimiters}
    ranks = {delimiter: _header_in(head, known) for delimiter, head in heads.items() if head}
    if not ranks:
        list(_records(text, delimiters[0]))  # It raises if a quote is the cause.
        raise Problem(1, "it has no rows.")
    delimiter = max(ranks, key=lambda delimiter: ranks[delimiter][:-1])
    return delimiter, ranks[delimiter][-1]


def _delimited_rows(text: str, known: Collection[str]) -> Iterator[Row]:
    delimiters = _DELIMITERS
    if stated := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # Excel's hint, above the header.
        text, delimiters = text[stated.end() :], stated[1]
    delimiter, first = _find_header(text, delimiters, known)
    records = (record for record in _records(text, delimiter) if record[0] >= first)
    _, header = next(records)
    twice = [name for name, n in Counter(map(column_key, header)).items() if name and n > 1]
    if twice:
        raise Problem(first, f'two columns are named "{twice[0]}". Rename one.')
    width = max(place + 1 for place, name in enumerate(header) if name)
    for number, cells in records:
        if len(cells) < width or any(cells[width:]):
            raise Problem(
                number,
                f"it has {counted(len(cells), 'cell')}, and the header in row {first} names "
                f"{width} columns. "
                "Put a cell in quotes if it holds a line break or the delimiter.",
            )
        if cells != header:  # Files that were joined repeat it.
            yield Row(number, {name: c for name, c in zip(header, cells, strict=False) if name})


class _NotJson(Problem):
    """A line of the file is not valid JSON."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        name = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f'the key "{name}" occurs twice')
    return value


def _parsed(text: str, number: int) -> Any:
    try:
        # pandas writes NaN for an empty cell.
        return json.loads(text, object_pairs_hook=_unique_keys, parse_constant=lambda _: None)
    except RecursionError:
        raise Problem(number, f"it has over {MAX_DEPTH} levels.") from None
    except ValueError as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else str(error)[:100]
        raise _NotJson(number - 1 + getattr(error, "lineno", 1), cause) from None


def _json_rows(text: str, *, one_a_line: bool) -> Iterator[Row]:
    values: Iterator[tuple[int, Any]]
    if one_a_line and not text.lstrip().startswith("["):
        lines = enumerate(io.StringIO(text, newline=None), 1)
        values = ((n, _parsed(line.strip(), n)) for n, line in lines if line.strip())
    elif isinstance(whole := _parsed(text, 1), list):
        values = enumerate(whole, 1)
    else:
        raise Problem(1, "it must be a list of objects. For one object a line, name it .jsonl.")
    for number, value in values:
        if not isinstance(value, dict):
            raise Problem(number, 'it must be an object, such as {"input": "Hello"}.')
        if is_too_deep(value):
            raise Problem(number, f"it has over {MAX_DEPTH} levels.")
        if isinstance(value.get("vars"), dict):  # promptfoo keeps the columns there.
            value = value.pop("vars") | value
        yield Row(number, value)


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SIZE:
            raise InputError(
                f"{shown(path)} is over the limit of {MAX_SIZE // 2**20} MB. Split it."
            )
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the dataset {shown(path)}: {error.strerror}.") from None
    if data.startswith(_OTHER_FILES) or path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{shown(path)} is not CSV, TSV, JSONL or JSON. Save it as CSV UTF-8.")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{shown(path)}, line {line}: this is not UTF-8. Save it as UTF-8 (in Excel: CSV "
            f"UTF-8)."
        ) from None
    if conflict := re.search(r"^<{7} ", text, re.M):
        line = text.count("\n", 0, conflict.start()) + 1
        raise InputError(f"{shown(path)}, line {line}: it has an unresolved merge conflict.")
    return text


def read_rows(path: Path, known: Collection[str]) -> list[Row]:
    """The rows of a file. `known` has the keys of likely columns, to tell the header from a title.

    Raises InputError. Every cell of a CSV or TSV file is text.
    """
    text, suffix = _text_of(path), path.suffix.lower()
    try:
        if not text.strip():
            raise Problem(1, "it is empty.")
        if suffix in _DELIMITED:
            with _long_cells_allowed():
                rows = list(islice(_delimited_rows(text, known), MAX_ROWS + 1))
        else:
            rows = list(islice(_json_rows(text, one_a_line=suffix in _JSON_LINES), MAX_ROWS + 1))
    except _NotJson as problem:
        hint = "JSON has no comments, fences or commas before a closing bracket."
        cause = printable(f"this is not valid JSON: {problem.cause}. {hint}")
        raise InputError(f"{shown(path)}, line {problem.line}: {cause}") from None
    except Problem as problem:
        raise row_error(path, problem.line, problem.cause) from None
    if not 0 < len(rows) <= MAX_ROWS:
        cause = f"over {MAX_ROWS:,} rows. Split it" if rows else "no rows of examples"
        raise InputError(f"{shown(path)} has {cause}.")
    return rows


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
        if is_blank(reference):
            reference = example.reference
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
