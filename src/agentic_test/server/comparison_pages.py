"""The served pages about two runs. Each is a comparison, or says why not and offers a way on."""

from collections.abc import Mapping

from agentic_test.errors import InputError
from agentic_test.evals.results.page import attempt_values
from agentic_test.pages.rendering import render
from agentic_test.reports.comparison import compare, paired_cases
from agentic_test.reports.run_ids import run_name
from agentic_test.reports.run_report import RunReport
from agentic_test.reports.side_by_side import view_of
from agentic_test.reports.store import Store, Summary, none_comparable
from agentic_test.reports.unpaired import unpaired_cases, unpaired_tables, why_not_comparable
from agentic_test.server.run_index import RunIndex, Runs


def saved_run(store: Store, id: str) -> RunReport:
    """A saved run under the name of its folder, which links lead to even if it was copied."""
    run = store.load(id)
    run.id = id
    return run


def _choosing(runs: Runs, a: str | None, b: str | None, values: Mapping[str, object]) -> str:
    return render("choose.html", choices=list(runs.summaries.values()), a=a, b=b, **values)


def comparison_page(store: Store, index: RunIndex, a: str | None, b: str | None) -> str:
    """The comparison of the saved run `b` with `a`. If either is not given, a form to choose."""
    if not (a and b):
        with index.current() as runs:
            b = b or max(runs.summaries, default=None)
            a = a or (b and runs.one_before(b))
            return _choosing(
                runs, a, b, {"note": b and not a and none_comparable(store.summary(b))}
            )
    try:
        old, new = saved_run(store, a), saved_run(store, b)
    except InputError as error:
        return _not_compared(store, index, a, b, reason=f"One of them cannot be read. {error}")
    if not paired_cases(old, new):
        reason = f"They have no case with a result in common. {why_not_comparable(old, new)}"
        tables = unpaired_tables(unpaired_cases(old, new))
        return _not_compared(store, index, a, b, reason=reason, tables=tables)
    view = view_of(compare(old, new, run_name(a)), old, new, run_name(b))
    summaries = [Summary.of(old), Summary.of(new)]
    values = attempt_values(0, view.attempts)
    return render("compare.html", comparison=view, runs=summaries, **values)


def _not_compared(store: Store, index: RunIndex, a: str, b: str, **values: object) -> str:
    both = [store.summary(a), store.summary(b)]
    with index.current() as runs:
        instead = runs.one_before(b) if both[1].has_results else None
        values |= {"runs": both, "instead": None if instead == a else instead}
        return _choosing(runs, a, b, values)
