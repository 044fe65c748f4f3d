"""The models that we ask ourselves: a judge, a simulated user, a writer of cases and fixes."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from agentic_test.cassette.redaction.credentials import Secrets
from agentic_test.dialects.json_access import Json, at, prose, text, without_reasoning
from agentic_test.dialects.providers import PROVIDERS, Provider
from agentic_test.dialects.routing import DIALECTS
from agentic_test.errors import AgenticTestError, ModelError
from agentic_test.evals.executor import TrialExecutor
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire import calls
from agentic_test.wire.client import http_client
from agentic_test.wire.jsontext import encode, parse

_MAX_TOKENS = 4096
_ATTEMPTS = 3


def _turns(system: str, user: str) -> list[Json]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _anthropic_arguments(model: str, system: str, user: str) -> Json:
    messages = _turns(system, user)[1:]
    return {"model": model, "max_tokens": _MAX_TOKENS, "system": system, "messages": messages}


def _http_request(
    dialect: str, model: str, key: str, system: str, user: str
) -> tuple[str, Json, Json]:
    """The path, headers and body."""
    if dialect == "anthropic":
        headers = {"x-api-key": key, "anthropic-version": "2023-06-01"}
        return "/v1/messages", headers, _anthropic_arguments(model, system, user)
    if dialect == "gemini":
        body = {
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": [{"role": "user", "parts": [{"text": user}]}],
        }
        return f"/v1beta/models/{model}:generateContent", {"x-goog-api-key": key}, body
    chat = {"model": model, "messages": _turns(system, user), "stream": False}
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return "/api/chat" if dialect == "ollama" else "/chat/completions", headers, chat


def _over_http(provider: Provider, model: str, system: str, user: str) -> str:
    base = os.environ.get(provider.base_variable)
    key = next(filter(None, map(os.environ.get, provider.key_variables)), "")
    if provider.key_variables and not (key or base):
        raise ModelError(f"{provider.key_variables[-1]} is not set")
    path, headers, body = _http_request(provider.dialect, model, key, system, user)
    url = provider.current_url() + path
    headers["content-type"] = "application/json"
    for attempt in range(1, _ATTEMPTS + 1):
        response = http_client().post(url, content=encode(body), headers=headers)
        status = response.status_code
        if attempt == _ATTEMPTS or not (status in (408, 409, 429) or status >= 500):
            break
        wait = response.headers.get("retry-after", "")
        time.sleep(min(int(wait), 60) if wait.isdecimal() else attempt / 2)
    answer = parse(response.content)
    reply = DIALECTS[provider.dialect].read_answer(answer) if isinstance(answer, dict) else None
    if not response.is_success or reply is None:
        said = text(answer, "error", "message") or response.text
        raise ModelError(f"status {response.status_code}: {Secrets().scrub(said)[:200]}")
    return reply.text


AskFunction = Callable[[str, str, TrialExecutor], Any]


def _over_sdk(client: Any, model: str) -> AskFunction:
    if hasattr(getattr(client, "chat", None), "completions"):
        return lambda system, user, caller: (
            caller.call(client.chat.completions.create, model=model, messages=_turns(system, user))
            .choices[0]
            .message.content
        )
    if hasattr(getattr(client, "messages", None), "create"):
        return lambda system, user, caller: prose(
            caller.call(
                client.messages.create, **_anthropic_arguments(model, system, user)
            ).model_dump()["content"]
        )
    if hasattr(getattr(client, "models", None), "generate_content"):
        return lambda system, user, caller: (
            caller.call(
                client.models.generate_content,
                model=model,
                contents=user,
                config={"system_instruction": system},
            ).text
        )
    if hasattr(client, "converse"):

        def converse(system: str, user: str, caller: TrialExecutor) -> str:
            messages = [{"role": "user", "content": [{"text": user}]}]
            answer = caller.call(
                client.converse, modelId=model, system=[{"text": system}], messages=messages
            )
            return prose(at(answer, "output", "message", "content"))

        return converse
    raise TypeError(
        f"A {type(client).__name__} is no openai, anthropic, google-genai or Bedrock client."
    )


class LanguageModel:
    """An SDK client and a model's name, "provider:model", or a function (system, user) -> text."""

    def __init__(self, client: Any, model: str | None = None) -> None:
        self._ask: AskFunction
        if isinstance(client, str):
            name, _, named = client.partition(":")
            if name not in PROVIDERS or not named:
                raise ValueError(
                    f'"{client}" is no "provider:model".{did_you_mean(name, PROVIDERS)}'
                )
            self._ask = lambda system, user, _: _over_http(PROVIDERS[name], named, system, user)
        elif model is not None:
            self._ask = _over_sdk(client, model)
        elif callable(client):
            self._ask = lambda system, user, caller: caller.call(client, system, user)
        else:
            raise TypeError(
                f"Give the model's name with the client: ({type(client).__name__}(), name)."
            )

    def ask(
        self, system: str, user: str, *, purpose: str, caller: TrialExecutor | None = None
    ) -> str:
        reply = aside(purpose, lambda: self._ask(system, user, caller or TrialExecutor()))
        if not isinstance(reply, str | None):
            raise ModelError(f"it returned a {type(reply).__name__} where text was expected")
        return without_reasoning(reply or "").strip()


def aside(purpose: str, work: Callable[[], Any]) -> Any:
    """Run our own call: it is recorded, and no trace or budget counts it."""
    token = calls.purpose.set(purpose)
    try:
        return work()
    except AgenticTestError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause := cause and cause.__cause__:  # An SDK may have wrapped our refusal.
            if isinstance(cause, AgenticTestError):
                raise cause from None
        raise ModelError(f"{type(error).__name__}: {Secrets().scrub(str(error))[:300]}") from error
    finally:
        calls.purpose.reset(token)


def delimited(name: str, data: str) -> tuple[str, str]:
    """A tag that the data does not hold, and the data inside it. Equal data gets an equal tag."""
    tag, lowered, number = name, data.lower(), 0
    while tag in lowered:
        tag = f"{name}_{(number := number + 1)}"
    return tag, f"<{tag}>\n{data}\n</{tag}>"


def objects_in(reply: str) -> Iterator[Json]:
    """The outermost JSON objects in a reply that may be fenced or chatty."""
    decoder, position = json.JSONDecoder(strict=False), 0
    opening = re.compile(r'\{\s*"')
    while found := opening.search(reply, position):
        try:
            value, position = decoder.raw_decode(reply, found.start())
        except (ValueError, RecursionError):
            position = found.end()
        else:
            yield value
