"""Find the credentials in headers, URLs, fields, texts and the environment."""

import base64
import os
import re
import threading
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, starmap
from typing import Literal
from urllib.parse import parse_qsl, unquote

from agentic_test.dialects.providers import known_providers
from agentic_test.patching import copy_of_environment
from agentic_test.project.run import current_run
from agentic_test.wire.messages import Request

REDACTED = "[REDACTED]"
# A shorter value is a dummy such as "test", and scrubbing it would corrupt prompts.
MIN_LENGTH = 12

_FIELD_NAMES = (
    r"(?:proxy[_-]?)?authorization(?:[_-]?token)?"
    r"|(?:access|refresh|id|auth|api|bearer|session)[_-]?token"
    r"|(?:x[_-])?(?:goog[_-])?api[_-]?key|client[_-]?secret|(?:aws[_-]?)?secret[_-]?(?:access[_-]?)?key"
)
_FIELD = re.compile(_FIELD_NAMES, re.I)
# These match a name in which camelCase and hyphens have become underscores.
_PASSWORD = re.compile(r"(?:\w+_)?(?:password|passwd|passphrase)(?:_confirm\w*|\d)?")
_LIKELY_CREDENTIAL = re.compile(
    r"(?:\w+_)?(?:token|secret(?:_string|_value)?|jwt|credentials?|apikey|(?:client_)?assertion"
    r"|(?:api|access|app|application|secret|private|signing|license|subscription|auth)_key)"
)
_CURSOR = re.compile(
    r"(?:^|_)(?:page|paging|pagination|next|prev|previous|cursor|continuation|continue|sync|skip"
    r"|scroll|marker|starting|resume|resumption|delta|offset|change|idempotency|request)_"
    r"|^(?:client|eos|bos|pad|stop)_token$"
)
# A text that holds a credential has one of these in it. They are quicker to find than any pattern.
SUSPECT_WORDS = (
    *("token", "key", "secret", "auth", "pass", "eyj", "jwt", "credential", "assertion"),
    *("sig=", "signature", "sig%3d", "@", "cookie", "pwd=", "creds"),
)

_FIELD_IN_TEXT = re.compile(
    rf"""(?<![a-z])(?:{_FIELD_NAMES})(?:\\*["']\s*:\s*\\*["']|=)(?:(?:bearer|basic) )?"""
    rf"""((?=[\w.~+/=-]*\d)[\w.~+/=-]{{{MIN_LENGTH},}})(?![\w(])""",
    re.I,
)
# The end of any field's name, and its value: in JSON, code, YAML, XML, a header or a URL.
_PAIR_IN_TEXT = re.compile(
    r"(?i:token|secret|key|password|passwd|passphrase|jwt|credentials?|assertion|sig|signature"
    r"|keyid|authorization)"
    r"""(\\*["']?[ \t]*[:=>]\s*)"""
    r"""(?:\\*["'](?i:bearer |basic )?([^\s"'\\]++)(?=\\*["'])"""
    r"""|(?i:bearer |basic )?([^\s"'\\&,;<>(){}\[\]]++)(?![(\[]))"""
)
# No key, and no field with its value, reaches across one of these.
_BETWEEN_VALUES = re.compile(r', |",')
PIECE_LENGTH = 10_000
_ENCODED_URL = re.compile(r"%3F[\w.~%+-]++", re.I)
_NAME_BEFORE = re.compile(r"[\w-]*\Z")
_URL_PASSWORD = re.compile(r"://[^\s/:@\"']*+:([^\s/@\"']++)@")
_PASSWORD_IN_JSON = re.compile(
    r"""((?i:password|passwd|passphrase)(\\*["'])\s*:\s*\2)([^"'\\\n]+)(?=\2)"""
)

# A short value of one of these is more often an id, such as ?key=SHOP-1, than a credential.
_AMBIGUOUS_PARAMETER = re.compile(r"key|token|auth|sig", re.I)
_PARAMETER = re.compile(
    rf"{_FIELD_NAMES}|{_AMBIGUOUS_PARAMETER.pattern}|secret|password|signature|subscription-key"
    r"|awsaccesskeyid|x-(?:amz|goog)-(?:credential|signature|security-token)",
    re.I,
)
# These parameters of a signed URL change with every call.
_SIGNING_PARAMETER = re.compile(r"x-(?:amz|goog)-(?:date|expires|algorithm|signedheaders)", re.I)
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|passw|credential|cookie|jwt")
_NAMES_A_CREDENTIAL = re.compile(r"(?:^|_)(?:auth|authorization|session|jwt)$|_(?:key|token)$")
_DESCRIPTIVE_HEADER = re.compile(
    r"^(?:accept|content-|x-stainless-|amz-sdk-|x-amz-(?:date|content|target)|trace|sentry-|baggage)"
    r"|(?:^|-)(?:host|agent|connection|origin|referer|id|version|beta|model|title|date|client|name"
    r"|project|organization|region|deployment|encoding)$|idempotency|cache-key"
)
_MAY_HOLD_A_NAME = re.compile(
    r"(?:routing|partition|sort|shard|object|tenant)-?key$|auth-(?!key|token)"
)
_SESSION_COOKIE = re.compile(r"sess|sid|auth|token|secret|key|jwt", re.I)
_OBJECT_KEY = re.compile(r"[A-Z]+-\d+|[\w./-]+\.[a-z]{2,5}|[a-z]+(?:[_/][a-z]+)+")
_OPAQUE = re.compile(r"(?:Bearer )?(?=sk-|\S*\d)(?=\S*[A-Za-z])[\w.~+/=-]+")
_VARIABLE = re.compile(r"(?:^|_)(?:(?:API)?KEY|TOKEN|SECRET)$|PASSWORD", re.I)

FieldKind = Literal["credential", "password", "likely"]


def in_snake_case(name: str) -> str:
    """A name in lower case, with underscores between its words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()


@lru_cache(maxsize=4096)
def kind_of_field(name: str) -> FieldKind | None:
    """What the name of a field, a parameter or a header says about its value.

    A "likely" one, such as `token`, holds a credential only if its value looks random.
    """
    if _FIELD.fullmatch(name):
        return "credential"
    words = in_snake_case(name)
    if _PASSWORD.fullmatch(words):
        return "password"
    if _LIKELY_CREDENTIAL.fullmatch(words) and not _CURSOR.search(words):
        return "likely"
    return None


def in_field(name: str, value: str) -> str | None:
    """The credential in a field's value. Prose, such as "approved by Ann", is not one."""
    kind = kind_of_field(name)
    found = kind and re.fullmatch(rf"(?:(?i:bearer|basic|token) )?(\S{{{MIN_LENGTH},}})", value)
    if found and (kind != "likely" or looks_random(found[1])):
        return found[1]
    return None


def is_words(value: str) -> bool:
    """Whether a value is a name such as billing.refunds or Europe/Oslo, or an email address."""
    return bool(re.fullmatch(r"(?:[A-Z]?[a-z]{1,14}+[_./@-]?)+", value)) and not looks_random(value)


def is_session_cookie(name: str, value: str) -> bool:
    """Whether a cookie may be a credential, and is not a choice such as a language."""
    return bool(_SESSION_COOKIE.search(name)) or not is_words(value)


def is_credential_header(name: str) -> bool:
    """Whether a header's name alone says that it holds a credential."""
    if kind_of_field(name):
        return True
    lowered, words = name.lower(), in_snake_case(name)
    if _DESCRIPTIVE_HEADER.search(lowered) or _MAY_HOLD_A_NAME.search(lowered):
        return False
    return bool(_NAMES_A_CREDENTIAL.search(words)) and not _CURSOR.search(words)


def in_header(name: str, value: str) -> tuple[str, ...]:
    """The credentials in one header of a request. `name` must be in lower case."""
    if len(value) < MIN_LENGTH or _DESCRIPTIVE_HEADER.search(name):
        return ()
    if name == "cookie":
        cookies = (pair.strip().partition("=") for pair in value.split(";"))
        return tuple(v for n, _, v in cookies if is_session_cookie(n, v))
    if _MAY_HOLD_A_NAME.search(name) and not kind_of_field(name) and is_words(value):
        return ()
    if not (_CREDENTIAL_HEADER.search(name) or _OPAQUE.fullmatch(value)):
        return ()
    if known_providers().matches("parameter_header_pattern", name):
        return ()
    scheme, _, token = value.strip().rpartition(" ")
    if scheme.startswith("AWS4-"):
        return tuple(re.findall(r"Credential=([^/]+)", value))
    if scheme.lower() == "basic":
        try:
            user, _, password = base64.b64decode(token).decode().partition(":")
            return token, password, "" if is_words(user) else user
        except ValueError:
            return (token,)
    return (token,) if " " not in scheme else (value,)


def is_credential_parameter(name: str) -> bool:
    """Whether a query parameter holds a credential or is part of a URL's signature."""
    return bool(_PARAMETER.fullmatch(name) or _SIGNING_PARAMETER.fullmatch(name))


def may_be_an_id(name: str) -> bool:
    """Whether a query parameter of this name holds a credential in one API and an id in another."""
    return bool(_AMBIGUOUS_PARAMETER.fullmatch(name))


def is_plain_id(name: str, value: str) -> bool:
    """Whether a parameter is named like a credential, but is too short or too plain to be one."""
    if name == "key" and _OBJECT_KEY.fullmatch(value) and not looks_random(value):
        return not _CREDENTIAL_HEADER.search(value.lower()) or len(value) < MIN_LENGTH
    short = 0 < len(value) < MIN_LENGTH and value != REDACTED
    return short and may_be_an_id(name)


def in_query(query: str) -> Iterator[str]:
    """The credentials in the query of a URL."""
    for name, value in parse_qsl(query):
        if (_PARAMETER.fullmatch(name) or in_field(name, value)) and not is_plain_id(name, value):
            yield value


def in_request(request: Request) -> Iterator[str]:
    """The credentials in a request's headers and URL."""
    yield from chain.from_iterable(starmap(in_header, request.headers.items()))
    if "@" in request.parts.netloc:
        yield from map(unquote, (request.parts.username or "", request.parts.password or ""))
    if request.parts.query:
        yield from in_query(request.parts.query)


def pieces_of(text: str) -> Iterator[str]:
    """A long text in pieces, so that slow patterns need search only those with a sign of a key."""
    start = 0
    while cut := _BETWEEN_VALUES.search(text, start + PIECE_LENGTH):
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]


def in_credential_fields(text: str) -> list[str]:
    """The values of fields such as `api_key` inside text, such as a tool result that is JSON."""
    return _FIELD_IN_TEXT.findall(text)


def _in_pairs(text: str) -> Iterator[str]:
    for pair in _PAIR_IN_TEXT.finditer(text):
        between, quoted, bare = pair.groups(default="")
        before = _NAME_BEFORE.search(text, max(pair.start() - 40, 0), pair.start())
        start = before.start() if before else pair.start()
        name, value = text[start : pair.start(1)], quoted or bare.rstrip(".:*`")
        in_url = text[start - 1 : start] in ("?", "&", ";") or name.startswith("u0026")
        name = name.removeprefix("u0026")  # Some JSON encoders escape "&".
        if in_url and name.lower() == "key" and len(value) < 2 * MIN_LENGTH:
            continue  # It is more likely a parcel's or a ticket's number.
        if kind_of_field(name) or (in_url and _PARAMETER.fullmatch(name)):
            is_json = quoted and between.startswith(('"', "'", "\\"))
            if looks_random(unquote(value)) or (is_json and in_field(name, value)):
                yield from (value, unquote(value))


def in_text(text: str) -> Iterator[str]:
    """The credentials inside a text: in named fields and in URLs."""
    for piece in pieces_of(text):
        if any(map(piece.lower().__contains__, SUSPECT_WORDS)):
            yield from _in_pairs(piece)
            for query in _ENCODED_URL.findall(piece):  # A URL inside another one's query.
                yield from _in_pairs(unquote(query))
            yield from filter(looks_random, _URL_PASSWORD.findall(piece))


def passwords_in(text: str) -> Iterator[tuple[int, int]]:
    """Where the values of password fields are in a text that holds JSON or a Python dict."""
    if "ass" in text or "ASS" in text:
        yield from (found.span(3) for found in _PASSWORD_IN_JSON.finditer(text))


def in_key_variables() -> Iterator[str]:
    """The values of the variables that hold providers' keys."""
    return (os.environ.get(name, "") for name in known_providers().key_variables)


# The environment and the providers at the last search, and what it found.
_last_search: tuple[object, tuple[str, ...]] = None, ()
_children_lock = threading.Lock()


class _OfChildren:
    """The secrets in the variables of a run's child processes, which may outlive a cassette."""

    secrets: tuple[str, ...] = ()


def note_child(variables: Mapping[str, str]) -> None:
    """Treat the variables of a child process as our own, for the rest of the run."""
    known = current_run().part(_OfChildren)
    with _children_lock:
        known.secrets = tuple(dict.fromkeys((*known.secrets, *in_variables(variables))))


def in_environment() -> tuple[str, ...]:
    """The secrets in the variables of this process and of its children."""
    global _last_search
    # Each call asks, and comparing the encoded variables is many times quicker than reading them.
    variables, providers = getattr(os.environ, "_data", os.environ), known_providers()
    if (last := _last_search)[0] != (variables, providers):
        searched = dict(variables), providers
        last = _last_search = searched, tuple(in_variables(copy_of_environment()))
    return last[1] + current_run().part(_OfChildren).secrets


def in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    """The providers' keys, and the values of the variables that are named like a secret."""
    providers = known_providers()
    names = (*providers.key_variables, *providers.token_variables)
    yield from filter(None, map(variables.get, names))
    for name, value in variables.items():
        passwords = _URL_PASSWORD.findall(value)
        if _VARIABLE.search(name):
            value = value.strip()
            if looks_random(value) or "PRIVATE KEY-----" in value:
                yield value
            elif name.upper().endswith("PASSWORD") and not _NOT_A_SECRET.search(value):
                passwords.append(value)
        # A person may have chosen a password. One that is a name may also be the database's.
        yield from (one for one in passwords if not re.fullmatch(r"[a-z]+(?:[_-][a-z]+)?", one))


# Telling a value that looks generated, such as a key, from one that a person chose as a name.

_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_NOT_A_SECRET = re.compile(r"\s|^[~.]?/.*\.\w+$|^[~.]/|^\w+://[^@]*$|\.(json|pem|key|txt|p12)$")
_SIGNS = re.compile(
    r"""
    \d[A-Za-z]+\d | [A-Za-z]\d+[A-Za-z]+\d     # Letters and digits take turns.
    | [a-z]\d+[a-z] | [A-Z]\d+[A-Z](?![a-z]{2})
    | (?i:[b-df-hj-np-tv-xz]{7})                # No word has so many consonants in a row.
    | (?:[a-z][A-Z]+[a-z]{0,2}){3}              # The case changes faster than in camelCase.
    | \d{16}
    """,
    re.VERBOSE,
)
_HEX = re.compile(r"(?=.*\d)(?=.*[a-f])[\da-f]{12,}", re.I)
_VERSION_OR_YEAR = re.compile(r"[vV]\d\d?|(?<!\d)(?:19|20)\d\d(?!\d)|(?i:q[1-4]|i18n|b2[bc]|e2e)")
_WORD = re.compile(r"(?=.*[aeiouy])(?!.*[^aeiouy]{4})[A-Za-z][a-z]{2,}")
_LONG_RUN = 16


def _is_random_run(run: str) -> bool:
    if _HEX.fullmatch(run):
        return True
    if len(run) >= 2 * _LONG_RUN:
        return not (run.isalpha() and run.istitle())
    run = _VERSION_OR_YEAR.sub("", run)
    mixed = not (run.isalpha() or run.isdecimal())
    many_capitals = 4 * sum(map(str.isupper, run)) >= len(run) and not run.isupper()
    return bool(_SIGNS.search(run)) or (len(run) >= _LONG_RUN and (mixed or many_capitals))


def _changes_kind_often(value: str) -> bool:
    """Whether small letters, capitals and digits take turns more often than in any name."""
    if value.islower() or value.isupper() or not any(map(str.isupper, value)):
        return False
    pieces = re.findall(r"[A-Z]?[a-z]{3,}|[a-z]+|[A-Z]+|\d+", value)
    in_words = sum(len(piece) for piece in pieces if _WORD.fullmatch(piece))
    return 2 * in_words < len(value) and 3 * len(pieces) >= len(value)


def looks_random(value: str) -> bool:
    """Whether a value is long enough for a secret, and is no name, path or sentence."""
    if len(value) < MIN_LENGTH or _NOT_A_SECRET.search(value):
        return False
    if _changes_kind_often(value):
        return True
    # The groups of a UUID, and the pieces between a password's symbols, are short.
    runs = _RUN.findall(value) + _RUN.findall(re.sub(r"[^\w./:-]", "", value))
    return any(map(_is_random_run, runs))
