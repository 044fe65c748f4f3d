"""Run the attempts of many cases concurrently."""

import contextvars
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any

from agentic_test.errors import FakeError, SettingsError
from agentic_test.evals.checks.check import Check, runs_own_code
from agentic_test.evals.execution import frozen
from agentic_test.evals.execution.attempt import Attempt
from agentic_test.evals.execution.faults import attempts_at
from agentic_test.evals.execution.libraries import guarding_imports, import_libraries
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.planner import PlannedCase
from agentic_test.evals.execution.variants import SIGNING_CLIENTS
from agentic_test.evals.executor import (
    Resumable,
    RunningCall,
    Timeouts,
    Workers,
    blocking,
    started_loop,
)
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.retries import Throttle
from agentic_test.files import while_syncing
from agentic_test.pages.progress import progress_bar
from agentic_test.patching import variables_set
from agentic_test.project.run import current_run
from agentic_test.tools.nodes import mock_problem
from agentic_test.trace.cost import NEEDS_EXTRA, has_prices
from agentic_test.wire import interception, scope
from agentic_test.wire.handoffs import QUEUE_WATCHER
from agentic_test.wire.tool_dispatch import TOOL_HOOKS

Listener = Callable[[CaseResult, Trial], None]
# How often results are collected, and the timeouts of async agents are checked.
_POLL_SECONDS = 0.02


def _tasks(options: RunOptions) -> set[Any]:
    loop = options.loop or started_loop()
    return interception.pending_tasks(loop) if loop else set()


class _Scheduler:
    """Starts attempts as the throttle allows, and moves each on whenever it can go further.

    An attempt has a context of its own. While its async agent works, it has no thread.
    """

    def __init__(
        self, plan: Sequence[PlannedCase], options: RunOptions, cancelled: threading.Event
    ) -> None:
        # With frozen tools: the options of each planned case, by its id.
        self._frozen = {
            id(planned): frozen.for_case(planned.case, planned.agent, planned.takes, options)
            for planned in plan
            if options.frozen_tools and planned.case.enabled and planned.takes
        }
        self._has_results = False
        self._options, self._cancelled = options, cancelled
        self._throttle, self._workers = Throttle(options.concurrency), Workers(options.concurrency)
        self._jobs: deque[tuple[PlannedCase, int]] = deque()
        self._running = 0
        self._awaited: set[RunningCall] = set()
        self._under_way: set[Attempt] = set()
        self._finished: deque[tuple[CaseResult, Trial] | BaseException] = deque()
        self._has_listeners = False
        # An item wakes the thread of `run` early. Without listeners, a result can wait for a poll.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # Why no further attempt starts.
        self.stop_reason = options.ledger.refusal()
        handlers, certain = scope.owners()
        with scope.using(handlers if certain else scope.inherited()):
            self._origin = contextvars.copy_context()
        self._origin.run(while_syncing.set, blocking)
        self._strand = scope.current_strand()

    def run(self, plan: Iterable[PlannedCase], listeners: Sequence[Listener]) -> None:
        """Run these cases' attempts, and call the listeners in this thread for each that ends."""
        self._jobs += ((p, number + 1) for p in plan for number in range(p.result.repeats))
        self._has_listeners, next_check = bool(listeners), 0.0
        timeouts = Timeouts(self._options.loop)
        try:
            while self._start_more() and not self._cancelled.is_set():
                with suppress(queue.Empty):
                    self._wake_ups.get(timeout=_POLL_SECONDS)
                self._hand_over(listeners)
                if self._options.timeout and (now := time.perf_counter()) > next_check:
                    next_check = now + _POLL_SECONDS
                    timeouts.check(list(self._awaited))
        except KeyboardInterrupt:
            self._hand_over(listeners)
            raise

    def _hand_over(self, listeners: Sequence[Listener]) -> None:
        """Put the attempts that have ended by now into their results."""
        for _ in range(len(self._finished)):
            item = self._finished.popleft()
            if isinstance(item, BaseException):
                raise item
            item[0].attempts.append(item[1])
            for listener in listeners:
                listener(*item)

    def close(self) -> None:
        """Cancel the async agents that are still at work, and let the threads end."""
        for running in list(self._awaited):
            running.cancel()
        self._workers.close()
        # A sync agent cannot be cancelled, and the process may exit before the others have ended.
        for attempt in list(self._under_way):
            attempt.abandon()

    def _start_more(self) -> bool:
        """Start what may start. False if there is nothing left to wait for."""
        with self._lock:
            may_start = not (self.stop_reason or self._cancelled.is_set())
            while may_start and self._jobs and self._running < self._throttle.limit:
                self._running += 1
                work, context = self._attempt(*self._jobs.popleft()), self._origin.copy()
                job = scope.Job(context.run(scope.to_pass_on), pooled=False)
                # This thread's strand may be that of the last attempt, and a chain would only grow.
                job.strand = self._strand.child()
                # Its request is then on its way while the attempts before it are checked and saved.
                self._workers.submit(partial(self._advance, work, context, job), is_urgent=True)
            return bool(self._running or self._finished)

    def _attempt(self, planned: PlannedCase, number: int) -> Resumable[tuple[CaseResult, Trial]]:
        case, options = planned.case, self._options
        take = planned.takes.take(number) if planned.takes else None
        if take and options.frozen_tools:
            options, take = self._frozen[id(planned)], take._replace(is_required=False)
        # A check may use what the factory made, such as a sqlite connection, which needs its
        # thread.
        keeps_thread = planned.agent.is_factory and options.timeout is None
        keeps_thread = keeps_thread and any(
            isinstance(step, Check) and runs_own_code(step) for step in case.steps
        )
        attempts = attempts_at(case, planned.agent, options, take, self._throttle, self._cancelled)
        for attempt in attempts:
            self._under_way.add(attempt)
            with attempt:
                for step in case.steps:
                    if keeps_thread:
                        attempt.play(step)
                    else:
                        yield from attempt.playing(step)
            self._under_way.discard(attempt)
        if options.frozen_tools:
            self._raise_if_refused_at_once(attempt)
        if refusal := attempt.monitor.wrong_key():
            reason = f"a provider refused the key or its account ({refusal}). Check the key"
            self.stop_reason = self.stop_reason or reason
        self.stop_reason = self.stop_reason or options.ledger.refusal()
        return planned.result, attempt.record(number)

    def _raise_if_refused_at_once(self, attempt: Attempt) -> None:
        """The run does not start if its first request offers a tool that would run for real."""
        error = attempt.monitor.cassette_error()
        if isinstance(error, SettingsError) and not (self._has_results or attempt.run.steps):
            raise SettingsError(attempt.redacted(str(error)))
        self._has_results = True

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
                self._finished.append(end.value if isinstance(end, StopIteration) else end)
                self._running -= 1
            self._start_more()
            if self._has_listeners or not self._running or not isinstance(end, StopIteration):
                self._wake_ups.put(None)
            return

        def resume() -> None:
            self._awaited.discard(running)
            self._workers.submit(partial(self._advance, work, context, job))

        self._awaited.add(running)
        running.when_ended(resume)


def check_before_start(plan: Sequence[PlannedCase], options: RunOptions) -> None:
    """Raise if the limit on the cost cannot be kept, or a mock does not fit its node."""
    if options.max_cost is not None and not has_prices():
        raise SettingsError(f"A limit on the cost cannot be kept: {NEEDS_EXTRA}.")
    nodes = options.nodes.nodes
    for planned in plan:
        for name, mock in planned.case.mocks.items():
            if problem := mock_problem(name, mock, nodes):
                raise FakeError(f'In the case "{planned.case.name}", {problem}')


def _unapplied_models(plan: Sequence[PlannedCase]) -> Iterator[str]:
    """A model that no call was sent to would seem to be as good as the agent's own."""
    ran = (p for p in plan if any(attempt.outcome != "stale" for attempt in p.result.attempts))
    for choice in dict.fromkeys(planned.agent.model for planned in ran):
        if choice and choice.problem:
            yield choice.problem


@contextmanager
def ready_for(plan: Sequence[PlannedCase], options: RunOptions) -> Iterator[None]:
    """Import, patch and hold in place for the whole run what its attempts need."""
    with ExitStack() as stack:
        stack.enter_context(guarding_imports())
        import_libraries(plan, options)
        stack.enter_context(interception.activated())
        stack.enter_context(options.nodes.in_place())
        stack.enter_context(TOOL_HOOKS.held())
        if options.concurrency > 1:
            stack.enter_context(QUEUE_WATCHER.held())
        if any(planned.agent.model for planned in plan):
            stack.enter_context(SIGNING_CLIENTS.held())
        # Keep intercepting for the asyncio tasks that agents start and leave running.
        earlier = _tasks(options)
        stack.callback(lambda: interception.hold_until_done(_tasks(options) - earlier))
        yield


def run_plan(
    plan: Sequence[PlannedCase],
    report: EvalReport,
    options: RunOptions,
    *listeners: Listener,
    cancelled: threading.Event | None = None,
    shows_progress: bool = True,
) -> None:
    """Fill the report. After Ctrl-C it holds the attempts that had finished, and says so."""
    check_before_start(plan, options)
    cancelled = cancelled or threading.Event()
    scheduler = _Scheduler(plan, options, cancelled)
    with ExitStack() as stack:
        if shows_progress and sys.stderr.isatty():
            total = sum(case.repeats for case in report.cases)
            advance = stack.enter_context(progress_bar(report.name, total))
            listeners = (lambda *_: advance(), *listeners)
        stack.enter_context(ready_for(plan, options))
        is_whole, began = False, time.perf_counter()
        try:
            # The environment is the whole process's, so such variants take turns.
            for environment, cases in groupby(plan, lambda planned: planned.environment):
                with variables_set(environment):
                    scheduler.run(cases, listeners)
            is_whole = not cancelled.is_set()
        except KeyboardInterrupt:
            pass
        finally:
            if not is_whole:
                cancelled.set()
            scheduler.close()
    for case in report.cases:
        case.attempts.sort(key=lambda attempt: attempt.attempt)
    report.spent = options.ledger.close()
    if not all(planned.result.finished for planned in plan):
        report.interrupted, report.stopped = not is_whole, scheduler.stop_reason
    # The last calls, or those under way together, may have gone far beyond the limit.
    report.stopped = report.stopped or options.ledger.refusal()
    report.objections += _unapplied_models(plan)
    report.duration_ms = (time.perf_counter() - began) * 1000
    current_run().note_use()
    for notify in current_run().on_report:
        notify(report)
