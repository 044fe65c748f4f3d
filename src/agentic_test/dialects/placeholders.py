"""Placeholder credentials, so that an SDK client can be made during replay without real ones."""

import importlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import ModuleType

from agentic_test.dialects.providers import BUILT_IN_PROVIDERS, known_providers
from agentic_test.patching import EnvironmentPatch, Patch, Patcher

_PREFIX = "agentic-test-placeholder-"
# A shorter value may be in another variable by chance.
_MIN_KEY_LENGTH = 12
# The answer to an SDK's login, and the name that `placeholder_in` gives for its token. The token
# expires at once, so that no client keeps it.
LOGIN = "login"
LOGIN_ANSWER = {"access_token": _PREFIX + LOGIN, "token_type": "Bearer", "expires_in": 1}


def _placeholder_in_replay(variable: str) -> str | None:
    return _PREFIX + variable if _CREDENTIALS.is_held else None


def _credential_patches(patches_module: str, library: ModuleType) -> list[Patch]:
    return list(importlib.import_module(patches_module).patches(library, _placeholder_in_replay))


_FOR_BLOCKS = Patcher()
_CREDENTIALS: Patcher = Patcher(
    on_import={
        module: partial(_credential_patches, provider.credential_patches)
        for provider in BUILT_IN_PROVIDERS
        for module in provider.credential_modules
    }
)


def placeholders_for_process(more: Iterable[str] = ()) -> dict[str, str]:
    """The variables that another process gets in replay: every provider's, and those in `more`."""
    providers = known_providers()
    values = {name: _PREFIX + name for name in (*providers.key_variables, *more)}
    for provider in providers.all:
        values |= provider.required_variables()
    return values


def placeholders_for_child(environment: Mapping[str, str], more: Iterable[str]) -> dict[str, str]:
    """The placeholders for the keys in a child's environment, under whichever name it has them."""
    providers = known_providers()
    names = {*providers.key_variables, *providers.token_variables, *more}
    real = {value for name in names if len(value := os.environ.get(name, "")) >= _MIN_KEY_LENGTH}
    changed = {
        name: _PREFIX + name
        for name, value in environment.items()
        if value and (name in names or value in real) and not is_placeholder(value)
    }
    # Such an SDK finds real credentials in a file or a role, unless the environment has others.
    for provider in providers.all:
        if provider.credential_modules:
            changed |= {name: _PREFIX + name for name in provider.key_variables}
    return changed


def is_placeholder(value: str) -> bool:
    """Whether a variable's value is one of our placeholders."""
    return value.startswith(_PREFIX)


@contextmanager
def _in_place(patcher: Patcher, more: Iterable[str]) -> Iterator[None]:
    providers = (provider for provider in known_providers().all if not provider.credential_modules)
    names = [*(name for provider in providers for name in provider.key_variables), *more]
    variables = EnvironmentPatch(tuple((name, _PREFIX + name) for name in names))
    with patcher.held(variables), _CREDENTIALS.held():
        yield


def placeholders_for_block(more: Iterable[str] = ()) -> AbstractContextManager[None]:
    """Set the variables that have no value, until the last overlapping block ends."""
    return _in_place(_FOR_BLOCKS, more)


def placeholders_for_run(more: Iterable[str] = ()) -> AbstractContextManager[None]:
    """Set the variables that have no value, for a whole run.

    A run has its own patcher. With the shared one, a variable that one block added would stay set
    until the run ended.
    """
    return _in_place(Patcher(), more)


def placeholder_in(texts: Iterable[str]) -> str | None:
    """The name of the variable whose placeholder is in one of these texts, if there is one."""
    found = re.search(rf"{_PREFIX}(\w+)", "\n".join(texts))
    return found[1] if found else None
