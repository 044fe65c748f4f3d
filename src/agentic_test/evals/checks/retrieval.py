"""The checks that ask a judge about what the agent retrieved."""

import re
from collections.abc import Iterator
from typing import Any

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text
from agentic_test.evals.checks.bans import is_named
from agentic_test.evals.checks.check import Finding, JudgedFinding
from agentic_test.evals.checks.evidence import (
    NoEvidence,
    all_calls,
    as_text,
    asked_tools,
    finished,
    last_turn_of,
    quoted,
    safe_sentences,
)
from agentic_test.evals.checks.judged import MAX_EVIDENCE, AsksJudge
from agentic_test.evals.checks.metrics import Measure, is_error, reference_of
from agentic_test.evals.judging.judge import sentences_of
from agentic_test.evals.judging.retrieval import facts_held, relevance_of
from agentic_test.evals.results.verdicts import Evidence
from agentic_test.redaction.messages import for_judge, safe_to_show
from agentic_test.trace.nodes import plain
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.trace.turns import turns_of
from agentic_test.validation_messages import did_you_mean

MAX_PASSAGES = 100
# A shorter message, such as "refunds", may well stand in a document by itself.
_WORDS_OF_AN_ECHO = 3


def _is_list_of_passages(value: Any) -> bool:
    """A list of single words is more likely to hold tags or ids."""
    return isinstance(value, list) and all(
        isinstance(item, dict | list) or " " in str(item) for item in value
    )


def _passages_in(result: Any) -> Iterator[Any]:
    """The items of a result that is a list or is mostly one, or else the whole result."""
    if isinstance(result, list):
        for item in result:
            yield from _passages_in(item) if isinstance(item, list) else [item]
        return
    if isinstance(result, dict):
        lists = [value for value in result.values() if _is_list_of_passages(value)]
        longest: Any = max(lists, key=lambda value: len(as_text(value)), default=None)
        if longest and 2 * len(as_text(longest)) > len(as_text(result)):
            yield from _passages_in(longest)
            return
    yield result


def _without(said: list[str], value: Any) -> Any:
    """A value without the user's messages, which a tool or a prompt may repeat."""
    if isinstance(value, dict):
        return {key: _without(said, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without(said, inner) for inner in value]
    if isinstance(value, str):
        for message in said:
            if len(message.split()) >= _WORDS_OF_AN_ECHO or message == value.strip():
                value = re.sub(re.escape(message), "", value, flags=re.I)
    return value


def _has_content(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_content, value.values() if isinstance(value, dict) else value))
    return value is not None and bool(str(value).strip())


def _calls_of_last_turn(run: AgentRun) -> list[ToolCall]:
    try:
        part = last_turn_of(run)
    except NoEvidence:  # It is a plain trace, whose requests show the turns.
        earlier = len(all_calls(run)) - len(turns_of(run.calls)[-1].calls)
        return [call for call in asked_tools(run) if call.step >= earlier + call.asked]
    return asked_tools(part)


class _AboutRetrieval(AsksJudge, Measure):
    shorthand = "at_least"
    tool: Text | None = None
    in_prompt: bool = False

    def _retrieved(self, run: AgentRun, calls: list[ToolCall]) -> Iterator[tuple[str, Any]]:
        for call in calls:
            is_wanted = is_named(call, self.tool) if self.tool else not self.in_prompt
            if is_wanted and call.has_result and not (call.is_error or is_error(call.result)):
                source = f"result of {call.full_name}"
                yield from ((source, passage) for passage in _passages_in(call.result))
        if self.in_prompt:
            last = all_calls(run)[-1]
            yield from ((m.role, m.text) for m in last.messages if m.role != "assistant")
            yield from (("document", document) for document in last.documents)

    def _passages(self, run: AgentRun, calls: list[ToolCall]) -> list[tuple[str, Any]]:
        """What was retrieved by these calls, each passage once and with its source."""
        finished(run)
        said = [turn.message for turn in run.turns]
        said += [message.content for message in run.history if message.role == "user"]
        said = sorted((text.strip() for text in said if text.strip()), key=len, reverse=True)
        cleaned = ((source, _without(said, value)) for source, value in self._retrieved(run, calls))
        passages = {as_text(one[1]): one for one in cleaned if _has_content(one[1])}
        if sum(map(len, passages)) > MAX_EVIDENCE:
            raise NoEvidence(f"the evidence has over {MAX_EVIDENCE:,} characters")
        if passages:
            return list(passages.values())
        hint = ""
        if self.tool and self.tool not in run.tools_offered:
            hint = f". No such tool was offered.{did_you_mean(self.tool, run.tools_offered)}"
        elif not (self.in_prompt or calls):
            hint = ". If your code puts what it retrieves into the prompt, set in_prompt"
        raise NoEvidence(f"nothing was retrieved{hint}")


def _for_judge(passages: list[tuple[str, Any]]) -> list[str]:
    return [as_text(for_judge(value)) for _, value in passages]


class EvidenceRelevant(_AboutRetrieval):
    """The share of the passages retrieved in the last turn that bear on the user's message."""

    key = "evidence_relevant"

    @property
    def description(self) -> str:
        return f"{self.share} of the retrieved passages are relevant"

    def examine(self, run: AgentRun) -> Finding:
        passages = self._passages(run, _calls_of_last_turn(run))
        if not (question := run.asked):
            raise NoEvidence("the user's message is not known")
        if len(passages) > MAX_PASSAGES:
            raise NoEvidence(f"over {MAX_PASSAGES} passages were retrieved. Name one tool")
        verdicts = relevance_of(self.judge, question, _for_judge(passages), run)
        others = [value for (_, value), fits in zip(passages, verdicts, strict=True) if not fits]
        seen = f"{len(passages) - len(others)} of {len(passages)} are"
        if others:
            seen += f"; not {', '.join(quoted(value, 80) for value in others)}"
        return self.found(1 - len(others) / len(passages), seen)


class EvidenceHasReference(_AboutRetrieval):
    """The share of the reference's facts that the retrieved passages hold."""

    key = "evidence_has_reference"
    reference: Text | None = None

    @property
    def description(self) -> str:
        return f"{self.share} of the reference's facts are retrieved"

    @property
    def needs_reference(self) -> bool:
        return self.reference is None

    def examine(self, run: AgentRun) -> Finding:
        passages = self._passages(run, asked_tools(run))
        reference = as_text(for_judge(plain(reference_of(run, self.reference))))
        if not (facts := sentences_of(reference)):
            raise NoEvidence("the reference has no words")
        held = facts_held(self.judge, run.asked, facts, _for_judge(passages), run)
        if not (count := len(held) - held.count(None)):
            raise NoEvidence("the judge finds no fact in the reference")
        missing = [fact for fact, is_held in zip(facts, held, strict=True) if is_held is False]
        seen = f"{count - len(missing)} of {count} are"
        if not missing:
            return self.found(1, seen)
        missing = safe_sentences(missing, reference)
        found = self.found(1 - len(missing) / count, seen)
        return JudgedFinding(
            found.holds,
            f"{seen}; not {', '.join(map(quoted, missing))}",
            value=found.value,
            unsupported=missing,
            evidence=[Evidence(source=at, text=as_text(safe_to_show(v))) for at, v in passages],
        )
