"""Remove credentials, and whatever `redact=` removes, from texts and JSON values.

Everything that is stored or shown passes through `ValueRedactor.text`.
"""

import base64
import json
import marshal
import re
from collections.abc import Container, Hashable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.providers import known_providers
from agentic_test.errors import CassetteError
from agentic_test.redaction import RedactFunction, credentials, key_forms, places, screening
from agentic_test.redaction.credentials import MIN_LENGTH, REDACTED, looks_random
from agentic_test.redaction.protocol_fields import USER_DATA, Position, may_be_binary
from agentic_test.redaction.screening import MANY
from agentic_test.wire.encoded_files import DATA_URL, encoded_file, text_encodings
from agentic_test.wire.jsontext import NOT_JSON, parse
from agentic_test.wire.messages import Request

# Items are screened in large groups, and those of a suspect group again in small ones.
_LARGE_GROUP, _SMALL_GROUP = 512, 16
# A text of this length is searched only once, unless redaction changes it.
_LONG = 10_000


class Secrets:
    """The credentials seen so far, starting with those in the environment."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        # Each spelling, under its first characters. Longest first, since one may contain another.
        self._by_start: dict[str, list[str]] = {}
        # Every spelling, in the order in which they were learned. The list only grows.
        self.spellings: list[str] = []
        # What has been replaced so far. `cassette check` reports it. No password field keeps it.
        self.removed: set[str] = set()
        # Large values that have nothing to remove, each by its 64-bit hash and its length. Each is
        # redacted several times, and keeping the values themselves would double their memory.
        self.clean_marks: set[Hashable] = set()
        self.learn(credentials.in_environment())

    @property
    def version(self) -> int:
        """It grows whenever redacting the same value again may remove more."""
        return len(self.spellings) + len(self.removed)

    def mark_of(self, content: str | bytes) -> Hashable:
        """What stands for some content in `clean_marks`, until a new spelling is learned."""
        return hash(content), len(content), len(self.spellings), known_providers()

    def learn(self, values: Iterable[str]) -> None:
        """Add credentials. Values that are too short to be real are ignored."""
        for value in values:
            if len(value) >= MIN_LENGTH and value not in self._seen and "REDACTED" not in value:
                self._seen.add(value)
                for spelling in dict.fromkeys(_spellings(value)):
                    self.spellings.append(spelling)
                    same_start = self._by_start.setdefault(spelling[:MIN_LENGTH], [])
                    same_start[:] = sorted([*same_start, spelling], key=len, reverse=True)

    def learn_from(self, *requests: Request) -> None:
        """Add the credentials in requests' headers and URLs, and any new in the environment."""
        for request in requests:
            self.learn(credentials.in_request(request))
        self.learn(credentials.in_environment())

    def remove(self, value: str) -> str:
        """What to store in place of a value that is a credential as a whole."""
        if value != REDACTED:
            self.removed.add(value)
        return REDACTED

    def hide(self, text: str, found: list[places.Found]) -> str:
        """The text without the secrets that their place gave away. Long ones are also learned."""
        if not found:
            return text
        pieces, done = list[str](), 0
        for start, end, may_be_a_name in sorted(found):
            if start >= done:
                secret = text[start:end]
                if looks_random(secret) or not (may_be_a_name or secret.isalpha()):
                    self.learn([secret, unquote(secret)])
                pieces += text[done:start], self.remove(secret)
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def scrub(self, text: str) -> str:
        """The text without the known credentials, and without anything in the form of a key."""
        if len(text) >= MIN_LENGTH:
            self.learn(key for _, key in key_forms.keys_in(text))
        return self.scrub_known(text)

    def scrub_known(self, text: str) -> str:
        """The text with every known credential replaced."""
        if len(text) < MIN_LENGTH:
            return text
        if len(self.spellings) > MANY:
            return self._scrub_in_one_pass(text)
        for secret in sorted(filter(text.__contains__, self.spellings), key=len, reverse=True):
            if secret in text:
                text = text.replace(secret, self.remove(secret))
        return text

    def _scrub_in_one_pass(self, text: str) -> str:
        pieces, done, by_start = list[str](), 0, self._by_start
        starts = [n for n in range(len(text)) if text[n : n + MIN_LENGTH] in by_start]
        for start in starts:
            candidates = by_start[text[start : start + MIN_LENGTH]]
            if secret := next((s for s in candidates if text.startswith(s, start)), None):
                if start >= done:
                    pieces += text[done:start], self.remove(secret)
                done = max(done, start + len(secret))
        return "".join([*pieces, text[done:]])

    def are_in(self, data: bytes) -> bool:
        """Whether some bytes hold a known credential."""
        return any(secret.encode(errors="surrogatepass") in data for secret in self.spellings)

    def scrub_bytes(self, data: bytes) -> bytes:
        """The bytes with every known credential replaced."""
        return self.scrub(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _spellings(value: str) -> tuple[str, ...]:
    """The forms in which a credential can appear: plain, in a URL and in escaped JSON."""
    if value.isascii() and value.replace("-", "").replace("_", "").isalnum():
        return (value,)
    encoded = value.encode(errors="surrogatepass")
    in_urls = quote(encoded, safe=""), quote(encoded), quote_plus(encoded)
    return value, *in_urls, json.dumps(value)[1:-1], value.replace("/", "\\/")


_STRING = r'"(?:[^"\\]++|\\.)*+"'
# With these keys, a stored value says what type it has.
_TYPE_KEYS = ("$type", "$value", "$base64")
_NAMES = ("token", "key", "secret", "auth", "pass")
# Under these, a schema describes a field and does not hold its value.
_SCHEMA_FIELDS = ("properties", "$defs", "definitions")
_ESCAPED_PASSWORD = re.compile(r'ass(?:word|wd|phrase)":\s*"[^"\\]*+\\')
_ONLY_A_SCHEME = re.compile(rf"(?i:bearer|basic|token) {re.escape(REDACTED)}")
_DECIMALS = re.compile(r"(?<=\d)\.\d+(?=\s*[,\]}])")
_STRING_LITERAL = re.compile(_STRING)
# In JSON text: a text or a number, with its key if it has one.
_SCALAR = re.compile(
    rf"(?:({_STRING})(\s*:\s*))?({_STRING}|-?\d[\d.eE+-]*+|(?<=[\s:])(?=[\[{{tfn]))"
)


class ValueRedactor:
    """Redacts texts and JSON values, and learns credentials as it goes.

    Code goes on to use a replayed answer, so an answer loses only the passwords that look real or
    have been removed elsewhere. Set `answers` for those. Other values lose every password.
    """

    def __init__(self, redact: RedactFunction | None, secrets: Secrets, *, answers: bool) -> None:
        self.secrets, self._redact, self._answers = secrets, redact, answers
        self._places = places.Places(secrets.hide, sent=False)
        self._places_in_user_data = places.Places(secrets.hide, sent=not answers)
        # Set if `redact` changed its own output.
        self.unstable = False
        # Fields that are already redacted, each as the id of its object and its key.
        self.done: Container[tuple[int, str]] = ()

    def value(self, value: Any, position: Position = USER_DATA) -> Any:
        """A redacted copy of a JSON value at this position. It may share unchanged user data."""
        if isinstance(value, str):
            return value if position.field == "supportedVersions" else self.text(value)
        if isinstance(value, list):
            if self._is_worth_screening(value, position):
                return self._rows(value, _LARGE_GROUP)
            return [self.value(item, position) for item in value]
        if isinstance(value, dict):
            if self._is_worth_screening(value, position) and self._is_clean(value):
                return dict(value)
            return self._object(value, position)
        if position.is_user_data and type(value) in (int, float):
            return self._number(value)
        return value

    def _is_worth_screening(self, value: Json | list[Any], position: Position) -> bool:
        if len(value) < _SMALL_GROUP or self._redact:  # `redact=` must see every text.
            return False
        return position.is_user_data

    def _rows(self, rows: list[Any], size: int) -> list[Any]:
        """Redact a long list of user data. Only the groups that may hold a secret are walked."""
        redacted = []
        for start in range(0, len(rows), size):
            group = rows[start : start + size]
            if self._is_clean(group):
                redacted += group
            elif len(group) > _SMALL_GROUP:
                redacted += self._rows(group, _SMALL_GROUP)
            else:
                redacted += map(self.value, group)
        return redacted

    def _is_clean(self, data: Any) -> bool:
        """Whether a walk through some user data is sure to change nothing and to learn nothing."""
        secrets = self.secrets
        try:
            mark = secrets.mark_of(marshal.dumps(data, 2))
        except ValueError:  # It has a subclass, or contains itself.
            return False
        if mark not in secrets.clean_marks:
            if screening.data_may_hold_secret(data, secrets.spellings):
                return False
            secrets.clean_marks.add(mark)
        return True

    def _object(self, holder: Json, position: Position) -> Json:
        redacted: Json = {}
        for key, value in holder.items():
            user_text = position.is_user_data and key not in _TYPE_KEYS
            name = self.key(key, holder, redacted, user_text=user_text)
            redacted[name] = self._field(holder, key, value, position)
        return redacted

    def key(self, key: str, holder: Json, redacted: Json, *, user_text: bool) -> str:
        """The name that a key of `holder` gets in its copy `redacted`."""
        name = self.text(key) if user_text else self.secrets.scrub(key)
        while name != key and (name in redacted or name in holder):
            name += "'"  # Two keys may redact to the same text.
        return name

    def _field(self, holder: Json, key: str, value: Any, position: Position) -> Any:
        if position.is_user_data:
            value = self._places_in_user_data.field(key, value)
        elif position.field not in _SCHEMA_FIELDS and places.place_of(key):
            value = self._places.field(key, value)
        if isinstance(value, str):
            return self._text_field(holder, key, value, position)
        if not isinstance(value, dict | list):
            return self.value(value, position)
        if key != "tokens" and credentials.kind_of_field(key.removesuffix("s")):
            names = ("value", "key", "secret")
            items = [value.get(name) for name in names] if isinstance(value, dict) else value
            self.secrets.learn(v for v in items if isinstance(v, str) and looks_random(v))
        if not position.is_user_data:
            if isinstance(value, list) and may_be_binary(key):
                inside = position.of_field(holder, key)
                return [
                    self._text_field(holder, key, item, position)
                    if isinstance(item, str)
                    else self.value(item, inside)
                    for item in value
                ]
            is_server = holder.keys() & {"server_url", "url", "name"}
            if key == "headers" and isinstance(value, dict) and is_server:
                for name, text in value.items():
                    self.secrets.learn(credentials.in_header(name.lower(), str(text)))
                return dict.fromkeys(value, REDACTED)
        return self.value(value, position.of_field(holder, key))

    def _text_field(self, holder: Json, key: str, value: str, position: Position) -> str:
        if (id(holder), key) in self.done:
            return value
        if key == "$type":
            return self.secrets.scrub(value)
        if key == "$base64" or (key == "blob" and "uri" in holder):  # The latter is MCP's.
            with suppress(ValueError):
                data = self.secrets.scrub_bytes(base64.b64decode(value, validate=True))
                return base64.b64encode(data).decode()
        if kind := credentials.kind_of_field(key):
            self.secrets.learn(key_forms.keys_in_field(key, value))
            if secret := credentials.in_field(key, value):
                # A word such as "configuration" may stand for a password, and for much else.
                if kind != "password" or not secret.isalpha():
                    self.secrets.learn([secret])
                return self.secrets.remove(secret)
            if not self._answers and _ONLY_A_SCHEME.fullmatch(value):
                return REDACTED
            if kind == "credential" and not position.is_user_data:
                return REDACTED
            if kind == "password" and _is_passphrase(value):
                self.secrets.learn([value])
            if kind == "password" and value and (self._loses(value) or _is_passphrase(value)):
                return self.secrets.remove(value)
        if not position.is_protocol(holder, key, value):
            return self.text(value)
        if may_be_binary(key) and not self._answers:
            return self._file(value)
        return self.secrets.scrub(value)

    def _loses(self, password: str) -> bool:
        """Whether a password is removed whatever it looks like."""
        return not self._answers or password in self.secrets.removed

    def _file(self, text: str) -> str:
        """A file in Base64, with its content redacted. Its letters may spell a key by chance."""
        if not (file := encoded_file(text)):
            return self.secrets.scrub(text)
        if not file.prefix and len(text) <= key_forms.MAX_LENGTH:  # It may be a key.
            self.secrets.learn(key for _, key in key_forms.keys_in(text))
        data = self._content(file.data)
        return self.secrets.scrub_known(
            text if data == file.data else file._replace(data=data).text
        )

    def _content(self, data: bytes) -> bytes:
        """A text file is redacted as any text is. Another file loses only its credentials."""
        for encoding, errors in text_encodings(data):
            text = data.decode(encoding, errors)
            if (redacted := self.text(text)) != text:
                try:
                    data = redacted.encode(encoding, errors)
                except UnicodeEncodeError:  # `redact=` wrote a character that the encoding lacks.
                    data = redacted.encode(encoding, "replace")
        return self.secrets.scrub_bytes(data)

    def _number(self, number: float) -> float | str:
        """The number, or a text in its place if redaction changes it."""
        old = repr(number)
        new = self._apply_redact(self.secrets.scrub(old))
        # The many decimals of a score or a vector are no card number.
        whole, point, _ = old.partition(".")
        if new == old or (point and new.startswith(f"{whole}.")):
            return number
        return new

    def text(self, text: str) -> str:
        """A text without credentials and without what `redact=` removes."""
        if len(text) < _LONG or self._redact:
            return self._text(text)
        mark, clean = self.secrets.mark_of(text), self.secrets.clean_marks
        in_answers = mark, self.secrets.version
        # An answer loses nothing that another text would keep.
        if mark in clean or (self._answers and in_answers in clean):
            return text
        if (redacted := self._text(text)) == text:
            clean.add(in_answers if self._answers else mark)
        return redacted

    def _text(self, text: str) -> str:
        if ";base64," in text:
            if DATA_URL.fullmatch(text):
                return self._file(text)
            text = DATA_URL.sub(lambda found: self._file(found[0]), text)
        if len(text) >= MIN_LENGTH and screening.text_may_hold_secret(text, self.secrets.spellings):
            self.secrets.learn(credentials.in_text(text))
            if "\\" in text and _ESCAPED_PASSWORD.search(text):
                self._learn_from_json(text)
            text = self._without_placed_secrets(self.secrets.scrub(text))
            for start, end in reversed(list(credentials.passwords_in(text))):
                if self._loses(text[start:end]):
                    text = text[:start] + self.secrets.remove(text[start:end]) + text[end:]
        if not text or not (self._redact or "\\" in text):
            return text
        if is_json_document(text):
            # Escapes could hide text from the redactor, and a greedy one could eat the quotes.
            if not self._redact:
                return _STRING_LITERAL.sub(lambda found: self._literal(found[0]), text)
            text = _SCALAR.sub(self._redact_scalar, text)
            # If a pattern matches only among the decimals of a number, it would break the JSON.
            rounded = _DECIMALS.sub("", text)
            if rounded != text and self._apply_redact(rounded) == rounded:
                return text
        return self._apply_redact(text)

    def _without_placed_secrets(self, text: str) -> str:
        if found := places.in_text(text):
            return self.secrets.scrub_known(self.secrets.hide(text, found))
        return text

    def _literal(self, literal: str) -> str:
        if not (self._redact or "\\" in literal):
            return literal
        old = json.loads(literal)
        return _rewritten(literal, old, self.text(old))

    def _redact_scalar(self, found: re.Match[str]) -> str:
        key, colon, scalar = found.groups(default="")
        if scalar.startswith('"'):
            scalar = self._literal(scalar)
        elif scalar and (old := parse(scalar)) is not NOT_JSON:
            scalar = _rewritten(scalar, old, self._number(old))
        return (key and self._literal(key)) + colon + scalar

    def _learn_from_json(self, text: str) -> None:
        """Learn the credentials that a pattern cannot see: in lists, objects and escapes."""
        if is_json_document(text):
            ValueRedactor(None, self.secrets, answers=True).value(parse(text))

    def json_text(self, text: str) -> str:
        """JSON that is all user data, redacted in place, so that its spacing and escapes stay."""
        if any(map(text.lower().__contains__, _NAMES)):
            self._learn_from_json(text)

        def redact(found: re.Match[str]) -> str:
            key, colon, scalar = found.groups(default="")
            name = json.loads(key) if key else ""
            if scalar and (old := parse(scalar)) is not NOT_JSON:
                scalar = _rewritten(scalar, old, self._field({}, name, old, USER_DATA))
            return (key and _rewritten(key, name, self.text(name))) + colon + scalar

        return _SCALAR.sub(redact, self.secrets.hide(text, places.in_text(text)))

    def _apply_redact(self, text: str) -> str:
        if not self._redact:
            return text
        try:
            once = self._redact(text)
            if not isinstance(once, str):
                raise TypeError(f"it returned {type(once).__name__}, not str")
            if once != text and not self.unstable:
                self.unstable = self._redact(once) != once
        except Exception as error:
            raise CassetteError(
                f"redact= failed with {type(error).__name__}, so nothing was stored. "
                "It must turn any text into a text."
            ) from error
        return once


def _is_passphrase(value: str) -> bool:
    """Whether a text with spaces is a password, and not a message such as "is too short"."""
    return len(value) >= MIN_LENGTH and bool(re.search(r"[A-Za-z]\d|\d[A-Za-z]", value))


def is_json_document(text: str) -> bool:
    """Whether a text is a JSON object or list."""
    return text.lstrip().startswith(("{", "[")) and parse(text) is not NOT_JSON


def _rewritten(literal: str, old: Any, new: Any) -> str:
    """A JSON literal for `new`. It is the given one if the value has not changed."""
    return literal if new == old else json.dumps(new, ensure_ascii=literal.isascii())
