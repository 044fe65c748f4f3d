"""Take over the functions of the tools that a framework lists, which code can also call itself."""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FunctionType
from typing import Any

from agentic_test.files import is_installed
from agentic_test.wire.patch_table import FRAMEWORKS

# A function of a framework may serve many tools.
_SHARED = {name.partition(".")[0] for name in FRAMEWORKS} - {"google"}
_STANDARD = inspect.__file__.removesuffix("inspect.py")


def is_standard(file: str) -> bool:
    """Whether code with this file name is part of Python."""
    return file.startswith(("<frozen", _STANDARD)) and not is_installed(file)


def function_in(code: Any) -> FunctionType | None:
    """The function that does the work of a tool's code, if we can take it over."""
    if inspect.isclass(code):
        return None
    function = inspect.unwrap(code)
    if not inspect.isroutine(function):
        function = type(function).__call__
    function = inspect.unwrap(getattr(function, "__func__", function))
    if type(function) is not FunctionType:
        return None
    module = function.__module__ or ""
    if module.startswith(("google.adk.", "google.genai.")):
        return None
    # A project may have a module of its own with such a name, as `agents`.
    file = function.__code__.co_filename
    if is_standard(file) or (module.partition(".")[0] in _SHARED and is_installed(file)):
        return None
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return None
    return function


class ListedTools:
    """The functions of the tools that were listed during one block."""

    def __init__(self, hold: Callable[[FunctionType], AbstractContextManager[object]]) -> None:
        self._hold = hold
        # The names of each function's tools, by the id of the object whose method it is.
        self._names: dict[FunctionType, dict[int, str]] = {}
        self._held: ExitStack | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._held = ExitStack()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            held, self._held = self._held, None
        if held:
            held.close()

    def add(self, name: str, code: Any) -> None:
        """Take over a tool's function until the block ends."""
        function, inner = function_in(code), inspect.unwrap(code)
        with self._lock:
            if function is None or self._held is None:
                return
            if function not in self._names:
                self._held.enter_context(self._hold(function))
            owner = getattr(code, "__self__", getattr(inner, "__self__", inner))
            self._names.setdefault(function, {})[id(owner)] = name

    def name_of(self, function: FunctionType, owner: object) -> str | None:
        """The name of the tool that has this function, as a method of `owner` if several do."""
        names = self._names.get(function, {})
        return names.get(id(owner)) or next(iter(names.values()), None)
