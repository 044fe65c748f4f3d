"""The pages of `serve`: the list of runs, one run, a case's history and a comparison."""

from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlencode

from starlette.exceptions import HTTPException

from agentic_test.analysis.labels import LabelFile
from agentic_test.errors import InputError
from agentic_test.files import save_text, shown
from agentic_test.pages.rendering import NAVIGATION_MARK, render, templates_hash
from agentic_test.project.settings import Project
from agentic_test.reports.run_report import RunReport
from agentic_test.reports.store import PAGE, Store, none_comparable
from agentic_test.server.case_history import branch_key, history_address, history_page
from agentic_test.server.comparison_pages import comparison_page, saved_run
from agentic_test.server.labels import Label, label_values, save_label
from agentic_test.server.run_index import RunIndex
from agentic_test.server.run_list import list_page

# How long the server's start waits for the index to take in new runs.
_INDEX_SECONDS = 2


class RunPages:
    """Each public method makes one page, or saves a label."""

    def __init__(self, project: Project) -> None:
        self._project, self._store = project, Store(project.root)
        self._index = RunIndex(self._store)
        if self._store.folder.is_dir():
            self._index.prepare(_INDEX_SECONDS)

    def _check(self, id: str) -> None:
        if not self._store.has(id):
            raise HTTPException(404, "There is no such run. `runs clean` may have deleted it.")

    def _load(self, id: str) -> RunReport:
        self._check(id)
        return saved_run(self._store, id)

    def index(self, query: Mapping[str, str]) -> str:
        """A page of the list, newest first."""
        with self._index.current() as runs:
            return list_page(runs, self._project.root.name, query)

    def history(self, query: Mapping[str, str]) -> str:
        """The history of the case that the query names."""
        if not (title := query.get("case")):
            raise HTTPException(404, "The address names no case. A run's page links to each.")
        with self._index.current() as runs:
            return history_page(runs, title, query)

    def history_of_case(self, id: str, number: int) -> str:
        """The address of the history of a run's case, with that run's branch first."""
        self._check(id)
        cases = self._store.standings(id)
        if number >= len(cases):
            raise HTTPException(404, "This run has no such case.")
        return history_address(cases[number].title, first=branch_key(self._store.summary(id)))

    def run(self, id: str) -> str:
        """A run's page, with links to the other pages and the labels given so far."""
        self._check(id)
        try:
            page = self._report(id)
        except InputError as error:
            folder = shown(self._store.folder / id)
            return render("unreadable.html", id=id, reason=str(error), folder=folder)
        summary, before = self._store.summary(id), None
        why_not = "No gated case of this run has a result to compare."
        has_results = summary.has_results or summary.pass_rate is not None
        if can_compare := has_results or summary.state == "running":
            why_not = none_comparable(summary)
            with self._index.current() as runs:
                before = runs.one_before(id)
        navigation = render(
            "navigation.html",
            id=id,
            before=before,
            can_compare=can_compare,
            none_comparable=why_not,
            **label_values(self._project),
        )
        return page.replace(NAVIGATION_MARK, navigation, 1)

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
        with self._index.current() as runs:
            before = runs.one_before(id)
        return "/compare?" + urlencode({"a": before, "b": id} if before else {"b": id})

    def comparison(self, a: str | None, b: str | None) -> str:
        """The comparison of run `b` with run `a`, or a form to choose them."""
        for id in filter(None, (a, b)):
            self._check(id)
        return comparison_page(self._store, self._index, a, b)

    def labels(self) -> Mapping[str, object]:
        """The labels given so far. A page reads them again when another tab has changed them."""
        return LabelFile(self._project).by_key()

    def label(self, id: str, label: Label) -> Mapping[str, object]:
        """Save a label of a verdict in this run."""
        return save_label(self._project, self._load(id), label)
