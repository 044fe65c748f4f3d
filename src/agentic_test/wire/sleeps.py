"""Let a handler shorten `time.sleep`, `asyncio.sleep` and `anyio.sleep` in its scope."""

import sys
import time
from types import ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch, Patcher
from agentic_test.wire import scope


class SleepHandler:
    """It joins the scope by also being a `Handler`, and works while `SLEEPS` is held."""

    def real_seconds(self, seconds: float) -> float:
        """How long a sleep really takes. The innermost handler is asked first."""
        raise NotImplementedError


def _real_seconds(seconds: float) -> float:
    for handler in reversed(scope.inherited()):
        if isinstance(handler, SleepHandler) and 0 < seconds <= sys.float_info.max:
            seconds = handler.real_seconds(seconds)
    return seconds


def _sleep(sleep: Original, seconds: float) -> None:
    sleep(_real_seconds(seconds))


async def _async_sleep(sleep: Original, delay: float, *args: Any, **kwargs: Any) -> Any:
    return await sleep(_real_seconds(delay), *args, **kwargs)


def _async_sleep_patches(module: ModuleType) -> list[Patch]:
    return [CallPatch(module, "sleep", _async_sleep)]


SLEEPS = Patcher(
    CallPatch(time, "sleep", _sleep),
    on_import={"asyncio": _async_sleep_patches, "anyio": _async_sleep_patches},
)
