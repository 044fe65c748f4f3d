"""What a check is, and the evidence that checks share."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from agentic_test.errors import CassetteError, ModelError
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.results.records import CheckResult
from agentic_test.trace.model import ModelCall, observed_calls_of


class NoEvidence(Exception):
    """The check cannot tell. It fails, and so does its negation."""


@dataclass(frozen=True, slots=True)
class Finding:
    """`seen` says what happened, in words that fit whether or not the check holds."""

    holds: bool
    seen: str
    score: float | None = None


class Check(BaseModel):
    """`~check` passes where the check had its evidence and did not hold."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, arbitrary_types_allowed=True
    )

    # Its name under `expect`. There its value is its first field, or a mapping of its fields.
    key: ClassVar[str | None] = None
    # Whether a list there gives one check for each item.
    repeats: ClassVar[bool] = False

    @property
    def description(self) -> str:
        """What is expected, as a statement: "the answer contains ..."."""
        raise NotImplementedError

    def examine(self, run: AgentRun) -> Finding:
        raise NotImplementedError

    def explain(self, finding: Finding) -> str:
        return f"expected that {self.description}, but {finding.seen}"

    def __invert__(self) -> "Check":
        return Not(check=self)

    def result(self, run: AgentRun) -> CheckResult:
        """A CassetteError is no verdict on the agent, and is left to the caller."""
        description = self.description
        try:
            finding = self.examine(run)
        except CassetteError:
            raise
        except NoEvidence as error:
            reason = f"cannot tell whether {description}: {error}"
        except ModelError as error:
            reason = f"cannot tell whether {description}: the judge failed: {error}"
        except Exception as error:
            reason = f"cannot tell whether {description}: {type(error).__name__}: {error}"
        else:
            reason = finding.seen if finding.holds else self.explain(finding)
            return CheckResult(
                description=description, passed=finding.holds, reason=reason, score=finding.score
            )
        return CheckResult(description=description, passed=False, reason=reason)


class Not(Check):
    check: Check

    @property
    def description(self) -> str:
        return f"not ({self.check.description})"

    def examine(self, run: AgentRun) -> Finding:
        finding = self.check.examine(run)
        return Finding(not finding.holds, finding.seen)

    def __invert__(self) -> Check:
        return self.check


def quoted(value: Any, limit: int = 200) -> str:
    text = json.dumps(value, ensure_ascii=False, default=repr)
    # Cut between words: half of a secret would get past redaction.
    return text if len(text) <= limit else text[:limit].rpartition(" ")[0] + " ..."


def finished(run: AgentRun) -> None:
    if run.error:
        raise NoEvidence(f"the agent did not finish: {run.error}")
    if not run.turns:
        raise NoEvidence("the agent has not been spoken to")


def answer_of(run: AgentRun) -> str:
    finished(run)
    if run.answer is None:
        raise NoEvidence("the agent gave no answer")
    return run.answer


def all_calls(run: AgentRun) -> list[ModelCall]:
    """The model calls, if we can be sure that there were these and no others."""
    if any(observed.unreadable for observed in observed_calls_of(run.trace)):
        raise NoEvidence("a model's answer was in a format that no dialect reads")
    if not (calls := run.calls):
        raise NoEvidence("no model call was seen")
    return calls
