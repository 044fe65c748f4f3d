"""The recorders that no block closes: those of `cassette_model` and `cassette_function`.

The pytest plugin looks at them for every test, so this module imports no other cassette code.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentic_test.cassette.recorder import Recorder

_recorders: list["Recorder"] = []


def add_unclosed(recorder: "Recorder") -> None:
    """Note a recorder that the pytest plugin or the exit handler must finish."""
    _recorders.append(recorder)


def unclosed_recorders() -> list["Recorder"]:
    """The noted recorders that are still open, oldest first."""
    still_open = []
    for recorder in list(_recorders):
        if not recorder.closed:
            still_open.append(recorder)
        elif recorder in _recorders:
            _recorders.remove(recorder)
    return still_open
