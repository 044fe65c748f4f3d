"""The pytest plugin. Until a test uses a cassette, it imports no heavy library."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _AsCompiled:
    """Imports our modules without pytest's assertion rewriting.

    pytest rewrites every module of a package that has a plugin, and so cannot use the bytecode that
    pip wrote. In a fresh CI job that would add about 8% to the time of a single test.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("agentic_test.") else None


sys.meta_path.insert(0, _AsCompiled)


def pytest_unconfigure() -> None:
    """Remove the finder. Left in place, it would slow the interpreter's exit."""
    if _AsCompiled in sys.meta_path:
        sys.meta_path.remove(_AsCompiled)


# `pytest_plugins` would make pytest read every installed package's entry points once more.
from agentic_test.pytest_plugin.hooks import *  # noqa: E402, F403
