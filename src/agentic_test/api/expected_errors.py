"""Mark the errors that a test expects, so that the end of the test does not raise them again.

An error is expected if `pytest.raises` or `assertRaises` was given one of our error classes, and
caught it. `pytest.raises(Exception)` expects no miss in particular.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from agentic_test.errors import AgenticTestError
from agentic_test.patching import AttributePatch, Patcher

# For each library and release: the context manager's module and class, and its attribute that holds
# the expected classes.
_CONTEXT_MANAGERS = (
    ("unittest.case", "_AssertRaisesContext", "expected"),
    ("_pytest.raises", "RaisesExc", "expected_exceptions"),
    ("_pytest.python_api", "RaisesContext", "expected_exception"),
)
_PATCHER = Patcher()


def _mark(error: BaseException | None, expected: Any) -> None:
    kinds = expected if isinstance(expected, tuple) else (expected,)
    ours = tuple(k for k in kinds if isinstance(k, type) and issubclass(k, AgenticTestError))
    if isinstance(error, AgenticTestError) and isinstance(error, ours):
        (error.copy_of or error).expected = True


@cache
def _patch(context_manager: type, attribute: str) -> AttributePatch:
    def wrap(leave: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(context: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
            __tracebackhide__ = True
            if caught := leave(context, kind, error, traceback):
                _mark(error, getattr(context, attribute, ()))
            return caught

        return wrapper

    return AttributePatch(context_manager, "__exit__", wrap)


def marking_expected_errors() -> AbstractContextManager[None]:
    """Mark errors during a block, for the test libraries that are imported."""
    found = (
        (getattr(sys.modules.get(m), name, None), field) for m, name, field in _CONTEXT_MANAGERS
    )
    return _PATCHER.held(*(_patch(kind, field) for kind, field in found if kind))
