"""Send a live request again after a rate limit or an outage, before its client sees the failure.

Only the request is repeated, so the code that made it, and any tool, runs once. Each attempt is a
call of its own, as if the client had retried.
"""

import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from agentic_test.wire.calls import Call

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

R = TypeVar("R")


def _delay(call: Call | None) -> float | None:
    """The seconds to wait before sending the call again, or None if it is not sent again."""
    if call and call.retrier and call.collector and call.collector.went_live:
        return call.retrier.delay(call.request, call.collector)
    return None


def resending(
    start: Callable[[], Call | None],
    send: Callable[[Call | None], R],
    discard: Callable[[R], object],
) -> R:
    """The response to the last attempt. `discard` closes the response to an earlier one."""
    while True:
        call = start()
        try:
            response = send(call)
        except Exception:
            if (delay := _delay(call)) is None:
                raise
        else:
            if (delay := _delay(call)) is None:
                return response
            with suppress(Exception):
                discard(response)
        assert call and call.retrier
        with call.retrier.waiting(delay):
            threading.Event().wait(delay)  # A FakeClock would skip time.sleep.


async def _sleep(seconds: float) -> None:
    """Really wait, even under a FakeClock."""
    import asyncio

    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        await sys.modules["trio"].sleep(seconds)
    else:
        await asyncio.wait([loop.create_future()], timeout=seconds)


async def resending_async(
    start: Callable[[], Call | None],
    send: Callable[[Call | None], Awaitable[R]],
    discard: Callable[[R], Awaitable[Any]],
) -> R:
    """The same for an async client."""
    while True:
        call = start()
        try:
            response = await send(call)
        except Exception:
            if (delay := _delay(call)) is None:
                raise
        else:
            if (delay := _delay(call)) is None:
                return response
            with suppress(Exception):
                await discard(response)
        assert call and call.retrier
        with call.retrier.waiting(delay):
            await _sleep(delay)
