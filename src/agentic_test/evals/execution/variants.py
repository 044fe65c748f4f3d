"""Run the same cases under another model, agent or setting, with no change to the agent."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from agentic_test.dialects.base import family_of
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import may_be_model_call, route_of
from agentic_test.errors import CassetteError, SettingsError
from agentic_test.patching import CallPatch, Patch, Patcher
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire import scope
from agentic_test.wire.calls import Call, Handler, purpose
from agentic_test.wire.jsontext import encode
from agentic_test.wire.messages import Request


def _without_provider(name: str) -> str:
    prefix, _, model = name.strip().partition(":")
    return model if model and prefix in known_providers().by_model_prefix else name.strip()


class ModelChoice:
    """A model, written as NEW to replace every model, or as OLD=NEW to replace only that one."""

    def __init__(self, text: str) -> None:
        old, equals, new = text.rpartition("=")
        self.old, self.new = _without_provider(old), _without_provider(new)
        prefix, _, _ = new.strip().rpartition(f":{self.new}")
        # The provider that the text names, as in "openai:gpt-5".
        self.provider = known_providers().by_model_prefix.get(prefix)
        if not self.new or (equals and not self.old):
            raise SettingsError(f'Write the model "{text}" as NEW, or as OLD=NEW.')
        # The models that the agent has asked for.
        self.seen: dict[str, None] = {}

    def replaces(self, model: str) -> bool:
        """Note that the agent asks for this model, and say whether it is to be replaced."""
        self.seen[model] = None
        return model != self.new and self.old in ("", model)

    @property
    def problem(self) -> str | None:
        """After a run: why its results say nothing about the new model, if they do not."""
        if not self.seen:
            return f"no model call was seen that could be sent to {self.new}"
        if self.old and self.old not in self.seen:
            return f"no call asked for {self.old}; the agent uses {', '.join(self.seen)}"
        return None


class ModelChanger(Handler):
    """Applies a choice to the calls of one attempt. A judge's calls are left alone."""

    changes_requests = True

    def __init__(self, choice: ModelChoice) -> None:
        self.choice = choice
        # Set if a call could not be changed. The agent may swallow the error.
        self.refused: CassetteError | None = None

    def wants(self, request: Request) -> bool:
        """Whether the request could be a model call."""
        return may_be_model_call(request)

    def claims(self, request: Request) -> bool:
        """It answers no call."""
        return False

    def change(self, call: Call) -> None:
        """Name the new model in the request's URL or body."""
        request = call.request
        route = None if call.purpose else route_of(request)
        if not (route and (route.generates or request.unrecordable)):
            return
        fields = request.body.fields
        if not self.choice.replaces(route.model or route.dialect.model(fields)):
            return
        named = self.choice.provider
        if named and family_of(named.dialect) != family_of(route.dialect.name):
            self.refused = CassetteError(
                f"The agent uses the API {route.dialect.name}, so it cannot be sent to a model of "
                f"{named.name}. Use a variant with an agent of its own."
            )
            raise self.refused
        # A signature covers the model's name.
        is_signed = request.headers.get("authorization", "").startswith("AWS4-")
        changed = route.dialect.with_model(request.url, fields, self.choice.new)
        if is_signed or not request.can_change or changed is None:
            self.refused = CassetteError(
                f"The call to {request.host} cannot be sent to {self.choice.new}: it is signed, "
                "uses a WebSocket or names no model. Use a variant with an agent of its own."
            )
            raise self.refused
        url, body = changed
        call.change(url, request.data if body is fields else encode(body))


def _make_api_call(
    make_call: Callable[..., Any], client: Any, operation: str, parameters: dict[str, Any]
) -> Any:
    """boto3 signs its requests, so the model is changed before that."""
    changers = [h for h in scope.owners()[0] if isinstance(h, ModelChanger)]
    model = parameters.get("modelId")
    if changers and isinstance(model, str) and not purpose.get():
        path = f"/model/{model}/{'converse' if 'Converse' in operation else 'invoke'}"
        route = route_of(Request("POST", f"https://bedrock{path}", {}))
        generates = route and route.generates and operation.startswith(("Converse", "Invoke"))
        if generates and (choice := changers[-1].choice).replaces(model):
            parameters = parameters | {"modelId": choice.new}
    return make_call(client, operation, parameters)


def _patches(module: ModuleType) -> list[Patch]:
    client = getattr(module, "AioBaseClient", None) or module.BaseClient
    return [CallPatch(client, "_make_api_call", _make_api_call)]


SIGNING_CLIENTS = Patcher(on_import={"botocore.client": _patches, "aiobotocore.client": _patches})


@dataclass(frozen=True, eq=False)
class Variant:
    """`agent` replaces the cases' own, `vars` are added to theirs, and `environment` is set."""

    name: str
    model: ModelChoice | None = None
    agent: str | None = None
    vars: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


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
    if not (names or models):
        names = list(known)
    named = []
    for name in names:
        given = known[name]
        model = ModelChoice(given.model) if given.model else None
        named.append(Variant(name, model, given.agent, given.vars, given.variables))
    return _unique(named + of_models(models))
