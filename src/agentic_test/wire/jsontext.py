"""JSON as it travels on the wire."""

import json
from typing import Any, Final, NoReturn

NOT_JSON: Final = object()


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_decode = json.JSONDecoder(parse_constant=_refuse).decode
compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def parse(text: str) -> Any:
    """The value that `text` holds, or NOT_JSON."""
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def to_bytes(text: str) -> bytes:
    """Encode JSON text. A lone surrogate becomes the escape that it was read from."""
    return text.encode(errors="backslashreplace")
