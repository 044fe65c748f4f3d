"""`Variant`: another model, agent or setting under which the same cases run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentic_test.errors import SettingsError
from agentic_test.evals.execution.model_choice import ModelChoice
from agentic_test.evals.execution.scheduler import PlannedCase
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean


@dataclass(frozen=True, eq=False)
class Variant:
    """`agent` replaces the cases' own, `vars` are added to theirs, and `environment` is set."""

    name: str
    model: ModelChoice | None = None
    agent: str | None = None
    vars: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)

    def applied_to(self, planned: PlannedCase) -> PlannedCase:
        """The case as it runs under this variant, with takes and a result of its own."""
        case = planned.case
        return PlannedCase(
            replace(case, vars={**case.vars, **self.vars}) if self.vars else case,
            replace(planned.agent_spec, model=self.model),
            planned.takes and planned.takes.of_variant(self.name),
            planned.result.model_copy(update={"variant": self.name, "attempts": []}),
            environment=self.environment,
        )


def _unique(variants: list[Variant]) -> list[Variant]:
    if twice := [name for name, n in Counter(v.name for v in variants).items() if n > 1]:
        raise SettingsError(f'"{twice[0]}" is given twice, and would share its takes.')
    return variants


def of_models(models: Iterable[str]) -> list[Variant]:
    """One variant for each model, named after it."""
    return _unique([Variant(model.strip(), ModelChoice(model)) for model in models])


def chosen_variants(
    project: Project, names: Sequence[str] = (), models: Sequence[str] = ()
) -> list[Variant]:
    """The variants with these names and these models. By default, all that the settings have."""
    known = project.settings.variants
    if unknown := [name for name in names if name not in known]:
        hint = did_you_mean(unknown[0], known) or " Add [tool.agentic-test.variants.NAME]."
        raise SettingsError(f'No variant is named "{unknown[0]}".{hint}')
    named = [
        Variant(name, ModelChoice(v.model) if v.model else None, v.agent, v.vars, v.variables)
        for name, v in ((name, known[name]) for name in (names if names or models else known))
    ]
    return _unique(named + of_models(models))
