"""What checks read from a run. Without it, they raise `NoEvidence`."""

import json
from typing import Any

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.results.verdicts import HIDDEN_SENTENCE
from agentic_test.redaction.messages import redact_message, safe_to_show
from agentic_test.redaction.redactor import Redactor
from agentic_test.trace.model import ModelCall
from agentic_test.trace.tool_calls import ToolCall

_as_json = json.JSONEncoder(ensure_ascii=False, default=repr).encode


class NoEvidence(Exception):
    """Raise it from `examine` if the check cannot decide. The check fails, and so does `~check`."""


def quoted(value: Any, limit: int = 200) -> str:
    """A value as JSON for a message: redacted, and then shortened if it is long."""
    text = _as_json(safe_to_show(value))
    return text if len(text) <= limit else text[:limit].rpartition(" ")[0] + " ..."


def safe_sentences(
    sentences: list[str], answer: str, redactor: Redactor | None = None
) -> list[str]:
    """A secret may span sentences, so each is shown only as the redacted answer has it."""
    if not sentences or (redacted := redact_message(answer, redactor)) == answer:
        return sentences
    cleaned = (redact_message(sentence, redactor) for sentence in sentences)
    return [sentence if sentence in redacted else HIDDEN_SENTENCE for sentence in cleaned]


def finished(run: AgentRun) -> None:
    """Raise NoEvidence unless the agent has finished at least one turn without an error."""
    if run.error:
        raise NoEvidence(f"the agent did not finish: {run.error}")
    if not run.turns:
        raise NoEvidence("the agent has not been spoken to")
    if run.status == "no_reply" and not all(call.has_content for call in run.calls[-1:]):
        why = run.trace.missing_evidence or "the model's answer has no transcript"
        raise NoEvidence(f"the reply is not known: {why}")


def last_turn_of(run: AgentRun) -> AgentRun:
    """`run.last_turn()`. Raises NoEvidence if it is not known where that began."""
    try:
        return run.last_turn()
    except ValueError as error:
        raise NoEvidence(str(error)) from None


def answer_of(run: AgentRun) -> str:
    """The agent's last reply. Raises NoEvidence if there is none."""
    finished(run)
    if run.answer is None:
        raise NoEvidence("the agent gave no answer")
    return run.answer


def all_calls(run: AgentRun) -> list[ModelCall]:
    """All the agent's model calls. Raises NoEvidence if there are none, or may be more."""
    if reason := run.trace.missing_evidence:
        raise NoEvidence(reason)
    if not (calls := run.calls):
        raise NoEvidence("no model call was seen")
    return calls


def asked_tools(run: AgentRun) -> list[ToolCall]:
    """All the calls of the application's tools. Raises like `all_calls`."""
    all_calls(run)
    return run.trace.tool_calls


def as_text(value: Any) -> str:
    """A text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
