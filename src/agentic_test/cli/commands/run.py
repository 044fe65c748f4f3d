"""`agentic-test run`."""

import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import click

from agentic_test.api.whole_run import whole_run
from agentic_test.cassette.options import Arguments
from agentic_test.cli.output import (
    EXISTING_FILE,
    Amount,
    Rate,
    ReportingCommand,
    agent_option,
    echo_error,
    mode_option,
    reporting_options,
)
from agentic_test.cli.reporting import Reporting
from agentic_test.cli.revisions import current_commit
from agentic_test.cli.selection import Chosen, Selection, choose, input_paths
from agentic_test.dialects.placeholders import placeholders_for_run
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.planner import report_for
from agentic_test.evals.execution.scheduler import run_plan
from agentic_test.evals.execution.variants import chosen_variants
from agentic_test.evals.files.building import UPDATE_COMMAND, CaseBuilder
from agentic_test.evals.files.loading import Loader
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.project import run_stats
from agentic_test.project.modes import resolve_mode
from agentic_test.project.run import current_run
from agentic_test.project.settings import Project, find_project
from agentic_test.redaction.messages import without_credentials
from agentic_test.reports import terminal
from agentic_test.reports.run_report import RunReport


def _has_all_takes(builder: CaseBuilder, chosen: Sequence[Chosen]) -> bool:
    for case, variant in chosen:
        takes = builder.takes.of_case(case)
        if variant:
            takes = takes.of_variant(variant.name)
        numbers = range(1, (builder.options.repeats or case.spec.repeats) + 1)
        if case.enabled and not all(takes.take(number).path.exists() for number in numbers):
            return False
    return True


def _arguments_for_trying_out(project: Project) -> Arguments:
    """`improve --verify` sets its mode as code would, which does not allow live calls in CI."""
    resolved = resolve_mode(None, project)
    if resolved.source == "CI" or resolved.mode not in ("replay", "live"):
        return {"mode": "update"}
    return {}


def _execute(
    builder: CaseBuilder,
    chosen: Sequence[Chosen],
    reporting: Reporting,
    *,
    cleanup: bool,
    **about: Any,
) -> int:
    """Run the cases, print and save their results, and return the exit code.

    `about` are the fields of the report that say how the cases were chosen.
    """
    project, options = builder.project, builder.options
    commit = current_commit(project.root)
    with ExitStack() as stack:
        if reporting.prints_json:  # The agent's own prints must not get into the JSON.
            stack.enter_context(redirect_stdout(sys.stderr))
        is_auto = resolve_mode(None, project).mode == "auto" and "mode" not in options.arguments
        if is_auto and _has_all_takes(builder, chosen):  # A client made at import needs no key.
            stack.enter_context(placeholders_for_run(project.settings.placeholder_env))
        all_stats: list[run_stats.CassetteStats] = []
        current_run().on_close.append(lambda stats: all_stats.append(stats()))
        plan = [builder.planned(case, variant) for case, variant in chosen]
        options.resolve()  # A wrong setting must not leave a saved run behind.
        run = RunReport(**dict(report_for(project.root.name, plan)), **about)
        run.commit, run.bounds, run.nodes = commit, reporting.bounds, list(project.settings.nodes)
        link = None if cleanup and not reporting.html else reporting.link(run)
        journal = stack.enter_context(reporting.store.journal(run, conversations=not cleanup))
        seen = run_stats.ShownMisses()

        def show(case: CaseResult, _: Trial) -> None:
            if case.finished and not case.advisory:
                case.attempts.sort(key=lambda attempt: attempt.attempt)
                reporting.echo_raw(terminal.case_lines(case, link, seen))

        run_plan(plan, run, options, journal.add, show)
        run.objections += builder.takes.commit()
        reporting.compare(run)
    summary = (
        run_stats.summary_line(all_stats, builder.takes.transaction.kept) if all_stats else None
    )
    reporting.echo_raw(terminal.closing_lines(run, link, summary))
    return reporting.finish(run, keep_page=not cleanup, stopped=run.interrupted)


def _shard(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    found = re.fullmatch(r"(\d{1,4})/(\d{1,4})", value)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter("write it as 2/8: the second of eight.")
    return int(found[1]), int(found[2])


@click.command(cls=ReportingCommand)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("-e", "globs", multiple=True, metavar="GLOB", help="The same as a PATH.")
@agent_option
@click.option("--filter", "wanted", metavar="TEXT", help="Only cases whose file or name has it.")
@click.option("--tag", "tags", multiple=True, help="Only cases that have one of these tags.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Only N cases, drawn by lot.")
@click.option("--seed", type=int, default=0, help="Draw another sample.")
@click.option("--only-failed", is_flag=True, help="Only cases that failed when they last ran.")
@click.option(
    "--model", "models", multiple=True, metavar="[OLD=]NEW", help="Ask this model instead."
)
@click.option("--variant", "variants", multiple=True, help="Only this variant of the settings.")
@click.option("--retries", type=click.IntRange(0), help="After a rate limit or an outage; 3.")
@click.option(
    "--max-cost",
    type=Amount(0, min_open=True),
    metavar="DOLLARS",
    help="Start no attempt once live calls have cost this much.",
)
@click.option("--concurrency", type=click.IntRange(1), default=2, help="Attempts side by side.")
@click.option("--repeats", type=click.IntRange(1, 10), help="Attempts at each case.")
@click.option("--min-pass-rate", type=Rate(), help="The share of a case's attempts that must pass.")
@mode_option
@click.option(
    "--allow-stale",
    is_flag=True,
    help="Replay despite another system prompt, tool description or model. Not in CI.",
)
@click.option("--mocks", type=EXISTING_FILE, help="The shared mocks.")
@click.option("--strict-mocks", is_flag=True, help="Refuse webhooks that have no mock.")
@click.option("--shard", metavar="I/N", callback=_shard, help="Run one part; see `runs merge`.")
@click.option("--cleanup", is_flag=True, help="Keep no conversations of this run.")
@click.option("--trying-out", is_flag=True, hidden=True)
@reporting_options
def run(
    paths: tuple[str, ...],
    globs: tuple[str, ...],
    agent: str | None,
    wanted: str | None,
    tags: tuple[str, ...],
    sample: int | None,
    seed: int,
    only_failed: bool,
    models: tuple[str, ...],
    variants: tuple[str, ...],
    retries: int | None,
    max_cost: float | None,
    concurrency: int,
    repeats: int | None,
    min_pass_rate: float | None,
    mode: str | None,
    allow_stale: bool,
    mocks: Path | None,
    strict_mocks: bool,
    shard: tuple[int, int] | None,
    cleanup: bool,
    trying_out: bool,
    **flags: Any,
) -> None:
    """Run eval files and decide the gate. A PATH is a file, a folder or a glob."""
    project = find_project()
    with whole_run(mode, project, "--allow-stale" if allow_stale else ""):
        reporting = Reporting(project, **flags)
        selection = Selection((*paths, *globs), wanted, tags, sample, seed, only_failed, shard)
        loader = Loader(project, agent, mocks)
        loader.problems += reporting.problems(input_paths(selection, mocks))
        cases, part = choose(
            reporting, loader, selection, chosen_variants(project, variants, models)
        )
        if only_failed and not (cases or shard):
            echo_error("No case failed when it last ran.")
            return
        # These flags choose the agent, the models and the takes.
        named = agent and without_credentials(agent)
        given = [("agent", named), ("mocks", mocks), ("repeats", repeats)]
        given += [("variant", name) for name in variants] + [("model", name) for name in models]
        variant_flags = [f"--{flag}={value}" for flag, value in given if value]
        if strict_mocks:
            variant_flags.append("--strict-mocks")
        options = RunOptions(
            project,
            _arguments_for_trying_out(project) if trying_out else {},
            remedy=shlex.join([*UPDATE_COMMAND.split(), *variant_flags]),
            concurrency=concurrency,
            retries=retries,
            max_cost=max_cost,
            repeats=repeats,
            min_pass_rate=min_pass_rate,
            strict_mocks=strict_mocks,
            is_partial=selection.is_partial,
            keeps_traces=False,
        )
        code = _execute(
            CaseBuilder(project, options),
            cases,
            reporting,
            cleanup=cleanup,
            shard=part,
            variant_flags=variant_flags,
            selection=selection.leaving_out(project),
        )
    raise SystemExit(code)
