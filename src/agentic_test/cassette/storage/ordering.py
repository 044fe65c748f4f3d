"""Put a run's calls in an order that does not depend on which of them won a race.

Calls that followed one another keep their order, since a trace is read from it. Where tasks or
threads ran side by side, their calls are sorted by content: a conversation's history extends that
of its earlier calls, so each conversation stays together and in sequence.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from agentic_test.cassette.interactions import HttpExchange, Interaction
from agentic_test.cassette.matching.keys import Key
from agentic_test.cassette.timing import Timing
from agentic_test.errors import DialectError


class TimedCall(NamedTuple):
    """An interaction with its key, and the ticks at which its call started and ended."""

    interaction: Interaction
    key: Key
    timing: Timing
    started: int
    ended: int


def _stretches(calls: Sequence[TimedCall]) -> Iterator[list[TimedCall]]:
    """Split at each call that the cassette's opener made while no other was under way."""
    stretch: list[TimedCall] = []
    busy_until = -1
    for call, following in zip(calls, [*calls[1:], None], strict=True):
        alone = busy_until < call.started and (not following or call.ended < following.started)
        if call.timing.by_opener and alone:
            yield from (stretch, [call])
            stretch = []
        else:
            stretch.append(call)
        busy_until = max(busy_until, call.ended)
    yield stretch


def _by_content(calls: list[TimedCall]) -> list[TimedCall]:
    """Sort calls by their history. A call that continues on the server follows the one it
    continues.
    """
    ranks: dict[int, tuple[str, ...]] = {}
    by_answer: dict[str, tuple[str, ...]] = {}
    for call in calls:
        request = call.interaction.request
        dialect = request.route.dialect
        history = dict(call.key.fields).get(dialect.history_field, ())
        before: tuple[str, ...] = ()
        with suppress(DialectError):  # A recording in a less stable order beats none.
            before = by_answer.get(dialect.continues(request.body.fields), ())
        rank = ranks[id(call)] = before + (history if isinstance(history, tuple) else (history,))
        exchange = call.interaction
        if isinstance(exchange, HttpExchange) and (reply := exchange.observed().reply):
            by_answer[reply.id or "?"] = rank

    def content(call: TimedCall) -> tuple[Any, ...]:
        fields = [(name, v if isinstance(v, tuple) else (v,)) for name, v in call.key.fields]
        return ranks[id(call)], call.key[:5], fields

    return sorted(calls, key=content)


def in_stable_order(calls: Sequence[TimedCall]) -> list[Interaction]:
    """The interactions in the order in which they are stored. Give `calls` in order of start."""
    ordered: list[TimedCall] = []
    for stretch in _stretches(calls) if calls else ():
        raced = any(b.timing.ready < a.ended for a, b in pairwise(stretch))
        ordered += _by_content(stretch) if raced else stretch
    return [call.interaction for call in ordered]
