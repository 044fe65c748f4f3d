"""The lists of the built-in dialects. A dialect is imported when a search first reaches it.

Most processes use one dialect, and should not wait for the others. A request that none of the first
dialects knows is still offered to all of them.
"""

import importlib
from collections.abc import Iterator

from agentic_test.dialects.base import Dialect

# The module and the class of each, by its `name`.
_CLASSES = {
    "openai-chat": ("openai.chat", "OpenAIChat"),
    "openai-responses": ("openai.responses", "OpenAIResponses"),
    "openai-realtime": ("openai.realtime", "OpenAIRealtime"),
    "openai": ("openai.other", "OpenAIOther"),
    "anthropic": ("anthropic.messages", "Anthropic"),
    "gemini": ("google.gemini", "Gemini"),
    "gemini-interactions": ("google.interactions", "GeminiInteractions"),
    "gemini-live": ("google.live", "GeminiLive"),
    "bedrock-converse": ("bedrock.converse", "BedrockConverse"),
    "bedrock-invoke": ("bedrock.invoke", "BedrockInvoke"),
    "cohere": ("cohere.chat", "Cohere"),
    "ollama": ("ollama.chat", "Ollama"),
}


class DialectList:
    """Some built-in dialects, in order. Each list has instances of its own."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self._loaded: dict[str, Dialect] = {}

    def named(self, name: str) -> Dialect:
        """The dialect with one of `names`."""
        if name not in self._loaded:
            module, kind = _CLASSES[name]
            dialect = getattr(importlib.import_module(f"{__package__}.{module}"), kind)()
            self._loaded.setdefault(name, dialect)  # Another thread may have been quicker.
        return self._loaded[name]

    def __iter__(self) -> Iterator[Dialect]:
        return map(self.named, self.names)

    def __contains__(self, dialect: Dialect) -> bool:
        return self._loaded.get(dialect.name) is dialect


# The first one whose URL pattern matches is used.
BUILT_IN_DIALECTS = DialectList(
    "openai-chat",
    "openai-responses",
    "anthropic",
    "gemini",
    "bedrock-converse",
    "bedrock-invoke",
    "cohere",
    "ollama",
    "openai",
)
# For a URL that no dialect knows, the first one that recognises the body is used.
BY_BODY_DIALECTS = DialectList(
    "gemini-interactions",
    "bedrock-converse",
    "anthropic",
    "openai-chat",
    "openai-responses",
    "gemini",
    "openai",
)
SOCKET_DIALECTS = DialectList("openai-realtime", "gemini-live")
