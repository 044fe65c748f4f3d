"""Quick tests that rule out secrets in a text, or in many rows of user data at once.

They decide only what need not be searched, so they must suspect all that `ValueRedactor` would
change or learn from. A property test compares the two.
"""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

from agentic_test.dialects.providers import known_providers
from agentic_test.redaction import credentials, key_forms, places
from agentic_test.redaction.credentials import MIN_LENGTH
from agentic_test.wire.json_values import levels_of

# With more spellings than this, as after a list of signed URLs, trying each in turn is too slow.
MANY = 200
# The ends of the names that give away the value after them: a stem, and what may follow it.
_NAMES = {
    "ass": "word|wd|phrase|ertion",
    "auth": "entication|orization|",
    "cookie": "s|_?jar|",
    "credential": "s|",
    "header": "s|",
    "jwt": "",
    "key": "id|",
    "metadata": "",
    "pwd": "",
    "secret": "",
    "sig": "nature|",
    "token": "",
}
_BEFORE_A_VALUE = r"""(?:\\*+["']?\s*+[:=>]|["'],)"""
# Each pattern has a fixed start, which is many times quicker to find than any of several.
_SIGNS = {
    **{stem: rf"(?:{rest}){_BEFORE_A_VALUE}" for stem, rest in _NAMES.items()},
    "://": r"(?:[^\s@:]|:(?!//))*+@",
    "%3f": "",
    ";base64,": "",
    "private key-": "",
}
# A pattern that ignores case takes these for ASCII letters.
_LOOK_ALIKES = {"\u017f": "s", "\u0131": "i", "i\u0307": "i"}
_DEEPEST = 30
# With one of these, a plugin's pattern may match a text by itself and not among others.
_HAS_ANCHORS = re.compile(r"[$^]|\\[AZz]|\(\?<?!")


def _has_a_sign(text: str, known: Sequence[str]) -> bool:
    if len(known) > MANY or any(map(text.__contains__, known)):
        return True
    lowered = text.lower()
    if not lowered.isascii():
        for letter, plain in _LOOK_ALIKES.items():
            lowered = lowered.replace(letter, plain)
    stems = filter(lowered.__contains__, _SIGNS)
    return any(re.search(stem + _SIGNS[stem], lowered) for stem in stems)


def text_may_hold_secret(text: str, known: Sequence[str]) -> bool:
    """Whether a text may have a secret: one of the `known` spellings, or a new one."""
    return _has_a_sign(text, known) or key_forms.may_hold_key(text)


def _is_telling_key(key: Any) -> bool:
    if not isinstance(key, str) or key in ("$base64", "blob", "creds"):
        return True
    # Under "metadata", only the name of a pair can tell.
    if places.place_of(key) not in (None, "metadata"):
        return True
    return any(map(credentials.kind_of_field, (key, key.removesuffix("s"))))


def data_may_hold_secret(value: Any, known: Sequence[str]) -> bool:
    """The same for a JSON value that is all user data."""
    keys, texts = set[str](), list[str]()
    for depth, level in enumerate(levels_of(value)):
        new_keys = set(chain.from_iterable(level.objects))
        if depth > _DEEPEST or any(map(_is_telling_key, new_keys - keys)):
            return True
        if places.may_have_telling_pair(level.lists, level.objects if "value" in new_keys else []):
            return True
        keys |= new_keys
        texts += level.texts
        texts += [repr(one) for one in level.others if type(one) in (int, float)]
    distinct = {text for text in chain(texts, keys) if len(text) >= MIN_LENGTH}
    joined = "\n".join(distinct)
    # In a text that is JSON, an escape may hide any of the signs.
    if "\\" in joined and any("\\" in one and one.lstrip()[0] in "{[" for one in distinct):
        return True
    if _HAS_ANCHORS.search(known_providers().key_pattern.pattern):
        return _has_a_sign(joined, known) or any(map(key_forms.may_hold_key, distinct))
    return text_may_hold_secret(joined, known)
