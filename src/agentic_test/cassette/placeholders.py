"""Stand-in keys, so that SDK clients can be made while there is only replay."""

import os
import re
import threading
from collections import Counter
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

_lock = threading.Lock()
_holders: Counter[str] = Counter()
# CI services give a job that may not read a secret an empty variable.
_were_empty: set[str] = set()


def placeholders_for(more: Iterable[str] = ()) -> dict[str, str]:
    values = {name: _PREFIX + name for name in (*KEY_VARIABLES, *more)}
    # boto3 makes no client without a region. The region is part of the host, which is ignored.
    return values | {"AWS_DEFAULT_REGION": os.environ.get("AWS_REGION") or "us-east-1"}


@contextmanager
def placeholder_keys(more: Iterable[str] = ()) -> Iterator[None]:
    """Fill the variables that are unset or empty, until the last overlapping block ends."""
    values = placeholders_for(more)
    with _lock:
        held = [name for name in values if _holders[name] or not os.environ.get(name)]
        for name in held:
            if not os.environ.get(name):
                if name in os.environ:
                    _were_empty.add(name)
                os.environ[name] = values[name]
        _holders.update(held)
    try:
        yield
    finally:
        with _lock:
            _holders.subtract(held)
            for name in held:
                if not _holders[name] and os.environ.get(name) == values[name]:
                    if name in _were_empty:
                        os.environ[name] = ""
                    else:
                        del os.environ[name]
                    _were_empty.discard(name)


def placeholder_in(texts: Iterable[str]) -> str | None:
    """The variable whose placeholder stands in one of these texts."""
    found = _PLACEHOLDER.search("\n".join(texts))
    return found[1] if found else None
