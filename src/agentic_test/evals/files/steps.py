"""The steps of a case in an eval file: what it says to the agent, and what it checks."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    model_validator,
)

from agentic_test.evals.checks.answer import Replied, Text, selective_pattern
from agentic_test.evals.checks.check import Check
from agentic_test.evals.checks.judged import Judged, Score
from agentic_test.evals.checks.nodes import (
    Address,
    NodeCount,
    NodeValue,
    Operator,
    as_compact_text,
    path_steps,
)
from agentic_test.evals.files.expectations import expected, one_or_more
from agentic_test.evals.judging.judge import USUAL_MIN_SCORE
from agentic_test.evals.messages import ANSWER_KEYS, MESSAGE_KEYS, Said, UserMessage, read_said
from agentic_test.tools.mock_schema import FileModel

if TYPE_CHECKING:
    Texts = list[str]
else:
    Texts = one_or_more(Text)

Name = Annotated[str, Field(pattern=r"\S")]

_MEANT_AS_TEXT = ("message", "content", "input", "prompt", "user")


class Expecting(FileModel):
    """Checks of the conversation so far."""

    # `layouts_for` narrows each `expect` to the checks that a project has.
    expect: BaseModel | None = None

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if "expect" in self.model_fields_set and not any(self.checks()):
            raise ValueError('this "expect" checks nothing. Add an entry, or leave it out.')
        return self

    def checks(self) -> Iterator[Check]:
        """The checks under `expect`, as they are written."""
        if self.expect is not None:
            yield from expected(self.expect)


def any_key(*keys: str) -> dict[str, Any]:
    """The JSON Schema of a mapping that has at least one of these keys."""
    return {"anyOf": [{"required": [key]} for key in keys]}


class Message(Expecting):
    """A message, or the answer to a paused turn. Its `expect` sees only the turn that it starts."""

    model_config = ConfigDict(
        json_schema_extra={"oneOf": [any_key(*MESSAGE_KEYS), *map(any_key, ANSWER_KEYS)]}
    )

    text: Text = ""
    images: Texts = Field(default_factory=list, description="Paths, relative to this file.")
    files: Texts = Field(default_factory=list, description="Paths, relative to this file.")
    approve: bool = Field(False, description="Approve or deny all that the agent waits for.")
    resume: Any = Field(None, description="The value that the agent waits for.")

    _said: Said

    @model_validator(mode="before")
    @classmethod
    def _has_no_near_miss(cls, written: Any) -> Any:
        keys = written if isinstance(written, dict) else ()
        if "role" in keys:
            raise ValueError('a message has no "role". Earlier messages go under "history".')
        for key in _MEANT_AS_TEXT:
            if key in keys:
                raise ValueError(f'unknown key "{key}". Did you mean "text"?')
        return written

    @model_validator(mode="after")
    def _read(self, info: ValidationInfo) -> Self:
        given = self.model_dump(include=self.model_fields_set & {*MESSAGE_KEYS, *ANSWER_KEYS})
        self._said = read_said(given, info.context or Path())
        return self

    @classmethod
    def of(cls, text: str) -> Self:
        """The message that is only this text."""
        # For each default factory that it has to call, pydantic would first parse a signature.
        message = cls.model_construct({"text"}, text=text, images=[], files=[])
        message._said = UserMessage(text)  # noqa: SLF001
        return message

    @property
    def is_answer(self) -> bool:
        """Whether it answers a paused turn."""
        return not self.model_fields_set.isdisjoint(ANSWER_KEYS)

    @property
    def said(self) -> Said:
        """What the agent is given, with the content of any files."""
        return self._said


def _kind_of_message(message: Any) -> str:
    return "(keys)" if isinstance(message, dict | BaseModel) else "(text)"


def text_or(message: Any) -> Any:
    """The type of a message that is either a plain text or this mapping."""
    either = Annotated[Text, Tag("(text)")] | Annotated[message, Tag("(keys)")]
    return Annotated[either, Discriminator(_kind_of_message)]


class HistoryMessage(FileModel):
    """A message from before the case starts."""

    role: Literal["user", "assistant"]
    content: Text


class Simulation(FileModel):
    """A model plays the user until the goal is met or the turns run out."""

    goal: Name
    persona: str = ""
    max_turns: Annotated[int, Field(ge=1, le=50)] = 5
    reaches_goal: bool = Field(True, description="If it is false, reaching the goal is a failure.")
    approve: bool | None = Field(None, description="Its answer to each paused turn.")


class UserStep(Message):
    """Send a message, or answer a paused turn. Its `expect` sees only the turn that it starts."""

    type: Literal["user"]


class SimulatedUserStep(Simulation):
    """A model plays the user until the goal is met or the turns run out."""

    type: Literal["simulatedUser"]


class ConversationAssertion(FileModel):
    """The agent replied to the last message, or stayed silent."""

    type: Literal["conversationAssertion"]
    expect_no_response: bool = False

    def check(self, judge: Any) -> Check:
        """The check for this step."""
        return Replied(expected=not self.expect_no_response)


def _path(value: str) -> str:
    path_steps(value)
    return value


class Addressed(FileModel):
    """A step that can point at a value in a node's run."""

    node_id: Text | None = None
    selector: Literal["last", "first"] = "last"
    source: Literal["output", "input", "record"] = "output"
    path: Annotated[str, AfterValidator(_path)] = ""

    @property
    def _points_inside(self) -> bool:
        return not self.model_fields_set.isdisjoint(("selector", "source", "path"))

    def address(self) -> Address:
        """The value that the step points at."""
        return Address(
            node=self.node_id or "", selector=self.selector, source=self.source, path=self.path
        )


class NodeAssertion(Addressed):
    """Compare how often a node ran, or a value in its input or output."""

    type: Literal["nodeAssertion"]
    node_type: Text | None = None
    operator: Operator = "eq"
    count: Annotated[int, Field(ge=0)] | None = None
    value: Any = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        has_value = "value" in self.model_fields_set
        if (self.node_id is None) == (self.node_type is None):
            raise ValueError('a nodeAssertion needs exactly one of "nodeId" and "nodeType".')
        if (self.count is not None) == (has_value or self.operator == "exists"):
            raise ValueError('a nodeAssertion needs either "count" or "value", and not both.')
        if self.count is not None:
            if self.operator in ("contains", "matches") or self._points_inside:
                raise ValueError(
                    '"count" compares by eq, neq, gt, gte, lt or lte. It takes no "selector", '
                    '"source" or "path".'
                )
            if (self.operator, self.count) == ("gte", 0):
                raise ValueError('"gte" with a count of 0 could not fail. Did you mean "gt"?')
        elif self.node_id is None:
            raise ValueError('"value" needs a "nodeId"; a "nodeType" can only be counted.')
        elif self.operator == "exists" and has_value and not isinstance(self.value, bool):
            raise ValueError('"exists" takes true, false or no value.')
        elif self.operator in ("contains", "matches") and self.value in ("", None, {}):
            raise ValueError(f'"{self.operator}" with an empty value could not fail.')
        elif self.operator == "matches":
            selective_pattern(as_compact_text(self.value))
        elif self.operator[:2] in ("gt", "lt") and type(self.value) not in (int, float):
            raise ValueError(f'"{self.operator}" needs a number as its value.')
        return self

    def check(self, judge: Any) -> Check:
        """The check for this step."""
        how: Any = self.operator
        if self.count is not None:
            return NodeCount(node=self.node_id, kind=self.node_type, how=how, count=self.count)
        return NodeValue(address=self.address(), how=how, value=self.value)


class SmartAssertion(Addressed):
    """The judge scores the last reply, or a value from a node."""

    type: Literal["smartAssertion"]
    expected_output: str = ""
    evaluation_criteria: str = ""
    min_score: Score = USUAL_MIN_SCORE

    @model_validator(mode="after")
    def _has_a_question(self) -> Self:
        if not (self.expected_output.strip() or self.evaluation_criteria.strip()):
            raise ValueError(
                'a smartAssertion needs "evaluationCriteria", "expectedOutput" or both.'
            )
        if self._points_inside and self.node_id is None:
            raise ValueError('"selector", "source" and "path" need a "nodeId".')
        return self

    def check(self, judge: Any) -> Check:
        """The check for this step."""
        wanted = self.expected_output and f"Expected output: {self.expected_output}"
        rubric = "\n".join(filter(None, (self.evaluation_criteria, wanted)))
        about = self.address() if self.node_id else "answer"
        return Judged(judge=judge, rubric=rubric, min_score=self.min_score, about=about)  # type: ignore[arg-type]


Assertion = ConversationAssertion | NodeAssertion | SmartAssertion
FileStep = Message | Simulation | Expecting | Assertion
