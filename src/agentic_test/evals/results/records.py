"""The results of an attempt and a case. Runs are also saved in this form."""

import json
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field, computed_field, model_validator

from agentic_test.evals.results import statistics
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.verdicts import (
    CheckResult,
    Placed,
    by_turn,
    credit_of,
    is_unmet_requirement,
)
from agentic_test.text import figure, first_few
from agentic_test.trace.model import Trace

ErrorKind = Literal[
    "outage", "unreadable verdict", "cost limit", "blocked host", "refused call", "impossible fault"
]
_Outcome = Literal["passed", "failed", "error", "stale"]
_SHOWN_IMAGES = tuple(f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp", "avif", "bmp"))


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


class NodeRecord(Record):
    """One run of a tool or another node, redacted. `execution` is None if we could not watch it."""

    id: str
    type: str
    input: Any = None
    output: Any = None
    status: str
    error: str | None = None
    duration_ms: float | None = None
    mocked: bool = False
    execution: Literal["ran", "mocked", "replayed", "not run"] | None = None


class StepRecord(Record):
    """One answer of a model, redacted.

    `prompt` is an index into the attempt's `system_prompts`, and `nodes` into the turn's.
    `task` is what a sub-agent was asked, and `provider_tools` are those that the provider ran.
    """

    model: str = ""
    text: str = ""
    prompt: int | None = None
    sub_agent: bool = False
    task: str = ""
    nodes: list[int] = Field(default_factory=list)
    provider_tools: list[NodeRecord] = Field(default_factory=list)


class AttachmentRecord(Record):
    """An image or another file of a message. Only an image that a page can show has `data`."""

    name: str
    media_type: str
    size: int
    digest: str = Field(pattern=r"^[0-9a-f]{16}$")
    data: bytes | None = Field(default=None, exclude=True, repr=False)

    @property
    def can_be_shown(self) -> bool:
        """Whether it is an image that holds no text or script, unlike SVG, and browsers know it."""
        return self.media_type in _SHOWN_IMAGES


class EarlierRecord(Record):
    """A message of a case's history, redacted."""

    role: Literal["user", "assistant"]
    content: str


class TurnRecord(Record):
    """One message and its reply, redacted. `status` is "error" if the agent did not finish.

    `message` has the names of any files, or is an answer such as "(approved)". `waits_for` has
    what a paused turn asks a person.
    """

    message: str
    attachments: list[AttachmentRecord] = Field(default_factory=list)
    reply: str | None
    status: str
    waits_for: list[Any] = Field(default_factory=list)
    nodes: list[NodeRecord] = Field(default_factory=list)
    steps: list[StepRecord] = Field(default_factory=list)

    @property
    def waiting_text(self) -> str:
        """What it waits for as a line of text, which is empty unless it is paused."""
        asked = ", ".join(json.dumps(one, ensure_ascii=False) for one in self.waits_for)
        return asked and f"waits for: {asked}"


class DifferenceRecord(Record):
    """A place where a request differs from its recording: redacted, compared, then shortened.

    `parts` is the text in order, where a "gap" stands for unchanged text that is left out. `digest`
    identifies the edits. A saved run holds long parts only once for each digest.
    """

    path: str
    digest: str
    parts: list[tuple[Literal["same", "removed", "added", "gap"], str]] = Field(
        default_factory=list
    )


class Trial(Record):
    """One attempt at one case.

    `outcome` is "error" if it has no result for the reason in `error_kind`, and "stale" if its take
    no longer matches. `trace` is set only in the process that ran it.
    """

    attempt: int
    outcome: _Outcome
    source: Literal["live", "replayed", "mixed"]
    thread_id: str
    error: str | None = None
    error_kind: ErrorKind | None = None
    # Why the take is stale, in a few words that attempts with the same problem share.
    cause: str | None = None
    differences: list[DifferenceRecord] = Field(default_factory=list)
    # True if a stale take was allowed to answer, and all else passed.
    stale_allowed: bool = False
    # True if a stale take was allowed to answer, and the attempt then failed. `error` says how.
    stale_failed: bool = False
    # True if an outage kept its take from being saved, and no earlier one can replay.
    take_lost: bool = False
    # What the agent raised, as its class and message, and where.
    exception: str | None = None
    traceback: str | None = None
    duration_ms: float = 0
    # The agent's own time. Both are those of the recording if its take has them.
    latency_ms: float | None = None
    threshold: float | None = None
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    # The agent's cost, and that of all calls with the judge's and the simulated user's.
    cost: float | None = None
    total_cost: float | None = None
    checks: list[CheckResult] = Field(default_factory=list)
    history: list[EarlierRecord] = Field(default_factory=list)
    turns: list[TurnRecord] = Field(default_factory=list)
    system_prompts: list[str] = Field(default_factory=list)
    tools_offered: list[str] = Field(default_factory=list)
    unused_mocks: list[str] = Field(default_factory=list)
    trace: Trace | None = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="after")
    def _fill_error_kind(self) -> Self:
        """Unless a kind is given, as none is in a run of an earlier release, the checks tell."""
        if self.outcome == "error" and self.error_kind is None:
            self.error_kind = "outage"
            if any(check.undecided == "unreadable verdict" for check in self.checks):
                self.error_kind = "unreadable verdict"
        return self

    @model_validator(mode="after")
    def _check_indexes(self) -> Self:
        for turn in self.turns:
            for step in turn.steps:
                has_prompt = step.prompt is None or 0 <= step.prompt < len(self.system_prompts)
                if not (has_prompt and all(0 <= n < len(turn.nodes) for n in step.nodes)):
                    raise ValueError("a step refers to a prompt or a node that is not there")
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether the agent finished, and every check passed or the threshold was met."""
        return self.outcome == "passed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float | None:
        """The mean of its checks' scores, if any has one."""
        return mean(check.score for check in self.verdicts)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def credit(self) -> float | None:
        """The share of their weights that its checks earned."""
        return credit_of(self.verdicts)

    @property
    def has_result(self) -> bool:
        """Whether it passed or failed. Only then does it count in a rate or a mean."""
        return self.outcome in ("passed", "failed")

    @property
    def metrics(self) -> dict[str, float | None]:
        """The value of each metric, or None if it had no evidence."""
        names = dict.fromkeys(check.metric for check in self.checks if check.metric)
        return {name: mean(c.value for c in self.checks if c.metric == name) for name in names}

    @property
    def attachments(self) -> list[AttachmentRecord]:
        """The images and files of all its messages."""
        return [attached for turn in self.turns for attached in turn.attachments]

    @property
    def explanation(self) -> list[str]:
        """Its `reasons`, followed by the names of any files that it was given."""
        names = list(dict.fromkeys(attached.name for attached in self.attachments))
        if names and self.reasons:
            return [*self.reasons, f"attached: {first_few(names)}"]
        return self.reasons

    @property
    def tokens(self) -> int:
        """The agent's tokens, sent and received."""
        return self.input_tokens + self.output_tokens

    @property
    def verdicts(self) -> list[CheckResult]:
        """Its checks, unless it is stale. A run of an earlier release has them even then."""
        return [] if self.outcome == "stale" else self.checks

    @property
    def verdicts_by_turn(self) -> dict[int | None, list[Placed]]:
        """What stands beside each reply, by its turn. What has no known turn is under None."""
        return by_turn(self.verdicts, len(self.turns))

    @property
    def reasons(self) -> list[str]:
        """Why it did not pass: its error if it has one, or else each failed check's reason."""
        return [reason for reason, _ in self.reasons_with_checks]

    @property
    def reasons_with_checks(self) -> list[tuple[str, CheckResult | None]]:
        """Its `reasons`, each with the check that gave it, if one did."""
        if self.error:
            return [(text, None) for text in (self.error, self.traceback) if text]
        if self.passed:
            return []
        failed: list[tuple[str, CheckResult | None]] = []
        for check in self.checks:
            if is_unmet_requirement(check):
                verdict = "could not decide" if check.undecided else "failed"
                failed.append((f"a required check {verdict}: {check.reason}", check))
            elif check.weight and not check.passed:
                failed.append((check.reason, check))
        if self.threshold is None or (self.credit or 0) >= self.threshold:
            return failed
        return [
            (f"credit {figure(self.credit or 0)} < threshold {self.threshold:g}", None),
            *failed,
        ]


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
    tags: list[str] = Field(default_factory=list)
    # Its row in a dataset, and the model or variant that it ran under.
    row: int | None = None
    variant: str | None = None
    notes: list[str] = Field(default_factory=list)
    attempts: list[Trial] = Field(default_factory=list)

    @property
    def title(self) -> str:
        """Its file, its name and any variant, which identify it across runs."""
        return with_variant(base_title(self), self)

    @property
    def decided(self) -> list[Trial]:
        """The attempts that say something about the agent, unlike a stale take or an outage."""
        return [attempt for attempt in self.attempts if attempt.has_result]

    @property
    def errors(self) -> list[Trial]:
        """The attempts that have no result, apart from the stale ones."""
        return [attempt for attempt in self.attempts if attempt.outcome == "error"]

    def metric_values(self) -> dict[str, list[float | None]]:
        """Each metric's value in each attempt that measured it."""
        values: dict[str, list[float | None]] = {}
        for attempt in self.attempts:
            for name, value in attempt.metrics.items():
                values.setdefault(name, []).append(value if attempt.has_result else None)
        return values

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric that has a value."""
        means = ((name, mean(values)) for name, values in self.metric_values().items())
        return {name: value for name, value in means if value is not None}

    @property
    def passes(self) -> int:
        """How many attempts passed."""
        return self._count("passed")

    @property
    def stale(self) -> list[Trial]:
        """The attempts whose take is stale or missing."""
        return [attempt for attempt in self.attempts if attempt.outcome == "stale"]

    @property
    def finished(self) -> bool:
        """Whether all planned attempts have run."""
        return len(self.attempts) >= self.repeats

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pass_rate(self) -> float | None:
        """The share that passed of the attempts with a result, or None if there is none."""
        if decided := self.decided:
            return self.passes / len(decided)
        return None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether all attempts ran and have a result, and enough of them passed."""
        passes = self.passes
        if passes == len(self.attempts):  # Reports ask this many times of every case.
            return passes > 0 and self.finished and self.min_pass_rate <= 1
        return self._is_enough(passes) and not self.stale

    @property
    def excused(self) -> bool:
        """Whether it would have passed, but for stale takes that were allowed to answer."""
        stale = self.stale
        allowed = bool(stale) and all(attempt.stale_allowed for attempt in stale)
        return allowed and self._is_enough(self.passes + len(stale))

    @property
    def is_open(self) -> bool:
        """Whether attempts that have not run could still make it pass."""
        left = self.repeats - len(self.attempts)
        return left > 0 and not (self.stale or self.errors or self.has_failed)

    @property
    def has_failed(self) -> bool:
        """Whether too many attempts have failed, even if all the others were to pass."""
        if not (failures := self._count("failed")):
            return False
        total = max(self.repeats, len(self.attempts))
        return not self._meets_rate(total - failures, total)

    @property
    def passes_needed(self) -> int:
        """How many of its planned attempts must pass."""
        enough = (n for n in range(self.repeats) if self._meets_rate(n, self.repeats))
        return next(enough, self.repeats)

    def _count(self, outcome: _Outcome) -> int:
        return [attempt.outcome for attempt in self.attempts].count(outcome)

    def _meets_rate(self, passes: int, total: int) -> bool:
        # Rounded half up, so that 2 of 3 meets 0.67. A rate of 1 still means every attempt.
        rounded = min((200 * passes + total) // (2 * total), 99) / 100
        return max(rounded, passes / total) >= self.min_pass_rate

    def _is_enough(self, passes: int) -> bool:
        is_whole = bool(self.attempts) and self.finished and not self.errors
        return is_whole and self._meets_rate(passes, len(self.attempts))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float | None:
        """The mean score of its attempts with a result, if any has one."""
        return mean(attempt.score for attempt in self.decided)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def duration_ms(self) -> float:
        """The time of all attempts together."""
        return sum(attempt.duration_ms for attempt in self.attempts)

    @property
    def worst(self) -> Trial | None:
        """The first attempt of the kind that keeps it from passing. An allowed one comes last."""
        order = ["stale", "error", "failed"]
        if self.has_failed:
            order = ["stale", "failed", "error"]
        unpassed = (attempt for attempt in self.attempts if not attempt.passed)
        return min(unpassed, key=lambda t: (t.stale_allowed, order.index(t.outcome)), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reason(self) -> str | None:
        """Why the case did not pass, or None if it did."""
        if self.passed:
            return None
        if self.worst:
            return "\n".join(self.worst.explanation)
        if self.repeats:
            return f"only {len(self.attempts)} of {self.repeats} attempts finished"
        return None

    def pass_at(self, k: int) -> float:
        """pass@k: the chance that at least one of k attempts passes."""
        return statistics.pass_at(self.passes, len(self.decided), k)

    def pass_hat(self, k: int) -> float:
        """pass^k: the chance that all of k attempts pass."""
        return statistics.pass_hat(self.passes, len(self.decided), k)

    @property
    def check_rates(self) -> list[tuple[str, float]]:
        """Each check in order, with the share of the attempts with a result in which it passed."""
        decided = self.decided
        checks = max((attempt.checks for attempt in decided), key=len, default=[])
        passes = Counter(n for t in decided for n, c in enumerate(t.checks) if c.passed)
        return [(c.description, passes[n] / len(decided)) for n, c in enumerate(checks)]


def base_title(case: CaseResult) -> str:
    """A case's file and name, which are the same under every variant."""
    return f"{case.file} › {case.name}" if case.file else case.name


def with_variant(name: str, case: CaseResult) -> str:
    """A name for a case, followed by the case's variant if it has one."""
    return name if case.variant is None else f"{name} [{case.variant}]"


def split_by_variant(cases: Iterable[CaseResult]) -> dict[str | None, list[CaseResult]]:
    """The cases of each model or variant. Those of a run that has none are under None."""
    groups: dict[str | None, list[CaseResult]] = {}
    for case in cases:
        groups.setdefault(case.variant, []).append(case)
    return groups
