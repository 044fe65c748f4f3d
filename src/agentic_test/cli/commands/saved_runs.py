"""`agentic-test runs` and `agentic-test compare`."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from agentic_test.cli.flags import FILE, ReportingCommand, reporting_options
from agentic_test.cli.output import FAILED, echo, echo_error, echo_raw, echo_report, raise_problems
from agentic_test.cli.reporting import Reporting, check_targets
from agentic_test.cli.stopping import start_saving
from agentic_test.errors import InputError
from agentic_test.evals.results.gate import Bounds
from agentic_test.files import save_text
from agentic_test.pages.document import Table
from agentic_test.project.settings import find_project
from agentic_test.reports import comparison, terminal
from agentic_test.reports.journal import JOURNAL, read_run
from agentic_test.reports.run_report import RunReport
from agentic_test.reports.run_report import merge as merged
from agentic_test.reports.store import Store
from agentic_test.text import figure

_POLL_SECONDS = 0.2


def _store() -> Store:
    return Store(find_project().root)


@click.group()
def runs() -> None:
    """Saved runs. A RUN is an id or its start, latest, previous, or a JSON report."""


@runs.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_runs(as_json: bool) -> None:
    """List the saved runs, the newest first."""
    store = _store()
    found = [store.summary(id) for id in reversed(store.ids())]
    if as_json:
        echo_raw(json.dumps([run.model_dump(by_alias=True) for run in found], indent=1))
    elif found:
        rows = [[r.id, r.state, r.gated_text, figure(r.pass_rate), figure(r.score)] for r in found]
        header = ["RUN", "STATE", "GATED CASES", "PASS RATE", "SCORE"]
        if any(run.branch for run in found):
            header.append("BRANCH")
            rows = [[*row, run.branch or "-"] for row, run in zip(rows, found, strict=True)]
        if any(str(run.no_result) for run in found):
            header.append("NO RESULT")
            rows = [[*row, str(run.no_result)] for row, run in zip(rows, found, strict=True)]
        echo_report([Table("", header, rows)])
    else:
        echo("No saved runs.")


@runs.command()
@click.argument("name", default="latest", metavar="[RUN | THREAD_ID]")
@click.option("--html", type=FILE, help="Also write the run's page.")
def show(name: str, html: Path | None) -> None:
    """Print a run, or the conversation of one attempt."""
    raise_problems(check_targets(find_project(), {"--html": html}, [Path(name)]))
    store = _store()
    may_be_thread = name not in ("latest", "previous") and not Path(name).exists()
    may_be_thread = may_be_thread and not any(id.startswith(name) for id in store.ids())
    if may_be_thread and (found := store.find_thread(name)):
        echo_raw(terminal.conversation(*found[1:]))
        if html:
            _write_page(store, found[0], html, f"#thread-{name}")
        return
    run = store.load(name)
    rows = [
        [t.thread_id, t.outcome, f"attempt {t.attempt}", c.title]
        for c in run.cases
        for t in c.attempts
    ]
    echo_report([f"Run {run.id}: {run.state}", Table("", [], rows)])
    echo_raw(f"\n{terminal.whole(run)}")
    if html:
        _write_page(store, run, html)


def _write_page(store: Store, run: RunReport, path: Path, anchor: str = "") -> None:
    start_saving()
    baseline = None
    if run.comparison and (id := run.comparison.baseline_id) and store.has(id):
        with suppress(InputError):  # The page then lacks only the attempts side by side.
            baseline = store.load(id)
    save_text(path, run.to_html(baseline=baseline, history=store.history(run)))
    echo(f"Page: {path.resolve().as_uri()}{anchor}")


@runs.command()
@click.argument("name", default="latest", metavar="[RUN]")
def watch(name: str) -> None:
    """Follow a run until it ends, and exit as its gate says."""
    path, printed = _store().find(name), set[int]()
    while True:
        run = read_run(path)
        for number, case in enumerate(run.cases):
            if case.finished and not case.advisory and number not in printed:
                printed.add(number)
                echo_raw(terminal.case_lines(case))
        if not run.running:
            echo_raw(terminal.closing_lines(run))
            raise SystemExit(0 if run.gate.passed else FAILED)
        time.sleep(_POLL_SECONDS + len(run.trials) / 2000)


def _shards(store: Store, names: tuple[str, ...]) -> list[RunReport]:
    if names:
        files = []
        for path in map(store.find, names):
            if path.is_file():
                files.append(path)
            else:
                files += sorted(path.rglob(JOURNAL)) or sorted(path.rglob("*.json"))
        return [read_run(file) for file in files]
    # The newest runs, as far back as they are different shards of one suite.
    latest: dict[int, RunReport] = {}
    for run in map(store.load, reversed(store.ids())):
        suites = {(r.shard.suite, r.shard.count) for r in (run, *latest.values()) if r.shard}
        if not run.shard or run.shard.index in latest or len(suites) > 1:
            if run.shard or latest:
                break
        else:
            latest[run.shard.index] = run
    return list(latest.values())


@runs.command(cls=ReportingCommand)
@click.argument("names", nargs=-1, metavar="[RUN | FOLDER]...")
@reporting_options
def merge(names: tuple[str, ...], **flags: Any) -> None:
    """Join the shards of a suite under one gate. A missing shard fails it."""
    reporting = Reporting(find_project(), **flags)
    raise_problems(reporting.problems(list(map(Path, names))))
    run = merged(_shards(reporting.store, names))
    if reporting.bounds != Bounds():
        run.bounds = reporting.bounds
    start_saving()
    reporting.compare(run)
    with reporting.store.journal(run) as journal:
        for case in run.cases:
            for attempt in case.attempts:
                journal.add(case, attempt)
    reporting.echo_raw(terminal.whole(run, reporting.link(run)))
    raise SystemExit(reporting.finish(run))


@runs.command()
@click.option("--keep", type=click.IntRange(0), default=0, help="How many of the newest to keep.")
def clean(keep: int) -> None:
    """Delete saved runs. One that is still running stays."""
    echo(f"Deleted {_store().clean(keep)} runs.")


@click.command()
@click.argument("run_a")
@click.argument("run_b")
@click.option(
    "--fail-on-regression", is_flag=True, help="Exit 1 if RUN_B is worse, or cases lack results."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--markdown", type=FILE, help="Write Markdown.")
@click.option("--html", type=FILE, help="Write RUN_B's page, with the comparison.")
def compare(
    run_a: str,
    run_b: str,
    fail_on_regression: bool,
    as_json: bool,
    markdown: Path | None,
    html: Path | None,
) -> None:
    """Say whether RUN_B is better or worse than RUN_A, case by case and as a whole."""
    targets = {"--markdown": markdown, "--html": html}
    raise_problems(check_targets(find_project(), targets, [Path(run_a), Path(run_b)]))
    store = _store()
    after = store.load(run_b)
    before = store.previous_run(after) if run_a == "previous" else store.load(run_a)
    after.comparison = result = comparison.compare(before, after, run_a)
    start_saving()
    reasons = []
    if fail_on_regression:
        reasons = after.fail_on_regression()
    if markdown:
        save_text(markdown, result.to_markdown())
    if html:
        save_text(html, after.to_html(baseline=before, history=store.history(after)))
    if as_json:
        echo_raw(json.dumps(result.model_dump(by_alias=True), indent=1))
    else:
        echo_report(comparison.comparison_blocks(result))
    for reason in reasons:
        echo_error(f"Gate: FAIL: {reason}.")
    raise SystemExit(FAILED if reasons else 0)
