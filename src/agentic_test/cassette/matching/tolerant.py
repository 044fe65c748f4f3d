"""The second chance for a request whose key no recording has.

A recording also answers if it means the same in another spelling. And redaction depends on the
release and on the environment, so it answers if it is equal once it has been redacted again, or if
each `[REDACTED]` in it stands for one token of the request. An older recording of a tool or an MCP
server answers without what it lacks.

`StaleSearch` goes further, and allows for another prompt or model.
"""

import fnmatch
import glob
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from msgspec.structs import replace

from agentic_test.cassette.interactions import (
    Allowance,
    AnyRequest,
    HttpExchange,
    Interaction,
    Invocation,
    RecordedRequest,
    is_allowed,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher, with_rules_of
from agentic_test.cassette.matching.older import as_recorded_in
from agentic_test.dialects.json_access import text
from agentic_test.redaction.credentials import REDACTED, is_plain_id, may_be_an_id
from agentic_test.redaction.redactor import Redactor
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.encoded_files import EncodedFile, encoded_file

# These end a token. With quotes among them, a token cannot reach into the next field of JSON text.
_BETWEEN_TOKENS = re.compile(r"""([\s"'`\\,;&<>(){}])""")
_BETWEEN_SEGMENTS = re.compile(r"([\s/])")
# Base64 spells a text in one of three ways, depending on its position.
_REDACTED_IN_BASE64 = [EncodedFile(REDACTED.encode()[n : n + 6]).text for n in range(3)]


def _token_fits(stored: str, actual: str) -> bool:
    if REDACTED not in stored or stored.count(REDACTED) == actual.count(REDACTED):
        return stored == actual
    # Words that no space divides, and the further parts of a URL, are not one token.
    dividers = re.compile(r"[^\x00-\x7f]|[/?#]" if "/" in stored else r"[^\x00-\x7f]")
    if dividers.findall(stored) != dividers.findall(actual):
        return False
    return fnmatch.fnmatchcase(actual, "*".join(map(glob.escape, stored.split(REDACTED))))


def _text_fits(stored: str, actual: str, separators: re.Pattern[str] = _BETWEEN_TOKENS) -> bool:
    if stored == actual or REDACTED not in stored:
        return stored == actual
    ours, theirs = separators.split(stored), separators.split(actual)
    return len(ours) == len(theirs) and all(map(_token_fits, ours, theirs))


def may_be_redacted(stored: str) -> bool:
    """Whether a stored text may hold the placeholder, as it is or inside a file in Base64."""
    return REDACTED in stored or any(map(stored.__contains__, _REDACTED_IN_BASE64))


def needs_equal_fields(stored: Key) -> bool:
    """Whether only a request with exactly a recording's fields can fit it."""
    return not may_be_redacted(str(stored.fields))


def _file_fits(stored: str, actual: str) -> bool:
    """Whether two texts are files in Base64, whose contents differ only by redaction."""
    if not may_be_redacted(stored):
        return False
    ours, theirs = encoded_file(stored), encoded_file(actual)
    if not (ours and theirs and ours.prefix == theirs.prefix):
        return False
    return _text_fits(ours.data.decode("latin-1"), theirs.data.decode("latin-1"))


def _value_fits(stored: Any, actual: Any) -> bool:
    if isinstance(stored, str):
        if isinstance(actual, str):
            return _text_fits(stored, actual) or _file_fits(stored, actual)
        return stored == REDACTED and actual is None
    if type(stored) is not type(actual):
        return False
    if isinstance(stored, dict):  # A client may leave out a field whose variable is unset.
        present = {key for key in stored if key in actual or stored[key] != REDACTED}
        return present == actual.keys() and all(_value_fits(stored[k], actual[k]) for k in actual)
    if isinstance(stored, list):
        return len(stored) == len(actual) and all(map(_value_fits, stored, actual))
    return bool(stored == actual)


def _field_fits(stored: str | tuple[str, ...], actual: str | tuple[str, ...]) -> bool:
    if isinstance(stored, tuple) and isinstance(actual, tuple):
        return len(stored) == len(actual) and all(map(_field_fits, stored, actual))
    if isinstance(stored, tuple) or isinstance(actual, tuple):
        return False
    if stored == actual:
        return True
    return may_be_redacted(stored) and _value_fits(json.loads(stored), json.loads(actual))


def _query_fits(stored: str, actual: str, *, any_parameters: bool) -> bool:
    if stored == actual:
        return True
    ours, theirs = (parse_qsl(query, keep_blank_values=True) for query in (stored, actual))
    ours = [pair for pair in ours if pair[1] != REDACTED or pair[0] in dict(theirs)]

    def counts(name: str, value: str) -> bool:
        if name in dict(ours) or not may_be_an_id(name):
            return True
        return is_plain_id(name, value) and not any_parameters

    theirs = [pair for pair in theirs if counts(*pair)]
    return _value_fits(list(map(list, ours)), list(map(list, theirs)))


def fits(stored: Key, actual: Key, *, any_parameters: bool = False) -> bool:
    """Whether a recording with the key `stored` may answer a request with the key `actual`.

    With `any_parameters`, a recording without headers or a short `?key=` value matches any.
    """
    if (stored.dialect, stored.kind, stored.model) != (actual.dialect, actual.kind, actual.model):
        return False
    theirs = dict(actual.fields)
    ours = {name: text for name, text in stored.fields if name in theirs or text != f'"{REDACTED}"'}
    any_headers = any_parameters and not stored.headers
    return (
        (stored.ids, ours.keys()) == (actual.ids, theirs.keys())
        and stored.broken_rules == actual.broken_rules
        and _value_fits(list(map(list, stored.signed)), list(map(list, actual.signed)))
        and _text_fits(unquote(stored.operation), unquote(actual.operation), _BETWEEN_SEGMENTS)
        and _query_fits(stored.query, actual.query, any_parameters=any_parameters)
        and (any_headers or _value_fits(dict(stored.headers), dict(actual.headers)))
        and all(_field_fits(ours[name], theirs[name]) for name in ours)
    )


def _without_unenforced_rules(stored: Key, actual: Key, recording: Interaction) -> Key:
    """If the server accepted a request that broke a rule, one that keeps the rule is as good."""
    if isinstance(recording, HttpExchange) and recording.response.status < 400:
        still_broken = (rule for rule in stored.broken_rules if rule in actual.broken_rules)
        return stored._replace(broken_rules=tuple(still_broken))
    return stored


def _tokens(key: Key) -> set[str]:
    texts = (text if isinstance(text, str) else " ".join(text) for _, text in key.fields)
    return set(_BETWEEN_TOKENS.split(" ".join(texts)))


def _hidden_values(stored: Key, actual: Key) -> Iterator[str]:
    """What stands in a request where its recording has `[REDACTED]`."""
    ours = _tokens(stored)
    parts = [token.split(REDACTED) for token in ours if REDACTED in token]
    patterns = ["(.*)".join(map(re.escape, one)) for one in parts if len(one) <= 3]
    for token in _tokens(actual) - ours if patterns else ():
        for found in filter(None, (re.fullmatch(pattern, token) for pattern in patterns)):
            yield from found.groups()


class _Form(NamedTuple):
    """A recording's request as it would be stored now, and the keys that it may answer."""

    request: AnyRequest
    keys: set[Key]
    needs_equal_fields: bool


class TolerantSearch:
    """Looks for an unused recording that differs from a request only by spelling or redaction."""

    def __init__(self, index: RecordingIndex, redactor: Redactor, *, replay_only: bool) -> None:
        self._index, self._redactor, self._replay_only = index, redactor, replay_only
        # `_forms` hold for this version of the secrets.
        self._forms: dict[Interaction, _Form] = {}
        self._version = -1
        # The secrets in this run's requests that only the recording run knew of.
        self.hidden_values: set[str] = set()

    def _current_form(self, recording: Interaction) -> _Form:
        redactor, secrets, cache = self._redactor, self._redactor.secrets, self._index.cache
        if self._version != secrets.version:
            self._version, self._forms = secrets.version, {}
            if not redactor.redact:  # Another test that knows the same secrets gets the same forms.
                if cache.secrets != (known := (list(secrets.spellings), set(secrets.removed))):
                    cache.secrets, cache.forms = known, {}
                self._forms = cache.forms
        if form := self._forms.get(recording):
            return form
        request = recording.request.redacted(redactor)
        requests = [request] if request == recording.request else [recording.request, request]
        keys = set(map(self._index.matcher.key_of_meaning, requests))
        form = _Form(request, keys, all(map(needs_equal_fields, keys)))
        # If redacting it has revealed a secret, the next test must learn that secret too.
        if self._version == secrets.version:
            self._forms[recording] = form
        return form

    def take(
        self, request: AnyRequest, *, needs: Allowance | None = None
    ) -> tuple[AnyRequest, int] | None:
        """Use the first recording that fits a request, which is given as it was sent.

        It returns the recording's own request, which cannot hold a secret that only the recording
        run knew of, and its number. With `needs`, only recordings with that allowance count.
        """
        index, known, key = self._index, -1, None
        for number in range(index.first_unused, len(index.recordings)):
            recording = index.recordings[number]
            if not (index.is_free(number) and _may_fit(recording.request, request)):
                continue
            if needs and not is_allowed(recording, needs):
                continue
            # A run that may record asks again instead, and so stores the parameters.
            any_parameters = self._replay_only and is_allowed(recording, "any_parameters")
            stored, keys, needs_equal = self._current_form(recording)
            if key is None or known < self._redactor.secrets.version:
                key = index.matcher.key_of_meaning(request.redacted(self._redactor))
                known = self._redactor.secrets.version
            wanted = key
            if isinstance(stored, Invocation) and isinstance(request, Invocation):
                older = as_recorded_in(stored, request)
                if older is not request:
                    wanted = index.matcher.key_of_meaning(older.redacted(self._redactor))
            for candidate in keys:
                if needs_equal and candidate.fields != wanted.fields:
                    continue
                candidate = _without_unenforced_rules(candidate, wanted, recording)
                if fits(candidate, wanted, any_parameters=any_parameters):
                    # The replayed answer may be the only place that showed this to be a secret.
                    self.hidden_values.update(_hidden_values(candidate, wanted))
                    return stored, index.use(number)
        return None


def _may_fit(stored: AnyRequest, actual: AnyRequest) -> bool:
    """A quick test that rules out most recordings."""
    if isinstance(stored, Invocation) and isinstance(actual, Invocation):
        return stored.method == actual.method and (
            stored.name == actual.name or stored.method == "CALL"
        )
    return type(stored) is type(actual)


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
    key = matcher.without_ignored_paths().key(replace(request, body=JsonBody(fields)))
    return with_rules_of(request, key)._replace(model="")


class StaleSearch:
    """The recordings of a cassette, by what is left of their requests without prompt and model."""

    def __init__(self, index: RecordingIndex) -> None:
        self._index = index
        self._keys = [_loose_key(item.request, index.matcher) for item in index.recordings]

    def candidates(self, request: AnyRequest) -> list[int]:
        """The numbers of the unused recordings that may answer a redacted request."""
        key = _loose_key(request, self._index.matcher)
        return [n for n in self._index.unused() if key and self._keys[n] == key]
