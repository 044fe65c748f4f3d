"""Read JSON that may have any shape. A value that is absent or of another type reads as empty."""

import re
from typing import Any

Json = dict[str, Any]


def at(value: Any, *path: str) -> Any:
    """The value at a path of keys, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


# The next readers repeat that loop, because a call of `at` would double their time.
def obj(value: Any, *path: str) -> Json:
    """The object at a path, or an empty one."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def objs(value: Any, *path: str) -> list[Json]:
    """The objects of the list at a path. A single object counts as a list of one."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, list):
        return [item for item in value if isinstance(item, dict)]
    return [value] if isinstance(value, dict) else []


def first(value: Any, *path: str) -> Json:
    """The first object of the list at a path, or an empty one."""
    return next(iter(objs(value, *path)), {})


def text(value: Any, *path: str) -> str:
    """The string at a path, or an empty one."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def count(value: Any, *path: str) -> int:
    """The number at a path as an integer, or 0."""
    value = at(value, *path)
    return int(value) if isinstance(value, int | float) and abs(value) < 1e18 else 0


def prose(content: Any) -> str:
    """The text of a string or of content blocks, without the blocks that hold reasoning."""
    if isinstance(content, str):
        return content
    return "".join(
        text(block, "text")
        for block in objs(content)
        if not block.get("thought") and not text(block, "type").startswith(("reason", "think"))
    )


def pieces(whole: str) -> list[str]:
    """Split text into short pieces, as a model streams it."""
    return re.findall(r"\s*\S{1,16}|\s+", whole)
