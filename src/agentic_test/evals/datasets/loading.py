"""`load_cases`: one eval case for each row of a dataset."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Unpack

from agentic_test.evals.cases import CaseOptions, EvalCase, only_checks
from agentic_test.evals.checks.answer import Succeeded
from agentic_test.evals.checks.base import Check
from agentic_test.evals.checks.metrics import AnswerEquals, listed
from agentic_test.evals.datasets.examples import PLACEHOLDER, Example, read_examples

Cells = dict[str, Any]
Message = str | Callable[[Cells], str] | None


def _message(example: Example, message: Message) -> Any:
    if message is None:
        return example.message
    if callable(message):
        return message(dict(example.row.cells))
    return example.fill(message) if PLACEHOLDER.search(message) else example.cell(message)


def load_cases(
    path: str | os.PathLike[str],
    message: Message = None,
    checks: Iterable[Check] | Callable[[Cells], Iterable[Check]] | None = None,
    **options: Unpack[CaseOptions],
) -> list[EvalCase]:
    """One case for each row of a CSV, TSV, JSONL or JSON file. Raises InputError.

    `message` is a column's name, a text with {{column}} in it, or a function of the row. By default
    it is the column with a usual name, such as `input`. `checks` is a list or a function of the
    row. By default the answer must equal the row's reference, if it has one. The other arguments
    are those of `EvalCase.text`, for every case.
    """
    used = (PLACEHOLDER.findall(message) or [message]) if isinstance(message, str) else []
    same = None if checks is None or callable(checks) else only_checks(checks)
    cases = []
    for example in read_examples(Path(path), used, needs_message=message is None):
        try:
            text = example.checked_message(_message(example, message))
            own = only_checks(checks(dict(example.row.cells))) if callable(checks) else same
            if own is None:
                own = [Succeeded() if example.reference is None else AnswerEquals()]
            given: Any = {"reference": example.reference, **options, "row": example.row.number}
            given["vars"] = {**options.get("vars", {}), **example.vars}
            given["tags"] = (*listed(options.get("tags", ())), *example.tags)
            cases.append(EvalCase(example.name, (text, *own), **given))
        except KeyError as error:
            columns = ", ".join(example.row.cells)
            raise example.error(f"there is no {error}. The columns are: {columns}.") from error
        except ValueError as error:
            raise example.error(" ".join(str(error).split())) from error
    return cases
