"""`Check`, the base class of all checks, and the checks that wrap another."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from agentic_test.errors import CassetteError, ModelError, SettingsError
from agentic_test.evals.agent_run import AgentRun, turn_number
from agentic_test.evals.checks.bans import Ban
from agentic_test.evals.checks.equality import LENIENT, BanEquality, Equality, parts_of
from agentic_test.evals.checks.evidence import (
    NoEvidence,
    last_turn_of,
    quoted,
)
from agentic_test.evals.checks.judgements import with_judgements
from agentic_test.evals.executor import blocking
from agentic_test.evals.judging.judge import UnreadableReplyError
from agentic_test.evals.results.verdicts import CheckResult, Evidence, Judgement
from agentic_test.trace.tool_calls import outside_the_agent

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, slots=True)
class Finding:
    """What a check found.

    `seen` says what happened, in words that fit whether or not the check holds, such as "it took 4
    steps". `score` is optional, from 0 to 10. So is `value`, from 0 to 1: the share of its weight
    that the check earns toward a case's threshold. `turn` is the turn that it is about, from 1,
    if that is not the last one.
    """

    holds: bool
    seen: str
    score: float | None = None
    value: float | None = None
    turn: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class JudgedFinding(Finding):
    """A finding with what a reviewer needs in order to check the judge."""

    judgement: Judgement | None = None
    unsupported: Sequence[str] = ()
    evidence: Sequence[Evidence] = ()


class Resolver(Protocol):
    """Finds what an eval file names. Without a name, it is the one in the settings."""

    def load(self, import_path: str) -> Any:
        """The object at an import path."""

    def judge(self, name: str | None) -> Any:
        """A judge."""

    def embedder(self, name: str | None) -> Any:
        """An embedder."""


class _YieldsToField:
    """A method that only instances have, so that a subclass may have a field with its name."""

    def __init__(self, method: Callable[[Any], "Check"]) -> None:
        self._method = method

    def __get__(self, check: object, owner: type) -> Callable[[], "Check"]:
        if check is None:
            raise AttributeError(self._method.__name__)
        return partial(self._method, check)


class Check(BaseModel):
    """Something that must hold of an agent's run.

    Subclass it with your arguments as pydantic fields, a `description` and an `examine` method.
    `~check` passes if the check could decide and did not hold.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        arbitrary_types_allowed=True,
        ignored_types=(_YieldsToField,),
    )

    # The check's name under `expect` in an eval file. Its value there is a mapping of its fields.
    key: ClassVar[str | None] = None
    # The field that a plain value there sets, as in `max_steps: 3`. A check need not name it if it
    # has only one field, or only one required field.
    shorthand: ClassVar[str | None] = None
    # Whether a list there gives one check for each item.
    repeats: ClassVar[bool] = False

    @property
    def description(self) -> str:
        """What is expected, as a statement such as "the answer contains ..."."""
        raise NotImplementedError

    def examine(self, run: AgentRun) -> Finding:
        """Decide whether the check holds. Raise NoEvidence if the run does not show it."""
        raise NotImplementedError

    def explain(self, finding: Finding) -> str:
        """The reason to report when the check does not hold."""
        return f"expected that {self.description}, but {finding.seen}"

    @property
    def reported_metric(self) -> str | None:
        """The name under which reports show the mean of its findings' `value`, if they have one."""
        return None

    def _libraries(self) -> Iterable[str]:
        """The libraries that `examine` imports on demand."""
        return ()

    def _bans(self) -> Iterable[Ban]:
        """The tools that it forbids."""
        return ()

    def _claim(self) -> tuple[object, bool]:
        """What is equal for checks that ask the same, and the answer that this one wants."""
        return self, True

    @property
    def _always_holds(self) -> bool:
        return False

    def _under_not(self) -> "Check":
        """The check as a negation examines it. It finds the same, but a ban looks harder."""
        return self

    def load_named(self, resolver: Resolver) -> "Check":
        """For a check in an eval file: the check to run, with whatever it names loaded."""
        return self

    def weighted(self, weight: float) -> "Check":
        """The check with this weight toward a case's threshold. With 0, it only reports."""
        return Weighted(check=self, weight=weight)

    @_YieldsToField
    def required(self) -> "Check":
        """The check as one that must pass, whatever the others earn toward a case's threshold."""
        return as_required(self)

    def in_last_turn(self) -> "Check":
        """The check on the latest turn alone: its reply, model calls, tools and time."""
        return InLastTurn(check=self)

    def __invert__(self) -> "Check":
        return Not(check=self)

    def result(self, run: AgentRun) -> CheckResult:
        """Examine the run. Any error fails the check, except a CassetteError, which is raised."""
        return with_judgements(lambda: self._result(run), turn_number(run))

    def _result(self, run: AgentRun) -> CheckResult:
        description, metric = type(self).__name__, None
        undecided: Any = "error"
        not_offered: list[str] = []
        try:
            description, metric = _description_of(self), self.reported_metric
            bans = list(self._bans())
            if bans and run.calls:
                not_offered = list({ban.name: None for ban in bans if not ban.is_offered(run)})
            finding = finding_of(self, run)
            reason = finding.seen if finding.holds else self.explain(finding)
            result = CheckResult(
                description=description,
                passed=finding.holds,
                reason=reason,
                score=finding.score,
                metric=metric,
                value=finding.value,
                turn=finding.turn,
                not_offered=not_offered,
            )
            if isinstance(finding, JudgedFinding):
                result.judgement, result.evidence = finding.judgement, list(finding.evidence)
                result.unsupported = list(finding.unsupported)
            return result
        except CassetteError:
            raise
        except NoEvidence as error:
            reason, undecided = f"cannot tell whether {description}: {error}", "no evidence"
        except ModelError as error:
            reason = f"cannot tell whether {description}: the judge failed: {error}"
            if isinstance(error, UnreadableReplyError):
                undecided = "unreadable verdict"
        except (Exception, SystemExit) as error:
            reason = f"cannot tell whether {description}: {type(error).__name__}: {error}"
        return CheckResult(
            description=description,
            passed=False,
            reason=reason,
            metric=metric,
            undecided=undecided,
            not_offered=not_offered,
        )


class Search(Check):
    """A check that looks for something. It is a ban if it passes when that is absent.

    A ban looks harder, since whatever it overlooks would be a pass.
    """

    _is_negated: bool = False
    _is_in_file: bool = False

    def _under_not(self) -> Self:
        copy = self.model_copy()
        copy._is_negated = not self._is_negated  # noqa: SLF001
        return copy

    def in_file(self) -> Self:
        """The check as an eval file means it."""
        copy = self.model_copy()
        copy._is_in_file = True  # noqa: SLF001
        return copy

    @property
    def _wants_none(self) -> bool:
        return False

    @property
    def _is_under_not(self) -> bool:
        # pydantic finds a private attribute only after an exception, which is slow.
        return bool((self.__pydantic_private__ or {})["_is_negated"])

    @property
    def _is_ban(self) -> bool:
        return self._wants_none != self._is_under_not

    def _tools_named(self) -> Iterable[Ban]:
        """The tools that it looks for."""
        return ()

    def _bans(self) -> Iterable[Ban]:
        if self._is_ban:
            return self._tools_named()
        return ()

    def _equality(self, run: AgentRun) -> Equality:
        """In Python, a check that is no ban is strict about values that are not from a cell."""
        if self._is_ban:
            return ban_equality(run)
        if self._is_in_file:
            return LENIENT
        return Equality(partial(_is_from_cell, run))


def _is_from_cell(run: AgentRun, wanted: Any) -> bool:
    cells = parts_of([run.reference, run.vars])
    return any(type(cell) is type(wanted) and cell == wanted for cell in cells)


def ban_equality(run: AgentRun) -> Equality:
    """How a forbidden value is compared."""
    return BanEquality(LENIENT.is_lenient, is_from_cell=partial(_is_from_cell, run))


def _is_ours(check: Check) -> bool:
    return type(check).__module__.startswith("agentic_test.")


def _description_of(check: Check) -> str:
    description: object = check.description
    if not isinstance(description, str):
        raise NoEvidence("its description must be a property that returns a string")
    return description


def finding_of(check: Check, run: AgentRun) -> Finding:
    """What `examine` returns, which in a user's check may be anything."""
    # A user's check may wait for anything. Ours say so themselves when they call out.
    with outside_the_agent(), nullcontext() if _is_ours(check) else blocking():
        finding: object = check.examine(run)
    if not isinstance(finding, Finding):
        kind = type(finding).__name__
        raise NoEvidence(f"{type(check).__name__}.examine must return a Finding, not a {kind}")
    holds: object = finding.holds
    if isinstance(holds, str) or callable(holds) or inspect.isawaitable(holds):  # Always true.
        raise NoEvidence(f"a Finding must hold True or False, not a {type(holds).__name__}")
    if finding.value is not None and not 0 <= finding.value <= 1:
        raise ValueError(f"a Finding's value is from 0 to 1, not {finding.value}")
    if isinstance(check, Search) and bool(holds) != check._is_under_not:  # noqa: SLF001
        for ban in check._bans():  # noqa: SLF001
            if why := ban.why_it_cannot_fail(run):
                raise NoEvidence(why)
    return finding if isinstance(holds, bool) else replace(finding, holds=bool(holds))


class Composite(Check):
    """A check made of others. What is asked of it about judges, bans and code goes to them."""

    @property
    def parts(self) -> Sequence[Check]:
        """The checks in it, as it examines them."""
        raise NotImplementedError

    def with_parts(self, change: Callable[[Check], Check]) -> Check:
        """The same check, made of the changed parts."""
        raise NotImplementedError

    @property
    def needs_reference(self) -> bool:
        """Whether a part compares with the case's reference."""
        return any(getattr(part, "needs_reference", False) for part in self.parts)

    def _bans(self) -> Iterable[Ban]:
        return [ban for part in self.parts for ban in part._bans()]  # noqa: SLF001

    def _under_not(self) -> Check:
        return self.with_parts(lambda part: part._under_not())  # noqa: SLF001

    def load_named(self, resolver: Resolver) -> Check:
        try:
            return self.with_parts(lambda part: part.load_named(resolver))
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise SettingsError(f"In the check {quoted(self.description)}: {cause}") from None


class Wrapper(Composite):
    """A check made of one other."""

    check: Check

    @property
    def parts(self) -> Sequence[Check]:
        return [self.check]

    def with_parts(self, change: Callable[[Check], Check]) -> Check:
        changed = change(self.check)
        copy = self.model_copy(update={"check": without_weight(changed)})
        if isinstance(changed, Weighted):  # A weight counts only on the outside.
            return changed.model_copy(update={"check": copy})
        return copy


class Not(Wrapper):
    """None of these checks holds."""

    key = "not"

    @property
    def description(self) -> str:
        return f"not ({self.check.description})"

    @property
    def parts(self) -> Sequence[Check]:
        return [self.check._under_not()]  # noqa: SLF001

    def _claim(self) -> tuple[object, bool]:
        claim, wanted = self.check._claim()  # noqa: SLF001
        return claim, not wanted

    def examine(self, run: AgentRun) -> Finding:
        finding = finding_of(self.parts[0], run)
        return replace(finding, holds=not finding.holds, score=None, value=None)

    def __invert__(self) -> Check:
        return self.check


class InLastTurn(Wrapper):
    """A check on the latest turn alone."""

    @property
    def description(self) -> str:
        return f"in the last turn, {self.check.description}"

    def examine(self, run: AgentRun) -> Finding:
        return finding_of(self.check, last_turn_of(run))

    def in_last_turn(self) -> Check:
        return self

    def __invert__(self) -> Check:
        return (~self.check).in_last_turn()

    def result(self, run: AgentRun) -> CheckResult:
        try:
            part = last_turn_of(run)
        except NoEvidence:
            return super().result(run)  # It says why.
        result = self.check.result(part)
        turn = f"in turn {turn_number(run) or 1}"
        result.description = f"{turn}, {result.description}"
        result.reason = f"{turn}: {result.reason}"
        return result


class Weighted(Wrapper):
    """A check with a weight other than 1, or one that is required. It is always outermost."""

    weight: Amount = 1
    is_required: bool = False

    @model_validator(mode="after")
    def _counts_if_required(self) -> Self:
        if self.is_required and not self.weight:
            raise ValueError("a check with the weight 0 only reports, so it cannot be required.")
        return self

    @property
    def description(self) -> str:
        return self.check.description

    def examine(self, run: AgentRun) -> Finding:
        return finding_of(self.check, run)

    def with_parts(self, change: Callable[[Check], Check]) -> Check:
        changed = change(self.check)
        if self.weight != 1 or not self.is_required:
            changed = changed.weighted(self.weight)
        return as_required(changed) if self.is_required else changed

    def weighted(self, weight: float) -> Check:
        return Weighted(check=self.check, weight=weight, is_required=self.is_required)

    def in_last_turn(self) -> Check:
        return self.with_parts(lambda check: check.in_last_turn())

    def __invert__(self) -> Check:
        return self.with_parts(lambda check: ~check)

    def result(self, run: AgentRun) -> CheckResult:
        counts = {"weight": self.weight, "required": self.is_required}
        return self.check.result(run).model_copy(update=counts)


def checks_in(check: Check) -> Iterator[Check]:
    """A check and all that it is made of, at any depth."""
    yield check
    if isinstance(check, Composite):
        for part in check.parts:
            yield from checks_in(part)


def is_ban(check: object) -> bool:
    """Whether a check, or a part of it, passes when something is absent."""
    if not isinstance(check, Check):
        return False
    return any(isinstance(one, Search) and one._is_ban for one in checks_in(check))  # noqa: SLF001


def runs_own_code(check: Check) -> bool:
    """Whether a check is a user's, or calls a user's function."""
    return any(
        not _is_ours(one) or any(callable(value) for _, value in one) for one in checks_in(check)
    )


def libraries_of(check: Check) -> Iterable[str]:
    """The libraries that a check will import on demand."""
    return [name for one in checks_in(check) for name in one._libraries()]  # noqa: SLF001


def weight_of(check: Check) -> float:
    """A check's weight."""
    return check.weight if isinstance(check, Weighted) else 1


def as_required(check: Check) -> Check:
    """`check.required()`, also for a check that has a field of that name."""
    return Weighted(check=without_weight(check), weight=weight_of(check), is_required=True)


def without_weight(check: Check) -> Check:
    """The check itself, if it has been given a weight."""
    return check.check if isinstance(check, Weighted) else check
