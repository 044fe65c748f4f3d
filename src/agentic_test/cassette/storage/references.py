"""Resolve the references that `packing` writes, by which a request refers to another exchange:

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
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from agentic_test.cassette.storage.file_schema import StoredExchange
from agentic_test.dialects.json_access import Json

if TYPE_CHECKING:
    from agentic_test.wire.encoded_files import EncodedFile

# References can multiply a small file. These limit one request, and the whole file's lists.
MAX_REQUEST_TEXT = 2**29
MAX_ITEMS = 20_000_000

REFERENCE_KEY = re.compile(r"\$+(same|items)")
_CONTAINERS = (dict, list)
LONG_TEXT = 200
# A text of this size may be referred to by its hash. So may any long file.
LARGE_TEXT = 10_000
# Given a reference's first part and the number of the exchange that holds it, the target's number.
Locate = Callable[[str, int], int]


def by_id(exchanges: Sequence[StoredExchange[Any]]) -> Locate:
    """Finds an exchange by its id. After a merge two may have one id: the nearest above counts."""
    numbers: dict[str, list[int]] = {}
    for number, exchange in enumerate(exchanges):
        numbers.setdefault(exchange.id, []).append(number)
    return lambda id, holder: numbers[id][max(bisect_left(numbers[id], holder) - 1, 0)]


def name_of_text(text: str) -> str:
    """The name by which a request refers to a large text."""
    return f"text/{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"


def file_in(text: str) -> "EncodedFile | None":
    """The file that a long text spells, if exactly that text can be made from it again."""
    from agentic_test.wire.encoded_files import encoded_file

    if len(text) >= LONG_TEXT and (file := encoded_file(text)) and file.text == text:
        return file
    return None


def _long_texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, _CONTAINERS):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _long_texts_in(inner)
    elif isinstance(value, str) and len(value) >= LONG_TEXT:
        yield value


class BrokenReferenceError(ValueError):
    """A reference leads nowhere, as after a merge in which one side has replaced its target."""

    def __init__(self, reference: object) -> None:
        super().__init__(f"the reference {reference!r} leads nowhere")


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
            if number not in self._done:  # It is broken, or the references lead in a circle.
                raise BrokenReferenceError(self._exchanges[number].id)
            return self._done[number]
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
        return {name_of_text(text): text for text in self._long_texts if len(text) >= LARGE_TEXT}

    @cached_property
    def _files(self) -> dict[str, bytes]:
        files = filter(None, map(file_in, self._long_texts))
        return {f"file/{file.digest}": file.data for file in files}

    def _file(self, reference: Json) -> str:
        from agentic_test.wire.encoded_files import EncodedFile

        name = reference["$same"]
        prefix, alphabet = reference.get("prefix", ""), reference.get("alphabet", "")
        if name not in self._files:
            raise BrokenReferenceError(name)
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
            raise BrokenReferenceError(reference) from None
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
                k[1:] if k[:2] == "$$" and REFERENCE_KEY.fullmatch(k) else k: v
                for k, v in value.items()
            }
        return value
