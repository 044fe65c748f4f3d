"""The cases of two runs that cannot be compared: new, missing or without a result."""

from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Literal

from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult, base_title
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.results.statuses import STATUSES, Status, status_of
from agentic_test.pages.document import Table

# The rows of a table of new or missing cases. A filtered run may lack thousands.
_MAX_UNPAIRED = 50


class UnpairedCase(Record):
    """A case that could not be compared, with its verdict in each run that has it."""

    title: str
    advisory: bool
    kind: Literal["new", "missing", "no result"]
    before: Status | None
    after: Status | None


def key_for(*runs: EvalReport) -> Callable[[CaseResult], str]:
    """What pairs the cases of these runs. Runs of one model each may differ in that."""
    if all(len({case.variant for case in run.cases}) == 1 for run in runs):
        return base_title
    return attrgetter("title")


def unpaired_cases(before: EvalReport, after: EvalReport) -> list[UnpairedCase]:
    """The cases that are new, missing or without a result in one of the runs, the worst first."""
    key = key_for(before, after)
    old, new = ({key(case): case for case in run.cases} for run in (before, after))

    def status(case: CaseResult | None, run: EvalReport) -> Status | None:
        return status_of(case, running=getattr(run, "running", False)) if case else None

    found = []
    for title, case in (old | new).items():
        kind: Literal["new", "missing", "no result"] = "no result"
        if title not in old:
            kind = "new"
        elif title not in new:
            kind = "missing"
        elif old[title].decided and case.decided:
            continue
        was, now = status(old.get(title), before), status(new.get(title), after)
        found.append(
            UnpairedCase(title=title, advisory=case.advisory, kind=kind, before=was, after=now)
        )
    return sorted(found, key=lambda case: STATUSES.index(case.after or case.before or "PASS"))


def why_not_comparable(before: EvalReport, after: EvalReport) -> str:
    """Why two runs have no case with a result in common, and what helps."""
    for name, run in (("first", before), ("second", after)):
        if not any(case.decided for case in run.cases):
            counts = Counter(status_of(case).lower() for case in run.cases)
            why = ", ".join(f"{count} {status}" for status, count in counts.items()) or "no cases"
            return f"The {name} run has no result at all ({why}). Choose a run that has results."
    if len({dict(run).get("kind", "evals") for run in (before, after)}) > 1:
        return "One ran eval files, and the other scored traces. Compare runs of one kind."
    if any(case.kind == "no result" for case in unpaired_cases(before, after)):
        return "Each case that both have lacks a result in one of them. Run those cases again."
    if set(map(base_title, before.cases)).isdisjoint(map(base_title, after.cases)):
        return "They ran different cases. Compare runs that share some."
    return "They ran different variants. Compare runs of the same variants, or of one model each."


def label_of(title: str, *, advisory: bool) -> str:
    """How a table names a case."""
    return f"{title} (advisory)" if advisory else title


def unpaired_tables(cases: list[UnpairedCase]) -> list[Table]:
    """The new cases, the missing ones and those without a result, each with its verdicts."""
    layouts = [
        ("new", "New cases", {"after": "Verdict"}),
        ("no result", "Cases that lack a result", {"before": "Before", "after": "After"}),
        ("missing", "Missing cases", {"before": "Verdict before"}),
    ]
    tables = []
    for kind, title, columns in layouts:
        own = [case for case in cases if case.kind == kind]
        rows = [
            [
                label_of(case.title, advisory=case.advisory),
                *(getattr(case, side) for side in columns),
            ]
            for case in own
        ]
        if more := rows[_MAX_UNPAIRED:]:
            counts = Counter(row[-1] for row in more)
            rest = ", ".join(f"{count} {status}" for status, count in counts.items())
            rows[_MAX_UNPAIRED:] = [[f"and {len(more)} more", *[""] * (len(columns) - 1), rest]]
        tables.append(Table(title, ["Case", *columns.values()], rows))
    return tables
