"""What `Dialect.broken_rules` shares between providers: how tool calls and results must pair up."""

from collections.abc import Iterable, Iterator

RESULT_MISSING = "each tool call needs its result right after it"
CALL_MISSING = "each tool result needs its call right before it"
ID_REPEATED = "no two tool calls, and no two results, may have the same id"
BLANK_TEXT = "a text block must not be blank"


def has_repeats(values: list[str]) -> bool:
    """Whether a value occurs twice. Empty ones do not count."""
    given = list(filter(None, values))
    return len(set(given)) < len(given)


def is_blank(value: object) -> bool:
    """Whether a value is a text with nothing but white space in it."""
    return isinstance(value, str) and (not value or value.isspace())


def broken_pairing(turns: Iterable[tuple[list[str], list[str]]]) -> Iterator[str]:
    """The broken rules of a history in which each turn must answer the calls of the one before.

    A turn is given as the ids of its calls and the ids of its results.
    """
    waiting: list[str] = []
    all_calls: list[str] = []
    all_results: list[str] = []
    for calls, results in turns:
        if results != waiting:
            if set(waiting).difference(results):
                yield RESULT_MISSING
            if set(results).difference(waiting):
                yield CALL_MISSING
        waiting = calls
        all_calls += calls
        all_results += results
    if waiting:
        yield RESULT_MISSING
    if has_repeats(all_calls) or has_repeats(all_results):
        yield ID_REPEATED
