"""Put a run's calls in an order that does not depend on which of them won a race.

Calls that followed one another keep their order, since a trace is read from it. Calls that ran side
by side are sorted by content. A conversation's history extends that of its earlier calls, so each
conversation stays together and in sequence.

When workers do the same kind of job, chance decides whether one of their calls overlaps another or
not. So once two calls of a kind have overlapped, their siblings are sorted with them.
"""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from agentic_test.cassette.interactions import HttpExchange, Interaction
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.errors import DialectError
from agentic_test.wire.collector import tick
from agentic_test.wire.scope import current_job, current_task, main_tasks


class Timing(NamedTuple):
    """`ready` is the tick at which the call's task or thread could first have made it.

    `by_opener` says whether that task or thread is the one that opened the cassette. Calls with the
    same `caller` were made one after the other, for one piece of work.
    """

    ready: int
    by_opener: bool
    caller: int = 0


class ConcurrencyTracker:
    """Notes when each task and thread began. Two that existed together may have raced."""

    def __init__(self) -> None:
        self._opener = current_task() or current_job() or threading.current_thread()
        self._first_seen: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._first_call: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def timing(self) -> Timing:
        """The timing of a call that starts now, in this task or thread."""
        now, task, job = tick(), current_task(), current_job()
        caller = self._opener if task in main_tasks else task or job or threading.current_thread()
        first_call = self._first_call.setdefault(caller, now)
        if caller is self._opener or first_call < now:
            # A plain thread may be a pool's worker, which does one unrelated job after another.
            one_job = caller is self._opener or task or (job and job.pooled)
            return Timing(now, caller is self._opener, first_call if one_job else now)
        if not task:
            return Timing(job.created if job else now, False, now)
        if task not in self._first_seen:
            for other in sys.modules["asyncio"].all_tasks():
                self._first_seen.setdefault(other, now)
        return Timing(self._first_seen[task], False, now)


_SYSTEM_ROLES = ('"role":"system"', '"role":"developer"')


class TimedCall(NamedTuple):
    """An interaction, and the ticks at which its call started and ended."""

    interaction: Interaction
    timing: Timing
    started: int
    ended: int


class _KeyedCall:
    """A `TimedCall` with its key, and the conversation that it belongs to."""

    def __init__(self, call: TimedCall, key: Key) -> None:
        self.interaction, self.timing, self.started, self.ended = call
        self.key = key
        self._dialect = self.interaction.request.route.dialect
        history = dict(key.fields).get(self._dialect.history_field, ())
        self.history = history if isinstance(history, tuple) else (history,)
        has_prompt = any(role in item for item in self.history[:1] for role in _SYSTEM_ROLES)
        self._system, self._opening = self.history[:has_prompt], self.history[: has_prompt + 1]

    @cached_property
    def kind(self) -> Hashable:
        """What the calls of one agent share: all but the conversation."""
        if not self.history:
            return self.key[:3]
        others = (pair for pair in self.key.fields if pair[0] != self._dialect.history_field)
        return self.key[:3], self._system, *(pair for pair in others if not self._is_link(pair[1]))

    def _is_link(self, field: object) -> bool:
        return bool(self.continues) and field == f'"{self.continues}"'

    @cached_property
    def continues(self) -> str:
        """The id of the reply that the server is asked to continue from, or ""."""
        with suppress(DialectError):  # A recording in a less stable order beats none.
            return self._dialect.continues(self.interaction.request.body.fields)
        return ""

    @property
    def conversation(self) -> Hashable:
        """What the calls of one conversation share."""
        return self.kind, self._opening


def _overlapping(calls: Sequence[_KeyedCall]) -> set[_KeyedCall]:
    """The calls that were under way together with another of these."""
    found, busy_until = set(), -1
    for call, following in zip(calls, [*calls[1:], None], strict=True):
        if call.started < busy_until or (following and following.started < call.ended):
            found.add(call)
        busy_until = max(busy_until, call.ended)
    return found


def _rounds(calls: Sequence[_KeyedCall]) -> Iterator[list[_KeyedCall]]:
    """Split the calls where all earlier ones had ended before any later one could have begun."""
    earliest = list(accumulate((call.timing.ready for call in reversed(calls)), min))[::-1]
    group: list[_KeyedCall] = []
    conversations: set[Hashable] = set()
    busy_until = -1
    for call, ready in zip(calls, earliest, strict=True):
        goes_on = len(group) > 1 and (call.continues or call.conversation in conversations)
        if group and busy_until < ready and not goes_on:
            yield group
            group, conversations = [], set()
        group.append(call)
        conversations.add(call.conversation)
        busy_until = max(busy_until, call.ended)
    yield group


def _in_a_race(calls: list[_KeyedCall]) -> set[_KeyedCall]:
    """The calls of one round whose place among the others was a matter of chance."""
    racing = _overlapping(calls)
    by_kind: dict[Hashable, list[_KeyedCall]] = defaultdict(list)
    for call in calls:
        by_kind[call.kind].append(call)
    for same_kind in by_kind.values():
        if _overlapping(same_kind):
            racing.update(call for call in same_kind if not call.timing.by_opener)
    return racing


def _by_content(calls: list[_KeyedCall]) -> list[_KeyedCall]:
    """Sort calls by history. One that continues on the server follows the one that it continues."""
    ranks: dict[_KeyedCall, tuple[str, ...]] = {}
    by_answer: dict[str, tuple[str, ...]] = {}
    for call in calls:
        rank = ranks[call] = by_answer.get(call.continues, ()) + call.history
        exchange = call.interaction
        if isinstance(exchange, HttpExchange) and (reply := exchange.observed().reply):
            by_answer[reply.id or "?"] = rank

    def content(call: _KeyedCall) -> tuple[Any, ...]:
        fields = [(name, v if isinstance(v, tuple) else (v,)) for name, v in call.key.fields]
        return ranks[call], call.key[:5], fields

    return sorted(calls, key=content)


def _sorted(calls: list[_KeyedCall]) -> list[_KeyedCall]:
    """Sort calls by content, except that those of one task or job stay in their order."""
    own: dict[int, deque[_KeyedCall]] = defaultdict(deque)
    for call in calls:
        own[call.timing.caller].append(call)
    return [own[call.timing.caller].popleft() for call in _by_content(calls)]


def in_stable_order(calls: Sequence[TimedCall], matcher: Matcher) -> list[Interaction]:
    """The interactions in the order in which they are stored. Give `calls` in order of start."""
    if all(call.ended <= following.started for call, following in pairwise(calls)):
        return [call.interaction for call in calls]
    keyed = [_KeyedCall(call, matcher.key(call.interaction.request)) for call in calls]
    ordered: list[_KeyedCall] = []
    for group in _rounds(keyed):
        for raced, members in groupby(group, _in_a_race(group).__contains__):
            stretch = list(members)
            ordered += _sorted(stretch) if raced else stretch
    return [call.interaction for call in ordered]
