"""Tell a value that looks generated, such as a key, from one that a person chose as a name."""

import re

# A shorter value is a dummy such as "test", and scrubbing it would corrupt prompts.
MIN_LENGTH = 12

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
