"""The work of `agentic-test run`."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace

from agentic_test.cli.reporting import Reporting
from agentic_test.cli.revisions import current_commit
from agentic_test.cli.selection import Chosen
from agentic_test.dialects.placeholders import placeholders_for_run
from agentic_test.evals.execution.progress import progress_bar
from agentic_test.evals.execution.scheduler import report_for, run_plan
from agentic_test.evals.files.loading import FileCase
from agentic_test.evals.files.planning import UPDATE_COMMAND, Planner
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.variants import Variant
from agentic_test.project import run_stats
from agentic_test.project.modes import resolve_mode
from agentic_test.project.run import current_run
from agentic_test.reports import terminal
from agentic_test.reports.run_report import RunReport, Shard


@contextmanager
def _all_stats() -> Iterator[list[run_stats.CassetteStats]]:
    all_stats: list[run_stats.CassetteStats] = []

    def listener(stats: Callable[[], run_stats.CassetteStats]) -> None:
        all_stats.append(stats())

    current_run().on_close.append(listener)
    try:
        yield all_stats
    finally:
        current_run().on_close.remove(listener)


def _only_replays(planner: Planner, chosen: Sequence[Chosen]) -> bool:
    """Whether mode auto finds every take, so that a client made at import needs no key."""

    def has_takes(case: FileCase, variant: Variant | None) -> bool:
        takes = planner.takes.of_case(case)
        if variant:
            takes = takes.of_variant(variant.name)
        repeats = planner.overrides.repeats or case.spec.repeats
        return all(takes.take(number + 1).path.exists() for number in range(repeats))

    return all(has_takes(case, variant) for case, variant in chosen if case.enabled)


def execute(
    planner: Planner,
    cases: Sequence[Chosen],
    shard: Shard | None,
    reporting: Reporting,
    concurrency: int,
    *,
    cleanup: bool,
    trying_out: bool,
    flags: Sequence[str],
    selection: Sequence[str],
) -> int:
    """Run the cases, print and save their results, and return the exit code.

    `flags` are those that chose the agent, the models and the takes, and `selection` those that
    left cases out.
    """
    project = planner.project
    commit = current_commit(project.root)
    with ExitStack() as stack:
        if reporting.prints_json:  # The agent's own prints must not get into the JSON.
            stack.enter_context(redirect_stdout(sys.stderr))
        resolved_mode = resolve_mode(None, project)
        if resolved_mode.mode == "auto" and not trying_out and _only_replays(planner, cases):
            stack.enter_context(placeholders_for_run(project.settings.placeholder_env))
        all_stats = stack.enter_context(_all_stats())
        plan = [planner.plan(case, variant) for case, variant in cases]
        # `improve --verify` sets its mode as code would, which does not allow live calls in CI.
        updates = trying_out and (
            resolved_mode.source == "CI" or resolved_mode.mode not in ("replay", "live")
        )
        remedy = [*UPDATE_COMMAND.split(), *flags]
        config = planner.config({"mode": "update" if updates else None}, shlex.join(remedy))
        config = replace(config, keeps_traces=False)
        run = RunReport(**dict(report_for(project.root.name, plan)))
        run.variant_flags, run.selection, run.commit = list(flags), list(selection), commit
        run.bounds, run.shard, run.nodes = reporting.bounds, shard, list(project.settings.nodes)
        link = None if cleanup and not reporting.html else reporting.link(run)
        journal = stack.enter_context(reporting.store.journal(run, conversations=not cleanup))
        seen = run_stats.ShownMisses()
        with progress_bar(run.name, sum(case.repeats for case in run.cases)) as advance:

            def finished(case: CaseResult, trial: Trial) -> None:
                journal.add(case, trial)
                advance()
                if case.finished and not case.advisory:
                    case.attempts.sort(key=lambda attempt: attempt.attempt)
                    reporting.echo_raw(terminal.case_lines(case, link, seen))

            run_plan(plan, run, config, concurrency, finished)
        reporting.compare(run)
    reporting.echo_raw(
        terminal.closing_lines(run, link, run_stats.summary_line(all_stats) if all_stats else None)
    )
    return reporting.finish(run, keep_page=not cleanup, stopped=run.interrupted)
