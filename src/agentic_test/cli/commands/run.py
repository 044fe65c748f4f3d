"""`agentic-test run`: choose the cases, run them and report."""

import hashlib
import json
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from agentic_test.api.whole_run import whole_run
from agentic_test.cassette.options import Arguments
from agentic_test.cli.flags import (
    EXISTING_FILE,
    RATE,
    Amount,
    ReportingCommand,
    agent_option,
    mode_option,
    reporting_options,
)
from agentic_test.cli.output import echo_error, raise_problems
from agentic_test.cli.reporting import Reporting
from agentic_test.cli.revisions import current_branch, current_commit
from agentic_test.cli.stopping import defer_signals, until_stopped
from agentic_test.errors import InputError
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.planner import report_for
from agentic_test.evals.execution.scheduler import run_plan
from agentic_test.evals.execution.variants import Variant, chosen_variants
from agentic_test.evals.files.building import UPDATE_COMMAND, CaseBuilder, Chosen
from agentic_test.evals.files.finding import find_files, from_root
from agentic_test.evals.files.loading import FileCase, Loader
from agentic_test.evals.results.causes import LongDifferences, stale_causes
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.project import run_stats
from agentic_test.project.modes import resolve_mode
from agentic_test.project.run import current_run
from agentic_test.project.settings import Project, find_project
from agentic_test.redaction.messages import without_credentials
from agentic_test.reports import terminal
from agentic_test.reports.run_report import RunReport, Shard
from agentic_test.trace.nodes import plain
from agentic_test.validation_messages import did_you_mean

_RUNS_SEARCHED = 50
# The flags that go to `RunOptions` as they are.
_RUN_OPTIONS = ("concurrency", "retries", "max_cost", "repeats", "min_pass_rate", "strict_mocks")


@dataclass(frozen=True)
class Selection:
    """The flags that leave cases out."""

    patterns: Sequence[str]
    wanted: str | None
    tags: Sequence[str]
    sample: int | None
    seed: int
    only_failed: bool
    shard: tuple[int, int] | None
    titles: Sequence[str] = ()
    stale_in: str | None = None

    @property
    def is_partial(self) -> bool:
        """Whether any case may be left out."""
        flags = self.patterns, self.wanted, self.tags, self.sample, self.only_failed, self.shard
        return any((*flags, self.titles, self.stale_in))

    def leaving_out(self, project: Project) -> list[str]:
        """The paths and flags that leave cases out. Paths that hold every eval file do not."""
        flags = []
        if self.patterns:
            chosen, every = (find_files(project, given, []) for given in (self.patterns, ()))
            is_whole = set(map(Path.resolve, every)) <= set(map(Path.resolve, chosen))
            flags = [] if is_whole else [from_root(project, given) for given in self.patterns]
        if self.wanted:
            flags.append(f"--filter={self.wanted}")
        flags += [f"--tag={tag}" for tag in self.tags]
        if self.sample:
            flags.append(f"--sample={self.sample}")
        if self.sample and self.seed:
            flags.append(f"--seed={self.seed}")
        flags += [f"--case={title}" for title in self.titles]
        if self.stale_in:
            flags.append(f"--stale-in={self.stale_in}")
        if self.only_failed:
            flags.append("--only-failed")
        if self.shard:
            flags.append(f"--shard={self.shard[0]}/{self.shard[1]}")
        return flags


def _filtered(cases: list[FileCase], wanted: str) -> list[FileCase]:
    if found := [c for c in cases if wanted.casefold() in f"{c.file}\n{c.name}".casefold()]:
        return found
    hint = did_you_mean(wanted, [case.name for case in cases])
    raise InputError(
        f'--filter: no case has "{wanted}" in its file or name.{hint if "?" in hint else ""}'
    )


def _tagged(cases: list[FileCase], tags: Sequence[str]) -> list[FileCase]:
    known = {tag.casefold(): tag for case in cases for tag in case.spec.tags}
    if unknown := [tag for tag in tags if tag.casefold() not in known]:
        hint = did_you_mean(unknown[0], known.values())
        raise InputError(f'--tag: no case has the tag "{unknown[0]}".{hint}')
    wanted = {tag.casefold() for tag in tags}
    return [case for case in cases if wanted.intersection(map(str.casefold, case.spec.tags))]


def _sampled(cases: list[FileCase], size: int, seed: int) -> list[FileCase]:
    """Each case draws its own lot, so the order of the rows does not matter."""

    def lot(case: FileCase) -> bytes:
        return hashlib.sha256(json.dumps([seed, case.file, case.name]).encode()).digest()

    drawn = set(sorted(lot(case) for case in cases if case.enabled)[:size])
    return [case for case in cases if lot(case) in drawn]


def _failed_last_time(reporting: Reporting, chosen: list[Chosen]) -> list[Chosen]:
    """The cases that did not pass when they last ran. The latest run may have left some out."""
    keys = [(case.file, case.name, variant.name if variant else None) for case, variant in chosen]
    wanted = {key for key, (case, _) in zip(keys, chosen, strict=True) if case.enabled}
    passed: dict[tuple[str | None, str, str | None], bool] = {}
    newest = None
    for id in reversed(reporting.store.ids()[-_RUNS_SEARCHED:]):
        run = reporting.store.load(id)
        newest = newest or run
        passed = {(case.file, case.name, case.variant): case.passed for case in run.cases} | passed
        if wanted <= passed.keys():
            break
    if newest is None:
        raise InputError("--only-failed: no run is saved. `agentic-test run` saves one.")
    again = [one for one, key in zip(chosen, keys, strict=True) if not passed.get(key, True)]
    if not again and (wanted.isdisjoint(passed) or not newest.gate.passed):
        flags = f" Its flags: {' '.join(newest.variant_flags)}." if newest.variant_flags else ""
        why = "".join(f"\n- {violation}" for violation in newest.gate.violations)
        raise InputError(
            f"--only-failed: none of these cases has failed, and the run {newest.id} does not show "
            f"that they pass.{flags}{why}"
        )
    return again


def _title(case: FileCase, variant: Variant | None) -> str:
    return CaseResult(
        name=case.name, file=case.file, variant=variant.name if variant else None
    ).title


def _named(known: Sequence[str], given: Mapping[str, Sequence[str]]) -> set[str]:
    """The titles that all the flags name. Each must be a known one."""
    every = wanted = set(known)
    for flag, titles in given.items():
        if unknown := [title for title in titles if title not in every]:
            hint = did_you_mean(unknown[0], known)
            hint = hint if "?" in hint else ""
            raise InputError(f'{flag}: no case is named "{unknown[0]}".{hint}')
        wanted = wanted.intersection(titles)
    if not wanted:
        raise InputError(f"{' and '.join(given)} have no case in common. Give one of the two.")
    return wanted


def _stale_in(reporting: Reporting, given: str) -> list[CaseResult]:
    """The cases that were stale in a saved run, for one cause if that is given."""
    name, cause_id = given, None
    if found := re.fullmatch(r"(.+):([0-9a-f]{8})", given):
        name, cause_id = found.groups()
    remedy = "Run the evals here with --mode replay, and use the command that they offer."
    try:
        run = reporting.store.load(name)
    except InputError as error:
        raise InputError(f"--stale-in: {error} {remedy}") from None
    causes = [cause for cause in stale_causes(run.cases) if cause_id in (None, cause.id)]
    if not causes:
        raise InputError(f"--stale-in: the run {run.id} holds no such stale case. {remedy}")
    return [case for cause in causes for case in cause.cases]


def _content(case: FileCase, variant: Variant | None) -> list[object]:
    """All that a case's verdict depends on in the eval files, apart from how they are laid out."""
    spec = case.spec.model_dump(exclude_defaults=True, serialize_as_any=True)
    content = [case.file, case.name, case.enabled, case.agent, plain(spec), plain(case.mocks)]
    return [*content, variant.name] if variant else content


def choose(
    reporting: Reporting, loader: Loader, selection: Selection, variants: Sequence[Variant]
) -> tuple[list[Chosen], Shard | None]:
    """The cases to run. Raises InputError with every problem in the files and the flags."""
    stale = _stale_in(reporting, selection.stale_in) if selection.stale_in else []
    files = {str(loader.project.root / case.file) for case in stale if case.file}
    cases = loader.load_all(selection.patterns or sorted(files))
    raise_problems(reporting.overwritten(sorted(loader.datasets)))
    each: Sequence[Variant | None] = variants or [None]
    by_flag = {"--case": selection.titles, "--stale-in": [case.title for case in stale]}
    named: set[str] = set()
    if given := {flag: titles for flag, titles in by_flag.items() if titles}:
        named = _named([_title(case, variant) for case in cases for variant in each], given)
        cases = [case for case in cases if any(_title(case, one) in named for one in each)]
    cases = _filtered(cases, selection.wanted or "")
    if selection.tags:
        cases = _tagged(cases, selection.tags)
    if not any(case.enabled for case in cases):
        raise InputError(f"No enabled case was found: all {len(cases)} have enabled: false.")
    if selection.sample:
        cases = _sampled(cases, selection.sample, selection.seed)
    shard = None
    if selection.shard:
        index, count = selection.shard
        cases.sort(key=lambda case: (not case.enabled, case.file, case.name))
        contents = [_content(case, variant) for case in cases for variant in each]
        suite = hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]
        cases, shard = cases[index - 1 :: count], Shard(index=index, count=count, suite=suite)
    # Side by side, a run that stops early has compared what it ran. Variables rule that out.
    if any(variant.environment for variant in variants):
        chosen = [(case, variant) for variant in each for case in cases]
    else:
        chosen = [(case, variant) for case in cases for variant in each]
    if named:
        chosen = [one for one in chosen if _title(*one) in named]
    if selection.only_failed:
        chosen = _failed_last_time(reporting, chosen)
    return chosen, shard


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
    commit, branch = current_commit(project.root), current_branch(project.root)
    with ExitStack() as stack:
        if reporting.prints_json:  # The agent's own prints must not get into the JSON.
            stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(builder.without_keys_if_recorded(chosen))
        all_stats: list[run_stats.CassetteStats] = []
        current_run().on_close.append(lambda stats: all_stats.append(stats()))
        for case, _ in chosen:  # Set-up must know which takes have lost their case.
            builder.takes.of_case(case)
        plan = [builder.planned(case, variant) for case, variant in chosen]
        options.resolve()  # A wrong setting must not leave a saved run behind.
        run = RunReport(**dict(report_for(project.root.name, plan)), **about)
        run.commit, run.bounds, run.nodes = commit, reporting.bounds, list(project.settings.nodes)
        run.branch = branch
        link = None if cleanup and not reporting.html else reporting.link(run)
        journal = stack.enter_context(reporting.store.journal(run, conversations=not cleanup))
        seen, long_differences = run_stats.ShownMisses(), LongDifferences()

        def save(case: CaseResult, attempt: Trial) -> None:
            long_differences.drop_repeats(attempt)
            journal.add(case, attempt)

        def show(case: CaseResult, _: Trial) -> None:
            if case.finished and not case.advisory:
                case.attempts.sort(key=lambda attempt: attempt.attempt)
                reporting.echo_raw(terminal.case_lines(case, link, seen))

        with until_stopped(run):
            run_plan(plan, run, options, defer_signals(save), show)
        run.objections += builder.takes.commit()
        reporting.compare(run)
    summary = None
    if all_stats:
        summary = run_stats.summary_line(all_stats, current_run().not_saved)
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
    "--case", "titles", multiple=True, metavar="TITLE", help='Only "FILE › NAME [VARIANT]".'
)
@click.option(
    "--stale-in", metavar="RUN[:CAUSE]", help="Only cases that were stale in a saved run."
)
@click.option(
    "--model", "models", multiple=True, metavar="[OLD=]NEW", help="Ask this model instead."
)
@click.option("--variant", "variants", multiple=True, help="Only this variant of the settings.")
@click.option("--retries", type=click.IntRange(0), help="After a rate limit or an outage; 3.")
@click.option(
    "--max-cost",
    type=Amount(0, min_open=True),
    metavar="DOLLARS",
    help="Stop the run once live calls have cost this much.",
)
@click.option("--concurrency", type=click.IntRange(1), default=2, help="Attempts side by side.")
@click.option("--repeats", type=click.IntRange(1, 10), help="Attempts at each case.")
@click.option("--min-pass-rate", type=RATE, help="The share of a case's attempts that must pass.")
@mode_option
@click.option(
    "--frozen-tools",
    is_flag=True,
    help="Call the model live, and answer tools only from each case's takes and mocks.",
)
@click.option(
    "--rerun-tools",
    is_flag=True,
    help="Run all recorded tools for real, and replay the model calls while they match.",
)
@click.option(
    "--allow-stale",
    is_flag=True,
    help="Replay despite another system prompt, tool description or model. Not in CI.",
)
@click.option("--mocks", type=EXISTING_FILE, help="The shared mocks.")
@click.option("--strict-mocks", is_flag=True, help="Refuse webhooks that have no mock.")
@click.option("--shard", metavar="I/N", callback=_shard, help="Run one part; see `runs merge`.")
@click.option("--cleanup", is_flag=True, help="Keep no conversations of this run.")
@click.option("--if-present", is_flag=True, help="Exit 0 if the project has no eval file.")
@click.option("--trying-out", is_flag=True, hidden=True)
@reporting_options
def run(
    paths: tuple[str, ...],
    globs: tuple[str, ...],
    agent: str | None,
    models: tuple[str, ...],
    variants: tuple[str, ...],
    mode: str | None,
    allow_stale: bool,
    rerun_tools: bool,
    frozen_tools: bool,
    mocks: Path | None,
    cleanup: bool,
    if_present: bool,
    trying_out: bool,
    **flags: Any,
) -> None:
    """Run eval files and decide the gate. A PATH is a file, a folder or a glob."""
    project = find_project()
    flags["patterns"] = (*paths, *globs)
    is_named = flags["patterns"] or "evals" in project.table  # Then they must be there.
    if if_present and not is_named and not find_files(project, (), []):
        echo_error("The project has no eval file.")
        return
    selection = Selection(**{field.name: flags.pop(field.name) for field in fields(Selection)})
    limits = {name: flags.pop(name) for name in _RUN_OPTIONS}
    others = {"--mode": mode, "--rerun-tools": rerun_tools, "--allow-stale": allow_stale}
    if frozen_tools and (other := next(filter(others.get, others), None)):
        raise InputError(
            "--frozen-tools calls the model live, runs no recorded tool and records nothing, so it "
            f"cannot go with {other}. Give one of the two."
        )
    with whole_run(
        mode,
        project,
        "--allow-stale" if allow_stale else "",
        rerun_tools=rerun_tools,
        is_ours=lambda: not frozen_tools,  # A live model must not get placeholder keys.
    ):
        reporting = Reporting(project, **flags)
        loader = Loader(project, agent, mocks)
        inputs = [*map(Path, selection.patterns), *filter(None, [mocks])]
        loader.problems += reporting.problems(inputs)
        each = chosen_variants(project, variants, models)
        cases, part = choose(reporting, loader, selection, each)
        if selection.only_failed and not (cases or selection.shard):
            echo_error("No case failed when it last ran.")
            return
        # These flags choose the agent, the models and the takes.
        named = agent and without_credentials(agent)
        given = [("agent", named), ("mocks", mocks), ("repeats", limits["repeats"])]
        given += [("variant", name) for name in variants] + [("model", name) for name in models]
        variant_flags = [f"--{flag}={value}" for flag, value in given if value]
        if limits["strict_mocks"]:
            variant_flags.append("--strict-mocks")
        leaving_out = selection.leaving_out(project)
        options = RunOptions(
            project,
            _arguments_for_trying_out(project) if trying_out else {},
            remedy=shlex.join([*UPDATE_COMMAND.split(), *variant_flags, *leaving_out]),
            is_partial=selection.is_partial,
            keeps_traces=False,
            frozen_tools=frozen_tools,
            **limits,
        )
        code = _execute(
            CaseBuilder(project, options),
            cases,
            reporting,
            cleanup=cleanup,
            shard=part,
            variant_flags=variant_flags,
            selection=leaving_out,
        )
    raise SystemExit(code)
