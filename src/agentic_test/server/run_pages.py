"""The pages of `serve`: the list of runs, one run, and a comparison. They also take labels."""

import math
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlencode

from starlette.exceptions import HTTPException

from agentic_test.errors import InputError
from agentic_test.evals.results.page import attempt_values
from agentic_test.files import save_text
from agentic_test.pages.rendering import NAVIGATION_MARK, Mark, render, templates_hash
from agentic_test.project.settings import Project
from agentic_test.reports.comparison import compare
from agentic_test.reports.run_ids import date_of, run_name
from agentic_test.reports.run_report import RunReport
from agentic_test.reports.side_by_side import view_of
from agentic_test.reports.store import PAGE, Store, Summary
from agentic_test.server.labels import Label, label_values, save_label

_RUNS_A_PAGE = 25


def _mark(run: Summary, rate: float) -> Mark:
    label = f"{rate:.2f} in {run_name(run.id)}: {run.verdict}"
    if run.selection:
        label += ", partial"
    if no_result := str(run.no_result):
        label += f", {no_result}"
    is_apart = run.is_partial or bool(no_result) or run.state == "running"
    colour = "partial" if run.is_partial and run.verdict != "stale" else run.verdict
    return Mark(rate, label, f"/runs/{run.id}", colour, is_apart or run.kind != "evals")


class RunPages:
    """Each public method makes one page, or saves a label."""

    def __init__(self, project: Project) -> None:
        self._project, self._store = project, Store(project.root)

    def _check(self, id: str) -> None:
        if not self._store.has(id):
            raise HTTPException(404, "There is no such run. `runs clean` may have deleted it.")

    def _load(self, id: str) -> RunReport:
        self._check(id)
        run = self._store.load(id)
        run.id = id
        return run

    def index(self, page: str) -> str:
        """A page of the list, newest first."""
        ids = self._store.ids()[::-1]
        pages = max(math.ceil(len(ids) / _RUNS_A_PAGE), 1)
        if page not in map(str, range(1, pages + 1)):
            raise HTTPException(404, f"The list has only the pages 1 to {pages}.")
        start = (int(page) - 1) * _RUNS_A_PAGE
        runs = [self._store.summary(id) for id in ids[start : start + _RUNS_A_PAGE]]
        return render(
            "index.html",
            project=self._project.root.name,
            runs=runs,
            marks=[_mark(run, run.pass_rate) for run in runs[::-1] if run.pass_rate is not None],
            choices=[(run.id, run.date) for run in runs],
            page=int(page),
            pages=pages,
            oldest=ids[-1] if ids else None,
        )

    def run(self, id: str) -> str:
        """A run's page, with links to the other pages and the labels given so far."""
        self._check(id)
        navigation = render(
            "navigation.html",
            id=id,
            before=self._store.one_before(id),
            **label_values(self._project),
        )
        return self._report(id).replace(NAVIGATION_MARK, navigation, 1)

    def _report(self, id: str) -> str:
        """The page that the run left, unless it is missing or an older release wrote it."""
        path = self._store.folder / id / PAGE
        with suppress(OSError, ValueError):
            page = path.read_text("utf-8")
            if f'content="agentic-test {templates_hash()} {id}"' in page[:2000]:
                return page
        run, baseline = self._load(id), None
        if run.comparison and (earlier := run.comparison.baseline_id):
            with suppress(InputError, HTTPException):
                baseline = self._load(earlier)
        page = run.to_html(baseline=baseline, history=self._store.history(run))
        if path.exists() and not run.running:
            with suppress(OSError):
                save_text(path, page)
        return page

    def comparison_with_one_before(self, id: str) -> str:
        """The address of that comparison. It names both runs, so it can be shared."""
        self._check(id)
        before = self._store.one_before(id)
        return "/compare?" + urlencode({"a": before, "b": id} if before else {"b": id})

    def comparison(self, a: str | None, b: str | None) -> str:
        """The comparison of run `b` with run `a`, or a form to choose them."""
        if not (a and b):
            ids = self._store.ids()[::-1]
            after = b or next(iter(ids), None)
            if not a and after and after in ids:
                a = self._store.one_before(after)
            return render("choose.html", choices=[(id, date_of(id)) for id in ids], a=a, b=after)
        old, new = self._load(a), self._load(b)
        view = view_of(compare(old, new, run_name(a)), old, new, run_name(b))
        summaries = [Summary.of(old), Summary.of(new)]
        values = attempt_values(0, view.attempts)
        return render("compare.html", comparison=view, runs=summaries, **values)

    def label(self, id: str, label: Label) -> Mapping[str, object]:
        """Save a label of a verdict in this run."""
        return save_label(self._project, self._load(id), label)
