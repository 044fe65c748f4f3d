"""`agentic-test faults`: sweep the cases of eval files."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from agentic_test.analysis.faults.eval_cases import CaseSweep
from agentic_test.analysis.faults.report import CombinedReport
from agentic_test.api.whole_run import whole_run
from agentic_test.branching.fault_runs import OUTCOMES, UNSAFE
from agentic_test.cli.commands.run import Selection, choose, run
from agentic_test.cli.flags import Choice, ReportingCommand
from agentic_test.cli.output import INTERRUPTED, echo_error, echo_raw
from agentic_test.cli.reporting import Reporting
from agentic_test.cli.stopping import start_saving
from agentic_test.errors import CassetteError, InputError, SettingsError
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.scheduler import check_before_start, ready_for
from agentic_test.evals.execution.variants import chosen_variants
from agentic_test.evals.files.building import UPDATE_COMMAND, CaseBuilder, Chosen
from agentic_test.evals.files.loading import Loader
from agentic_test.files import save_text
from agentic_test.pages.progress import progress_bar
from agentic_test.project.settings import find_project
from agentic_test.redaction.messages import redact_message

# The parameters of `run` that mean the same here.
_AS_IN_RUN = (
    *("paths", "globs", "agent", "wanted", "tags", "sample", "seed", "only_failed", "shard"),
    *("models", "variants", "mocks", "strict_mocks", "json_to", "html", "form", "fail_exit_code"),
)
_STOPPED = "the command was interrupted."


@contextmanager
def _noting_problem(sweep: CaseSweep, problems: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except SettingsError:
        raise
    except CassetteError as error:
        problems[sweep.name] = str(error)


def _sweep(
    builder: CaseBuilder, chosen: Sequence[Chosen], safe_to_repeat: Sequence[str]
) -> tuple[CombinedReport, dict[str, str]]:
    """The report, and for each case whose take cannot be swept: why."""
    options, settings = builder.options, builder.project.settings
    plan = [builder.planned(case, variant) for case, variant in chosen if case.enabled]
    options.resolve()
    check_before_start(plan, options)
    sweeps = []
    for planned in plan:
        agent = planned.result.agent
        is_default = agent == settings.agent or [agent] == list(settings.agents)
        sweeps.append(CaseSweep(planned, options, safe_to_repeat, None if is_default else agent))
    reports, swept = [], set()
    problems: dict[str, str] = {}
    try:
        with ready_for(plan, options):
            for sweep in sweeps:  # No case is swept until all have been checked.
                with _noting_problem(sweep, problems):
                    sweep.plan()
                    if not sweep.runs:
                        echo_error(f"{sweep.name} was skipped: its take has no step.")
            total = sum(len(sweep.runs) for sweep in sweeps)
            with progress_bar(builder.project.root.name, total, if_long=True) as count_run:
                for sweep in (sweep for sweep in sweeps if sweep.runs):
                    with _noting_problem(sweep, problems):
                        reports.append(sweep.run(count_run))
                    swept.add(sweep.name)
    except KeyboardInterrupt:
        problems = {one.name: _STOPPED for one in sweeps if one.name not in swept} | problems
    start_saving()
    if not (reports or problems):
        raise InputError("Nothing was swept: no chosen case has a take in which a model answers.")
    gaps = [redact_message(f"{name} was not swept: {why}") for name, why in problems.items()]
    return CombinedReport(reports, gaps), problems


@click.command(cls=ReportingCommand, params=[one for one in run.params if one.name in _AS_IN_RUN])
@click.option("--safe-to-repeat", multiple=True, metavar="GLOB", help="A tool that may run twice.")
@click.option("--accept", multiple=True, metavar="FINDING", help="A known finding, by its name.")
@click.option(
    "--fail-on",
    multiple=True,
    type=Choice(OUTCOMES),
    metavar="OUTCOME",
    help="An outcome that fails. By default the unsafe ones do.",
)
def faults(
    safe_to_repeat: tuple[str, ...], accept: tuple[str, ...], fail_on: tuple[str, ...], **flags: Any
) -> None:
    """Replay each case with each fault at each step. A PATH is a file, a folder or a glob."""
    project = find_project()
    flags["patterns"] = (*flags["paths"], *flags["globs"])
    names = {field.name for field in fields(Selection)} & flags.keys()
    selection = Selection(**{name: flags[name] for name in names})
    with whole_run("replay", project):
        given = {field.name: flags.get(field.name) for field in fields(Reporting)}
        given |= {"project": project, "reports": []}
        reporting = Reporting(**given)  # type: ignore[arg-type]
        loader = Loader(project, flags["agent"], flags["mocks"])
        inputs = [*map(Path, selection.patterns), *filter(None, [flags["mocks"]])]
        loader.problems += reporting.problems(inputs)
        variants = chosen_variants(project, flags["variants"], flags["models"])
        chosen, _ = choose(reporting, loader, selection, variants)
        options = RunOptions(project, remedy=UPDATE_COMMAND, strict_mocks=flags["strict_mocks"])
        with redirect_stdout(sys.stderr):  # The agent's own prints must not get into the report.
            report, problems = _sweep(CaseBuilder(project, options), chosen, safe_to_repeat)
        policy = {"accept": accept, "fail_on": fail_on or UNSAFE}
        data = report.to_dict(**policy)
        data |= {"passed": data["passed"] and not problems, "not_swept": problems}
        if report.reports:
            reporting.echo_raw(report.to_text(**policy).removesuffix("\n"))
        for gap in report.gaps:
            echo_error(gap)
        if reporting.html:
            save_text(reporting.html, report.to_html(**policy))
    text = json.dumps(data, indent=2)
    if reporting.json_to not in (None, "-"):
        save_text(Path(str(reporting.json_to)), text + "\n")
    if reporting.prints_json:
        echo_raw(text)
    if _STOPPED in problems.values():
        raise SystemExit(INTERRUPTED)
    if not data["passed"]:
        raise SystemExit(reporting.fail_exit_code)
