"""The table of providers, which answers questions about all of them at once."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Literal

from agentic_test.dialects.anthropic.provider import ANTHROPIC
from agentic_test.dialects.bedrock.provider import BEDROCK
from agentic_test.dialects.cohere.provider import COHERE
from agentic_test.dialects.google.provider import GOOGLE
from agentic_test.dialects.ollama.provider import OLLAMA
from agentic_test.dialects.openai.provider import OPENAI, OPENAI_COMPATIBLE
from agentic_test.dialects.provider import Names, Provider

BUILT_IN_PROVIDERS = (OPENAI, ANTHROPIC, GOOGLE, BEDROCK, COHERE, OLLAMA, *OPENAI_COMPATIBLE)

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
        self.key_variables = self._union(lambda p: p.key_variables)
        self.token_variables = self._union(lambda p: p.token_variables)
        self.telemetry_paths = self._union(lambda p: p.telemetry_paths)
        self.sdk_packages = self._union(lambda p: p.sdk_packages)
        self.login_packages = self._union(lambda p: p.login_packages)
        self.login_user_packages = self._union(lambda p: p.login_user_packages)
        self.output_token_fields = self._union(lambda p: p.output_token_fields)
        self.structure_fields = self._union(lambda p: p.structure_fields)
        self.named_fields = self._union(lambda p: p.named_fields)
        self.request_error_codes = self._union(lambda p: p.request_error_codes)
        self.outage_codes = self._union(lambda p: p.outage_codes)
        self.outage_messages = self._union(lambda p: p.outage_messages)
        self.stored_headers = self._union(lambda p: p.stored_headers)
        self.stored_url_headers = self._union(lambda p: p.stored_url_headers)
        self.user_data_fields = self._union(lambda p: p.user_data_fields)
        self.user_data_lists = self._union(lambda p: p.user_data_lists)
        self.binary_fields = self._union(lambda p: p.binary_fields)
        self.token_list_fields = self._union(lambda p: p.token_list_fields)
        self.stream_index_fields = self._union(lambda p: p.stream_index_fields)
        self.stream_block_fields = self._union(lambda p: p.stream_block_fields)
        self.stream_whole_fields = self._union(lambda p: p.stream_whole_fields)

    def _union(self, names_of: Callable[[Provider], Names]) -> Names:
        return tuple({name: None for provider in self.all for name in names_of(provider)})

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
        return _any_of(self._union(lambda p: p.protocol_fields))


_table = ProviderTable(BUILT_IN_PROVIDERS)


def known_providers() -> ProviderTable:
    """The built-in providers and those that plugins have added."""
    return _table


def add_provider(provider: Provider) -> None:
    """Add a provider, in place of any that has its name. `register_dialect` checks it first."""
    global _table
    _table = ProviderTable([*(p for p in _table.all if p.name != provider.name), provider])
