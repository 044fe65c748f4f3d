"""Give each exchange an id, and replace repeated values with references. See `references`."""

import hashlib
import marshal
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from agentic_test.cassette.storage.references import (
    LARGE_TEXT,
    LONG_TEXT,
    REFERENCE_KEY,
    file_in,
    name_of_text,
)
from agentic_test.dialects.json_access import Json
from agentic_test.wire.json_values import levels_of
from agentic_test.wire.jsontext import encode

# A short text may refer only to the previous response, and never if it is a label.
_SHORT = 4
_LABELS = ("role", "type", "model", "name", "status", "format")

# An exchange's id and a pointer into it.
Place = tuple[str, str]
# For the name of each large text and file, the ids of the exchanges that have it.
Uses = dict[str, list[str]]


class Ids:
    """Names the exchanges of one file after what is new in their requests."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next(self, request: Json) -> str:
        """The id of the next exchange, given its stored request."""
        if isinstance(body := request.get("json"), dict):
            request = request | {"json": {key: _newest(value) for key, value in body.items()}}
        name = hashlib.sha256(encode(request)).hexdigest()[:6]
        self._counts[name] += 1
        if self._counts[name] > 1:
            return f"{name}-{self._counts[name]}"
        return name


def _newest(field: Any) -> Any:
    """A history counts by its last item only, because the others repeat earlier answers."""
    if isinstance(field, list) and field and isinstance(field[0], dict):
        return [len(field), field[-1]]
    return field


class _Named(NamedTuple):
    """How to refer to a large text or a file by its hash, and the size that this saves."""

    reference: dict[str, str]
    size: int


def _name_of(text: str) -> _Named | None:
    """All spellings of a file have one name."""
    if file := file_in(text):
        reference = {"$same": f"file/{file.digest}"}
        if file.prefix:
            reference["prefix"] = file.prefix
        if file.is_url_safe:
            reference["alphabet"] = "url"
        return _Named(reference, len(file.data) * 4 // 3)
    return _Named({"$same": name_of_text(text)}, len(text)) if len(text) >= LARGE_TEXT else None


def _step(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _texts(value: Any, pointer: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield value, pointer
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key not in _LABELS:
                yield from _texts(inner, f"{pointer}/{_step(key)}")
    elif isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        for index, item in enumerate(value):
            yield from _texts(item, f"{pointer}/{index}")


class _Answer:
    """The places of a response's texts. It spells out no more pointers than it must."""

    def __init__(self, id: str, body: Any) -> None:
        self._id, self._unread = id, _texts(body, "response/json")
        self._places: dict[str, Place] = {}
        # It also has the values of fields that `_texts` skips, for which there is no place.
        self.texts = {text for level in levels_of(body) for text in level.texts}

    def place_of(self, text: str) -> Place | None:
        """Where a text first occurs, if a request may refer to it."""
        if len(text) < _SHORT:
            return None
        if text in self.texts:
            while text not in self._places and (found := next(self._unread, None)):
                self._places.setdefault(found[0], (self._id, found[1]))
        return self._places.get(text)


class SharedTexts:
    """What the packers of one file know together."""

    def __init__(self) -> None:
        self.uses: Uses = {}
        # Many requests may have one text, and decoding or hashing a huge one is slow.
        self.name_of = cache(_name_of)


class Packer:
    """Replaces repeated values with references. Give it exchanges in order, with their ids.

    Packers with the same `shared` store a large text or a file once between them, if it has at
    least `share_from` characters.
    """

    def __init__(self, shared: SharedTexts, share_from: int = 0) -> None:
        self._id, self._shared, self._share_from = "", shared, share_from
        self._own: Uses = {}
        self._long_texts: dict[str, Place] = {}
        self._last_answer = _Answer("", None)
        self._fields: dict[int, Place] = {}
        self._items: dict[int, tuple[Place, list[int], int]] = {}
        self._by_content: dict[bytes, int] = {}
        self._by_identity: dict[int, tuple[int, Any]] = {}

    def pack(self, exchange: Json) -> Json:
        """A copy of the next exchange, with references in its request. See `note_response`."""
        self._id, request = exchange["id"], exchange["request"]
        if isinstance(body := request.get("json"), dict):
            packed = {self._key(key): self._field(key, value) for key, value in body.items()}
            request = request | {"json": packed}
        elif "json" in request:
            request = request | {"json": self._value(body, "request/json")}
        return exchange | {"request": request}

    def note_response(self, exchange: Json) -> None:
        """Let later requests refer to the texts of an exchange's response."""
        answer = self._last_answer = _Answer(exchange["id"], exchange["response"].get("json"))
        for text in answer.texts:
            if len(text) >= LONG_TEXT and (place := answer.place_of(text)):
                self._long_texts[text] = place

    def _key(self, key: str) -> str:
        return f"${key}" if key.startswith("$") and REFERENCE_KEY.fullmatch(key) else key

    def _serial(self, value: Any) -> int:
        """The same number for equal values; quick for a value that requests share."""
        if id(value) not in self._by_identity:
            serial = self._by_content.setdefault(marshal.dumps(value, 2), len(self._by_content))
            self._by_identity[id(value)] = serial, value
        return self._by_identity[id(value)][0]

    def _field(self, key: str, value: Any) -> Any:
        pointer = f"request/json/{_step(key)}"
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return self._list(value, pointer)
        if isinstance(value, dict) and len(marshal.dumps(value, 2)) >= LONG_TEXT:
            serial = self._serial(value)
            earlier, self._fields[serial] = self._fields.get(serial), (self._id, pointer)
            if earlier and earlier[0] != self._id:
                return {"$same": "/".join(earlier)}
        return value if key in _LABELS and isinstance(value, str) else self._value(value, pointer)

    def _list(self, items: list[Any], pointer: str) -> list[Any]:
        serials = [self._serial(item) for item in items]
        packed, index = [], 0
        while index < len(items):
            earlier = self._items.get(serials[index])
            if earlier is None or earlier[0][0] == self._id:
                packed.append(self._value(items[index], f"{pointer}/{index}"))
                index += 1
                continue
            place, theirs, start = earlier
            end = start
            while end < len(theirs) and index < len(items) and theirs[end] == serials[index]:
                end, index = end + 1, index + 1
            packed.append({"$items": "/".join(place), "from": start, "to": end})
        for index in reversed(range(len(items))):
            self._items[serials[index]] = (self._id, pointer), serials, index
        return packed

    def _is_repeat(self, named: _Named) -> bool:
        uses = self._shared.uses if named.size >= self._share_from else self._own
        ids = uses.setdefault(named.reference["$same"], [])
        ids.append(self._id)
        return len(ids) > 1

    def _value(self, value: Any, pointer: str) -> Any:
        if isinstance(value, str):
            earlier = self._last_answer.place_of(value) or self._long_texts.get(value)
            if len(value) >= LONG_TEXT and (earlier is None or earlier[0] != self._id):
                self._long_texts[value] = self._id, pointer
            if earlier and earlier[0] != self._id:
                return {"$same": "/".join(earlier)}
            named = self._shared.name_of(value) if len(value) >= LONG_TEXT else None
            if named and self._is_repeat(named):
                return named.reference
        elif isinstance(value, list):
            return [self._value(item, f"{pointer}/{n}") for n, item in enumerate(value)]
        elif isinstance(value, dict):
            return {
                self._key(key): inner
                if key in _LABELS and isinstance(inner, str)
                else self._value(inner, f"{pointer}/{_step(key)}")
                for key, inner in value.items()
            }
        return value
