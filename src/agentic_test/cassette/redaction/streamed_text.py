"""Redact the texts of a stream as a whole, so that no secret survives split over two events."""

from collections import defaultdict
from collections.abc import Callable, Container
from os.path import commonprefix
from typing import Any

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.providers import known_providers

# An object, and the key in it that holds one piece of a text.
Slot = tuple[Json, str]


def find_texts(events: list[Json], fields: Container[str]) -> list[list[Slot]]:
    """For each text in a stream, the places that hold its pieces, in order."""
    texts: dict[tuple[str, ...], list[Slot]] = defaultdict(list)
    providers = known_providers()

    def visit(value: Any, channel: tuple[str, ...]) -> None:
        if isinstance(value, list):
            for item in value:
                visit(item, channel)
        elif isinstance(value, dict):
            # An index of 0 is often left out.
            indexes = (key for key in providers.stream_index_fields if value.get(key))
            channel += tuple(f"{key}={value[key]}" for key in indexes)
            for key, inner in value.items():
                if isinstance(inner, str):
                    if key in fields:
                        kind = str(value.get("type")) if key == "delta" else ""
                        texts[(*channel, key, kind)].append((value, key))
                elif key not in providers.stream_whole_fields:
                    # The event that opens a block may hold the start of its text.
                    same_text = key in providers.stream_block_fields
                    visit(inner, channel if same_text else (*channel, key))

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
        if position <= head:
            return position
        return max(position, len(old) - tail) + len(new) - len(old)

    start = end = 0
    for holder, key in slots:
        end += len(holder[key])
        holder[key], start = new[start : moved(end)], moved(end)
