"""Turn texts into vectors with the embedder that a user gives."""

import inspect
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from agentic_test.dialects.base import Caller
from agentic_test.dialects.openai.chat import OpenAIChat
from agentic_test.dialects.provider import Provider
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import DIALECTS
from agentic_test.errors import ModelError
from agentic_test.evals.judging.models import call_with_purpose
from agentic_test.redaction.messages import excerpt
from agentic_test.wire.client import http_client

# Takes texts and a caller, and returns one vector for each text.
Embed = Callable[[list[str], Caller], Any]


def _over_http(provider: Provider, model: str, texts: list[str]) -> list[Any]:
    key = next(filter(None, map(os.environ.get, provider.key_variables)), "")
    response = http_client().post(
        f"{provider.api_url()}/embeddings",
        json={"model": model, "input": texts},
        headers={"authorization": f"Bearer {key}"} if key else {},
    )
    if not response.is_success:
        raise ModelError(f"status {response.status_code}: {excerpt(response.text)}")
    items = sorted(response.json()["data"], key=lambda item: item.get("index", 0))
    return [item["embedding"] for item in items]


def _through_function(function: Callable[..., Any]) -> Embed:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    described = f"{first.name} {first.annotation}".lower() if first else ""
    takes_list = described.startswith("texts ") or "list[" in described or "sequence[" in described

    def embed(texts: list[str], caller: Caller) -> Any:
        if takes_list:
            return caller.call(function, texts)
        return [caller.call(function, text) for text in texts]

    return embed


def as_embedder(embedder: Any) -> Embed:
    """Check an embedder. Raises TypeError or ValueError if it is not of a kind that we know."""
    if isinstance(embedder, str):
        prefix, _, model = embedder.partition(":")
        provider = known_providers().by_model_prefix.get(prefix)
        if not (provider and model and type(DIALECTS[provider.dialect]) is OpenAIChat):
            raise ValueError(f'"{embedder}" is not a "provider:model" with OpenAI\'s API.')
        return lambda texts, _: _over_http(provider, model, texts)
    # LangChain's embeddings, and a model of sentence-transformers.
    if method := getattr(embedder, "embed_documents", None) or getattr(embedder, "encode", None):
        return lambda texts, caller: caller.call(method, texts)
    if not callable(embedder):
        raise TypeError('An embedder is "provider:model" or a function from a text to a vector.')
    return _through_function(embedder)


def _numbers(vector: Any) -> Sequence[float]:
    try:
        return [float(number) for number in vector]
    except (TypeError, ValueError):
        raise ModelError(
            "the embedder must give a list of numbers for each text. If it takes a list of texts, "
            'name its parameter "texts"'
        ) from None


def similarity(embed: Embed, one: str, other: str, caller: Caller) -> float:
    """The cosine of the angle between two texts' vectors. Raises ModelError."""
    vectors = list(
        map(_numbers, call_with_purpose("embedder", lambda: embed([one, other], caller)))
    )
    lengths = math.prod(math.hypot(*vector) for vector in vectors)
    if len(vectors) != 2 or len(vectors[0]) != len(vectors[1]) or not 0 < lengths < math.inf:
        raise ModelError("the embedder must give two vectors of one size that are not all zeros")
    return math.fsum(a * b for a, b in zip(*vectors, strict=True)) / lengths
