"""An Ollama server."""

import os
from urllib.parse import urlsplit

from agentic_test.dialects.provider import Provider

_PORT = 11434


class _Ollama(Provider):
    """Its variable may leave out the scheme, the host or the port."""

    def current_url(self) -> str:
        given = os.environ.get(self.base_url_variable, "")
        if "://" in given:
            return given.rstrip("/")
        parts = urlsplit(f"http://{given}")
        host = parts.hostname or "127.0.0.1"
        address = f"[{host}]" if ":" in host else host
        return f"http://{address}:{parts.port or _PORT}{parts.path}".rstrip("/")


OLLAMA = _Ollama(
    name="ollama",
    dialect="ollama",
    base_url=f"http://localhost:{_PORT}",
    base_url_variable="OLLAMA_HOST",
    sdk_packages=("ollama",),
    user_agent_pattern=r"ollama-python/",
    output_token_fields=("eval_count",),
    protocol_fields=("created_at|done_reason|tool_name",),
    binary_fields=("images",),
)
