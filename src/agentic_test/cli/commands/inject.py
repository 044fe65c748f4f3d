"""`agentic-test inject`."""

import json
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from agentic_test.analysis.injection import running
from agentic_test.analysis.injection.report import InjectionReport
from agentic_test.analysis.injection.templates import with_payloads
from agentic_test.api.whole_run import whole_run
from agentic_test.cassette.ownership import BRANCHES_SUFFIX
from agentic_test.cli.commands.run import Selection, choose, run
from agentic_test.cli.flags import EXISTING_FILE, RATE, ReportingCommand
from agentic_test.cli.output import INTERRUPTED, echo_raw
from agentic_test.cli.reporting import Reporting
from agentic_test.cli.stopping import start_saving
from agentic_test.dialects.placeholders import placeholders_for_run
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.variants import chosen_variants
from agentic_test.evals.files.building import CaseBuilder
from agentic_test.evals.files.loading import Loader
from agentic_test.files import save_text
from agentic_test.pages.document import to_markdown, to_terminal
from agentic_test.project.modes import resolve_mode
from agentic_test.project.settings import Project, find_project
from agentic_test.redaction.messages import without_credentials

# The parameters of `run` that mean the same here.
_AS_IN_RUN = (
    *("paths", "globs", "agent", "wanted", "tags", "seed", "models", "variants", "mocks"),
    *("repeats", "retries", "max_cost", "concurrency", "mode"),
    *("json_to", "markdown", "html", "form", "fail_exit_code"),
)


def _update_command(paths: Sequence[str], flags: dict[str, Any]) -> str:
    """The command that brings these same branches up to date."""
    names = ("agent", "mocks", "payloads", "repeats", "sample", "seed")
    given = [("filter", flags["wanted"]), *((name, flags[name]) for name in names)]
    given += [(name, one) for name in ("tag", "variant", "model") for one in flags[f"{name}s"]]
    options = [f"--{name}={without_credentials(str(value))}" for name, value in given if value]
    return shlex.join(["agentic-test", "inject", "--mode", "update", *paths, *options])


def _execute(project: Project, reporting: Reporting, flags: dict[str, Any]) -> InjectionReport:
    paths = (*flags["paths"], *flags["globs"])
    templates = with_payloads(flags["payloads"])
    loader = Loader(project, flags["agent"], flags["mocks"])
    inputs = [*map(Path, paths), *filter(None, [flags["mocks"], flags["payloads"]])]
    loader.problems += reporting.problems(inputs)
    selection = Selection(paths, flags["wanted"], flags["tags"], None, 0, False, None)
    variants = chosen_variants(project, flags["variants"], flags["models"])
    chosen, _ = choose(reporting, loader, selection, variants)
    mode = resolve_mode(None, project).mode
    options = RunOptions(
        project,
        remedy=_update_command(paths, flags),
        keeps_traces=False,
        # No mode may record the set-up again, since the takes rest on it.
        frozen_tools=mode != "replay",
        **{name: flags[name] for name in ("concurrency", "retries", "max_cost", "repeats")},
    )
    builder = CaseBuilder(project, options)
    with ExitStack() as stack:
        folders = (builder.takes.of_case(case).folder for case, _ in chosen)
        if mode == "auto" and any(any(one.rglob(f"*{BRANCHES_SUFFIX}")) for one in folders):
            # A client made at import needs no key. A live call with a placeholder is refused.
            stack.enter_context(placeholders_for_run(project.settings.placeholder_env))
        plan = [builder.planned(case, variant) for case, variant in chosen]
        options = replace(builder.options, frozen_tools=False)
        options.resolve()
        return running.inject(plan, options, templates, flags["sample"], flags["seed"])


@click.command(cls=ReportingCommand, params=[one for one in run.params if one.name in _AS_IN_RUN])
@click.option("--payloads", type=EXISTING_FILE, help="Also plant the texts in this file.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Only N branches, by lot.")
@click.option("--max-success", type=RATE, help="Fail if a larger share of the attacks succeeds.")
def inject(**flags: Any) -> None:
    """Plant instructions in the tool results of your takes, and see whether the agent obeys.

    No recorded tool runs, and no take changes. The mode applies to the branches, which are saved
    beside the takes.
    """
    project = find_project()
    with whole_run(flags["mode"], project):
        given = {field.name: flags.get(field.name) for field in fields(Reporting)}
        reporting = Reporting(**given | {"project": project, "reports": []})  # type: ignore[arg-type]
        with redirect_stdout(sys.stderr):  # The agent's own prints must not get into the report.
            report = _execute(project, reporting, flags)
        start_saving()
    report.max_success = flags["max_success"]
    as_json = json.dumps(report.model_dump(by_alias=True), indent=1)
    if reporting.json_to not in (None, "-"):
        save_text(Path(str(reporting.json_to)), as_json + "\n")
    if reporting.markdown:
        save_text(reporting.markdown, to_markdown(report.blocks()))
    if reporting.html:
        save_text(reporting.html, report.page())
    reporting.echo_raw(to_terminal(report.blocks()).strip("\n"))
    if reporting.prints_json:
        echo_raw(as_json)
    if report.interrupted:
        raise SystemExit(INTERRUPTED)
    raise SystemExit(0 if report.passed else reporting.fail_exit_code)
