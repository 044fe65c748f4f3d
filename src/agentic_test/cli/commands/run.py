"""`agentic-test run`."""

import re
from pathlib import Path
from typing import Any

import click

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
    from agentic_test.api.whole_run import whole_run
    from agentic_test.cli.eval_execution import execute
    from agentic_test.cli.reporting import Reporting
    from agentic_test.cli.selection import Selection, choose, input_paths
    from agentic_test.evals.files.loading import Loader
    from agentic_test.evals.files.planning import Overrides, Planner
    from agentic_test.evals.variants import chosen_variants
    from agentic_test.project.settings import find_project
    from agentic_test.redaction.messages import without_credentials

    project = find_project()
    with whole_run(mode, project, "--allow-stale" * allow_stale):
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
        overrides = Overrides(
            repeats, min_pass_rate, strict_mocks, selection.is_partial, retries, max_cost
        )
        given = [
            ("agent", agent and without_credentials(agent)),
            ("mocks", mocks),
            ("repeats", repeats),
        ]
        given += [*(("variant", name) for name in variants), *(("model", m) for m in models)]
        flags_for_takes = [f"--{flag}={value}" for flag, value in given if value]
        flags_for_takes += ["--strict-mocks"] if strict_mocks else []
        code = execute(
            Planner(project, overrides),
            cases,
            part,
            reporting,
            concurrency,
            cleanup=cleanup,
            trying_out=trying_out,
            flags=flags_for_takes,
            selection=selection.leaving_out(project),
        )
    raise SystemExit(code)
