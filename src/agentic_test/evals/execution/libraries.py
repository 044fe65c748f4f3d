"""Import the libraries that we load on demand, so that no attempt sees one half imported.

An `import` statement waits for another thread's import, but a look into `sys.modules` does not,
and openai looks for httpx there on each call. So what a plan needs is imported before its threads
start. What cannot be foreseen is imported under a guard: above all deepdiff, which explains a miss
and would slow the start of every replay that has none.
"""

import importlib.util
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from agentic_test.evals.agents.simulated_user import SimulatedUser
from agentic_test.evals.checks.check import Check, libraries_of
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.planner import PlannedCase
from agentic_test.evals.judging.models import libraries_of_model
from agentic_test.project.mode_names import CassetteMode
from agentic_test.trace.cost import has_prices
from agentic_test.wire.client import http_client

# Every library that our code imports on demand while attempts may be running.
ON_DEMAND = frozenset(
    (
        "deepdiff",
        "filelock",
        "genai_prices",
        "h11",
        "httpx",
        "json_repair",
        "agentic_test.json_paths",
        "jsonschema",
    )
)


def _only_replays(plan: Sequence[PlannedCase], mode: CassetteMode) -> bool:
    def has_takes(planned: PlannedCase) -> bool:
        if planned.takes is None:
            return False
        return mode is CassetteMode.REPLAY or all(
            planned.takes.has_take(number + 1) for number in range(planned.result.repeats)
        )

    return mode in (CassetteMode.REPLAY, CassetteMode.AUTO) and all(map(has_takes, plan))


def import_libraries(plan: Sequence[PlannedCase], options: RunOptions) -> None:
    """Import what the attempts of this plan will need."""
    plan = [planned for planned in plan if planned.case.enabled]
    names: set[str] = set()
    for step in (step for planned in plan for step in planned.case.steps):
        if isinstance(step, Check):
            names.update(libraries_of(step))
        elif isinstance(step, SimulatedUser):
            names.update(libraries_of_model(step.model))
    kinds = {planned.agent.kind for planned in plan}
    goes_live = not _only_replays(plan, options.cassette.resolved_mode.mode)
    has_proxy = "command" in kinds or options.cassette.subprocesses
    if "httpx" in names or has_proxy or "url" in kinds:
        # httpx imports its transport's libraries as a client is made. If that fails, the attempt
        # that needs the client will say why.
        with suppress(Exception):
            http_client()
    if goes_live:
        names.add("httpx")  # It decompresses answers, whichever client received them.
        if any(planned.takes for planned in plan):
            names.add("filelock")
    for name in sorted(names):
        importlib.import_module(name)
    if kinds != {"url"} or "httpx" in names:
        has_prices()  # Each result has the cost of its model calls.


class _HalfImported(ModuleType):
    """The class of a package during its import. Another thread waits for what it still lacks."""

    def __getattr__(self, name: str) -> Any:
        __import__(self.__name__)  # In the importing thread, this returns at once.
        return ModuleType.__getattribute__(self, name)  # By now it may be a plain module.


class _Guard:
    """A finder that guards the libraries in ON_DEMAND, and the packages that they import."""

    def __init__(self) -> None:
        self.thread = threading.local()
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name in ON_DEMAND or getattr(self.thread, "is_importing", False)
        if not is_ours or "." in name or name in self._searching or name in sys.modules:
            return None
        self._searching.add(name)  # The search asks every finder, and so this one again.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _GuardingLoader(spec.loader, self.thread)  # type: ignore[assignment]
        return spec


class _GuardingLoader:
    """Runs a package with its real loader, as a `_HalfImported`."""

    def __init__(self, loader: Any, thread: threading.local) -> None:
        self._loader, self._thread = loader, thread

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        was_importing = getattr(self._thread, "is_importing", False)
        self._thread.is_importing = True
        if type(module) is ModuleType:
            module.__class__ = _HalfImported
        try:
            self._loader.exec_module(module)
        finally:
            self._thread.is_importing = was_importing
            if type(module) is _HalfImported:
                module.__class__ = ModuleType  # type: ignore[assignment]


@contextmanager
def guarding_imports() -> Iterator[None]:
    """A block in which any thread may safely import one of our libraries."""
    guard = _Guard()
    # Assign new lists: changing the old one could make another thread's import skip a finder.
    sys.meta_path = [guard, *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not guard]
