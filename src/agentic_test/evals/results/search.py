"""The text in which a page's search box looks for a case."""

import json
from collections.abc import Iterator

from agentic_test.evals.results.records import CaseResult, Trial, with_variant


def _conversation(attempt: Trial) -> Iterator[str | None]:
    yield from (message.content for message in attempt.history)
    for turn in attempt.turns:
        yield from (turn.message, turn.reply, turn.waiting_text)
        for step in turn.steps:
            yield from (step.text, step.task)
        for node in turn.nodes:
            yield from (node.id, node.error)
            for value in filter(None, (node.input, node.output)):
                yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _problems(attempt: Trial) -> Iterator[str | None]:
    yield from (attempt.error_kind, attempt.cause)
    # The error of a stale take is long, and much the same in every case that has its cause.
    if not (attempt.outcome == "stale" and attempt.cause):
        yield attempt.error
    if attempt.exception not in (None, attempt.error):
        yield attempt.exception


def _checks(attempt: Trial) -> Iterator[str | None]:
    for check in attempt.checks:
        # The reason of a check that passed says "it held", or quotes the conversation again.
        reason = "" if check.passed else check.reason
        judged = check.judgement.reason if check.judgement else ""
        yield from (reason, check.metric, *check.unsupported)
        yield from (text for text in (check.description, judged) if text not in reason)


def searchable(case: CaseResult) -> str:
    """A case's names, conversations, errors and checks. System prompts would match every case."""
    texts: list[str | None] = [with_variant(case.name, case), case.file, *case.tags]
    for attempt in case.attempts:
        texts += (*_conversation(attempt), *_problems(attempt), *_checks(attempt))
    return "\n".join(filter(None, dict.fromkeys(texts)))
