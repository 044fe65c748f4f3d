"""Pair up the items of two lists, so that one insertion is reported as one difference."""

import string
from collections.abc import Iterator
from difflib import SequenceMatcher

# An index in the old list and one in the new. An added or removed item has None on one side.
IndexPair = tuple[int | None, int | None]

_PUNCTUATION = string.punctuation.replace("_", "").encode()
_PUNCTUATION_TO_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))
# How many inserted items in a row are looked past, to find an item's best partner.
_LOOKAHEAD = 8


def _words(text: str) -> set[bytes]:
    return set(text.encode(errors="replace").translate(_PUNCTUATION_TO_SPACES).split())


def likeness(one: str, other: str) -> float:
    """From 0 to 1: the share of common words. A common start and end break ties."""
    words, other_words = _words(one), _words(other)
    shared = len(words & other_words) / (len(words | other_words) or 1)
    ends = sum(one[:size] == other[:size] for size in (16, 32, 64, 128, 512))
    ends += sum(one[-size:] == other[-size:] for size in (4, 8, 16, 32, 64))
    return 0.99 * shared + 0.001 * ends


def _pair_by_likeness(old: list[str], new: list[str]) -> Iterator[IndexPair]:
    """Pair the items of two lists with no item in common. The least alike are left over."""
    if len(old) > len(new):
        yield from ((i, j) for j, i in _pair_by_likeness(new, old))
        return
    start = 0
    for index, text in enumerate(old):
        spare = (len(new) - start) - (len(old) - index)
        candidates = range(start, start + min(spare, _LOOKAHEAD) + 1)
        best = max(candidates, key=lambda j: likeness(text, new[j])) if spare else start
        yield from ((None, skipped) for skipped in range(start, best))
        yield index, best
        start = best + 1
    yield from ((None, rest) for rest in range(start, len(new)))


def align(old: list[str], new: list[str]) -> Iterator[IndexPair]:
    """The pairs of items that differ, and the items without a partner. Each item is a text."""
    # SequenceMatcher is slow on long lists, and most of a conversation is usually unchanged.
    head = 0
    while head < min(len(old), len(new)) and old[head] == new[head]:
        head += 1
    old, new = old[head:], new[head:]
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    for tag, i1, i2, j1, j2 in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            for i, j in _pair_by_likeness(old[i1:i2], new[j1:j2]):
                yield None if i is None else head + i1 + i, None if j is None else head + j1 + j
