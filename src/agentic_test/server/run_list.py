"""The list of saved runs, with its filters."""

import math
from collections.abc import Mapping
from urllib.parse import urlencode

from agentic_test.pages.rendering import Mark, render
from agentic_test.reports.run_ids import run_name
from agentic_test.reports.store import Summary, none_comparable
from agentic_test.server.case_history import NO_BRANCH, branch_key, history_address, page_number
from agentic_test.server.run_index import Runs
from agentic_test.text import figure

_RUNS_A_PAGE = 25
_VERDICTS = ("passed", "failed", "stale", "stopped", "interrupted", "running", "unreadable")


def _mark(run: Summary, rate: float, branch: str | None) -> Mark:
    """A run's point. The line joins only the whole runs of one `branch`."""
    label = f"{figure(rate)} in {run_name(run.id)}: {run.verdict}"
    if run.branch:
        label += f", on {run.branch}"
    if run.selection:
        label += ", partial"
    if no_result := str(run.no_result):
        label += f", {no_result}"
    is_apart = run.is_partial or bool(no_result) or run.state == "running" or run.branch != branch
    colour = "partial" if run.is_partial and run.verdict != "stale" else run.verdict
    return Mark(rate, label, f"/runs/{run.id}", colour, is_apart or run.kind != "evals")


def list_page(runs: Runs, project: str, query: Mapping[str, str]) -> str:
    """A page of the list, newest first. The query may have `branch`, `verdict`, `case`, `page`."""
    chosen = {name: query.get(name, "").strip() for name in ("branch", "verdict", "case")}
    fitting = list(runs.summaries.values())
    branches = {branch_key(run) for run in {run.branch: run for run in fitting}.values()}
    if chosen["branch"]:
        fitting = [run for run in fitting if branch_key(run) == chosen["branch"]]
    if chosen["verdict"]:
        fitting = [run for run in fitting if run.verdict == chosen["verdict"]]
    if chosen["case"]:
        failing = runs.failing(chosen["case"])
        fitting = [run for run in fitting if run.id in failing]
    pages = max(math.ceil(len(fitting) / _RUNS_A_PAGE), 1)
    page = page_number(query.get("page", "1"), pages)
    shown = fitting[(page - 1) * _RUNS_A_PAGE :][:_RUNS_A_PAGE]
    before = {run.id: runs.one_before(run.id) for run in shown if run.has_results}
    # The plot's line and the pickers follow the newest run's branch, if that has something to show.
    followed = sorted(shown, key=lambda run: run.branch != shown[0].branch)
    after = next((run.id for run in followed if run.has_results), None)
    line = next((run.branch for run in followed if run.pass_rate is not None), None)
    choices = {run.id: run for run in shown}
    if after and (default := before[after]):
        choices[default] = runs.summaries[default]
    # A row names only a few cases: first those that were searched for, then the gated ones.
    wanted = chosen["case"].casefold()
    failed = {
        run.id: sorted(
            runs.failed_in(run.id), key=lambda one: (wanted not in one[0].casefold(), one[1])
        )
        for run in shown
    }
    rated = [(run, run.pass_rate) for run in shown if run.pass_rate is not None]
    filters = {name: value for name, value in chosen.items() if value}
    return render(
        "index.html",
        project=project,
        runs=shown,
        fitting=len(fitting),
        total=len(runs.summaries),
        marks=[_mark(run, rate, line) for run, rate in reversed(rated)],
        line=line,
        chosen=chosen,
        is_filtered=bool(filters),
        branches=sorted(filter(None, {*branches, chosen["branch"]})),
        verdicts=list(filter(None, dict.fromkeys([*_VERDICTS, chosen["verdict"]]))),
        failed=failed,
        before=before,
        choices=list(choices.values()),
        after=after,
        page=page,
        pages=pages,
        page_address=lambda number: "/?" + urlencode({**filters, "page": number}),
        history_address=lambda title, run: history_address(title, first=branch_key(run)),
        none_comparable=none_comparable,
        no_branch=NO_BRANCH,
    )
