"""`AnyOf` and `AllOf`, in a logic with three values: holds, does not hold, and no evidence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.check import (
    Check,
    Composite,
    Finding,
    JudgedFinding,
    Not,
    Weighted,
    finding_of,
)
from agentic_test.evals.checks.evidence import NoEvidence

MAX_NESTING = 5
TOO_DEEP = f"any_of and not nest at most {MAX_NESTING} deep."


def combined(questions: Iterable[tuple[str, Callable[[], Finding]]], *, needs_all: bool) -> Finding:
    """The finding for all or any of some labelled questions. It asks no more than it must.

    A question without evidence matters only if no other decides. Any other error is raised.
    """
    findings, unknown = [], []
    for label, ask in questions:
        try:
            finding = ask()
        except NoEvidence as error:
            unknown.append(f"{label} {error}")
            continue
        findings.append(replace(finding, seen=f"{label} {finding.seen}", value=None))
        if finding.holds != needs_all:
            return findings[-1]
    if unknown:
        raise NoEvidence("; ".join(unknown))
    # The first judgement stands for all. The result has the others too, see `note_judged`.
    judged = (finding for finding in findings if isinstance(finding, JudgedFinding))
    seen = "; ".join(finding.seen for finding in findings)
    turns = [finding.turn for finding in findings if finding.turn]
    turn = max(turns) if len(turns) == len(findings) else None
    return replace(next(judged, Finding(needs_all, seen)), seen=seen, score=None, turn=turn)


class _Group(Composite):
    checks: Annotated[list[Check], Field(min_length=1)]
    needs_all: ClassVar[bool]

    @model_validator(mode="after")
    def _depends_on_the_run(self) -> Self:
        if any(isinstance(check, Weighted) for check in self.checks):
            raise ValueError(
                "a check inside any_of cannot have a weight or be required. Say that of the whole."
            )
        if _nesting(self) > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        claims = [check._claim() for check in self.checks]  # noqa: SLF001
        has_opposites = any(x != y and a == b for (a, x), (b, y) in combinations(claims, 2))
        always = any(check._always_holds for check in self.checks)  # noqa: SLF001
        if has_opposites or (always and not self.needs_all):
            raise ValueError(
                f"{'no' if self.needs_all else 'every'} run fits this, so it tests nothing: "
                f"{self.description}."
            )
        return self

    @property
    def description(self) -> str:
        listed = (f"({number}) {check.description}" for number, check in enumerate(self.checks, 1))
        return f"{'all' if self.needs_all else 'any'} of [{', '.join(listed)}]"

    @property
    def parts(self) -> Sequence[Check]:
        return self.checks

    def with_parts(self, change: Callable[[Check], Check]) -> Check:
        return type(self)(checks=list(map(change, self.checks)))

    def _under_not(self) -> Check:
        checks = [check._under_not() for check in self.checks]  # noqa: SLF001
        return self.model_copy(update={"checks": checks})  # It need not be validated again.

    def examine(self, run: AgentRun) -> Finding:
        asks = (partial(finding_of, check, run) for check in self.checks)
        labelled = ((f"({number})", ask) for number, ask in enumerate(asks, 1))
        return combined(labelled, needs_all=self.needs_all)


class AnyOf(_Group):
    """At least one of these holds. Each is written like `expect`, and needs all of its checks."""

    key = "any_of"
    needs_all = False


class AllOf(_Group):
    """One alternative of an `AnyOf` that has several checks."""

    needs_all = True


def all_of(checks: Sequence[Check]) -> Check:
    """One check that holds if all of these do."""
    return checks[0] if len(checks) == 1 else AllOf(checks=list(checks))


def _nesting(check: Check) -> int:
    if not isinstance(check, Composite):
        return 0
    return isinstance(check, AnyOf | Not) + max(map(_nesting, check.parts))
