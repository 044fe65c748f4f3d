"""Redact the texts of a stream as a whole, so that no secret survives split over two events."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.providers import known_providers
from agentic_test.redaction.protocol_fields import Position, is_audio
from agentic_test.redaction.values import ValueRedactor
from agentic_test.text import shared_length
from agentic_test.wire.streams import Event, is_done

# An object or a list, and the key or index in it that holds one piece of a text.
Slot = tuple[Any, Any]
Channel = tuple[str, ...]
_PAYLOADS = ("data", "text", "raw")


def _indexes(holder: Json) -> Channel:
    # An index of 0 is often left out.
    fields = known_providers().stream_index_fields
    return tuple(f"{key}={holder[key]}" for key in fields if holder.get(key))


def find_texts(events: list[Json], fields: Container[str]) -> list[list[Slot]]:
    """For each text that a dialect streams in these fields, the places of its pieces, in order."""
    texts: dict[Channel, list[Slot]] = defaultdict(list)
    providers = known_providers()

    def visit(value: Any, channel: Channel) -> None:
        if isinstance(value, list):
            for item in value:
                visit(item, channel)
        elif isinstance(value, dict):
            channel += _indexes(value)
            for key, inner in value.items():
                if isinstance(inner, str):
                    if key in fields and not is_audio(value, key):
                        kind = str(value.get("type")) if key == "delta" else ""
                        texts[(*channel, key, kind)].append((value, key))
                elif key not in providers.stream_whole_fields:
                    # The event that opens a block may hold the start of its text.
                    same_text = key in providers.stream_block_fields
                    visit(inner, channel if same_text else (*channel, key))

    visit(events, ())
    return list(texts.values())


def _all_slots(value: Any, position: Position, channel: Channel) -> Iterator[tuple[Channel, Slot]]:
    """Every text in a payload that is not a protocol field, with the path that leads to it."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, str):
                yield channel, (value, index)
            elif isinstance(item, dict | list):
                yield from _all_slots(item, position, channel)
        return
    channel = _indexes(value) + channel
    for key, inner in value.items():
        if isinstance(inner, str) and not position.is_protocol(value, key, inner):
            yield (*channel, key), (value, key)
        elif isinstance(inner, dict | list):
            yield from _all_slots(inner, position.of_field(value, key), (*channel, key))


def rewrite(slots: list[Slot], new: str) -> None:
    """Change a text in place. The pieces before and after the change stay as they were."""
    old = _joined(slots)
    if new == old:
        return
    head = shared_length(old, new)
    tail = shared_length(old[head:][::-1], new[head:][::-1])

    def moved(position: int) -> int:
        if position == len(old):
            return len(new)
        if position <= head:
            return position
        return max(position, len(old) - tail) + len(new) - len(old)

    start = end = 0
    for holder, key in slots:
        end += len(piece := str(holder[key]))
        if (new_piece := new[start : moved(end)]) != piece:
            holder[key] = new_piece
        start = moved(end)


def _joined(slots: list[Slot]) -> str:
    return "".join(str(holder[key]) for holder, key in slots)


def _redact_across(slots: list[Slot], change: Callable[[str], str]) -> None:
    """Redact texts that may or may not be pieces of one, if joining them shows anything new."""
    pieces = [str(holder[key]) for holder, key in slots]
    if len(pieces) < 2 or all(piece.startswith(("http://", "https://")) for piece in pieces):
        return
    old = "".join(pieces)
    new = change(old) if old else old
    if new != old and new != "".join(map(change, pieces)):
        rewrite(slots, new)


def _redact_other_texts(
    events: Sequence[Event], position: Position, redactor: ValueRedactor
) -> None:
    """Join the texts of fields that no dialect lists, since any of them may come in pieces."""
    by_path: dict[Channel, list[Slot]] = defaultdict(list)
    by_name: dict[Channel, list[Slot]] = defaultdict(list)
    for event in events:
        slots: list[tuple[Channel, Slot]] = []
        for key in _PAYLOADS:
            if isinstance(payload := event.get(key), dict | list):
                slots += _all_slots(payload, position, ())
            # In a stream of plain text, a piece that is all digits has been read as a number.
            elif type(payload) in (str, int, float) and not is_done(event):
                slots.append(((), (event, key)))
        for channel, (holder, key) in slots:
            by_name[channel[-1:]].append((holder, key))
            by_name["", *(step for step in channel if "=" not in step)].append((holder, key))
            if (id(holder), key) not in redactor.done:
                by_path[channel].append((holder, key))
    for text in by_path.values():
        _redact_across(text, redactor.text)
    # A text may go on in another block. That is too loose a link for `redact=`, which could then
    # join the arguments of two tool calls, but not for a known credential.
    for text in by_name.values():
        _redact_across(text, redactor.secrets.scrub_known)


def _redact_event(event: Event, position: Position, redactor: ValueRedactor) -> Event:
    if is_done(event):
        return event
    payloads = {key: redactor.value(event[key], position) for key in event.keys() & _PAYLOADS}
    labels = {key: redactor.secrets.scrub(event[key]) for key in event.keys() & ("id", "event")}
    return event | payloads | labels


def redact_events(
    events: list[Event], delta_fields: Container[str], position: Position, redactor: ValueRedactor
) -> list[Event]:
    """The events, redacted. The given ones are changed too, so pass a copy."""
    payloads = [data for event in events if isinstance(data := event.get("data"), dict)]
    texts = find_texts(payloads, delta_fields)
    for slots in texts:
        rewrite(slots, redactor.text(_joined(slots)))
    redactor.done = {(id(holder), key) for slots in texts for holder, key in slots}
    try:
        _redact_other_texts(events, position, redactor)
        return [_redact_event(event, position, redactor) for event in events]
    finally:
        redactor.done = ()
