"""`EvalSuite`: run cases against an agent."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Unpack, cast

from agentic_test.api.cassette import StrPath
from agentic_test.api.setup import cassette_or_fake_is_open, recording_setup
from agentic_test.cassette.guard import LiveCallGuard
from agentic_test.cassette.options import Arguments, Options, resolve_options
from agentic_test.errors import AgenticTestError, SettingsError
from agentic_test.evals.agents import check_agent
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.execution.config import AgentSpec, RunConfig
from agentic_test.evals.execution.monitor import Budget
from agentic_test.evals.execution.progress import progress_bar
from agentic_test.evals.execution.scheduler import PlannedCase, report_for, result_for, run_plan
from agentic_test.evals.executor import TrialExecutor
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.takes import SuiteTakes
from agentic_test.evals.variants import of_models
from agentic_test.project.settings import find_project
from agentic_test.redaction.messages import redact_message
from agentic_test.tools.nodes import NodeSet
from agentic_test.tracebacks import error_location
from agentic_test.wire import interception

URL_NOTE = "Its agent is a URL, so a take holds its replies: only mode live tests the agent itself."


def call_setup(setup: Callable[[], Any], loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Call a set-up function. An async one runs on the event loop that the trials will use."""
    try:
        TrialExecutor(loop).call(setup)
    except (Exception, SystemExit) as error:
        if isinstance(error, AgenticTestError):
            raise
        cause = redact_message(f"{type(error).__name__}: {error}")
        raise SettingsError(
            f"The setup function failed at {error_location(error)}: {cause}"
        ) from error


class RunOptions(Arguments, total=False):
    """The keyword arguments of `EvalSuite.run`."""

    factory: Callable[[], Any] | None
    setup: Callable[[], Any] | None
    repeat: int | None
    concurrency: int
    timeout: float | None
    budget: Budget | None
    cassettes: StrPath | None
    handoff_tools: Sequence[str]
    deps: Any
    models: Sequence[str]
    retries: int | None
    max_cost: float | None


class EvalSuite:
    """A named set of eval cases."""

    def __init__(self, name: str, cases: Iterable[EvalCase]) -> None:
        self.name, self.cases = name, list(cases)
        self._defined_in = sys._getframe(1).f_code.co_filename  # noqa: SLF001
        if not self.cases:
            raise ValueError(f'The suite "{name}" is empty: it has no case, so it cannot pass.')
        counts = Counter((case.file, case.name) for case in self.cases)
        if twice := [name for (_, name), count in counts.items() if count > 1]:
            raise ValueError(f'Two cases are named "{twice[0]}", and would share their takes.')

    def run(self, agent: Any = None, **options: Unpack[RunOptions]) -> EvalReport:
        """Run each case `repeat` times against `agent`, or against a fresh one from `factory`.

        `concurrency` trials run side by side (1 by default). `timeout`, in seconds, and `budget`
        bound each trial's agent. `cassettes` is the folder for the takes, to which the arguments of
        `use_cassette` apply. `setup` is called once before the trials, and has a take of its own.
        `deps` builds the agent's dependencies from a case's `vars`. Each of `models` runs all
        cases. A call that meets a rate limit or an outage is tried again `retries` times, and no
        trial starts once live calls have cost `max_cost` US dollars. Ctrl-C returns the finished
        trials.
        """
        _, start = self._prepare(agent, options, None)
        return start()

    async def arun(self, agent: Any = None, **options: Unpack[RunOptions]) -> EvalReport:
        """Like `run`, but async agents and judges use the running event loop."""
        config, start = self._prepare(agent, options, asyncio.get_running_loop())
        try:
            return await asyncio.to_thread(start)
        finally:
            config.cancelled.set()

    def _recording_setup(
        self, takes: SuiteTakes | None, options: Options
    ) -> AbstractContextManager[None]:
        if not takes:
            guard = LiveCallGuard(options, hides_others=False)
            return nullcontext() if cassette_or_fake_is_open() else interception.attached(guard)
        path = takes.of_setup("setup")
        return recording_setup(path, options, started=time.time(), is_partial=False)

    def _prepare(
        self, agent: Any, options: RunOptions, loop: asyncio.AbstractEventLoop | None
    ) -> tuple[RunConfig, Callable[[], EvalReport]]:
        factory, repeat = options.get("factory"), options.get("repeat")
        concurrency, timeout = options.get("concurrency", 1), options.get("timeout")
        if (agent is None) == (factory is None):
            raise TypeError("Give either an agent or factory=.")
        if factory is None:
            check_agent(agent)
        if concurrency < 1 or any(value is not None and value <= 0 for value in (repeat, timeout)):
            raise ValueError("repeat, concurrency and timeout must be greater than 0.")
        if not any(case.enabled for case in self.cases):
            raise ValueError(f'The suite "{self.name}" has no enabled case, so it cannot pass.')
        ours = RunOptions.__annotations__.keys() - Arguments.__annotations__.keys()
        project = find_project()
        resolved = resolve_options(
            cast(Arguments, {k: v for k, v in options.items() if k not in ours}), project
        )
        retries, max_cost = options.get("retries"), options.get("max_cost")
        if (retries or 0) < 0 or not (max_cost is None or max_cost > 0):
            raise ValueError("retries must be 0 or more, and max_cost greater than 0.")
        config = RunConfig(
            resolved,
            NodeSet(project),
            options.get("budget") or Budget(),
            timeout,
            retries=project.settings.retries if retries is None else retries,
            max_cost=max_cost,
            loop=loop,
        )
        handoff_tools, deps = options.get("handoff_tools", ()), options.get("deps")
        agent_spec = AgentSpec(factory or (lambda: agent), handoff_tools, bool(factory), deps)
        folder = options.get("cassettes")
        takes = None
        if folder:
            takes = SuiteTakes(Path(folder), self.name, self.cases, self._defined_in)
        plan = []
        for case in self.cases:
            result = result_for(case, repeat or case.repeats or 1)
            result.notes += [URL_NOTE] if folder and isinstance(agent, str) else []
            plan.append(
                PlannedCase(case, agent_spec, takes.of_case(case) if takes else None, result)
            )
        if models := options.get("models"):
            variants = of_models([models] if isinstance(models, str) else models)
            plan = [variant.applied_to(planned) for planned in plan for variant in variants]

        def start() -> EvalReport:
            if setup := options.get("setup") or (project.settings.setup if project.table else None):
                with self._recording_setup(takes, resolved):
                    call_setup(project.load(setup) if isinstance(setup, str) else setup, loop)
            report = report_for(self.name, plan)
            with progress_bar(self.name, sum(case.repeats for case in report.cases)) as advance:
                run_plan(plan, report, config, concurrency, lambda *_: advance())
            return report

        return config, start
