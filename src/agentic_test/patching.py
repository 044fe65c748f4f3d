"""Replace attributes and environment variables while someone needs them, then restore them.

Everything that this package patches goes through `Patcher`: HTTP libraries, threads, `sleep`,
placeholder keys and the code of mocked functions.
"""

import functools
import importlib
import inspect
import operator
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import FunctionType, MethodDescriptorType, ModuleType
from typing import Any, Protocol


class Patch(Protocol):
    """One change that can be made and undone. Doing either twice is harmless."""

    def apply(self) -> None:
        """Make the change, unless it is already in place."""

    def remove(self) -> None:
        """Undo the change, unless someone else has changed the same thing since."""


def _as_function(value: Any) -> Any:
    """A class's attribute as a function that takes the instance first.

    wrapt, which OpenTelemetry uses, and vcrpy replace methods with objects that work only if bound.
    """
    # Not isinstance: a proxy claims to be the function inside it.
    is_plain = type(value) in (FunctionType, MethodDescriptorType)
    if is_plain or isinstance(value, classmethod | staticmethod | property):
        return value
    if not hasattr(type(value), "__get__"):
        return value

    @functools.wraps(value, updated=())
    def method(instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return value.__get__(instance, type(instance))(*args, **kwargs)

    return method


# The attribute in which a function that we have put in place holds what it wraps.
_WRAPPED = "_agentic_test_wrapped"


def _our_layers(value: object) -> Iterator[object]:
    """A value, and what lies beneath it for as long as the wrappers are those of our patches."""
    for _ in range(8):  # No name has that many of our patches.
        yield value
        link = vars(value).get(_WRAPPED) if type(value) is FunctionType else None
        if not (link and link[0] is value):
            return
        value = link[1]


class AttributePatch:
    """Replaces `owner.name` with `wrap(current value)`.

    If another library wraps our replacement, we cannot remove ours without removing theirs, so
    ours stays. A replacement must therefore behave like the original while nobody needs it, and
    must still be correct when it ends up in the chain twice.
    """

    def __init__(
        self, owner: object, name: str, wrap: Callable[[Any], Any], *, in_subclass: bool = False
    ) -> None:
        # With `in_subclass`, an inherited method is overridden in `owner`, and its base is spared.
        self._overrides = in_subclass and name not in vars(owner)
        if isinstance(owner, type) and not in_subclass:
            # gevent replaces threading.Thread with a subclass that inherits `start`.
            owner = next((base for base in owner.__mro__ if name in vars(base)), owner)
        self._owner, self._name, self._wrap = owner, name, wrap
        # A class's own attributes are read from here, because getattr would bind a descriptor.
        self._own: Mapping[str, Any] = vars(owner) if isinstance(owner, type) else {}
        self._current()  # If the name is missing, whoever makes the patch must get the error.
        # Each replacement that may still be in place, with the value that it replaced.
        self._replaced: list[tuple[object, object]] = []
        # The latest such pair. Every test applies the patch again, mostly to the same value.
        self._last: tuple[object, object] | None = None

    def _current(self) -> Any:
        if self._name in self._own:
            return self._own[self._name]
        return getattr(self._owner, self._name)

    def _is_beneath(self, current: object) -> bool:
        """Two of our patches may overlap in any order, and must not wrap each other again."""
        # Compare by identity: a proxy, such as wrapt's, is equal to the function inside it.
        return any(layer is ours for layer in _our_layers(current) for ours, _ in self._replaced)

    def place(self) -> tuple[Mapping[str, Any], str, object] | None:
        """The namespace, the name and the value that show the patch to be in place, if any do."""
        namespace = getattr(self._owner, "__dict__", {})
        value = namespace.get(self._name)
        return (namespace, self._name, value) if self._is_beneath(value) else None

    def apply(self) -> None:
        """Wrap the current value, unless it is our replacement."""
        current = self._current()
        if self._replaced and (current is self._replaced[-1][0] or self._is_beneath(current)):
            return
        if self._last is None or self._last[1] is not current:
            if isinstance(self._owner, type):
                replacement = self._wrap(_as_function(current))
            else:
                replacement = self._wrap(current)
            if isinstance(replacement, FunctionType):
                functools.update_wrapper(replacement, current, updated=())
                # It names itself too, because `functools.wraps` copies it to others' wrappers.
                vars(replacement)[_WRAPPED] = replacement, current
            self._last = replacement, current
        self._replaced.append(self._last)
        setattr(self._owner, self._name, self._last[0])

    def remove(self) -> None:
        """Restore the earlier value, if the current one is our replacement."""
        current = self._current()
        owner: Any = self._owner
        for index, (replacement, original) in enumerate(self._replaced):
            if current is replacement:
                if self._overrides and original is getattr(super(owner, owner), self._name):
                    delattr(owner, self._name)
                else:
                    setattr(owner, self._name, original)
                del self._replaced[index]
                return


# CPython's Py_TPFLAGS_IMMUTABLETYPE.
_IMMUTABLE_TYPE = 1 << 8
# The function that a `CallPatch` has replaced.
Original = Callable[..., Any]


def wrapped(function: Callable[..., Any], original: Original) -> Callable[..., Any]:
    """`function` with `original` as its first argument. Unlike a partial, it can be a method."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return function(original, *args, **kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return await function(original, *args, **kwargs)

    return async_wrapper if inspect.iscoroutinefunction(function) else wrapper


class CallPatch(AttributePatch):
    """Sends the calls of `owner.name` to `function`, with the original as its first argument."""

    def __init__(self, owner: object, name: str, function: Any, *, in_subclass: bool = False):
        super().__init__(owner, name, functools.partial(wrapped, function), in_subclass=in_subclass)


def call_patches(kind: type, **functions: Any) -> list[Patch]:
    """A `CallPatch` for each method. A class in C, such as gevent's Queue, cannot have any."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return []
    return [CallPatch(kind, name, function) for name, function in functions.items()]


def copy_of_environment() -> dict[str, str]:
    """`dict(os.environ)` raises if another thread removes a variable, as our own patches do."""
    values = ((name, os.environ.get(name)) for name in os.environ)
    return {name: value for name, value in values if value is not None}


@dataclass(frozen=True)
class EnvironmentPatch:
    """Gives a value to each of these environment variables that is unset or empty.

    Empty counts as unset because CI gives an empty variable to a job that may not read a secret.
    """

    defaults: tuple[tuple[str, str], ...]
    # For each variable that was set: its earlier value, and ours.
    _replaced: dict[str, tuple[str | None, str]] = field(default_factory=dict, compare=False)

    def apply(self) -> None:
        """Set the variables that have no value."""
        for name, value in self.defaults:
            if not (before := os.environ.get(name)):
                os.environ[name] = value
                self._replaced[name] = before, value

    def remove(self) -> None:
        """Restore the variables that still have our value."""
        for name, (before, value) in self._replaced.items():
            if os.environ.get(name) != value:
                continue
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before
        self._replaced.clear()


@contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    """Give environment variables these values during a block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


PatchFactory = Callable[[ModuleType], Sequence[Patch]]


class _Snapshot:
    """Some applied patches and watched modules, in a form that is quick to compare with now."""

    def __init__(self, patches: Sequence[Patch], modules: Mapping[str, object]) -> None:
        self._modules = modules
        self._places: list[tuple[Mapping[str, Any], str, object]] = []
        # The patches of which it can say nothing.
        self.others: list[Patch] = []
        for patch in patches:
            if isinstance(patch, AttributePatch) and (place := patch.place()):
                self._places.append(place)
            else:
                self.others.append(patch)

    def is_current(self) -> bool:
        """Whether each patch is still in place, and no watched module has come or gone."""
        for namespace, name, value in self._places:
            if name not in namespace or namespace[name] is not value:
                return False
        return all(map(operator.is_, map(sys.modules.get, self._modules), self._modules.values()))


class Patcher:
    """Keeps a group of patches in place from the first `held` block until the last one ends.

    Blocks may overlap in any order and in any thread. `on_import` maps a module's name to a
    function that makes the patches for it. The patcher never imports such a module: it patches
    it at once if it is already imported, and otherwise when someone imports it.

    Tests put mocks into `sys.modules`, and drop modules that other code goes on using. So from its
    first block on, the patcher watches imports and remembers every real module that it has seen.
    """

    def __init__(
        self, *patches: Patch, on_import: Mapping[str, PatchFactory] | None = None
    ) -> None:
        self._patches = list(patches)
        self._factories = on_import or {}
        self._hook = _ImportHook(self._factories, self._on_import) if on_import else None
        # The modules whose patches are in `_patches`, by id.
        self._modules: dict[int, ModuleType] = {}
        # Equal patches are applied once, so each maps to the instance that was applied.
        self._applied: dict[Patch, Patch] = {}
        self._users = 0
        # An eval run enters a block for each attempt, and mostly nothing has changed in between.
        self._snapshot: _Snapshot | None = None
        self._lock = threading.RLock()

    @property
    def is_held(self) -> bool:
        """Whether any `held` block is open."""
        return self._users > 0

    @contextmanager
    def held(self, *more: Patch) -> Iterator[None]:
        """Keep the patches in place during a block. `more` joins them until the last block ends."""
        with self._lock:
            self._users += 1
            if self._hook:
                self._hook.install()
        try:
            # Check on every entry: another library may have removed our patch along with its own.
            if (snapshot := self._snapshot) and snapshot.is_current():
                self._apply((*snapshot.others, *more))
            else:
                self._apply_all(more)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._snapshot = None
                while self._applied and not self._users:
                    self._applied.popitem()[1].remove()

    def _apply_all(self, more: Sequence[Patch]) -> None:
        # This is read first, so that a module which appears meanwhile outdates the snapshot.
        modules = {name: sys.modules.get(name) for name in self._factories}
        self._add_imported_modules()
        with self._lock:
            self._apply((*self._patches, *more))
            if self._users > 1:
                self._snapshot = _Snapshot([self._applied[p] for p in self._patches], modules)

    def _apply(self, patches: Sequence[Patch]) -> None:
        with self._lock:
            if self._users:
                for patch in patches:
                    self._applied.setdefault(patch, patch).apply()

    def _add_imported_modules(self) -> None:
        for name in self._factories:
            module = sys.modules.get(name)
            if id(module) in self._modules or (module is None and name not in _IMPORT_LOCKS):
                continue
            if _is_real(module) or name not in sys.modules:
                with suppress(ModuleNotFoundError):  # The other thread's import may fail.
                    module = importlib.import_module(name)  # It waits for that thread to finish.
                if module is not None:
                    self._add(name, module)

    def _on_import(self, name: str, module: ModuleType) -> None:
        try:
            self._add(name, module)
        except Exception:
            if self._users:  # Otherwise the import is not ours to break. The next block will raise.
                raise

    def _add(self, name: str, module: ModuleType) -> None:
        # The factory may import, so it runs without our lock, which an importing thread may want.
        patches = self._factories[name](module)
        with self._lock:
            if id(module) not in self._modules:
                self._modules[id(module)] = module
                self._patches += patches
                self._snapshot = None
                self._apply(patches)


# The names of the modules that some thread is importing. There is no public way to ask for them.
_IMPORT_LOCKS: Container[str] = getattr(sys.modules["_frozen_importlib"], "_module_locks", ())


def _is_real(module: object) -> bool:
    """Whether an entry of `sys.modules` was imported, and is not a test's stub."""
    return issubclass(type(module), ModuleType) and getattr(module, "__spec__", None) is not None


class _ImportHook:
    """A finder on `sys.meta_path` that reports when one of some modules has been imported."""

    def __init__(self, names: Container[str], imported: Callable[[str, ModuleType], None]) -> None:
        self._names, self._imported = names, imported
        self._searching: set[str] = set()

    def _other_finders(self) -> list[Any]:
        return [finder for finder in sys.meta_path if finder is not self]

    def install(self) -> None:
        # Assign a new list: changing the old one could make an import in another thread skip a
        # finder.
        if sys.meta_path[0] is not self:
            sys.meta_path = [self, *self._other_finders()]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or name in self._searching:
            return None
        self._searching.add(name)  # Another hook like this one may ask all finders again.
        try:
            finders = [finder for finder in self._other_finders() if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _ReportingLoader(spec.loader, functools.partial(self._imported, name))
        return spec  # type: ignore[no-any-return]


class _ReportingLoader:
    """Runs a module with its real loader, and then reports it."""

    def __init__(self, loader: Any, imported: Callable[[ModuleType], None]) -> None:
        self._loader, self._imported = loader, imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._imported(module)
