"""A run's report in the summary of a step on GitHub, which drops a summary that is too large."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from agentic_test.evals.results.report import gate_line, report_blocks
from agentic_test.evals.results.statuses import STATUSES, status_of
from agentic_test.evals.results.tables import case_tables, summary_tables
from agentic_test.pages.document import Block, Bullets, Heading, Line, Strong, Table
from agentic_test.reports.comparison import comparison_blocks
from agentic_test.reports.fitting import fitted
from agentic_test.reports.run_report import RunReport, remarks_on

MAX_BYTES = 2**20
# What a report that is written whole leaves for the step's later commands.
_RESERVE = 2**16


def _is_table(block: Block) -> bool:
    return isinstance(block, Table)


def _worst_first(run: RunReport) -> Iterator[Block]:
    """The verdicts, then the failures, and the tables last."""
    points = Bullets([*run.gate.violations, *remarks_on(run)])
    opening = report_blocks(run, Line([Strong(gate_line(run))]), points)
    yield from takewhile(lambda block: not _is_table(block), opening)
    comparison: Iterable[Block] = ()
    if run.comparison:
        comparison = (Heading("Comparison"), *comparison_blocks(run.comparison))
    cases = sorted(run.cases, key=lambda c: (c.passed, c.advisory, STATUSES.index(status_of(c))))
    rest = [*comparison, *summary_tables(run.cases), *case_tables(cases, run.skipped)]
    yield from sorted(rest, key=_is_table)


def add_to_summary(path: Path, run: RunReport) -> bool:
    """Append as much of the run's report as there is room for. False if there is none."""
    with path.open("ab") as file:
        room = MAX_BYTES - path.stat().st_size
        text = run.to_markdown()
        if len(text.encode()) >= room - _RESERVE:
            # Half, so that a later command of the step can report its failures too.
            text = fitted(_worst_first(run), room // 2, "--markdown FILE writes the whole report.")
        if text:
            file.write(f"\n{text}".encode())
    return bool(text)
