"""The cassette of work that many tests share, such as a fixture or an import.

Most set-up calls no model, so its file may be missing until a call is made. The tests' recordings
depend on its answers. So processes that run the same set-up take turns, and the later ones replay
what the first has recorded.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agentic_test.api.cassette import opened
from agentic_test.cassette.lookup import Lookup, Source, Wanted
from agentic_test.cassette.options import Options
from agentic_test.cassette.ownership import FileUse
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.renaming import Orphans
from agentic_test.cassette.supervision import Event, Supervisor
from agentic_test.cassette.transaction import Dependencies
from agentic_test.cassette.ways import WAYS
from agentic_test.files import lock_for
from agentic_test.project.mode_names import CassetteMode
from agentic_test.wire import scope
from agentic_test.wire.calls import Layer

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


class _SetupSupervisor(Supervisor):
    """How the tests go does not matter to set-up, until the transaction is committed."""

    def __init__(
        self, events: Counter[Event], dependencies: Dependencies, is_partial: Callable[[], bool]
    ) -> None:
        super().__init__(events, dependencies)
        self._transaction, self._is_partial = dependencies.transaction, is_partial

    def mode_for(self, mode: CassetteMode, use: FileUse) -> CassetteMode:
        """Mode record asks again only once in a run, and not in a run of only some tests."""
        if mode is not CassetteMode.RECORD:
            return mode
        if self._transaction.has_saved(use.path):
            return CassetteMode.UPDATE
        return CassetteMode.UPDATE if use.path.exists() and self._is_partial() else mode


@contextmanager
def recording_setup(
    path: Path,
    options: Options,
    dependencies: Dependencies,
    *,
    is_partial: Callable[[], bool],
    orphans: Orphans | None = None,
    events: Counter[Event] | None = None,
) -> Iterator[None]:
    """Record or replay the calls of a block of set-up."""
    has_turn = False

    def wait_for_turn(lookup: Lookup, wanted: Wanted) -> None:
        nonlocal has_turn
        if not (has_turn or lookup.replay_only or lookup.mode is CassetteMode.LIVE):
            has_turn = True
            turn.enter_context(lock_for(path))
            if lookup.file.was_saved_by_another or lookup.file.has_draft:
                lookup.file.note_current_state()
                lookup.read()

    source = Source(
        path,
        is_derived=True,
        is_required=False,
        is_setup=True,
        orphans=orphans,
        supervisor=_SetupSupervisor(
            Counter() if events is None else events, dependencies, is_partial
        ),
    )
    with ExitStack() as turn:
        recorder = opened(Recorder(source, options, (wait_for_turn, *WAYS)))
        try:
            yield
        except BaseException as error:
            # The first miss replaces any error that it caused.
            raise_error = isinstance(error, Exception) and error is not recorder.error
            recorder.finish(succeeded=False, raise_error=raise_error)
            raise
        recorder.finish(succeeded=True)


def cassette_or_fake_is_open() -> bool:
    """Whether a cassette or a fake is open here."""
    return any(handler.layer in (Layer.FAKE, Layer.CASSETTE) for handler in scope.inherited())
