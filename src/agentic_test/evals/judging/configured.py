"""The judge and the helper model that the settings name."""

from typing import Any

from agentic_test.dialects.providers import known_providers
from agentic_test.errors import SettingsError
from agentic_test.evals.judging.judge import Judge, JudgeFunction, as_judge
from agentic_test.evals.judging.models import LanguageModel, as_embedder
from agentic_test.project.settings import Project, find_project
from agentic_test.validation_messages import did_you_mean


def _named(project: Project, name: str, key: str) -> Any:
    provider = name.partition(":")[0]
    project.load_plugins()
    providers = known_providers().by_model_prefix
    if provider in providers:
        return Judge(name, votes=project.settings.judge_votes)
    try:
        return project.load(name)
    except SettingsError as error:
        if ":" not in name:
            raise SettingsError(
                f'Write the {key} "{name}" as provider:model, such as openai:{name}.'
            ) from None
        hint = did_you_mean(provider, providers)
        raise SettingsError(
            f'{project.place(key)}: {error}\nAnd "{provider}" is not a provider.{hint}'
        ) from None


def configured_judge(project: Project, name: str | None = None) -> Judge | JudgeFunction:
    """The judge named by `name` or by the setting `judge`. Raises SettingsError."""
    if not (name := name or project.settings.judge):
        raise SettingsError('No judge is set. Add judge = "provider:model" to [tool.agentic-test].')
    try:
        return as_judge(_named(project, name, "judge"))
    except (TypeError, ValueError) as error:
        raise SettingsError(f'{project.place("judge")}: "{name}" is not a judge. {error}') from None


def configured_embedder(project: Project, name: str | None = None) -> Any:
    """The embedder named by `name` or by the setting `embedder`. Raises SettingsError."""
    if not (name := name or project.settings.embedder):
        raise SettingsError('No embedder is set. Add embedder = "provider:model" to the settings.')
    project.load_plugins()
    by_name = name.partition(":")[0] in known_providers().by_model_prefix
    embedder = name if by_name else project.load(name)
    try:
        as_embedder(embedder)
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{project.place('embedder')}: {error}") from None
    return embedder


def configured_model(project: Project | None = None, name: str | None = None) -> LanguageModel:
    """The model named by `name`, or by the setting `model`, or else by the setting `judge`.

    A judge that is a function cannot serve, because it takes other arguments than a model does.
    """
    project = project or find_project()
    if name := name or project.settings.model:
        model = _named(project, name, "model")
        if isinstance(model, LanguageModel) or callable(model):
            return model if isinstance(model, LanguageModel) else LanguageModel(model)
    elif project.settings.judge and isinstance(judge := configured_judge(project), Judge):
        return judge
    raise SettingsError('No model is set. Add model = "provider:model" to [tool.agentic-test].')
