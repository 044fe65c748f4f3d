"""Tell a model call from other traffic, and find its dialect."""

from contextvars import ContextVar
from functools import lru_cache
from urllib.parse import unquote

from agentic_test.dialects.anthropic.messages import Anthropic
from agentic_test.dialects.base import Dialect, Route
from agentic_test.dialects.bedrock.converse import BedrockConverse
from agentic_test.dialects.bedrock.invoke import BedrockInvoke
from agentic_test.dialects.cohere.chat import Cohere
from agentic_test.dialects.google.gemini import Gemini
from agentic_test.dialects.ollama.chat import Ollama
from agentic_test.dialects.openai.chat import OpenAIChat
from agentic_test.dialects.openai.other import OpenAIOther
from agentic_test.dialects.openai.responses import OpenAIResponses
from agentic_test.dialects.providers import known_providers
from agentic_test.wire.bodies import DigestBody
from agentic_test.wire.messages import Request

# The first one whose URL pattern matches is used.
BUILT_IN_DIALECTS = (
    OpenAIChat(),
    OpenAIResponses(),
    Anthropic(),
    Gemini(),
    BedrockConverse(),
    BedrockInvoke(),
    Cohere(),
    Ollama(),
    OpenAIOther(),
)
# The dialect of a call that no other dialect can read.
UNREAD = Dialect()
# Every dialect, by the name that cassettes store.
DIALECTS = {dialect.name: dialect for dialect in (*BUILT_IN_DIALECTS, UNREAD)}
_from_plugins: dict[str, Dialect] = {}

# True while the proxy forwards a request. The proxy forwards only to providers.
proxied = ContextVar("agentic_test_proxied", default=False)


def add_dialect(dialect: Dialect) -> None:
    """Add a dialect, in place of any that has its name. `register_dialect` checks it first."""
    DIALECTS[dialect.name] = _from_plugins[dialect.name] = dialect
    _routes_by_url.cache_clear()


def is_telemetry(request: Request) -> bool:
    """Whether the request sends an SDK's telemetry."""
    return request.parts.path.endswith(known_providers().telemetry_paths)


def unread_route(method: str, path: str) -> Route:
    """The route of a call that no dialect reads."""
    return Route(UNREAD, f"{method} {path}")


def _match(dialect: Dialect, bare_path: str) -> Route | None:
    if dialect.url_pattern and (found := dialect.url_pattern.search(bare_path)):
        return Route(dialect, found["operation"], found.groupdict().get("model") or "")
    return None


# Each request is looked up several times, and an agent uses few paths.
@lru_cache(maxsize=512)
def _routes_by_url(method: str, path: str) -> tuple[Route, ...]:
    """The routes whose URL pattern matches: any from plugins, then the first built-in one."""
    if method != "POST":
        return ()
    bare_path = unquote(path).rstrip("/")
    from_plugins = [_match(dialect, bare_path) for dialect in tuple(_from_plugins.values())]
    built_in = (_match(dialect, bare_path) for dialect in BUILT_IN_DIALECTS)
    return tuple(filter(None, [*from_plugins, next(filter(None, built_in), None)]))


def route_of_path(method: str, path: str, dialect: str | None = None) -> Route:
    """The route by the URL alone. Give the name of the dialect if a recording has stored it."""
    route = None
    if dialect is None:
        route = next(iter(_routes_by_url(method, path)), None)
    elif method == "POST":
        route = _match(DIALECTS[dialect], unquote(path).rstrip("/"))
    return route or unread_route(method, path)


def _goes_to_provider(request: Request) -> bool:
    providers = known_providers()
    # A provider's own SDK talks to nobody else, wherever its base URL points.
    return bool(
        providers.user_agent_pattern.match(request.headers.get("user-agent", ""))
        or providers.host_pattern.fullmatch(request.host)
        or providers.path_pattern.search(request.parts.path)
        or proxied.get()
    )


def may_be_model_call(request: Request) -> bool:
    """Whether it could be a model call, as far as we can tell without reading the body."""
    if _routes_by_url(request.method, request.parts.path):
        return True
    return _goes_to_provider(request) and not is_telemetry(request)


def route_of(request: Request) -> Route | None:
    """What the request asks a model for, or None if it is not a model call."""
    route = None
    for route in _routes_by_url(request.method, request.parts.path):
        body_fields = route.dialect.body_fields
        if not body_fields or not request.body.fields.keys().isdisjoint(body_fields):
            return route
    if route:
        # The URL fits and the body does not. A body that we cannot read may still be a model call.
        unreadable = isinstance(request.body, DigestBody)
        return route if unreadable or _goes_to_provider(request) else None
    if _goes_to_provider(request) and not is_telemetry(request):
        return unread_route(request.method, request.parts.path)
    return None
