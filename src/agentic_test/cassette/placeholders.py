"""Stand-in keys, so that SDK clients can be made while there is only replay."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

KEY_VARIABLES = (
    *("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_API_KEY", "ANTHROPIC_API_KEY"),
    *("GOOGLE_API_KEY", "GEMINI_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    *("GROQ_API_KEY", "MISTRAL_API_KEY", "CO_API_KEY", "COHERE_API_KEY", "DEEPSEEK_API_KEY"),
    *("OPENROUTER_API_KEY", "XAI_API_KEY", "TOGETHER_API_KEY", "FIREWORKS_API_KEY"),
    *("CEREBRAS_API_KEY", "VOYAGE_API_KEY"),
)
_PREFIX = "agentic-test-placeholder-"
_PLACEHOLDER = re.compile(_PREFIX + r"(\w+)")

_USUAL = {name: _PREFIX + name for name in KEY_VARIABLES}


def placeholders_for(more: Iterable[str] = ()) -> dict[str, str]:
    # boto3 makes no client without a region. The region is part of the host, which is ignored.
    region = {"AWS_DEFAULT_REGION": os.environ.get("AWS_REGION") or "us-east-1"}
    return _USUAL | {name: _PREFIX + name for name in more} | region


class Placeholders:
    """Fills the variables that are unset or empty, until the last overlapping block ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        # What each was before. CI gives a job that may not read a secret an empty variable.
        self._filled: dict[str, tuple[str | None, str]] = {}

    def hold(self, more: Iterable[str] = ()) -> None:
        with self._lock:
            self._holders += 1
            for name, value in placeholders_for(more).items():
                if not (before := os.environ.get(name)):
                    os.environ[name] = value
                    self._filled[name] = before, value

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._restore()

    @contextmanager
    def held(self, more: Iterable[str] = ()) -> Iterator[None]:
        self.hold(more)
        try:
            yield
        finally:
            self.release()

    def _restore(self) -> None:
        for name, (before, value) in self._filled.items():
            if os.environ.get(name) != value:
                continue
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before
        self._filled.clear()


FOR_BLOCKS = Placeholders()


def placeholder_in(texts: Iterable[str]) -> str | None:
    """The variable whose placeholder stands in one of these texts."""
    found = _PLACEHOLDER.search("\n".join(texts))
    return found[1] if found else None
