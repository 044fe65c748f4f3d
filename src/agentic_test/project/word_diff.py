"""Find the words that were removed from a text and added to it, quickly also in long texts."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, TypeVar

from agentic_test.text import shared_length

# A "gap" stands for unchanged text that is left out.
Kind = Literal["same", "removed", "added", "gap"]
Part = tuple[Kind, str]
# The positions of one word in the old and in the new text.
Pair = tuple[int, int]
_Text = TypeVar("_Text", str, list[str])

# A word or a single mark. In Chinese and Japanese, which have no spaces, each character counts.
_WORD = re.compile(r"([^\W\u2e80-\u9fff]+|\S)")
_SENTENCE_END = re.compile(r"\n|[.!?] ")
# The search for the fewest edits takes time with the square of their number.
_MOST_EDITS = 400
# The steps that all such searches in one pair of texts may take, besides a few for each word.
_STEPS = 500_000
_CONTEXT = 100


class _Aligner:
    """Pairs the words that two texts share. difflib is too slow for it, and marks too much."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        self._old, self._new = old, new
        self._steps_left = _STEPS + 10 * (len(old) + len(new))

    def pairs(self) -> list[Pair]:
        """The pairs in order. If a stretch has many edits, it is first split at its rare words."""
        found: list[Pair] = []
        stretches = [(range(len(self._old)), range(len(self._new)))]
        while stretches and self._steps_left > 0:
            left, right = stretches.pop()
            self._steps_left -= len(left) + len(right)
            # A word that only one side has is an edit, and needs no search.
            shared = {self._old[i] for i in left} & {self._new[j] for j in right}
            old_places = [i for i in left if self._old[i] in shared]
            new_places = [j for j in right if self._new[j] in shared]
            old, new = [self._old[i] for i in old_places], [self._new[j] for j in new_places]
            best = self._with_fewest_edits(old, new)
            pairs = [(old_places[i], new_places[j]) for i, j in best or _landmarks(old, new)]
            found += pairs
            if pairs and not best:
                i, j = left.start, right.start
                for next_i, next_j in [*pairs, (left.stop, right.stop)]:
                    if i < next_i and j < next_j:
                        stretches.append((range(i, next_i), range(j, next_j)))
                    i, j = next_i + 1, next_j + 1
        return sorted(found)

    def _with_fewest_edits(self, old: list[str], new: list[str]) -> list[Pair]:
        """Myers' algorithm. It gives no pairs if there are too many edits."""
        # For each diagonal: how far its best path gets, and its runs of pairs as a linked list.
        reach: dict[int, tuple[int, _Runs]] = {1: (0, None)}
        old_size, new_size = len(old), len(new)
        for edits in range(_MOST_EDITS + 1):
            for diagonal in range(-edits, edits + 1, 2):
                if diagonal == -edits or (
                    diagonal != edits and reach[diagonal - 1][0] < reach[diagonal + 1][0]
                ):
                    start, runs = reach[diagonal + 1]
                else:
                    start, runs = reach[diagonal - 1]
                    start += 1
                i = start
                while i < old_size and i - diagonal < new_size and old[i] == new[i - diagonal]:
                    i += 1
                if i > start:
                    runs = (range(start, i), diagonal, runs)
                if i >= old_size and i - diagonal >= new_size:
                    return sorted(_pairs_in(runs))
                reach[diagonal] = i, runs
                self._steps_left -= 1 + i - start
            if self._steps_left < 0:
                break
        return []


_Runs = tuple[range, int, "_Runs"] | None


def _pairs_in(runs: _Runs) -> Iterator[Pair]:
    while runs:
        places, diagonal, runs = runs
        yield from ((i, i - diagonal) for i in places)


def _landmarks(old: list[str], new: list[str]) -> list[Pair]:
    """The longest rising series of pairs of the rarest words that both have equally often."""
    in_old, in_new = Counter(old), Counter(new)
    balanced = {word: count for word, count in in_old.items() if in_new[word] == count}
    fewest = min(balanced.values(), default=0)
    places: dict[str, list[int]] = {word: [] for word in balanced if balanced[word] == fewest}
    for j in reversed(range(len(new))):
        if new[j] in places:
            places[new[j]].append(j)
    ends: list[int] = []
    series: list[_Runs] = [None]
    for i, word in enumerate(old):
        if word in places:
            j = places[word].pop()
            length = bisect_left(ends, j)
            ends[length : length + 1] = [j]
            series[length + 1 : length + 2] = [(range(i, i + 1), i - j, series[length])]
    return sorted(_pairs_in(series[-1]))


def _shared_ends(old: _Text, new: _Text) -> tuple[int, int]:
    start = shared_length(old, new)
    return start, shared_length(old[start:][::-1], new[start:][::-1])


def _stretches(old: str, new: str) -> Iterator[tuple[list[str], list[str]]]:
    """Both texts in step: each shared word, and the words and spaces between two of those."""
    was, now = _WORD.split(old), _WORD.split(new)  # Spaces and words take turns.
    old_words, new_words = was[1::2], now[1::2]
    start, end = _shared_ends(old_words, new_words)
    old_end, new_end = len(old_words) - end, len(new_words) - end
    middle = _Aligner(old_words[start:old_end], new_words[start:new_end]).pairs()
    pairs = [(n, n) for n in range(start)] + [(start + i, start + j) for i, j in middle]
    pairs += [(old_end + n, new_end + n) for n in range(end)]
    old_next = new_next = 0
    for i, j in pairs:
        yield was[old_next : 2 * i + 1], now[new_next : 2 * j + 1]
        yield [old_words[i]], [new_words[j]]
        old_next, new_next = 2 * i + 2, 2 * j + 2
    yield was[old_next:], now[new_next:]


def _move_to_sentences(parts: list[Part]) -> None:
    """Text that was only added or removed may fit several places. Prefer whole lines or sentences.

    The parts are unchanged, removed and added text in turn, of which any may be empty.
    """
    for number in range(0, len(parts) - 1, 3):
        before, removed, added, after = (text for _, text in parts[number : number + 4])
        if removed and added:
            continue
        edit, at = removed or added, len(before)
        back = shared_length(before[:-_CONTEXT:-1], edit[:-_CONTEXT:-1])
        forward = shared_length(after[:_CONTEXT], edit[:_CONTEXT])
        text = before + edit + after
        fitting = [
            (found[0] == "\n", -abs(found.end() - at), found.end())
            for found in _SENTENCE_END.finditer(text, max(at - back - 2, 0), at + forward)
            if found.end() >= at - back and text[found.end() + len(edit) - 1].isspace()
        ]
        if fitting:
            start = max(fitting)[-1]
            end, place = start + len(edit), number + 1 + bool(added)
            parts[number], parts[number + 3] = ("same", text[:start]), ("same", text[end:])
            parts[place] = parts[place][0], text[start:end]


def compared(old: str, new: str) -> list[Part]:
    """Both texts as one series of parts. Without the added ones it reads as the old text."""
    # Only whole words are cut from the ends here, to save the time of splitting them.
    start, end = _shared_ends(old, new)
    start = old.rfind(" ", 0, start) + 1
    end = len(old[len(old) - end :].partition(" ")[2])
    parts: list[Part] = []
    same = [old[:start]]
    for was, now in _stretches(old[start : len(old) - end], new[start : len(new) - end]):
        if was == now:
            same += was
            continue
        before, after = "".join(was), "".join(now)
        head = shared_length(was[0], now[0])
        tail = shared_length(
            before[head:][::-1][: len(was[-1])], after[head:][::-1][: len(now[-1])]
        )
        parts += [
            ("same", "".join(same) + before[:head]),
            ("removed", before[head : len(before) - tail]),
            ("added", after[head : len(after) - tail]),
        ]
        same = [before[len(before) - tail :]]
    parts.append(("same", "".join(same) + old[len(old) - end :]))
    _move_to_sentences(parts)
    return [part for part in parts if part[1]]


@lru_cache(maxsize=16)  # One edit of a prompt comes up in every test.
def shortened(old: str, new: str) -> tuple[Part, ...]:
    """The parts of `compared`, with a gap for unchanged text that is far from any edit."""
    parts = compared(old, new)
    short: list[Part] = []
    for number, (kind, text) in enumerate(parts):
        if kind != "same" or len(text) <= 3 * _CONTEXT:
            short.append((kind, text))
            continue
        if number > 0:
            short.append(("same", text[:_CONTEXT].rsplit(" ", 1)[0] or " "))
        short.append(("gap", ""))
        if number < len(parts) - 1:
            short.append(("same", text[-_CONTEXT:].split(" ", 1)[-1] or " "))
    return tuple(short)
