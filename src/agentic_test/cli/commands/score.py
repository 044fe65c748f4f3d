"""`agentic-test score`."""

import shlex
import sys
import time
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import click

from agentic_test.analysis import scoring
from agentic_test.api.reading import load_conversations
from agentic_test.authoring.scored import digest_of, has_failed, save_inputs
from agentic_test.cassette.options import resolve_options
from agentic_test.cli.flags import (
    EXISTING_FILE,
    FILE,
    ReportingCommand,
    mode_option,
    reporting_options,
)
from agentic_test.cli.live_calls import asking
from agentic_test.cli.output import raise_problems
from agentic_test.cli.reporting import Reporting
from agentic_test.cli.revisions import current_branch, current_commit
from agentic_test.cli.stopping import defer_signals, going_on_to_save, until_stopped
from agentic_test.files import shown
from agentic_test.project.settings import find_project
from agentic_test.redaction.messages import redacting_with
from agentic_test.redaction.redactor import Redactor
from agentic_test.reports import terminal
from agentic_test.reports.run_report import RunReport
from agentic_test.text import for_terminal


@click.command(cls=ReportingCommand)
@click.argument("traces", nargs=-1, required=True, type=EXISTING_FILE)
@click.option("--checks", required=True, type=EXISTING_FILE, help="A file with an expect block.")
@click.option("--cassette", type=FILE, help="Record a judge's answers here, and replay them.")
@mode_option
@reporting_options
def score(
    traces: tuple[Path, ...], checks: Path, cassette: Path | None, mode: str | None, **flags: Any
) -> None:
    """Run checks over TRACES: OpenTelemetry exports or message logs. No agent runs."""
    project, began = find_project(), time.perf_counter()
    reporting = Reporting(project, **flags)
    problems = reporting.problems([*traces, checks, *filter(None, [cassette])])
    if cassette and cassette.resolve() in map(Path.resolve, [*traces, checks]):
        problems.append(f"--cassette: {shown(cassette)} is an input. Choose another path.")
    raise_problems(problems)
    redactor = Redactor(resolve_options({}, project).redact)
    run, all_traces = RunReport(name=project.root.name, cases=[], bounds=reporting.bounds), []
    run.kind, run.commit = "traces", current_commit(project.root)
    run.branch = current_branch(project.root)
    files, digests = {shown(path): path for path in traces}, {}
    for name, path in files.items():
        digests[name] = digest_of(path)
        conversations = load_conversations(path)
        run.cases += scoring.empty_results(conversations, name, redactor)
        all_traces += [conversation.trace for conversation in conversations]
    link = reporting.link(run)
    with (
        going_on_to_save(),
        redirect_stdout(sys.stderr) if reporting.prints_json else nullcontext(),
        asking(project, cassette, mode),
        redacting_with(redactor),
    ):
        expectation = scoring.read_expectation(project, checks)
        with reporting.store.journal(run) as journal:
            with until_stopped(run):
                for case, trace in zip(run.cases, all_traces, strict=True):
                    case.attempts.append(scoring.score(trace, expectation, redactor))
                    defer_signals(journal.add)(case, case.attempts[0])
                    reporting.echo_raw(terminal.case_lines(case, link))
            run.duration_ms = (time.perf_counter() - began) * 1000
            reporting.compare(run)
            if not run.interrupted:  # Only then does the redactor know the secrets of all traces.
                save_inputs(journal.folder, digests, checks, redactor)
        if run.interrupted:
            raise KeyboardInterrupt  # The judge's cassette must not take a part for the whole.
    reporting.echo_raw(terminal.closing_lines(run, link))
    for name in {case.file: None for case in run.cases if case.file and has_failed(case)}:
        if digests[name] and not run.interrupted:
            command = f"agentic-test generate --from {shlex.quote(str(files[name]))} --failed"
            reporting.echo_raw(for_terminal(f"To turn the failures into tests: {command}"))
    raise SystemExit(reporting.finish(run, stopped=run.interrupted))
