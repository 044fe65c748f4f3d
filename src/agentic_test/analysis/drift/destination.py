"""Decide where a recorded request is sent. A cassette stores no host, and we never guess one."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from agentic_test.analysis.drift.steps import Step
from agentic_test.dialects.base import JSON_HEADERS, Dialect, family_of
from agentic_test.dialects.provider import Provider
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import DIALECTS
from agentic_test.errors import InputError
from agentic_test.evals.execution.model_choice import ModelChoice
from agentic_test.redaction.credentials import REDACTED
from agentic_test.wire.jsontext import encode
from agentic_test.wire.messages import Request

_VERSION = r"/v\d\w*"


class NotSendable(Exception):
    """This step cannot be put to the chosen model."""


def _provider_of(dialect: Dialect) -> Provider | None:
    """The provider whose API a dialect is."""
    family = family_of(dialect.name)
    return next(
        (p for p in known_providers().all if family_of(p.dialect or p.name) == family), None
    )


def _url(base: str, step: Step) -> str:
    """The base URL as an SDK would be given it, with the part of the path that the SDK adds."""
    base, route = base.rstrip("/"), step.request.route
    path, own = step.request.url.partition("?")[0], urlsplit(base).path
    starts = [n for n, character in enumerate(own) if character == "/"]
    overlap = next((own[n:] for n in starts if f"{path}/".startswith(f"{own[n:]}/")), "")
    found = route.dialect.url_pattern and route.dialect.url_pattern.search(unquote(path))
    if overlap == own or not found or route.inferred:
        path = path.removeprefix(overlap)
    elif versions := list(re.finditer(f"{_VERSION}(?=/)", path)):
        has_version = re.search(f"{_VERSION}$", own) or family_of(route.dialect.name) == "openai"
        path = path[versions[-1].end() if has_version else versions[-1].start() :]
    else:
        path = path[found.start() :]
    query = [pair for pair in parse_qsl(step.request.query) if REDACTED not in pair[1]]
    return base + path + (f"?{urlencode(query)}" if query else "")


def _credentials(provider: Provider | None) -> dict[str, str]:
    if provider is None:
        return {}
    if not provider.dialect:  # Its other variables hold the parts of a signature, and are no key.
        names = (*provider.key_variables, *provider.token_variables)
        tokens = (os.environ.get(name) for name in names if re.search("API_KEY$|BEARER", name))
        token = next(filter(None, tokens), None)
        return {"authorization": f"Bearer {token}"} if token else {}
    key = next(filter(None, map(os.environ.get, provider.key_variables)), "")
    headers = DIALECTS[provider.dialect].write_request("", "", "", key).headers
    return {name: value for name, value in headers.items() if value} | provider.token_headers()


@dataclass(frozen=True)
class Destination:
    """The flags and the setting that say where requests go, and to which model."""

    base_url: str | None
    upstreams: Mapping[str, str]
    headers: Mapping[str, str]
    choice: ModelChoice | None

    def _configured(self, provider: Provider | None) -> str | None:
        if provider is None:
            return None
        if os.environ.get(provider.base_url_variable):
            return provider.api_url()
        return self.upstreams.get(provider.name) or self.upstreams.get(provider.base_url_variable)

    def _place(self, step: Step, *, recorded_model: bool) -> tuple[str, Provider | None]:
        dialect = step.request.route.dialect
        own, named = _provider_of(dialect), self.choice.provider if self.choice else None
        if named and family_of(named.dialect) != family_of(dialect.name):
            raise NotSendable(f"it is in the API {dialect.name}, which is not that of {named.name}")
        if self.base_url:
            return self.base_url, named or own
        configured = self._configured(own)
        if named and not (recorded_model and configured):
            return self._configured(named) or named.api_url(), named
        if configured:
            return configured, own
        ways = ["pass --base-url URL"]
        ways += [f"set {own.base_url_variable}"] if own and own.base_url_variable else []
        ways += [f"add {own.name} to the setting upstreams"] if own else []
        if own and own.dialect:
            ways.append(f"name the provider, as in --model {own.name}:{step.model}")
        raise InputError(
            f"{step.cassette} does not say where its calls went: a cassette stores no host. To "
            f"choose one, {', or '.join(ways)}."
        )

    def request(self, step: Step, *, recorded_model: bool = False) -> Request:
        """The request that asks the chosen model, or the one that was recorded."""
        choice = None if recorded_model else self.choice
        if choice and choice.old not in ("", step.model):
            raise NotSendable(f"it does not ask {choice.old}")
        base, provider = self._place(step, recorded_model=recorded_model)
        url, body = _url(base, step), step.body
        if choice:
            if not (changed := step.request.route.dialect.with_model(url, body, choice.new)):
                raise NotSendable("it names no model that could be replaced")
            url, body = changed
        headers = {**JSON_HEADERS, **dict(step.request.headers), **_credentials(provider)}
        # They may hold a key, so they never go to a second provider.
        if urlsplit(base).netloc == urlsplit(self._place(step, recorded_model=False)[0]).netloc:
            headers |= self.headers
        return Request("POST", url, headers, encode(body))
