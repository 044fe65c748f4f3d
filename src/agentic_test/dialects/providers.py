"""The providers that can be named, with the variables that their SDKs read."""

import os
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Provider:
    """`base_variable` is what its SDK reads for another base URL."""

    dialect: str
    base_url: str
    base_variable: str
    key_variables: tuple[str, ...]

    def current_url(self) -> str:
        url = os.environ.get(self.base_variable) or self.base_url
        return (url if "://" in url else f"http://{url}").rstrip("/")


_GOOGLE = Provider(
    "gemini",
    "https://generativelanguage.googleapis.com",
    "GOOGLE_GEMINI_BASE_URL",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
)
PROVIDERS = {
    "anthropic": Provider(
        "anthropic", "https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",)
    ),
    "google": _GOOGLE,
    "gemini": _GOOGLE,
    "ollama": Provider("ollama", "http://localhost:11434", "OLLAMA_HOST", ()),
} | {
    name: Provider("openai-chat", url, f"{name.upper()}_BASE_URL", (f"{name.upper()}_API_KEY",))
    for name, url in {
        "openai": "https://api.openai.com/v1",
        "groq": "https://api.groq.com/openai/v1",
        "mistral": "https://api.mistral.ai/v1",
        "deepseek": "https://api.deepseek.com",
        "openrouter": "https://openrouter.ai/api/v1",
    }.items()
}
