"""The results of a check, a trial and a case. Runs are also saved in this form."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field
from pydantic.alias_generators import to_camel

from agentic_test.evals.results import statistics
from agentic_test.trace.model import Trace


class Record(BaseModel):
    """A result whose JSON has camelCase keys."""

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, arbitrary_types_allowed=True
    )


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


class CheckResult(Record):
    """The result of one check in one trial. `reason` says what was seen."""

    description: str
    passed: bool
    reason: str
    score: float | None = None


class NodeRecord(Record):
    """One run of a tool or another node, redacted."""

    id: str
    type: str
    input: Any = None
    output: Any = None
    status: str
    error: str | None = None
    duration_ms: float | None = None
    mocked: bool = False


class TurnRecord(Record):
    """One message and its reply, redacted. `status` is "error" if the agent did not finish."""

    message: str
    reply: str | None
    status: str
    nodes: list[NodeRecord] = Field(default_factory=list)


class Trial(Record):
    """One attempt at one case.

    `outcome` is "error" if a provider's outage spoiled it, and "stale" if its take no longer
    matches. `trace` is set only in the process that ran the trial.
    """

    attempt: int
    outcome: Literal["passed", "failed", "error", "stale"]
    source: Literal["live", "replayed", "mixed"]
    thread_id: str
    error: str | None = None
    # Why the take is stale, in a few words that trials with the same problem share.
    cause: str | None = None
    # Where the agent raised, if it did.
    traceback: str | None = None
    duration_ms: float = 0
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    checks: list[CheckResult] = Field(default_factory=list)
    turns: list[TurnRecord] = Field(default_factory=list)
    tools_offered: list[str] = Field(default_factory=list)
    trace: Trace | None = Field(default=None, exclude=True, repr=False)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether the agent finished and every check passed."""
        return self.outcome == "passed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float | None:
        """The mean of its checks' scores, if any has one."""
        return mean(check.score for check in self.checks)

    @property
    def tokens(self) -> int:
        """The agent's tokens, sent and received."""
        return self.input_tokens + self.output_tokens

    @property
    def reasons(self) -> list[str]:
        """Why it did not pass: its error if it has one, or else each failed check's reason."""
        if self.error:
            return [self.error, self.traceback] if self.traceback else [self.error]
        return [check.reason for check in self.checks if not check.passed]


class CaseResult(Record):
    """The attempts at one case. `repeats` is how many were planned, or 0 if it is not enabled."""

    name: str
    file: str | None = None
    agent: str | None = None
    # True if the file holds only this case. Reports then show just the file's name.
    whole_file: bool = False
    advisory: bool = False
    repeats: int = 1
    min_pass_rate: float = 1
    notes: list[str] = Field(default_factory=list)
    attempts: list[Trial] = Field(default_factory=list)

    @property
    def title(self) -> str:
        """Its file and its name, which identify it across runs."""
        return f"{self.file} › {self.name}" if self.file else self.name

    @property
    def label(self) -> str:
        """Its title, or just its file if that holds no other case."""
        return self.file if self.file and self.whole_file else self.title

    @property
    def passes(self) -> int:
        """How many attempts passed."""
        return sum(trial.passed for trial in self.attempts)

    @property
    def stale(self) -> list[Trial]:
        """The attempts whose take is stale or missing."""
        return [trial for trial in self.attempts if trial.outcome == "stale"]

    @property
    def finished(self) -> bool:
        """Whether all planned attempts have run."""
        return len(self.attempts) >= self.repeats

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pass_rate(self) -> float:
        """The share of attempts that passed."""
        return self.passes / len(self.attempts) if self.attempts else 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether all attempts ran, none is stale, and enough of them passed."""
        # Rounded half up, so that 2 of 3 meets 0.67. A rate of 1 still means every attempt.
        total = len(self.attempts) or 1
        rounded = min((200 * self.passes + total) // (2 * total), 99) / 100
        enough = max(rounded, self.pass_rate) >= self.min_pass_rate
        return bool(self.attempts) and self.finished and enough and not self.stale

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float | None:
        """The mean of its attempts' scores, if any has one."""
        return mean(trial.score for trial in self.attempts)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def duration_ms(self) -> float:
        """The time of all attempts together."""
        return sum(trial.duration_ms for trial in self.attempts)

    @property
    def worst(self) -> Trial | None:
        """The first stale attempt, or else the first that failed."""
        return next(iter(self.stale or [t for t in self.attempts if not t.passed]), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reason(self) -> str | None:
        """Why the case did not pass, or None if it did."""
        if self.passed:
            return None
        if self.worst:
            return "\n".join(self.worst.reasons)
        return (
            f"only {len(self.attempts)} of {self.repeats} attempts finished"
            if self.repeats
            else None
        )

    def pass_at(self, k: int) -> float:
        """pass@k: the chance that at least one of k attempts passes."""
        return statistics.pass_at(self.passes, len(self.attempts), k)

    def pass_hat(self, k: int) -> float:
        """pass^k: the chance that all of k attempts pass."""
        return statistics.pass_hat(self.passes, len(self.attempts), k)

    @property
    def check_rates(self) -> list[tuple[str, float]]:
        """Each check in order, with the share of attempts in which it passed."""
        checks = max((trial.checks for trial in self.attempts), key=len, default=[])
        passes = [
            sum(n < len(trial.checks) and trial.checks[n].passed for trial in self.attempts)
            for n in range(len(checks))
        ]
        return [
            (c.description, p / len(self.attempts)) for c, p in zip(checks, passes, strict=True)
        ]
