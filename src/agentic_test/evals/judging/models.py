"""The models that we ask ourselves: a judge, a simulated user, an author and an embedder."""

import inspect
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from agentic_test.dialects.base import JSON_HEADERS, AskFunction, Caller
from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.placeholders import placeholder_in
from agentic_test.dialects.provider import Provider
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.dialects.routing import DIALECTS
from agentic_test.errors import AgenticTestError, ModelError
from agentic_test.evals.executor import Executor, blocking
from agentic_test.evals.retries import Retries, Throttle, retrying
from agentic_test.project.settings import find_project
from agentic_test.redaction.messages import excerpt, for_judge
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire import calls
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.client import http_client
from agentic_test.wire.jsontext import encode, parse
from agentic_test.wire.messages import Response


def _post(url: str, **given: Any) -> Any:
    with retrying(Retries(find_project().settings.retries, Throttle(1))):
        return http_client().post(url, **given)


def _ask_over_http(provider: Provider, model: str, system: str, user: str) -> str:
    key = next(filter(None, map(os.environ.get, provider.key_variables)), "")
    token = provider.token_headers()
    if token and placeholder_in([key]):  # A replay set it, and the token is the real credential.
        key = ""
    if provider.key_variables and not (key or token or os.environ.get(provider.base_url_variable)):
        raise ModelError(f"{provider.key_variables[-1]} is not set")
    dialect = DIALECTS[provider.dialect]
    path, headers, body = dialect.write_request(model, system, user, key)
    url, headers = provider.api_url() + path, {**headers, **token, **JSON_HEADERS}
    response = _post(url, content=encode(body), headers=headers)
    answer, reply = parse(response.content), None
    if isinstance(answer, dict):
        reply = dialect.read(Response(response.status_code, {}, JsonBody(answer)))
    if not response.is_success or reply is None:
        message = text(answer, "error", "message") or response.text
        raise ModelError(f"status {response.status_code}: {excerpt(message)}")
    return reply.text


def _ask_by_name(name: str) -> AskFunction:
    prefix, _, model = name.partition(":")
    if prefix not in known_providers().by_model_prefix:
        find_project().load_plugins()
    providers = known_providers().by_model_prefix
    if prefix not in providers or not model:
        hint = did_you_mean(prefix, providers)
        raise ValueError(f'"{name}" is not a known "provider:model".{hint}')
    return lambda system, user, _: _ask_over_http(providers[prefix], model, system, user)


def _ask_through_client(client: Any, model: str) -> AskFunction:
    find_project().load_plugins()
    for dialect in DIALECTS.values():
        if ask := dialect.ask_through(client, model):
            return ask
    raise TypeError(
        f"A {type(client).__name__} is not a client that we know how to call. Pass a function "
        '(system, user) -> text, or "provider:model".'
    )


class LanguageModel:
    """A model that answers one question at a time.

    Give an SDK client and a model's name, or "provider:model", or a function that takes the system
    prompt and the user's message and returns text.
    """

    def __init__(self, client: Any, model: str | None = None) -> None:
        self._ask: AskFunction
        self._is_named = isinstance(client, str)
        if isinstance(client, str):
            self._ask = _ask_by_name(client)
        elif model is not None:
            self._ask = _ask_through_client(client, model)
        elif callable(client):
            self._ask = lambda system, user, caller: caller.call(client, system, user)
        else:
            raise TypeError(
                f"Give the model's name with the client: ({type(client).__name__}(), name)."
            )

    def ask(self, system: str, user: str, *, purpose: str, caller: Caller | None = None) -> str:
        """The model's reply, without its reasoning. Raises ModelError if the model cannot be asked.

        `purpose` labels the call in the take. Inside a check, pass the `AgentRun` as `caller`.
        """
        reply = call_with_purpose(purpose, lambda: self._ask(system, user, caller or Executor()))
        if not isinstance(reply, str | None):
            raise ModelError(f"it returned a {type(reply).__name__} where text was expected")
        return without_reasoning(reply or "").strip()


def libraries_of_model(model: object) -> list[str]:
    """The libraries that we import on demand to ask a model or an embedder."""
    is_named = isinstance(model, LanguageModel) and model._is_named  # noqa: SLF001
    return ["httpx"] if is_named or isinstance(model, str) else []


def call_with_purpose(purpose: str, work: Callable[[], Any]) -> Any:
    """Make one of our own model calls. It is recorded, but no trace or budget counts it."""
    token = calls.purpose.set(purpose)
    try:
        with blocking():
            return work()
    except AgenticTestError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause := cause and cause.__cause__:  # An SDK may have wrapped our refusal.
            if isinstance(cause, AgenticTestError):
                raise cause from None
        raise ModelError(f"{type(error).__name__}: {excerpt(str(error), 300)}") from error
    finally:
        calls.purpose.reset(token)


def delimited(name: str, data: str) -> tuple[str, str]:
    """A tag that depends only on the data and does not occur in it, and the data wrapped in it."""
    tag, lowered, number = name, data.lower(), 0
    while tag in lowered:
        tag = f"{name}_{(number := number + 1)}"
    return tag, f"<{tag}>\n{data}\n</{tag}>"


def objects_in(reply: str) -> Iterator[Json]:
    """The outermost JSON objects in a reply, which may have other text or fences around them."""
    decoder, position = json.JSONDecoder(strict=False), 0
    opening = re.compile(r'\{\s*"')
    while found := opening.search(reply, position):
        try:
            value, position = decoder.raw_decode(reply, found.start())
        except (ValueError, RecursionError):
            position = found.end()
        else:
            yield value


# Takes texts and a caller, and returns one vector for each text.
Embed = Callable[[list[str], Caller], Any]


def _embed_over_http(provider: Provider, model: str, texts: list[str]) -> list[Any]:
    key = next(filter(None, map(os.environ.get, provider.key_variables)), "")
    response = _post(
        f"{provider.api_url()}/embeddings",
        json={"model": model, "input": texts},
        headers={"authorization": f"Bearer {key}"} if key else {},
    )
    if not response.is_success:
        raise ModelError(f"status {response.status_code}: {excerpt(response.text)}")
    items = sorted(response.json()["data"], key=lambda item: item.get("index", 0))
    return [item["embedding"] for item in items]


def _embed_through_function(function: Callable[..., Any]) -> Embed:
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
        if not (provider and model and provider.dialect == "openai-chat"):
            raise ValueError(f'"{embedder}" is not a "provider:model" with OpenAI\'s API.')
        return lambda texts, _: _embed_over_http(provider, model, texts)
    # LangChain's embeddings, and a model of sentence-transformers.
    if method := getattr(embedder, "embed_documents", None) or getattr(embedder, "encode", None):
        return lambda texts, caller: caller.call(method, texts)
    if not callable(embedder):
        raise TypeError('An embedder is "provider:model" or a function from a text to a vector.')
    return _embed_through_function(embedder)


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
    one, other = for_judge(one), for_judge(other)
    vectors = list(
        map(_numbers, call_with_purpose("embedder", lambda: embed([one, other], caller)))
    )
    lengths = math.prod(math.hypot(*vector) for vector in vectors)
    if len(vectors) != 2 or len(vectors[0]) != len(vectors[1]) or not 0 < lengths < math.inf:
        raise ModelError("the embedder must give two vectors of one size that are not all zeros")
    return math.fsum(a * b for a, b in zip(*vectors, strict=True)) / lengths
