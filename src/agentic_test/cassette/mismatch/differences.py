"""Find where two JSON values differ.

deepdiff compares the values. It compares lists position by position, which would report every item
after an insertion, so it stops at each pair of lists and goes on with their aligned items.
"""

import json
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

from deepdiff import DeepDiff

from agentic_test.cassette.matching.keys import canonical
from agentic_test.cassette.mismatch.closest import likeness
from agentic_test.text import shared_length

Steps = tuple[str | int, ...]
Kind = Literal["changed", "added", "removed"]
# An index in the old list and one in the new. An added or removed item has None on one side.
IndexPair = tuple[int | None, int | None]

# How many inserted items in a row are looked past, to find an item's best partner.
_LOOKAHEAD = 8
_KINDS: dict[str, Kind] = {"dictionary_item_added": "added", "dictionary_item_removed": "removed"}


class Change(NamedTuple):
    """One difference, with its path on each side. An insertion shifts the items after it."""

    kind: Kind
    old: Steps
    new: Steps

    @property
    def steps(self) -> Steps:
        """The path to show: the one in the new value, unless a list item was removed."""
        if self.kind == "removed" and isinstance(self.old[-1], int):
            return self.old
        return self.new


def json_path(steps: Steps) -> str:
    """A path as JSONPath, such as `$.messages[0].content`."""

    def written(step: str | int) -> str:
        if isinstance(step, str) and step.isascii() and step.isidentifier():
            return f".{step}"
        return f"[{json.dumps(step, ensure_ascii=False)}]"

    return "$" + "".join(map(written, steps))


def value_at(value: Any, steps: Steps) -> Any:
    """The part of a value that a path leads to."""
    for step in steps:
        value = value[step]
    return value


def changes(old: Any, new: Any, *, same_shape: bool = False) -> list[Change]:
    """The differences between two JSON values, in document order.

    Set `same_shape` if only texts can differ. List items are then paired by their position.
    """
    return list(_changes_in_pairs([old], [new], [(0, 0)], None, same_shape))


def _changes_in_pairs(
    old: list[Any],
    new: list[Any],
    pairs: list[IndexPair],
    parent: Change | None,
    same_shape: bool,
) -> Iterator[Change]:
    """The differences in the paired items of two lists. `parent` says where the lists are."""
    old_items = {number: old[i] for number, (i, _) in enumerate(pairs) if i is not None}
    new_items = {number: new[j] for number, (_, j) in enumerate(pairs) if j is not None}
    for kind, (number, *keys), old_value, new_value in _compare(old_items, new_items):
        change = Change(kind, tuple(keys), tuple(keys))
        if parent:
            i, j = pairs[number]
            change = Change(
                kind,
                parent.old if i is None else (*parent.old, i, *keys),
                parent.new if j is None else (*parent.new, j, *keys),
            )
        if isinstance(old_value, list) and isinstance(new_value, list):
            if inner_pairs := _pairs(old_value, new_value, same_shape):
                yield from _changes_in_pairs(old_value, new_value, inner_pairs, change, same_shape)
        elif not _same_number(old_value, new_value):
            yield change


def _pairs(old: list[Any], new: list[Any], same_shape: bool) -> list[IndexPair]:
    if same_shape:
        return [(index, index) for index in range(len(old))]
    return list(_align(list(map(canonical, old)), list(map(canonical, new))))


def _pair_by_likeness(old: list[str], new: list[str]) -> Iterator[IndexPair]:
    """Pair the items of two lists with no item in common. The least alike are left over."""
    if len(old) > len(new):
        yield from ((i, j) for j, i in _pair_by_likeness(new, old))
        return
    start = 0
    for index, text in enumerate(old):
        extra = (len(new) - start) - (len(old) - index)
        candidates = range(start, start + min(extra, _LOOKAHEAD) + 1)
        best = max(candidates, key=lambda j: likeness(text, new[j])) if extra else start
        yield from ((None, skipped) for skipped in range(start, best))
        yield index, best
        start = best + 1
    yield from ((None, rest) for rest in range(start, len(new)))


def _align(old: list[str], new: list[str]) -> Iterator[IndexPair]:
    """The pairs of items that differ, and the items without a partner. Each item is a text."""
    # SequenceMatcher is slow on long lists, and most of a conversation is usually unchanged.
    head = shared_length(old, new)
    old, new = old[head:], new[head:]
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    for tag, i1, i2, j1, j2 in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            for i, j in _pair_by_likeness(old[i1:i2], new[j1:j2]):
                yield None if i is None else head + i1 + i, None if j is None else head + j1 + j


def _same_number(old: Any, new: Any) -> bool:
    return {type(old), type(new)} == {int, float} and old == new


class _StopEarly:
    """A deepdiff operator. It skips equal objects, and collects the lists and texts that differ.

    We align the lists ourselves, and have no use for deepdiff's line-by-line diff of two texts.
    """

    def __init__(self) -> None:
        self.levels: list[Any] = []

    def match(self, level: Any) -> bool:
        return type(level.t1) is type(level.t2) and isinstance(level.t1, dict | list | str)

    def give_up_diffing(self, level: Any, diff_instance: DeepDiff) -> bool:
        old, new = level.t1, level.t2
        if old == new and canonical(old) == canonical(new):  # To == alone, true is 1.
            return True
        if isinstance(old, dict):
            return False
        self.levels.append(level)
        return True


def _compare(old: dict[int, Any], new: dict[int, Any]) -> list[tuple[Kind, list[Any], Any, Any]]:
    """Each difference with its path and its two values. Two lists count as one difference."""
    stopped = _StopEarly()
    options: dict[str, Any] = {
        "custom_operators": [stopped],
        "ignore_private_variables": False,  # Or it would skip keys that start with "__".
        "threshold_to_diff_deeper": 0,  # Or it would report very different objects as a whole.
    }
    reports = [*DeepDiff(old, new, view="tree", **options).items(), ("", stopped.levels)]
    found = [
        (_KINDS.get(report, "changed"), level.path(output_format="list"), level.t1, level.t2)
        for report, levels in reports
        for level in levels
    ]
    positions: dict[tuple[int, int], dict[Any, int]] = {}

    def document_position(path: list[Any]) -> list[int]:
        position, old_holder, new_holder = [path[0]], old.get(path[0]), new.get(path[0])
        for key in path[1:]:
            assert isinstance(old_holder, dict) and isinstance(new_holder, dict)
            if (holders := (id(old_holder), id(new_holder))) not in positions:
                positions[holders] = {name: n for n, name in enumerate(new_holder | old_holder)}
            position.append(positions[holders][key])
            old_holder, new_holder = old_holder.get(key), new_holder.get(key)
        return position

    return sorted(found, key=lambda difference: document_position(difference[1]))
