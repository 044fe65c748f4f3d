"""Find the images and other files in a request, so that a change of one is told as that."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentic_test.cassette.interactions import AnyRequest, Invocation
from agentic_test.dialects.json_access import Json, text
from agentic_test.redaction.protocol_fields import (
    MCP_MESSAGE,
    TOP_LEVEL,
    USER_DATA,
    Position,
    may_be_binary,
)
from agentic_test.wire.encoded_files import DATA_URL, encoded_file

Steps = tuple[str | int, ...]

# Outside a field for files, Base64 counts if it starts as PNG, JPEG, GIF, WebP, WAV or PDF does.
_IN_TEXT = re.compile(
    rf"{DATA_URL.pattern}|(?:iVBORw0KGg|[/_]9j[/_][24-7]|R0lGOD|UklGR|JVBERi0)[\w+/-]{{24,}}=*",
    re.ASCII,
)
_NAME_FIELDS = ("filename", "displayName", "display_name", "title", "name")


class Attached(NamedTuple):
    """A file's place in a request, a few words for its content, and its name if that is sent."""

    steps: Steps
    summary: str
    name: str


def _holds_base64(holder: Json, key: str, value: str, position: Position) -> bool:
    if key == "$base64":
        return True
    is_field = may_be_binary(key) or key == "blob"
    is_thought = "thinking" in text(holder, "type")
    return is_field and not is_thought and position.is_protocol(holder, key, value)


class FileFinder:
    """Finds files in requests. It skips the messages that it has seen in an earlier one."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def files_in(self, request: AnyRequest) -> Iterator[Attached]:
        """The files of a request, in order."""
        position = TOP_LEVEL
        if isinstance(request, Invocation):
            position = MCP_MESSAGE if request.method == "MCP" else USER_DATA
        return self._in_value(request.body.value, position, (), "")

    def _in_value(
        self, value: Any, position: Position, steps: Steps, name: str
    ) -> Iterator[Attached]:
        if isinstance(value, str):
            for found in _IN_TEXT.finditer(value):
                if file := encoded_file(found[0]):
                    yield Attached(steps, file.summary, name)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from self._in_value(item, position, (*steps, index), name)
        elif isinstance(value, dict) and id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._in_object(value, position, steps, name)

    def _in_object(
        self, holder: Json, position: Position, steps: Steps, name: str
    ) -> Iterator[Attached]:
        if steps and "role" not in holder and not position.is_user_data:
            name = next(filter(None, (text(holder, key) for key in _NAME_FIELDS)), name)
        if "size" in holder and (digest := text(holder, "sha256")):  # An upload is stored so.
            summary = f"({holder['size']} bytes, SHA-256 {digest[:16]})"
            yield from (Attached((*steps, key), summary, name) for key in ("size", "sha256"))
            return
        for key, value in holder.items():
            inside = position.of_field(holder, key) if isinstance(value, dict | list) else position
            places: list[tuple[Steps, Any]] = [((*steps, key), value)]
            if isinstance(value, list):
                places = [((*steps, key, index), item) for index, item in enumerate(value)]
            for place, item in places:
                is_base64 = isinstance(item, str) and _holds_base64(holder, key, item, position)
                if is_base64 and (file := encoded_file(item)):
                    yield Attached(place, file.summary, name)
                else:
                    yield from self._in_value(item, inside, place, name)
