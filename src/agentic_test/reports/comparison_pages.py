"""The served pages about two runs. Each is a comparison, or says why not and offers a way on."""

from typing import Any

from agentic_test.errors import InputError
from agentic_test.evals.results.page import attempt_values
from agentic_test.files import shown
from agentic_test.pages.rendering import render
from agentic_test.reports.comparison import compare, paired_cases
from agentic_test.reports.run_ids import run_name
from agentic_test.reports.run_report import RunReport
from agentic_test.reports.side_by_side import view_of
from agentic_test.reports.store import Store, Summary, none_comparable
from agentic_test.reports.unpaired import unpaired_cases, unpaired_tables, why_not_comparable


def _load(store: Store, id: str) -> RunReport:
    run = store.load(id)
    run.id = id
    return run


def _choosing(store: Store, a: str | None, b: str | None, **values: Any) -> str:
    choices = [store.summary(id) for id in reversed(store.ids())]
    return render("choose.html", choices=choices, a=a, b=b, **values)


def comparison_page(store: Store, a: str | None, b: str | None) -> str:
    """The comparison of the saved run `b` with `a`. If either is not given, a form to choose."""
    if not (a and b):
        b = b or max(store.ids(), default=None)
        a = a or (b and store.one_before(b))
        return _choosing(store, a, b, note=b and not a and none_comparable(store.summary(b)))
    try:
        old, new = _load(store, a), _load(store, b)
    except InputError as error:
        return _not_compared(store, a, b, f"One of them cannot be read. {error}")
    if not paired_cases(old, new):
        reason = f"They have no case with a result in common. {why_not_comparable(old, new)}"
        return _not_compared(store, a, b, reason, tables=unpaired_tables(unpaired_cases(old, new)))
    view = view_of(compare(old, new, run_name(a)), old, new, run_name(b))
    summaries = [Summary.of(old), Summary.of(new)]
    values = attempt_values(0, view.attempts)
    return render("compare.html", comparison=view, runs=summaries, **values)


def _not_compared(store: Store, a: str, b: str, reason: str, **values: Any) -> str:
    runs = [store.summary(a), store.summary(b)]
    instead = store.one_before(b) if runs[1].has_results else None
    if instead == a:
        instead = None
    return _choosing(store, a, b, reason=reason, runs=runs, instead=instead, **values)


def unreadable_page(store: Store, id: str, error: InputError) -> str:
    """What is shown in place of a saved run that cannot be read."""
    return render("unreadable.html", id=id, reason=str(error), folder=shown(store.folder / id))
