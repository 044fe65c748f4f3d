"""What both the plugins and their stand-in watch for. It imports nothing else of ours."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

__tracebackhide__ = True


def is_recorder_imported() -> bool:
    """Whether some code has imported what opens a cassette."""
    return "agentic_test.cassette.recorder" in sys.modules


def watch_teardown(request: Any, note_error: Callable[[BaseException], None]) -> None:
    """Learn of an error in a fixture's teardown at once. pytest reports it too late for us."""
    add_finalizer = request.addfinalizer

    def run(finalizer: Callable[[], object]) -> None:
        try:
            finalizer()
        except BaseException as error:
            note_error(error)
            raise

    request.addfinalizer = lambda finalizer: add_finalizer(partial(run, finalizer))
