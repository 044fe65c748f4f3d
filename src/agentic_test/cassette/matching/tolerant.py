"""The second chance for a request whose key no recording has.

Redaction depends on the release and on the environment, and a change in either is no change in the
request. So a recording also answers if it is equal once it has been redacted again, or if each
`[REDACTED]` in it stands for one token of the request.
"""

import fnmatch
import glob
import json
import re
from typing import Any
from urllib.parse import parse_qsl, unquote

from agentic_test.cassette.interactions import AnyRequest
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key
from agentic_test.cassette.redaction.credentials import REDACTED, is_plain_id
from agentic_test.cassette.redaction.redactor import Redactor

# These end a token. With quotes among them, a token cannot reach into the next field of JSON text.
_BETWEEN_TOKENS = re.compile(r"""([\s"'`\\,;&<>(){}])""")
_BETWEEN_SEGMENTS = re.compile(r"([\s/])")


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


def _value_fits(stored: Any, actual: Any) -> bool:
    if isinstance(stored, str):
        unset = stored == REDACTED and actual is None
        return unset or (isinstance(actual, str) and _text_fits(stored, actual))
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
    return stored == actual or (
        REDACTED in stored and _value_fits(json.loads(stored), json.loads(actual))
    )


def _query_fits(stored: str, actual: str, *, accept_older: bool) -> bool:
    if stored == actual:
        return True
    ours, theirs = (parse_qsl(query, keep_blank_values=True) for query in (stored, actual))
    ours = [pair for pair in ours if pair[1] != REDACTED or pair[0] in dict(theirs)]
    if accept_older:
        names = {name for name, _ in ours}
        theirs = [pair for pair in theirs if pair[0] in names or not is_plain_id(*pair)]
    return _value_fits(list(map(list, ours)), list(map(list, theirs)))


def fits(stored: Key, actual: Key, *, accept_older: bool) -> bool:
    """Whether a recording with the key `stored` may answer a request with the key `actual`.

    A recording may be older than the storing of request headers and of short `?key=` values. With
    `accept_older`, one that has none matches any.
    """
    if (stored.dialect, stored.kind, stored.model) != (actual.dialect, actual.kind, actual.model):
        return False
    theirs = dict(actual.fields)
    ours = {name: text for name, text in stored.fields if name in theirs or text != f'"{REDACTED}"'}
    any_headers = accept_older and not stored.headers
    return (
        (stored.ids, ours.keys()) == (actual.ids, theirs.keys())
        and _text_fits(unquote(stored.operation), unquote(actual.operation), _BETWEEN_SEGMENTS)
        and _query_fits(stored.query, actual.query, accept_older=accept_older)
        and (any_headers or _value_fits(dict(stored.headers), dict(actual.headers)))
        and all(_field_fits(ours[name], theirs[name]) for name in ours)
    )


class TolerantSearch:
    """Looks for an unused recording that differs from a request only by redaction."""

    def __init__(self, index: RecordingIndex, redactor: Redactor, *, accept_older: bool) -> None:
        self._index, self._redactor, self._accept_older = index, redactor, accept_older
        # Each recording's request as it would be stored now, with its key.
        self._current: dict[int, tuple[AnyRequest, Key]] = {}
        self._secrets_known = -1

    def _redact_recordings(self) -> None:
        index, redactor = self._index, self._redactor
        while self._secrets_known < len(redactor.secrets.spellings):
            self._secrets_known = len(redactor.secrets.spellings)
            for number, recording in index.unused().items():
                request = recording.request.redacted(redactor)
                same = request == recording.request
                self._current[number] = (
                    request,
                    index.keys[number] if same else index.matcher.key(request),
                )

    def take(self, request: AnyRequest) -> tuple[AnyRequest, int] | None:
        """Use the first recording that fits a request, which is given as it was sent.

        It returns the recording's own request, which cannot hold a secret that only the recording
        run knew of, and its number.
        """
        index = self._index
        self._redact_recordings()
        key = index.matcher.key(request.redacted(self._redactor))
        for number in index.unused():
            stored, current_key = self._current[number]
            keys = {index.keys[number], current_key}
            if any(fits(candidate, key, accept_older=self._accept_older) for candidate in keys):
                return stored, index.use(number)
        return None
