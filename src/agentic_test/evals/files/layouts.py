"""The two layouts of an eval file. The JSON Schema follows from these models."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cache, reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    RootModel,
    Tag,
    TypeAdapter,
    create_model,
    model_validator,
)

from agentic_test.branching.faulted_tests import SilentHazard
from agentic_test.dialects.damage import Fault
from agentic_test.errors import SettingsError
from agentic_test.evals.checks.answer import Text
from agentic_test.evals.checks.check import Amount, Check, weight_of
from agentic_test.evals.files.expectations import (
    BUILT_IN_CHECKS,
    CheckTypes,
    expect_model,
    one_or_more,
)
from agentic_test.evals.files.steps import (
    Assertion,
    Expecting,
    FileStep,
    HistoryMessage,
    Message,
    Name,
    SimulatedUserStep,
    Simulation,
    Texts,
    UserStep,
    any_key,
    text_or,
)
from agentic_test.evals.messages import ANSWER_KEYS, MESSAGE_KEYS
from agentic_test.tools.mock_schema import FileModel, Mock

MAX_REPEATS = 10

Mocks = dict[str, Mock]
M = TypeVar("M", bound=BaseModel)

if TYPE_CHECKING:
    TemplatedMessage = str | dict[str, Any]
    TemplatedMessages = list[TemplatedMessage]
else:
    TemplatedMessage = text_or(dict[str, Any])
    TemplatedMessages = one_or_more(TemplatedMessage, min_length=1)


def _step(value: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", value):
        raise ValueError(f'"{value}" is not a step. Steps count from 1, as in "2": "server_error".')
    return value


class BudgetKeys(FileModel):
    """Once an attempt has used this much, its agent is refused the next model call."""

    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    steps: Annotated[int, Field(ge=0)] | None = None
    tokens: Annotated[int, Field(ge=0)] | None = None
    seconds: Amount | None = None

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if all(limit is None for _, limit in self):
            raise ValueError('a "budget" needs "steps", "tokens" or "seconds".')
        return self


class Gated(FileModel):
    """The keys that a case has in both layouts."""

    repeats: Annotated[int, Field(ge=1, le=MAX_REPEATS)] = 1
    min_pass_rate: Annotated[float, Field(ge=0, le=1)] = 1
    advisory: bool = False
    node_mocks: Mocks = Field(default_factory=dict)
    real_tools: list[str] | None = Field(
        None, description="If it is given, only these tools may run without a mock."
    )
    vars: dict[str, Any] = Field(default_factory=dict)
    reference: Any = None
    tags: Texts = Field(default_factory=list)
    history: list[HistoryMessage] = Field(
        default_factory=list, description="The messages that the case starts from."
    )
    budget: BudgetKeys | None = None
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    faults: dict[Annotated[str, AfterValidator(_step)], Fault] = Field(
        default_factory=dict, description="The steps that go wrong, each with its fault."
    )
    fail_on: list[SilentHazard] = Field(
        default_factory=list, description="What the agent must not do after a fault."
    )
    safe_to_repeat: list[str] = Field(
        default_factory=list, description="Globs of the tools that may run twice after a fault."
    )
    finding: str | None = Field(None, description="A sweep's finding that the fault must not give.")

    @model_validator(mode="after")
    def _has_a_fault(self) -> Self:
        if self.fail_on and not self.faults:
            raise ValueError('"failOn" needs "faults". For a sweep, pass --fail-on.')
        if self.finding is not None:
            from agentic_test.branching.fault_runs import checked_finding  # Few files need it.

            try:
                checked_finding(self.finding, self.faults, self.fail_on)
            except SettingsError as error:
                raise ValueError(str(error)) from None
        return self


def checks_of(steps: Sequence[FileStep]) -> Iterator[Check]:
    """The checks under each `expect` in these steps, as they are written."""
    for step in steps:
        if isinstance(step, Expecting):
            yield from step.checks()


def _refuse_unplayable(steps: Sequence[FileStep], threshold: float | None, remedy: str) -> None:
    """Raise ValueError unless these steps can be played, and can fail."""
    if isinstance(steps[0], Message) and steps[0].is_answer:
        raise ValueError(
            'the first message cannot be "approve" or "resume", since the agent has not paused '
            "yet. Put the message that makes it pause before it."
        )
    weights = [*map(weight_of, checks_of(steps))]
    weights += (1 for step in steps if isinstance(step, Assertion))
    if any(weights):
        return
    if not any(isinstance(step, Simulation) for step in steps):
        if weights:
            raise ValueError("this test could not fail. It needs a check with a weight above 0.")
        raise ValueError(f"this test checks nothing. {remedy}")
    if threshold:
        raise ValueError('a "threshold" needs an assertion, or a check with a weight.')


class EvalSpec(Gated):
    """The steps of a scenario, and how often it must pass."""

    steps: list[FileStep]

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if not self.steps or not isinstance(self.steps[0], Message | Simulation):
            raise ValueError('"steps" must start with a step of the type "user".')
        _refuse_unplayable(self.steps, self.threshold, "Add an assertion to its steps.")
        return self


class Document(FileModel):
    """The keys that a file has in both layouts."""

    json_schema: str | None = Field(None, alias="$schema")
    agent: Text | None = None
    written_by: str | None = Field(None, description="What wrote it, if no person did.")
    covers: str | None = Field(None, description="The gap that `generate` wrote it for.")


class Scenario(Document):
    """A file with one scenario."""

    name: Name
    enabled: bool = True
    eval_spec: EvalSpec
    node_mocks: Mocks = Field(default_factory=dict)

    @model_validator(mode="after")
    def _each_mock_once(self) -> Self:
        if twice := self.node_mocks.keys() & self.eval_spec.node_mocks.keys():
            raise ValueError(f'"{min(twice)}" is mocked both in and beside "evalSpec". Keep one.')
        return self


class ShortTest(Gated):
    """Messages, a simulated user or both, and what is expected at the end."""

    name: Name
    enabled: bool = True
    message: str | Message | None = None
    messages: list[str | Message] | None = None
    simulated_user: Simulation | None = Field(None, description="It talks after any messages.")
    expect: BaseModel | None = None
    # `WrittenTest` puts the `expect` of the file's defaults here.
    defaults: Expecting | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_key_of_a_message(cls, written: Any) -> Any:
        for key in (*MESSAGE_KEYS, *ANSWER_KEYS):
            if isinstance(written, dict) and key in written:
                raise ValueError(f'"{key}" goes inside a message, as in message: {{{key}: ...}}.')
        return written

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.message and self.messages:
            raise ValueError('a test has "message" or "messages", and not both.')
        if not (self.message or self.messages or self.simulated_user):
            raise ValueError('a test needs "message", "messages" or "simulatedUser".')
        _refuse_unplayable(self.steps, self.threshold, 'Add an entry to "expect".')
        return self

    @property
    def steps(self) -> list[FileStep]:
        """The test as the steps of a scenario."""
        said = self.messages or filter(None, [self.message])
        messages = [Message.of(one) if isinstance(one, str) else one for one in said]
        own = Expecting.model_construct(expect=self.expect)
        rest: list[FileStep | None] = [self.simulated_user, own, self.defaults]
        return [*messages, *(step for step in rest if step is not None)]

    def checks(self) -> Iterator[Check]:
        """All its checks, as they are written."""
        return checks_of(self.steps)


class Templated(FileModel):
    """The keys of a case with a dataset. Those that may hold a cell are checked for each row."""

    dataset: Text | None = None
    repeats: int | str = 1
    min_pass_rate: float | str = 1
    advisory: bool | str = False
    node_mocks: dict[str, dict[str, Any]] = Field(default_factory=dict)
    real_tools: list[str] | str | None = None
    vars: dict[str, Any] = Field(default_factory=dict)
    reference: Any = None
    tags: Texts = Field(default_factory=list)
    history: list[dict[str, Any]] | str | None = None
    budget: dict[str, Any] | None = None
    threshold: float | str | None = None
    faults: dict[str, str] = Field(default_factory=dict)
    fail_on: list[str] = Field(default_factory=list)
    safe_to_repeat: list[str] = Field(default_factory=list)
    finding: str | None = None


class DatasetSpec(Templated):
    """The steps of a scenario that has a dataset."""

    steps: list[dict[str, Any]]


class DatasetScenario(Document):
    """One scenario for each row of a dataset. {{column}} in a text stands for the row's cell."""

    dataset: Text | None = None
    name: Name
    enabled: bool | str = True
    eval_spec: DatasetSpec
    node_mocks: dict[str, dict[str, Any]] = Field(default_factory=dict)

    model_config = ConfigDict(
        json_schema_extra={
            "anyOf": [
                {"required": ["dataset"]},
                {"properties": {"evalSpec": {"required": ["dataset"]}}},
            ]
        }
    )

    @model_validator(mode="after")
    def _has_one_dataset(self) -> Self:
        if (self.dataset is None) == (self.eval_spec.dataset is None):
            raise ValueError('name one "dataset", either in or beside "evalSpec".')
        return self


class DatasetTest(Templated):
    """One test for each row of a dataset. {{column}} in a text stands for the row's cell.

    Without a dataset, its `vars` are the only row.
    """

    name: Name | None = None
    enabled: bool | str = True
    # These are checked for each row, once the cells are in them.
    message: TemplatedMessage | None = None
    messages: TemplatedMessages | None = None
    simulated_user: dict[str, Any] | None = None
    expect: dict[str, Any] = Field(default_factory=dict)
    defaults: dict[str, dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if not (self.dataset or self.name):
            raise ValueError('a test needs a "dataset" or a "name".')
        return self


class ShortTests(Document):
    """A file with many short tests. Each is checked once the defaults have been applied to it."""

    defaults: dict[str, Any] = Field(default_factory=dict)
    tests: Annotated[list[dict[str, Any]], Field(min_length=1)]


def narrowed(model: type[M], **types: Any) -> type[M]:
    """The model with other types for some of its fields."""
    fields: dict[str, Any] = {
        name: (kind, model.model_fields[name]) for name, kind in types.items()
    }
    return create_model(model.__name__, __base__=model, __doc__=model.__doc__, **fields)


def _kind_of_step(step: Any) -> str:
    if isinstance(step, dict) and "type" not in step:
        if step.keys() == {"expect"}:
            return "(expect)"
        known = (*MESSAGE_KEYS, *ANSWER_KEYS)
        if any(get_close_matches(str(key), known, cutoff=0.8) for key in step):
            return "(message)"
    return "(typed)"


class Layouts(NamedTuple):
    """The models of a test, with a project's checks as the entries of each `expect`."""

    short_test: type[ShortTest]
    scenario: type[Scenario]


@cache
def layouts_for(checks: CheckTypes = BUILT_IN_CHECKS) -> Layouts:
    """The layouts in a project that has these checks."""
    expect = expect_model(checks)
    message, user = narrowed(Message, expect=expect), narrowed(UserStep, expect=expect)
    expecting = create_model(
        "ExpectStep", __base__=Expecting, __doc__=Expecting.__doc__, expect=expect
    )
    short_test = narrowed(
        ShortTest,
        message=text_or(message) | None,
        messages=one_or_more(text_or(message), min_length=1) | None,
        expect=expect,
        defaults=expecting,
    )
    typed: Any = user | SimulatedUserStep | Assertion
    kinds = {
        "(typed)": Annotated[typed, Field(discriminator="type")],
        "(message)": message,
        "(expect)": expecting,
    }
    either: Any = reduce(or_, (Annotated[kind, Tag(tag)] for tag, kind in kinds.items()))
    spec = narrowed(EvalSpec, steps=list[Annotated[either, Discriminator(_kind_of_step)]])
    return Layouts(short_test, narrowed(Scenario, eval_spec=spec))


class BareMocks(RootModel[Mocks]):
    """Mocks by the id of their node."""


class WrappedMocks(FileModel):
    """A mocks file that has its mocks under the key `mocks`."""

    json_schema: str | None = Field(None, alias="$schema")
    mocks: Mocks


def _allow_defaults(definitions: dict[str, Any]) -> None:
    """Change the schemas of merged tests into those of tests and defaults as they are written."""
    for name in ("ShortTest", "DatasetTest"):
        del definitions[name]["properties"]["defaults"]
    del definitions["Simulation"]["required"]
    definitions["Defaults"] = definitions["ShortTest"] | {
        "title": "Defaults",
        "description": "Keys for each test of the file. Its `expect` is added to the test's.",
        "required": [],
    }
    plain, test, templated = (
        {"$ref": f"#/$defs/{name}"} for name in ("Defaults", "ShortTest", "DatasetTest")
    )
    # Only where there are rows may {{column}} stand for a value of any type.
    has_rows = any_key("dataset", "vars")
    file = definitions["ShortTests"]
    file["properties"]["defaults"] = {"anyOf": [plain, templated]}
    file["if"] = {"required": ["defaults"], "properties": {"defaults": has_rows}}
    file["else"] = {
        "properties": {"tests": {"items": {"anyOf": [test, has_rows]}}},
        "anyOf": [
            {"properties": {"defaults": plain}},
            {"properties": {"tests": {"contains": has_rows}}},
        ],
    }


def json_schema(of: str = "eval", checks: CheckTypes = BUILT_IN_CHECKS) -> dict[str, Any]:
    """The JSON Schema of an eval file with these checks, or of a mocks file."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    if of != "eval":
        return dialect | TypeAdapter(WrappedMocks | BareMocks).json_schema()
    layouts = layouts_for(checks)
    test: Any = layouts.short_test | DatasetTest
    either: Any = layouts.scenario | DatasetScenario | narrowed(ShortTests, tests=list[test])
    schema = TypeAdapter(either).json_schema()
    _allow_defaults(schema["$defs"])
    return dialect | schema
