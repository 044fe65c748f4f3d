"""Run one trial: one attempt at one case."""

import asyncio
import copy
import fnmatch
import inspect
import os
import time
from contextlib import ExitStack
from typing import Any, Literal

from agentic_test.api.take import Take, TakePath
from agentic_test.cassette.guard import LiveCallGuard
from agentic_test.cassette.interactions import Durations
from agentic_test.errors import (
    AgenticTestError,
    CassetteError,
    CassetteMismatchError,
    CassetteMissingError,
    CassetteNotExhaustedError,
    ModelError,
)
from agentic_test.evals.agent_run import AgentRun, Status, TrialContext, Turn
from agentic_test.evals.agents import (
    AgentResult,
    Send,
    SimulatedUser,
    build_deps,
    converse,
    text_of,
)
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.checks.check import Check
from agentic_test.evals.execution.config import AgentSpec, RunConfig
from agentic_test.evals.execution.model_choice import ModelChanger
from agentic_test.evals.execution.monitor import TrialMonitor
from agentic_test.evals.execution.transcript import Source, Transcript, redact_check
from agentic_test.evals.executor import OutOfTime, Resumable, TrialExecutor, run_to_completion
from agentic_test.evals.results.records import (
    DID_NOT_FINISH,
    RAISED,
    CheckResult,
    Trial,
    TurnRecord,
    checks_pass,
)
from agentic_test.evals.retries import Throttle
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.run_stats import first_difference
from agentic_test.redaction.messages import redacting_with
from agentic_test.redaction.redactor import Redactor
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.trace.model import known_cost
from agentic_test.tracebacks import user_traceback
from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Layer


def _cause_of(problem: CassetteError | None) -> str | None:
    """Why a take is stale, in a few words that trials with the same problem share."""
    if isinstance(problem, CassetteMismatchError):
        return problem.cause or None
    if isinstance(problem, CassetteMissingError):
        return "there is no take"
    if isinstance(problem, CassetteNotExhaustedError):
        return "fewer calls were made than were recorded"
    return None


class TrialRunner:
    """Runs one trial. Enter it, `play` each step, leave it, and then call `record`.

    All of these must happen in the same `contextvars` context.
    """

    def __init__(
        self,
        case: EvalCase,
        agent_spec: AgentSpec,
        config: RunConfig,
        take: TakePath | None,
        throttle: Throttle | None = None,
    ) -> None:
        self._case = case
        self._agent_spec, self._config, self._take_path = agent_spec, config, take
        self._began = time.perf_counter()
        self._redactor = Redactor(config.options.redact)
        self._monitor = TrialMonitor(
            config.budget,
            config.timeout,
            self._redactor.secrets,
            config.cancelled.is_set,
            config.options.exclude,
            config.retries,
            throttle or Throttle(1),
        )
        self._changer = ModelChanger(agent_spec.model) if agent_spec.model else None
        self._durations: Durations | None = None
        self._nodes = NodeWatcher(
            config.nodes.with_tools(case.mocks),
            case.mocks,
            strict=case.strict_mocks,
            count_steps=self._monitor.steps_begun,
        )
        time_left = None if config.timeout is None else self._monitor.time_left
        self._executor = TrialExecutor(config.loop, time_left)
        self._context = TrialContext(self._nodes, executor=TrialExecutor(config.loop))
        self.run = AgentRun(self._monitor.trace, _context=self._context)
        self.run.vars = copy.deepcopy(dict(case.vars))  # An agent may change them.
        self.run.reference, self.run.tags = case.reference, tuple(case.tags)
        self.checks: list[CheckResult] = []
        self._send: Send | None = None
        self._stale: CassetteError | None = None
        self._outage: str | None = None
        # Set if the agent's own code raised.
        self._traceback: str | None = None
        self._transcript = Transcript(self.run, self._redactor, self._nodes.steps_before)
        self.clean = self._transcript.clean
        self._while_running = ExitStack()
        # An agent that timed out may outlive its trial. Until it stops, it keeps its mocks and is
        # refused every model call.
        self._until_agent_stops = ExitStack()

    def __enter__(self) -> "TrialRunner":
        around, options = scope.inherited(), self._config.options
        has_cassette = self._take_path or any(h.layer is Layer.CASSETTE for h in around)
        # Unless live calls were asked for, they count as calls outside a cassette.
        asked_for = options.resolved_mode.mode is CassetteMode.LIVE
        guard = () if has_cassette else (LiveCallGuard(options, hides_others=asked_for),)
        self._until_agent_stops.enter_context(self._config.nodes.in_place())
        own = (*guard, *filter(None, [self._changer]), self._nodes)
        self._until_agent_stops.enter_context(interception.activated(*own, self._monitor))
        self._while_running.enter_context(scope.using((*around, *own)))
        self._while_running.enter_context(scope.receiving(self._monitor))
        self._while_running.enter_context(redacting_with(self._redactor))
        if self._take_path:
            try:
                self._context.take = Take(self._take_path, options)
            except CassetteError as error:
                self._stale = error
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        took = (time.perf_counter() - self._began) * 1000
        self._durations = Durations(round(took, 1), round(self._monitor.elapsed * 1000, 1))
        try:
            if take := self._context.take:
                self._durations = take.settle_durations(self._durations)
                if self._monitor.timed_out:
                    take.mark_timed_out()
                spoiled = error or self._stale or self._uncertain
                take.end(
                    keep=not (spoiled or self._config.cancelled.is_set()),
                    passed=not self.run.error and self._checks_pass(),
                    crashed=self._traceback is not None,
                )
        finally:
            self._while_running.close()
            self._executor.close(self._until_agent_stops.close)

    @property
    def _uncertain(self) -> AgenticTestError | None:
        refused = self._changer.refused if self._changer else None
        return self._monitor.uncertain or self._nodes.uncertain or refused

    def _checks_pass(self) -> bool:
        return checks_pass(self.checks, self._case.threshold)

    @property
    def _problem(self) -> CassetteError | None:
        take = self._context.take
        if self._traceback:  # Whatever no longer matches after a crash is a result of the crash.
            return None
        return self._stale or (take.problem if take else self._monitor.cassette_error())

    def play(self, step: str | SimulatedUser | Check) -> None:
        """Send a message, let a simulated user talk, or run a check. A stale trial does nothing."""
        run_to_completion(self.playing(step))

    def playing(self, step: str | SimulatedUser | Check) -> Resumable[None]:
        """The same as work that can be resumed."""
        if self._problem:
            return
        try:
            if isinstance(step, Check):
                self._learn_secrets_from_take()
                self.checks.append(step.result(self.run))
            elif self.run.error:
                return
            elif isinstance(step, str):
                yield from self._send_message(step)
            else:
                yield from self._simulate(step)
        except CassetteError as error:
            self._stale = error

    def _simulate(self, user: SimulatedUser) -> Resumable[None]:
        passed, reason = False, f"the goal was not met in {user.max_turns} turns: {user.goal}"
        try:
            for turn in range(user.max_turns + 1):
                if (message := user.next_message(self.run)) is None:
                    passed, reason = True, f"it was met after {turn} turns"
                if message is None or turn == user.max_turns:
                    break
                yield from self._send_message(message)
                if self.run.error or self._problem:
                    break
        except ModelError as error:
            reason = f"the simulated user failed: {error}"
        description = f"the simulated user's goal is met: {user.goal}"
        self.checks.append(CheckResult(description=description, passed=passed, reason=reason))

    def _start_conversation(self) -> Resumable[Send]:
        spec = self._agent_spec
        agent = (yield from self._executor.calling(spec.make)) if spec.is_factory else spec.make()
        deps = spec.deps
        if callable(deps):
            deps = yield from self._executor.calling(build_deps, deps, self.run.vars)
        send = converse(agent, self.run, deps)
        if inspect.iscoroutinefunction(send):
            self._executor.release_thread()
        return send

    def _send_message(self, message: str) -> Resumable[None]:
        run, monitor, take = self.run, self._monitor, self._context.take
        self._transcript.begin_turn(message)
        output = None
        try:
            with monitor.timing():
                if self._send is None:
                    self._send = yield from self._start_conversation()
                output = yield from self._executor.calling(self._send, message)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except OutOfTime:
            monitor.time_out()
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            run.error = (
                "it was cancelled" if cancelled else f"{RAISED}{type(error).__name__}: {error}"
            )
            self._outage = monitor.last_outage()
            if isinstance(error, CassetteError) and not (take and take.problem):
                self._stale = error
            if not (self._problem or cancelled or monitor.stopped or self._nodes.refused):
                self._traceback = user_traceback(error)
        if self._config.timeout is not None and monitor.time_left() < 0:
            monitor.time_out()
        if take and take.replays_a_timeout():
            monitor.timed_out, monitor.stopped = True, "it timed out when this take was recorded"
        refused = self._nodes.refused
        run.error = (
            monitor.stopped or (refused and str(refused)) or run.error or self._missed_mock()
        )
        run.duration = monitor.elapsed
        if not run.error:
            run.turns.append(self._turn(message, output))

    def _missed_mock(self) -> str | None:
        """A mock by name reaches only the tools that a framework runs."""
        if not (by_name := self._nodes.named.tool_names):
            return None
        unused = by_name - {run.id for run in self._nodes.runs}
        for call in self.run.tool_calls:
            if call.name in unused and call.has_result:
                return (
                    f"the tool {call.name} ran without its mock, because no framework that we know "
                    f"ran it. Give its function as the target of "
                    f"[tool.agentic-test.nodes.{call.name}]"
                )
        return None

    def _turn(self, message: str, output: Any) -> Turn:
        result = output if isinstance(output, AgentResult) else AgentResult(output)
        reply = text_of(result.reply)
        status: Status = result.status or ("replied" if reply else "no_reply")
        if globs := self._agent_spec.handoff_tools:
            used = self._transcript.used_this_turn()
            if any(fnmatch.filter(used, glob) for glob in globs):
                status = "handed_off"
        return Turn(message, reply, status, result.reply)

    def turn_records(self) -> list[TurnRecord]:
        """The conversation so far, redacted."""
        return self._transcript.records(self._source())[0]

    def _outcome(self) -> tuple[Literal["passed", "failed", "error", "stale"], str | None]:
        take, error = self._context.take, self.run.error
        if self._uncertain:
            return "failed", str(self._uncertain)
        if problem := self._problem:
            return "stale", str(problem)
        if lost := (take.outage if take else self._outage) or self._monitor.live_outage():
            kept = " No take was saved." if take and take.outage else ""
            return (
                "error",
                f"a call ended in {lost}, so this trial says nothing about the agent.{kept}",
            )
        if error:
            if take and take.earlier_one_kept:
                error += "\nNo model call succeeded, so the earlier take was kept."
            return "failed", DID_NOT_FINISH + error
        if unread := [c for c in self.checks if c.undecided == "unreadable verdict" and c.weight]:
            return "error", unread[0].reason
        return "passed" if self._checks_pass() else "failed", None

    def wrong_key(self) -> str | None:
        """How a provider refused the key or its account, if one did."""
        return self._monitor.wrong_key()

    def spent(self) -> float:
        """The cost of the trial's live calls, with the judge's. Raises NoPriceError."""
        return self._monitor.spent()

    def error(self) -> str | None:
        """Why the trial cannot go on, redacted. None if it can."""
        error = self._outcome()[1]
        return error and self.clean(error)

    def _source(self) -> Source:
        if take := self._context.take:
            return take.source
        replayed = [pending.collector.replayed for pending in self._monitor.pending]
        return "replayed" if self._take_path or (replayed and all(replayed)) else "live"

    def _learn_secrets_from_take(self) -> None:
        if take := self._context.take:
            self._redactor.secrets.learn(take.hidden_values)

    def record(self, number: int) -> Trial:
        """The trial's result. `number` is its attempt number, from 1."""
        self._learn_secrets_from_take()
        run, problem = self.run, self._problem
        outcome, error = self._outcome()
        take = self._context.take
        allowed = take.allowed_miss if take and outcome == "passed" else None
        if allowed:
            outcome, problem = "stale", allowed
            lines = f"It ran on a stale take: {allowed.cause}.", first_difference(str(allowed))
            error = "\n".join(lines)
        if isinstance(problem, CassetteMissingError) and self._take_path:
            error = f"Too few takes: there is none for attempt {number}. {error}"
        durations, took = self._durations, (time.perf_counter() - self._began) * 1000
        usage, source = run.usage, self._source()
        turns, system_prompts = self._transcript.records(source)
        for check in self.checks:
            redact_check(check, self._redactor)
        return Trial(
            attempt=number,
            outcome=outcome,
            source=source,
            thread_id=os.urandom(6).hex(),
            error=error and self.clean(error),
            cause=_cause_of(problem) if outcome == "stale" else None,
            stale_allowed=bool(allowed),
            traceback=self.clean(self._traceback)
            if self._traceback and outcome == "failed"
            else None,
            duration_ms=durations.attempt_ms if durations else took,
            latency_ms=durations.agent_ms if durations else None,
            threshold=self._case.threshold,
            steps=run.steps,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost=known_cost(run.trace),
            checks=self.checks,
            turns=turns,
            system_prompts=system_prompts,
            tools_offered=run.tools_offered,
            trace=run.trace.snapshot() if self._config.keeps_traces else None,
        )


def run_trial(
    case: EvalCase, agent_spec: AgentSpec, config: RunConfig, take: TakePath | None, number: int
) -> Trial:
    """Run all steps of a case once. `take` is the place of its cassette, if it has one."""
    with TrialRunner(case, agent_spec, config, take) as runner:
        for step in case.steps:
            runner.play(step)
    return runner.record(number)
