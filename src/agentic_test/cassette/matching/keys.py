"""Reduce a request to what counts, so that equal requests have equal keys."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.cassette.options import Options
from agentic_test.dialects.base import Dialect
from agentic_test.dialects.json_access import Json
from agentic_test.wire.jsontext import NOT_JSON, parse

MAX_DEPTH = 200
MASKED = "<masked>"
_IGNORED = "<ignored>"
# In a JSON Schema these hold data, where a `required` list is a list like any other.
_SCHEMA_DATA = ("default", "const", "enum", "examples")

canonical = json.JSONEncoder(
    sort_keys=True, ensure_ascii=False, separators=(",", ":"), check_circular=False
).encode


class Key(NamedTuple):
    """Each field of the body is canonical JSON; a list has one text for each item."""

    dialect: str
    operation: str
    model: str
    query: str
    kind: str
    fields: tuple[tuple[str, str | tuple[str, ...]], ...]
    # The history's tool-call ids, which its texts leave blank, by order of appearance.
    ids: tuple[str, ...]


def _copy(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if kind is dict or kind is list:
        if depth > MAX_DEPTH:
            raise RecursionError
        if kind is dict:
            return {k: v if type(v) is str else _copy(v, depth + 1) for k, v in value.items()}
        return [_copy(item, depth + 1) for item in value]
    return int(value) if kind is float and value.is_integer() else value


def _sort_required(schema: Any, *, names: bool = False) -> None:
    if isinstance(schema, list):
        for item in schema:
            _sort_required(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "required" and isinstance(value, list):
                value.sort(key=str)
            elif names or key not in _SCHEMA_DATA:
                _sort_required(value, names=not names and key in ("properties", "$defs"))


def _without(value: Any, path: tuple[str | int, ...]) -> Any:
    """A copy that shares all but the way to `path`. A list keeps its length."""
    step, rest = path[0], path[1:]
    if isinstance(value, list) and isinstance(step, int):
        value = list(value)
        value[step] = _without(value[step], rest) if rest else _IGNORED
    elif isinstance(value, dict) and step in value:
        value = dict(value)
        if rest:
            value[step] = _without(value[step], rest)
        else:
            del value[step]
    return value


@dataclass(slots=True)
class _Marks:
    """The Normaliser that dialects talk to. It collects the ids and leaves `names` in place."""

    ids: list[tuple[bool, str]]
    names: Iterable[str] = ()

    def _take(self, holder: Json, key: str, *, defines: bool) -> None:
        if isinstance(holder.get(key), str):
            self.ids.append((defines, holder[key]))
            holder[key] = next(iter(self.names), "")

    def call_id(self, holder: Json, key: str) -> None:
        self._take(holder, key, defines=True)

    def result_id(self, holder: Json, key: str) -> None:
        self._take(holder, key, defines=False)

    def arguments(self, holder: Json, key: str) -> None:
        if isinstance(holder.get(key), str) and (value := parse(holder[key])) is not NOT_JSON:
            holder[key] = canonical(_copy(value))


class Matcher:
    def __init__(self, options: Options) -> None:
        self._masks, self._ignore = options.masks, options.ignore
        # By the identity of a part, which requests share. Holding the part keeps its id unique.
        self._known: dict[tuple[str, str], dict[int, tuple[str, list[tuple[bool, str]], Any]]] = {}

    def key(self, question: RecordedRequest) -> Key:
        route = question.route
        dialect = route.dialect
        fields: list[tuple[str, str | tuple[str, ...]]] = []
        ids: list[tuple[bool, str]] = []
        for name, value in self._counted(question).items():
            if isinstance(value, list):
                fields.append((name, self._texts(dialect, name, value, ids)))
            else:
                fields.append((name, canonical(self._normal(dialect, name, value, None))))
        fields.sort()
        operation, query = route.operation, question.url.partition("?")[2]
        if self._masks:
            operation, query = self._masked(operation), self._masked(query)
        kind = question.body.kind + ("" if question.body.fields else " value")
        return Key(dialect.name, operation, route.model, query, kind, tuple(fields), _renamed(ids))

    def normal_form(self, question: RecordedRequest, ids: Iterable[str] = ()) -> Any:
        """The body as it is compared. It keeps the shape in which it was sent."""
        dialect, marks = question.route.dialect, _Marks([], iter(ids))
        fields = {
            name: [self._normal(dialect, name, item, marks) for item in value]
            if isinstance(value, list)
            else self._normal(dialect, name, value, None)
            for name, value in self._counted(question).items()
        }
        return fields if isinstance(question.body.value, dict) else fields[""]

    def _counted(self, question: RecordedRequest) -> Json:
        value = question.body.value
        for path in self._ignore:
            if isinstance(value, dict | list):
                for parts in [match.parts for match in path.finditer(value)]:
                    value = _without(value, parts)
        if not isinstance(value, dict):
            return {"": value}
        volatile = question.route.dialect.volatile_fields
        return {name: inner for name, inner in value.items() if name not in volatile}

    def _texts(
        self, dialect: Dialect, name: str, items: list[Any], ids: list[tuple[bool, str]]
    ) -> tuple[str, ...]:
        known = self._known.setdefault((dialect.name, name), {})
        texts = []
        for item in items:
            entry = known.get(id(item))
            if entry is None:
                marks = _Marks([])
                text = canonical(self._normal(dialect, name, item, marks))
                entry = known[id(item)] = text, marks.ids, item
            texts.append(entry[0])
            ids += entry[1]
        return tuple(texts)

    def _normal(self, dialect: Dialect, name: str, value: Any, marks: _Marks | None) -> Any:
        value = _copy(value)
        if marks and name == dialect.history_field and isinstance(value, dict):
            dialect.normalise(value, marks)
        elif name in dialect.schema_fields:
            _sort_required(value)
        return self._masked(value) if self._masks else value

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            for mask in self._masks:
                value = mask.sub(MASKED, value)
            return value
        if isinstance(value, dict):
            return {key: self._masked(inner) for key, inner in value.items()}
        return [self._masked(item) for item in value] if isinstance(value, list) else value


def _renamed(ids: list[tuple[bool, str]]) -> tuple[str, ...]:
    """An id that no call in the request defines refers to the server's state, and stays."""
    names: dict[str, str] = {}
    renamed = []
    for position, (defines, value) in enumerate(ids):
        if defines:
            names[value] = f"#{position}"
        renamed.append(names.get(value) or f"={value}")
    return tuple(renamed)
