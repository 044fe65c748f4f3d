"""Where pytest-recording and pytest-vcr keep a test's cassette."""

import hashlib
import re
from pathlib import Path

import pytest

_MAX_FILE_NAME = 255


def module_folder(module: Path) -> Path:
    """pytest-recording has a folder for each module. pytest-vcr uses the one above it."""
    return module.parent / "cassettes" / module.stem


def full_name(request: pytest.FixtureRequest) -> str:
    """The test's name after that of its class. pytest-vcr uses it as it is."""
    name = str(request.node.name)
    return f"{request.cls.__name__}.{name}" if request.cls else name


def file_name(request: pytest.FixtureRequest) -> str:
    """The same without the characters that pytest-recording replaces."""
    return re.sub(r"""[<>?%*:|"'/\\]""", "-", full_name(request))


def shortened(name: str, suffix: str) -> str:
    """A name that is too long for a file ends in its digest, as in pytest-recording."""
    room = _MAX_FILE_NAME - len(suffix)
    if len(name) <= room:
        return name
    ending = "..." + hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()
    return name[: room - len(ending)] + ending
