"""A run as text for a terminal."""

import json
import textwrap
from collections.abc import Iterable
from typing import Any

import click

from agentic_test.evals.results.records import CaseResult, Trial, mean
from agentic_test.evals.results.status import status_of
from agentic_test.evals.results.tables import Table, summary_tables
from agentic_test.project import run_stats
from agentic_test.reports.comparison import Comparison, tables_of
from agentic_test.reports.run_report import RunReport
from agentic_test.text import counted, for_terminal, two_places

_COLOURS = {"PASS": "green", "FAIL": "red", "SKIP": "yellow", "STALE": "yellow"}
_COLOURS |= dict.fromkeys(("WAITING", "NOT RUN"), "blue")
_INDENT = " " * 6


def _one_line(text: str) -> str:
    return for_terminal(text).replace("\n", "\\n")


def _indented(text: str) -> str:
    return textwrap.indent(for_terminal(text), _INDENT)


def _word(word: str) -> str:
    return click.style(word, fg=_COLOURS[word], bold=True)


def table(rows: list[list[str]]) -> str:
    """Rows as aligned columns."""
    cells = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _shown_attempt(case: CaseResult) -> list[Trial]:
    """The attempt whose assertions are shown for the case."""
    telling = [trial for trial in case.attempts if trial.passed] if case.passed else [case.worst]
    return [trial for trial in telling if trial][:1] or case.attempts[:1]


def case_lines(
    case: CaseResult,
    link: str | None = None,
    seen: run_stats.ShownMisses | None = None,
    *,
    running: bool = False,
) -> str:
    """One case's verdict, and its reason if it failed. `link` is the address of the HTML page.

    A case that is stale for a reason that has been `seen` gets only one line.
    """
    status = status_of(case, running=running)
    if case.is_open:
        done = f"{len(case.attempts)} of {counted(case.repeats, 'attempt')} finished"
        return f"{_word(status)}  {_one_line(case.label)}  {done}"
    checks = [check for trial in _shown_attempt(case) for check in trial.checks if check.weight]
    facts = [
        _word("STALE" if case.excused else status.replace("STALE", "FAIL")),
        _one_line(case.label),
        f"{case.duration_ms / 1000:.2f}s",
    ]
    facts += [f"score {case.score:.2f}"] if case.score is not None else []
    facts.append(f"assertions {sum(check.passed for check in checks)}/{len(checks)}")
    if case.repeats > 1:
        facts.append(f"pass rate {case.pass_rate:.2f} ({case.passes}/{len(case.attempts)})")
    facts += [f"{_one_line(name)} {value:.2f}" for name, value in case.metrics.items()]
    facts += ["stale take"] if status == "STALE" else []
    lines = ["  ".join(facts)]
    if seen and (worst := case.worst) and worst.cause:
        miss = run_stats.Miss.of(worst.cause, worst.error or "")
        if miss.difference and not seen.is_new(miss):
            return f"{lines[0]}: {_one_line(worst.cause)}"
    if not case.passed:
        lines.append(_indented(case.reason or "its conversation was not kept"))
        if case.row and (worst := case.worst) and worst.turns:
            lines.append(
                _indented(f"row {case.row}: {textwrap.shorten(worst.turns[0].message, 300)}")
            )
        if (
            (worst := case.worst)
            and worst.turns
            and worst.turns[-1].reply
            and worst.outcome != "stale"
        ):
            lines.append(_indented(f"reply: {textwrap.shorten(worst.turns[-1].reply, 300)}"))
        if worst and link:
            lines.append(f"{_INDENT}{link}#thread-{worst.thread_id}")
    return "\n".join(lines)


def _counts(passed: Iterable[bool], skipped: int = 0, stale: int = 0, not_run: int = 0) -> str:
    flags = list(passed)
    more = f"{skipped} skipped, " if skipped else ""
    more += f"{stale} stale, " if stale else ""
    more += f"{not_run} not run, " if not_run else ""
    total = len(flags) + skipped + stale + not_run
    return f"{sum(flags)} passed, {len(flags) - sum(flags)} failed, {more}{total} total"


def _causes(run: RunReport) -> list[str]:
    cases = {case.title: case for case in run.cases}
    misses = [
        (trial.cause, run_stats.first_difference(trial.error or ""), case.title)
        for case in run.cases
        for trial in case.stale
        if trial.cause
    ]

    def command(titles: list[str]) -> str:
        return run.update_command(cases[title] for title in titles)

    lines = run_stats.grouped_causes(misses, "case", command)
    lines += [run_stats.STALE_NOTE] if any(case.excused for case in run.cases) else []
    return ["", "Stale takes, by cause:", *map(for_terminal, lines)] if lines else []


def _titled(shown: Table) -> str:
    return f"\n{_one_line(shown.title)}:\n{table([shown.header, *shown.rows])}"


def comparison_lines(comparison: Comparison) -> str:
    """A comparison's verdict and totals, and then the cases that changed."""
    remarks = map(for_terminal, comparison.remarks)
    return "\n".join(
        [for_terminal(comparison.sentence), *map(_titled, tables_of(comparison)), *remarks]
    )


def closing_lines(run: RunReport, link: str | None = None, cassettes: str | None = None) -> str:
    """Everything after the gated cases: the other cases, the totals and the gate."""
    gated = [case for case in run.cases if not case.advisory]
    advisory = [case for case in run.cases if case.advisory]
    lines = [f"{_word('SKIP')}  {_one_line(case.label)}  not enabled" for case in run.skipped]
    if advisory:
        seen = run_stats.ShownMisses()
        lines += [
            "",
            "Advisory (not gated):",
            *(case_lines(c, link, seen, running=run.running) for c in advisory),
        ]
    lines += _causes(run)
    lines += map(_titled, summary_tables(run.cases))
    if run.comparison:
        lines += ["", comparison_lines(run.comparison)]
    lines += [
        "",
        *map(for_terminal, run.remarks),
        *([for_terminal(cassettes)] if cassettes else []),
    ]
    decided = [case.passed for case in gated if not (case.excused or case.is_open)]
    excused, not_run = sum(c.excused for c in gated), sum(c.is_open for c in gated)
    lines.append(f"Test Suites: {_counts(decided, len(run.skipped), excused, not_run)}")
    shown = (trial for case in gated for trial in _shown_attempt(case))
    checks = (check.passed for trial in shown for check in trial.checks if check.weight)
    lines.append(f"Assertions: {_counts(checks)}")
    if scores := [case.score for case in gated if case.score is not None]:
        lines.append(
            f"Score: avg {two_places(mean(scores))}, min {min(scores):.2f}, max {max(scores):.2f}"
        )
    if cost := run.cost:
        lines.append(f"Cost: ${cost:.4f} for the agent's calls, live or replayed")
    lines.append(f"Time: {run.duration_ms / 1000:.2f}s")
    gate = run.gate
    if advisory:
        lines.append(
            f"Advisory: {len(advisory)} total, {gate.advisory_failures} failed (not gated)"
        )
    lines.append(click.style(run.gate_line, fg="green" if gate.passed else "red", bold=True))
    return "\n".join(lines + [f"- {violation}" for violation in gate.violations])


def whole(run: RunReport, link: str | None = None) -> str:
    """The whole run."""
    seen = run_stats.ShownMisses()
    cases = [case_lines(c, link, seen, running=run.running) for c in run.cases if not c.advisory]
    return "\n".join([*cases, closing_lines(run, link)])


def as_json(value: Any) -> str:
    """A value as one line of JSON."""
    return json.dumps(value, ensure_ascii=False)


def conversation(case: CaseResult, trial: Trial, *, source: bool = True) -> str:
    """One attempt's messages, tool calls and checks."""
    origin = f" ({trial.source})" if source else ""
    lines = [f"{case.title}, attempt {trial.attempt}: {trial.outcome}{origin}", ""]
    for turn in trial.turns:
        lines.append(f"user: {turn.message}")
        for node in turn.nodes:
            result = node.error or (
                "no result" if node.status == "pending" else as_json(node.output)
            )
            mocked = " (mocked)" * node.mocked
            lines.append(f"  {node.type} {node.id}{mocked}: {as_json(node.input)} -> {result}")
        lines.append(f"agent ({turn.status}): {turn.reply or ''}")
    if not trial.turns:
        lines.append("No conversation was kept.")
    lines += ["", *filter(None, [trial.error, trial.traceback])]
    lines += [
        f"{'pass' if c.passed else 'FAIL'}  {c.description}: {c.reason}" for c in trial.checks
    ]
    return for_terminal("\n".join(lines))
