"""Turn checked eval files into a plan. The agent and the judge are imported here."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from agentic_test.api.setup import recording_setup
from agentic_test.cassette.options import Arguments, resolve_options
from agentic_test.errors import SettingsError
from agentic_test.evals.agents import COMMAND_NOTE, CommandAgent, SimulatedUser, check_agent
from agentic_test.evals.cases import EvalCase, Step
from agentic_test.evals.execution.config import AgentSpec, RunConfig
from agentic_test.evals.execution.scheduler import PlannedCase, result_for
from agentic_test.evals.files.finding import eval_folders
from agentic_test.evals.files.layouts import ShortTest, SimulatedUserStep, UserStep
from agentic_test.evals.files.loading import FileCase, agent_name
from agentic_test.evals.judging.configured import (
    configured_embedder,
    configured_judge,
    configured_model,
)
from agentic_test.evals.suite import URL_NOTE, call_setup
from agentic_test.evals.takes import FileTakes
from agentic_test.evals.variants import Variant
from agentic_test.patching import variables_set
from agentic_test.project.schema import Agent
from agentic_test.project.settings import Project
from agentic_test.redaction.messages import without_credentials
from agentic_test.tools.nodes import NodeSet

UPDATE_COMMAND = "agentic-test run --mode update"


@dataclass(frozen=True)
class Overrides:
    """The flags that override what the files say."""

    repeats: int | None = None
    min_pass_rate: float | None = None
    strict_mocks: bool = False
    # True if only some of the project's cases are run.
    is_partial: bool = True
    retries: int | None = None
    max_cost: float | None = None


def agent_settings(project: Project, name: str) -> Agent:
    """The settings of an agent that is given by its name, import path or URL."""
    agents = project.settings.agents
    if name in agents:
        return agents[name]
    same = (agent for agent in agents.values() if name in (agent.target, agent.url))
    way: dict[str, Any] = {"url" if name.startswith(("http://", "https://")) else "target": name}
    return next(same, None) or Agent.model_construct(**way)


class Planner:
    """Makes runnable cases from file cases. It imports each agent and the judge once."""

    def __init__(self, project: Project, overrides: Overrides | None = None) -> None:
        self.project, self.overrides = project, overrides or Overrides()
        self._agent_specs: dict[str, AgentSpec] = {}
        self._objects: dict[tuple[object, str | None], Any] = {}
        self.takes = FileTakes(project, eval_folders(project))
        self._is_set_up = False
        self._started = time.time()

    def config(self, arguments: Arguments | None = None, remedy: str | None = None) -> RunConfig:
        """What the trials of a run share. `remedy` is the command that updates a stale take."""
        options = resolve_options(arguments or {}, self.project)._replace(remedy=remedy)
        settings, retries = self.project.settings, self.overrides.retries
        return RunConfig(
            options,
            NodeSet(self.project),
            timeout=settings.timeout,
            retries=settings.retries if retries is None else retries,
            max_cost=self.overrides.max_cost,
        )

    def load(self, import_path: str) -> Any:
        """The object at an import path."""
        return self._loaded(Project.load, import_path)

    def judge(self, name: str | None = None) -> Any:
        """The judge with this name, or the one from the settings."""
        return self._loaded(configured_judge, name)

    def embedder(self, name: str | None = None) -> Any:
        """The embedder with this name, or the one from the settings."""
        return self._loaded(configured_embedder, name)

    def _loaded(self, load: Callable[[Project, Any], Any], name: Any) -> Any:
        if not isinstance(name, str | None):
            raise SettingsError(f'{name!r} is not written as "provider:model" or "module:name".')
        if (load, name) not in self._objects:
            self._objects[load, name] = load(self.project, name)
        return self._objects[load, name]

    def agent_spec(self, name: str) -> AgentSpec:
        """The agent with this name, import path or URL."""
        if name not in self._agent_specs:
            settings = agent_settings(self.project, name)
            with self._recording_setup(f"import-{name}"):
                self._agent_specs[name] = self._load(settings)
            self._set_up()
        return self._agent_specs[name]

    def _recording_setup(self, name: str) -> AbstractContextManager[None]:
        options = resolve_options({}, self.project, import_late=True)._replace(
            remedy=UPDATE_COMMAND
        )
        path = self.takes.of_setup(name)
        return recording_setup(
            path, options, started=self._started, is_partial=self.overrides.is_partial
        )

    def _set_up(self) -> None:
        """Call the setting `setup`, once."""
        if (import_path := self.project.settings.setup) and not self._is_set_up:
            self._is_set_up = True
            with self._recording_setup("setup"):
                call_setup(self.project.load(import_path))

    def _load(self, settings: Agent) -> AgentSpec:
        agent: Any = settings.url
        if settings.command:
            agent = CommandAgent(settings.command, self.project)
        if path := settings.target or settings.factory:
            agent = self.project.load(path)
            try:
                check_agent(agent)
            except TypeError as error:
                raise SettingsError(f'"{path}" is not an agent. {error}') from None
        make = agent if settings.factory else lambda: agent
        deps = settings.deps and self.project.load(settings.deps)
        return AgentSpec(make, settings.handoff_tools, bool(settings.factory), deps)

    def _steps(self, case: FileCase) -> Iterator[Step]:
        if isinstance(case.spec, ShortTest):
            yield from case.spec.said
            yield from (c.load_named(self) if case.enabled else c for c in case.spec.checks())
            return
        judge = self.judge() if case.enabled and case.needs_judge else None
        for step in case.spec.steps:
            if isinstance(step, SimulatedUserStep):
                model: Any = configured_model(self.project) if case.enabled else None
                yield SimulatedUser(model, step.goal, step.persona, step.max_turns)
            else:
                yield step.text if isinstance(step, UserStep) else step.check(judge)

    def plan(self, case: FileCase, variant: Variant | None = None) -> PlannedCase:
        """The runnable form of one case, under a variant if one is given."""
        if variant is None:
            return self._plan(case)
        try:
            agent = agent_name(self.project, variant.agent) if variant.agent else case.agent
        except ValueError as error:
            raise SettingsError(
                f"{self.project.place('variants', variant.name)}: {error}"
            ) from None
        with variables_set(variant.environment):  # An agent of its own reads them at its import.
            return variant.applied_to(self._plan(replace(case, agent=agent)))

    def _plan(self, case: FileCase) -> PlannedCase:
        spec, overrides = case.spec, self.overrides
        # This comes first, because a judge may be in the agent's module.
        agent_spec = self.agent_spec(case.agent) if case.enabled else AgentSpec(lambda: None)
        least = spec.min_pass_rate if overrides.min_pass_rate is None else overrides.min_pass_rate
        built = EvalCase(
            case.name,
            tuple(self._steps(case)),
            min_pass_rate=least,
            advisory=spec.advisory,
            enabled=case.enabled,
            mocks=case.mocks,
            strict_mocks=overrides.strict_mocks or isinstance(spec, ShortTest),
            file=case.file,
            vars=spec.vars,
            reference=spec.reference,
            tags=spec.tags,
            threshold=spec.threshold,
            row=case.row,
        )
        result = result_for(built, overrides.repeats or spec.repeats)
        result.agent = without_credentials(case.agent)
        result.whole_file = not isinstance(spec, ShortTest)
        agent = agent_settings(self.project, case.agent)
        result.notes += [URL_NOTE] if agent.url else []
        if (agent.url or agent.command) and self.project.settings.nodes:
            result.notes.append(COMMAND_NOTE)
        return PlannedCase(built, agent_spec, self.takes.of_case(case), result)
