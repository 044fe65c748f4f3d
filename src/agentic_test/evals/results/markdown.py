"""The results of cases as Markdown, for a pull request or a job summary."""

from collections.abc import Sequence

from agentic_test.evals.results.records import CaseResult
from agentic_test.evals.results.status import status_of
from agentic_test.evals.results.tables import Table
from agentic_test.text import for_markdown, markdown_table, two_places

_HEADER = ["Result", "Case", "Pass rate", "pass@k", "pass^k", "Score", "Tokens", "Trials"]


def _row(case: CaseResult) -> list[str]:
    total = len(case.attempts)
    sources = [trial.source for trial in case.attempts]
    k = min(total, 3)
    return [
        status_of(case),
        case.title,
        f"{case.pass_rate:.2f} ({case.passes}/{total})",
        f"{case.pass_at(k):.2f} (k={k})" if total else "-",
        f"{case.pass_hat(k):.2f} (k={k})" if total else "-",
        two_places(case.score),
        f"{sum(trial.tokens for trial in case.attempts):,}",
        ", ".join(f"{sources.count(source)} {source}" for source in dict.fromkeys(sources)),
    ]


def _failures(case: CaseResult) -> list[str]:
    attempts: dict[tuple[str, str], list[str]] = {}
    for trial in case.attempts:
        for reason in trial.reasons:
            attempts.setdefault((trial.outcome, reason), []).append(str(trial.attempt))
    return [
        f"- {outcome} in attempt {', '.join(numbers)}: {for_markdown(reason)}"
        for (outcome, reason), numbers in attempts.items()
    ]


def table_lines(table: Table) -> list[str]:
    """A table under its heading."""
    return ["", f"### {for_markdown(table.title)}", "", *markdown_table(table.header, table.rows)]


def case_lines(cases: Sequence[CaseResult], skipped: Sequence[CaseResult]) -> list[str]:
    """The tables of cases, their failures, and the pass rate of each check."""
    lines = []
    for heading, advisory in (([], False), (["", "### Advisory (not gated)"], True)):
        if rows := [_row(case) for case in cases if case.advisory == advisory]:
            lines += [*heading, "", *markdown_table(_HEADER, rows)]
    if skipped:
        lines += ["", f"Skipped: {for_markdown(', '.join(case.title for case in skipped))}"]
    for case in cases:
        if failures := _failures(case):
            lines += ["", f"### Failures of {for_markdown(case.title)}", "", *failures]
    rates = [[c.title, check, f"{rate:.2f}"] for c in cases for check, rate in c.check_rates]
    if rates:
        table = markdown_table(["Case", "Check", "Rate"], rates)
        lines += [
            "",
            "<details><summary>The rate of each check</summary>",
            "",
            *table,
            "",
            "</details>",
        ]
    return lines
