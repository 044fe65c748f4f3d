"""Count the failures of unittest's test methods.

`setUp` may enter a cassette's block, and the clean-up that leaves it is not told how the test went.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Patch, Patcher
from agentic_test.wire.patch_table import TEST_CASES, factories

_failures = 0


def _count_failure(call_test_method: Callable[[Any, Any], Any], test: Any, method: Any) -> Any:
    global _failures
    __tracebackhide__ = True
    try:
        return call_test_method(test, method)
    except BaseException as error:
        _failures += type(error).__name__ not in ("SkipTest", "Skipped")
        raise


def _patches(module: ModuleType) -> list[Patch]:
    owner = vars(module).get("IsolatedAsyncioTestCase", module.TestCase)
    return [CallPatch(owner, "_callTestMethod", _count_failure)]


_PATCHER = Patcher(on_import=factories(TEST_CASES, _patches))


@contextmanager
def watching_unittest() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a test method has failed since the block began."""
    before = _failures
    with _PATCHER.held():
        yield lambda: _failures > before
