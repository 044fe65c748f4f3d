"""Run one attempt at one case."""

import asyncio
import copy
import fnmatch
import inspect
import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, get_args

from agentic_test.api.take import Take
from agentic_test.cassette import lookup
from agentic_test.cassette.guard import LiveCallGuard
from agentic_test.cassette.interactions import Durations
from agentic_test.cassette.recorder import Recorder
from agentic_test.errors import (
    AgenticTestError,
    CassetteError,
    CassetteMismatchError,
    CassetteMissingError,
    TrialStoppedError,
)
from agentic_test.evals.agent_run import AgentRun, AttemptContext, Turn, status_of
from agentic_test.evals.agents.conversation import (
    AgentResult,
    CannotTakeError,
    Conversation,
    text_of,
)
from agentic_test.evals.agents.functions import build_deps
from agentic_test.evals.agents.kinds import converse
from agentic_test.evals.agents.remote import AgentUnreachableError
from agentic_test.evals.agents.simulated_user import SimulatedUser
from agentic_test.evals.cases import EvalCase, Step
from agentic_test.evals.checks.bans import Ban
from agentic_test.evals.checks.check import Check
from agentic_test.evals.execution.monitor import AttemptMonitor
from agentic_test.evals.execution.options import AgentSpec, RunOptions
from agentic_test.evals.execution.simulation import simulate
from agentic_test.evals.execution.standing import key_of, key_of_finishing, with_live_verdict
from agentic_test.evals.execution.take_rules import cause_of, differences_of, without_agent_as_tool
from agentic_test.evals.execution.transcript import Source, Transcript, redact_check
from agentic_test.evals.execution.variants import ModelChanger
from agentic_test.evals.executor import Executor, OutOfTime, Resumable, run_to_completion
from agentic_test.evals.messages import Said, read_history, read_said, text_of_said
from agentic_test.evals.results.records import ErrorKind, Trial, TurnRecord
from agentic_test.evals.results.verdicts import CheckResult, checks_pass
from agentic_test.evals.retries import Throttle
from agentic_test.project.mode_names import CassetteMode
from agentic_test.redaction.messages import redact_message, redacting_with
from agentic_test.redaction.redactor import Redactor
from agentic_test.tools.guard import RealToolGuard
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.trace.model import known_cost
from agentic_test.trace.nodes import plain
from agentic_test.tracebacks import user_traceback
from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Handler, Layer
from agentic_test.wire.messages import Request

Outcome = Literal["passed", "failed", "error", "stale"] | ErrorKind


class Attempt:
    """One attempt. Enter it, `play` each step, leave it, and then call `record`.

    All of these must happen in the same `contextvars` context. The attempts of one run share the
    `throttle` and the event that `cancelled` them.
    """

    def __init__(
        self,
        case: EvalCase,
        agent: AgentSpec,
        options: RunOptions,
        take_path: lookup.Source | None = None,
        throttle: Throttle | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        self._case, self._agent, self._options, self._take_path = case, agent, options, take_path
        self._cancelled = cancelled or threading.Event()
        self._began = time.perf_counter()
        self._redactor = Redactor(options.cassette.redact)
        self.monitor = AttemptMonitor(
            options.budget.overridden_by(case.budget) if case.budget else options.budget,
            options.timeout,
            self._redactor.secrets,
            self._cancelled.is_set,
            options.cassette.exclude,
            options.retry_limit,
            throttle or Throttle(1),
            options.ledger,
        )
        self._nodes = NodeWatcher(
            options.nodes.with_tools(case.mocks),
            case.mocks,
            strict=case.strict_mocks,
            count_steps=self.monitor.steps_begun,
        )
        self._changer = ModelChanger(agent.model) if agent.model else None
        time_left = self.monitor.clock.time_left if options.timeout else None
        self._executor = Executor(options.loop, time_left)
        self._context = AttemptContext(self._nodes, executor=Executor(options.loop))
        self.run = AgentRun(self.monitor.new_trace(), _context=self._context)
        if case.vars:
            self.run.vars = copy.deepcopy(dict(case.vars))  # An agent may change them.
        self.run.reference, self.run.tags = case.reference, tuple(case.tags)
        self.run.history = read_history(case.history)
        self._transcript = Transcript(self.run, self._redactor, self._nodes.steps_before)
        self._take: Take | None = None
        self._conversation: Conversation | None = None
        self._checks: list[CheckResult] = []
        self._durations: Durations | None = None
        # A cassette's error that reached us, and that the take may not know of.
        self._stale: CassetteError | None = None
        # If the agent raised: the outage that its last call ended in.
        self._outage: str | None = None
        # If the agent is at a URL: how it was out of reach, and why replay may not ask it.
        self._unreachable: str | None = None
        self._out_of_bounds: str | None = None
        self._may_ask = True
        # Why the agent could not be given a step of the case.
        self._not_taken: str | None = None
        self._messages_sent = 0
        # Set if the agent's own code raised.
        self._exception = ""
        self._traceback: str | None = None
        self._while_running = ExitStack()
        # An agent that timed out may outlive its attempt. Until it stops, it keeps its mocks and is
        # refused every model call.
        self._until_agent_stops = ExitStack()

    def __enter__(self) -> "Attempt":
        around, cassette = scope.inherited(), self._options.cassette
        own: list[Handler] = []
        if not (self._take_path or any(handler.layer is Layer.CASSETTE for handler in around)):
            # Unless live calls were asked for, they count as calls outside a cassette.
            asked_for = cassette.resolved_mode.mode is CassetteMode.LIVE
            own.append(LiveCallGuard(cassette, hides_others=asked_for))
        if self._changer:
            own.append(self._changer)
        if (allowed := self._case.real_tools) is not None:
            own.append(RealToolGuard(self._nodes, allowed, cassette.exclude))
        own.append(self._nodes)
        if self._options.nodes.nodes:
            self._until_agent_stops.enter_context(self._options.nodes.in_place())
        self._until_agent_stops.enter_context(interception.activated(*own, self.monitor))
        self._while_running.enter_context(scope.using((*around, *own)))
        self._while_running.enter_context(scope.receiving(self.monitor))
        self._while_running.enter_context(redacting_with(self._redactor))
        is_remote = self._agent.kind == "url"
        if self._take_path:
            try:
                options = without_agent_as_tool(cassette, self._agent.target, self._options.project)
                self._take = self._context.take = Take(
                    self._take_path, options, is_remote=is_remote
                )
            except CassetteError as error:
                self._stale = error
        if is_remote:
            self._check_url([handler for handler in around if isinstance(handler, Recorder)])
        return self

    def _check_url(self, around: list[Recorder]) -> None:
        """Learn the URL's credentials, and whether a replay may reach its host."""
        request = Request("POST", self._agent.target, {})
        self._redactor.secrets.learn_from(request)
        cassettes = [(recorder.options, recorder.replay_only) for recorder in around]
        if self._take_path:
            cassettes = [(self._options.cassette, self._take is None or self._take.replaying)]
        for options, is_replay in cassettes:
            if options.resolved_mode.mode is not CassetteMode.LIVE and options.blocks(request):
                self._may_ask = self._may_ask and not is_replay
                self._out_of_bounds = (
                    f"The agent under test is never replayed, and replay may not reach its host, "
                    f"{request.host}. Run it with --mode live, or add this to the settings: "
                    f'allow_hosts = ["{request.host}"]'
                )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        agent_ms = self.monitor.clock.elapsed * 1000
        measured = Durations(round(self._elapsed_ms, 1), round(agent_ms, 1))
        self._durations = measured
        try:
            if take := self._take:
                self._durations = take.settle_durations(measured)
                if self.monitor.timed_out:
                    take.mark_timed_out()
                if take.needs_verdicts:
                    self._settle_finishing(take)
                has_failed = self.run.error or self._nodes.missing_call(self._case.needed_calls)
                is_interrupted = self._cancelled.is_set() or isinstance(error, KeyboardInterrupt)
                if is_stopped := is_interrupted or self.monitor.out_of_money:
                    take.mark_cut_short()
                is_spoiled = self._stale or self._uncertain or self._unreachable or is_stopped
                take.end(
                    keep=self._may_ask and not (error or is_spoiled),
                    passed=not has_failed and checks_pass(self._checks, self._case.threshold),
                    crashed=self._traceback is not None or self._nodes.refused is not None,
                )
        finally:
            self._while_running.close()
            self.monitor.settle()
            self._executor.close(self._until_agent_stops.close)

    def abandon(self) -> None:
        """Keep the answers that it has paid for. Any thread may call this while it runs."""
        if self._take:
            self._take.abandon()

    def _settle_finishing(self, take: Take) -> None:
        """An agent that did not finish live has failed, even if all its checks held."""
        result = CheckResult(description="the agent finishes", passed=not self.run.error, reason="")
        result = with_live_verdict(result, key_of_finishing(), take)
        if result.reason and checks_pass(self._checks, self._case.threshold):
            self.run.error = result.reason

    @property
    def _elapsed_ms(self) -> float:
        return (time.perf_counter() - self._began) * 1000

    @property
    def _uncertain(self) -> AgenticTestError | None:
        """The error for a call that had no certain owner, or could not go to the chosen model."""
        refused = self._changer.refused if self._changer else None
        return self.monitor.uncertain or self._nodes.uncertain or refused

    @property
    def _problem(self) -> CassetteError | None:
        """The error that makes the attempt stale: the take's, or without one another cassette's."""
        if self._traceback:  # Whatever no longer matches after a crash is a result of the crash.
            return None
        if self._take:
            return self._stale or self._take.problem
        return self._stale or self.monitor.cassette_error()

    @property
    def _source(self) -> Source:
        if self._take:
            return self._take.source
        replayed = [pending.collector.replayed for pending in self.monitor.pending]
        if self._take_path or (replayed and all(replayed)):
            return "replayed"
        return "live"

    def _learn_secrets_from_take(self) -> None:
        """Redact also the secrets that only the recording run knew of."""
        if self._take:
            self._redactor.secrets.learn(self._take.hidden_values)

    def play(self, step: Step) -> None:
        """Send a message, let a simulated user talk, or run a check. If stale, do nothing."""
        run_to_completion(self.playing(step))

    def playing(self, step: Step) -> Resumable[None]:
        """The same as work that can be resumed."""
        if self._problem or self._unreachable or self.monitor.out_of_money or not self._may_ask:
            return
        if not isinstance(step, Check):
            self._messages_sent += 1
        try:
            if isinstance(step, Check):
                self._learn_secrets_from_take()
                result = step.result(self.run)
                if self._take and self._take.needs_verdicts:
                    key = key_of(step, self._messages_sent, self._case.reference)
                    result = with_live_verdict(result, key, self._take)
                self._checks.append(result)
            elif self.run.error:
                return
            elif isinstance(step, SimulatedUser):
                self._checks.append((yield from simulate(step, self.run, self._say)))
            else:
                yield from self._say(step if isinstance(step, Said) else read_said(step, Path()))
        except CassetteError as error:
            self._stale = error
        except TrialStoppedError:
            if not self.monitor.out_of_money:
                raise

    def _say(self, said: Said) -> Resumable[bool]:
        """Play one turn, which gives `run` a new turn or an error. False if no other can follow."""
        run, clock = self.run, self.monitor.clock
        self._transcript.begin_turn(said)
        output = None
        clock.start()
        try:
            try:
                if self._conversation is None:
                    self._conversation = yield from self._start()
                speak = self._conversation.method_for(said)
                output = yield from self._executor.calling(speak, said, then=clock.stop)
            finally:
                clock.stop()
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except OutOfTime:
            self.monitor.time_out(self._executor.loop_blocked)
        except BaseException as error:
            self._note_error(error)
        run.error = self._reason_for_stopping() or run.error or self._missed_mock()
        run.duration = clock.elapsed
        if not run.error:
            run.turns.append(self._turn(said, output))
        return not (run.error or self._problem)

    def _start(self) -> Resumable[Conversation]:
        agent, deps = self._agent.target, self._agent.deps
        if self._agent.is_factory:
            agent = yield from self._executor.calling(agent)
        if callable(deps):
            deps = yield from self._executor.calling(build_deps, deps, self.run.vars)
        conversation = converse(agent, self.run, deps)
        if inspect.iscoroutinefunction(conversation.say):
            self._executor.release_thread()
        return conversation

    @property
    def _reasons_of_failed_checks(self) -> list[str]:
        return [check.reason for check in self._checks if check.weight and not check.passed]

    def _note_error(self, error: BaseException) -> None:
        self._outage = self.monitor.last_outage()
        if isinstance(error, AgentUnreachableError):
            self._unreachable = self.run.error = str(error)
            return
        if isinstance(error, CannotTakeError):
            self.run.error = str(error)
            # An error is shown in place of the checks, and one of these may be the real news.
            failed = self._reasons_of_failed_checks
            before = [f"Before that, a check failed: {reason}" for reason in failed]
            self._not_taken = "\n".join([str(error), *before])
            return
        if isinstance(error, asyncio.CancelledError):
            self.run.error = "it was cancelled"
            return
        self._exception = f"{type(error).__name__}: {error}"
        self.run.error = f"it raised {self._exception}"
        if isinstance(error, CassetteError) and not (self._take and self._take.problem):
            self._stale = error
        if not (self._problem or self.monitor.stopped or self._nodes.refused):
            self._traceback = user_traceback(error)

    def _reason_for_stopping(self) -> str | None:
        """Why we stopped the agent, if we did. It may have swallowed our error."""
        monitor, take = self.monitor, self._take
        if self._options.timeout and monitor.clock.time_left() < 0:
            monitor.time_out(self._executor.loop_blocked)
        if take and take.replays_a_timeout():
            monitor.timed_out, monitor.stopped = True, "it timed out when this take was recorded"
        if not monitor.stopped and (refused := self._nodes.refused):
            return str(refused)
        return monitor.stopped

    def _missed_mock(self) -> str | None:
        """A mock by name reaches only the tools that a framework runs."""
        if not (mocked := self._nodes.named.tool_names):
            return None
        unused = mocked - {run.id for run in self._nodes.runs}
        for call in self.run.tool_calls:
            if call.name in unused and call.has_result:
                return (
                    f"the tool {call.name} ran without its mock, because no framework that we know "
                    f"ran it. Give its function as the target of "
                    f"[tool.agentic-test.nodes.{call.name}]"
                )
        return None

    def _turn(self, said: Said, output: Any) -> Turn:
        result = output if isinstance(output, AgentResult) else AgentResult(output)
        reply = text_of(result.reply)
        status = result.status or status_of(reply)
        if status != "paused" and (globs := self._agent.handoff_tools):
            used = self._transcript.used_this_turn()
            if any(fnmatch.filter(used, glob) for glob in globs):
                status = "handed_off"
        return Turn(
            text_of_said(said),
            reply,
            status,
            result.reply,
            said,
            tuple(plain(list(result.waits_for))) if result.waits_for else (),
        )

    def redacted(self, text: str) -> str:
        """The text without the secrets that this attempt has seen."""
        return redact_message(text, self._redactor)

    def turn_records(self) -> list[TurnRecord]:
        """The conversation so far, redacted."""
        return self._transcript.records(self._source)[0]

    def error(self) -> str | None:
        """Why the attempt cannot go on, redacted. None if it can."""
        error = self._outcome()[1]
        return error and self.redacted(error)

    @property
    def _was_not_saved(self) -> bool:
        """Whether an outage kept the attempt from saving its take."""
        if not (take := self._take):
            return False
        return bool(take.outage or (self._unreachable and take.is_kept and not take.replaying))

    @property
    def _refused_call(self) -> AgenticTestError | None:
        """With a live model, only a tool that has changed makes a take stale."""
        if not (self._take and self._take.calls_models):
            return None
        if isinstance(problem := self._problem, CassetteMismatchError):
            return None
        return problem or self._nodes.refused

    def _outcome(self) -> tuple[Outcome, str | None]:
        take = self._take
        if reason := self.monitor.out_of_money:
            return "cost limit", f"it was stopped, and so says nothing about the agent: {reason}."
        if uncertain := self._uncertain:
            return "failed", str(uncertain)
        if self._out_of_bounds:
            return "blocked host", self._out_of_bounds
        if refused := self._refused_call:
            return "refused call", str(refused)
        if problem := self._problem:
            return "stale", str(problem)
        outage = take.outage if take else self._outage
        if lost := self._unreachable or outage or self.monitor.live_outage():
            message = f"a call ended in {lost}, so this attempt says nothing about the agent."
            if self._was_not_saved:
                message += " No take was saved."
            return "outage", message
        if self._not_taken:
            return "failed", self._not_taken
        if error := self.run.error:
            if take and take.earlier_one_kept:
                error += "\nNo model call succeeded, so the earlier take was kept."
            return "failed", f"the agent did not finish: {error}"
        if missing := self._nodes.missing_call(self._case.needed_calls):
            return "failed", missing
        for check in self._checks:
            if check.undecided == "unreadable verdict" and check.weight:
                return "unreadable verdict", check.reason
        if checks_pass(self._checks, self._case.threshold):
            return "passed", None
        return "failed", None

    def _verdict(self, number: int) -> dict[str, Any]:
        """The fields of the record that say how the attempt ended."""
        outcome, error = self._outcome()
        problem, take = self._problem, self._take
        fields: dict[str, Any] = {}
        if outcome in get_args(ErrorKind):
            outcome, fields["error_kind"] = "error", outcome
        if outcome == "failed" and self._traceback:
            fields["exception"] = self.redacted(self._exception)
            fields["traceback"] = self.redacted(self._traceback)
        if outcome in ("passed", "failed") and take and (allowed := take.allowed_miss):
            # A failure fails the gate, but is no result for a history or a baseline.
            fields |= {"stale_allowed": outcome == "passed", "stale_failed": outcome == "failed"}
            lines = [f"It ran on a stale take: {allowed.cause}."]
            if outcome == "failed":
                reasons = [error] if error else self._reasons_of_failed_checks
                lines += [f"With the old answers, it failed: {reason}" for reason in reasons]
            outcome, problem, error = "stale", allowed, "\n".join(lines)
        if outcome == "error" and take and self._was_not_saved:
            fields["take_lost"] = not take.can_replay_earlier_one
        if outcome == "stale" and isinstance(problem, CassetteMissingError) and self._take_path:
            error = f"Too few takes: there is none for attempt {number}. {error}"
        if outcome == "stale":
            cause = cause_of(problem)
            fields["cause"] = cause and self.redacted(cause)
            fields["differences"] = differences_of(problem, self.redacted)
        else:  # What a check says of a stale answer is no verdict on the agent.
            fields["checks"] = self._checks
        return fields | {"outcome": outcome, "error": error and self.redacted(error)}

    def record(self, number: int) -> Trial:
        """The attempt's result. The first attempt is number 1."""
        self._learn_secrets_from_take()
        run, source, durations = self.run, self._source, self._durations
        usage = run.usage
        turns, system_prompts = self._transcript.records(source)
        for check in self._checks:
            # A request after the check may have offered the tool.
            check.not_offered[:] = [n for n in check.not_offered if not Ban(n).is_offered(run)]
            redact_check(check, self._redactor)
        return Trial(
            **self._verdict(number),
            attempt=number,
            source=source,
            thread_id=os.urandom(6).hex(),
            duration_ms=durations.attempt_ms if durations else self._elapsed_ms,
            latency_ms=durations.agent_ms if durations else None,
            threshold=self._case.threshold,
            steps=run.steps,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost=known_cost(run.trace),
            total_cost=self.monitor.total_cost(),
            turns=turns,
            history=self._transcript.history(run.history),
            system_prompts=system_prompts,
            tools_offered=run.tools_offered,
            unused_mocks=self._nodes.unused_mocks,
            trace=run.trace.snapshot() if self._options.keeps_traces else None,
        )
