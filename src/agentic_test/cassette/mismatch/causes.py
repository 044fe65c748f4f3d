"""Describe the cause of a miss in a few words, and suggest a remedy for the common causes."""

import re
from collections.abc import Sequence
from typing import Any

from agentic_test import masks
from agentic_test.cassette.matching.keys import canonical
from agentic_test.cassette.mismatch.differences import changes, json_path
from agentic_test.dialects.base import Dialect
from agentic_test.dialects.conversation import Message
from agentic_test.errors import Difference
from agentic_test.wire.jsontext import NOT_JSON, parse

_MASKS = {"DATES": "a date", "UUIDS": "a UUID", "TMP_PATHS": "a temporary path"}
_SUBJECTS = {
    "system": "the system prompt",
    "user": "the user's message",
    "assistant": "an earlier reply",
}


def _unordered(value: Any) -> Any:
    """A form of the value that ignores the order of its items."""
    if isinstance(value, str):
        if (parsed := parse(value)) is not NOT_JSON and isinstance(parsed, dict | list):
            return _unordered(parsed)
        return sorted(part.strip() for part in re.split(r"[,\n\[\]{}()]", value))
    if isinstance(value, dict):
        return {key: _unordered(inner) for key, inner in value.items()}
    return sorted(map(_unordered, value), key=canonical) if isinstance(value, list) else value


def hint_for(
    differences: Sequence[Difference], old: list[Message], new: list[Message]
) -> str | None:
    """A remedy, if only dates, ids, temporary paths or the order inside a tool result changed."""
    pairs = [(canonical(d.recorded), canonical(d.actual)) for d in differences]
    needed = []
    for name in _MASKS:
        mask = getattr(masks, name)
        if any(_spans_differ(mask, a, b) for a, b in pairs):
            needed.append(name)
            pairs = [(mask.sub("", a), mask.sub("", b)) for a, b in pairs]
    if needed and all(a == b for a, b in pairs):
        return (
            f"Only {' and '.join(_MASKS[name] for name in needed)} changed. Make it constant in "
            f"the test, or pass mask=[{', '.join(f'masks.{name}' for name in needed)}]."
        )
    results = [[r.value for m in side for r in m.results] for side in (old, new)]
    reordered = [list(map(_unordered, side)) for side in results]
    if results[0] != results[1] and reordered[0] == reordered[1]:
        return "Only the order inside a tool result changed. Have the tool sort what it returns."
    return None


def _spans_differ(mask: re.Pattern[str], one: str, other: str) -> bool:
    return [found[0] for found in mask.finditer(one)] != [
        found[0] for found in mask.finditer(other)
    ]


def describe_cause(
    first: Difference, old: list[Message], new: list[Message], dialect: Dialect
) -> str:
    """What changed, in a few words. Tests that miss for the same reason get the same words."""
    where = f"at {first.path}"
    if first.path.startswith(tuple(f"$.{field}" for field in dialect.tool_fields)):
        return f"the tools changed {where}"
    names = {call.id: call.name for message in new for call in message.asks}
    if len(old) != len(new):
        return f"a message was {'added' if len(new) > len(old) else 'removed'} {where}"
    for before, after in zip(old, new, strict=True):
        for was, now in zip(before.results, after.results, strict=False):
            if change := next(iter(changes(was.value, now.value)), None):
                inside = f"at {json_path(change.steps)}" if change.steps else where
                name = now.name or names.get(now.id)
                return f"the result of {f'`{name}`' if name else 'a tool'} changed {inside}"
        if before.text != after.text and _lies_within(first, before.text, after.text):
            return f"{_SUBJECTS.get(after.role, 'a message')} changed {where}"
    return f"the request changed {where}"


def _lies_within(difference: Difference, before: str, after: str) -> bool:
    """Whether the difference could be in these two texts."""
    texts = difference.recorded, difference.actual
    return not all(isinstance(t, str) for t in texts) or (texts[0] in before and texts[1] in after)
