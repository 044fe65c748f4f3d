"""Notice a cassette that a test opens with vcrpy itself. As the innermost one, it answers."""

from collections.abc import Callable
from typing import Any

from vcr.cassette import CassetteContextDecorator

from agentic_test.patching import AttributePatch, Patcher


class InnerCassettes:
    """While its `patcher` is held, it knows which of vcrpy's cassettes have been opened."""

    def __init__(self) -> None:
        self._open: set[object] = set()
        self.patcher = Patcher(
            AttributePatch(CassetteContextDecorator, "__enter__", self._wrap_enter),
            AttributePatch(CassetteContextDecorator, "__exit__", self._wrap_exit),
        )

    @property
    def any_open(self) -> bool:
        """Whether one is open now."""
        return bool(self._open)

    def _wrap_enter(self, enter: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(block: object) -> Any:
            cassette = enter(block)
            self._open.add(block)
            return cassette

        return wrapper

    def _wrap_exit(self, leave: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(block: object, *error: object) -> Any:
            self._open.discard(block)
            return leave(block, *error)

        return wrapper
