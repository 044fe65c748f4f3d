"""Find the words in which two texts differ."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from agentic_test.text import shared_length

# The work of aligning two texts grows with the product of their lengths in words.
_MAX_WORK = 4_000_000


class Piece(NamedTuple):
    """A part of a text, and whether the other text lacks it."""

    text: str
    differs: bool


def highlighted(old: str, new: str) -> tuple[list[Piece], list[Piece]]:
    """Both texts in pieces. Past a size, all between the first and the last change is one piece."""
    was, now = (re.findall(r"\w+|\s+|.", text) for text in (old, new))
    start = shared_length(was, now)
    end = shared_length(was[start:][::-1], now[start:][::-1])
    head, tail = "".join(was[:start]), "".join(was[len(was) - end :])
    was, now = was[start : len(was) - end], now[start : len(now) - end]
    spans = [(True, 0, len(was), 0, len(now))]
    if len(was) * len(now) <= _MAX_WORK:
        opcodes = SequenceMatcher(None, was, now).get_opcodes()
        spans = [(tag != "equal", i1, i2, j1, j2) for tag, i1, i2, j1, j2 in opcodes]
    before, after = [Piece(head, False)], [Piece(head, False)]
    for differs, i1, i2, j1, j2 in spans:
        before.append(Piece("".join(was[i1:i2]), differs))
        after.append(Piece("".join(now[j1:j2]), differs))
    return (
        [piece for piece in (*before, Piece(tail, False)) if piece.text],
        [piece for piece in (*after, Piece(tail, False)) if piece.text],
    )
