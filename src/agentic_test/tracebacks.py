"""Say where in a user's code an error was raised."""

import traceback
from pathlib import Path

from agentic_test.files import shown

_PACKAGE = Path(__file__).parent


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of an error's traceback, without ours and those of the import system."""
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not (Path(frame.filename).is_relative_to(_PACKAGE) or "importlib" in frame.filename)
    ]


def error_location(error: BaseException) -> str:
    """The file and line at which the first module that we called raised, or passed on, an error."""
    frames = user_frames(error)
    if not frames:
        return "an unknown line"
    folder = Path(frames[0].filename).parent
    last = [frame for frame in frames if Path(frame.filename).parent == folder][-1]
    return f"{shown(Path(last.filename))}:{last.lineno}"
