"""Remove credentials, and whatever `redact=` removes, from requests and responses."""

import json
import marshal
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

from msgspec.structs import replace

from agentic_test.cassette.options import RedactFunction
from agentic_test.cassette.redaction import credentials, streamed_text
from agentic_test.cassette.redaction.credentials import REDACTED, Secrets
from agentic_test.cassette.redaction.protocol_fields import (
    drop_token_lists,
    holds_user_data,
    is_binary,
    is_protocol,
    list_holds_user_data,
    may_be_binary,
)
from agentic_test.dialects.base import Dialect
from agentic_test.dialects.failures import RETRY_HEADER
from agentic_test.dialects.json_access import Json
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import UNREAD
from agentic_test.errors import CassetteError
from agentic_test.wire.bodies import (
    BytesBody,
    EmptyBody,
    JsonBody,
    RequestBody,
    ResponseBody,
    StreamBody,
)
from agentic_test.wire.jsontext import NOT_JSON, parse
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import is_done

_DATA_URL = re.compile(r"data:[\w.+/-]+;base64,[\w+/=-]*", re.ASCII)
_STRING_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*+"')
_SUSPECT_WORDS = tuple(word.encode() for word in (*credentials.FIELD_WORDS, "headers"))

T = TypeVar("T")


def _stored_headers(status: int, dialect: Dialect) -> tuple[list[str], list[str]]:
    """The response headers that a cassette stores: plain ones, and those that hold a URL."""
    providers = known_providers()
    plain = ["content-type", *providers.stored_headers, *dialect.stored_headers]
    urls = list(providers.stored_url_headers)
    if status == 409:  # SDKs retry this status, unless the header tells them not to.
        plain.append(RETRY_HEADER)
    elif 300 <= status < 400:
        urls.append("location")
    return plain, urls


class Redactor:
    """Redacts the traffic of one cassette or trial, and learns credentials as it goes."""

    def __init__(
        self, redact: RedactFunction | None = None, secrets: Secrets | None = None
    ) -> None:
        self.secrets = secrets or Secrets()
        self.redact = redact
        # Set if `redact` changed its own output: the text after one pass, and after two.
        self.unstable: tuple[str, str] | None = None
        # History repeats from call to call. Each distinct part is redacted once and then shared.
        self._parts: dict[tuple[str, bool], dict[bytes, Any]] = {}
        self._secrets_of_parts: tuple[str, ...] = ()
        self._secret_bytes: list[bytes] = []
        self._joined: set[tuple[int, str]] = set()

    def request_body(self, body: RequestBody, *, foreign: bool) -> RequestBody:
        """A redacted copy of a request's body. In a `foreign` one, every field is user data."""
        if isinstance(body, EmptyBody):
            return body
        return replace(body, value=self._until_stable(lambda: self._body(body.value, foreign)))

    def response(self, response: Response, dialect: Dialect, *, foreign: bool) -> Response:
        """A redacted copy of a response, with only the headers that a cassette stores."""
        given = response.headers
        plain, urls = _stored_headers(response.status, dialect)
        headers = {name: self.secrets.scrub(given[name]) for name in plain if name in given}
        headers |= {name: self.url(given[name], foreign=foreign) for name in urls if name in given}
        body = self._until_stable(lambda: self._response_body(response.body, dialect, foreign))
        return replace(response, headers=headers, body=body)

    def result(self, value: Any) -> Any:
        """A redacted copy of the JSON result of a call that is not HTTP."""
        body = JsonBody(value)
        return self._until_stable(lambda: self._response_body(body, UNREAD, foreign=True)).value

    def _until_stable(self, redact: Callable[[], T]) -> T:
        """Redact until no new credential turns up. One part may reveal a secret in another."""
        while True:
            known = self.secrets.spellings
            result = redact()
            if self.secrets.spellings is known:
                return result

    def data(self, value: Any) -> Any:
        """A redacted copy of a JSON value that is all user data, such as a tool's arguments."""
        return self._value(value, user_data=True)

    def url(self, url: str, *, foreign: bool) -> str:
        """A URL without credentials, its query sorted. `redact=` applies only to a foreign one."""
        base, _, query = url.partition("?")
        if "@" in base and (parts := urlsplit(base)).netloc:
            base = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        base = self.text(base) if foreign else self.secrets.scrub(base)
        if not query:
            return base
        pairs = [
            (self.secrets.scrub(name), self.text(value) if foreign else self.secrets.scrub(value))
            for name, value in parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
            if not credentials.is_credential_parameter(name)
        ]
        pairs.sort(key=lambda pair: pair[0])
        return f"{base}?{urlencode(pairs, errors='surrogateescape')}" if pairs else base

    def _body(self, value: Any, foreign: bool) -> Any:
        if not isinstance(value, dict):
            return self._value(value, foreign)
        self._forget_parts_with_new_secrets()
        body: Json = {}
        for key, inner in value.items():
            if isinstance(inner, list):
                body[key] = self._shared_parts(key, inner, foreign, listed=True)
            elif inner is None or isinstance(inner, int | float):
                body[key] = inner
            else:
                (body[key],) = self._shared_parts(key, [inner], foreign, listed=False)
        return body

    def _forget_parts_with_new_secrets(self) -> None:
        if self._secrets_of_parts is self.secrets.spellings:
            return
        self._secret_bytes = [s.encode(errors="surrogatepass") for s in self.secrets.spellings]
        new = set(self.secrets.spellings).difference(self._secrets_of_parts)
        self._secrets_of_parts = self.secrets.spellings
        for secret in (value.encode(errors="surrogatepass") for value in new):
            for parts in self._parts.values():
                for raw in [raw for raw in parts if secret in raw]:
                    del parts[raw]

    def _shared_parts(
        self, key: str, items: list[Any], foreign: bool, *, listed: bool
    ) -> list[Any]:
        """Redact the value of a top-level field, or each of its items if it is `listed`."""
        parts = self._parts.setdefault((f"{key}[]" if listed else key, foreign), {})
        redacted = []
        for item in items:
            # True == 1, but their serialised forms differ. Version 2 has no back-references.
            raw = marshal.dumps(item, 2)
            if raw not in parts:
                if self.redact or self._may_hold_secret(key.encode(errors="replace") + raw):
                    whole = self._object({key: [item] if listed else item}, foreign)
                    (item,) = next(iter(whole.values())) if listed else whole.values()
                parts[raw] = item
            redacted.append(parts[raw])
        return redacted

    def _may_hold_secret(self, raw: bytes) -> bool:
        return any(map(raw.__contains__, self._secret_bytes)) or any(
            map(raw.lower().__contains__, _SUSPECT_WORDS)
        )

    def _response_body(self, body: ResponseBody, dialect: Dialect, foreign: bool) -> ResponseBody:
        if isinstance(body, EmptyBody):
            return body
        if isinstance(body, BytesBody):
            data = body.data
            for secret in self.secrets.spellings:
                data = data.replace(secret.encode(errors="surrogatepass"), REDACTED.encode())
            return BytesBody(data)
        original = body.value
        value = marshal.loads(marshal.dumps(original, 2))  # A quick deep copy.
        if isinstance(body, StreamBody):
            with self._texts_joined(replace(body, events=value).payloads, dialect):
                value = [self._event(event, foreign) for event in value]
        else:
            # A JSON list from a provider is a stream that was sent in one piece.
            in_pieces = isinstance(value, list) and not foreign
            with self._texts_joined(JsonBody(value).payloads if in_pieces else [], dialect):
                value = self._value(value, foreign)
        if value != original:
            drop_token_lists(value)
        if isinstance(body, StreamBody):
            return replace(body, events=value)
        return replace(body, value=value)

    @contextmanager
    def _texts_joined(self, payloads: list[Json], dialect: Dialect) -> Iterator[None]:
        """Redact a stream's texts as a whole, in place. The block then skips their pieces."""
        texts = streamed_text.find_texts(payloads, dialect.delta_fields)
        for slots in texts:
            streamed_text.rewrite(slots, self.text)
        self._joined = {(id(holder), key) for slots in texts for holder, key in slots}
        try:
            yield
        finally:
            self._joined = set()

    def _event(self, event: Json, foreign: bool) -> Json:
        if is_done(event):
            return event
        fields = [key for key in ("data", "text", "raw") if key in event]
        return event | {key: self._value(event[key], foreign) for key in fields}

    def _value(self, value: Any, user_data: bool) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self._value(item, user_data) for item in value]
        return self._object(value, user_data) if isinstance(value, dict) else value

    def _object(self, holder: Json, user_data: bool) -> Json:
        redacted: Json = {}
        for key, value in holder.items():
            name = self.text(key) if user_data and key != "$model" else self.secrets.scrub(key)
            while name != key and (name in redacted or name in holder):
                name += "'"  # Two keys may redact to the same text.
            redacted[name] = self._field(holder, key, value, user_data)
        return redacted

    def _field(self, holder: Json, key: str, value: Any, user_data: bool) -> Any:
        if isinstance(value, str):
            if (id(holder), key) in self._joined:
                return value
            if key == "$model":
                return self.secrets.scrub(value)
            if credentials.FIELD.fullmatch(key):
                secret = credentials.in_field(value)
                self.secrets.learn([secret or ""])
                if secret or not user_data:
                    return REDACTED
            if not user_data and (is_protocol(holder, key) or is_binary(holder, key, value)):
                return self.secrets.scrub(value)
            return self.text(value)
        if isinstance(value, dict):
            if key == "headers" and not user_data and holder.keys() & {"server_url", "url", "name"}:
                self.secrets.learn(
                    secret
                    for name, text in value.items()
                    for secret in credentials.in_header(name.lower(), str(text))
                )
                return dict.fromkeys(value, REDACTED)
            return self._object(value, user_data or holds_user_data(holder, key))
        if isinstance(value, list) and may_be_binary(key) and not user_data:
            return [self._field(holder, key, item, False) for item in value]
        return self._value(value, user_data or list_holds_user_data(key))

    def text(self, text: str) -> str:
        """A text without credentials and without what `redact=` removes."""
        if len(text) >= credentials.MIN_LENGTH:
            self.secrets.learn(credentials.in_text(text))
            text = self.secrets.scrub(text)
        if self.redact is None or not text or _DATA_URL.fullmatch(text):
            return text
        if text.lstrip().startswith(("{", "[")) and parse(text) is not NOT_JSON:
            # Escapes could hide text from the redactor, and a greedy one could eat the quotes.
            text = _STRING_LITERAL.sub(self._redact_literal, text)
        return self._apply_redact(text)

    def _redact_literal(self, literal: re.Match[str]) -> str:
        old = json.loads(literal[0])
        new = self.text(old)
        return literal[0] if new == old else json.dumps(new, ensure_ascii=literal[0].isascii())

    def _apply_redact(self, text: str) -> str:
        assert self.redact
        try:
            once = self.redact(text)
            if not isinstance(once, str):
                raise TypeError(f"it returned {type(once).__name__}, not str")
            if once != text and not self.unstable and (twice := self.redact(once)) != once:
                self.unstable = once, twice
        except Exception as error:
            raise CassetteError(
                f"redact= failed with {type(error).__name__}, so nothing was stored. "
                "It must turn any text into a text."
            ) from error
        return once
