"""OpenAI's other APIs: embeddings, legacy completions, audio, images and moderation."""

import re

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.conversation import Reply, Usage
from agentic_test.dialects.json_access import Json, count, first, obj, text


class OpenAIOther(Dialect):
    """The dialect of those APIs. Only a legacy completion is a step of an agent."""

    name = "openai"
    usage_formats = (("openai", "images"),)
    url_pattern = re.compile(
        r"(?:/deployments/(?P<model>[^/]+))?/(?P<operation>embeddings|completions|moderations"
        r"|audio/(?:speech|transcriptions|translations)|images/(?:generations|edits|variations))$"
    )
    body_fields = ("model", "input", "prompt", "file", "image")
    generations = ("completions",)

    def recognise(self, path: str, request: Json) -> str | None:
        asks_a_model = all(isinstance(request.get(key), str) for key in ("model", "prompt"))
        if asks_a_model and request.keys() & {"max_tokens", "stream", "temperature"}:
            return "completions"
        return None

    def read_answer(self, answer: Json) -> Reply | None:
        choice, usage = first(answer, "choices"), obj(answer, "usage")
        if not choice:
            return None
        tokens = Usage(count(usage, "prompt_tokens"), count(usage, "completion_tokens"))
        reason = text(choice, "finish_reason") or None
        return Reply(text(choice, "text"), (), tokens if usage else None, reason)

    def join(self, events: list[Json]) -> Json:
        choices = [first(event, "choices") for event in events if event.get("choices")]
        whole = "".join(text(choice, "text") for choice in choices if not choice.get("index"))
        return events[-1] | {"choices": [choices[-1] | {"text": whole}] if choices else []}
