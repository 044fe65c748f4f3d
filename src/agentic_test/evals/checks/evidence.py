"""What the model was really given when it wrote the answer."""

import json
from collections.abc import Iterator
from typing import Any

from agentic_test.dialects.json_access import without_reasoning
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.check import NoEvidence, all_calls, answer_of
from agentic_test.evals.results.records import Evidence
from agentic_test.redaction.messages import safe_to_show
from agentic_test.trace.model import ModelCall

MAX_EVIDENCE = 400_000


def as_text(value: Any) -> str:
    """A text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _share_of(answer: str, call: ModelCall) -> int:
    """How much of the answer stands in what the model wrote, in characters."""
    written = [without_reasoning(call.text).strip()]
    for tool in call.tool_calls:  # Structured output may come as the arguments of a call.
        values = tool.arguments.values() if isinstance(tool.arguments, dict) else ()
        written += map(as_text, values) if not tool.has_result else ()
    return sum(min(len(text), len(answer)) for text in written if text in answer or answer in text)


def answering_call(run: AgentRun) -> ModelCall:
    """The call that wrote most of the answer, or else the last. A later one may be a guard."""
    answer = answer_of(run).strip()
    return max(reversed(all_calls(run)), key=lambda call: _share_of(answer, call))


def _given_to(call: ModelCall, answer: str) -> Iterator[tuple[str, Any]]:
    messages = call.messages
    asks = {ask.id: ask for message in messages for ask in message.asks}
    wrote_it = _share_of(answer, call) > 0
    for message in messages:
        # The model's own words are no evidence, and neither is the answer if it was shown that.
        if (
            message.text
            and message.role != "assistant"
            and (wrote_it or answer not in message.text)
        ):
            yield message.role, message.text
        for result in message.results:
            name = result.name or (asks[result.id].name if result.id in asks else "a tool")
            yield f"result of {name}", result.value
    yield from (("document", document) for document in call.documents)


def pieces_of_evidence(run: AgentRun, *, redacted: bool = False) -> list[Evidence]:
    """The system prompt, the user's messages, the tool results and the documents."""
    return [
        Evidence(source=source, text=as_text(safe_to_show(value) if redacted else value))
        for source, value in _given_to(answering_call(run), answer_of(run).strip())
    ]


def evidence_of(run: AgentRun, *, redacted: bool = False) -> str:
    """The same as one text, as a judge is shown it."""
    pieces = pieces_of_evidence(run, redacted=redacted)
    text = "\n\n".join(f"[{piece.source}]\n{piece.text}" for piece in pieces)
    if len(text) > MAX_EVIDENCE and not redacted:
        raise NoEvidence(f"the evidence has over {MAX_EVIDENCE:,} characters")
    return text
