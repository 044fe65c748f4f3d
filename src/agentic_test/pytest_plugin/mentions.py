"""Search a project's tests for signs of us, before pytest has imported any of them.

They are only hints. If one is missed, a test is skipped or lacks a key, as it would without us.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from agentic_test.files import project_folders

MARKER = rb"@pytest\.mark\.cassette|pytestmark\b.*mark\.cassette"
ANY_USE = rb"agentic_test|mark\.cassette|[(,]\s*cassette\s*[,:)]|[\"']cassette[\"']"


def tests_mention(pattern: bytes, root: Path) -> bool:
    """Whether a test module or a conftest under this folder has a match for one of the patterns."""
    top = str(root)
    for folder, names in project_folders(top):
        is_in_tests = "test" in folder[len(top) :]
        for name in names:
            is_test = (is_in_tests or "test" in name) and name.lower().endswith(".py")
            if is_test and _has_match(pattern, os.path.join(folder, name)):
                return True
    return False


def _has_match(pattern: bytes, path: str) -> bool:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        source = file.read()
        # Every match has one of these words, and they are far quicker to look for.
        if b"cassette" in source or b"agentic_test" in source:
            return re.search(pattern, source) is not None
    return False
