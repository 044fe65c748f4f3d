"""Let the handlers change the environment of a child process, and not that of this one."""

import inspect
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch, copy_of_environment
from agentic_test.wire import scope
from agentic_test.wire.calls import Handler, Layer, is_sending
from agentic_test.wire.collector import tick
from agentic_test.wire.patch_table import check_module, real_class

_lock = threading.RLock()
# The tick at which any thread last started a child.
last_start = -1


class ChildRouter(Handler):
    """A handler that sends the calls of its block's children elsewhere."""

    def route_child(self, environment: Mapping[str, str], command: Any) -> dict[str, str]:
        """The variables to set for a child. `command` is None for one of multiprocessing."""
        raise NotImplementedError

    def note_child(self) -> None:
        """Learn that a child is about to start, even if it needs no variables."""


def _begin_child() -> ChildRouter | None:
    """Note that a child is about to start, and return the innermost router, if there is one."""
    global last_start
    last_start = tick()
    found = [handler for handler in scope.owners()[0] if isinstance(handler, ChildRouter)]
    if is_sending.get() or not found or found[-1].in_forked_child:
        return None
    found[-1].note_child()
    return found[-1]


def _as_text(environment: Mapping[Any, Any]) -> dict[str, str]:
    """An environment whose names and values may have been given as bytes."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}


def _changes(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to set for a child. The innermost cassette decides, or else the run."""
    if is_sending.get():
        return {}
    handlers = [*scope.everywhere, *scope.outlived(), *scope.owners()[0]]
    for handler in reversed(handlers):
        if handler.layer is Layer.OUTSIDE or (
            handler.layer is Layer.CASSETTE and handler.hides_others
        ):
            return handler.child_variables(environment)
    return {}


def _with_env(start: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Call `Popen.__init__`, whose `env` may also be given by position."""
    router = _begin_child()
    command = args[1] if len(args) > 1 else kwargs.get("args", "")
    if "env" not in kwargs and len(args) > 2:
        bound = inspect.signature(start).bind(*args, **kwargs)
        if "env" in bound.arguments:
            bound.arguments["env"] = _changed(bound.arguments["env"], router, command)
            return start(*bound.args, **bound.kwargs)
    given = kwargs.get("env")
    if (changed := _changed(given, router, command)) is not given:
        kwargs["env"] = changed
    return start(*args, **kwargs)


def _changed(given: Any, router: ChildRouter | None = None, command: Any = None) -> Any:
    environment = copy_of_environment() if given is None else _as_text(given)
    routes = router.route_child(environment, command) if router else {}
    if changes := routes | _changes(environment | routes):
        return environment | changes
    return given


def _spawn(spawn: Original, path: Any, argv: Any, env: Any, **options: Any) -> Any:
    return spawn(path, argv, _changed(env), **options)


def _system(system: Original, command: Any) -> Any:
    if not (_begin_child() or _changes(copy_of_environment())):
        return system(command)
    return _system_through_popen(command)


def _system_through_popen(command: Any) -> int:
    """Like `os.system`, whose child's environment we could not change."""
    code = subprocess.call(command, shell=True)
    if os.name == "nt":
        return code
    if code < 0:
        return -code
    return code << 8  # The form of a wait status.


@contextmanager
def _inherited(values: dict[str, str]) -> Iterator[None]:
    """Change what a new process inherits, and not `os.environ`, which our own clients read."""
    with _lock:
        try:
            for name, value in values.items():
                os.putenv(name, value)
            yield
        finally:
            for name in values:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)


class _Variables:
    """Sets variables in the process that unpickles it, which a fork server may have started."""

    def __init__(self, values: dict[str, str]) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_variables, (self._values,)


def _set_variables(values: dict[str, str]) -> None:
    os.environ.update(values)


def _start_method(process: Any) -> str:
    """How multiprocessing will start a process."""
    method = getattr(process, "_start_method", None)
    return str(method or sys.modules["multiprocessing"].get_start_method())


def _start(start: Original, process: Any) -> Any:
    values = _changes(environment := copy_of_environment())
    if router := _begin_child():
        check_module("multiprocessing.context")
        if _start_method(process) != "fork":
            values |= router.route_child(environment, None)
    if not values:
        return start(process)
    # It must be unpickled first: importing the target's module may make a client.
    process.__dict__ = {"_agentic_test_variables": _Variables(values), **vars(process)}
    # A forked child keeps our handlers. A fork server outlives the block, and must not keep this.
    if _start_method(process) != "spawn":
        return start(process)
    with _inherited(values):
        return start(process)


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `multiprocessing.process`, or for `os`, which include `subprocess`."""
    if module.__name__ == "multiprocessing.process":
        return [CallPatch(module.BaseProcess, "start", _start)]
    made: list[Patch] = [CallPatch(os, "system", _system)]
    made += [CallPatch(kind, "__init__", _with_env) for kind in real_class("subprocess", "Popen")]
    if hasattr(os, "posix_spawnp"):
        made += [CallPatch(os, name, _spawn) for name in ("posix_spawn", "posix_spawnp")]
    return made
