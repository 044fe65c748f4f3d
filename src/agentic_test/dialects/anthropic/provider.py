"""Anthropic's service and SDK."""

import os
import sys
from collections.abc import Mapping

from agentic_test.dialects.provider import Provider


class _Anthropic(Provider):
    """Its SDK wraps and retries any error that is not an AnthropicError."""

    def token_headers(self) -> dict[str, str]:
        token = os.environ.get("ANTHROPIC_AUTH_TOKEN")
        return {"authorization": f"Bearer {token}"} if token else {}

    def sdk_error_class(self, headers: Mapping[str, str], body: bytes) -> type[Exception] | None:
        # The SDK's Vertex and Bedrock clients send the version in the body.
        version_in_body = "x-stainless-lang" in headers and b'"anthropic_version"' in body
        if version_in_body or "anthropic-version" in headers:
            return getattr(sys.modules.get("anthropic"), "AnthropicError", None)
        return None


ANTHROPIC = _Anthropic(
    name="anthropic",
    dialect="anthropic",
    base_url="https://api.anthropic.com",
    base_url_variable="ANTHROPIC_BASE_URL",
    key_variables=("ANTHROPIC_API_KEY",),
    token_variables=("ANTHROPIC_AUTH_TOKEN",),
    host_pattern=r"(.+\.)?api\.anthropic\.com",
    user_agent_pattern=r"(Async)?Anthropic\w*/",
    sdk_packages=("anthropic",),
    download_path_pattern=r"/batches/[^/]+/results$",
    output_token_fields=("output_tokens",),
    request_error_codes=("invalid_request_error", "not_found_error", "request_too_large"),
    outage_codes=(
        *("overloaded_error", "api_error", "rate_limit_error", "timeout_error"),
        *("authentication_error", "permission_error", "billing_error"),
    ),
    outage_messages=("Your credit balance is too low",),  # It comes with status 400.
    protocol_fields=(
        r"anthropic_version|stop_reason|signature|(media|file)_type|(tool_use|tool)_id",
    ),
    structure_fields=(
        *("system", "content_block", "source", "cache_control", "caller", "citation", "citations"),
        *("thinking", "output_config", "output_format", "mcp_servers", "iterations"),
    ),
    named_fields=("mcp_servers",),
    user_data_fields=("input", "metadata"),
    binary_fields=("data",),
    stream_index_fields=("index",),
    stream_block_fields=("delta", "content_block"),
    stream_whole_fields=("input",),
)
