"""Let a forked child process tell its parent's handlers what it has done."""

import mmap


class ForkWatch:
    """Two flags in memory that a parent and its forked children share."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 2)
        # Each process has its own copy of this attribute.
        self.in_child = False

    def report(self, *, refused: bool = False) -> None:
        """Tell the parent that this child has made a call, and whether the call was refused."""
        self._memory[0] = 1
        if refused:
            self._memory[1] = 1

    @property
    def called(self) -> bool:
        """Whether any child has made a call, which the parent cannot see."""
        return self._memory[0] == 1

    @property
    def refused(self) -> bool:
        """Whether any child's call was refused."""
        return self._memory[1] == 1

    def forget_refusal(self) -> None:
        """Clear `refused`, once the parent has dealt with it."""
        self._memory[1] = 0
