"""The table of providers, which answers questions about all of them at once."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from agentic_test.dialects.anthropic.provider import ANTHROPIC
from agentic_test.dialects.bedrock.provider import BEDROCK
from agentic_test.dialects.cohere.provider import COHERE
from agentic_test.dialects.google.provider import GOOGLE
from agentic_test.dialects.ollama.provider import OLLAMA
from agentic_test.dialects.openai.provider import OPENAI, OPENAI_COMPATIBLE
from agentic_test.dialects.provider import Names, Provider

BUILT_IN_PROVIDERS = (OPENAI, ANTHROPIC, GOOGLE, BEDROCK, COHERE, OLLAMA, *OPENAI_COMPATIBLE)

NAME_FIELDS = [field for field, default in vars(Provider).items() if isinstance(default, tuple)]
PatternField = Literal[
    "host_pattern",
    "user_agent_pattern",
    "path_pattern",
    "websocket_path_pattern",
    "grpc_path_pattern",
    "unread_generation_pattern",
    "download_path_pattern",
    "parameter_header_pattern",
    "token_path_pattern",
    "key_pattern",
]


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns if pattern))


class ProviderTable:
    """Some providers, and the union of their facts. `Provider` says what each field means."""

    def __init__(self, providers: Iterable[Provider]) -> None:
        self.all = tuple(providers)
        self._patterns: dict[str, re.Pattern[str]] = {}
        # The providers that "provider:model" can name.
        self.by_model_prefix = {
            name: provider
            for provider in self.all
            for name in (provider.name, *provider.aliases)
            if provider.dialect
        }
        self.payload_error_readers = [
            provider.error_in_payload
            for provider in self.all
            if type(provider).error_in_payload is not Provider.error_in_payload
        ]
        for field in NAME_FIELDS:
            names = (name for provider in self.all for name in getattr(provider, field))
            setattr(self, field, tuple(dict.fromkeys(names)))

    if TYPE_CHECKING:

        def __getattr__(self, field: str) -> Names:
            """For each of NAME_FIELDS, the names that any provider lists there."""

    def _pattern(self, field: str) -> re.Pattern[str]:
        if field not in self._patterns:
            self._patterns[field] = _any_of(getattr(provider, field) for provider in self.all)
        return self._patterns[field]

    def matches(self, field: PatternField, text: str) -> bool:
        """Whether any provider's pattern of this name is found in a text."""
        pattern = self._pattern(field)
        if field == "user_agent_pattern":
            return bool(pattern.match(text))
        whole = field in ("host_pattern", "parameter_header_pattern")
        return bool(pattern.fullmatch(text) if whole else pattern.search(text))

    @property
    def key_pattern(self) -> re.Pattern[str]:
        """Matches the key of any provider."""
        return self._pattern("key_pattern")

    @cached_property
    def protocol_field_pattern(self) -> re.Pattern[str]:
        """Matches the name of any provider's protocol field."""
        return _any_of(self.protocol_fields)


_table = ProviderTable(BUILT_IN_PROVIDERS)


def known_providers() -> ProviderTable:
    """The built-in providers and those that plugins have added."""
    return _table


def add_provider(provider: Provider) -> None:
    """Add a provider, in place of any that has its name. `register_dialect` checks it first."""
    global _table
    _table = ProviderTable([*(p for p in _table.all if p.name != provider.name), provider])
