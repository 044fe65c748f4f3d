"""Attempts with faults, and the attempts without them that record their takes."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from agentic_test.branching.faulted_tests import ImpossibleFaultError, first_hazard, would_record
from agentic_test.cassette.lookup import Source
from agentic_test.errors import CassetteError
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.execution.attempt import Attempt, Outcome
from agentic_test.evals.execution.options import AgentSpec, RunOptions
from agentic_test.evals.results.verdicts import checks_pass
from agentic_test.evals.retries import Throttle

if TYPE_CHECKING:
    from agentic_test.branching.fault_runs import FaultRun


class WatchedAttempt(Attempt):
    """Keeps the agent's answer, and the error that it let escape."""

    raised: BaseException | None = None

    def _note_error(self, error: BaseException) -> None:
        self.raised = error
        super()._note_error(error)

    @property
    def answer(self) -> object:
        """What the agent returned last."""
        return self.run.turns[-1].output if self.run.turns else None


class _FaultedAttempt(WatchedAttempt):
    """It ends as an error if its faults cannot happen, and the run's other cases go on."""

    def __enter__(self) -> Attempt:
        super().__enter__()
        problem = ""
        if self._agent.kind == "url":
            problem = "an agent at a URL makes no model call that we see."
        elif self._take_path is None:
            problem = "they need a take. Pass cassettes= to run()."
        if problem:
            self._stale, self._may_ask = ImpossibleFaultError(f"faults: {problem}"), False
        return self

    def _outcome(self) -> tuple[Outcome, str | None]:
        if isinstance(self._stale, ImpossibleFaultError):
            return "impossible fault", str(self._stale)
        if self._take and (hazard := first_hazard(self._take.branch, self._case.fail_on)):
            return "failed", hazard
        return super()._outcome()


class _FindingAttempt(_FaultedAttempt):
    """One run of a sweep, which fails for the case's `finding`. The agent may give up."""

    fault_run: "FaultRun"
    # The texts of the answer without the fault.
    usual: Sequence[str] | None = None

    def _outcome(self) -> tuple[Outcome, str | None]:
        case, take, outcome = self._case, self._take, super()._outcome()
        if outcome[0] == "impossible fault" or not (take and take.branch) or take.problem:
            return outcome
        try:
            result = self.fault_run.result(self.answer, self.raised, self.usual)
        except CassetteError as error:
            return "failed", str(error)
        if result is None:
            return "failed", self.fault_run.why_left_out
        for cause in result.causes_or_ending:
            if cause.is_named(case.finding or ""):
                return "failed", f"{cause.name}: {cause.detail}"
        if self.monitor.timed_out:
            return outcome
        if self.run.error or checks_pass(self._checks, case.threshold):
            return "passed", None
        return "failed", None


class _RecordingAttempt(Attempt):
    """The run without faults. Its checks run, so that the take has the judge's answers."""

    @property
    def has_saved_take(self) -> bool:
        if self._uncertain or (self._take and self._take.earlier_one_kept):
            return False
        return self._outcome()[0] in ("passed", "failed") and not self._cancelled.is_set()


def _for_finding(
    case: EvalCase,
    agent: AgentSpec,
    options: RunOptions,
    take: Source | None,
    throttle: Throttle,
    cancelled: threading.Event,
) -> Iterator[Attempt]:
    # Not at the top: most runs have no fault.
    from agentic_test.branching.fault_runs import FaultRun, answer_texts
    from agentic_test.branching.faults import checked_faults

    usual = None
    if case.finding == "partial_answer":
        yield (plain := WatchedAttempt(case, agent, options, take, throttle, cancelled))
        usual = answer_texts(plain.answer)
    (step, fault), *_ = checked_faults(case.faults).items()
    one = FaultRun(step, fault, case.safe_to_repeat)
    options = options.with_cassette(one.options(options.cassette))
    attempt = _FindingAttempt(case, agent, options, take, throttle, cancelled)
    attempt.fault_run, attempt.usual = one, usual
    yield attempt


def attempts_at(
    case: EvalCase,
    agent: AgentSpec,
    options: RunOptions,
    take: Source | None,
    throttle: Throttle,
    cancelled: threading.Event,
) -> Iterator[Attempt]:
    """The attempts that make one trial. Run each before the next. The last has the verdict."""
    if not case.faults:
        yield Attempt(case, agent, options, take, throttle, cancelled)
        return
    if take and agent.kind != "url" and would_record(options.cassette, take.path):
        plain = replace(case, faults={}, fail_on=(), finding=None)
        yield (first := _RecordingAttempt(plain, agent, options, take, throttle, cancelled))
        if not first.has_saved_take:
            return
    cassette = options.cassette.only_replaying("faults")._replace(branch=None)
    if case.finding:
        yield from _for_finding(
            case, agent, options.with_cassette(cassette), take, throttle, cancelled
        )
        return
    cassette = cassette._replace(faults=case.faults).allowing_repeats(case.safe_to_repeat)
    yield _FaultedAttempt(case, agent, options.with_cassette(cassette), take, throttle, cancelled)
