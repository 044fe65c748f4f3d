"""Find the other copies of a function, which exist if its file has been run more than once.

That happens when a module is reloaded, or is imported under a second name.
"""

import builtins
import gc
import os
import threading
from collections.abc import Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from agentic_test.patching import CallPatch, Original
from agentic_test.wire.code_swap import is_original
from agentic_test.wire.tool_dispatch import taken_over

_real_path = lru_cache(maxsize=None)(os.path.realpath)


def _place(function: FunctionType) -> tuple[str, str, int]:
    code = function.__code__
    return _real_path(code.co_filename), code.co_qualname, code.co_firstlineno


def _definitions(function: FunctionType, depth: int = 0) -> Iterator[FunctionType]:
    """The function if its module defines it once, and otherwise those that it decorates."""
    if "<" not in function.__code__.co_qualname:
        yield function
    elif depth < 8:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                if type(cell.cell_contents) is FunctionType:
                    yield from _definitions(cell.cell_contents, depth + 1)


def _origin(function: FunctionType) -> Hashable:
    """What all copies share. A function that another one makes anew on each call has no copies."""
    if places := tuple(map(_place, _definitions(function))):
        return _place(function), places
    return function


def are_copies(one: FunctionType, other: FunctionType) -> bool:
    """Whether two functions come from the same definition."""
    if one is other:
        return True
    if one.__code__.co_qualname != other.__code__.co_qualname or _origin(one) != _origin(other):
        return False
    # A decorator that is applied twice in one run of a file makes two tools.
    pairs = zip(_definitions(one), _definitions(other), strict=True)
    return any(ours is not theirs for ours, theirs in pairs)


_lock = threading.RLock()
# The functions that we have been asked about, each with its other copies.
_copies: WeakKeyDictionary[FunctionType, WeakSet[FunctionType]] = WeakKeyDictionary()
_files: set[str] = set()
_file_names: set[str] = set()
# For each open block: its functions, and what releases their copies.
_blocks: dict[ExitStack, Collection[FunctionType]] = {}


def _search(functions: Collection[FunctionType]) -> None:
    """Look through all of memory: a reloaded module no longer holds its earlier functions."""
    names = {function.__code__.co_name for function in functions}
    # Every function refers to the builtins. Asking for those takes half the time of listing all.
    for found in gc.get_referrers(vars(builtins)):
        is_namesake = type(found) is FunctionType and found.__code__.co_name in names
        if not is_namesake or is_original(found):
            continue
        for function in functions:
            if found is not function and are_copies(function, found):
                _copies[function].add(found)


def _take_over_copies(block: ExitStack) -> None:
    for function in _blocks[block]:
        for other in list(_copies.get(function, ())):
            block.enter_context(taken_over(other))


def _new_loader(initialise: Original, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    """Search again after a file that we follow has run. Other imports are left as they are."""
    initialise(loader, *args, **kwargs)
    path = loader.path
    if not (isinstance(path, str) and os.path.basename(path) in _file_names):
        return

    def run_module(module: ModuleType) -> None:
        type(loader).exec_module(loader, module)
        with _lock:
            _search(list(_copies))
            for block in _blocks:
                _take_over_copies(block)

    if _real_path(path) in _files:
        loader.exec_module = run_module


# It stays in place, because a fixture may make a copy between two blocks.
_LOADERS = CallPatch(SourceFileLoader, "__init__", _new_loader, in_subclass=True)


@contextmanager
def copies_taken_over(functions: Collection[FunctionType]) -> Iterator[None]:
    """During a block, take over each copy of some functions, also one that the block makes."""
    with ExitStack() as block:
        with _lock:
            new = [f for f in functions if f not in _copies and any(_definitions(f))]
            for function in new:
                _copies[function] = WeakSet()
                for definition in _definitions(function):
                    _files.add(_place(definition)[0])
                    _file_names.add(os.path.basename(definition.__code__.co_filename))
            if new:
                _LOADERS.apply()
                _search(new)
            _blocks[block] = functions
            _take_over_copies(block)
        try:
            yield
        finally:
            with _lock:
                del _blocks[block]
