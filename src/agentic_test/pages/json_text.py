"""Indented JSON for reports and pages."""

import json
from typing import Any

import msgspec


def indented(value: Any, indent: int, *, ensure_ascii: bool) -> str:
    """The same text as from `json.dumps`, which is several times slower when it indents."""
    try:
        return msgspec.json.format(json.dumps(value, ensure_ascii=ensure_ascii), indent=indent)
    except (msgspec.DecodeError, UnicodeError):  # It refuses NaN and half of a surrogate pair.
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent)
