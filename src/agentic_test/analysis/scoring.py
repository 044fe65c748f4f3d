"""Run checks over the conversations of production, with no agent."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, create_model

from agentic_test.errors import InputError
from agentic_test.evals.agent_run import AgentRun, Turn, status_of
from agentic_test.evals.checks.check import Check, weight_of
from agentic_test.evals.execution.transcript import RawTurn, TurnWriter, redact_check
from agentic_test.evals.files.building import CaseBuilder
from agentic_test.evals.files.expectations import expect_model, expected, keyed_checks
from agentic_test.evals.files.source import Source
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.verdicts import checks_pass
from agentic_test.project.settings import Project
from agentic_test.redaction.messages import checking_production, redact_message
from agentic_test.redaction.redactor import Redactor
from agentic_test.tools.mock_schema import FileModel
from agentic_test.trace.importers.calls import Conversation
from agentic_test.trace.model import Trace, known_cost
from agentic_test.trace.turns import turns_of


class Expectation(NamedTuple):
    """The checks of a file, and the share of their weights that a conversation must earn."""

    checks: list[Check]
    threshold: float | None


def read_expectation(project: Project, path: Path) -> Expectation:
    """Read an `expect` block, which may stand by itself or under that key."""
    source, model = Source.read(path), expect_model(keyed_checks(project))
    threshold = None
    if isinstance(source.value, dict) and "tests" in source.value:
        raise InputError(
            source.problem(["tests"], 'this is an eval file. Give only an "expect" block.')
        )
    if isinstance(source.value, dict) and "expect" in source.value:
        share = Annotated[float, Field(gt=0, le=1)] | None
        layout = create_model(
            "Checks", __base__=FileModel, expect=(model, ...), threshold=(share, None)
        )
        document: Any = source.validated(layout)
        expect, threshold = document.expect, document.threshold
    else:
        expect = source.validated(model)
    builder = CaseBuilder(project)
    checks = [check.load_named(builder) for check in expected(expect)]
    if not any(map(weight_of, checks)):
        raise InputError(source.problem([], "this file checks nothing. Add a check with a weight."))
    return Expectation(checks, threshold)


def empty_results(
    conversations: Sequence[Conversation], file: str, redactor: Redactor
) -> list[CaseResult]:
    """A result for each conversation, under a name that no other has."""
    seen: Counter[str] = Counter()
    results = []
    for conversation in conversations:
        seen[name := redact_message(conversation.name, redactor)] += 1
        results.append(
            CaseResult(name=f"{name} ({seen[name]})" if seen[name] > 1 else name, file=file)
        )
    return results


def score(trace: Trace, expectation: Expectation, redactor: Redactor) -> Trial:
    """The result of the checks on one conversation, redacted."""
    traced, run = turns_of(trace.calls), AgentRun(trace)
    if trace.last_call_failed:
        run.error = "its last model call has no answer"
    elif not traced:
        run.error = "the conversation holds no reply"
    writer, turns = TurnWriter(redactor, "replayed"), []
    for turn in traced:
        run.turns.append(Turn(turn.message, turn.reply, status_of(turn.reply), turn.reply))
        turns.append(RawTurn(turn.message, turn.reply, run.turns[-1].status, turn.calls))
    if not all(call.has_content for call in trace.calls):
        run.error = run.error or trace.missing_evidence
    with checking_production(trace, redactor):
        checks = [check.result(run) for check in expectation.checks]
    records = writer.records(turns)
    for check in checks:
        redact_check(check, redactor)
    return Trial(
        attempt=1,
        outcome="passed" if checks_pass(checks, expectation.threshold) else "failed",
        source="replayed",
        thread_id=os.urandom(6).hex(),
        threshold=expectation.threshold,
        steps=trace.steps,
        input_tokens=trace.usage.input_tokens,
        output_tokens=trace.usage.output_tokens,
        cost=known_cost(trace),
        checks=checks,
        turns=records,
        system_prompts=writer.system_prompts,
        tools_offered=run.tools_offered,
    )
