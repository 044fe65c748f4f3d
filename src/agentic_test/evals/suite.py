"""`EvalSuite`: run cases against an agent."""

import asyncio
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast

from agentic_test.api.cassette import StrPath
from agentic_test.cassette.options import Arguments
from agentic_test.evals.agents.kinds import check_agent
from agentic_test.evals.budget import Budget
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.execution.options import AgentSpec, RunOptions
from agentic_test.evals.execution.planner import PlannedCase, Planner, report_for
from agentic_test.evals.execution.scheduler import run_plan
from agentic_test.evals.execution.variants import Variant, of_models
from agentic_test.evals.results.report import EvalReport
from agentic_test.evals.takes import SuiteTakes
from agentic_test.project.settings import find_project


class RunArguments(Arguments, total=False):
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
    frozen_tools: bool


def _run_options(given: RunArguments, loop: asyncio.AbstractEventLoop | None) -> RunOptions:
    ours = RunArguments.__annotations__.keys() - Arguments.__annotations__.keys()
    options = RunOptions(
        find_project(),
        cast(Arguments, {name: value for name, value in given.items() if name not in ours}),
        concurrency=given.get("concurrency", 1),
        timeout=given.get("timeout"),
        budget=given.get("budget") or Budget(),
        retries=given.get("retries"),
        max_cost=given.get("max_cost"),
        repeats=given.get("repeat"),
        is_partial=False,
        loop=loop,
        frozen_tools=given.get("frozen_tools", False),
    )
    options.resolve()
    return options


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

    def run(self, agent: Any = None, **options: Unpack[RunArguments]) -> EvalReport:
        """Run each case `repeat` times against `agent`, or against a fresh one from `factory`.

        `concurrency` attempts run side by side (1 by default). `timeout`, in seconds, and `budget`
        bound each attempt's agent. `cassettes` is the folder for the takes, to which the arguments
        of `use_cassette` apply. `setup` is called once before the attempts, and has a cassette of
        its own. `deps` builds the agent's dependencies from a case's `vars`. Each of `models` runs
        all cases. A call that meets a rate limit or an outage is tried again `retries` times, and
        no call is made once live calls have cost `max_cost` US dollars. With `frozen_tools`, the
        model is live, and only a case's takes and mocks answer its tools. Ctrl-C returns the
        finished attempts.
        """
        return self._run(agent, options, _run_options(options, None))

    async def arun(self, agent: Any = None, **options: Unpack[RunArguments]) -> EvalReport:
        """Like `run`, but async agents and judges use the running event loop."""
        resolved, cancelled = _run_options(options, asyncio.get_running_loop()), threading.Event()
        try:
            return await asyncio.to_thread(self._run, agent, options, resolved, cancelled)
        finally:
            cancelled.set()

    def _run(
        self,
        agent: Any,
        given: RunArguments,
        options: RunOptions,
        cancelled: threading.Event | None = None,
    ) -> EvalReport:
        if (agent is None) == ((factory := given.get("factory")) is None):
            raise TypeError("Give either an agent or factory=.")
        spec = AgentSpec(agent, given.get("handoff_tools", ()), given.get("deps"))
        if factory is None:
            check_agent(agent)
        else:
            spec = replace(spec, target=factory, is_factory=True)
        if not any(case.enabled for case in self.cases):
            raise ValueError(f'The suite "{self.name}" has no enabled case, so it cannot pass.')
        takes = None
        if folder := given.get("cassettes"):
            takes = SuiteTakes(Path(folder), self.name, self._defined_in)
        elif options.frozen_tools:  # No take can be found there, so only mocks answer.
            takes = SuiteTakes(Path(os.devnull), self.name, self._defined_in)
        planner, models = Planner(options, takes), given.get("models")
        variants: list[Variant | None] = [None]
        if models:
            variants = [*of_models([models] if isinstance(models, str) else models)]
        plan: list[PlannedCase] = []
        for case in self.cases:
            own = takes.of_case(case) if takes else None
            plan += (planner.plan(case, spec, own, variant) for variant in variants)
        planner.set_up(options.cassette, given.get("setup"))
        report = report_for(self.name, plan)
        run_plan(plan, report, options, cancelled=cancelled)
        if takes:
            report.objections += takes.commit()
        return report
