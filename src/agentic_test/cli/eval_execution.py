"""The work of `agentic-test run`."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from agentic_test import run_stats
from agentic_test.cassette.modes import resolve_mode
from agentic_test.cli.reporting import Reporting
from agentic_test.dialects.placeholders import placeholders_for_run
from agentic_test.errors import InputError
from agentic_test.evals.execution.progress import progress_bar
from agentic_test.evals.execution.scheduler import report_for, run_plan
from agentic_test.evals.files.loading import FileCase, Loader
from agentic_test.evals.files.planning import UPDATE_COMMAND, Planner
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.reports import terminal
from agentic_test.reports.run_report import RunReport, Shard
from agentic_test.trace.nodes import plain
from agentic_test.validation_messages import did_you_mean


def _content(case: FileCase) -> list[object]:
    """All that a case's verdict depends on in the eval files, apart from how they are laid out."""
    spec = case.spec.model_dump(exclude_defaults=True, serialize_as_any=True)
    return [case.file, case.name, case.enabled, case.agent, plain(spec), plain(case.mocks)]


def choose(
    reporting: Reporting,
    patterns: Sequence[str],
    agent: str | None,
    mocks: Path | None,
    wanted: str | None,
    shard: tuple[int, int] | None,
) -> tuple[list[FileCase], Shard | None]:
    """The cases to run. Raises InputError with every problem in the files and the flags."""
    loader = Loader(reporting.project, agent, mocks)
    loader.problems += reporting.problems([*map(Path, patterns), *filter(None, [mocks])])
    found = loader.load_all(patterns)
    cases = [c for c in found if (wanted or "").casefold() in f"{c.file}\n{c.name}".casefold()]
    if not cases:
        hint = did_you_mean(wanted or "", [case.name for case in found])
        raise InputError(
            f'--filter: no case has "{wanted}" in its file or name.{hint if "?" in hint else ""}'
        )
    if not any(case.enabled for case in cases):
        raise InputError(f"No enabled case was found: all {len(cases)} have enabled: false.")
    if shard is None:
        return cases, None
    cases.sort(key=lambda case: (not case.enabled, case.file, case.name))
    digest = hashlib.sha256(json.dumps(list(map(_content, cases)), sort_keys=True).encode())
    index, count = shard
    return cases[index - 1 :: count], Shard(index=index, count=count, suite=digest.hexdigest()[:16])


@contextmanager
def _all_stats() -> Iterator[list[run_stats.CassetteStats]]:
    all_stats: list[run_stats.CassetteStats] = []

    def listener(stats: Callable[[], run_stats.CassetteStats]) -> None:
        all_stats.append(stats())

    run_stats.listeners.append(listener)
    try:
        yield all_stats
    finally:
        run_stats.listeners.remove(listener)


def _only_replays(planner: Planner, cases: Sequence[FileCase]) -> bool:
    """Whether mode auto finds every take, so that a client made at import needs no key."""
    return all(
        (case.takes(planner.project) / f"take-{number + 1}.json").exists()
        for case in cases
        for number in range(planner.overrides.repeats or case.spec.repeats)
        if case.enabled
    )


def execute(
    planner: Planner,
    cases: Sequence[FileCase],
    shard: Shard | None,
    reporting: Reporting,
    concurrency: int,
    *,
    cleanup: bool,
    trying_out: bool,
) -> int:
    """Run the cases, print and save their results, and return the exit code."""
    project = planner.project
    with ExitStack() as stack:
        if reporting.prints_json:  # The agent's own prints must not get into the JSON.
            stack.enter_context(redirect_stdout(sys.stderr))
        resolved_mode = resolve_mode(None, project)
        if resolved_mode.mode == "auto" and not trying_out and _only_replays(planner, cases):
            stack.enter_context(placeholders_for_run(project.settings.placeholder_env))
        all_stats = stack.enter_context(_all_stats())
        plan = [planner.plan(case) for case in cases]
        # `improve --verify` sets its mode as code would, which does not allow live calls in CI.
        updates = trying_out and (
            resolved_mode.source == "CI" or resolved_mode.mode not in ("replay", "live")
        )
        config = planner.config({"mode": "update" if updates else None}, UPDATE_COMMAND)
        run = RunReport(**dict(report_for(project.root.name, plan)))
        run.bounds, run.shard, run.nodes = reporting.bounds, shard, list(project.settings.nodes)
        link = None if cleanup and not reporting.html else reporting.link(run)
        journal = stack.enter_context(reporting.store.journal(run, conversations=not cleanup))
        with progress_bar(run.name, sum(case.repeats for case in run.cases)) as advance:

            def finished(case: CaseResult, trial: Trial) -> None:
                journal.add(case, trial)
                advance()
                if case.finished and not case.advisory:
                    case.attempts.sort(key=lambda attempt: attempt.attempt)
                    reporting.echo_raw(terminal.case_lines(case, link))

            run_plan(plan, run, config, concurrency, finished)
        reporting.compare(run)
    reporting.echo_raw(
        terminal.closing_lines(run, link, run_stats.summary_line(all_stats) if all_stats else None)
    )
    return reporting.finish(run, keep_page=not cleanup, stopped=run.interrupted)
