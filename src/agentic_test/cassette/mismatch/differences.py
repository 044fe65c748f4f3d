"""Where two JSON values differ. Lists are aligned first, so one insertion reads as one."""

import json
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal

from agentic_test.cassette.matching.keys import canonical

Steps = tuple[str | int, ...]

_PUNCTUATION = string.punctuation.replace("_", "").encode()
_AS_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))


@dataclass(frozen=True, slots=True)
class Change:
    """The way to a difference on each side: an insertion shifts the items after it."""

    kind: Literal["changed", "added", "removed"]
    old: Steps
    new: Steps

    @property
    def steps(self) -> Steps:
        return self.old if self.kind == "removed" and isinstance(self.old[-1], int) else self.new


def json_path(steps: Steps) -> str:
    def written(step: str | int) -> str:
        if isinstance(step, str) and step.isascii() and step.isidentifier():
            return f".{step}"
        return f"[{json.dumps(step, ensure_ascii=False)}]"

    return "$" + "".join(map(written, steps))


def _words(text: str) -> set[bytes]:
    return set(text.encode(errors="replace").translate(_AS_SPACES).split())


def likeness(one: str, other: str) -> float:
    """From 0 to 1: shared words, with a shared beginning and end to settle ties."""
    words, other_words = _words(one), _words(other)
    shared = len(words & other_words) / (len(words | other_words) or 1)
    ends = sum(one[:size] == other[:size] for size in (16, 32, 64, 128, 512))
    ends += sum(one[-size:] == other[-size:] for size in (4, 8, 16, 32, 64))
    return 0.99 * shared + 0.001 * ends


def _pair_up(old: list[str], new: list[str]) -> Iterator[tuple[int | None, int | None]]:
    """Pair the items of a stretch that differs throughout; the least alike are left over."""
    if len(old) > len(new):
        yield from ((i, j) for j, i in _pair_up(new, old))
        return
    start = 0
    for index, text in enumerate(old):
        spare = (len(new) - start) - (len(old) - index)
        best = max(range(start, start + min(spare, 8) + 1), key=lambda j: likeness(text, new[j]))
        yield from ((None, skipped) for skipped in range(start, best))
        yield index, best
        start = best + 1
    yield from ((None, rest) for rest in range(start, len(new)))


def _aligned(old: list[str], new: list[str]) -> Iterator[tuple[int | None, int | None]]:
    head = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)
    head = min(len(old), len(new)) if head is None else head
    old, new = old[head:], new[head:]
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    for tag, i1, i2, j1, j2 in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            for i, j in _pair_up(old[i1:i2], new[j1:j2]):
                yield None if i is None else head + i1 + i, None if j is None else head + j1 + j


def changes(
    old: Any, new: Any, at_old: Steps = (), at_new: Steps = (), *, same_shape: bool = False
) -> Iterator[Change]:
    """`same_shape` promises that only texts differ, so that no list needs aligning."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            if key in old and key in new:
                yield from changes(
                    old[key], new[key], (*at_old, key), (*at_new, key), same_shape=same_shape
                )
            else:
                yield Change("added" if key in new else "removed", (*at_old, key), (*at_new, key))
    elif isinstance(old, list) and isinstance(new, list):
        pairs: Iterable[tuple[int | None, int | None]] = enumerate(range(len(old)))
        if not same_shape:
            pairs = _aligned(list(map(canonical, old)), list(map(canonical, new)))
        for i, j in pairs:
            if i is not None and j is not None:
                yield from changes(
                    old[i], new[j], (*at_old, i), (*at_new, j), same_shape=same_shape
                )
            elif j is not None:
                yield Change("added", at_old, (*at_new, j))
            elif i is not None:
                yield Change("removed", (*at_old, i), at_new)
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield Change("changed", at_old, at_new)


def value_at(value: Any, steps: Steps) -> Any:
    for step in steps:
        value = value[step]
    return value
