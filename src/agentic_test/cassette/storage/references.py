"""Store what repeats once. A request refers back to an earlier place in the same file:

    {"$same": "-1/response/json/choices/0/message/content"}     that value again
    {"$items": "-1/request/json/messages", "from": 0, "to": 3}  those list items, in its place

A reference is a number of exchanges back and a JSON Pointer. It names a position and no content,
so a changed answer or an inserted conversation leaves the other lines of the file as they were.
A key of the user's that looks like one of these two gets one more `$`.
"""

import marshal
import re
from collections.abc import Iterator
from typing import Any

from agentic_test.dialects.json_access import Json

# References can multiply a small file. These limit one request, and the whole file's lists.
MAX_REQUEST_TEXT = 2**29
MAX_ITEMS = 20_000_000

_OURS = re.compile(r"\$+(same|items)")
_CONTAINERS = (dict, list)
_LONG = 200
# A short text may refer only to the previous response, and never if it is a label.
_SHORT = 4
_LABELS = ("role", "type", "model", "name", "status", "format")

Place = tuple[int, str]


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


class Packer:
    """Replaces repeated values with references. Give it one file's exchanges, in order."""

    def __init__(self) -> None:
        self._number = 0
        self._long_texts: dict[str, Place] = {}
        self._last_answer: dict[str, Place] = {}
        self._fields: dict[int, Place] = {}
        self._items: dict[int, tuple[Place, list[int], int]] = {}
        self._by_content: dict[bytes, int] = {}
        self._by_identity: dict[int, tuple[int, Any]] = {}

    def pack(self, exchange: Json) -> Json:
        """A copy of the next exchange, with references in its request."""
        request = exchange["request"]
        if isinstance(body := request.get("json"), dict):
            packed = {self._key(key): self._field(key, value) for key, value in body.items()}
            request = request | {"json": packed}
        elif "json" in request:
            request = request | {"json": self._value(body, "request/json")}
        self._last_answer = {}
        for text, pointer in _texts(exchange["response"].get("json"), "response/json"):
            if len(text) >= _SHORT:
                self._last_answer.setdefault(text, (self._number, pointer))
        self._long_texts |= {t: at for t, at in self._last_answer.items() if len(t) >= _LONG}
        self._number += 1
        return exchange | {"request": request}

    def _reference(self, place: Place) -> str:
        return f"{place[0] - self._number}/{place[1]}"

    def _key(self, key: str) -> str:
        return f"${key}" if key.startswith("$") and _OURS.fullmatch(key) else key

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
        if isinstance(value, dict) and len(marshal.dumps(value, 2)) >= _LONG:
            serial = self._serial(value)
            earlier, self._fields[serial] = self._fields.get(serial), (self._number, pointer)
            if earlier and earlier[0] < self._number:
                return {"$same": self._reference(earlier)}
        return value if key in _LABELS and isinstance(value, str) else self._value(value, pointer)

    def _list(self, items: list[Any], pointer: str) -> list[Any]:
        serials = [self._serial(item) for item in items]
        packed, index = [], 0
        while index < len(items):
            earlier = self._items.get(serials[index])
            if earlier is None or earlier[0][0] == self._number:
                packed.append(self._value(items[index], f"{pointer}/{index}"))
                index += 1
                continue
            place, theirs, start = earlier
            end = start
            while end < len(theirs) and index < len(items) and theirs[end] == serials[index]:
                end, index = end + 1, index + 1
            packed.append({"$items": self._reference(place), "from": start, "to": end})
        for index in reversed(range(len(items))):
            self._items[serials[index]] = (self._number, pointer), serials, index
        return packed

    def _value(self, value: Any, pointer: str) -> Any:
        if isinstance(value, str):
            earlier = self._last_answer.get(value) or self._long_texts.get(value)
            if len(value) >= _LONG and (earlier is None or earlier[0] < self._number):
                self._long_texts[value] = self._number, pointer
            if earlier and earlier[0] < self._number:
                return {"$same": self._reference(earlier)}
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


class Unpacker:
    """Resolves the references of one file, in order and in place. Raises ValueError."""

    def __init__(self) -> None:
        self._done: list[Json] = []
        self._items = 0
        self._text = 0
        # The values that the current request refers to, and the sizes that have been measured.
        self._borrowed: list[Any] = []
        self._sizes: dict[int, int] = {}

    def unpack(self, request: Any, answer: Any) -> Any:
        """The next request's JSON without references. Later ones may refer to it or to `answer`."""
        self._text = 0
        # Searching its bytes for "$" is quicker than walking through it.
        if type(request) in _CONTAINERS and b"$" in marshal.dumps(request, 2):
            request = self._value(request, 0)
        borrowed, self._borrowed = self._borrowed, []
        # A request can be larger than its file only if it refers to the same value twice.
        if len(set(map(id, borrowed))) < len(borrowed):
            distinct = {id(value): value for value in borrowed}
            for key in distinct.keys() - self._sizes.keys():
                self._sizes[key] = len(marshal.dumps(distinct[key], 2))
            self._grow(sum(self._sizes[id(value)] for value in borrowed))
        self._done.append({"request": {"json": request}, "response": {"json": answer}})
        return request

    def _grow(self, size: int) -> None:
        self._text += size
        if self._text > MAX_REQUEST_TEXT:
            raise ValueError(f"its references make a request of over {MAX_REQUEST_TEXT} bytes")

    def _follow(self, reference: Any) -> tuple[Any, int]:
        try:
            back, *steps = reference.split("/")
            if int(back) >= 0:
                raise IndexError
            value: Any = self._done[int(back)]
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~") if "~" in step else step
                value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, ValueError, TypeError, AttributeError):
            raise ValueError(
                f"the reference {reference!r} leads nowhere; was an exchange removed?"
            ) from None
        return value, len(steps) - 2

    def _same(self, reference: Any, depth: int) -> Any:
        value, target_depth = self._follow(reference)
        if isinstance(value, str):
            self._grow(len(value))
        elif depth == target_depth == 1 and isinstance(value, dict):
            self._borrowed.append(value)
        else:
            raise ValueError(f"{reference!r} must lead to a text or to a top-level field")
        return value

    def _run(self, run: Json, depth: int) -> list[Any]:
        items, target_depth = self._follow(run["$items"])
        start, end = run.get("from"), run.get("to")
        numbers = isinstance(start, int) and isinstance(end, int)
        if not (depth == target_depth == 1 and isinstance(items, list) and numbers):
            raise ValueError(f"{run['$items']!r} must lead from one top-level list to another")
        if not 0 <= run["from"] <= run["to"] <= len(items):
            raise ValueError(f"{run['$items']!r} has no items {start} to {end}")
        self._items += run["to"] - run["from"]
        if self._items > MAX_ITEMS:
            raise ValueError(f"its references make over {MAX_ITEMS} list items")
        self._borrowed += (taken := items[start:end])
        return taken

    def _value(self, value: Any, depth: int) -> Any:
        if isinstance(value, list):
            items = []
            for item in value:
                if type(item) not in _CONTAINERS:
                    items.append(item)
                elif isinstance(item, dict) and "$items" in item:
                    items += self._run(item, depth)
                else:
                    items.append(self._value(item, depth + 1))
            return items
        if "$same" in value:
            return self._same(value["$same"], depth)
        escaped = False
        for key, inner in value.items():
            if type(inner) in _CONTAINERS:
                value[key] = self._value(inner, depth + 1)
            escaped = escaped or "$$" in key
        if escaped:
            return {
                k[1:] if k[:2] == "$$" and _OURS.fullmatch(k) else k: v for k, v in value.items()
            }
        return value
