"""`load_cases`: an eval case for each row of a dataset."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from pydantic import BaseModel

from agentic_test.errors import InputError
from agentic_test.evals.cases import CaseOptions, EvalCase, only_checks
from agentic_test.evals.checks.answer import AnswerContains, Contains
from agentic_test.evals.checks.check import Check, Composite, Wrapper, is_ban
from agentic_test.evals.checks.evidence import as_text
from agentic_test.evals.checks.logic import all_of
from agentic_test.evals.checks.metrics import AnswerEquals
from agentic_test.evals.checks.pauses import WaitsFor
from agentic_test.evals.checks.tools import CalledTool, DidNotCallTool, OnlyTools, UsedTool
from agentic_test.evals.datasets.examples import ROLES, Example, column_named, read_examples
from agentic_test.evals.datasets.rows import (
    Cells,
    is_blank,
)
from agentic_test.evals.datasets.templates import (
    calls_needed,
    columns_in,
    whole_column,
    with_texts,
)
from agentic_test.evals.list_cells import listed, structure_in
from agentic_test.evals.messages import FILE_KEYS, Said, read_said
from agentic_test.tools.mock_schema import Mock

Written = str | Mapping[str, Any]
Message = Written | Callable[[dict[str, Any]], Written] | None


def _files_filled(example: Example, written: Any) -> list[Any]:
    files: list[Any] = []
    for one in written if isinstance(written, list | tuple) else [written]:
        if column := whole_column(one):
            files += example.paths(column)
        elif one is not None:
            files.append(example.filled(one))
    return files


def _message(example: Example, message: Message) -> str | Said:
    """A row's message. Only code can make it more than a text: a cell cannot."""
    if message is None:
        return example.checked_message(example.message)
    if isinstance(message, str):
        return example.checked_message(example.value_of(message))
    if callable(message):
        said = message(Cells(example.row.cells))
        is_cell = any(said is cell for cell in example.row.cells.values())
        if is_cell or not isinstance(said, Mapping):
            return example.checked_message(said)
    else:
        said = dict(message)
        for key in said.keys() & FILE_KEYS:
            said[key] = _files_filled(example, said[key])
        if isinstance(text := said.get("text"), str):
            text = example.filled(text)
            said["text"] = None if is_blank(text) else example.checked_message(text)
    return read_said(said, example.path.parent.absolute())


def _history(example: Example, written: Any) -> Any:
    if column := column_named(written):
        return example.history(column)
    return with_texts(written, lambda text, _: example.fill(text), lambda key, _: key)


def _for_each_item(check: Check, example: Example, *, in_ban: bool) -> list[Check]:
    """A check that was given a cell as text, with the cell read as an eval file would read it."""
    if isinstance(check, Wrapper):
        inner = _for_each_item(check.check, example, in_ban=in_ban)
        return [check.model_copy(update={"check": one}) for one in inner]
    if isinstance(check, Composite):

        def whole(part: Check) -> Check:
            items = _for_each_item(part, example, in_ban=in_ban)
            if in_ban and len(items) > 1 and not is_ban(part):  # "Not all" would allow some.
                raise example.error("a cell with several items cannot stand in a negated any_of.")
            return all_of(items)

        return [check.with_parts(whole)]
    # By identity, since a text that the user wrote may equal a cell.
    columns = {id(cell): name for name, cell in example.row.cells.items()}
    if isinstance(check, OnlyTools):
        names: list[str] = []
        for name in check.names:
            if column := columns.get(id(name)):
                example.refuse_doubtful(column, "names")
                names += map(as_text, example.items(column, "only_tools", of_names=True))
            else:
                names.append(name)
        return [OnlyTools(names=names)]
    field = "text"
    if isinstance(check, WaitsFor):
        field = "name"
        if in_ban and check.question and id(check.question) in columns:
            example.refuse_doubtful(columns[id(check.question)], "part")
        if not check.name:
            return [check]
    elif isinstance(check, CalledTool | DidNotCallTool):
        field = "name"

        def argument(text: str, _: object) -> Any:
            if id(text) not in columns:
                return text
            if in_ban:
                example.refuse_doubtful(columns[id(text)], "value")
            return structure_in(text)

        if in_ban and isinstance(check.where, dict):
            for name, value in check.where.items():
                if value in (None, []) and example.row.cells.get(name, ...) == value:
                    example.refuse_doubtful(name, "value")
        where = with_texts(check.where, argument, lambda key, _: key)
        check = check.model_copy(update={"where": where})
    elif not isinstance(check, Contains | AnswerContains | UsedTool):
        return [check]
    if (column := columns.get(id(getattr(check, field)))) is None:
        return [check]
    of_names = not isinstance(check, Contains | AnswerContains)
    if in_ban:
        example.refuse_doubtful(column, "names" if of_names else "text")
    items = example.items(column, "a check", of_names=of_names)
    return [check.model_copy(update={field: as_text(item)}) for item in items]


def _fields_of(value: Any) -> Any:
    """The fields of checks, and of the checks inside them, as plain values."""
    if isinstance(value, BaseModel):
        value = [field for _, field in value]
    if isinstance(value, list):
        return list(map(_fields_of, value))
    return value


def _refuse_unchecked(checks: list[Check], reference: Any, example: Example) -> None:
    if reference is None and any(getattr(check, "needs_reference", False) for check in checks):
        raise example.error(
            "it has no reference, so nothing checks its answer. Fill in a column named "
            f"{', '.join(ROLES['reference'])}, or pass reference= with one of: "
            f"{', '.join(example.row.cells)}. If it need only finish, pass "
            "checks=[EvalCheck.succeeded()]."
        )


def _as_written(mock: Any) -> Any:
    if isinstance(mock, Mock):
        return mock.as_written()
    return mock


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
    row's reference. The other arguments are those of `EvalCase.text`, for every case, and
    {{column}} is filled in their mocks, vars and tags.

    A message with files is `{"text": "{{question}}", "images": "{{photo}}"}`. Its paths start from
    the dataset's folder. `history` may name a column that holds a JSON list of messages.
    """
    written, history = options.get("reference"), options.get("history", ())
    mocks = {name: _as_written(mock) for name, mock in options.get("mocks", {}).items()}
    used = [column for _, column in columns_in([message, written, mocks, history])]
    used += filter(None, map(column_named, (message, written, history)))
    examples = read_examples(
        Path(path), used, needs_message=message is None, reference=column_named(written)
    )
    same: list[Check] = [AnswerEquals()]
    if not (checks is None or callable(checks)):
        same = only_checks(checks)
    if unfilled := [column for _, column in columns_in(_fields_of(same))]:
        raise ValueError(
            f"{{{{{unfilled[0]}}}}} is not filled in a list of checks. Give a function of the row "
            "instead: checks=lambda row: [...]."
        )
    needed = {name: count for name, mock in mocks.items() if (count := calls_needed(mock))}
    cases = []
    for example in examples:
        try:
            given: Any = {**options, "row": example.row.number, "mocks": example.filled(mocks)}
            given["needed_calls"] = example.filled(needed)
            given["reference"] = example.reference_from(written)
            given["history"] = _history(example, history)
            given["vars"] = example.vars_with(options.get("vars", {}))
            given["tags"] = example.tags_with(listed(options.get("tags", ())))
            text, own = _message(example, message), same
            if callable(checks):
                own = []
                for check in only_checks(checks(Cells(example.row.cells))):
                    own += _for_each_item(check, example, in_ban=is_ban(check))
            if any(map(is_ban, own)):
                example.refuse_unplanted(mocks)
            _refuse_unchecked(own, given["reference"], example)
            cases.append(EvalCase(example.checked_name(example.name), (text, *own), **given))
        except KeyError as error:
            columns = ", ".join(example.row.cells)
            raise example.error(f"there is no {error}. The columns are: {columns}.") from error
        except InputError:
            raise
        except ValueError as error:
            raise example.error(" ".join(str(error).split())) from error
    return cases
