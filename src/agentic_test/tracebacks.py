"""Say where in a user's code an error was raised."""

import traceback
from pathlib import Path

from agentic_test.files import shown

_PACKAGE = Path(__file__).parent
_MAX_FRAMES = 12


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of an error's traceback, without ours and those of the import system."""
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_PACKAGE)
        and not ("importlib" in frame.filename or frame.filename.endswith("pkgutil.py"))
    ]


def error_location(error: BaseException) -> str:
    """The file and line at which the first module that we called raised, or passed on, an error."""
    frames = user_frames(error)
    if not frames:
        return "an unknown line"
    folder = Path(frames[0].filename).parent
    last = [frame for frame in frames if Path(frame.filename).parent == folder][-1]
    return f"{shown(Path(last.filename))}:{last.lineno}"


def user_traceback(error: BaseException) -> str:
    """An error's traceback as text, with only its last frames that are not ours."""
    while isinstance(error, BaseExceptionGroup):  # A framework may run its tools in a task group.
        error = error.exceptions[0]
    lines = ["Traceback (most recent call last):"]
    for frame in user_frames(error)[-_MAX_FRAMES:]:
        lines.append(
            f'  File "{shown(Path(frame.filename))}", line {frame.lineno}, in {frame.name}'
        )
        if frame.line:
            lines.append(f"    {frame.line}")
    return "\n".join([*lines, f"{type(error).__name__}: {error}"])
