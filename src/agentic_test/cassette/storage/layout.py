"""Format JSON for review: indented, with short values on one line and one event per line."""

import json
from functools import partial
from typing import Any

from agentic_test.wire.jsontext import compact

_WIDTH = 100
_DEEPEST_INDENT = 24
_inline = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class OnePerLine(list[Any]):
    """A list of events, which each get exactly one line."""


class Spread(dict[str, Any]):
    """An object that is written with one field per line, however short it is."""


def _size_at_least(value: Any, limit: int) -> bool:
    """Whether the value is too long for one line. It does not serialise a large value to tell."""
    pending = [value]
    while pending and limit > 0:
        item = pending.pop()
        if isinstance(item, dict | list):
            limit -= 2 * len(item) + 2
            if limit > 0:
                pending += [*item, *item.values()] if isinstance(item, dict) else item
        else:
            limit -= len(item) + 2 if isinstance(item, str) else 3
    return limit <= 0


def _event_line(event: dict[str, Any]) -> str:
    # Replay sends the payload as it stands here, so it is as compact as providers write it.
    return (
        "{" + ", ".join(f"{_inline(key)}: {compact(inner)}" for key, inner in event.items()) + "}"
    )


def lay_out(value: Any, depth: int = 0, *, compact_vectors: bool = False) -> str:
    """The value as formatted JSON text. A list of numbers always has one line."""
    if not isinstance(value, dict | list) or not value or depth >= _DEEPEST_INDENT:
        return _inline(value)
    if compact_vectors and _numbers(value):
        return compact(value)
    inner_text = partial(lay_out, depth=depth + 1, compact_vectors=compact_vectors)
    forced = isinstance(value, OnePerLine | Spread)
    if not forced and (not _size_at_least(value, _WIDTH) or _numbers(value)):
        return _inline(value)
    if isinstance(value, dict):
        lines = [f"{_inline(key)}: {inner_text(inner)}" for key, inner in value.items()]
    else:
        lines = [_event_line(item) if forced else inner_text(item) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    indent = "\n" + " " * (depth + 1)
    return f"{opening}{indent}{f',{indent}'.join(lines)}{indent[:-1]}{closing}"


def _numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) for item in value)
