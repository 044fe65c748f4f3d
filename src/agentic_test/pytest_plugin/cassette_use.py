"""Signs that a test uses us, for the decisions that come before it runs.

They are only hints. If one is missed, a test is skipped or lacks a key, as it would without us.
"""

from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import pytest

from agentic_test.files import is_installed
from agentic_test.pytest_plugin.collection import (
    fixture_definitions,
    has_cassette,
    marker_arguments,
)

_OPENERS = frozenset(("use_cassette", "cassette_model", "cassette_function"))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def opens_cassette(item: pytest.Item) -> bool:
    """Whether a test, its fixtures or the functions that they name open a cassette themselves."""
    pending = [getattr(item, "function", None)]
    pending += [
        getattr(getattr(item, "cls", None), name, None) for name in ("setUp", "setup_method")
    ]
    pending += [definitions[-1].func for definitions in fixture_definitions(item).values()]
    seen = set()
    while pending:
        function: Any = pending.pop()
        # Not isinstance: a lazy proxy, such as Flask's `request`, raises when it is looked at.
        if type(function) is MethodType:
            function = function.__func__
        if type(function) is not FunctionType or function in seen:
            continue
        seen.add(function)
        module = function.__globals__.get("__name__", "")
        if module == "agentic_test.api.cassette":  # It is `use_cassette`, or its decorator.
            return True
        if module.startswith(("agentic_test.", "_pytest.")):
            continue
        if not _OPENERS.isdisjoint(names := set(_names(function.__code__))):
            return True
        pending.append(getattr(function, "__wrapped__", None))
        if not is_installed(function.__code__.co_filename):
            pending += map(function.__globals__.get, names)
    return False


def uses_cassette(item: pytest.Item) -> bool:
    """Whether a test has a cassette of any kind, which may answer its calls."""
    if marker_arguments(item).get("mode") == "live":
        return False
    takes_vcr = item.config.pluginmanager.has_plugin("agentic_test_vcr_marker")
    if has_cassette(item) or (takes_vcr and item.get_closest_marker("vcr")):
        return True
    return opens_cassette(item)
