"""`agentic-test run`."""

import re
from pathlib import Path
from typing import Any

import click

from agentic_test.cli.output import (
    EXISTING_FILE,
    Rate,
    ReportingCommand,
    agent_option,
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
@click.option("--concurrency", type=click.IntRange(1), default=2, help="Attempts side by side.")
@click.option("--repeats", type=click.IntRange(1, 10), help="Attempts at each case.")
@click.option("--min-pass-rate", type=Rate(), help="The share of a case's attempts that must pass.")
@mode_option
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
    concurrency: int,
    repeats: int | None,
    min_pass_rate: float | None,
    mode: str | None,
    mocks: Path | None,
    strict_mocks: bool,
    shard: tuple[int, int] | None,
    cleanup: bool,
    trying_out: bool,
    **flags: Any,
) -> None:
    """Run eval files and decide the gate. A PATH is a file, a folder or a glob."""
    from agentic_test.cassette.modes import whole_run
    from agentic_test.cli.eval_execution import choose, execute
    from agentic_test.cli.reporting import Reporting
    from agentic_test.evals.files.planning import Overrides, Planner
    from agentic_test.settings import find_project

    project = find_project()
    with whole_run(mode, project):
        reporting = Reporting(project, **flags)
        cases, part = choose(reporting, (*paths, *globs), agent, mocks, wanted, shard)
        is_partial = bool(paths or globs or wanted or shard)
        planner = Planner(project, Overrides(repeats, min_pass_rate, strict_mocks, is_partial))
        code = execute(
            planner, cases, part, reporting, concurrency, cleanup=cleanup, trying_out=trying_out
        )
    raise SystemExit(code)
