"""`SetupRecorder`: the cassette of work that many tests share, such as a fixture or an import."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from agentic_test.api.opening import opened
from agentic_test.cassette.interactions import AnyRequest, Contents
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.supervision import Supervisor
from agentic_test.project.mode_names import CassetteMode
from agentic_test.wire import scope
from agentic_test.wire.calls import Layer

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


class SetupRecorder(Recorder):
    """Most set-up calls no model, so its file may be missing until a call is made.

    The tests' recordings depend on its answers. So processes that run the same set-up take turns,
    and the later ones replay what the first has recorded since the run `started`. For the same
    reason, a run of only some tests does not record it anew.
    """

    is_setup = True

    def __init__(self, path: Path, options: Options, *, started: float, is_partial: bool) -> None:
        self._started, self._is_partial = started, is_partial
        self._turn: ExitStack | None = None
        super().__init__(path, options)

    def _supervise(self) -> Supervisor:
        return Supervisor()  # How the tests go does not matter to it.

    def _load(self) -> Contents | None:
        file = self._file.source
        if not file.exists():
            return None
        if self.mode is CassetteMode.RECORD and (
            self._is_partial or file.stat().st_mtime > self._started
        ):
            self.mode = CassetteMode.UPDATE
        return super()._load()

    def _when_empty(self) -> Literal["warn", "write", "ignore"]:
        return "ignore"

    def _find(
        self,
        request: AnyRequest,
        guess: int | None = None,
        older: AnyRequest | None = None,
        call_id: str = "",
    ) -> tuple[AnyRequest, int | None]:
        if self.can_save and self._turn is None:
            self._turn = ExitStack()
            self._turn.enter_context(self._file.lock(digits=16))
            if self._file.was_saved_by_another:
                self._file.note_current_state()
                self._read_file()
        return super()._find(request, guess, older, call_id)

    def finish(self, *, succeeded: bool, raise_error: bool = True, passed: bool = True) -> None:
        """Finish, and let the next process have its turn."""
        with self._turn or ExitStack():
            super().finish(succeeded=succeeded, raise_error=raise_error, passed=passed)


@contextmanager
def recording_setup(
    path: Path, options: Options, *, started: float, is_partial: bool
) -> Iterator[None]:
    """Record or replay the calls of a block of set-up."""
    recorder = opened(SetupRecorder(path, options, started=started, is_partial=is_partial))
    try:
        yield
    except BaseException as error:
        # The first miss replaces any error that it caused.
        recorder.finish(
            succeeded=False,
            raise_error=isinstance(error, Exception) and error is not recorder.error,
        )
        raise
    recorder.finish(succeeded=True)


def cassette_or_fake_is_open() -> bool:
    """Whether a cassette or a fake is open here."""
    return any(handler.layer in (Layer.FAKE, Layer.CASSETTE) for handler in scope.inherited())
