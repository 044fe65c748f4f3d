"""Tell the code that the garbage collector runs from the code that it interrupts.

Hold `COLLECTIONS` only briefly. While Python code is among the collector's callbacks, Ctrl-C can be
lost in it, and threads switch where C code does not expect that.
"""

import gc
import threading
from types import FrameType

from agentic_test.patching import Patcher


class _Callbacks:
    """A patch whose two callbacks enclose a collection, and the callbacks of other libraries."""

    collecting_thread: int | None = None

    def first(self, phase: str, _: object) -> None:
        if phase == "start":
            self.collecting_thread = threading.get_ident()

    def last(self, phase: str, _: object) -> None:
        if phase == "stop":
            self.collecting_thread = None

    def apply(self) -> None:
        if self.first not in gc.callbacks:
            self.collecting_thread = None
            gc.callbacks[:] = [self.first, *gc.callbacks, self.last]

    def remove(self) -> None:
        gc.callbacks[:] = [one for one in gc.callbacks if one not in (self.first, self.last)]
        self.collecting_thread = None


_CALLBACKS = _Callbacks()
COLLECTIONS = Patcher(_CALLBACKS)


def is_in_collection(frame: FrameType) -> bool:
    """Whether the collector runs this frame of the current thread, while `COLLECTIONS` is held."""
    return _CALLBACKS.collecting_thread == threading.get_ident() or frame.f_globals is globals()
