"""Read and write JSON as it travels on the wire.

msgspec is several times faster than the standard library. But it refuses lone surrogates, which
models do produce, so the standard library handles whatever msgspec refuses.
"""

import json
import math
from typing import Any, Final

import msgspec.json

NOT_JSON: Final = object()


def _finite(text: str) -> float:
    """Parse a float, and refuse infinity and NaN because JSON cannot store them."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is out of range")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode
compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def parse(text: str | bytes) -> Any:
    """The value that `text` holds, or NOT_JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        return _decode(text.decode() if isinstance(text, bytes) else text)
    except (ValueError, RecursionError):
        return NOT_JSON


def encode(value: Any) -> bytes:
    """A value as compact JSON in UTF-8."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return to_bytes(compact(value))


def to_bytes(text: str) -> bytes:
    """Encode JSON text. A lone surrogate becomes the escape that it was read from."""
    return text.encode(errors="backslashreplace")


def as_compact_text(value: Any) -> str:
    """A text as it is, and any other value as compact JSON."""
    return value if isinstance(value, str) else compact(value)
