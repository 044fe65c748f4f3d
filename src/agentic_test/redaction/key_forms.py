"""Find the credentials that their form gives away, wherever they stand.

Redaction removes these and `cassette check` reports them, so the two cannot disagree.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

from agentic_test.dialects.providers import ProviderTable, known_providers
from agentic_test.redaction import credentials

# Longer Base64 is a file, and not a key.
MAX_LENGTH = 500

# From this length on, one search for each form is quicker than one search for all.
_LONG_TEXT = 300

# Providers list the patterns of their own keys.
_FORMS = {
    "an AWS access key": (r"(?:AKIA|ASIA)[A-Z0-9]{16}(?![\w+/])",),
    "an access token": (
        *(r"gh[pousr]_\w{30,}", r"github_pat_\w{30,}", r"hf_\w{30,}"),
        *(r"xox[abprs]-[\w-]{20,}", r"ya29\.[\w-]{20,}"),
    ),
    "a bearer token": (r"Bearer (?=[\w.~+/-]*\d)[\w.~+/-]{19,}[\w~+/-]=*",),
    "a JSON web token": (r"eyJ(?<![\w-]{11})[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*+",),
}
# A key does not start inside a word. An escape such as \n or %20 is not part of a word.
_START = r"(?:(?<![\w-])|(?<=\\[nrt])|(?<=%[23][\dA-F]))"
_PRIVATE_KEY = re.compile(
    r"PRIVATE KEY-----(?:\s|\\+[nr]|(?:Proc-Type|DEK-Info): [\w,-]+)*+"
    r"((?:[\w+/=\s]|\\+[nr])++(?=-----END)|(?:[A-Za-z\d+/=]{40,}+(?:\s|\\+[nr])*+)++)"
)
# Such as the model xai-grok-4-fast-reasoning, or the function hf_hub_download_with_retries.
_NAME = re.compile(r"(?:(?:[a-z]{1,14}+\d{0,2}+|\d{1,4}+[a-z]?+)(?:[_-]|$))++")
_BASE64 = re.compile(r"[A-Za-z\d+/]{64}")
_FIELD_WORDS = ("token", "key", "secret", "authorization")


def _quick(form: str) -> re.Pattern[str]:
    """A form without its lookaheads, so that a search takes linear time."""
    return re.compile(re.sub(r"\(\?[=!][^()]*\)", "", form), re.ASCII)


@lru_cache(maxsize=4)
def _each_start(providers: ProviderTable) -> list[re.Pattern[str]]:
    """The quick pattern of each form. Only a pattern with a fixed start skips through a text."""
    forms = (*(provider.key_pattern for provider in providers.all), *chain(*_FORMS.values()))
    return [_quick(form) for form in forms if form]


@lru_cache(maxsize=4)
def _patterns(provider_keys: str) -> tuple[re.Pattern[str], dict[str, re.Pattern[str]]]:
    """One quick pattern for the start of any form, and the exact pattern of each."""
    forms = {"an API key": provider_keys} | {kind: "|".join(_FORMS[kind]) for kind in _FORMS}
    exact = {kind: re.compile(f"{_START}(?:{form})", re.ASCII) for kind, form in forms.items()}
    return _quick("|".join(forms.values())), exact


def may_hold_key(text: str) -> bool:
    """A quick test that rules out most texts. It does not know private keys and named fields."""
    if len(text) >= _LONG_TEXT:
        return any(start.search(text) for start in _each_start(known_providers()))
    return bool(_patterns(known_providers().key_pattern.pattern)[0].search(text))


def keys_in(text: str) -> Iterator[tuple[str, str]]:
    """Each credential in a text, after the words for its kind."""
    for piece in credentials.pieces_of(text):
        yield from _keys_in_piece(piece)
    if "PRIVATE KEY" in text:
        bodies = _PRIVATE_KEY.findall(text)
        yield from (("a private key", b) for b in bodies if len(b) >= credentials.MIN_LENGTH)


def _keys_in_piece(text: str) -> Iterator[tuple[str, str]]:
    if may_hold_key(text):
        for kind, pattern in _patterns(known_providers().key_pattern.pattern)[1].items():
            for found in pattern.finditer(text):
                key, start = found[0].removeprefix("Bearer "), found.start()
                # Base64 can look like a key by chance.
                by_chance = key.isalnum() and _BASE64.fullmatch(text, max(start - 64, 0), start)
                if not (by_chance or _NAME.fullmatch(key)):
                    yield kind, key
    if any(map(text.lower().__contains__, _FIELD_WORDS)):
        yield from (("a credential field", key) for key in credentials.in_credential_fields(text))


def keys_in_field(name: str, value: str) -> list[str]:
    """The credential with which a field such as `api_key` begins, whatever follows it."""
    if credentials.kind_of_field(name) != "credential":
        return []
    return credentials.in_credential_fields(f'"{name}": "{value}"')
