"""What the terminal shows of a run: a few lines for each case, and then the totals."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from statistics import fmean

from agentic_test.evals.results import summary
from agentic_test.evals.results.causes import is_repeat, stale_lines
from agentic_test.evals.results.records import CaseResult, NodeRecord, Trial, with_variant
from agentic_test.evals.results.report import gate_line, gate_word
from agentic_test.evals.results.statuses import status_of
from agentic_test.evals.results.tables import pass_rate_text, summary_tables
from agentic_test.evals.results.updating import update_command
from agentic_test.evals.results.verdicts import CheckResult, Placed
from agentic_test.pages.document import (
    Block,
    Bullets,
    Colour,
    Detail,
    Heading,
    Line,
    Strong,
    to_terminal,
)
from agentic_test.project import run_stats
from agentic_test.reports.comparison import comparison_blocks
from agentic_test.reports.run_report import RunReport, remarks_on
from agentic_test.text import counted, figure, window

_COLOURS: dict[str, Colour] = {
    "PASS": "green",
    "FAIL": "red",
    "ERROR": "red",
    "SKIP": "yellow",
    "STALE": "yellow",
}


def _case_line(word: str, case: CaseResult, facts: str) -> Line:
    label = with_variant(case.file, case) if case.file and case.whole_file else case.title
    return Line([Strong(word, _COLOURS.get(word, "blue")), f"  {label}  {facts}"])


def _assertions(case: CaseResult) -> list[bool]:
    """Whether each check with a weight passed, in the attempt that best explains the verdict."""
    telling = [attempt for attempt in case.attempts if attempt.passed]
    if not case.passed and case.worst:
        telling = [case.worst]
    shown = (telling or case.attempts)[:1]
    return [check.passed for attempt in shown for check in attempt.verdicts if check.weight]


def _facts(case: CaseResult) -> Iterator[str]:
    yield f"{case.duration_ms / 1000:.2f}s"
    if (score := case.score) is not None:
        yield f"score {score:.2f}"
    if (assertions := _assertions(case)) or not case.stale:
        yield f"assertions {sum(assertions)}/{len(assertions)}"
    if case.repeats > 1:
        yield f"pass rate {pass_rate_text(case)}"
    yield from (f"{name} {figure(value)}" for name, value in case.metrics.items())
    if any(one.turns and one.turns[-1].status == "paused" for one in case.decided):
        yield "ended paused"
    if (status := status_of(case)) == "STALE":
        yield "stale take"
    if status == "ERROR":
        yield "no result"


def _reasons_beside_replies(attempt: Trial) -> Iterator[str]:
    """Why it did not pass. The reasons that are about one turn are followed by its reply."""

    def turn_of(pair: tuple[str, CheckResult | None]) -> int | None:
        return pair[1].turn if pair[1] else None

    for turn, pairs in groupby(attempt.reasons_with_checks, turn_of):
        yield from (reason for reason, _ in pairs)
        if turn and 0 < turn <= len(attempt.turns):
            reply = attempt.turns[turn - 1].reply or "(none)"
            yield f"reply in turn {turn}: {textwrap.shorten(reply, 300)}"
    yield from attempt.explanation[len(attempt.reasons) :]


def _failure(case: CaseResult, link: str | None) -> Iterator[str]:
    worst = case.worst
    is_earlier = worst is not None and any(
        check and check.turn and check.turn < len(worst.turns)
        for _, check in worst.reasons_with_checks
    )
    if worst and is_earlier:
        yield "\n".join(_reasons_beside_replies(worst))
    else:
        yield case.reason or "its conversation was not kept"
    if not worst:
        return
    if worst.turns and case.row:
        yield f"row {case.row}: {textwrap.shorten(worst.turns[0].message, 300)}"
    if worst.turns and (waiting := worst.turns[-1].waiting_text):
        yield window(waiting, 300, 0)
    if worst.turns and worst.turns[-1].reply and worst.outcome != "stale" and not is_earlier:
        yield f"reply: {textwrap.shorten(worst.turns[-1].reply, 300)}"
    if link:
        yield f"{link}#thread-{worst.thread_id}"


def _case_blocks(
    case: CaseResult, link: str | None, seen: run_stats.ShownMisses | None, running: bool = False
) -> list[Block]:
    if case.is_open:
        done = f"{len(case.attempts)} of {counted(case.repeats, 'attempt')} finished"
        return [_case_line(status_of(case, running=running), case, done)]
    word = "STALE" if case.excused else status_of(case)
    if word == "STALE" and any(attempt.stale_failed for attempt in case.attempts):
        word = "FAIL"
    facts = "  ".join(_facts(case))
    if seen and (worst := case.worst) and is_repeat(worst, seen):
        return [_case_line(word, case, f"{facts}: {worst.cause}")]
    if case.passed:
        return [_case_line(word, case, facts)]
    return [_case_line(word, case, facts), *map(Detail, _failure(case, link))]


def _cases(run: RunReport, link: str | None, *, advisory: bool) -> Iterator[Block]:
    seen = run_stats.ShownMisses()
    for case in sorted(run.cases, key=lambda case: case.advisory):
        if case.advisory == advisory:
            yield from _case_blocks(case, link, seen, run.running)
        elif advisory and case.worst:  # Its mismatch has been printed above.
            is_repeat(case.worst, seen)


def _stale_causes(run: RunReport) -> Iterator[Block]:
    lines = list(stale_lines(run.cases, lambda cause: update_command(run, cause)))
    if any(case.excused for case in run.cases):
        lines.append(run_stats.STALE_NOTE)
    if lines:
        yield Heading("Stale takes, by cause")
        yield from lines


def _counts(passed: Sequence[bool], others: Mapping[str, int]) -> str:
    counts = {"passed": sum(passed), "failed": len(passed) - sum(passed)}
    counts |= {name: count for name, count in others.items() if count}
    counts["total"] = sum(counts.values())
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _totals(run: RunReport) -> Iterator[Block]:
    gate, gated = run.gate, [case for case in run.cases if not case.advisory]
    judged = [case for case in gated if case.excused or status_of(case) not in ("ERROR", "STALE")]
    decided = [case.passed for case in judged if not (case.excused or case.is_open)]
    undecided = {
        "skipped": len(run.skipped),
        "stale": sum(case.excused for case in gated),
        "with no result": len(gated) - len(judged),
        "not run": sum(case.is_open for case in gated),
    }
    yield f"Pass rate: {figure(run.pass_rate)} ({summary.basis_of_rate(run.cases)})"
    yield from summary.lines(run.cases, run.spent)
    yield f"Test Suites: {_counts(decided, undecided)}"
    yield f"Assertions: {_counts([passed for case in judged for passed in _assertions(case)], {})}"
    if scores := [case.score for case in gated if case.score is not None]:
        yield f"Score: avg {fmean(scores):.2f}, min {min(scores):.2f}, max {max(scores):.2f}"
    yield f"Time: {run.duration_ms / 1000:.2f}s"
    if advisory := Counter(status_of(case) for case in run.cases if case.advisory):
        counts = f"{advisory.total()} total, {advisory['FAIL']} failed"
        if no_result := advisory["STALE"] + advisory["ERROR"]:
            counts += f", {no_result} with no result"
        yield f"Advisory: {counts} (not gated)"
    yield Line([Strong(gate_line(run), _COLOURS[gate_word(run)])])
    yield Bullets(gate.violations)


def _closing_blocks(run: RunReport, link: str | None, cassettes: str | None) -> Iterator[Block]:
    yield from (_case_line("SKIP", case, "not enabled") for case in run.skipped)
    if advisory := list(_cases(run, link, advisory=True)):
        yield from (Heading("Advisory (not gated)"), *advisory)
    yield from _stale_causes(run)
    yield from summary_tables(run.cases)
    if run.comparison:
        yield from ("", *comparison_blocks(run.comparison))
    yield from ("", *remarks_on(run))
    if cassettes:
        yield cassettes
    yield from _totals(run)


def case_lines(
    case: CaseResult, link: str | None = None, seen: run_stats.ShownMisses | None = None
) -> str:
    """One case's verdict, and its reason if it failed. `link` is the address of the HTML page.

    A case that is stale for a reason that has been `seen` gets only one line.
    """
    return to_terminal(_case_blocks(case, link, seen))


def closing_lines(run: RunReport, link: str | None = None, cassettes: str | None = None) -> str:
    """Everything after the gated cases: the other cases, the totals and the gate."""
    return to_terminal(_closing_blocks(run, link, cassettes))


def whole(run: RunReport, link: str | None = None) -> str:
    """The whole run."""
    return to_terminal([*_cases(run, link, advisory=False), *_closing_blocks(run, link, None)])


def _node_line(node: NodeRecord) -> str:
    given, output = (json.dumps(value, ensure_ascii=False) for value in (node.input, node.output))
    if node.status == "pending":
        output = "no result"
    name = f"{node.id} (mocked)" if node.mocked else node.id
    return f"  {node.type} {name}: {given} -> {node.error or output}"


def _check_line(check: CheckResult) -> str:
    return f"{'pass' if check.passed else 'FAIL'}  {check.description}: {check.reason}"


def _verdict_lines(verdicts: Sequence[Placed]) -> Iterator[str]:
    for one in verdicts:
        if one.has_result:
            yield _check_line(one.check)
        if one.check.inner_judgements:
            for _, asked in one.judgements:
                word = "accepted" if asked.accepted else "rejected"
                yield f"      {word} for {textwrap.shorten(asked.rubric, 200)}: {asked.reason}"


def conversation(case: CaseResult, attempt: Trial, *, source: bool = True) -> str:
    """One attempt's messages and tool calls, with each verdict under the reply that it judged.

    Without `source`, it is the text that `improve` sends to a model, with all checks at the end.
    A change to that makes its recordings stale.
    """
    origin = f" ({attempt.source})" if source else ""
    verdicts = attempt.verdicts_by_turn if source else {}
    lines = [f"{case.title}, attempt {attempt.attempt}: {attempt.outcome}{origin}", ""]
    lines += [f"earlier {message.role}: {message.content}" for message in attempt.history]
    for number, turn in enumerate(attempt.turns, 1):
        lines += [f"user: {turn.message}", *map(_node_line, turn.nodes)]
        lines.append(f"agent ({turn.status}): {turn.reply or ''}")
        if turn.waits_for:
            lines.append(f"  {turn.waiting_text}")
        lines += _verdict_lines(verdicts.get(number, []))
    if not attempt.turns:
        lines.append("No conversation was kept.")
    lines += ["", *filter(None, [attempt.error, attempt.traceback])]
    lines += _verdict_lines(verdicts.get(None, [])) if source else map(_check_line, attempt.checks)
    return to_terminal(["\n".join(lines)])
