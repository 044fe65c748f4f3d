"""Tell the failures that the baseline had too from new ones."""

from collections import Counter
from collections.abc import Collection, Iterator

from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.results.verdicts import CheckResult
from agentic_test.reports.comparison import paired_cases


def _failed_checks(
    attempt: Trial, by_position: bool
) -> Iterator[tuple[tuple[str, int], CheckResult]]:
    """Each check that failed and counts, with a key. Several turns may have the same check."""
    seen: Counter[str] = Counter()
    for check in attempt.checks:
        name = check.description
        if by_position:
            name = ""
        seen[name] += 1
        if check.weight and not check.passed:
            yield (name, seen[name]), check


def _new_faults(was: CaseResult, now: CaseResult) -> Iterator[str]:
    """What goes wrong in a case's failed attempts, and in none of the baseline's attempts."""
    # With --cleanup, a saved run keeps neither the descriptions of checks nor errors.
    lacks_text = any(not check.description for one in was.decided for check in one.checks)
    old = [pair for one in was.decided for pair in _failed_checks(one, lacks_text)]
    failed = {key for key, _ in old}
    # A check that could not decide, as after a crash, does not excuse one that finds a fault.
    found_fault = {key for key, check in old if not check.undecided}
    had_error = lacks_text or any(one.error for one in was.decided)
    for attempt in now.attempts:
        if attempt.outcome != "failed":
            continue
        if attempt.error and not had_error:
            yield attempt.error.splitlines()[0]
            continue
        for key, check in _failed_checks(attempt, lacks_text):
            if key not in found_fault and not (check.undecided and key in failed):
                yield f'the check "{check.description}"'


def new_failures(
    before: EvalReport, after: EvalReport, fixed: Collection[str] = ()
) -> dict[str, str]:
    """The titles of the gated cases that do not pass, unless they failed so in the baseline too.

    If a case failed there in another way, its value says what is new, to follow the title.
    The `fixed` cases have passed since, so the baseline does not excuse them.
    """
    known = {
        now.title: was
        for was, now in paired_cases(before, after)
        if was.has_failed and not was.advisory
    }
    new = {}
    for case in after.cases:
        if case.advisory or case.passed or case.excused:
            continue
        if case.title not in known:
            new[case.title] = ""
        elif case.title in fixed:
            new[case.title] = " (it failed there, but has passed since)"
        elif faults := dict.fromkeys(_new_faults(known[case.title], case)):
            new[case.title] = f" ({'; '.join(faults)})"
    return new
