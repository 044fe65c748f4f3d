"""Find the credentials in a request, and remove them from any text."""

import base64
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, starmap
from urllib.parse import parse_qsl, quote, unquote

from agentic_test.dialects.providers import known_providers
from agentic_test.wire.messages import Request

REDACTED = "[REDACTED]"
# A shorter value is a dummy such as "test", and scrubbing it would corrupt prompts.
MIN_LENGTH = 12

_FIELD_NAMES = (
    r"(?:proxy[_-]?)?authorization(?:[_-]?token)?"
    r"|(?:access|refresh|id|auth|api|bearer|session)[_-]?token"
    r"|(?:x[_-])?(?:goog[_-])?api[_-]?key|client[_-]?secret|(?:aws[_-]?)?secret[_-]?(?:access[_-]?)?key"
)
FIELD = re.compile(_FIELD_NAMES, re.I)
# Each field name has one of these in it. Looking for them is much quicker than the pattern.
FIELD_WORDS = ("token", "key", "secret", "authorization")
_FIELD_IN_TEXT = re.compile(
    rf"""(?<![a-z])(?:{_FIELD_NAMES})(?:\\*["']\s*:\s*\\*["']|=)(?:(?:bearer|basic) )?"""
    rf"""((?=[\w.~+/=-]*\d)[\w.~+/=-]{{{MIN_LENGTH},}})(?![\w(])""",
    re.I,
)
_PARAMETER = re.compile(
    rf"{_FIELD_NAMES}|key|token|auth|secret|password|sig|signature|subscription-key"
    r"|awsaccesskeyid|x-(?:amz|goog)-(?:credential|signature|security-token)",
    re.I,
)
# These parameters of a signed URL change with every call.
_SIGNING_PARAMETER = re.compile(r"x-(?:amz|goog)-(?:date|expires|algorithm|signedheaders)", re.I)
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|passw|credential|cookie|jwt")
_DESCRIPTIVE_HEADER = re.compile(
    r"^(?:accept|content-|x-stainless-|amz-sdk-|x-amz-(?:date|content|target)|trace|sentry-|baggage)"
    r"|(?:^|-)(?:host|agent|connection|origin|referer|id|version|beta|model|title|date|client|name"
    r"|project|organization|region|deployment|encoding)$|idempotency|cache-key"
)
_OPAQUE = re.compile(r"(?:Bearer )?(?=sk-|\S*\d)(?=\S*[A-Za-z])[\w.~+/=-]+")


def in_header(name: str, value: str) -> tuple[str, ...]:
    """The credentials in one header. `name` must be in lower case."""
    if len(value) < MIN_LENGTH or _DESCRIPTIVE_HEADER.search(name):
        return ()
    if name == "cookie":
        return tuple(pair.partition("=")[2].strip() for pair in value.split(";"))
    if not (_CREDENTIAL_HEADER.search(name) or _OPAQUE.fullmatch(value)):
        return ()
    scheme, _, token = value.strip().rpartition(" ")
    if scheme.startswith("AWS4-"):
        return tuple(re.findall(r"Credential=([^/]+)", value))
    if scheme.lower() == "basic":
        try:
            return token, *base64.b64decode(token).decode().split(":", 1)
        except ValueError:
            return (token,)
    return (token,) if " " not in scheme else (value,)


def is_credential_parameter(name: str) -> bool:
    """Whether a query parameter holds a credential or is part of a URL's signature."""
    return bool(_PARAMETER.fullmatch(name) or _SIGNING_PARAMETER.fullmatch(name))


def in_request(request: Request) -> Iterator[str]:
    """The credentials in a request's headers and URL."""
    yield from chain.from_iterable(starmap(in_header, request.headers.items()))
    if "@" in request.parts.netloc:
        yield from map(unquote, (request.parts.username or "", request.parts.password or ""))
    if request.parts.query:
        yield from (v for name, v in parse_qsl(request.parts.query) if _PARAMETER.fullmatch(name))


def in_field(value: str) -> str | None:
    """The credential in the value of a FIELD. Prose, such as "approved by Ann", is not one."""
    found = re.fullmatch(rf"(?:(?i:bearer|basic|token) )?(\S{{{MIN_LENGTH},}})", value)
    return found[1] if found else None


def in_text(text: str) -> list[str]:
    """The values of credential fields inside text, such as a tool result that is JSON."""
    lowered = text.lower()
    return _FIELD_IN_TEXT.findall(text) if any(word in lowered for word in FIELD_WORDS) else []


class Secrets:
    """The credentials seen so far, starting with the providers' keys in the environment."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        # Longest first, since one credential may contain another.
        self.spellings: tuple[str, ...] = ()
        self.learn(os.environ.get(name, "") for name in known_providers().key_variables)

    def learn(self, values: Iterable[str]) -> None:
        """Add credentials. Values that are too short to be real are ignored."""
        new = {v for v in values if len(v) >= MIN_LENGTH and v not in self._seen}
        if new := {value for value in new if REDACTED not in value}:
            self._seen |= new
            spelled = {s for value in new for s in _spellings(value)}.union(self.spellings)
            self.spellings = tuple(sorted(spelled, key=lambda text: (-len(text), text)))

    def learn_from(self, request: Request) -> None:
        """Add the credentials in a request's headers and URL."""
        self.learn(in_request(request))

    def scrub(self, text: str) -> str:
        """The text with every known credential replaced."""
        if len(text) >= MIN_LENGTH:
            for secret in self.spellings:
                if secret in text:
                    text = text.replace(secret, REDACTED)
        return text


def _spellings(value: str) -> tuple[str, ...]:
    """The forms in which a credential can appear: plain, in a URL and in escaped JSON."""
    if value.replace("-", "").replace("_", "").isalnum():
        return (value,)
    return value, quote(value, safe="", errors="surrogatepass"), value.replace("/", "\\/")
