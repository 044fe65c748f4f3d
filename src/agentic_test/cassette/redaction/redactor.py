"""Take credentials, and whatever `redact=` removes, out of requests and answers."""

import base64
import json
import marshal
import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from msgspec.structs import replace

from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.cassette.options import RedactFunction
from agentic_test.cassette.redaction import credentials, streamed_text
from agentic_test.cassette.redaction.credentials import REDACTED, Secrets
from agentic_test.cassette.redaction.protocol_fields import (
    BINARY_KEYS,
    USER_DATA,
    drop_token_lists,
    is_binary,
    is_protocol,
)
from agentic_test.dialects.json_access import Json
from agentic_test.errors import CassetteError
from agentic_test.wire.bodies import Body
from agentic_test.wire.jsontext import NOT_JSON, parse
from agentic_test.wire.messages import Response

_DATA_URL = re.compile(r"data:[\w.+/-]+;base64,[\w+/=-]*", re.ASCII)
_STRING_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*+"')
_SUSPECT_WORDS = tuple(word.encode() for word in (*credentials.FIELD_WORDS, "headers"))


class Redactor:
    def __init__(
        self, redact: RedactFunction | None = None, secrets: Secrets | None = None
    ) -> None:
        self.secrets = secrets or Secrets()
        self.redact = redact
        # An example of what the redactor made of its own output, if that was something new.
        self.unstable: tuple[str, str] | None = None
        # History repeats from call to call. Each distinct part is cleaned once and then shared.
        self._parts: dict[tuple[str, bool], dict[bytes, Any]] = {}
        self._parts_know: tuple[str, ...] = ()
        self._secret_bytes: list[bytes] = []
        self._joined: set[tuple[int, str]] = set()

    def request(self, question: RecordedRequest) -> RecordedRequest:
        body, known = question.body, None
        while known is not self.secrets.spellings:  # One part may reveal a secret in another.
            known = self.secrets.spellings
            value = self._body(body.value, question.foreign)
        url = self._url(question.url, question.foreign)
        return RecordedRequest(question.dialect, question.method, url, Body(body.kind, value))

    def response(self, response: Response, question: RecordedRequest) -> Response:
        names = ["content-type", *question.route.dialect.headers]
        addresses = ["x-goog-upload-url"]
        if response.status == 409:  # SDKs retry it, unless they are told not to.
            names.append("x-should-retry")
        elif 300 <= response.status < 400:
            addresses.append("location")
        given = response.headers
        headers = {name: self.secrets.scrub(given[name]) for name in names if name in given}
        headers |= {n: self._url(given[n], question.foreign) for n in addresses if n in given}
        body, known = response.body, None
        while known is not self.secrets.spellings:
            known = self.secrets.spellings
            body = self._answer(response.body, question)
        return replace(response, headers=headers, body=body)

    def data(self, value: Any) -> Any:
        """A JSON value of the user's, such as a tool's arguments."""
        return self._value(value, user_data=True)

    def _url(self, url: str, foreign: bool) -> str:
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
                body[key] = self._shared(key, inner, foreign, listed=True)
            elif inner is None or isinstance(inner, int | float):
                body[key] = inner
            else:
                (body[key],) = self._shared(key, [inner], foreign, listed=False)
        return body

    def _forget_parts_with_new_secrets(self) -> None:
        if self._parts_know is self.secrets.spellings:
            return
        self._secret_bytes = [s.encode(errors="surrogatepass") for s in self.secrets.spellings]
        new = set(self.secrets.spellings).difference(self._parts_know)
        self._parts_know = self.secrets.spellings
        for secret in (value.encode(errors="surrogatepass") for value in new):
            for parts in self._parts.values():
                for raw in [raw for raw in parts if secret in raw]:
                    del parts[raw]

    def _shared(self, key: str, items: list[Any], foreign: bool, *, listed: bool) -> list[Any]:
        parts = self._parts.setdefault((f"{key}[]" if listed else key, foreign), {})
        cleaned = []
        for item in items:
            # Unlike ==, these bytes tell true from 1. Version 2 has no back-references.
            raw = marshal.dumps(item, 2)
            if raw not in parts:
                if self.redact or self._suspect(key.encode(errors="replace") + raw):
                    whole = self._object({key: [item] if listed else item}, foreign)
                    (item,) = next(iter(whole.values())) if listed else whole.values()
                parts[raw] = item
            cleaned.append(parts[raw])
        return cleaned

    def _suspect(self, raw: bytes) -> bool:
        return any(map(raw.__contains__, self._secret_bytes)) or any(
            map(raw.lower().__contains__, _SUSPECT_WORDS)
        )

    def _answer(self, body: Body, question: RecordedRequest) -> Body:
        if body.kind == "base64":
            data = body.to_bytes()
            for secret in self.secrets.spellings:
                data = data.replace(secret.encode(errors="surrogatepass"), REDACTED.encode())
            return Body("base64", base64.b64encode(data).decode())
        if body.streamed:
            body = Body(body.kind, list(body.value))
        copy = Body(body.kind, marshal.loads(marshal.dumps(body.value, 2)))
        texts = []
        if body.streamed or (isinstance(body.value, list) and not question.foreign):
            texts = streamed_text.find_texts(copy.payloads, question.route.dialect.delta_fields)
        for slots in texts:
            streamed_text.rewrite(slots, self.text)
        self._joined = {(id(holder), key) for slots in texts for holder, key in slots}
        try:
            if body.streamed:
                value = [self._event(event, question.foreign) for event in copy.value]
            else:
                value = self._value(copy.value, question.foreign)
        finally:
            self._joined = set()
        if value != body.value:
            drop_token_lists(value)
        return Body(body.kind, value)

    def _event(self, event: Json, foreign: bool) -> Json:
        if event.get("text", "").strip() == "[DONE]":
            return event
        said = {k: self._value(event[k], foreign) for k in ("data", "text", "raw") if k in event}
        return event | said

    def _value(self, value: Any, user_data: bool) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self._value(item, user_data) for item in value]
        return self._object(value, user_data) if isinstance(value, dict) else value

    def _object(self, holder: Json, user_data: bool) -> Json:
        cleaned: Json = {}
        for key, value in holder.items():
            name = self.text(key) if user_data and key != "$model" else self.secrets.scrub(key)
            while name != key and (name in cleaned or name in holder):
                name += "'"  # Two keys may redact to the same text.
            cleaned[name] = self._field(holder, key, value, user_data)
        return cleaned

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
            # Gemini gives a tool's result as `response`, beside its name.
            result = key == "response" and "name" in holder
            return self._object(value, user_data or result or key in USER_DATA)
        if isinstance(value, list) and key in BINARY_KEYS and not user_data:
            return [self._field(holder, key, item, False) for item in value]
        return self._value(value, user_data or key == "documents")

    def text(self, text: str) -> str:
        if len(text) >= credentials.MIN_LENGTH:
            self.secrets.learn(credentials.in_text(text))
            text = self.secrets.scrub(text)
        if self.redact is None or not text or _DATA_URL.fullmatch(text):
            return text
        if text.lstrip().startswith(("{", "[")) and parse(text) is not NOT_JSON:
            # Escapes could hide text from the redactor, and a greedy one could eat the quotes.
            text = _STRING_LITERAL.sub(self._redact_literal, text)
        return self._redacted(text)

    def _redact_literal(self, literal: re.Match[str]) -> str:
        old = json.loads(literal[0])
        new = self.text(old)
        return literal[0] if new == old else json.dumps(new, ensure_ascii=literal[0].isascii())

    def _redacted(self, text: str) -> str:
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
