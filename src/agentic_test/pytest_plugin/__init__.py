"""The pytest plugin. Until a test uses a cassette, it imports next to nothing.

The modules that it does import define no dataclass: each would add a millisecond to every run.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _AsCompiled:
    """Imports our modules past pytest, which rewrites every package that has a plugin.

    In a fresh CI job, or without bytecode files, that would compile all of ours on each run.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("agentic_test.") else None


sys.meta_path.insert(0, _AsCompiled)


def pytest_unconfigure() -> None:
    if _AsCompiled in sys.meta_path:  # Left there, it would hold up the interpreter's exit.
        sys.meta_path.remove(_AsCompiled)


from agentic_test.pytest_plugin.hooks import (  # noqa: E402
    pytest_addoption,
    pytest_collect_file,
    pytest_configure,
    pytest_load_initial_conftests,
)

__all__ = [
    "pytest_addoption",
    "pytest_collect_file",
    "pytest_configure",
    "pytest_load_initial_conftests",
]
