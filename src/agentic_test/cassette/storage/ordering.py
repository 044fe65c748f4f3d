"""Put a run's calls in an order that does not depend on which of them won a race.

Calls that followed one another keep their order, since a trace is read from it. Where tasks or
threads ran side by side, their calls are sorted by content: a conversation's history extends that
of its earlier calls, so each conversation stays together and in sequence.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from agentic_test.cassette.interactions import HttpExchange
from agentic_test.cassette.matching.keys import Key
from agentic_test.wire.scope import current_job, tick


@dataclass(frozen=True, slots=True)
class Timing:
    """In ticks. `ready` is when the call's task or thread could first have made it."""

    ready: int
    by_opener: bool


@dataclass(frozen=True, slots=True)
class Timed:
    exchange: HttpExchange
    key: Key
    timing: Timing
    started: int
    ended: int


def _task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop() and asyncio.current_task()


class ConcurrencyTracker:
    """Notes when each task and thread came to be. Two that lived together ran side by side."""

    def __init__(self) -> None:
        self._opener = _task() or current_job() or threading.current_thread()
        self._ready: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._called: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def timing(self) -> Timing:
        now, task, job = tick(), _task(), current_job()
        strand = task or job or threading.current_thread()
        if strand is self._opener or strand in self._called:
            return Timing(now, strand is self._opener)
        if task and task not in self._ready:
            for other in sys.modules["asyncio"].all_tasks():
                self._ready.setdefault(other, now)
        self._called[strand] = True
        return Timing(self._ready[task] if task else job.born if job else now, False)


def _stretches(calls: Sequence[Timed]) -> Iterator[list[Timed]]:
    """Split at each call that the cassette's opener made while no other was under way."""
    stretch: list[Timed] = []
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


def _by_content(calls: list[Timed]) -> list[Timed]:
    ranks: dict[int, tuple[str, ...]] = {}
    by_answer: dict[str, tuple[str, ...]] = {}
    for call in calls:
        question = call.exchange.request
        dialect = question.route.dialect
        history = dict(call.key.fields).get(dialect.history_field, ())
        before = by_answer.get(dialect.continues(question.body.fields), ())
        rank = ranks[id(call)] = before + (history if isinstance(history, tuple) else (history,))
        if reply := call.exchange.observed().reply:
            by_answer[reply.id or "?"] = rank

    def content(call: Timed) -> tuple[Any, ...]:
        fields = [(name, v if isinstance(v, tuple) else (v,)) for name, v in call.key.fields]
        return ranks[id(call)], call.key[:5], fields

    return sorted(calls, key=content)


def in_stable_order(calls: Sequence[Timed]) -> list[HttpExchange]:
    """`calls` are in the order in which they started."""
    ordered: list[Timed] = []
    for stretch in _stretches(calls) if calls else ():
        raced = any(b.timing.ready < a.ended for a, b in pairwise(stretch))
        ordered += _by_content(stretch) if raced else stretch
    return [call.exchange for call in ordered]
