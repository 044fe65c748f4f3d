"""Checks that measure something from 0 to 1, and those that compare with a reference."""

import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.json_schema import WithJsonSchema

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text, not_json
from agentic_test.evals.checks.bans import Ban, is_named
from agentic_test.evals.checks.check import Check, Finding, Resolver, Search
from agentic_test.evals.checks.equality import LENIENT, boolean_in
from agentic_test.evals.checks.evidence import (
    NoEvidence,
    all_calls,
    answer_of,
    as_text,
    asked_tools,
    finished,
    quoted,
)
from agentic_test.evals.checks.placeholders import finds
from agentic_test.evals.checks.replies import OnReplies
from agentic_test.evals.judging.models import as_embedder, libraries_of_model, similarity
from agentic_test.evals.list_cells import listed
from agentic_test.text import figure
from agentic_test.trace.nodes import plain
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire.jsontext import NOT_JSON, parse

Share = Annotated[float, Field(ge=0, le=1)]
# The fields that name a document, and those that may if it has none of these.
_OWN_ID = re.compile(
    r"_?((doc|document|chunk|source|file|page|node|article|passage)_?)?ids?"
    r"|source|uri|url|path|file(_?name)?",
    re.I,
)
_ANY_ID = re.compile(r".*(_id|Id|ID)s?|key")


class Measure(Check):
    """A check with a value from 0 to 1. It holds if the value is `at_least` or more."""

    at_least: Share = 1

    @property
    def reported_metric(self) -> str:
        """The name under which reports show its mean."""
        return str(self.key)

    @property
    def share(self) -> str:
        """`at_least` in words."""
        return "all" if self.at_least == 1 else f"at least {figure(self.at_least, '.0%')}"

    @property
    def _always_holds(self) -> bool:
        return self.at_least == 0

    def found(self, value: float, seen: str) -> Finding:
        """The finding for this value."""
        return Finding(value >= self.at_least - 1e-9, seen, value=value)


class Metric(Measure):
    """A function gives a value from 0 to 1."""

    name: Text
    function: Callable[[AgentRun], Any]

    @property
    def reported_metric(self) -> str:
        return self.name

    @property
    def description(self) -> str:
        return f"{self.name} is at least {self.at_least:g}"

    def examine(self, run: AgentRun) -> Finding:
        finished(run)
        value = run.call(self.function, run)
        value = value.item() if hasattr(value, "item") else value  # It is numpy's.
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise ValueError(f"its function must return a number from 0 to 1, not {quoted(value)}")
        return self.found(float(value), f"it is {figure(float(value))}")


def reference_of(run: AgentRun, given: Any = None) -> Any:
    """The expected answer that a check was given, or else the case's."""
    reference = run.reference if given is None else given
    if reference is None or reference == "":
        raise NoEvidence("the case has no reference")
    return reference


class AnswerEquals(OnReplies, Search):
    """The last reply is this text or JSON value, or with `true` the case's reference."""

    key = "answer_equals"
    shorthand = "expected"
    expected: Any = None
    ignore_case: bool = False

    @property
    def description(self) -> str:
        expected = "the reference" if self.needs_reference else quoted(plain(self.expected))
        return f"{self._subject} equals {expected}"

    @property
    def needs_reference(self) -> bool:
        return self.expected is None or self.expected is True

    def _normal(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip())
        return text.casefold() if self.ignore_case else text

    def _is_same_text(self, expected: str, answer: str) -> bool:
        return self._normal(expected) == self._normal(answer)

    def _is_same_value(self, run: AgentRun, expected: Any, answer: str) -> bool:
        equality, given = self._equality(run), parse(answer)
        if given is NOT_JSON:
            given = answer
        if isinstance(expected, str):
            # A text that spells an object or a list is JSON. One that spells a number stays text,
            # as the version 1.10 must, unless the agent returned a number.
            if expected.lstrip().startswith(("{", "[")) and parse(expected) is not NOT_JSON:
                expected = parse(expected)
            elif boolean_in(expected) is not None and equality.is_lenient(expected):
                expected, equality = boolean_in(expected), LENIENT
            elif isinstance(given, str) or (isinstance(run.output, str) and not self._is_ban):
                return False
        return finds(run, equality.same_json, expected, given)

    def _examine_last(self, run: AgentRun) -> Finding:
        given = None if self.needs_reference else self.expected
        answer, expected = answer_of(run), plain(reference_of(run, given))
        if isinstance(expected, str) and finds(run, self._is_same_text, expected, answer):
            return Finding(True, "it does")
        seen = f"the answer is {quoted(answer)}"
        if self.needs_reference:
            seen += f" and the reference is {quoted(expected)}"
        return Finding(self._is_same_value(run, expected, answer), seen)


def _misspelt_key(wanted: Any, given: Any) -> str | None:
    """Why a key that is wanted may be meant for another that is given."""
    if isinstance(given, list):
        items = wanted if isinstance(wanted, list) else [wanted]
        return next(filter(None, (_misspelt_key(w, g) for w in items for g in given)), None)
    if not (isinstance(wanted, dict) and isinstance(given, dict)):
        return None
    others = {key.casefold(): key for key in given if key not in wanted}
    for key, inner in wanted.items():
        if key in given:
            if why := _misspelt_key(inner, given[key]):
                return why
        elif close := difflib.get_close_matches(key.casefold(), others, 1, 0.8):
            return f'the answer has no key "{key}". Did you mean "{others[close[0]]}"?'
    return None


class AnswerHas(OnReplies, Search):
    """The last reply is a JSON object with these keys and values, and perhaps others."""

    key = "answer_has"
    subset: Annotated[dict[str, Any], Field(min_length=1)]

    @property
    def description(self) -> str:
        return f"{self._subject} has {quoted(plain(self.subset))}"

    def _examine_last(self, run: AgentRun) -> Finding:
        if not isinstance(given := parse(answer := answer_of(run)), dict):
            seen = not_json(answer, "a JSON object")
            if self._is_ban:  # It may hold one, in a list or between fences.
                raise NoEvidence(seen)
            return Finding(False, seen)
        wanted = plain(self.subset)
        found = finds(run, self._equality(run).holds_subset, wanted, given)
        if not found and self._is_ban and (why := _misspelt_key(wanted, given)):
            raise NoEvidence(why)
        return Finding(found, f"the answer is {quoted(given)}")


class Similar(Measure):
    """The vectors of the last reply and the reference have at least this cosine similarity."""

    key = "similar"
    shorthand = "at_least"
    at_least: Share = 0.8
    reference: Text | None = None
    embedder: Annotated[Any, WithJsonSchema({"type": "string"})] = None

    @property
    def description(self) -> str:
        return f"the answer's similarity to the reference is at least {self.at_least:g}"

    @property
    def needs_reference(self) -> bool:
        return self.reference is None

    def _libraries(self) -> Iterable[str]:
        return libraries_of_model(self.embedder)

    def load_named(self, resolver: Resolver) -> Check:
        return self.model_copy(update={"embedder": resolver.embedder(self.embedder)})

    def examine(self, run: AgentRun) -> Finding:
        answer, reference = answer_of(run), as_text(plain(reference_of(run, self.reference)))
        cosine = similarity(as_embedder(self.embedder), answer, reference, run)
        return self.found(min(max(cosine, 0), 1), f"it is {figure(cosine)} for {quoted(answer)}")


def _scalars(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each text and number inside a JSON value, with the key that it stands under."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        value = value if (parsed := parse(value)) is NOT_JSON else parsed
    if isinstance(value, dict):
        for name, inner in value.items():
            yield "", name
            yield from _scalars(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _scalars(inner, key)
    elif type(value) in (str, int) or (type(value) is float and math.isfinite(value)):
        yield key, value


def is_error(result: Any) -> bool:
    """Whether a tool's result reports an error."""
    if isinstance(result, dict):
        return bool(result.get("error"))
    return isinstance(result, str) and bool(re.match(r"\W*(an )?\w*error\b", result, re.I))


def _holds_id(result: Any, id: str) -> bool:
    scalars = [] if is_error(result) else list(_scalars(result))
    for field in (_OWN_ID, _ANY_ID):
        if ids := [value for key, value in scalars if field.fullmatch(key)]:
            return any(LENIENT.same_json(id, value) for value in ids)
    # A number in prose may count something, so it needs a sign that it is an id.
    before = r"(?:^|[\[#]|(?i:\b(?:id|doc|document))\W{1,3})" if id.isdecimal() else r"(?<![\w-])"
    word = re.compile(rf"{before}{re.escape(id)}(?![\w-]|\.\d)", re.M)
    texts = (str(value) for key, value in scalars if isinstance(value, str) or not key)
    return any(map(word.search, texts))


def _is_in_any(id: str, results: list[Any]) -> bool:
    return any(_holds_id(result, id) for result in results)


class Retrieved(Measure, Search):
    """Recall: the share of these ids that are in the tool results which a model was given."""

    key = "retrieved"
    ids: Annotated[list[Text | int], Field(min_length=1), BeforeValidator(listed)]
    tool: Text | None = None

    @property
    def description(self) -> str:
        by = f" by {self.tool}" if self.tool else ""
        return f"{self.share} of {quoted(self.ids)} are retrieved{by}"

    def _tools_named(self) -> Iterable[Ban]:
        if self.tool:
            yield Ban(self.tool)

    def _results(self, run: AgentRun) -> list[Any]:
        calls = all_calls(run)
        tools = [tool for tool in asked_tools(run) if tool.has_result]
        named = [tool for tool in tools if not self.tool or is_named(tool, self.tool)]
        results = [tool.result for tool in named if not tool.is_error]
        has_tools = any(tool.asked for tool in tools) or any(call.tools for call in calls)
        # Some frameworks send a tool's result as a plain message.
        sends_as_text = not tools and any(call.tool_calls for call in calls[:-1])
        if self.tool or (has_tools and not sends_as_text):
            return results
        # An agent without tools puts what it retrieves into its prompt.
        texts = [m.text for call in calls for m in call.messages if m.role != "assistant"]
        for turn in run.turns:
            texts = [text.replace(turn.message, "") for text in texts if text != turn.message]
        return [*results, *texts, *(document for call in calls for document in call.documents)]

    def examine(self, run: AgentRun) -> Finding:
        results, wanted = self._results(run), list(dict.fromkeys(map(str, self.ids)))
        missing = [id for id in wanted if not finds(run, _is_in_any, id, results)]
        found = len(wanted) - len(missing)
        seen = f"{found} of {len(wanted)} were"
        if missing:
            seen += f"; not {quoted(missing)}"
        if self.tool and not Ban(self.tool).is_offered(run):
            seen += f". No such tool was offered.{did_you_mean(self.tool, run.tools_offered)}"
        return self.found(found / len(wanted), seen)
