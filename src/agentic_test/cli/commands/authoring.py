"""`agentic-test generate` and `agentic-test improve`."""

import shlex
from pathlib import Path
from typing import NamedTuple

import click

from agentic_test.analysis.scoring import empty_results
from agentic_test.api.reading import is_cassette_file, load_conversations, load_trace, read_file
from agentic_test.authoring.generate import Review, probe
from agentic_test.authoring.improve import (
    Proposal,
    apply,
    editable,
    failures_of,
    fixed_and_broken,
    propose,
    try_out,
)
from agentic_test.authoring.scored import Scored, find_scored, has_failed
from agentic_test.cassette.options import resolve_options
from agentic_test.cli.flags import EXISTING_FILE, FILE, agent_option, mode_option
from agentic_test.cli.live_calls import asking
from agentic_test.cli.output import FAILED, echo, echo_error
from agentic_test.dialects.json_access import Json
from agentic_test.errors import InputError, ModelError
from agentic_test.evals.files.loading import agent_name
from agentic_test.evals.judging.configured import configured_model
from agentic_test.files import shown
from agentic_test.project.settings import Project, find_project
from agentic_test.redaction.credentials import REDACTED
from agentic_test.redaction.messages import redact_message
from agentic_test.redaction.redactor import Redactor
from agentic_test.reports.store import Store
from agentic_test.text import first_few
from agentic_test.trace.importers.calls import Conversation

_model_option = click.option(
    "--model", help="provider:model or module:attribute; see the settings."
)
_cassette_option = click.option("--cassette", type=FILE, help="Record or replay the model's calls.")
_HOW_TO_ACCEPT = "After review, add one to the gate: agentic-test generate --accept NAME"
_NO_REAL_TOOLS = (
    "Such a case runs no real tool. If your agent is a hand-written loop, name the functions of "
    "its tools under [tool.agentic-test.nodes], so that mocks can replace them."
)


class _Choice(NamedTuple):
    """The flags that choose among the conversations of a file."""

    failed: bool
    ids: tuple[str, ...]
    run: str | None


def _agent(project: Project, asked: str | None) -> str:
    try:
        return agent_name(project, asked)
    except ValueError as error:
        raise InputError(f"--agent: {error}") from None


def _with_ids(
    project: Project, conversations: list[Conversation], source: Path, ids: tuple[str, ...]
) -> list[int]:
    """The positions of the conversations that have these ids, in the file or as `score` shows."""
    redactor = Redactor(resolve_options({}, project).redact)
    names = [case.name for case in empty_results(conversations, shown(source), redactor)]
    positions = []
    for id in ids:
        found = [n for n, name in enumerate(names) if name == id]
        found = found or [n for n, one in enumerate(conversations) if one.name == id]
        if not found:
            raise InputError(
                f'{shown(source)} has no conversation with the id "{redact_message(id, redactor)}".'
                f" Its ids: {first_few(names, 5)}. `agentic-test cassette show` lists them all."
            )
        positions += found
    return list(dict.fromkeys(positions))


def _only_failed(scored: Scored, positions: list[int]) -> list[int]:
    """Those that a check failed. It says which others did not pass."""
    cases = [scored.cases[n] for n in positions]
    if unknown := [case.name for case in cases if not case.passed and not has_failed(case)]:
        echo(
            f"Left out as incomplete, since a check could not decide: {first_few(unknown, 5)}. "
            "--id without --failed takes one."
        )
    if not (failed := [n for n in positions if has_failed(scored.cases[n])]):
        echo(f"No conversation of the {len(cases):,} failed a check in the run {scored.run}.")
    return failed


def _from_traces(
    project: Project, review: Review, source: Path, count: int, choice: _Choice
) -> int:
    """Propose a case for each chosen conversation, and return the exit code."""
    conversations = load_conversations(source)
    positions, failed = list(range(len(conversations))), dict[int, Json]()
    if choice.ids:
        positions = _with_ids(project, conversations, source, choice.ids)
    if any(choice):
        scored = find_scored(Store(project.root), source, choice.run)
        if isinstance(scored, Scored):
            if choice.failed and not (positions := _only_failed(scored, positions)):
                return 0
            failed = {n: scored.checks() for n in positions if has_failed(scored.cases[n])}
        elif choice.failed or choice.run:
            command = f"agentic-test score {shlex.quote(str(source))} --checks FILE"
            raise InputError(f"{scored} Score it first: {command}")
        else:
            echo(f"{scored} So a case gets no checks from `score`, even if it would fail them.")
    made: list[int] = []
    for done, position in enumerate(positions):
        if len(made) == count:
            echo(f"{len(positions) - done} more conversations are left. --count takes more.")
            break
        try:
            path = review.from_conversation(conversations[position], source, failed.get(position))
            echo(f"proposed  {shown(path)}")
            if position in failed and REDACTED in path.read_text("utf-8"):
                echo(f"          If the failure needs a secret, make one up for each {REDACTED}.")
            made.append(position)
        except InputError as error:
            echo_error(f"dropped   conversation {position + 1}: {error}")
    if made:
        expected = "They expect what production did."
        if failed.keys() >= set(made):
            expected = "They have the checks that production failed."
        elif not failed.keys().isdisjoint(made):
            expected = "Those that failed have the checks of `score`, the others what they did."
        echo(f"{expected} {_HOW_TO_ACCEPT}")
        echo(_NO_REAL_TOOLS)
    return 0 if made else FAILED


@click.command()
@agent_option
@_model_option
@click.option("--count", type=click.IntRange(1, 100), default=10, help="The most proposals.")
@click.option(
    "--learn-from", type=EXISTING_FILE, help="Learn the agent from a cassette, not a probe."
)
@click.option(
    "--from", "recording", type=EXISTING_FILE, help="Turn a cassette or traces into cases, offline."
)
@click.option("--failed", is_flag=True, help="Only the conversations that `score` failed.")
@click.option("--id", "ids", multiple=True, help="Only the conversation with this id; repeatable.")
@click.option("--run", metavar="RUN", help="The run of `score`; by default the file's last.")
@click.option("--accept", is_flag=True, help="Move the proposals NAME..., or all, into the evals.")
@_cassette_option
@mode_option
@click.argument("names", nargs=-1, metavar="[NAME]...")
def generate(
    agent: str | None,
    model: str | None,
    count: int,
    learn_from: Path | None,
    recording: Path | None,
    failed: bool,
    ids: tuple[str, ...],
    run: str | None,
    accept: bool,
    cassette: Path | None,
    mode: str | None,
    names: tuple[str, ...],
) -> None:
    """Propose eval files for what no case covers, in a review folder that `run` skips."""
    if accept != bool(names):
        raise click.UsageError("Give --accept together with the names of proposals, or with `all`.")
    choice = _Choice(failed, ids, run)
    if any(choice) and not recording:
        raise click.UsageError("--failed, --id and --run need --from FILE.")
    if run and not (failed or ids):
        raise click.UsageError("--run needs --failed or --id.")
    project = find_project()
    review = Review(project, name := _agent(project, agent))
    if recording and (any(choice) or not is_cassette_file(recording)):
        raise SystemExit(_from_traces(project, review, recording, count, choice))
    if recording:
        echo(f"proposed  {shown(review.from_recording(read_file(recording), recording))}")
        echo(_NO_REAL_TOOLS)
        return
    if accept:
        echo("\n".join(f"accepted  {shown(path)}" for path in review.accept(names)))
        return
    writer = configured_model(project, model)
    trace = load_trace(learn_from) if learn_from else probe(project, name)
    if not trace.steps:
        raise InputError(f"{learn_from} holds no model call to learn from.")
    gaps, made = review.gaps(trace)[:count], 0
    echo(f"{len(gaps)} gaps to cover: at most {len(gaps)} model calls.")
    with asking(project, cassette, mode):
        for gap in gaps:
            try:
                author = model or project.settings.model or project.settings.judge or ""
                echo(f"proposed  {shown(review.propose(gap, trace, writer, author))}")
                made += 1
            except (ModelError, InputError) as error:
                echo_error(f"dropped   {gap.id}: {error}")
    if made:
        echo(f"They are model-written. {_HOW_TO_ACCEPT}")
    raise SystemExit(FAILED if gaps and not made else 0)


def _verify(project: Project, proposals: list[Proposal], mode: str | None) -> None:
    flags = ["--mode", mode] if mode else []
    before = try_out(project, None, flags)
    attempts = sum(case.repeats for case in before.cases)
    for number, proposal in enumerate(proposals, 1):
        echo(f"Verifying proposal {number} in a copy: at most {attempts} attempts go live.")
        after = try_out(project, proposal, flags)
        fixed, broken = fixed_and_broken(before, after)
        echo(f"Proposal {number}: fixes {len(fixed)}, breaks {len(broken)}")
        for word, titles in (("fixed", fixed), ("broken", broken)):
            for title in titles:
                echo(f"  {word}: {title}")
        if lost := [one for one in after.trials if one.outcome in ("error", "stale")]:
            echo(f"  {len(lost)} attempts gave no result: {lost[0].error}")


@click.command()
@click.argument("run", default="latest")
@agent_option
@_model_option
@click.option("--count", type=click.IntRange(1, 10), default=3, help="The most proposals.")
@click.option("--verify", is_flag=True, help="Try each on the whole suite, in a temporary copy.")
@click.option("--apply", "number", type=click.IntRange(1), metavar="N", help="Apply proposal N.")
@_cassette_option
@mode_option
def improve(
    run: str,
    agent: str | None,
    model: str | None,
    count: int,
    verify: bool,
    number: int | None,
    cassette: Path | None,
    mode: str | None,
) -> None:
    """Propose edits to the agent's prompts from the failures of a saved RUN."""
    project = find_project()
    if number:
        if verify:
            raise click.UsageError("Verify first, then apply.")
        echo(f"Changed {apply(project, number).file}. Next: agentic-test run --mode update")
        return
    saved = Store(project.root).load(run)
    if not (failures := failures_of(saved)):
        message = f"The agent failed no case in run {saved.id}."
        if any(case.stale for case in saved.cases):
            message += " Its stale takes need: agentic-test run --mode update"
        echo(message)
        return
    name = _agent(project, agent or failures[0].agent)
    failures = [case for case in failures if agent or case.agent in (None, name)]
    editable(project, name)
    writer = configured_model(project, model)
    echo(f"{len(failures)} failed cases: at most 1 model call.")
    try:
        with asking(project, cassette, mode):
            proposals, dropped = propose(project, name, failures, writer, count)
    except ModelError as error:
        proposals, dropped = [], [f"The model failed: {error}"]
    for reason in dropped:
        echo_error(reason)
    for position, proposal in enumerate(proposals, 1):
        addressed = ", ".join(proposal.cases) or "(none named)"
        echo(f"\nProposal {position}: {proposal.reason}\nAddresses: {addressed}\n{proposal.diff}")
    if not proposals:
        raise SystemExit(FAILED)
    if verify:
        _verify(project, proposals, mode)
    echo("Apply one with: agentic-test improve --apply N")
