"""Store what repeats once. A request refers to another exchange of the same file:

    {"$same": "3fa9c1/response/json/choices/0/message/content"}     that value again
    {"$items": "3fa9c1/request/json/messages", "from": 0, "to": 3}  those list items, in its place
    {"$same": "text/5d41402abc4b2a76"}                              the large text with that hash
    {"$same": "file/9e107d9d372bb682", "prefix": "data:..."}        the file with that hash

A reference is the exchange's id and a JSON Pointer. An id depends neither on a position nor on an
answer, so a changed answer or a merged conversation leaves the other lines of the file as they
were. A key of the user's that looks like one of these two gets one more `$`.
"""

import hashlib
import marshal
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from agentic_test.cassette.storage.file_schema import StoredExchange
from agentic_test.dialects.json_access import Json
from agentic_test.wire.encoded_files import EncodedFile, encoded_file
from agentic_test.wire.json_values import levels_of
from agentic_test.wire.jsontext import encode

# References can multiply a small file. These limit one request, and the whole file's lists.
MAX_REQUEST_TEXT = 2**29
MAX_ITEMS = 20_000_000

_OURS = re.compile(r"\$+(same|items)")
_CONTAINERS = (dict, list)
_LONG = 200
# A text of this size may be referred to by its hash. So may any long file.
_LARGE = 10_000
# A short text may refer only to the previous response, and never if it is a label.
_SHORT = 4
_LABELS = ("role", "type", "model", "name", "status", "format")

# An exchange's id and a pointer into it.
Place = tuple[str, str]
# Given a reference's first part and the number of the exchange that holds it, the target's number.
Locate = Callable[[str, int], int]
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


def by_id(exchanges: Sequence[StoredExchange[Any]]) -> Locate:
    """Finds an exchange by its id. After a merge two may have one id: the nearest above counts."""
    numbers: dict[str, list[int]] = {}
    for number, exchange in enumerate(exchanges):
        numbers.setdefault(exchange.id, []).append(number)
    return lambda id, holder: numbers[id][max(bisect_left(numbers[id], holder) - 1, 0)]


def _name_of_text(text: str) -> str:
    return f"text/{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"


def _file_in(text: str) -> EncodedFile | None:
    """The file that a long text spells, if exactly that text can be made from it again."""
    if len(text) >= _LONG and (file := encoded_file(text)) and file.text == text:
        return file
    return None


class _Named(NamedTuple):
    """How to refer to a large text or a file by its hash, and the size that this saves."""

    reference: dict[str, str]
    size: int


def _name_of(text: str) -> _Named | None:
    """All spellings of a file have one name."""
    if file := _file_in(text):
        reference = {"$same": f"file/{file.digest}"}
        if file.prefix:
            reference["prefix"] = file.prefix
        if file.is_url_safe:
            reference["alphabet"] = "url"
        return _Named(reference, len(file.data) * 4 // 3)
    return _Named({"$same": _name_of_text(text)}, len(text)) if len(text) >= _LARGE else None


def _long_texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, _CONTAINERS):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _long_texts_in(inner)
    elif isinstance(value, str) and len(value) >= _LONG:
        yield value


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
            if len(text) >= _LONG and (place := answer.place_of(text)):
                self._long_texts[text] = place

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
            if len(value) >= _LONG and (earlier is None or earlier[0] != self._id):
                self._long_texts[value] = self._id, pointer
            if earlier and earlier[0] != self._id:
                return {"$same": "/".join(earlier)}
            named = self._shared.name_of(value) if len(value) >= _LONG else None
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


class Unpacker:
    """Resolves the references of one file, in place. Raises ValueError."""

    def __init__(self, exchanges: Sequence[StoredExchange[Any]], locate: Locate) -> None:
        self._exchanges, self._locate = exchanges, locate
        self._begun: set[int] = set()
        self._done: dict[int, Json] = {}
        self._items = 0
        self._sizes: dict[int, int] = {}
        # The text of each file, by its name, prefix and alphabet, and the size of them all.
        self._spelled: dict[tuple[str, str, str], str] = {}
        self._spelled_size = 0
        # Of the current request: its number, the size of its text, and the values it refers to.
        self._number = self._text = 0
        self._borrowed: list[Any] = []

    def unpack(self, number: int) -> Json:
        """Resolve the references in an exchange's request. Returns what others may refer to."""
        if number in self._begun:
            return self._done[number]  # It is missing if the references lead in a circle.
        self._begun.add(number)
        request, response = self._exchanges[number].request, self._exchanges[number].response
        # Searching its bytes for "$" is quicker than walking through it.
        if type(request.json) in _CONTAINERS and b"$" in marshal.dumps(request.json, 2):
            outer = self._number, self._text, self._borrowed
            self._number, self._text, self._borrowed = number, 0, []
            request.json = self._value(request.json, 0)
            self._measure_borrowed()
            self._number, self._text, self._borrowed = outer
        self._done[number] = {
            "request": {"json": request.json},
            "response": {"json": response.json},
        }
        return self._done[number]

    def _measure_borrowed(self) -> None:
        """A request can be larger than its file only if it refers to the same value twice."""
        borrowed = self._borrowed
        if len(set(map(id, borrowed))) < len(borrowed):
            distinct = {id(value): value for value in borrowed}
            for key in distinct.keys() - self._sizes.keys():
                self._sizes[key] = len(marshal.dumps(distinct[key], 2))
            self._grow(sum(self._sizes[id(value)] for value in borrowed))

    def _grow(self, size: int) -> None:
        self._text += size
        if self._text > MAX_REQUEST_TEXT:
            raise ValueError(f"its references make a request of over {MAX_REQUEST_TEXT} bytes")

    @cached_property
    def _long_texts(self) -> set[str]:
        return set(_long_texts_in([one.request.json for one in self._exchanges]))

    @cached_property
    def _large_texts(self) -> dict[str, str]:
        return {_name_of_text(text): text for text in self._long_texts if len(text) >= _LARGE}

    @cached_property
    def _files(self) -> dict[str, bytes]:
        files = filter(None, map(_file_in, self._long_texts))
        return {f"file/{file.digest}": file.data for file in files}

    def _file(self, reference: Json) -> str:
        name = reference["$same"]
        prefix, alphabet = reference.get("prefix", ""), reference.get("alphabet", "")
        if name not in self._files:
            raise ValueError(f"the reference {name!r} leads nowhere; was an exchange removed?")
        if not isinstance(prefix, str) or alphabet not in ("", "url"):
            raise ValueError(f"the reference {name!r} has a wrong prefix or alphabet")
        if (key := (name, prefix, alphabet)) not in self._spelled:
            self._spelled[key] = EncodedFile(self._files[name], prefix, bool(alphabet)).text
            self._spelled_size += len(self._spelled[key])
            if self._spelled_size > MAX_REQUEST_TEXT:
                raise ValueError(f"its references make files of over {MAX_REQUEST_TEXT} bytes")
        self._grow(len(self._spelled[key]))
        return self._spelled[key]

    def _follow(self, reference: Any) -> tuple[Any, int]:
        try:
            name, *steps = reference.split("/")
            if name == "text":
                return self._large_texts[reference], 0
            value: Any = self.unpack(self._locate(name, self._number))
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
            if str(value["$same"]).startswith("file/"):
                return self._file(value)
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
