"""The entries of `tools=`: which tools they choose, and which of a function's arguments count."""

import fnmatch
import inspect
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

from agentic_test.cassette.tools.typed_values import UnstorableError, store, without_types
from agentic_test.errors import SettingsError
from agentic_test.settings import Project
from agentic_test.wire.takeover import functions_in, returns_a_value
from agentic_test.wire.tool_use import ToolUse

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_INJECTED_TYPE = re.compile(
    r"Injected|RunContext|ToolContext|ToolRuntime|RunnableConfig|\bContext\b|Depends"
)
_INJECTED_NAMES = ("ctx", "context", "deps", "runtime", "settings", "run_manager", "callbacks")


class ToolSelection:
    """The globs, the exclusions and the import paths among the entries."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.import_paths = [entry for entry in entries if _IMPORT_PATH.fullmatch(entry)]
        others = [entry for entry in entries if entry not in self.import_paths]
        self._excluded = [entry[1:] for entry in others if entry.startswith("!")]
        self._globs = [entry for entry in others if not entry.startswith("!")]
        if self._excluded and not (self._globs or self.import_paths):
            self._globs = ["*"]

    def excludes(self, name: str) -> bool:
        """Whether an entry with "!" names the tool."""
        return any(fnmatch.fnmatchcase(name, glob) for glob in self._excluded)

    def matches(self, name: str) -> bool:
        """Whether the globs choose the tool that the model knows by this name."""
        return any(fnmatch.fnmatchcase(name, g) for g in self._globs) and not self.excludes(name)


def load_functions(project: Project, import_path: str) -> tuple[Any, list[FunctionType]]:
    """The object at an import path, and the Python functions that do its work."""
    target = project.load(import_path)
    functions = functions_in(target)
    if not functions or not all(map(returns_a_value, functions)):
        raise SettingsError(
            f'tools: "{import_path}" is neither a Python function that returns a value nor a tool '
            "that holds one. Wrap it in a function of your own, and name that."
        )
    return target, functions


@lru_cache(maxsize=256)
def _injected_parameters(function: FunctionType) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    by_type = (
        p.name for p in parameters if _INJECTED_TYPE.search(f"{p.annotation!r} {type(p.default)}")
    )
    return frozenset(("self", "cls", *by_type))


def arguments_of(use: ToolUse) -> dict[str, Any]:
    """The arguments that are stored and matched, as JSON. Injected ones are left out."""
    injected = _injected_parameters(use.function) if use.function else ()
    arguments = {}
    for name, value in use.arguments.items():
        is_object = not isinstance(value, str | int | float | list | dict | None)
        if name not in injected and not (use.function and is_object and name in _INJECTED_NAMES):
            with suppress(UnstorableError, RecursionError):  # It is a connection or the like.
                arguments[name] = without_types(store(value))
    return arguments


def suggest_import_path(name: str) -> str:
    """The import path of the project's function with a tool's name, or a pattern for one."""
    for module_name, module in list(sys.modules.items()):
        function = getattr(module, "__dict__", {}).get(name)
        defined_here = isinstance(function, FunctionType) and function.__module__ == module_name
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_library = (
            "site-packages" in file or module_name.partition(".")[0] in sys.stdlib_module_names
        )
        if defined_here and not is_library:
            return f"{module_name}:{name}"
    return f"your_module:{name}"
