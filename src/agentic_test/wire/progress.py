"""When a call began, and when and how it ended."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from agentic_test.errors import AgenticTestError
from agentic_test.wire.messages import NetworkFault

# A counter that orders events without reading the time, which a test may have frozen.
tick = itertools.count().__next__

# "abandoned" means that the caller stopped waiting or reading.
Ending = Literal["whole", "abandoned", "failed"]


class CallProgress:
    """The state of one call, over HTTP or not. `started` and `ended` are ticks."""

    def __init__(self) -> None:
        self.started = tick()
        self.ended: int | None = None
        # The value of `time.perf_counter()` when it ended.
        self.ended_at = 0.0
        self.ending: Ending | None = None
        # After a failure: the name of the error, and the error itself if it was one of ours.
        self.error = ""
        self.refusal: AgenticTestError | None = None

    def end(self, ending: Ending) -> None:
        """Note the end. Only the first counts, so closing a finished stream changes nothing."""
        if self.ending is None:
            self.ended, self.ended_at = tick(), time.perf_counter()
            self.ending = ending

    def fail(self, error: BaseException) -> None:
        """Note that the call ended with this error."""
        if not isinstance(error, Exception):  # It was cancelled, so nothing broke.
            self.end("abandoned")
        elif self.ending is None:
            self.error = error.kind if isinstance(error, NetworkFault) else type(error).__name__
            self.refusal = error if isinstance(error, AgenticTestError) else None
            self.end("failed")

    def lose(self, reason: str) -> None:
        """Note that the call failed with no exception. `reason` completes "a call ended in ..."."""
        if self.ending is None:
            self.error = reason
            self.end("failed")

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """End the call as failed if the block raises."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise
