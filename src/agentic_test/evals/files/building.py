"""Turn the checked cases of eval files into eval cases. The agent and judge are imported here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from agentic_test.cassette.options import Options, resolve_options
from agentic_test.cassette.transaction import Transaction
from agentic_test.dialects.placeholders import placeholders_for_run
from agentic_test.errors import SettingsError
from agentic_test.evals.agents.kinds import check_agent
from agentic_test.evals.agents.remote import CommandAgent
from agentic_test.evals.agents.simulated_user import SimulatedUser
from agentic_test.evals.budget import Budget
from agentic_test.evals.cases import EvalCase, Step
from agentic_test.evals.execution.options import AgentSpec, RunOptions
from agentic_test.evals.execution.planner import PlannedCase, Planner
from agentic_test.evals.execution.variants import Variant
from agentic_test.evals.files.finding import eval_folders
from agentic_test.evals.files.layouts import ShortTest
from agentic_test.evals.files.loading import FileCase, agent_name
from agentic_test.evals.files.steps import Expecting, Message, Simulation, SmartAssertion
from agentic_test.evals.judging.configured import (
    configured_embedder,
    configured_judge,
    configured_model,
)
from agentic_test.evals.takes import FileTakes
from agentic_test.patching import variables_set
from agentic_test.project.modes import resolve_mode
from agentic_test.project.schema import Agent
from agentic_test.project.settings import Project
from agentic_test.redaction.messages import without_credentials

UPDATE_COMMAND = "agentic-test run --mode update"
Chosen = tuple[FileCase, Variant | None]


def agent_settings(project: Project, name: str) -> Agent:
    """The settings of an agent that is given by its name, import path or URL."""
    agents = project.settings.agents
    if name in agents:
        return agents[name]
    for agent in agents.values():
        if name in (agent.target, agent.url):
            return agent
    if name.startswith(("http://", "https://")):
        return Agent.model_construct(url=name)
    return Agent.model_construct(target=name)


class CaseBuilder:
    """Builds the cases of eval files for the planner. It imports each agent and the judge once."""

    def __init__(
        self,
        project: Project,
        options: RunOptions | None = None,
        transaction: Transaction | None = None,
    ) -> None:
        self.project = project
        self.options = replace(options or RunOptions(project), timeout=project.settings.timeout)
        self.takes = FileTakes(project, eval_folders(project), transaction)
        self._planner = Planner(self.options, self.takes)
        self._agents: dict[str, AgentSpec] = {}
        self._objects: dict[tuple[object, str | None], Any] = {}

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

    def agent(self, name: str) -> AgentSpec:
        """The agent with this name, import path or URL."""
        if name not in self._agents:
            with self._planner.recording_setup(f"import-{name}", self._setup_options()):
                self._agents[name] = self._import_agent(agent_settings(self.project, name))
            self._planner.set_up(self._setup_options())
        return self._agents[name]

    def _setup_options(self) -> Options:
        """The setting `redact` may name the very module whose import is to be recorded."""
        return resolve_options({}, self.project, import_late=True)._replace(remedy=UPDATE_COMMAND)

    def _import_agent(self, settings: Agent) -> AgentSpec:
        agent: Any = settings.url
        if settings.command:
            agent = CommandAgent(settings.command, self.project)
        if path := settings.target or settings.factory:
            agent = self.project.load(path)
            try:
                check_agent(agent)
            except TypeError as error:
                raise SettingsError(f'"{path}" is not an agent. {error}') from None
        deps = settings.deps and self.project.load(settings.deps)
        return AgentSpec(agent, settings.handoff_tools, deps, is_factory=bool(settings.factory))

    def _steps(self, case: FileCase) -> Iterator[Step]:
        """The steps. A case that is not enabled imports nothing for them."""
        for step in case.steps:
            if isinstance(step, Message):
                yield step.said
            if isinstance(step, Expecting):
                for written in step.checks():
                    check = written.load_named(self) if case.enabled else written
                    yield check.in_last_turn() if isinstance(step, Message) else check
            elif isinstance(step, Simulation):
                model: Any = configured_model(self.project) if case.enabled else None
                yield SimulatedUser(
                    model, step.goal, step.persona, step.max_turns, step.reaches_goal, step.approve
                )
            else:
                is_judged = case.enabled and isinstance(step, SmartAssertion)
                yield step.check(self.judge() if is_judged else None)

    def _eval_case(self, case: FileCase) -> EvalCase:
        spec = case.spec
        return EvalCase(
            case.name,
            tuple(self._steps(case)),
            repeats=spec.repeats,
            min_pass_rate=spec.min_pass_rate,
            advisory=spec.advisory,
            enabled=case.enabled,
            mocks=case.mocks,
            strict_mocks=isinstance(spec, ShortTest),
            file=case.file,
            vars=spec.vars,
            reference=spec.reference,
            tags=spec.tags,
            threshold=spec.threshold,
            row=case.row,
            real_tools=spec.real_tools,
            needed_calls=case.needed_calls,
            faults={int(step): fault for step, fault in spec.faults.items()},
            fail_on=spec.fail_on,
            safe_to_repeat=spec.safe_to_repeat,
            finding=spec.finding,
            history=[dict(one) for one in spec.history],
            budget=Budget(**dict(spec.budget)) if spec.budget else None,
        )

    def _has_all_takes(self, chosen: Sequence[Chosen]) -> bool:
        for case, variant in chosen:
            takes = self.takes.of_case(case)
            if variant:
                takes = takes.of_variant(variant.name)
            numbers = range(1, (self.options.repeats or case.spec.repeats) + 1)
            if case.enabled and not all(map(takes.has_take, numbers)):
                return False
        return True

    def without_keys_if_recorded(self, chosen: Sequence[Chosen]) -> AbstractContextManager[None]:
        """Set placeholder keys if these cases have all their takes, for a client made at import."""
        options = self.options
        is_auto = (
            resolve_mode(None, self.project).mode == "auto" and "mode" not in options.arguments
        )
        if is_auto and not options.frozen_tools and self._has_all_takes(chosen):
            return placeholders_for_run(self.project.settings.placeholder_env)
        return nullcontext()

    def planned(self, case: FileCase, variant: Variant | None = None) -> PlannedCase:
        """The runnable form of one case, under a variant if one is given."""
        name = case.agent
        if variant and variant.agent:
            try:
                name = agent_name(self.project, variant.agent)
            except ValueError as error:
                place = self.project.place("variants", variant.name)
                raise SettingsError(f"{place}: {error}") from None
        # A variant's own agent reads the variables as it is imported.
        with variables_set(variant.environment if variant else {}):
            # The agent comes first, because a judge may be in its module.
            agent = self.agent(name) if case.enabled else AgentSpec(None)
            built = self._eval_case(case)
        planned = self._planner.plan(built, agent, self.takes.of_case(case), variant)
        planned.result.agent = without_credentials(name)
        planned.result.whole_file = not (isinstance(case.spec, ShortTest) or case.dataset)
        return planned
