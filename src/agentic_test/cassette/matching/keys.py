"""Reduce a request to the parts that count in matching, so that equal requests have equal keys."""

import json
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentic_test.cassette.interactions import AnyRequest
from agentic_test.cassette.options import Options
from agentic_test.dialects.base import Dialect
from agentic_test.dialects.json_access import Json, obj
from agentic_test.dialects.routing import UNREAD
from agentic_test.dialects.spelling import with_unix_line_ends
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.jsontext import NOT_JSON, parse

MAX_DEPTH = 200
MASKED = "<masked>"
_IGNORED = "<ignored>"
# In a JSON Schema these keys hold data, where the order of a `required` list does count.
_SCHEMA_DATA = ("default", "const", "enum", "examples")

canonical = json.JSONEncoder(
    sort_keys=True, ensure_ascii=False, separators=(",", ":"), check_circular=False
).encode


class Key(NamedTuple):
    """What two requests must share to match.

    Each field of the body is canonical JSON text. A field that is a list has one text for each
    item.
    """

    dialect: str
    operation: str
    model: str
    query: str
    kind: str
    fields: tuple[tuple[str, str | tuple[str, ...]], ...]
    # The history's tool-call ids in order of appearance. They are left blank in `fields`.
    ids: tuple[str, ...]
    headers: tuple[tuple[str, str], ...] = ()
    # The provider sees the request as it is sent, so no mask, ignored path or other spelling
    # applies to these two. See `Dialect.broken_rules` and `Dialect.signed_parts`.
    broken_rules: tuple[str, ...] = ()
    signed: tuple[tuple[str, str], ...] = ()


def _plain_copy(value: Any, depth: int = 0) -> Any:
    """A deep copy in which 1.0 becomes 1. Raises RecursionError past MAX_DEPTH."""
    kind = type(value)
    if kind is dict or kind is list:
        if depth > MAX_DEPTH:
            raise RecursionError
        if kind is dict:
            return {k: v if type(v) is str else _plain_copy(v, depth + 1) for k, v in value.items()}
        return [_plain_copy(item, depth + 1) for item in value]
    return int(value) if kind is float and value.is_integer() else value


def _sort_required(schema: Any, *, names: bool = False) -> None:
    """Sort a JSON Schema's `required` lists in place. With `names`, keys are property names."""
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
    """A copy without the value at `path`. Lists keep their length, and the rest is shared."""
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


class _Marks:
    """The `Normaliser` that dialects are given. It collects the ids, and puts `names` in their
    place.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        # Each id, and whether it defines a tool call or refers to one.
        self.ids: list[tuple[bool, str]] = []
        self._names = iter(names)

    def _take(self, holder: Json, key: str, *, defines: bool) -> None:
        if isinstance(holder.get(key), str):
            self.ids.append((defines, holder[key]))
            holder[key] = next(self._names, "")

    def call_id(self, holder: Json, key: str) -> None:
        self._take(holder, key, defines=True)

    def result_id(self, holder: Json, key: str) -> None:
        self._take(holder, key, defines=False)

    def arguments(self, holder: Json, key: str) -> None:
        if isinstance(holder.get(key), str) and (value := parse(holder[key])) is not NOT_JSON:
            holder[key] = canonical(_plain_copy(value))


def with_rules_of(request: AnyRequest, key: Key) -> Key:
    """The key with what the provider checks in a request, which is given as it was sent."""
    route, fields = request.route, request.body.fields
    dialect = route.dialect
    broken = dialect.broken_rules(fields, route.model or dialect.model(fields))
    return key._replace(
        broken_rules=tuple(sorted(set(broken))), signed=tuple(dialect.signed_parts(fields))
    )


class Matcher:
    """Makes keys, with a cassette's masks and ignored paths."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._masks, self._ignore = options.masks, options.ignore
        # Requests share the items of their history, so each item is normalised once and found again
        # by its id(). The entry holds the item, which keeps that id unique.
        self._known: dict[tuple[str, str], dict[int, tuple[str, list[tuple[bool, str]], Any]]] = {}

    @property
    def masking(self) -> Hashable:
        """A value that all matchers which make the same keys share."""
        return self._masks, tuple(map(str, self._ignore))

    def without_ignored_paths(self) -> "Matcher":
        """A matcher for requests from which the ignored paths have already been taken."""
        return Matcher(self.options._replace(ignore=()))

    def key_of_meaning(self, request: AnyRequest) -> Key:
        """The key that all redacted requests with this one's meaning share."""
        # The copy's items are seen only once, so a matcher of its own lets them go.
        return with_rules_of(request, Matcher(self.options).key(self.respelled(request)))

    def key(self, request: AnyRequest) -> Key:
        """The key of a redacted request."""
        route = request.route
        dialect = route.dialect
        fields: list[tuple[str, str | tuple[str, ...]]] = []
        ids: list[tuple[bool, str]] = []
        for name, value in self._compared_fields(request).items():
            if isinstance(value, list):
                fields.append((name, self._texts(dialect, name, value, ids)))
            else:
                fields.append((name, canonical(self._normalised(dialect, name, value, None))))
        fields.sort()
        operation, query, headers = (
            route.inferred or route.operation,
            request.query,
            request.headers,
        )
        if self._masks:
            operation, query = self.masked(operation), self.masked(query)
            headers = tuple((name, self.masked(value)) for name, value in headers)
        kind = request.body.kind + ("" if request.body.fields else " value")
        key = Key(
            dialect.name,
            operation,
            route.model,
            query,
            kind,
            tuple(fields),
            _numbered_ids(ids),
            headers,
        )
        return with_rules_of(request, key)

    def normal_form(self, request: AnyRequest, ids: Iterable[str] = ()) -> Any:
        """The body as it is compared, in its original shape. `ids` replace its tool-call ids."""
        dialect, marks = request.route.dialect, _Marks(ids)
        fields = {
            name: [self._normalised(dialect, name, item, marks) for item in value]
            if isinstance(value, list)
            else self._normalised(dialect, name, value, None)
            for name, value in self._compared_fields(request).items()
        }
        return fields if isinstance(request.body.value, dict) else fields[""]

    def respelled(self, request: AnyRequest) -> AnyRequest:
        """A request to a model in the spelling that all requests with its meaning share."""
        dialect = request.route.dialect
        if dialect is UNREAD or not (isinstance(request.body, JsonBody) and request.body.fields):
            return request
        fields = with_unix_line_ends(dialect.respell(self._compared_fields(request)))
        return replace(request, body=JsonBody(fields))

    def without_masked(self, request: AnyRequest) -> Json:
        """The fields of a request with the masks and ignored paths applied, and its ids intact."""
        fields = self._compared_fields(request)
        return self.masked(fields) if self._masks else fields

    def _compared_fields(self, request: AnyRequest) -> Json:
        value = request.body.value
        for path in self._ignore:
            if isinstance(value, dict | list):
                for parts in [match.location for match in path.finditer(value)]:
                    value = _without(value, parts)
        if not isinstance(value, dict):
            return {"": value}
        dialect = request.route.dialect
        fields = {
            name: inner for name, inner in value.items() if name not in dialect.volatile_fields
        }
        if len(fields) < len(value):
            for name in value.keys() - fields.keys():
                inner = obj(value, name)
                if kept := {key: inner[key] for key in dialect.significant_keys if key in inner}:
                    fields[name] = kept
        return fields

    def _texts(
        self, dialect: Dialect, name: str, items: list[Any], ids: list[tuple[bool, str]]
    ) -> tuple[str, ...]:
        known = self._known.setdefault((dialect.name, name), {})
        texts = []
        for item in items:
            entry = known.get(id(item))
            if entry is None:
                marks = _Marks()
                text = canonical(self._normalised(dialect, name, item, marks))
                entry = known[id(item)] = text, marks.ids, item
            texts.append(entry[0])
            ids += entry[1]
        return tuple(texts)

    def _normalised(self, dialect: Dialect, name: str, value: Any, marks: _Marks | None) -> Any:
        value = _plain_copy(value)
        if marks and name == dialect.history_field and isinstance(value, dict):
            dialect.normalise(value, marks)
        elif name in dialect.schema_fields:
            _sort_required(value)
        return self.masked(value) if self._masks else value

    def masked(self, value: Any) -> Any:
        """A copy of a JSON value in which each masked text is replaced."""
        if isinstance(value, str):
            for mask in self._masks:
                value = mask.sub(MASKED, value)
            return value
        if isinstance(value, dict):
            return {key: self.masked(inner) for key, inner in value.items()}
        return [self.masked(item) for item in value] if isinstance(value, list) else value


def _numbered_ids(ids: list[tuple[bool, str]]) -> tuple[str, ...]:
    """Replace each id with the position of the call that defines it.

    An id that no call in the request defines refers to state on the server, so it stays.
    """
    names: dict[str, str] = {}
    renamed = []
    for position, (defines, value) in enumerate(ids):
        if defines:
            names[value] = f"#{position}"
        renamed.append(names.get(value) or f"={value}")
    return tuple(renamed)
