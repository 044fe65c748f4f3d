"""Tell a model call from other traffic, and find its dialect."""

import re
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
from agentic_test.wire.messages import Request

# The first whose shape fits wins.
_SHAPED = (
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
UNREAD = Dialect()
DIALECTS = {dialect.name: dialect for dialect in (*_SHAPED, UNREAD)}

_PROVIDER_HOST = re.compile(
    r"(.+\.)?api\.(openai\.com|anthropic\.com|groq\.com|mistral\.ai|deepseek\.com|cohere\.(com|ai)"
    r"|x\.ai|together\.(xyz|ai)|fireworks\.ai|cerebras\.ai|perplexity\.ai|voyageai\.com|z\.ai"
    r"|moonshot\.(ai|cn)|sambanova\.ai|deepinfra\.com)"
    r"|openrouter\.ai|router\.huggingface\.co|codestral\.mistral\.ai"
    r"|generativelanguage\.googleapis\.com|(.+-)?aiplatform\.(.+\.)?googleapis\.com"
    r"|.+\.(openai|services\.ai|models\.ai)\.azure\.com"
    r"|bedrock-(agent-)?runtime(-fips)?\..+\.amazonaws\.com|bedrock-mantle\..+\.api\.aws"
)
# A provider's own SDK talks to nobody else, wherever its base URL points.
_PROVIDER_SDK = re.compile(
    r"(Async)?(Azure)?(OpenAI|Anthropic\w*|Groq)/|Agents/Python|google-genai-sdk/"
)
# google-genai sends a file's bytes without its user agent.
_GEMINI_UPLOAD = re.compile(r"/upload/v1(alpha|beta)/(files$|fileSearchStores/)")

# Set while the proxy forwards a request, which it does to providers only.
proxied = ContextVar("agentic_test_proxied", default=False)


def is_telemetry(request: Request) -> bool:
    return request.parts.path.endswith("/v1/traces/ingest")


@lru_cache(maxsize=512)
def route_of_path(method: str, path: str, dialect: str | None = None) -> Route:
    """The route by the URL's shape. A recording names its dialect."""
    bare = unquote(path).rstrip("/")
    for candidate in _SHAPED if dialect is None else (DIALECTS[dialect],):
        if (
            method == "POST"
            and candidate.url_pattern
            and (found := candidate.url_pattern.search(bare))
        ):
            return Route(candidate, found["operation"], found.groupdict().get("model") or "")
    return Route(UNREAD, f"{method} {path}")


def _to_provider(request: Request) -> bool:
    agent = request.headers.get("user-agent", "")
    known = _PROVIDER_SDK.match(agent) or _PROVIDER_HOST.fullmatch(request.host)
    return bool(known or _GEMINI_UPLOAD.search(request.parts.path)) or proxied.get()


def may_be_model_call(request: Request) -> bool:
    """As far as can be told without the body."""
    shaped = route_of_path(request.method, request.parts.path).dialect is not UNREAD
    return shaped or (_to_provider(request) and not is_telemetry(request))


def route_of(request: Request) -> Route | None:
    """None for a request that is no model call."""
    route = route_of_path(request.method, request.parts.path)
    if route.dialect is UNREAD:
        return route if may_be_model_call(request) else None
    body_fields = route.dialect.body_fields
    if not body_fields or not request.body.fields.keys().isdisjoint(body_fields):
        return route
    # A body that we cannot look into may be a model call, and must not slip through.
    return route if _to_provider(request) or request.body.kind == "binary" else None
