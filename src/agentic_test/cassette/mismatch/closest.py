"""Find the recording that a missed request was most likely meant to be."""

import string
from collections import Counter
from collections.abc import Container, Sequence

from agentic_test.cassette.matching.keys import Key

# Comparing texts is slow, so choosing among equally close recordings reads at most this much.
_TEXT_BUDGET = 4_000_000
_PUNCTUATION = string.punctuation.replace("_", "").encode()
_PUNCTUATION_TO_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))


def _words(text: str) -> set[bytes]:
    return set(text.encode(errors="replace").translate(_PUNCTUATION_TO_SPACES).split())


def likeness(one: str, other: str) -> float:
    """From 0 to 1: the share of common words. A common start and end break ties."""
    words, other_words = _words(one), _words(other)
    shared = len(words & other_words) / (len(words | other_words) or 1)
    ends = sum(one[:size] == other[:size] for size in (16, 32, 64, 128, 512))
    ends += sum(one[-size:] == other[-size:] for size in (4, 8, 16, 32, 64))
    return 0.99 * shared + 0.001 * ends


def _distance(recorded: Key, actual: Key, items: dict[str, Counter[str]]) -> int:
    """How many fields and list items would have to change. Another operation is far away."""
    distance = 1000 * (recorded.dialect != actual.dialect)
    distance += 100 * (_verb(recorded) != _verb(actual))
    distance += sum(a != b for a, b in zip(recorded[1:5], actual[1:5], strict=True))
    fields = dict(actual.fields)
    for name, value in recorded.fields:
        other = fields.pop(name, None)
        if value == other:
            continue
        if isinstance(value, tuple) and isinstance(other, tuple):
            shared = sum((Counter(value) & items[name]).values())
            distance += max(len(value), len(other)) - shared or 1
        else:
            distance += 1
    distance += len(fields) + (recorded.headers != actual.headers)
    return distance or int(recorded.ids != actual.ids)


def _verb(key: Key) -> str:
    return key.operation.lower().replace("stream", "").strip("-")


def _parts(key: Key) -> dict[str, None]:
    texts = [key.operation, key.model, key.query]
    for _, value in key.fields:
        texts += value if isinstance(value, tuple) else [value]
    return dict.fromkeys(texts)


def closest(actual: Key, recorded: Sequence[Key], *avoided: Container[int]) -> int:
    """The number of the recording that is most like the request. `avoided` ones lose a tie."""
    items = {name: Counter(value) for name, value in actual.fields if isinstance(value, tuple)}
    ranks = [
        (_distance(key, actual, items), *(number in some for some in avoided))
        for number, key in enumerate(recorded)
    ]
    best = min(ranks)
    tied = [number for number, rank in enumerate(ranks) if rank == best]
    ours, limit = _parts(actual), _TEXT_BUDGET // len(tied)

    def alike(number: int) -> float:
        theirs = _parts(recorded[number])
        only_ours = "".join(text[:limit] for text in ours if text not in theirs)
        return likeness(only_ours, "".join(text[:limit] for text in theirs if text not in ours))

    return max(tied, key=alike) if len(tied) > 1 else tied[0]
