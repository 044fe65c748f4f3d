"""`load_cases`: one eval case for each row of a dataset."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Unpack

from agentic_test.evals.cases import CaseOptions, EvalCase, only_checks
from agentic_test.evals.checks.answer import Succeeded
from agentic_test.evals.checks.check import Check
from agentic_test.evals.checks.metrics import AnswerEquals, listed
from agentic_test.evals.datasets.examples import (
    PLACEHOLDER,
    Example,
    column_named,
    is_blank,
    read_examples,
)
from agentic_test.evals.datasets.table import Cells, column_key
from agentic_test.files import shown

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
