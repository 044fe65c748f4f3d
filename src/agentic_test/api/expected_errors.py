"""Mark the errors that a test expects, so that the end of the test does not raise them again.

An error is expected if `pytest.raises` or `assertRaises` was given one of our error classes, and
caught it. `pytest.raises(Exception)` expects no miss in particular.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

from agentic_test.errors import AgenticTestError
from agentic_test.patching import CallPatch, Patch, Patcher
from agentic_test.wire.patch_table import ERROR_CATCHERS, factories, private_attribute

# Where each library and release keeps the expected classes.
_EXPECTED = ("expected", "expected_exceptions", "expected_exception")


def _exit(library: str, leave: Callable[..., Any], context: Any, *details: Any) -> Any:
    __tracebackhide__ = True
    caught = leave(context, *details)
    if caught and isinstance(error := details[1], AgenticTestError):
        _mark(error, private_attribute(library, context, *_EXPECTED))
    return caught


def _mark(error: AgenticTestError, expected: Any) -> None:
    kinds = expected if isinstance(expected, tuple) else (expected,)
    ours = tuple(k for k in kinds if isinstance(k, type) and issubclass(k, AgenticTestError))
    if isinstance(error, ours):
        (error.copy_of or error).expected = True


def _patches(module: ModuleType) -> list[Patch]:
    target = ERROR_CATCHERS[module.__name__]
    catcher = private_attribute(target.library, module, *target.private[0].split("|"))
    return [CallPatch(catcher, "__exit__", partial(_exit, target.library))]


_PATCHER = Patcher(on_import=factories(ERROR_CATCHERS, _patches))


def marking_expected_errors() -> AbstractContextManager[None]:
    """Mark errors during a block, for the test libraries that are imported."""
    return _PATCHER.held()
