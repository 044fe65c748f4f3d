"""`agentic-test drift`."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from agentic_test.analysis.drift import running, steps
from agentic_test.analysis.drift.report import DriftReport, drift_page
from agentic_test.analysis.drift.steps import Destination, Skipped, Step
from agentic_test.api.whole_run import whole_run
from agentic_test.cassette.guard import LiveCallGuard, refuse_spending
from agentic_test.cassette.options import Options, resolve_options
from agentic_test.cli.flags import EXISTING, FILE, Amount, Choice, html_option, mode_option
from agentic_test.cli.output import (
    FAILED,
    INTERRUPTED,
    USAGE,
    echo,
    echo_error,
    echo_report,
    raise_problems,
)
from agentic_test.cli.reporting import check_targets
from agentic_test.cli.stopping import start_saving
from agentic_test.errors import InputError
from agentic_test.evals.execution.variants import ModelChoice
from agentic_test.evals.judging.configured import configured_judge
from agentic_test.files import save_text
from agentic_test.project.settings import Project, find_project
from agentic_test.redaction.messages import redacting_with
from agentic_test.redaction.redactor import Redactor
from agentic_test.text import counted
from agentic_test.trace.cost import NEEDS_EXTRA, has_prices
from agentic_test.wire import interception


@dataclass(frozen=True)
class DriftFlags:
    """The flags of the command. `judge` is empty for the judge of the settings."""

    model: str | None
    base_url: str | None
    headers: dict[str, str]
    repeats: int
    judge: str | None
    sample: int | None
    seed: int
    max_cost: float | None
    concurrency: int
    retries: int | None
    fail_on: tuple[str, ...]
    mode: str | None
    json_to: Path | None
    html: Path | None


def _options(project: Project, flags: DriftFlags) -> Options:
    with whole_run(flags.mode, project):
        options = resolve_options({}, project)
    mode, source, *_ = options.resolved_mode
    if mode == "replay" and source != "CI":  # In CI, each destination is checked.
        raise InputError(
            f"drift makes live calls, but the mode is replay (set by {source}). Pass --mode live."
        )
    if "meaning" in flags.fail_on and flags.judge is None:
        raise InputError("--fail-on meaning needs --judge.")
    return options


def _plan(
    project: Project, files: Sequence[Path], flags: DriftFlags
) -> tuple[list[running.Planned], list[Skipped]]:
    found = [step for file in files for step in steps.steps_in(file)]
    choice = ModelChoice(flags.model) if flags.model is not None else None
    destination = Destination(flags.base_url, project.settings.upstreams, flags.headers, choice)
    planned, skipped = running.plan(
        (s for s in found if isinstance(s, Step)), destination, flags.repeats
    )
    skipped += (step for step in found if isinstance(step, Skipped))
    if flags.sample:
        drawn = set(steps.sampled([one.step for one in planned], flags.sample, flags.seed))
        planned = [one for one in planned if one.step in drawn]
    if not planned:
        reasons = Counter(step.reason for step in skipped).items()
        why = "".join(f" Skipped {counted(count, 'step')}: {reason}." for reason, count in reasons)
        raise InputError(f"No step can be sent.{why or ' The cassettes hold no generation.'}")
    return planned, skipped


def _announce(planned: Sequence[running.Planned], flags: DriftFlags) -> float | None:
    """Print what is about to be spent, and refuse it if that is too much."""
    cost = running.estimated_cost(planned, flags.repeats)
    requests = [request for one in planned for request in (one.request, one.baseline) if request]
    hosts = ", ".join(sorted({request.parts.netloc.rpartition("@")[2] for request in requests}))
    unknown = "a model has no known price" if has_prices() else NEEDS_EXTRA
    amount = f"unknown ({unknown})" if cost is None else f"${cost:.4f}"
    sent = f"{counted(len(requests) * flags.repeats, 'request')} to {hosts}"
    if flags.judge is not None:
        sent += ", without the judge"
    echo(f"Estimated cost: {amount}, for {sent}.")
    if flags.max_cost is not None and cost is None:
        raise InputError(f"--max-cost cannot be kept: {unknown}. Limit the run with --sample N.")
    if flags.max_cost is not None and cost and cost > flags.max_cost:
        raise InputError(
            f"That is over --max-cost ${flags.max_cost:g}, so nothing was sent. Raise the limit, "
            "or pass --sample N."
        )
    return cost


def _execute(paths: Sequence[Path], flags: DriftFlags) -> int:
    """Run the command, and return its exit code."""
    project, files = find_project(), steps.find_cassettes(paths)
    options = _options(project, flags)
    raise_problems(check_targets(project, {"--json": flags.json_to, "--html": flags.html}, files))
    planned, skipped = _plan(project, files, flags)
    cost, redactor = _announce(planned, flags), Redactor(options.redact)
    requests = {r.url: r for one in planned for r in (one.request, one.baseline) if r}.values()
    for request in requests:
        refuse_spending(request, options.resolved_mode)
    redactor.secrets.learn_from(*(request.without_body() for request in requests))
    redactor.secrets.learn(value for value in flags.headers.values() if len(value) >= 16)
    retries = project.settings.retries if flags.retries is None else flags.retries
    report = DriftReport(
        model=flags.model, repeats=flags.repeats, estimated_cost=cost, skipped=skipped
    )
    with interception.attached(LiveCallGuard(options)), redacting_with(redactor):
        judge = None if flags.judge is None else configured_judge(project, flags.judge or None)
        asker = running.Asker(retries, flags.max_cost)
        runner = running.Runner(asker, flags.repeats, judge, redactor)
        runner.run(planned, report, flags.concurrency)
        start_saving()
    if flags.json_to:
        save_text(flags.json_to, json.dumps(report.model_dump(by_alias=True), indent=1) + "\n")
    violations = report.violations(flags.fail_on) if flags.fail_on else []
    if report.stopped:
        violations.append("the run was stopped")
    if flags.html:
        is_gated = bool(flags.fail_on or violations)
        save_text(flags.html, drift_page(report, violations if is_gated else None))
    echo_report(report.blocks())
    if report.stopped == running.INTERRUPTED:
        return INTERRUPTED
    if violations:
        echo_error(f"Gate: FAIL: {'; '.join(violations)}.")
        return FAILED
    if report.counts["error"] == len(report.steps):
        echo_error("No step was answered.")
        return USAGE
    if flags.fail_on:
        echo("Gate: PASS")
    return 0


def _headers(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    found = [
        re.fullmatch(r"\s*([\w-]+)\s*[:=]\s*([ -~]*?)\s*", value, re.ASCII) for value in values
    ]
    if not all(found):  # The message must not repeat the value, which may be a key.
        raise click.BadParameter('write it as "Name: value", in ASCII and on one line.')
    return {header[1].lower(): header[2] for header in found if header}


def _url(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(
        r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^\s?#]*)?", value
    ):
        raise click.BadParameter("write it as https://host/path, and pass a key with --header.")
    return value


@click.command()
@click.argument("paths", nargs=-1, type=EXISTING, metavar="[PATH]...")
@click.option(
    "--model", metavar="[OLD=]NEW", help="Ask this model. The default is the recorded one."
)
@click.option("--base-url", callback=_url, metavar="URL", help="Send the requests here.")
@click.option(
    "--header",
    "headers",
    multiple=True,
    callback=_headers,
    metavar="'NAME: VALUE'",
    help="Add a header.",
)
@click.option("--repeats", type=click.IntRange(1, 10), default=1, help="Times to ask both models.")
@click.option(
    "--judge",
    is_flag=False,
    flag_value="",
    metavar="[NAME]",
    help="Ask a judge whether a new text means the same. The default is the setting.",
)
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Only N steps, chosen at random."
)
@click.option("--seed", type=int, default=0, help="Draw another sample.")
@click.option(
    "--max-cost", type=Amount(0, min_open=True), metavar="DOLLARS", help="Spend no more than this."
)
@click.option("--concurrency", type=click.IntRange(1), default=4, help="Steps side by side.")
@click.option("--retries", type=click.IntRange(0), help="After a rate limit or an outage; 3.")
@click.option(
    "--fail-on",
    type=Choice(["action", "arguments", "meaning", "text", "error"]),
    multiple=True,
    help="Exit 1 on a change of this kind or a more serious one.",
)
@mode_option
@click.option("--json", "json_to", type=FILE, help="Write JSON to this file.")
@html_option
def drift(paths: tuple[Path, ...], **flags: Any) -> None:
    """Send the recorded requests to a live model, and report what it does differently.

    A PATH is a cassette or a folder. No agent and no tool runs, and no cassette changes.
    """
    if (judge := flags["judge"]) and Path(judge).exists():  # A bare --judge stood before a PATH.
        paths, flags["judge"] = (Path(judge), *paths), ""
    raise SystemExit(_execute(paths or (Path(),), DriftFlags(**flags)))
