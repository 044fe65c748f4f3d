"""The checks that ask a judge. Takes store their prompts, so those must never change."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic.json_schema import WithJsonSchema

from agentic_test.dialects.conversation import Message, ToolRequest, ToolResult
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.evals.agent_run import AgentRun, turn_number
from agentic_test.evals.checks.answer import Text
from agentic_test.evals.checks.check import Check, Finding, JudgedFinding, Resolver
from agentic_test.evals.checks.evidence import (
    NoEvidence,
    all_calls,
    answer_of,
    as_text,
    finished,
    quoted,
    safe_sentences,
)
from agentic_test.evals.checks.judgements import note_judged
from agentic_test.evals.checks.metrics import Measure, reference_of
from agentic_test.evals.checks.nodes import Address, as_compact_text
from agentic_test.evals.checks.replies import OnReplies, Replies
from agentic_test.evals.judging.judge import Judge, ask_judge, sentences_of, support_of
from agentic_test.evals.judging.models import delimited, libraries_of_model
from agentic_test.evals.results.verdicts import (
    Claim,
    Evidence,
    JudgedClaims,
    Judgement,
    evidence_text,
)
from agentic_test.redaction.messages import for_judge, safe_to_show
from agentic_test.text import sorted_json
from agentic_test.trace.model import ModelCall
from agentic_test.trace.nodes import plain

MAX_JUDGED = 20_000
MAX_EVIDENCE = 400_000
Score = Annotated[float, Field(ge=0, le=10)]
Sees = Literal["answer", "conversation", "trace"]

_WITH_EVIDENCE = (
    "The text holds the evidence that the agent was given, and then its answer. Grade the answer."
)
_MATCHES_REFERENCE = (
    "The text gives the same answer as the reference below: it has the reference's main facts and "
    "contradicts none of them. Other wording and further detail are fine."
)
_RELEVANT = (
    "The text addresses what the user's message asks, and is not mostly about something else. "
    "Whether it is correct does not matter."
)


def _share_of(answer: str, call: ModelCall) -> int:
    """How much of the answer stands in what the model wrote, in characters."""
    written = [without_reasoning(call.text).strip()]
    for tool in call.tool_calls:  # Structured output may come as the arguments of a call.
        if isinstance(tool.arguments, dict) and not tool.has_result:
            written += map(as_text, tool.arguments.values())
    return sum(min(len(text), len(answer)) for text in written if text in answer or answer in text)


def _repeated_tools(calls: list[ModelCall], messages: list[Message]) -> set[str]:
    """The tools that were called more than once, in the run or in the history that it was given."""
    in_run = Counter(tool.name for call in calls for tool in call.tool_calls)
    in_history = Counter(ask.name for message in messages for ask in message.asks)
    return {name for name, count in (in_run | in_history).items() if count > 1}


def _take_call(rounds: list[list[ToolRequest]], result: ToolResult) -> ToolRequest | None:
    """Remove the call that a result answers. Some servers give no ids, and some repeat them."""
    for waiting in reversed(rounds):
        by_id = [ask for ask in waiting if result.id and ask.id == result.id]
        by_name = [a for a in waiting if not (a.id and result.id) and result.name in ("", a.name)]
        if found := by_id or by_name:
            waiting.remove(found[0])
            return found[0]
    return None


def _given_to(
    calls: list[ModelCall], answer: str, redact: Callable[[Any], Any]
) -> Iterator[tuple[str, Any]]:
    # The call that wrote most of the answer, or else the last. A later one may be a guard.
    call = max(reversed(calls), key=lambda call: _share_of(answer, call))
    messages = call.messages
    repeated = _repeated_tools(calls, messages)
    rounds: list[list[ToolRequest]] = [[]]
    names = {ask.id: ask.name for message in messages for ask in message.asks}
    wrote_it = _share_of(answer, call) > 0
    for message in messages:
        # The model's own words are no evidence, and neither is the answer if it was shown that.
        shows_answer = not wrote_it and answer in message.text
        if message.text and message.role != "assistant" and not shows_answer:
            yield message.role, message.text
        rounds[-1] += message.asks
        for result in message.results:
            name = result.name or names.get(result.id, "a tool")
            # Only where they are needed: arguments everywhere would make every take stale.
            if (ask := _take_call(rounds, result)) and ask.name in repeated:
                name = f"{ask.full_name}({sorted_json(redact(ask.arguments))})"
            yield f"result of {name}", result.value
        if message.role != "assistant" and rounds[-1]:
            rounds.append([])
    yield from (("document", document) for document in call.documents)


def _pieces_of_evidence(run: AgentRun, *, redacted: bool) -> list[Evidence]:
    """The system prompt, the user's messages, the tool results and the documents."""
    answer = answer_of(run).strip()
    redact: Callable[[Any], Any] = safe_to_show if redacted else for_judge
    pieces = _given_to(all_calls(run), answer, redact)
    return [Evidence(source=source, text=as_text(redact(value))) for source, value in pieces]


def _evidence_of(run: AgentRun, *, redacted: bool = False) -> str:
    """The same as one text, as a judge is shown it."""
    text = evidence_text(_pieces_of_evidence(run, redacted=redacted))
    if len(text) > MAX_EVIDENCE and not redacted:
        raise NoEvidence(f"the evidence has over {MAX_EVIDENCE:,} characters")
    return text


def _with_evidence(run: AgentRun, *, redacted: bool) -> str:
    evidence = _evidence_of(run, redacted=redacted)
    parts = delimited("evidence", evidence), delimited("answer", answer_of(run))
    return "\n\n".join(wrapped for _, wrapped in parts)


class AsksJudge(Check):
    """A check with a judge. In an eval file that is the one in the settings, unless it is named."""

    judge: Annotated[Any, WithJsonSchema({"type": "string"})] = None

    def _libraries(self) -> Iterable[str]:
        return ["json_repair", *libraries_of_model(self.judge)]

    def load_named(self, resolver: Resolver) -> Check:
        return self.model_copy(update={"judge": resolver.judge(self.judge)})


class Judged(AsksJudge, OnReplies):
    """A judge accepts a text. It is asked for a score if `min_score` is set, or for yes or no."""

    rubric: Text
    min_score: Score | None = None
    about: Sees | Address = "answer"

    @property
    def description(self) -> str:
        subject = f"the {self.about}"
        if isinstance(self.about, Address):
            subject = str(self.about)
        elif self.about == "trace":
            subject = "the answer with its evidence"
        if self.replies != "last":
            subject = subject.replace("the answer", self._subject)
            subject = subject.replace("the conversation", f"the conversation up to {self._subject}")
        how = "accepts" if self.min_score is None else f"gives at least {self.min_score:g} to"
        return f"the judge {how} {subject} for {quoted(self.rubric)}"

    def _libraries(self) -> Iterable[str]:
        yield from super()._libraries()
        if isinstance(self.about, Address):
            yield "agentic_test.json_paths"

    def _text(self, run: AgentRun) -> str:
        if not isinstance(self.about, Address):
            finished(run)
            if self.about == "trace":
                return _with_evidence(run, redacted=False)
            return answer_of(run) if self.about == "answer" else run.transcript()
        if len(text := as_compact_text(self.about.value(run))) > MAX_JUDGED:
            raise NoEvidence(
                f"the value has {len(text):,} characters, over the limit of {MAX_JUDGED:,}; "
                "give a path to a smaller part"
            )
        return text

    def _examine_last(self, run: AgentRun) -> Finding:
        text = self._text(run)
        asked = run.asked if self.about in ("answer", "trace") else ""
        rubric = f"{self.rubric}\n{_WITH_EVIDENCE}" if self.about == "trace" else self.rubric
        holds, seen, score = ask_judge(self.judge, rubric, text, self.min_score, asked, run)
        turn = turn_number(run)
        # Structured values are redacted before they become text, while their keys still tell.
        if self.about == "trace":
            text = _with_evidence(run, redacted=True)
        elif isinstance(self.about, Address):
            text = as_compact_text(safe_to_show(self.about.value(run)))
            turn = self.about.turn(run) or turn
        judgement = Judgement(rubric=rubric, text=text, input=asked, accepted=holds, reason=seen)
        judgement.min_score, judgement.turn = self.min_score, turn
        note_judged(judgement)
        return JudgedFinding(holds, seen, score, judgement=judgement, turn=turn)


class Criterion(AsksJudge):
    """The judge confirms a criterion. By default it sees every message and reply."""

    key = "judge"
    repeats = True
    rubric: Text
    min_score: Score | None = None
    sees: Sees = "conversation"
    replies: Replies = "last"

    @property
    def description(self) -> str:
        return self.rubric

    def load_named(self, resolver: Resolver) -> Check:
        return self.asked_of(resolver.judge(self.judge))

    def asked_of(self, judge: Any) -> Check:
        """The check that puts the criterion to this judge."""
        about = self.sees
        if self.replies != "last" and "sees" not in self.model_fields_set:
            about = "answer"
        return Judged(
            judge=judge,
            rubric=self.rubric,
            min_score=self.min_score,
            about=about,
            replies=self.replies,
        )


class AnswerCriterion(Criterion):
    """The judge confirms a criterion. By default it sees the last message and its reply."""

    key = "judged_by"
    sees: Sees = "answer"


class _YesOrNo(AsksJudge):
    """A question about the last reply. The share of answers that pass it is a metric."""

    @property
    def reported_metric(self) -> str:
        return str(self.key)

    def _ask(self, run: AgentRun, rubric: str, *, needs_message: bool) -> Finding:
        answer, asked = answer_of(run), run.asked
        if needs_message and not asked:
            raise NoEvidence("the user's message is not known")
        if needs_message and not isinstance(self.judge, Judge):  # A function is not given `asked`.
            rubric += f"\n{delimited('user_message', asked)[1]}"
        holds, seen, _ = ask_judge(self.judge, rubric, answer, asked=asked, caller=run)
        judgement = Judgement(rubric=rubric, text=answer, input=asked, accepted=holds, reason=seen)
        judgement.turn = turn_number(run)
        note_judged(judgement)
        return JudgedFinding(holds, seen, value=float(holds), judgement=judgement)


class MatchesReference(_YesOrNo):
    """The judge finds the reference's main facts in the last reply, and none contradicted."""

    key = "matches_reference"
    shorthand = "reference"
    reference: Text | None = None
    description: ClassVar[str] = "the answer matches the reference"

    @property
    def needs_reference(self) -> bool:
        return self.reference is None

    def examine(self, run: AgentRun) -> Finding:
        reference = delimited(
            "reference", as_compact_text(plain(reference_of(run, self.reference)))
        )[1]
        return self._ask(run, f"{_MATCHES_REFERENCE}\n{reference}", needs_message=False)


class Relevant(_YesOrNo):
    """The judge finds that the last reply addresses the user's last message."""

    key = "relevant"
    description: ClassVar[str] = "the answer is relevant"

    def examine(self, run: AgentRun) -> Finding:
        return self._ask(run, _RELEVANT, needs_message=True)


class Faithful(AsksJudge, Measure):
    """The share of the last reply's claims that are supported by what the model was given."""

    key = "faithful"
    shorthand = "at_least"

    @property
    def description(self) -> str:
        return f"{self.share} of the answer's claims are supported"

    def examine(self, run: AgentRun) -> Finding:
        if not (sentences := sentences_of(for_judge(answer_of(run)))):
            raise NoEvidence("the answer has no words")
        support = support_of(self.judge, sentences, _evidence_of(run), run)
        claims = len(support) - support.count(None)
        shown = zip(safe_sentences(sentences, answer_of(run)), support, strict=True)
        judged = JudgedClaims(
            sentences=[Claim(text=text, supported=holds) for text, holds in shown],
            evidence=_pieces_of_evidence(run, redacted=True),
            turn=turn_number(run),
            reply=answer_of(run),
        )
        note_judged(judged)
        if not (unsupported := [claim.text for claim in judged.sentences if not claim.accepted]):
            return self.found(1, f"all {claims} are" if claims else "it makes no claim")
        listed = ", ".join(map(quoted, unsupported))
        seen = f"{len(unsupported)} of {claims} are unsupported: {listed}"
        found = self.found(1 - len(unsupported) / claims, seen)
        evidence = [piece.model_copy() for piece in judged.evidence]
        return JudgedFinding(
            found.holds, seen, value=found.value, unsupported=unsupported, evidence=evidence
        )
