"""An eval case: what to say to the agent, and what must hold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from agentic_test.branching.faulted_tests import HAZARDS, SilentHazard
from agentic_test.evals.agents.simulated_user import SimulatedUser
from agentic_test.evals.budget import Budget
from agentic_test.evals.checks.check import Check, weight_of
from agentic_test.evals.judging.configured import configured_model
from agentic_test.evals.judging.models import LanguageModel
from agentic_test.evals.messages import Answer, EarlierMessage, Said, read_history, read_said
from agentic_test.tools.mock_schema import Mock
from agentic_test.tools.mocking import read_mocks

# A mapping is a message with files or an answer to a paused turn, with any checks of its own.
Step = str | Said | Mapping[str, Any] | SimulatedUser | Check
History = Sequence[EarlierMessage | Mapping[str, str]]


class CaseOptions(TypedDict, total=False):
    """The keyword arguments that every constructor of `EvalCase` takes."""

    repeats: int | None
    min_pass_rate: float
    advisory: bool
    enabled: bool
    mocks: Mapping[str, Any]
    strict_mocks: bool
    vars: Mapping[str, Any]
    reference: Any
    tags: Sequence[str]
    threshold: float | None
    faults: Mapping[int, str]
    fail_on: Sequence[SilentHazard]
    safe_to_repeat: Sequence[str]
    finding: str | None
    history: History
    budget: Budget | None


@dataclass(frozen=True, eq=False)
class EvalCase:
    """One test of an agent.

    Its steps run in order. A text is sent to the agent, and a check examines the conversation so
    far. An agent with a `vars` parameter gets `vars`, and `reference` is the expected answer. With
    a `threshold`, an attempt passes if its checks earn that share of their weights. `faults`, such
    as `{2: "server_error"}`, make those steps of its take go wrong. It then also fails for the
    outcomes in `fail_on`, apart from the repeats of the tools in `safe_to_repeat`. With a
    `finding`, it fails while a sweep would have that one, and its agent may give up.

    A message may be `{"text": ..., "images": [PATH], "files": [PATH]}`. A paused turn is answered
    with `{"approve": BOOL}` or `{"resume": VALUE}`. Each may have `"expect": [checks]`, which see
    only that turn. The conversation starts from `history`, a list of `{"role", "content"}`. Each
    limit of `budget` replaces the run's.
    """

    name: str
    steps: Sequence[Step]
    repeats: int | None = None
    min_pass_rate: float = 1.0
    advisory: bool = False
    enabled: bool = True
    mocks: Mapping[str, Mock] = field(default_factory=dict)
    strict_mocks: bool = False
    file: str | None = None
    vars: Mapping[str, Any] = field(default_factory=dict)
    reference: Any = None
    tags: Sequence[str] = ()
    threshold: float | None = None
    # Its row in a dataset, if it is from one.
    row: int | None = None
    # If it is set, only these tools may run without a mock.
    real_tools: Sequence[str] | None = None
    # How often each mock that holds a cell of its row must be called.
    needed_calls: Mapping[str, int] = field(default_factory=dict)
    faults: Mapping[int, str] = field(default_factory=dict)
    fail_on: Sequence[SilentHazard] = ()
    safe_to_repeat: Sequence[str] = ()
    finding: str | None = None
    history: History = ()
    budget: Budget | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError("A case needs a name: it names the case's takes.")
        steps = [read for step in self.steps for read in self._read_step(step)]
        object.__setattr__(self, "steps", tuple(steps))
        try:
            object.__setattr__(self, "history", read_history(self.history))
        except ValueError as error:
            raise ValueError(f'The history of the case "{self.name}" {error}') from None
        if not isinstance(self.budget, Budget | None):
            raise TypeError(f'The budget of the case "{self.name}" must be a Budget(...).')
        if not self.steps or isinstance(self.steps[0], Check | Answer):
            raise ValueError(f'The case "{self.name}" must start with a message.')
        if all(isinstance(step, str | Said) for step in self.steps):
            raise ValueError(f'The case "{self.name}" checks nothing. Add EvalCheck.succeeded().')
        weights = [weight_of(step) for step in self.steps if isinstance(step, Check)]
        if not (any(weights) or any(isinstance(step, SimulatedUser) for step in self.steps)):
            raise ValueError(f'The case "{self.name}" has no check with a weight above 0.')
        if not 0 <= self.min_pass_rate <= 1 or (self.repeats is not None and self.repeats < 1):
            raise ValueError("min_pass_rate is from 0 to 1, and repeats is at least 1.")
        if self.threshold is not None:
            if not 0 < self.threshold <= 1:
                raise ValueError(f"A threshold is above 0 and at most 1, not {self.threshold}.")
            if not any(weights):
                raise ValueError(
                    f'The case "{self.name}" has a threshold, and no check with a weight.'
                )
        tags = [self.tags] if isinstance(self.tags, str) else self.tags
        object.__setattr__(self, "tags", tuple(dict.fromkeys(tags)))
        object.__setattr__(self, "mocks", read_mocks(self.mocks))
        if self.fail_on and not (self.faults and set(self.fail_on) <= set(HAZARDS)):
            raise ValueError(f"fail_on needs faults, and is a list of {', '.join(HAZARDS)}.")
        if isinstance(self.safe_to_repeat, str):
            object.__setattr__(self, "safe_to_repeat", (self.safe_to_repeat,))
        if self.finding is not None:
            from agentic_test.branching.fault_runs import checked_finding

            checked_finding(self.finding, self.faults, self.fail_on)
        if self.faults:
            # Not at the top: most runs have no fault.
            from agentic_test.branching.faults import checked_faults

            object.__setattr__(self, "faults", checked_faults(self.faults))

    def _read_step(self, step: object) -> list[Step]:
        """The step, or for a mapping what it says and then its checks."""
        if isinstance(step, str | Said | SimulatedUser | Check):
            return [step]
        if not isinstance(step, Mapping):
            raise TypeError(
                f'The case "{self.name}" holds {step!r}, which is neither text nor a check.'
            )
        try:
            said = read_said({key: step[key] for key in step if key != "expect"}, Path())
        except ValueError as error:
            raise ValueError(f'In a message of the case "{self.name}": {error}') from None
        return [said, *(check.in_last_turn() for check in only_checks(step.get("expect", ())))]

    @classmethod
    def text(
        cls,
        name: str,
        prompt: str | Said | Mapping[str, Any],
        checks: Iterable[Check],
        **options: Unpack[CaseOptions],
    ) -> Self:
        """A case with one message, followed by checks."""
        return cls(name, (prompt, *only_checks(checks)), **options)

    @classmethod
    def conversation(
        cls,
        name: str,
        messages: Iterable[Step],
        checks: Iterable[Check] = (),
        **options: Unpack[CaseOptions],
    ) -> Self:
        """A case with several messages in one conversation. Checks may also come between them."""
        said = [messages] if isinstance(messages, str | Mapping) else messages
        return cls(name, (*said, *only_checks(checks)), **options)

    @classmethod
    def simulated(
        cls,
        name: str | None = None,
        *,
        goal: str,
        persona: str = "",
        max_turns: int = 5,
        model: Any = None,
        reaches_goal: bool = True,
        approve: bool | None = None,
        checks: Iterable[Check] = (),
        **options: Unpack[CaseOptions],
    ) -> Self:
        """A model plays the user. The case fails if the turns run out before the goal is met.

        `model` is a Judge, "provider:model" or a function (system, user) -> text. The default is
        the setting `model`, or else `judge`. With `reaches_goal=False`, the case fails if the goal
        is met. Each paused turn is answered with `approve`, and without that fails the case.
        """
        if max_turns < 1 or not goal.strip():
            raise ValueError("A simulated user needs a goal and at least one turn.")
        if not isinstance(model := model or configured_model(), LanguageModel):
            model = LanguageModel(model)
        user = SimulatedUser(model, goal, persona, max_turns, reaches_goal, approve)
        return cls(name or goal, (user, *only_checks(checks)), **options)


def only_checks(checks: Iterable[Check]) -> list[Check]:
    """The checks as a list. Raises TypeError if one is something else."""
    listed = [checks] if isinstance(checks, Check) else list(checks)
    if wrong := [check for check in listed if not isinstance(check, Check)]:
        raise TypeError(f"{wrong[0]!r} is not a check. Make one by calling a method of EvalCheck.")
    return listed
