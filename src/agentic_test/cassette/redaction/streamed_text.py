"""See the texts of a stream whole, so that nothing hides between two deltas."""

from collections import defaultdict
from collections.abc import Callable, Container
from os.path import commonprefix
from typing import Any

from agentic_test.dialects.json_access import Json

# These tell the texts of one stream apart.
_CHANNEL_KEYS = (
    *("index", "item_id", "output_index", "content_index", "summary_index"),
    *("contentBlockIndex", "thought"),
)
# Whole values that a tool takes or gives. Their fields are no deltas, whatever their names.
_WHOLE = ("args", "arguments", "input", "json", "response", "logprobs")

Slot = tuple[Json, str]


def find_texts(events: list[Json], fields: Container[str]) -> list[list[Slot]]:
    """For each text, the places that hold its pieces, in order."""
    texts: dict[tuple[str, ...], list[Slot]] = defaultdict(list)

    def visit(value: Any, channel: tuple[str, ...]) -> None:
        if isinstance(value, list):
            for item in value:
                visit(item, channel)
        elif isinstance(value, dict):
            # An index of 0 is often left out.
            channel += tuple(f"{key}={value[key]}" for key in _CHANNEL_KEYS if value.get(key))
            for key, inner in value.items():
                if isinstance(inner, str):
                    if key in fields:
                        kind = str(value.get("type")) if key == "delta" else ""
                        texts[(*channel, key, kind)].append((value, key))
                elif key not in _WHOLE:
                    # The event that opens a block may hold the start of its text.
                    visit(inner, channel if key in ("delta", "content_block") else (*channel, key))

    visit(events, ())
    return list(texts.values())


def rewrite(slots: list[Slot], change: Callable[[str], str]) -> None:
    """Change a text in place. The pieces before and after the change stay as they were."""
    old = "".join(holder[key] for holder, key in slots)
    new = change(old) if old else old
    if new == old:
        return
    head = len(commonprefix([old, new]))
    tail = len(commonprefix([old[head:][::-1], new[head:][::-1]]))

    def moved(position: int) -> int:
        if position == len(old):
            return len(new)
        return (
            position if position <= head else max(position, len(old) - tail) + len(new) - len(old)
        )

    start = end = 0
    for holder, key in slots:
        end += len(holder[key])
        holder[key], start = new[start : moved(end)], moved(end)
