"""The attempts of a run as CSV."""

import csv
import io
import re
from collections.abc import Sequence

from agentic_test.evals.results.records import CaseResult
from agentic_test.text import printable

FIRST_COLUMNS = ("case", "file", "variant", "tags", "attempt", "outcome", "passed")
_FIGURES = ("credit", "score", "steps", "input_tokens", "output_tokens", "cost", "latency_ms")
_LAST_COLUMNS = ("source", "message", "answer", "reason")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")


def _cell(value: object) -> object:
    """A text that a spreadsheet would run gets an apostrophe in front."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    return "'" * bool(_FORMULA.match(value)) + printable(value)


def to_csv(cases: Sequence[CaseResult]) -> str:
    """One row for each attempt, with a column for each metric."""
    metrics = list({name: None for case in cases for name in case.metric_values()})
    fixed = (*FIRST_COLUMNS, *_FIGURES, *_LAST_COLUMNS)
    titles = [f"metric {name}" if name in fixed else name for name in metrics]
    text = io.StringIO()
    # Quotes keep a text in one cell where a spreadsheet also splits at semicolons or tabs.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, (*FIRST_COLUMNS, *titles, *_FIGURES, *_LAST_COLUMNS)))
    for case in cases:
        for trial in case.attempts:
            last, values = trial.turns[-1] if trial.turns else None, trial.metrics
            row = (
                *(case.name, case.file, case.variant, ", ".join(case.tags)),
                *(trial.attempt, trial.outcome, trial.passed),
                *map(values.get, metrics),
                *(getattr(trial, name) for name in _FIGURES),
                *(trial.source, last and last.message, last and last.reply),
                "" if trial.passed else "\n".join(trial.reasons),
            )
            writer.writerow(map(_cell, row))
    return text.getvalue()
