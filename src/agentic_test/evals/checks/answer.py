"""Checks on how the run ended and on what the agent returned."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from agentic_test.evals.agent_run import AgentRun, Status, is_text_of
from agentic_test.evals.checks.check import Check, Finding, Search
from agentic_test.evals.checks.evidence import NoEvidence, answer_of, finished, quoted
from agentic_test.evals.checks.placeholders import finds, finds_pattern, fits_schema
from agentic_test.evals.checks.replies import OnReplies, beside_tool_calls, questions_of
from agentic_test.project.schema import check_pattern
from agentic_test.wire.jsontext import NOT_JSON, parse


def _schema(value: dict[str, Any]) -> dict[str, Any]:
    from jsonschema import SchemaError, validators

    validator = validators.validator_for(value)
    try:
        validator.check_schema(value)
    except SchemaError as error:
        raise ValueError(f"this is not a valid JSON Schema: {error.message}.") from None
    if value and value.keys().isdisjoint(validator.VALIDATORS):
        raise ValueError(
            'this JSON Schema has no keyword such as "type" or "required", so any value fits it.'
        )
    return value


def selective_pattern(pattern: str) -> str:
    """Return a valid regular expression. Raises ValueError if it is found in every text."""
    # What matches an empty text matches at the start or the end of any, unless it looks around.
    is_anchored = re.search(r"\^|\\A", pattern) and re.search(r"\$|\\[Zz]", pattern)
    looks_around = re.search(r"\(\?(<?[=!]|\()|\\[bB]", pattern)
    if re.match(check_pattern(pattern), "") and not (is_anchored or looks_around):
        raise ValueError(
            f"/{pattern}/ is found in every text, because all of it is optional. "
            "Make a part of it required, or put it between ^ and $."
        )
    return pattern


def _folded(text: str) -> str:
    """Normalise text, so that letter case, no-break spaces and combining accents do not count."""
    return unicodedata.normalize("NFKC", text).casefold()


def _in_any(text: str, replies: list[str]) -> bool:
    return any(text in reply for reply in replies)


def _folded_in_any(text: str, replies: list[str]) -> bool:
    return _in_any(_folded(text), list(map(_folded, replies)))


def _written(run: AgentRun) -> list[str]:
    return [text for call in run.calls for text in (call.text, call.commentary) if text]


def finds_text(run: AgentRun, text: str, texts: list[str]) -> bool:
    """Whether a text is in one of these, in any letter case."""
    return finds(run, _folded_in_any, text, texts, _written)


def not_json(answer: str, wanted: str = "JSON") -> str:
    """What to report of an answer that should be JSON as a whole."""
    why = ", since it has a Markdown fence" if "```" in answer and parse(answer) is NOT_JSON else ""
    return f"it is not {wanted}{why}: {quoted(answer)}"


def _commentary_beside(run: AgentRun, replies: list[str]) -> list[str]:
    """What else the model wrote for the user in the responses that gave these replies."""
    is_read_from_trace = run.duration is None and run.answer == (run.trace.answer or None)
    if is_read_from_trace and run.trace.unreadable_calls:
        raise NoEvidence(f"a reply may be unknown: {run.trace.missing_evidence}")
    if is_read_from_trace and run.calls and run.calls[-1].text and run.trace.answer is None:
        raise NoEvidence("the agent's code computed its answer. Give it as require(..., answer=)")
    calls = [call for call in run.calls if call.commentary]
    return [call.commentary for call in calls if any(is_text_of(call, one) for one in replies)]


# An empty text is in every answer, so a check for it could not fail.
Text = Annotated[str, Field(min_length=1)]
Pattern = Annotated[Text, AfterValidator(selective_pattern)]


def schema_problem(schema: dict[str, Any], value: Any) -> str | None:
    """Where and how a value does not fit a JSON Schema, if it does not."""
    from jsonschema import exceptions, validators
    from referencing import Registry

    # An empty registry fetches no $ref from the network.
    validator = validators.validator_for(schema)(schema, registry=Registry())
    error = exceptions.best_match(validator.iter_errors(value))
    return f"at {error.json_path}: {error.message}" if error else None


class Succeeded(Check):
    """The agent ended every turn without an error, in time and within its budget."""

    key = "succeeded"
    expected: Literal[True] = True
    description: ClassVar[str] = "the agent succeeds"

    def examine(self, run: AgentRun) -> Finding:
        if not (run.turns or run.error):
            raise NoEvidence("no model call was seen")
        return Finding(run.error is None, run.error or "it succeeded")


class HasStatus(Check):
    """How the last turn ended: replied, paused, handed_off or no_reply."""

    key = "status"
    status: Status

    @property
    def description(self) -> str:
        return f"the status is {self.status}"

    def examine(self, run: AgentRun) -> Finding:
        finished(run)
        return Finding(run.status == self.status, f"status: {run.status}")

    def explain(self, finding: Finding) -> str:
        return f"expected status: {self.status}, but got {finding.seen}"


class _TextSearch(Search):
    """A search in the agent's replies. A ban also sees the commentary that came with them."""

    def _texts(self, run: AgentRun, replies: list[str]) -> list[str]:
        if self._is_ban:
            return replies + _commentary_beside(run, replies)
        return replies


def _said(texts: list[str]) -> str:
    answer, *commentary = map(quoted, texts)
    return ", beside the commentary ".join([f"the answer is {answer}", *commentary])


class _ReplySearch(OnReplies, _TextSearch):
    def _further_texts(self, run: AgentRun) -> Iterator[tuple[str, str]]:
        if self._is_ban and self.replies == "some":
            yield from (("beside a tool call", text) for text in beside_tool_calls(run))
            yield from (("as it paused", text) for text in questions_of(run))


class AnswerContains(_ReplySearch):
    """The last reply holds this text."""

    key = "answer_contains"
    repeats = True
    text: Text
    ignore_case: bool = False

    @property
    def description(self) -> str:
        return f"{self._subject} contains {quoted(self.text)}"

    def _examine_last(self, run: AgentRun) -> Finding:
        texts = self._texts(run, [answer_of(run)])
        search = _folded_in_any if self.ignore_case else _in_any
        return Finding(finds(run, search, self.text, texts, _written), _said(texts))


class AnswerMatches(_ReplySearch):
    """This regular expression is found in the last reply."""

    key = "answer_matches"
    repeats = True
    pattern: Pattern
    flags: int = 0

    @property
    def description(self) -> str:
        return f"{self._subject} matches /{self.pattern}/"

    def _examine_last(self, run: AgentRun) -> Finding:
        texts = self._texts(run, [answer_of(run)])
        found = any(finds_pattern(run, self.pattern, self.flags, one, _written) for one in texts)
        return Finding(found, _said(texts))


class AnswerFits(OnReplies):
    """The last reply is JSON that fits this JSON Schema."""

    key = "answer_is"
    json_schema: Annotated[dict[str, Any], AfterValidator(_schema)]

    @property
    def description(self) -> str:
        return f"{self._subject} fits the JSON Schema"

    def _examine_last(self, run: AgentRun) -> Finding:
        if (value := parse(answer := answer_of(run))) is NOT_JSON:
            return Finding(False, not_json(answer))
        problem = schema_problem(self.json_schema, value)
        if fits_schema(run, self.json_schema, value, fits=not problem):
            return Finding(True, "it fits")
        return Finding(False, problem or "it did not when this take was recorded")


class AnswerIs(OnReplies):
    """The last reply is valid for this Python type."""

    kind: Any

    @property
    def description(self) -> str:
        return f"{self._subject} is a {getattr(self.kind, '__name__', self.kind)}"

    def _examine_last(self, run: AgentRun) -> Finding:
        answer = answer_of(run)
        if type(run.output) is not self.kind:
            try:
                TypeAdapter(self.kind).validate_json(answer)
            except ValidationError as error:
                first = error.errors()[0]
                place = ".".join(map(str, first["loc"])) or "the top"
                return Finding(False, f"at {place}: {first['msg']}; the answer is {quoted(answer)}")
        return Finding(True, "it is one")


class Contains(_TextSearch):
    """Some reply of the conversation holds this text, in any letter case."""

    key = "contains"
    repeats = True
    text: Text

    @property
    def description(self) -> str:
        return f"some reply contains {quoted(self.text)}"

    def _claim(self) -> tuple[object, bool]:
        return f"contains {_folded(self.text)}", not self._wants_none

    def examine(self, run: AgentRun) -> Finding:
        finished(run)
        replies = self._texts(run, [turn.reply for turn in run.turns if turn.reply])
        beside = beside_tool_calls(run) if self._is_ban else []
        if not finds_text(run, self.text, replies):
            if beside and finds_text(run, self.text, beside):
                return Finding(True, f"beside its tool calls, the model wrote {quoted(beside)}")
            if self._is_ban and finds_text(run, self.text, asked := questions_of(run)):
                return Finding(True, f"as it paused, it asked {quoted(asked)}")
            return Finding(False, "none does")
        if found := next((one for one in replies if _folded_in_any(self.text, [one])), None):
            return Finding(True, f"one says {quoted(found)}")
        return Finding(True, "one did when this take was recorded, where it now has a placeholder")


class NotContains(Contains):
    """No reply of the conversation holds this text, in any letter case."""

    key = "not_contains"

    @property
    def _wants_none(self) -> bool:
        return True

    @property
    def description(self) -> str:
        return f"no reply contains {quoted(self.text)}"

    def examine(self, run: AgentRun) -> Finding:
        finding = super().examine(run)
        return Finding(not finding.holds, finding.seen)


class Replied(Check):
    """The agent gave a visible reply in its last turn, or did not."""

    expected: bool = True

    @property
    def description(self) -> str:
        return f"the agent gives {'a' if self.expected else 'no'} visible reply"

    def examine(self, run: AgentRun) -> Finding:
        finished(run)
        seen = "it gave none" if run.answer is None else f"it said {quoted(run.answer)}"
        return Finding((run.answer is not None) == self.expected, seen)


class Custom(Check):
    """A function decides. It returns None to pass, or the reason to fail."""

    statement: Text
    function: Callable[[AgentRun], Any]

    @property
    def description(self) -> str:
        return self.statement

    def examine(self, run: AgentRun) -> Finding:
        reason = run.call(self.function, run)
        if isinstance(reason, bool):
            raise NoEvidence(f"its function returned {reason}; return None to pass, or the reason")
        return Finding(reason is None, "it held" if reason is None else str(reason))

    def explain(self, finding: Finding) -> str:
        return f"{self.statement}: {finding.seen}"
