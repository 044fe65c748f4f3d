"""Run the trials of many cases concurrently."""

import contextvars
import gc
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from agentic_test.api.take import TakePath
from agentic_test.errors import FakeError, NoPriceError, SettingsError
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.checks.check import Check, runs_own_code
from agentic_test.evals.execution.config import AgentSpec, RunConfig
from agentic_test.evals.execution.model_choice import SIGNING_CLIENTS
from agentic_test.evals.execution.orphaned_takes import OrphanedTakes
from agentic_test.evals.execution.retries import Throttle
from agentic_test.evals.execution.trial import TrialRunner
from agentic_test.evals.executor import Resumable, RunningCall, started_loop
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.workers import Workers
from agentic_test.patching import variables_set
from agentic_test.tools.nodes import mock_problem
from agentic_test.trace.cost import NEEDS_EXTRA, has_prices
from agentic_test.wire import interception, scope
from agentic_test.wire.handoffs import QUEUE_WATCHER
from agentic_test.wire.tool_dispatch import TOOL_HOOKS

Listener = Callable[[CaseResult, Trial], None]
# How often the timeouts of async agents are checked. An endless wait would ignore Ctrl-C on
# Windows.
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class PlannedCase:
    """A case with its agent, the folder of its takes, and the result that its trials fill.

    A take that is not in `takes` is looked for in `older_takes`.
    """

    case: EvalCase
    agent_spec: AgentSpec
    takes: Path | None
    result: CaseResult
    older_takes: Path | None = None
    # The environment variables of its variant.
    environment: Mapping[str, str] = field(default_factory=dict)
    orphans: OrphanedTakes | None = None

    def take(self, number: int) -> TakePath | None:
        """Where the take of this attempt is, if the case has takes."""
        name = f"take-{number}.json"
        if self.takes is None:
            return None
        path, older = self.takes / name, self.older_takes / name if self.older_takes else None
        return TakePath(path, older, self.orphans.for_take(path) if self.orphans else None)


def result_for(case: EvalCase, repeats: int) -> CaseResult:
    """An empty result for a case, which its trials will fill."""
    return CaseResult(
        name=case.name,
        file=case.file,
        advisory=case.advisory,
        repeats=repeats if case.enabled else 0,
        min_pass_rate=case.min_pass_rate,
        tags=list(case.tags),
        row=case.row,
    )


def report_for(name: str, plan: Sequence[PlannedCase]) -> EvalReport:
    """A report that holds the plan's results, which are still empty."""
    return EvalReport(
        name=name,
        cases=[planned.result for planned in plan if planned.case.enabled],
        skipped=[planned.result for planned in plan if not planned.case.enabled],
    )


@contextmanager
def _for_late_tasks(config: RunConfig) -> Iterator[None]:
    """Keep intercepting for the asyncio tasks that agents start in a block and leave running."""
    before = _tasks(config)
    try:
        yield
    finally:
        interception.hold_until_done(_tasks(config) - before)


@contextmanager
def _collecting_less_often(concurrency: int) -> Iterator[None]:
    """Each trial under way holds some hundred objects, which would trigger a collection each."""
    before = gc.get_threshold()
    if before[0]:
        gc.set_threshold(max(before[0], 200 * concurrency), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _tasks(config: RunConfig) -> set[Any]:
    loop = config.loop or started_loop()
    return interception.pending_tasks(loop) if loop else set()


class _Scheduler:
    """Starts trials as the throttle allows, and moves each on whenever it can go further.

    A trial has a context of its own. While its async agent works, it has no thread.
    """

    def __init__(self, config: RunConfig, concurrency: int) -> None:
        self._config, self._throttle = config, Throttle(concurrency)
        self._workers = Workers(concurrency)
        self._jobs: deque[tuple[PlannedCase, int]] = deque()
        self._running = 0
        self._awaited: set[RunningCall] = set()
        self._finished: queue.SimpleQueue[tuple[CaseResult, Trial] | BaseException]
        self._finished = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._spent = 0.0
        # Why no further trial starts.
        self.stop_reason: str | None = None
        handlers, certain = scope.owners()
        with scope.using(handlers if certain else scope.inherited()):
            self._origin = contextvars.copy_context()

    def run(self, plan: Iterable[PlannedCase], listener: Listener) -> None:
        """Run these cases' trials, and call the listener in this thread as each one ends."""
        self._jobs += ((p, number + 1) for p in plan for number in range(p.result.repeats))
        next_check = 0.0
        while self._start_more() and not self._config.cancelled.is_set():
            with suppress(queue.Empty):
                item = self._finished.get(timeout=_POLL_SECONDS)
                if isinstance(item, BaseException):
                    raise item
                item[0].attempts.append(item[1])
                listener(*item)
            if self._config.timeout and (now := time.perf_counter()) > next_check:
                next_check = now + _POLL_SECONDS
                for running in list(self._awaited):
                    running.end_if_late()

    def close(self) -> None:
        """Cancel the async agents that are still at work, and let the threads end."""
        for running in list(self._awaited):
            running.cancel()
        self._workers.close()

    def _start_more(self) -> bool:
        """Start what may start. False if there is nothing left to wait for."""
        with self._lock:
            may_start = not (self.stop_reason or self._config.cancelled.is_set())
            while may_start and self._jobs and self._running < self._throttle.limit:
                self._running += 1
                work, context = self._trial(*self._jobs.popleft()), self._origin.copy()
                job = scope.Job(context.run(scope.to_pass_on), pooled=False)
                self._workers.submit(partial(self._advance, work, context, job))
            return bool(self._running) or not self._finished.empty()

    def _trial(self, planned: PlannedCase, number: int) -> Resumable[tuple[CaseResult, Trial]]:
        case, take = planned.case, planned.take(number)
        # A check may use what the factory made, such as a sqlite connection, which needs its
        # thread.
        keeps_thread = planned.agent_spec.is_factory and self._config.timeout is None
        keeps_thread = keeps_thread and any(
            isinstance(step, Check) and runs_own_code(step) for step in case.steps
        )
        with TrialRunner(case, planned.agent_spec, self._config, take, self._throttle) as runner:
            for step in case.steps:
                if keeps_thread:
                    runner.play(step)
                else:
                    yield from runner.playing(step)
        self._decide_whether_to_stop(runner)
        return planned.result, runner.record(number)

    def _advance(
        self,
        work: Resumable[tuple[CaseResult, Trial]],
        context: contextvars.Context,
        job: scope.Job,
    ) -> None:
        scope.assign(threading.current_thread(), job)
        try:
            running = context.run(next, work)
        except BaseException as end:
            with self._lock:
                self._finished.put(end.value if isinstance(end, StopIteration) else end)
                self._running -= 1
            self._start_more()
            return

        def resume() -> None:
            self._awaited.discard(running)
            self._workers.submit(partial(self._advance, work, context, job))

        self._awaited.add(running)
        running.when_ended(resume)

    def _decide_whether_to_stop(self, runner: TrialRunner) -> None:
        most, reason = self._config.max_cost, None
        if refusal := runner.wrong_key():
            reason = f"a provider refused the key or its account ({refusal}). Check the key"
        elif most is not None:
            try:
                cost = runner.spent()
            except NoPriceError as error:
                cost, reason = 0, f"the limit on its cost cannot be kept, because {error}"
            with self._lock:
                self._spent += cost
            if cost and self._spent >= most:
                reason = f"live calls have cost ${self._spent:.4f}, and the limit is ${most:g}"
        self.stop_reason = self.stop_reason or reason


def _check_before_start(plan: Sequence[PlannedCase], config: RunConfig) -> None:
    if config.max_cost is not None and not has_prices():
        raise SettingsError(f"A limit on the cost cannot be kept: {NEEDS_EXTRA}.")
    for planned in plan:
        for name, mock in planned.case.mocks.items():
            if problem := mock_problem(name, mock, config.nodes.nodes):
                raise FakeError(f'In the case "{planned.case.name}", {problem}')


def _unapplied_models(plan: Sequence[PlannedCase]) -> Iterator[str]:
    """A model that no call was sent to would seem to be as good as the agent's own."""
    ran = (p for p in plan if any(trial.outcome != "stale" for trial in p.result.attempts))
    for choice in dict.fromkeys(planned.agent_spec.model for planned in ran):
        if choice and choice.problem:
            yield choice.problem


def run_plan(
    plan: Sequence[PlannedCase],
    report: EvalReport,
    config: RunConfig,
    concurrency: int,
    listener: Listener,
) -> None:
    """Fill the report. After Ctrl-C it holds the trials that had finished, and says so."""
    _check_before_start(plan, config)
    scheduler, began = _Scheduler(config, concurrency), time.perf_counter()
    with (
        interception.activated(),
        config.nodes.in_place(),
        TOOL_HOOKS.held(),
        QUEUE_WATCHER.held() if concurrency > 1 else nullcontext(),
        SIGNING_CLIENTS.held() if any(p.agent_spec.model for p in plan) else nullcontext(),
        _for_late_tasks(config),
        _collecting_less_often(concurrency),
    ):
        is_whole = False
        try:
            # The environment is the whole process's, so such variants take turns.
            for environment, cases in groupby(plan, lambda planned: planned.environment):
                with variables_set(environment):
                    scheduler.run(cases, listener)
            is_whole = not config.cancelled.is_set()
        except KeyboardInterrupt:
            pass
        finally:
            if not is_whole:
                config.cancelled.set()
            scheduler.close()
    for case in report.cases:
        case.attempts.sort(key=lambda trial: trial.attempt)
    unfinished = not all(planned.result.finished for planned in plan)
    report.interrupted = unfinished and not is_whole
    report.stopped = scheduler.stop_reason if unfinished else None
    report.objections += _unapplied_models(plan)
    report.duration_ms = (time.perf_counter() - began) * 1000
