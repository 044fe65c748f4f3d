"""`StaleSearch`: find a recording that differs from a request only in its prompt or its model."""

from typing import Any

from msgspec.structs import replace

from agentic_test.cassette.interactions import AnyRequest, RecordedRequest
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.dialects.json_access import text
from agentic_test.wire.bodies import JsonBody

# In a JSON Schema these keys hold data, in which a "description" is no description of a tool.
_SCHEMA_DATA = ("default", "const", "enum")


def _without_descriptions(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_descriptions(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key in _SCHEMA_DATA else _without_descriptions(inner)
        for key, inner in value.items()
        if not (key == "description" and isinstance(inner, str))
    }


def _loose_key(request: AnyRequest, matcher: Matcher) -> Key | None:
    """A generation's key without its system prompt, its tools' descriptions and its model."""
    dialect = request.route.dialect
    is_json = isinstance(request, RecordedRequest) and isinstance(request.body, JsonBody)
    if not (is_json and request.route.generates):
        return None
    fields = {
        name: _without_descriptions(value) if name in dialect.tool_fields else value
        for name, value in matcher.respelled(request).body.fields.items()
        if name not in ("model", *dialect.system_fields)
    }
    if isinstance(history := fields.get(dialect.history_field), list):
        fields[dialect.history_field] = [
            item for item in history if text(item, "role") not in ("system", "developer")
        ]
    return (
        matcher.without_ignored_paths()
        .key(replace(request, body=JsonBody(fields)))
        ._replace(model="")
    )


class StaleSearch:
    """The recordings of a cassette, by what is left of their requests without prompt and model."""

    def __init__(self, index: RecordingIndex) -> None:
        self._index = index
        self._keys = [_loose_key(item.request, index.matcher) for item in index.recordings]

    def candidates(self, request: AnyRequest) -> list[int]:
        """The numbers of the unused recordings that may answer a redacted request."""
        key = _loose_key(request, self._index.matcher)
        return [n for n in self._index.unused() if key and self._keys[n] == key]
