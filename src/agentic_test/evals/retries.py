"""Send a live model call again after a rate limit or an outage, and slow the run down.

This is the policy. The loop is `wire.calls.resending`, which every adapter runs.
"""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from agentic_test.dialects.failures import RETRY_HEADER, waits_in
from agentic_test.dialects.routing import UNREAD, route_of
from agentic_test.wire import interception, scope
from agentic_test.wire.calls import Call, Handler, Retrier
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import Request, StubResponse

FIRST_DELAY = 0.5
# A provider that asks for a longer wait is out for longer than a run should wait.
MAX_DELAY = 120.0
# The most turns that a call may lose to the other calls of its run.
_MAX_TURNS_LOST = 30
# How far each answer raises the limit on attempts, and each call that is refused lowers it. With
# these the run settles where the provider is kept busy.
_RECOVERY, _BACK_OFF = 0.1, 0.5
# In a short wait, an attempt leaves its place to another after this many seconds. Otherwise nobody
# would use a limit that opens again sooner than it said.
_PLACE_KEPT, _SHORT_WAIT = 0.25, 2.0
_TOO_MANY_REQUESTS = 429
# The SDKs send a request again after the first three. Groq uses 498 and Google 499 when busy.
_PASSING_STATUSES = (408, 409, _TOO_MANY_REQUESTS, 498, 499)
_NETWORK_ERROR = re.compile(
    r"Connect|Timeout|Protocol|Disconnected|MaxRetry|BrokenPipe|gaierror|(Read|Write|OS|EOF)Error"
)


class Throttle:
    """How many attempts may run at once. It falls with rate limits and rises with answers."""

    def __init__(self, most: int) -> None:
        self._most, self._limit = most, float(most)
        self.answers = 0
        # For each call in a short wait: when it leaves its place.
        self._leaving: dict[object, float] = {}
        self._lock = threading.Lock()

    @property
    def limit(self) -> int:
        """The number of attempts that may run now."""
        if not self._leaving:
            return int(self._limit)
        now = time.perf_counter()
        vacant = sum(moment < now for moment in list(self._leaving.values()))
        return min(int(self._limit) + vacant, self._most)

    @contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        """A block in which a call waits to be sent again."""
        token = object()
        if seconds <= _SHORT_WAIT:
            self._leaving[token] = time.perf_counter() + _PLACE_KEPT
        try:
            yield
        finally:
            self._leaving.pop(token, None)

    def note_answer(self) -> None:
        """A live call was answered."""
        with self._lock:
            self.answers += 1
            self._limit = min(self._limit + _RECOVERY, self._most)

    def note_refusal(self) -> None:
        """A call met a rate limit or an outage for the first time."""
        with self._lock:
            self._limit = max(self._limit - _BACK_OFF, 1)


def retry_after(headers: Mapping[str, str], body: bytes = b"") -> float | None:
    """The longest wait, in seconds, that a response asks of its client, if it says."""
    waits = waits_in(body)
    if (seconds := _wait_in_headers(headers)) is not None:
        waits.append(seconds)
    return max(waits, default=None)


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d*)?", value := headers.get(name, "").strip()):
            return float(value) * scale
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return None


def _may_have_effects(request: Request) -> bool:
    """Whether the provider may have done something that must not be done twice."""
    route = route_of(request)
    return not route or route.dialect is UNREAD or route.dialect.runs_tools(request.body.fields)


def _is_passing_failure(request: Request, collector: ResponseCollector) -> bool:
    status = collector.status
    if collector.headers.get(RETRY_HEADER) == "false" or collector.refusal:
        return False
    if status is None:
        failed = bool(_NETWORK_ERROR.search(collector.error))
    else:
        failed = status in _PASSING_STATUSES or status >= 500
    return failed and (status == _TOO_MANY_REQUESTS or not _may_have_effects(request))


@dataclass
class _Failures:
    """One request's failures, and how many answers the run had after the last."""

    answers: int
    counted: int = 0
    total: int = 0


class Retries:
    """Decides whether a request is sent again, and when. `pause` stops an attempt's clock."""

    def __init__(
        self,
        retries: int,
        throttle: Throttle,
        pause: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._retries, self._throttle, self._pause = retries, throttle, pause
        # By request, so that an SDK's own retries do not each get all of ours.
        self._failures: dict[tuple[str, bytes], _Failures] = {}

    @contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        """Stop the attempt's clock, because the wait is not the agent's time."""
        with self._pause(), self._throttle.waiting(seconds):
            yield

    def delay(self, request: Request, collector: ResponseCollector) -> float | None:
        """The seconds to wait before it is sent again, or None if it is not."""
        throttle, key = self._throttle, (request.url, request.data)
        if not _is_passing_failure(request, collector):
            if collector.status and collector.status < 400:
                throttle.note_answer()
                self._failures.pop(key, None)
            return None
        if key not in self._failures:
            throttle.note_refusal()
        failures = self._failures.setdefault(key, _Failures(throttle.answers))
        # If others have been answered meanwhile, the provider is up and this call lost its turn.
        lost_turn = collector.status == _TOO_MANY_REQUESTS and throttle.answers > failures.answers
        failures.counted += not lost_turn or failures.total >= _MAX_TURNS_LOST
        failures.total, failures.answers = failures.total + 1, throttle.answers
        response = collector.response
        asked = retry_after(collector.headers, (response and response.raw) or b"")
        if failures.counted > self._retries or (asked or 0) > MAX_DELAY:
            return None
        # The spread keeps the calls that failed together from coming back together.
        spread = 1 + random.SystemRandom().random() / 4
        return (asked or min(FIRST_DELAY * 2.0 ** (failures.counted - 1), 30)) * spread


class _GivesRetrier(Handler):
    """Has the calls of a block sent again. In an attempt, the attempt's own retrier wins."""

    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier

    def wants(self, request: Request) -> bool:
        return True

    def claims(self, request: Request) -> bool:
        return False

    def handle(self, call: Call) -> StubResponse | None:
        call.retrier = self._retrier
        call.watch()
        return None


@contextmanager
def retrying(retrier: Retrier) -> Iterator[None]:
    """A block around a call that we make ourselves, with a client that has no retries."""
    handler = _GivesRetrier(retrier)
    with interception.activated(handler), scope.using((*scope.to_pass_on(), handler)):
        yield
