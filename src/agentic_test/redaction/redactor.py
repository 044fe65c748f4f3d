"""`Redactor`: redact the requests and responses of one cassette or trial."""

import marshal
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from msgspec.structs import replace

from agentic_test.dialects.base import Route
from agentic_test.dialects.failures import RETRY_HEADER
from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.providers import known_providers
from agentic_test.redaction import RedactFunction, credentials, key_forms, places
from agentic_test.redaction.protocol_fields import MCP_MESSAGE, TOP_LEVEL, USER_DATA, Position
from agentic_test.redaction.responses import redacted_body
from agentic_test.redaction.screening import MANY
from agentic_test.redaction.values import Secrets, ValueRedactor
from agentic_test.wire.bodies import EmptyBody, RequestBody
from agentic_test.wire.messages import Response

_SUSPECT_WORDS = tuple(word.encode() for word in (*credentials.SUSPECT_WORDS, "headers"))
# A provider's id in a path, such as resp_1a2b. A later request or a trace may depend on it.
_PROVIDER_ID = re.compile(r"[a-z]+[_-][A-Za-z0-9_-]+|v\d\w*")
_PATH_CHARACTERS = "/:@[]!$&'()*+,;=~"
_PERCENT_ENCODED = re.compile(r"[^\s/?&=<>;,\"]*%[^\s/?&=<>;,\"]*")
# Cookies, and the headers that describe one transfer and would change with each recording.
_VOLATILE = re.compile(
    r"set-cookie2?|connection|keep-alive|proxy-.*|(content|transfer)-encoding|content-length|trailer"
    r"|date|age|expires|server|via|alt-svc|nel|report-to|reporting-endpoints|server-timing"
    r"|cf-.*|x-amz-(cf-.*|id-2|apigw-id)|x-(cache.*|served-by|timer|runtime|envoy-.*|varnish)"
    r"|(.*-)?(request|correlation|trace)-?id|traceparent|tracestate|x-cloud-trace-context"
    r"|.*-(response|process|processing)-(time|ms)"
)

T = TypeVar("T")


def _is_earlier_answer(item: Any) -> bool:
    """Whether an item of a history repeats an answer, and so is redacted as that was."""
    return text(item, "role") in ("assistant", "model") or text(item, "type") == "function_call"


@lru_cache(maxsize=4)
def _marks_of_files(fields: frozenset[str]) -> list[bytes]:
    return [b";base64,", *(marshal.dumps(name, 2) for name in fields)]


def _may_hold_file(raw: bytes) -> bool:
    """Whether a marshalled value may have Base64, in which no search would find a secret."""
    marks = _marks_of_files(frozenset(known_providers().binary_fields))
    return any(map(raw.__contains__, marks))


class Redactor:
    """Removes credentials, and whatever `redact=` removes. It learns credentials as it goes."""

    def __init__(
        self, redact: RedactFunction | None = None, secrets: Secrets | None = None
    ) -> None:
        self.secrets = secrets or Secrets()
        self.redact = redact
        self._values = ValueRedactor(redact, self.secrets, answers=False)
        self._answers = ValueRedactor(redact, self.secrets, answers=True)
        # History repeats from call to call. Each distinct part is redacted once and then shared.
        self._parts: dict[tuple[str, Position], dict[bytes, Any]] = {}
        self._secret_bytes: list[bytes] = []
        self._count_removed = 0

    @property
    def unstable(self) -> bool:
        """Whether `redact` has changed its own output."""
        return self._values.unstable or self._answers.unstable

    def _until_stable(self, redact: Callable[[], T]) -> T:
        """Redact until no new credential turns up. One part may reveal a secret in another."""
        while True:
            known = self.secrets.version
            result = redact()
            if self.secrets.version == known:
                return result

    def text(self, text: str) -> str:
        """A redacted copy of a text."""
        return self._values.text(text)

    def data(self, value: Any) -> Any:
        """A redacted copy of a JSON value that is all user data, such as a tool's arguments."""
        return self._until_stable(lambda: self._values.value(value))

    def result(self, value: Any) -> Any:
        """A redacted copy of the JSON result of a call that is not HTTP."""
        return self._until_stable(lambda: self._answers.value(value))

    def mcp_message(self, value: Any, *, sent: bool) -> Any:
        """A redacted copy of what is `sent` to an MCP server, or of what comes back."""
        values = self._values if sent else self._answers
        return self._until_stable(lambda: values.value(value, MCP_MESSAGE))

    # URLs.

    def url(self, url: str, *, is_service_call: bool, unread: bool = False) -> str:
        """A URL without credentials, its query sorted.

        `redact=` applies only to a service call or an `unread` one: a dialect's URLs hold no user
        text.
        """
        base, _, query = url.partition("?")
        if "@" in base and (parts := urlsplit(base)).netloc:
            base = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if query:
            self.secrets.learn(credentials.in_query(query))
        if is_service_call:
            base = self._path(base)
        elif unread:
            segments = self.secrets.scrub(base).split("/")
            base = "/".join(s if _PROVIDER_ID.fullmatch(s) else self._path(s) for s in segments)
        base = self.secrets.scrub(base)
        pairs = [
            (self.secrets.scrub(name), self._parameter(name, value, is_service_call, unread))
            for name, value in parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
            if not credentials.is_credential_parameter(name)
            or (is_service_call and value and credentials.may_be_an_id(name))
        ]
        pairs.sort(key=lambda pair: pair[0])
        return f"{base}?{urlencode(pairs, errors='surrogateescape')}" if pairs else base

    def _path(self, path: str) -> str:
        """Redact a path as it is written, and then what its percent signs hide."""
        decoded = unquote(path, errors="surrogateescape")
        if decoded != path and (redacted := self.text(decoded)) != decoded:
            return quote(redacted, safe=_PATH_CHARACTERS, errors="surrogateescape")
        return self.text(path)

    def _parameter(self, name: str, value: str, is_service_call: bool, unread: bool) -> str:
        if credentials.is_plain_id(name, value):
            return self.text(value)
        if credentials.may_be_an_id(name):
            return credentials.REDACTED  # It shows that any value may stand here, even a short one.
        if is_service_call or (unread and not _PROVIDER_ID.fullmatch(value)):
            (value,) = self._values.value({name: value}).values()
        return self.secrets.scrub(value)

    # Requests.

    def request_body(self, body: RequestBody, *, is_service_call: bool) -> RequestBody:
        """A redacted copy of a request's body. In a service call, every field is user data."""
        if isinstance(body, EmptyBody):
            return body
        position = USER_DATA if is_service_call else TOP_LEVEL
        return replace(body, value=self._until_stable(lambda: self._body(body.value, position)))

    def _body(self, value: Any, position: Position) -> Any:
        if not isinstance(value, dict):
            return self._values.value(value, position)
        self._forget_parts_with_new_secrets()
        body: Json = {}
        for key, inner in value.items():
            name = self._values.key(key, value, body, user_text=position.is_user_data)
            if isinstance(inner, list):
                body[name] = self._shared_parts(key, inner, position, listed=True)
            elif inner is None or isinstance(inner, int | float):
                body[name] = self._values.value(inner, position)
            else:
                (body[name],) = self._shared_parts(key, [inner], position, listed=False)
        return body

    def _forget_parts_with_new_secrets(self) -> None:
        if self._count_removed != len(self.secrets.removed):
            self._count_removed = len(self.secrets.removed)
            for parts in self._parts.values():  # An earlier answer may have kept that password.
                for raw in [raw for raw in parts if b"pass" in raw.lower()]:
                    del parts[raw]
        new = self.secrets.spellings[len(self._secret_bytes) :]
        if len(new) > MANY:
            self._parts.clear()
        for secret in (value.encode(errors="surrogatepass") for value in new):
            self._secret_bytes.append(secret)
            for parts in self._parts.values():
                for raw in [raw for raw in parts if secret in raw or _may_hold_file(raw)]:
                    del parts[raw]

    def _shared_parts(
        self, key: str, items: list[Any], position: Position, *, listed: bool
    ) -> list[Any]:
        """Redact the value of a top-level field, or each of its items if it is `listed`."""
        parts = self._parts.setdefault((f"{key}[]" if listed else key, position), {})
        redacted = []
        for item in items:
            # True == 1, but their serialised forms differ. Version 2 has no back-references.
            raw = marshal.dumps(item, 2)
            if raw not in parts:
                if self.redact or self._may_hold_secret(key.encode(errors="replace") + raw):
                    values = self._values
                    if _is_earlier_answer(item) and not position.is_user_data:
                        values = self._answers
                    if listed:
                        ((item,),) = values.value({key: [item]}, position).values()
                    else:
                        (item,) = values.value({key: item}, position).values()
                parts[raw] = item
            redacted.append(parts[raw])
        return redacted

    def _may_hold_secret(self, raw: bytes) -> bool:
        return (
            len(self._secret_bytes) > MANY
            or _may_hold_file(raw)  # Early, so that a file skips the slower searches.
            or any(map(raw.__contains__, self._secret_bytes))
            or any(map(raw.lower().__contains__, _SUSPECT_WORDS))
            or b"\\u" in raw
            or key_forms.may_hold_key(raw.decode("latin-1"))
            or any(secret.isdigit() for secret in self._secret_bytes)
        )

    # Responses.

    def response(self, response: Response, route: Route, *, is_service_call: bool) -> Response:
        """A redacted copy of a response, with only the headers that a cassette stores."""

        def redact() -> Response:
            if is_service_call:
                stored = self._service_headers(response)
            else:
                stored = self._headers(response, route)
            body = redacted_body(response, route, self._answers, is_service_call)
            return Response(response.status, stored, body, response.cut)

        return self._until_stable(redact)

    def _headers(self, response: Response, route: Route) -> dict[str, str]:
        """The headers that a provider's SDK needs."""
        given, providers = response.headers, known_providers()
        plain = ["content-type", *providers.stored_headers, *route.dialect.stored_headers]
        urls = list(providers.stored_url_headers)
        if response.status == 409:  # SDKs retry this status, unless the header tells them not to.
            plain.append(RETRY_HEADER)
        elif 300 <= response.status < 400:
            urls.append("location")
        stored = {name: self.secrets.scrub(given[name]) for name in plain if name in given}
        return stored | {
            name: self.url(given[name], is_service_call=False) for name in urls if name in given
        }

    def _service_headers(self, response: Response) -> dict[str, str]:
        """The headers of a service that is not a provider. Its client may need any of them."""
        given, stored = response.headers, {}
        names = [name for name in given if not _VOLATILE.fullmatch(name)]
        if isinstance(response.body, EmptyBody) and given.get("content-length", "0") != "0":
            names.append("content-length")  # It answers HEAD.
        for name in sorted(names, key=lambda name: (name != "content-type", name)):
            value = given[name]
            may_hold_text = name in ("content-disposition", "content-location")
            if name.startswith("content-") and not may_hold_text:
                stored[name] = self.secrets.scrub(value)
            elif secret := credentials.in_field(name, value):
                self.secrets.learn([secret])
                stored[name] = self.secrets.scrub(value)
            elif places.place_of(name) == "header":
                (stored[name],) = self._answers.value({name: value}).values()
            elif re.match(r"\w+://[^/\s]*@", value):
                stored[name] = self.url(value, is_service_call=True)
            else:
                # It may hold URLs. They are redacted piece by piece, so that its syntax stays.
                value = self._answers.text(value)
                stored[name] = _PERCENT_ENCODED.sub(lambda found: self._path(found[0]), value)
        return stored
