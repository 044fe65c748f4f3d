"""JSON as it travels on the wire.

pydantic's core reads and writes it several times faster than the standard library. It refuses lone
surrogates and deep nesting, which models do produce, so the standard library has the last word.
"""

import json
from typing import Any, Final, NoReturn

from pydantic_core import PydanticSerializationError, from_json, to_json

NOT_JSON: Final = object()


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_decode = json.JSONDecoder(parse_constant=_refuse).decode
compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def parse(text: str | bytes) -> Any:
    """The value that `text` holds, or NOT_JSON."""
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        pass
    try:
        return _decode(text.decode() if isinstance(text, bytes) else text)
    except (ValueError, RecursionError):
        return NOT_JSON


def encode(value: Any) -> bytes:
    try:
        return to_json(value)
    except PydanticSerializationError:
        return to_bytes(compact(value))


def to_bytes(text: str) -> bytes:
    """Encode JSON text. A lone surrogate becomes the escape that it was read from."""
    return text.encode(errors="backslashreplace")
