"""An Ollama server."""

from agentic_test.dialects.provider import Provider

OLLAMA = Provider(
    name="ollama",
    dialect="ollama",
    base_url="http://localhost:11434",
    base_url_variable="OLLAMA_HOST",
    protocol_fields=("created_at",),
    binary_fields=("images",),
)
