"""Find the recorded generations that can be sent again, and decide where each is sent.

A cassette stores no host, and we never guess one.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from agentic_test.analysis.drift.actions import Acting, acting_of
from agentic_test.api.reading import is_cassette, read_file
from agentic_test.cassette.interactions import HttpExchange, RecordedRequest
from agentic_test.cassette.ownership import is_unasked_branch
from agentic_test.dialects.base import JSON_HEADERS, Dialect, family_of
from agentic_test.dialects.conversation import Reply
from agentic_test.dialects.json_access import Json
from agentic_test.dialects.provider import Provider
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import DIALECTS
from agentic_test.errors import InputError
from agentic_test.evals.execution.variants import ModelChoice
from agentic_test.evals.results.record import Record
from agentic_test.files import files_under, shown
from agentic_test.redaction.credentials import REDACTED
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.jsontext import compact, encode
from agentic_test.wire.messages import Request

# Our own placeholder, and the usual forms of those that a `redact=` function writes.
_PLACEHOLDER = re.compile(
    r"(?i:redacted)|\[[A-Z][A-Z_]{2,}\d*\]|<[A-Z][A-Z_]{2,}\d*>|[<\[](email|phone)[>\]]"
)


@dataclass(frozen=True, eq=False)
class Step:
    """One recorded generation. `body` is its request without the `removed_tools`."""

    cassette: str
    number: int
    request: RecordedRequest
    observed: ObservedCall
    reply: Reply
    body: Json
    removed_tools: list[str]
    is_redacted: bool
    # Set if the application acts on the reply's text.
    acting: Acting | None

    @property
    def model(self) -> str:
        """The model that it asked for."""
        route = self.request.route
        return route.model or route.dialect.model(self.body)


class Skipped(Record):
    """A step that is not sent, and why."""

    cassette: str
    step: int
    reason: str


def find_cassettes(paths: Sequence[Path]) -> list[Path]:
    """The given files, and our cassettes in the given folders."""
    found = (f for f in files_under(paths, (".json",)) if not is_unasked_branch(f, paths))
    files = {f.resolve(): f for f in found if f in paths or is_cassette(f)}
    if not files:
        raise InputError(f"No cassette was found in {', '.join(map(shown, paths))}.")
    return list(files.values())


def _obstacle(exchange: HttpExchange) -> str | None:
    request, (reply, problem) = exchange.request, exchange.observed().reading
    if request.method != "POST":
        return "it is part of a WebSocket session"
    if not isinstance(request.body, JsonBody):
        return "its upload is stored only as a hash"
    if state := request.route.dialect.stored_state(request.body.fields):
        return f"it rests on state at the provider ({state})"
    if problem or reply is None or reply.pending or exchange.response.cut:
        return "its recorded reply is an error, is incomplete or cannot be read"
    return None


def steps_in(path: Path) -> Iterator[Step | Skipped]:
    """The agent's generations in a cassette. A judge's are not among them."""
    generations = []
    for exchange in read_file(path).exchanges:
        request, observed = exchange.request, exchange.observed()
        may_generate = request.route.generates or observed.reading.problem
        if exchange.purpose in ("", "teardown") and not request.is_service_call and may_generate:
            generations.append((exchange, observed))
    has_acted = False
    for number, (exchange, observed) in enumerate(generations, 1):
        request = exchange.request
        if (reason := _obstacle(exchange)) or observed.reply is None:
            yield Skipped(cassette=shown(path), step=number, reason=reason or "")
            continue
        body, removed = request.route.dialect.without_provider_tools(request.body.fields)
        reply = observed.reply
        written = compact(
            [body, reply.commentary, reply.text, [ask.arguments for ask in reply.asks]]
        )
        written = written.replace("redacted_thinking", "")
        is_redacted = bool(_PLACEHOLDER.search(written))
        later = (call for _, call in generations[number:])
        acting = acting_of(observed, reply, later, has_acted=has_acted)
        has_acted = has_acted or acting is not None
        yield Step(
            shown(path), number, request, observed, reply, body, removed, is_redacted, acting
        )


def sampled(steps: list[Step], size: int, seed: int) -> list[Step]:
    """Some of the steps. Adding a cassette changes little of which are drawn."""

    def lot(step: Step) -> bytes:
        return hashlib.sha256(compact([seed, step.cassette, step.number]).encode()).digest()

    drawn = set(sorted(steps, key=lot)[:size])
    return [step for step in steps if step in drawn]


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
    if query:
        path += f"?{urlencode(query)}"
    return base + path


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
        own = _provider_of(dialect)
        named = self.choice.provider if self.choice else None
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
        if own and own.base_url_variable:
            ways.append(f"set {own.base_url_variable}")
        if own:
            ways.append(f"add {own.name} to the setting upstreams")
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
