"""Format JSON for review: indented, with short values on one line and one event per line."""

import json
import math
from collections.abc import Callable
from itertools import repeat
from json.encoder import encode_basestring
from operator import add
from typing import Any

from agentic_test.wire.json_values import SCALARS
from agentic_test.wire.jsontext import compact

_WIDTH = 100
_DEEPEST_INDENT = 24
_ROWS_AT_ONCE = 64
_inline = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_CONTAINERS, _NUMBERS = (dict, list), (int, float)
# `_inline` gives the same texts, but takes long to start, and a table has millions of scalars.
_SCALAR_WRITERS: dict[type, Callable[[Any], str]] = {
    str: encode_basestring,
    int: repr,
    float: lambda number: repr(number) if math.isfinite(number) else _inline(number),
    bool: {True: "true", False: "false"}.__getitem__,
    type(None): {None: "null"}.__getitem__,
}


class OnePerLine(list[Any]):
    """A list of events, which each get exactly one line."""


class Spread(dict[str, Any]):
    """An object that is written with one field per line, however short it is."""


class LaidOut(str):
    """The text of a value that has already been laid out, at the depth where it now stands."""


_SCALAR_WRITERS[LaidOut] = str
_FORCED = (OnePerLine, Spread)


def _size_at_least(value: Any, limit: int) -> bool:
    """Whether the value is too long for one line. It does not serialise a large value to tell."""
    pending = [value]
    for item in pending:
        if isinstance(item, str):
            limit -= len(item) + 2
        elif isinstance(item, _CONTAINERS):
            limit -= 2 * len(item) + 2
            if limit > 0:
                pending += item
                if isinstance(item, dict):
                    pending += item.values()
        else:
            limit -= 3
        if limit <= 0:
            return True
    return False


def _one_line(value: Any) -> str:
    if type(value) is list and SCALARS.issuperset(map(type, value)):
        return f"[{', '.join([_SCALAR_WRITERS[type(item)](item) for item in value])}]"
    return _inline(value)


def _event_line(event: dict[str, Any]) -> str:
    # Replay sends the payload as it stands here, so it is as compact as providers write it.
    return (
        "{" + ", ".join(f"{_inline(key)}: {compact(inner)}" for key, inner in event.items()) + "}"
    )


def lay_out(value: Any, depth: int = 0, *, compact_vectors: bool = False) -> str:
    """The value as formatted JSON text. A list of numbers always has one line."""
    if not isinstance(value, _CONTAINERS):
        return _SCALAR_WRITERS.get(type(value), _inline)(value)
    if not value or depth >= _DEEPEST_INDENT:
        return _inline(value)
    is_object, forced = isinstance(value, dict), isinstance(value, _FORCED)
    if not is_object and _numbers(value) and (compact_vectors or not forced):
        return compact(value) if compact_vectors else _inline(value)
    if not (forced or _size_at_least(value, _WIDTH)):
        return _one_line(value)
    if forced and not is_object:
        lines = list(map(_event_line, value))
    elif not (is_object or compact_vectors) and depth < _DEEPEST_INDENT - 1 and _is_table(value):
        starts = range(0, len(value), _ROWS_AT_ONCE)
        lines = [row for at in starts for row in _rows(value[at : at + _ROWS_AT_ONCE], depth + 1)]
    else:
        lines = []
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if write := _SCALAR_WRITERS.get(type(inner)):
                text = write(inner)
            else:
                text = lay_out(inner, depth + 1, compact_vectors=compact_vectors)
            if is_object:
                text = f"{encode_basestring(key) if type(key) is str else _inline(key)}: {text}"
            lines.append(text)
        del text  # It would keep one more copy of a huge last line alive.
    # The brackets go on the outer lines, so that a huge text is held twice at most.
    indent = "\n" + " " * (depth + 1)
    lines[0] = f"{'{' if is_object else '['}{indent}{lines[0]}"
    lines[-1] = f"{lines[-1]}{indent[:-1]}{'}' if is_object else ']'}"
    return f",{indent}".join(lines)


def _is_table(rows: Any) -> bool:
    """Whether a list has many objects, all with the same keys in the same order."""
    if len(rows) < _ROWS_AT_ONCE or set(map(type, rows)) != {dict}:
        return False
    keys = list(rows[0])
    return set(map(type, keys)) == {str} and all(map(keys.__eq__, map(list, rows)))


def _rows(rows: list[dict[str, Any]], depth: int) -> list[str]:
    """What `lay_out` gives for each row of a table of plain JSON, but a column at a time."""
    columns = []
    # What `_size_at_least` counts of each row, as far as a whole column tells.
    sizes = [2 + sum(len(key) + 4 for key in rows[0])] * len(rows)
    for cells in zip(*map(dict.values, rows), strict=True):
        kind, *others = set(map(type, cells))
        if kind in SCALARS and not others:
            columns.append(list(map(_SCALAR_WRITERS[kind], cells)))
            lengths = map(len, cells) if kind is str else repeat(1)
            sizes = list(map(add, sizes, map(add, lengths, repeat(2))))
        else:
            columns.append([lay_out(cell, depth + 1) for cell in cells])
    fields = [f"{encode_basestring(key).replace('%', '%%')}: %s" for key in rows[0]]
    indent = "\n" + " " * (depth + 1)
    spread = f"{{{indent}{f',{indent}'.join(fields)}{indent[:-1]}}}"
    one_line = f"{{{', '.join(fields)}}}"
    return [
        (spread if size >= _WIDTH or _size_at_least(row, _WIDTH) else one_line) % texts
        for row, texts, size in zip(rows, zip(*columns, strict=True), sizes, strict=True)
    ]


def _numbers(items: Any) -> bool:
    return isinstance(items[0], _NUMBERS) and all(isinstance(item, _NUMBERS) for item in items)
