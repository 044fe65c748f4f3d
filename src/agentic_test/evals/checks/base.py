"""`Check`, the base class of all checks, and the evidence that they share."""

import inspect
import json
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from agentic_test.cassette.redaction.messages import safe_to_show
from agentic_test.errors import CassetteError, ModelError
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.results.records import CheckResult
from agentic_test.trace.model import ModelCall


class NoEvidence(Exception):
    """Raise it from `examine` if the check cannot decide. The check fails, and so does `~check`."""


@dataclass(frozen=True, slots=True)
class Finding:
    """What a check found.

    `seen` says what happened, in words that fit whether or not the check holds, such as "it took 4
    steps". `score` is optional, from 0 to 10.
    """

    holds: bool
    seen: str
    score: float | None = None


class Check(BaseModel):
    """Something that must hold of an agent's run.

    Subclass it with your arguments as pydantic fields, a `description` and an `examine` method.
    `~check` passes if the check could decide and did not hold.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, arbitrary_types_allowed=True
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

    def __invert__(self) -> "Check":
        return Not(check=self)

    def result(self, run: AgentRun) -> CheckResult:
        """Examine the run. Any error fails the check, except a CassetteError, which is raised."""
        description = type(self).__name__
        try:
            description = _description_of(self)
            finding = _finding_of(self, run)
            reason = finding.seen if finding.holds else self.explain(finding)
            return CheckResult(
                description=description, passed=finding.holds, reason=reason, score=finding.score
            )
        except CassetteError:
            raise
        except NoEvidence as error:
            reason = f"cannot tell whether {description}: {error}"
        except ModelError as error:
            reason = f"cannot tell whether {description}: the judge failed: {error}"
        except (Exception, SystemExit) as error:
            reason = f"cannot tell whether {description}: {type(error).__name__}: {error}"
        return CheckResult(description=description, passed=False, reason=reason)


def _description_of(check: Check) -> str:
    description: object = check.description
    if not isinstance(description, str):
        raise NoEvidence("its description must be a property that returns a string")
    return description


def _finding_of(check: Check, run: AgentRun) -> Finding:
    """What `examine` returns, which in a user's check may be anything."""
    finding: object = check.examine(run)
    if not isinstance(finding, Finding):
        kind = type(finding).__name__
        raise NoEvidence(f"{type(check).__name__}.examine must return a Finding, not a {kind}")
    holds: object = finding.holds
    if isinstance(holds, str) or callable(holds) or inspect.isawaitable(holds):  # Always true.
        raise NoEvidence(f"a Finding must hold True or False, not a {type(holds).__name__}")
    return replace(finding, holds=bool(holds))


class Not(Check):
    """The negation of a check."""

    check: Check

    @property
    def description(self) -> str:
        return f"not ({self.check.description})"

    def examine(self, run: AgentRun) -> Finding:
        finding = _finding_of(self.check, run)
        return Finding(not finding.holds, finding.seen)

    def __invert__(self) -> Check:
        return self.check


def quoted(value: Any, limit: int = 200) -> str:
    """A value as JSON for a message: redacted, and then shortened if it is long."""
    text = json.dumps(safe_to_show(value), ensure_ascii=False, default=repr)
    return text if len(text) <= limit else text[:limit].rpartition(" ")[0] + " ..."


def finished(run: AgentRun) -> None:
    """Raise NoEvidence unless the agent has finished at least one turn without an error."""
    if run.error:
        raise NoEvidence(f"the agent did not finish: {run.error}")
    if not run.turns:
        raise NoEvidence("the agent has not been spoken to")


def answer_of(run: AgentRun) -> str:
    """The agent's last reply. Raises NoEvidence if there is none."""
    finished(run)
    if run.answer is None:
        raise NoEvidence("the agent gave no answer")
    return run.answer


def all_calls(run: AgentRun) -> list[ModelCall]:
    """All the agent's model calls. Raises NoEvidence if there are none, or may be more."""
    if reason := run.trace.missing_evidence:
        raise NoEvidence(reason)
    if not (calls := run.calls):
        raise NoEvidence("no model call was seen")
    return calls
