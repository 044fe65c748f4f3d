"""Find the secrets that their place gives away, however short they are.

The places are a URL's password, `auth`, cookies and credential headers. The same rules read JSON
values and the literals inside a text, since a tool's result is stored as both.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from agentic_test.redaction import credentials
from agentic_test.redaction.credentials import is_words, looks_random
from agentic_test.redaction.literals import Quoted, read_literal

Place = Literal["auth", "cookies", "headers", "metadata", "header"]

_AUTH = (
    r"(?:(?:http|basic|digest|bearer|token|proxy|api|db|server|client|smtp|sasl|ssh)_?)?"
    r"auth(?:entication)?"
)
# These match a name in which camelCase and hyphens have become underscores.
_PLACES: dict[Place, re.Pattern[str]] = {
    "auth": re.compile(_AUTH),
    "cookies": re.compile(r"(?:\w+_)?cookie(?:s|_?jar|_header)?"),
    "headers": re.compile(r"(?:\w+_)?headers?"),
    "metadata": re.compile(r"(?:\w+_)?metadata"),
}
_DESCRIBES_A_LOGIN = re.compile(
    r"(?:^|_)(?:user(?:name)?|login|principal|name|email|account|id|scheme|type|kind|method|mode"
    r"|mechanism|provider|realm|roles?|scopes?|permissions|tenant|region|service|host|ur[il])$"
)
_SECRET_OF_A_LOGIN = re.compile(
    r"(?:^|_)(?:pass(?:word|wd|phrase)?|pwd?|pin|token|secret|(?:api)?key|credentials?|bearer)$"
)
_SCHEME = re.compile(r"(?:bearer|basic|token|digest|bot|api-?key|negotiate|ntlm) +", re.I)
_NO_SECRET = re.compile(r"none|basic|bearer|digest|oauth[12]?|true|false|required|optional", re.I)
# Code, manuals and redacted texts have these in the place of a secret.
_TEMPLATE = re.compile(
    r"\$?\{.*\}|\$\(.*\)|\$[A-Z_][A-Z\d_]*|<.*>|\[[A-Za-z_ -]+\d*\]|%s|%\(\w+\)s|%\w+%|\W*|[xX]{3,}"
    r"|YOUR[A-Z_-]+"
)
_COOKIE = re.compile(r"""(?:^|;)\s*([^\s=;]+)=(?:\\?")?([^\s;"\\]+)""")
_COOKIE_ATTRIBUTE = re.compile(r"path|domain|expires|max.?age|same.?site|priority|version", re.I)

_URL_PASSWORD = re.compile(
    # A port is no password, and neither is an image's tag.
    r"""://(?:[^\s/:@"'\[?#]*+|\[REDACTED\]):(?!\\n|port/|[^\s/]*[}>]/)"""
    r"""(?!\d+(?:[/?#;,)\]'\\<>|]|[^\x00-\x7f]))"""
    r"""([^\s/"]{1,256}|[^\s@"'\\]{1,256})@(?!sha256:)"""
    r"""|://[\w.+-]++@[\w.-]++:(?!\d+[?#;,)\]])([^\s/"']{1,256})@"""
)
_PASSWORD_PARAMETER = re.compile(r"""[?&;](?i:password|passwd|pwd)=([^\s&;#"'\\<>(),`]++)(?!\()""")
# The end of a name that may be a place, up to its value.
_NAME_END = re.compile(
    r"""(?:auth(?:entication|orization)?|cookie(?:s|_?jar)?|headers?|metadata|-(?:api)?key|-token"""
    r"""|-secret|-password)(["']?[ \t]*[:=][ \t]*|["'], ?)"""
)
_NAME_START = re.compile(r"[\w-]*\Z")
_ESCAPE_BEFORE = re.compile(r"(?<=\\)[nrt]")
_HEADER_LINE = re.compile(
    r"""[^\s=;"'\\]+=[^\s;"'\\`]*(?:; ?[^\s=;"'\\]+=[^\s;"'\\`]*)*(?<!,)"""
    rf"""|(?i:{_SCHEME.pattern})?+[^\s"'\\`,;()]++(?!\()"""
)
_HEADER_NAME = re.compile(r"(?i:x(?:-[a-z]+)+|authorization|cookie)|[A-Z][a-z]+(?:-[A-Z][a-z]+)+")
_LINE_END = re.compile(r"""[ \t]*(?:[\r\n"'`\\]|$)""")
_LOWER_CASE = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


class Found(NamedTuple):
    """Where a secret is in its text. If it `may_be_a_name`, it says nothing about other places."""

    start: int
    end: int
    may_be_a_name: bool = False


# Returns what to put in the place of a text that holds these secrets.
Hide = Callable[[str, list[Found]], str]


@lru_cache(maxsize=4096)
def place_of(name: str) -> Place | None:
    """The kind of place that a field or an argument of this name is."""
    words = credentials.in_snake_case(name)
    for place, pattern in _PLACES.items():
        if pattern.fullmatch(words):
            return place
    is_header = "-" in name or words == "authorization"
    return "header" if is_header and credentials.is_credential_header(name) else None


def _is_secret(value: str) -> bool:
    return not _TEMPLATE.fullmatch(value)


def _is_plain(value: str) -> bool:
    """Whether a value reads as a name or a sentence."""
    return " " in value or is_words(value) or (value.isupper() and value.isalpha())


class Places:
    """Applies `hide` to the secrets in the value of one field.

    Set `sent` for what the code itself passes to a tool or a service. In an answer or in a text,
    "auth" may be a status and "cookies" may be food, so there a plain word needs a further sign.
    """

    def __init__(self, hide: Hide, *, sent: bool) -> None:
        self._hide, self._sent = hide, sent

    def field(self, name: str, value: Any) -> Any:
        """A copy of a field's value in which the secrets are hidden."""
        place = place_of(name)
        if self._sent and name in ("credentials", "creds"):
            place = "auth"
        if place == "auth":
            return self._login(value, is_secret=self._sent)
        if place == "cookies":
            return self._cookies(value)
        if place == "header":
            return self._header(name, value, certain=False)
        if place == "headers" or isinstance(_contents(value), list):
            return self._headers(value, certain=place is not None)
        return value

    def _whole(self, value: str, *, may_be_a_name: bool = False) -> str:
        """Hide a text, except for a scheme such as "Bearer" at its start."""
        start = scheme.end() if (scheme := _SCHEME.match(value)) else 0
        if not _is_secret(value[start:]):
            return value
        return self._hide(value, [Found(start, len(value), may_be_a_name)])

    def _login(self, value: Any, *, is_secret: bool, outermost: bool = True) -> Any:
        if _is_typed(value):
            return _inside(
                value, lambda inner: self._login(inner, is_secret=is_secret, outermost=outermost)
            )
        if isinstance(value, dict):
            return {key: self._login_field(key, inner) for key, inner in value.items()}
        if isinstance(value, list):
            if outermost and len(value) == 2 and not isinstance(_contents(value[0]), dict | list):
                return self._user_and_password(*value)
            return [self._login(item, is_secret=is_secret, outermost=False) for item in value]
        if not isinstance(value, str) or (outermost and _NO_SECRET.fullmatch(value)):
            return value
        if is_secret:
            return self._whole(value, may_be_a_name=_is_plain(value))
        if _has_scheme(value) or (outermost and _may_be_a_password(value)):
            return self._whole(value)
        return value

    def _user_and_password(self, user: Any, password: Any) -> list[Any]:
        if isinstance(user, str) and (password == "" or looks_random(user)):
            user = self._whole(user)  # Some services take a key as the user's name.
        if type(password) is int and self._sent:
            password = str(password)
        return [user, self._login(password, is_secret=True, outermost=False)]

    def _login_field(self, key: str, value: Any) -> Any:
        words = credentials.in_snake_case(key)
        if _SECRET_OF_A_LOGIN.search(words):
            return self._login(value, is_secret=_is_text(value) or self._sent, outermost=False)
        if _DESCRIBES_A_LOGIN.search(words):
            return value
        return self._login(value, is_secret=self._sent, outermost=words in ("basic", "digest"))

    def _cookies(self, value: Any) -> Any:
        if _is_typed(value):
            return _inside(value, self._cookies)
        if isinstance(value, str):
            found = [
                Found(*cookie.span(2), not credentials.is_session_cookie(cookie[1], cookie[2]))
                for cookie in _COOKIE.finditer(value)
                if _is_secret(cookie[2]) and not _COOKIE_ATTRIBUTE.fullmatch(cookie[1])
            ]
            if not found and "=" not in value and looks_random(value):
                return self._whole(value)
            return self._hide(value, found)
        if isinstance(value, list):
            return [_in_pair(item, self._cookie) or self._cookies(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "value" in value and value.keys() & {"domain", "path", "url"}:  # It is a browser's.
            return value | {"value": self._cookie("session", value["value"])}
        pair = _in_pair(value, self._cookie)
        return pair or {name: self._cookie(name, inner) for name, inner in value.items()}

    def _cookie(self, name: str, value: Any) -> Any:
        if _is_typed(value):
            return _inside(value, lambda inner: self._cookie(name, inner))
        if not isinstance(value, str):
            return self._cookies(value)
        is_session = credentials.is_session_cookie(name, value)
        if self._sent or (is_session and " " not in value):
            return self._whole(value, may_be_a_name=not is_session)
        return value

    def _headers(self, value: Any, *, certain: bool) -> Any:
        """A mapping or a list of pairs. Unless it is `certain` to hold headers, names must tell."""

        def header(name: str, inner: Any) -> Any:
            if certain or place_of(name) in ("header", "cookies"):
                return self._header(name, inner, certain=certain)
            return inner

        if _is_typed(value):
            return _inside(value, lambda inner: self._headers(inner, certain=certain))
        if isinstance(value, list):
            return [_in_pair(item, header) or item for item in value]
        if isinstance(value, dict):
            return {name: header(name, inner) for name, inner in value.items()}
        return value

    def _header(self, name: str, value: Any, *, certain: bool) -> Any:
        if place_of(name) == "cookies":
            return self._cookies(value)
        if not credentials.is_credential_header(name):
            return value
        if _is_typed(value):
            return _inside(value, lambda inner: self._header(name, inner, certain=certain))
        if isinstance(value, list):
            return [self._header(name, item, certain=certain) for item in value]
        if not isinstance(value, str):
            return value
        # "authorization" may be a payment's or a manager's.
        is_named = name.lower().startswith("x-") or name.lower().endswith("api-key")
        is_named = is_named or (name == "Authorization" and _may_be_a_password(value))
        if certain or _has_scheme(value) or (is_named and " " not in value):
            return self._whole(value)
        return value


def _has_scheme(value: str) -> bool:
    scheme = _SCHEME.match(value)
    return scheme is not None and " " not in value[scheme.end() :]


def _may_be_a_password(value: str) -> bool:
    """Whether a text is "user:password" or one odd word, and no name, version, path or sentence."""
    if re.fullmatch(r"[\w.@-]+:[^\s/]+", value):
        return True
    return not (_is_plain(value) or re.search(r"/|^[,\]}]|^[\^~v]?\d+\.|\.\w+$|^\d{1,3}$", value))


# A recorded result wraps what is not JSON, such as a tuple or a dataclass, with its type's name.


def _is_typed(value: Any) -> bool:
    return isinstance(value, dict) and "$type" in value and "$value" in value


def _contents(value: Any) -> Any:
    return value["$value"] if _is_typed(value) else value


def _is_text(value: Any) -> bool:
    return isinstance(_contents(value), str)


def _inside(typed: dict[str, Any], change: Callable[[Any], Any]) -> Any:
    """Change the contents of a typed value, unless it could then not be rebuilt."""
    contents = typed["$value"]
    if isinstance(contents, dict) and "fields" in contents:
        return typed | {"$value": contents | {"fields": change(contents["fields"])}}
    if isinstance(contents, dict) or typed["$type"] in ("bytes", "tuple", "pairs"):
        return typed | {"$value": change(contents)}
    return typed


def _in_pair(pair: Any, change: Callable[[str, Any], Any]) -> Any:
    """A name and its value, with the value changed. None if this is no such pair."""
    if _is_typed(pair):
        return _inside(pair, lambda inner: _in_pair(inner, change) or inner)
    if isinstance(pair, list) and len(pair) == 2 and _is_text(pair[0]):
        name = _contents(pair[0])
        return None if "=" in name else [pair[0], change(name, pair[1])]
    if isinstance(pair, dict) and "value" in pair and not pair.keys() & {"domain", "path", "url"}:
        name = pair.get("name", pair.get("key"))
        if isinstance(name, str):
            return pair | {"value": change(name, pair["value"])}
    return None


def may_have_telling_pair(lists: list[list[Any]], objects: list[dict[str, Any]]) -> bool:
    """Whether one of these may be a pair whose name gives its value away, as a header's does."""
    names = [one[0] for one in lists if len(one) == 2]
    names += [one.get("name", one.get("key")) for one in objects if "value" in one]
    texts = {name for name in names if isinstance(name, str)}
    texts.update(_contents(name) for name in names if isinstance(name, dict) and _is_text(name))
    return any(place_of(name) or credentials.is_credential_header(name) for name in texts)


def url_passwords(text: str) -> Iterator[Found]:
    """The passwords of the URLs and connection strings in a text."""
    patterns = [_URL_PASSWORD] * ("@" in text) + [_PASSWORD_PARAMETER] * ("=" in text)
    for pattern in patterns:
        for found in pattern.finditer(text):
            if _is_secret(found[group := found.lastindex or 1]):
                yield Found(*found.span(group))


def in_text(text: str) -> list[Found]:
    """The secrets in a text: in URLs, in header lines, and in literals of JSON or code."""
    secrets = list(url_passwords(text))

    def note(value: str, found: list[Found]) -> str:
        if isinstance(value, Quoted):
            at = value.start
            secrets.extend(Found(at + start, at + end, is_name) for start, end, is_name in found)
        return value

    places, lowered = Places(note, sent=False), text.lower()
    if len(lowered) != len(text):
        lowered = text.translate(_LOWER_CASE)
    for end in _NAME_END.finditer(lowered):
        before = _NAME_START.search(text, max(end.start() - 40, 0), end.start())
        start = before.start() if before else end.start()
        start += bool(_ESCAPE_BEFORE.match(text, start))
        name, between, at = text[start : end.start(1)], end[1], end.end()
        if (place := place_of(name)) is None:
            continue
        is_header = place == "header" or name.lower() in ("cookie", "set-cookie")
        if "," in between:  # It may be a pair, or only two items of a list.
            value = read_literal(text, at)
            is_pair = re.search(r"""[(\[]\s*b?["']$""", text[max(start - 20, 0) : start])
            if (
                is_header
                and is_pair
                and isinstance(value, str)
                and not _HEADER_NAME.fullmatch(value)
            ):
                places.field(name, value)
        elif (value := read_literal(text, at)) is not None:
            places.field(name, value)
        elif is_header and between.startswith(":") and (line := _HEADER_LINE.match(text, at)):
            ends_line = _LINE_END.match(text, line.end())
            if ends_line or not is_words(line[0].rpartition(" ")[2]):
                places.field(name, Quoted.at(line[0].rstrip("."), at))
    return secrets
