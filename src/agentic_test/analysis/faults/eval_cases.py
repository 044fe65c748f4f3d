"""The sweep of a case from an eval file: its first take, mocks and turns, and no checks."""

import contextvars
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from agentic_test.analysis.faults.report import SweepReport
from agentic_test.branching.branch import PlainReplay
from agentic_test.branching.fault_runs import (
    FaultCause,
    FaultResult,
    FaultRun,
    answer_texts,
    planned_runs,
    run_each,
)
from agentic_test.branching.faults import EndlessAgent
from agentic_test.branching.hangs import HANG_SECONDS
from agentic_test.cassette.interactions import AnyRequest
from agentic_test.cassette.lookup import Source
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.errors import CassetteError, CassetteNotExhaustedError, SettingsError
from agentic_test.evals.checks.check import Check
from agentic_test.evals.execution.faults import WatchedAttempt
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.planner import PlannedCase
from agentic_test.evals.messages import Approval, Resume, Said, read_history
from agentic_test.files import relative
from agentic_test.patching import variables_set
from agentic_test.trace.nodes import plain

_ELSEWHERE = {"url": "at a URL", "command": "in another process"}


def _as_written(said: Said, folder: Path) -> Any:
    """A message as an eval file in this folder has it."""
    if isinstance(said, Approval):
        return {"approve": said.approved}
    if isinstance(said, Resume):
        return {"resume": said.value}
    if not said.attachments:
        return said.text
    paths = [relative(one.path, folder) if one.path else one.name for one in said.attachments]
    return {"text": said.text, "files": paths}


class _SweptAttempt(WatchedAttempt):
    @property
    def said(self) -> list[Said]:
        """The messages and answers that the agent was given."""
        return [turn.said for turn in self.run.turns if turn.said]

    def redacted_data(self, value: Any) -> Any:
        return self._redactor.data(value)

    def problem(self, plain: PlainReplay | None) -> str | None:
        """Why a plain replay shows that the take cannot be swept."""
        is_unfinished = isinstance(self._problem, CassetteNotExhaustedError)
        if plain and is_unfinished and not plain.unused_steps():  # The rest may be the checks'.
            plain.recorder.clear_errors()
        if self._outcome()[0] == "failed" and not (self.run.error or self._uncertain):
            return None
        return self.error()


class _GuardedReplay(PlainReplay):
    def check_offer(self, request: AnyRequest) -> None:
        """With `realTools`, the case itself refuses each tool that is neither mocked nor named."""


class CaseSweep:
    """The sweep of one case: `plan` it, and then `run` it.

    `agent` is the name that its ready tests must give, if that is not the default.
    """

    def __init__(
        self,
        planned: PlannedCase,
        options: RunOptions,
        safe_to_repeat: Sequence[str],
        agent: str | None,
    ) -> None:
        self._planned, self._options, self._agent = planned, options, agent
        self._safe_to_repeat = [*safe_to_repeat, *planned.case.safe_to_repeat]
        case, variant = planned.case, planned.result.variant
        self.name = f"{case.file}: {case.name}" + (f" [{variant}]" if variant else "")
        if where := _ELSEWHERE.get(planned.agent.kind):
            raise SettingsError(
                f"{self.name} cannot be swept: its agent is {where}, where we can neither keep a "
                "tool from running nor see what it raises. Give it as a Python object with "
                "--agent module:attribute, or leave the case out."
            )
        self._cassette = options.cassette.only_replaying("the sweep")
        self.runs: list[FaultRun] = []

    @property
    def _take(self) -> Source:
        assert self._planned.takes
        return self._planned.takes.take(1)

    def _attempt(self, cassette: Options, timeout: float | None) -> _SweptAttempt:
        planned, options = self._planned, self._options.with_cassette(cassette)
        vars(options)["timeout"] = timeout
        return _SweptAttempt(planned.case, planned.agent, options, self._take)

    def plan(self) -> None:
        """Run the case with no fault. Raises CassetteError unless that replays every step.

        Raises SettingsError if a tool could run for real.
        """
        Recorder(self._take, self._cassette)  # It raises if the take cannot be read.
        with variables_set(self._planned.environment):
            started = time.monotonic()
            contextvars.copy_context().run(self._replay)
            self._seconds = HANG_SECONDS + time.monotonic() - started

    def _replay(self) -> None:
        case, plain = self._planned.case, None

        def attached(recorder: Recorder) -> AbstractContextManager[object]:
            nonlocal plain
            plain = PlainReplay(recorder, case.mocks)
            if case.real_tools is not None:
                plain = _GuardedReplay(recorder)
            return plain.attached()

        self._usual = self._attempt(self._cassette._replace(branch=attached), self._options.timeout)
        with self._usual:
            for step in case.steps:
                if not isinstance(step, Check):
                    self._usual.play(step)
        if plain and plain.refusal:
            raise SettingsError(f"{self.name}: {plain.refusal}")
        if problem := self._usual.problem(plain):
            raise CassetteError(problem)
        if plain:
            self.runs = planned_runs(plain, self._safe_to_repeat)

    def _run(self, one: FaultRun) -> FaultResult | None:
        """A simulated user says what it said in the take, and is not asked again."""
        usual = self._usual
        with (attempt := self._attempt(one.options(self._cassette), None)):
            running = None
            try:
                with one.limit.within(self._seconds):
                    for said in usual.said:
                        for running in attempt.playing(said):
                            running.wait()
            except EndlessAgent as error:
                attempt.raised = error
                if running:
                    running.cancel()
        return one.result(attempt.answer, attempt.raised, answer_texts(usual.answer))

    def run(self, count_run: Callable[[], None]) -> SweepReport:
        """Sweep it."""
        with variables_set(self._planned.environment):
            results, untested = run_each(
                self.runs, lambda one: contextvars.copy_context().run(self._run, one), count_run
            )
        return SweepReport(self._usual.redacted(self.name), results, self._ready_test, untested)

    def _ready_test(self, result: FaultResult, cause: FaultCause) -> str:
        """An eval file that fails as long as the fault of `result` leads to this cause."""
        case, usual = self._planned.case, self._usual
        folder = (self._options.project.root / (case.file or "")).parent
        test: dict[str, Any] = {
            "name": f"{case.name}, no {cause.name} after {result.fault} at step {result.step}",
            "history": list(map(asdict, read_history(case.history))),
            "messages": [_as_written(said, folder) for said in usual.said],
            "vars": dict(case.vars),
            "nodeMocks": {name: mock.as_written() for name, mock in case.mocks.items()},
        }
        test = {key: value for key, value in usual.redacted_data(plain(test)).items() if value}
        if case.budget:
            test["budget"] = {key: n for key, n in asdict(case.budget).items() if n is not None}
        if case.real_tools is not None:
            test["realTools"] = list(case.real_tools)
        test["faults"] = {result.step: result.fault}
        test["finding"] = cause.name
        if cause.outcome == "repeated_tool" and self._safe_to_repeat:
            test["safeToRepeat"] = self._safe_to_repeat
        test["expect"] = {"succeeded": True}
        document: dict[str, Any] = {"agent": self._agent} if self._agent else {}
        yaml, text = YAML(), StringIO()
        yaml.indent(mapping=2, sequence=4, offset=2)
        yaml.width = sys.maxsize
        yaml.dump(document | {"tests": [test]}, text)
        return usual.redacted(text.getvalue().rstrip())
