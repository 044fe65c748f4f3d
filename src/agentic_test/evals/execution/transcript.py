"""An attempt's conversation turn by turn, redacted so that it can be saved and shown."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.errors import CassetteError
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.checks.evidence import as_text, safe_sentences
from agentic_test.evals.messages import (
    EarlierMessage,
    Resume,
    Said,
    UserMessage,
    text_of_said,
)
from agentic_test.evals.results.records import (
    AttachmentRecord,
    EarlierRecord,
    NodeRecord,
    StepRecord,
    TurnRecord,
)
from agentic_test.evals.results.verdicts import CheckResult, Evidence
from agentic_test.redaction.messages import redact_message
from agentic_test.redaction.redactor import Redactor
from agentic_test.trace.model import ModelCall, TraceMark
from agentic_test.trace.nodes import NodeRun, plain
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.trace.turns import made_by_sub_agents

Source = Literal["live", "replayed", "mixed"]
Execution = Literal["ran", "mocked", "replayed", "not run"] | None
# A run of a named node, with the number of the turn's steps that came before it.
PlacedRun = tuple[NodeRun, int]

_MAX_EVIDENCE_SHOWN = 20_000


def _execution_of_run(run: NodeRun) -> Execution:
    if run.mocked:
        return "mocked"
    if run.replayed:
        return "replayed"
    was_refused = run.status == "error" and run.duration_ms is None
    return "not run" if was_refused else "ran"


def _execution_of_call(call: ToolCall, source: Source) -> Execution:
    if call.answered_by == "mock":
        return "mocked"
    if call.answered_by == "recording" or (call.answered_by and source == "replayed"):
        return "replayed"
    if call.ran is None or (call.answered_by and source == "mixed"):
        return None
    return "ran" if call.ran else "not run"


class RawTurn(NamedTuple):
    """One turn before redaction."""

    message: str
    reply: str | None
    status: str
    calls: Sequence[ModelCall]
    named: Sequence[PlacedRun] = ()
    attachments: Sequence[Attachment] = ()
    waits_for: Sequence[Any] = ()
    # The tools that ran with no tool call of a model, each with the number of steps before it.
    direct: Sequence[tuple[ToolCall, int]] = ()


class TurnWriter:
    """Makes the records of one conversation's turns, and collects its system prompts."""

    def __init__(self, redactor: Redactor, source: Source) -> None:
        self._redactor, self._source = redactor, source
        self._prompts: dict[str, int] = {}

    @property
    def system_prompts(self) -> list[str]:
        """The prompts that the steps refer to. Thousands of attempts may share one text."""
        return [sys.intern(str(self._clean(prompt))) for prompt in self._prompts]

    def _clean(self, text: str) -> str:
        return text and redact_message(text, self._redactor)

    def _node(self, run: NodeRun, execution: Execution) -> NodeRecord:
        record = NodeRecord(id=run.id, type=run.type, status=run.status, mocked=run.mocked)
        record.duration_ms, record.execution = run.duration_ms, execution
        record.error = run.error and self._clean(run.error)
        with suppress(CassetteError, RecursionError):  # What cannot be redacted is left out.
            record.input, record.output = self._redactor.data(plain([run.input, run.output]))
        if run.status == "error" and not run.error:  # A tool's result was flagged as an error.
            record.error = "error: " + as_text(record.output)
        return record

    def _attachment(self, attached: Attachment) -> AttachmentRecord:
        record = AttachmentRecord(
            name=self._clean(attached.name),
            media_type=attached.media_type,
            size=len(attached.data),
            digest=hashlib.sha256(attached.data).hexdigest()[:16],
        )
        if record.can_be_shown and not self._redactor.secrets.are_in(attached.data):
            record.data = attached.data
        return record

    def _step(self, call: ModelCall, by_sub_agent: bool) -> StepRecord:
        messages = call.messages
        prompt = "\n\n".join(m.text for m in messages if m.role == "system" and m.text)
        is_new_task = by_sub_agent and bool(messages) and messages[-1].role == "user"
        return StepRecord(
            model=self._clean(call.model),
            text=self._clean(without_reasoning(call.text)),
            prompt=self._prompts.setdefault(prompt, len(self._prompts)) if prompt else None,
            sub_agent=by_sub_agent,
            task=self._clean(messages[-1].text) if is_new_task else "",
            provider_tools=[
                self._node(NodeRun.of_tool(t), "ran") for t in call.provider_tool_calls
            ],
        )

    def records(self, turns: Sequence[RawTurn]) -> list[TurnRecord]:
        """The turns, redacted. A later tool call may show that an earlier text holds a secret."""
        known = len(self._redactor.secrets.spellings)
        records = list(map(self._turn, turns))
        if len(self._redactor.secrets.spellings) > known:
            return list(map(self._turn, turns))
        return records

    def _turn(self, turn: RawTurn) -> TurnRecord:
        """A tool that is a named node is listed once, as that node's run."""
        message, reply, status, calls, named, attachments, waits_for, direct = turn
        steps = list(map(self._step, calls, made_by_sub_agents(calls)))
        watched = {run.id for run, _ in named if run.type == "tool"}
        nodes: list[NodeRecord] = []
        for step, call in zip(steps, calls, strict=True):
            for tool in call.tool_calls:
                if tool.name not in watched:
                    step.nodes.append(len(nodes))
                    execution = _execution_of_call(tool, self._source)
                    nodes.append(self._node(NodeRun.of_tool(tool), execution))
        others = [(self._node(run, _execution_of_run(run)), before) for run, before in named]
        for tool, before in direct:
            if watched.isdisjoint((tool.name, *tool.aliases)):
                execution = _execution_of_call(tool, self._source)
                others.append((self._node(NodeRun.of_tool(tool), execution), before))
        for node, steps_before in others:
            if steps and steps_before > 0:
                steps[min(steps_before, len(steps)) - 1].nodes.append(len(nodes))
            nodes.append(node)
        asked = []
        if waits_for:
            with suppress(CassetteError, RecursionError):  # What cannot be redacted is left out.
                asked = self._redactor.data(list(waits_for))
        return TurnRecord(
            waits_for=asked,
            message=self._clean(message),
            attachments=list(map(self._attachment, attachments)),
            reply=self._clean(reply) if reply else None,
            status=status,
            nodes=nodes,
            steps=steps,
        )


def _redact_evidence(pieces: Sequence[Evidence], redactor: Redactor) -> bool:
    """Redact and shorten the pieces, in place. Returns whether any was too long."""
    is_cut = False
    for piece in pieces:
        piece.source = redact_message(piece.source, redactor)
        text = redact_message(piece.text, redactor)
        piece.text = text[:_MAX_EVIDENCE_SHOWN]
        if (left_out := len(text) - _MAX_EVIDENCE_SHOWN) > 0:
            piece.text += f"\n({left_out:,} more characters are not shown)"
            is_cut = True
    return is_cut


def redact_check(check: CheckResult, redactor: Redactor) -> None:
    """Redact every text of a check's result, in place."""

    def clean(text: str) -> str:
        return redact_message(text, redactor)

    check.description, check.reason = clean(check.description), clean(check.reason)
    check.unsupported[:] = map(clean, check.unsupported)
    check.not_offered[:] = map(clean, check.not_offered)
    _redact_evidence(check.evidence, redactor)
    for judged in check.claims:
        judged.is_cut = _redact_evidence(judged.evidence, redactor)
        texts = safe_sentences([claim.text for claim in judged.sentences], judged.reply, redactor)
        for claim, text in zip(judged.sentences, texts, strict=True):
            claim.text = clean(text)
        judged.reply = ""
    for asked in filter(None, [check.judgement, *check.inner_judgements]):
        asked.rubric, asked.text = clean(asked.rubric), clean(asked.text)
        asked.input, asked.reason = clean(asked.input), clean(asked.reason)


class Transcript:
    """Notes which model calls and node runs belong to which turn."""

    def __init__(self, run: AgentRun, redactor: Redactor, steps_before: Sequence[int]) -> None:
        self._run, self._redactor, self._steps_before = run, redactor, steps_before
        # Each message, with how many model calls and node runs there were before it.
        self._sent: list[tuple[Said, int, int]] = []
        self._marks: list[TraceMark] = []

    def begin_turn(self, said: Said | str) -> None:
        """Note that a message or an answer is about to be sent."""
        if isinstance(said, str):
            said = UserMessage(said)
        self._marks.append(mark := self._run.begin_turn())
        self._sent.append((said, mark.steps, len(self._run.node_runs)))

    def history(self, messages: Sequence[EarlierMessage]) -> list[EarlierRecord]:
        """The messages from before the case, redacted."""
        return [
            EarlierRecord(role=one.role, content=redact_message(one.content, self._redactor))
            for one in messages
        ]

    def _text(self, said: Said) -> str:
        """A value is redacted before it is quoted, while its keys still give its secrets away."""
        if isinstance(said, Resume):
            try:
                said = Resume(self._redactor.data(plain(said.value)))
            except (CassetteError, RecursionError):
                return "(resumed)"
        return text_of_said(said)

    def used_this_turn(self) -> list[str]:
        """The names of the tools and nodes that were used since the last message."""
        _, _, first_node = self._sent[-1]
        asked = self._run.trace.since(self._marks[-1]).tool_calls
        tools = [name for tool in asked for name in (tool.name, tool.full_name)]
        return tools + [node.id for node in self._run.node_runs[first_node:]]

    def _direct_runs(self, number: int) -> list[ToolCall]:
        """The tools that ran in a turn although no tool call of a model asked for them."""
        trace = self._run.trace
        if all(tool.asked for tool in trace.tool_calls):  # That is usual, and quicker to learn.
            return []
        part = trace.since(*self._marks[number : number + 2])
        return [tool for tool in part.tool_calls if not tool.asked]

    def records(self, source: Source) -> tuple[list[TurnRecord], list[str]]:
        """Every turn so far, including one that the agent did not finish, and the prompts."""
        run, writer, turns = self._run, TurnWriter(self._redactor, source), []
        calls, nodes = run.calls, run.node_runs
        ends = [*(sent[1:] for sent in self._sent[1:]), (len(calls), len(nodes))]
        for number, (said, first_call, first_node) in enumerate(self._sent):
            last_call, last_node = ends[number]
            named = [
                (nodes[n], self._steps_before[n] - first_call) for n in range(first_node, last_node)
            ]
            turn = run.turns[number] if number < len(run.turns) else None
            reply, status = (turn.reply, turn.status) if turn else (None, "error")
            attached = said.attachments if isinstance(said, UserMessage) else ()
            own = calls[first_call:last_call]
            asked = turn.waits_for if turn else ()
            direct = [(tool, tool.step - first_call) for tool in self._direct_runs(number)]
            text = self._text(said)
            turns.append(RawTurn(text, reply, status, own, named, attached, asked, direct))
        return writer.records(turns), writer.system_prompts
