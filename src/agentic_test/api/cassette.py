"""`Cassette`: what a user sees of a recorder."""

import os
from pathlib import Path

from agentic_test.cassette.recorder import Recorder
from agentic_test.project.mode_names import CassetteMode
from agentic_test.trace.model import Trace

StrPath = str | os.PathLike[str]


class Cassette:
    """An open cassette, as `use_cassette`, `cassette_of` and the pytest fixture give it to you.

    `trace` holds the model calls of this run, redacted in the same way as the file.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.path: Path = recorder.path
        self.mode: CassetteMode = recorder.mode
        self.trace = Trace(recorder.observed_calls, recorder.tool_log)

    @property
    def closed(self) -> bool:
        """Whether it has stopped recording and replaying."""
        return self._recorder.closed

    def verify_exhausted(self) -> None:
        """Raise if a call missed, or if the code made fewer calls than were recorded."""
        if self._recorder.error:
            raise self._recorder.error
        self._recorder.verify_used()

    def close(self) -> None:
        """Save what was recorded, and raise the first miss if there was one."""
        self._recorder.finish(succeeded=True)

    def __repr__(self) -> str:
        return f"<Cassette {self._recorder.name} in mode {self.mode}>"
