"""Placeholder keys, so that an SDK client can be made during replay without a real key."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager

from agentic_test.dialects.providers import known_providers
from agentic_test.patching import EnvironmentPatch, Patcher

_PREFIX = "agentic-test-placeholder-"

_FOR_BLOCKS = Patcher()


def placeholder_values(more: Iterable[str] = ()) -> dict[str, str]:
    """The variables that replay sets: every provider's, and those named in `more`."""
    providers = known_providers()
    values = {name: _PREFIX + name for name in (*providers.key_variables, *more)}
    for provider in providers.all:
        values |= provider.required_variables()
    return values


def _patch(more: Iterable[str]) -> EnvironmentPatch:
    return EnvironmentPatch(tuple(placeholder_values(more).items()))


def placeholders_for_block(more: Iterable[str] = ()) -> AbstractContextManager[None]:
    """Set the variables that have no value, until the last overlapping block ends."""
    return _FOR_BLOCKS.held(_patch(more))


def placeholders_for_run(more: Iterable[str] = ()) -> AbstractContextManager[None]:
    """Set the variables that have no value, for a whole run.

    A run has its own patcher. With the shared one, a variable that one block added would stay set
    until the run ended.
    """
    return Patcher(_patch(more)).held()


def placeholder_in(texts: Iterable[str]) -> str | None:
    """The name of the variable whose placeholder is in one of these texts, if there is one."""
    found = re.search(rf"{_PREFIX}(\w+)", "\n".join(texts))
    return found[1] if found else None
