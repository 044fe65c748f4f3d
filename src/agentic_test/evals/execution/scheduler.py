"""Run the trials of many cases concurrently."""

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_test.cassette.take import TakePath
from agentic_test.errors import FakeError
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.execution.config import AgentSpec, RunConfig
from agentic_test.evals.execution.trial import run_trial
from agentic_test.evals.executor import started_loop
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.evals.results.report import EvalReport
from agentic_test.tools.nodes import mock_problem
from agentic_test.wire import interception, scope
from agentic_test.wire.frameworks import TOOL_HOOKS
from agentic_test.wire.handoffs import QUEUE_WATCHER

Listener = Callable[[CaseResult, Trial], None]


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

    def take(self, number: int) -> TakePath | None:
        """Where the take of this attempt is, if the case has takes."""
        name = f"take-{number}.json"
        if self.takes is None:
            return None
        return TakePath(self.takes / name, self.older_takes / name if self.older_takes else None)


def result_for(case: EvalCase, repeats: int) -> CaseResult:
    """An empty result for a case, which its trials will fill."""
    return CaseResult(
        name=case.name,
        file=case.file,
        advisory=case.advisory,
        repeats=repeats if case.enabled else 0,
        min_pass_rate=case.min_pass_rate,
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


def _tasks(config: RunConfig) -> set[Any]:
    loop = config.loop or started_loop()
    return interception.pending_tasks(loop) if loop else set()


def run_plan(
    plan: Sequence[PlannedCase],
    report: EvalReport,
    config: RunConfig,
    concurrency: int,
    listener: Listener,
) -> None:
    """Fill the report. After Ctrl-C it holds the trials that had finished, and says so.

    Each trial runs in a thread and a context of its own, and the listener is called in this one.
    """
    for planned in plan:
        for name, mock in planned.case.mocks.items():
            if problem := mock_problem(name, mock, config.nodes.nodes):
                raise FakeError(f'In the case "{planned.case.name}", {problem}')
    jobs = deque((p, number + 1) for p in plan for number in range(p.result.repeats))
    waiting, began = len(jobs), time.perf_counter()
    finished: queue.SimpleQueue[tuple[CaseResult, Trial] | BaseException] = queue.SimpleQueue()
    handlers, certain = scope.owners()
    with scope.using(handlers if certain else scope.inherited()):
        origin = contextvars.copy_context()

    def work() -> None:
        while not config.cancelled.is_set():
            try:
                planned, number = jobs.popleft()
            except IndexError:
                return
            take = planned.take(number)
            try:
                trial = origin.copy().run(
                    run_trial, planned.case, planned.agent_spec, config, take, number
                )
            except BaseException as error:
                finished.put(error)
                return
            finished.put((planned.result, trial))

    watching_queues = QUEUE_WATCHER.held() if concurrency > 1 else nullcontext()
    with (
        interception.activated(),
        config.nodes.in_place(),
        TOOL_HOOKS.held(),
        watching_queues,
        _for_late_tasks(config),
    ):
        try:
            for _ in range(min(concurrency, waiting)):
                threading.Thread(target=work, name="agentic-test trial", daemon=True).start()
            while waiting and not config.cancelled.is_set():
                try:
                    item = finished.get(timeout=0.1)  # An endless wait ignores Ctrl-C on Windows.
                except queue.Empty:
                    continue
                if isinstance(item, BaseException):
                    raise item
                item[0].attempts.append(item[1])
                waiting -= 1
                listener(*item)
        except KeyboardInterrupt:
            pass
        finally:
            if waiting:
                config.cancelled.set()
    for case in report.cases:
        case.attempts.sort(key=lambda trial: trial.attempt)
    report.interrupted, report.duration_ms = waiting > 0, (time.perf_counter() - began) * 1000
