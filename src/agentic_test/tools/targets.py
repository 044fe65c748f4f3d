"""Which tools a user means: by the name that the model uses, or by an import path."""

import difflib
import fnmatch
import inspect
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any

from agentic_test.errors import SettingsError
from agentic_test.project.settings import Project, find_project
from agentic_test.tools.copies import are_copies, copies_taken_over
from agentic_test.tools.typed_values import is_of_a_library
from agentic_test.wire.tool_dispatch import ToolUse, taken_over

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
# Where the frameworks' tools, functools and methods keep the function.
_HOLDERS = (
    *("func", "coroutine", "function", "fn", "async_fn", "entrypoint", "_tool_func"),
    *("__wrapped__", "__func__"),
)
# Where a tool that is written as a class has its code.
_METHODS = ("forward", "_run", "_arun", "run_async", "call", "acall")
_FRAMEWORK = re.compile(
    r"(agents|deepagents|langchain(_core)?|(langgraph|pydantic_ai)\w*"
    r"|agno|crewai|dspy|google\.adk|llama_index|smolagents|strands)(\.|$)"
)


def _refuse_misspelt_import_path(entry: str) -> None:
    """Such an entry would be a glob that matches nothing, and its function would run in replay."""
    module, _, name = entry.rpartition(".")
    if isinstance(getattr(sys.modules.get(module), "__dict__", {}).get(name), FunctionType):
        raise SettingsError(f'tools: write "{entry}" with a colon: "{module}:{name}".')
    if ".py:" in entry or (":" in entry and not re.search(r"[*?\[]", entry)):
        raise SettingsError(
            f'tools: "{entry}" is not an import path. Write it as "package.module:function". For '
            "a tool with a colon in its name, write [:]."
        )


class ToolSelection:
    """The globs, the exclusions and the import paths among the entries."""

    def __init__(self, entries: Iterable[str]) -> None:
        entries = [entry.strip() for entry in entries]
        self.import_paths = [entry for entry in entries if _IMPORT_PATH.fullmatch(entry)]
        others = [entry for entry in entries if entry not in self.import_paths]
        self._excluded = [entry[1:] for entry in others if entry.startswith("!")]
        self._globs = [entry for entry in others if not entry.startswith("!")]
        for glob in self._globs:
            _refuse_misspelt_import_path(glob)
        if self._excluded and not (self._globs or self.import_paths):
            self._globs = ["*"]

    @property
    def has_globs(self) -> bool:
        """Whether any tool is chosen by the name that the model uses."""
        return bool(self._globs)

    def excludes(self, name: str) -> bool:
        """Whether an entry with "!" names the tool."""
        return any(fnmatch.fnmatchcase(name, glob) for glob in self._excluded)

    def matches(self, name: str) -> bool:
        """Whether the globs choose the tool that the model knows by this name."""
        return any(fnmatch.fnmatchcase(name, g) for g in self._globs) and not self.excludes(name)

    def names_exactly(self, name: str) -> bool:
        """Whether an entry is this tool's name, and not only a pattern that fits it."""
        return name in self._globs or name.replace(":", "[:]") in self._globs

    def misspellings(self, known: Collection[str], ran: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each entry that fits no known tool, with a tool of nearly that name that ran for real."""
        for_real = [name for name in ran if not (self.matches(name) or self.excludes(name))]
        for glob in self._globs:
            if not fnmatch.filter(known, glob):
                close = difflib.get_close_matches(glob, for_real, 1, cutoff=0.85)
                yield from ((glob, name) for name in close)


def functions_in(target: Any, depth: int = 0) -> list[FunctionType]:
    """The Python functions that do the work of a tool, a decorated function or a method."""
    if isinstance(target, FunctionType) and not hasattr(target, "__wrapped__"):
        return [target]
    if depth > 8 or inspect.isclass(target):
        return []
    held = [inner for name in _HOLDERS if callable(inner := getattr(target, name, None))]
    return list({found: None for inner in held for found in functions_in(inner, depth + 1)})


def functions_to_take(target: Any) -> list[FunctionType]:
    """The same, also of a tool that is written as a class, and without a framework's adapters."""
    functions = functions_in(target)
    if not (functions or inspect.isclass(target)):
        methods = (getattr(target, name, None) for name in _METHODS)
        functions = [function for method in methods for function in functions_in(method)]
    return [function for function in functions if not is_of_a_framework(function)] or functions


def function_of(use: ToolUse) -> FunctionType | None:
    """The function that does the work of a call, if it is known."""
    tool, invoker = use.tool, getattr(use.tool, "on_invoke_tool", None)
    # After the usual holders: LangChain's subclasses, and openai-agents' tools without decorator.
    holders = [use.function, tool, getattr(tool, "_run", None), getattr(tool, "_arun", None)]
    holders += [getattr(invoker, "_invoke_tool_impl", invoker)]
    if any(callable(getattr(tool, name, None)) for name in _HOLDERS):
        del holders[2:]
    functions = [function for holder in holders for function in functions_in(holder)]
    return min(functions, key=is_of_a_framework, default=None)


def is_of_a_framework(function: FunctionType | None) -> bool:
    """Whether a function is part of an agent framework, and so holds no code of the user's."""
    module = getattr(function, "__module__", None) or ""
    return bool(_FRAMEWORK.match(module)) and is_of_a_library(module)


def name_in(names: Mapping[FunctionType, str], function: FunctionType) -> str | None:
    """The name of a function, which may be another copy of one that has a name."""
    if function in names:
        return names[function]
    return next((name for known, name in names.items() if are_copies(known, function)), None)


def find_imported(import_path: str) -> Any:
    """The object at an import path, or None. Nothing is imported for it."""
    module, _, name = import_path.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


class TargetError(Exception):
    """An import path names something that cannot be taken over."""


class Targets:
    """The functions that import paths name, to be mocked, watched or recorded.

    `names` gives each function the name under which it was added.
    """

    def __init__(self) -> None:
        self.names: dict[FunctionType, str] = {}
        self._caches: list[Any] = []

    def add(self, project: Project, import_path: str, name: str) -> list[str]:
        """Add the functions that do the work of an object. Returns the names that they had before.

        Raises TargetError if it has none that can be taken over.
        """
        target = project.load(import_path)
        functions = functions_to_take(target)
        yields = (
            inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in functions
        )
        if not functions or any(yields):
            raise TargetError(
                f'"{import_path}" is neither a Python function that returns a value nor a tool '
                "that holds one. Wrap it in a function of your own, and name that."
            )
        if hasattr(target, "cache_clear"):
            self._caches.append(target)
        earlier = [self.names[function] for function in functions if function in self.names]
        self.names |= dict.fromkeys(functions, name)
        return earlier

    @contextmanager
    def taken_over(self, *, with_copies: bool = True) -> Iterator[None]:
        """Offer the functions' calls to the tool handlers during a block."""
        with ExitStack() as stack:
            for cached in self._caches:  # What one block caches, the next would not call.
                cached.cache_clear()
                stack.callback(cached.cache_clear)
            for function in self.names:
                stack.enter_context(taken_over(function))
            if with_copies:
                stack.enter_context(copies_taken_over(self.names))
            yield


def project_functions(name: str) -> Iterator[FunctionType]:
    """The functions that the project's imported modules define under a tool's name."""
    for module_name, module in sys.modules.copy().items():
        function: Any = getattr(module, "__dict__", {}).get(name)
        is_function = isinstance(function, FunctionType)
        if not (is_function and function.__module__ == module_name):
            continue
        # An editable install of this package is not among the installed libraries.
        if not (is_of_a_library(module_name) or module_name.startswith("agentic_test.")):
            yield function


def find_import_path(name: str, beside: Iterable[str] = ()) -> str | None:
    """The import path of the project's function with a tool's name, if there is one.

    Of several, it takes one from the module of an import path `beside`, or else the project's own.
    """
    if not (functions := list(project_functions(name))):
        return None
    root, modules = find_project().root, {path.partition(":")[0] for path in beside}

    def distance(function: FunctionType) -> tuple[bool, bool]:
        is_inside = Path(function.__code__.co_filename).is_relative_to(root)
        return function.__module__ not in modules, not is_inside

    return f"{min(functions, key=distance).__module__}:{name}"


def suggest_import_path(name: str) -> str:
    """That import path, or else a pattern for one."""
    return find_import_path(name) or f"your_module:{name}"
