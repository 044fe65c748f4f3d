"""What every summary of a run says, in the terminal, Markdown, HTML and under pytest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from agentic_test.evals.results import statistics, totals
from agentic_test.evals.results.records import CaseResult, base_title, split_by_variant
from agentic_test.text import counted, dollars, figure, first_few

_CASES_NAMED = 3


def basis_of_rate(cases: Sequence[CaseResult]) -> str:
    """What the pass rate of these cases rests on, and its interval."""
    rates = totals.case_rates(cases)
    if not (interval := statistics.bounded_interval(rates)):
        return "no case that counts has a result"
    noun = "case"
    if all(case.advisory for case in cases):
        noun = "advisory case"
    elif any(case.advisory for case in cases):
        noun = "gated case"
    basis = counted(len(rates), noun)
    if (variants := len(split_by_variant(cases))) > 1:
        basis += f" under {variants} variants"
    return f"{basis}, 95% interval {figure(interval[0])} to {figure(interval[1])}"


def no_result_text(cases: Sequence[CaseResult]) -> str:
    """The attempts with no result. Those of advisory cases stand apart, as the gate omits them."""
    gated, advisory = (
        str(totals.no_result_in([case for case in cases if case.advisory == is_advisory]))
        for is_advisory in (False, True)
    )
    return ", and ".join(filter(None, [gated, advisory and f"{advisory} in advisory cases"]))


def bans_not_offered(cases: Sequence[CaseResult]) -> list[str]:
    """The tools that a check bans, and that no request of any of these cases offered."""
    offered = {tool for case in cases for t in case.attempts for tool in t.tools_offered}
    # An attempt with no result may have ended before the request that offers the tool.
    checks = (check for case in cases for attempt in case.decided for check in attempt.checks)
    bans = {ban for check in checks for ban in check.not_offered} - offered
    return sorted(ban for ban in bans if not any(fnmatchcase(tool, ban) for tool in offered))


def unused_mocks(cases: Sequence[CaseResult]) -> dict[str, list[str]]:
    """For each mock, the cases in which no attempt used it, under any variant."""
    by_case: dict[str, set[str]] = {}
    for case in cases:
        for attempt in case.decided:
            names = set(attempt.unused_mocks)
            by_case.setdefault(base_title(case), names).intersection_update(names)
    titles = defaultdict(list)
    for title, names in by_case.items():
        for name in names:
            titles[name].append(title)
    return dict(sorted(titles.items()))


def unused_lines(cases: Sequence[CaseResult]) -> Iterator[str]:
    """The bans and the mocks that had no effect, which may be misspelt."""
    if bans := bans_not_offered(cases):
        yield f"Banned tools that no request offered: {', '.join(bans)}"
    for name, titles in unused_mocks(cases).items():
        yield f"Unused mock: {name}, in {first_few(titles, _CASES_NAMED, 'case')}"


def lines(cases: Sequence[CaseResult], spent: float | None) -> Iterator[str]:
    """The idle bans and mocks, the attempts with no result, and the costs, where there are any."""
    yield from unused_lines(cases)
    if no_result := no_result_text(cases):
        yield f"No result: {no_result}"
    attempts = [attempt for case in cases for attempt in case.attempts]
    cost, total = totals.agent_cost(attempts), totals.total_cost(attempts)
    if cost or total:
        yield f"Cost: {dollars(cost)} for the agent's calls, live or replayed"
        yield f"Total cost: {dollars(total)} with judges, simulated users and embedders"
    if spent is not None and (spent or cost or total):
        yield f"Spent: {dollars(spent)} on this run's live calls"
