"""Keep a recorded tool under test: store and check the fingerprints of the code that it ran."""

import builtins
import inspect
import shlex
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from agentic_test.cassette.interactions import ToolRun
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.wording import record_command
from agentic_test.errors import CassetteMismatchError
from agentic_test.files import digest_of
from agentic_test.project.code import (
    code_in_file,
    definitions_of,
    last_name,
    was_edited_after_import,
)
from agentic_test.project.run_stats import Miss
from agentic_test.project.settings import find_project
from agentic_test.project.sources import Fingerprint, Sources, sources_of
from agentic_test.tools.fingerprint_facts import KIND, read_lines, to_lines
from agentic_test.tools.targets import functions_in
from agentic_test.wire.tool_dispatch import ToolUse

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

_PLACES_SHOWN = 5
# The hash of code whose source is gone. It matches nothing.
_UNKNOWN = "unknown"


def _own_functions(use: ToolUse) -> list[FunctionType]:
    if use.function:
        return [use.function]
    # A subclass of LangChain's BaseTool has its code in these methods.
    holders = use.tool, getattr(use.tool, "_run", None), getattr(use.tool, "_arun", None)
    return [function for holder in holders for function in functions_in(holder)]


def _is_cache(value: object) -> bool:
    return hasattr(type(value), "cache_info")


def _methods(value: object, names: Collection[str]) -> list[Any]:
    """The functions to which these names lead in a class, or in the class of an object."""
    kind = value if issubclass(type(value), type) else type(value)
    found = (inspect.getattr_static(kind, name, None) for name in sorted(names))
    return [method for method in found if type(method) is FunctionType]


class _Reached(NamedTuple):
    """The fingerprints of each function that a tool leads to, and the names that lead nowhere."""

    functions: list[set[Fingerprint]]
    undefined: list[str]


def _reach(tool: list[FunctionType], names: Collection[str], sources: Sources) -> _Reached:
    """A tool's functions, and those of the project that they call by these names or by a cache.

    The files cannot show that a name now leads to another function, and a cache hides a call.
    """
    reached = _Reached([], [])
    functions = [one for one in tool if sources.users_path(one.__code__.co_filename)]
    for function in functions:
        code, known = function.__code__, function.__globals__
        if not (definitions := definitions_of(code)):
            continue
        reached.functions.append({sources.fingerprint(code.co_filename, d) for d in definitions})
        for name, attribute in definitions[0].reads:
            if name in code.co_freevars:
                continue
            holder = known
            if attribute and type(known.get(name)) is ModuleType:
                name, holder = attribute, vars(known[name])
            value = holder.get(name)
            is_defined = name in holder or "__getattr__" in holder or hasattr(builtins, name)
            if name in names and not is_defined:
                reached.undefined.append(name)
            called = _methods(value, names)
            if _is_cache(value) or (name in names and type(value) is FunctionType):
                called = [value]
            for inner in map(inspect.unwrap, called):
                is_new = type(inner) is FunctionType and inner not in functions
                if is_new and sources.is_own(inner.__code__.co_filename):
                    functions.append(inner)
    return reached


def _top_folder(file: Path) -> Path:
    """The folder of a module, or of the outermost package around it."""
    folder = file.parent
    while (folder.parent / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


def _fingerprints_of(
    tool: list[FunctionType], ran: Iterable[CodeType], sources: Sources
) -> set[Fingerprint]:
    """The project's functions that ran. A tool that lies elsewhere brings its own package."""
    paths = (sources.users_path(function.__code__.co_filename) for function in tool)
    homes = [_top_folder(path) for path in paths if path]
    found: set[Fingerprint] = set()
    for code in ran:
        file = code.co_filename
        path = sources.users_path(file)
        if path and (sources.is_own(file) or any(map(path.is_relative_to, homes))):
            some = {sources.fingerprint(file, one) for one in definitions_of(code)}
            if some and was_edited_after_import(code):
                some = {one._replace(hash=_UNKNOWN) for one in some}
            found |= some
    # The fingerprint of a function covers those inside it.
    places = {one.place for one in found}
    found = {one for one in found if one.place.rpartition(".")[0] not in places}
    while True:  # Replay follows the names in the same way, and must meet nothing new.
        reached = _reach(tool, {last_name(one.name) for one in found}, sources)
        if not (new := set[Fingerprint]().union(*reached.functions) - found):
            return found
        found |= new


class ToolFingerprints:
    """Stores and checks the fingerprints of the tools in one cassette."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._lookup = recorder, recorder.lookup
        self._new: dict[str, Any] = {}
        self._checked: set[tuple[object, ...]] = set()

    @cached_property
    def _sources(self) -> Sources:
        return sources_of((self._recorder.options.project or find_project()).root)

    def _stored(self, name: str) -> list[Fingerprint]:
        return read_lines(self._lookup.stored_facts.get(KIND, {}).get(name), "functions")

    def any_changed(self) -> bool:
        """Whether the code of any recorded tool has changed. It needs no tool to be called."""
        index = self._lookup.index
        visible = (run for n, run in enumerate(index.recordings) if n not in index.hidden)
        names = {run.code for run in visible if isinstance(run, ToolRun) and run.code}
        stored = [self._stored(name) for name in names]
        return not all(some and all(map(self._sources.is_unchanged, some)) for some in stored)

    def check(self, use: ToolUse, recording: ToolRun) -> None:
        """Raise if the tool has changed since the recording, unless stale ones are allowed."""
        if not recording.code:
            return
        tool = _own_functions(use)
        if (key := (recording.code, *tool)) in self._checked:
            return
        if miss := self._miss(use.name, tool, self._stored(recording.code)):
            if not self._recorder.options.resolved_mode.allow_stale:
                raise miss
            self._lookup.stale = self._lookup.stale or miss
            for listener in self._lookup.run.on_stale:
                listener(Miss.of(miss))
        self._checked.add(key)

    def _miss(
        self, name: str, tool: list[FunctionType], stored: list[Fingerprint]
    ) -> CassetteMismatchError | None:
        if not stored:
            return self._stale(name, "its fingerprints are missing from the file")
        reached = _reach(tool, {last_name(one.name) for one in stored}, self._sources)
        # The tool's own function is known here, whatever its name and its file have become.
        itself = {one.hash for some in reached.functions[: len(tool)] for one in some}
        changed = [
            one.place
            for one in stored
            if not (one.hash in itself or self._sources.is_unchanged(one))
        ]
        if changed := list(dict.fromkeys(changed)):
            places = ", ".join(changed[:_PLACES_SHOWN])
            if more := changed[_PLACES_SHOWN:]:
                places += f" and {len(more)} more"
            return self._stale(name, f"{places} changed", can_renew=True)
        hashes = {one.hash for one in stored}
        for some in reached.functions:
            if hashes.isdisjoint(one.hash for one in some):
                return self._stale(name, f"it now uses {min(some).place}")
        for undefined in reached.undefined:
            if any(one.name == undefined for one in stored):
                return self._stale(name, f"{undefined} is no longer defined where it is called")
        return None

    def _stale(self, tool: str, what: str, *, can_renew: bool = False) -> CassetteMismatchError:
        options, name = self._recorder.options, self._recorder.name
        update = options.remedy or record_command(options.resolved_mode, "AGENTIC_MODE=update")
        lines = [
            f"The recording of the tool {tool} in {name} is stale: {what}.",
            f"Run the tools again, and replay the model calls that still match: {update}",
        ]
        if can_renew:
            renew = f"agentic-test cassette renew {shlex.quote(name)}"
            lines.append(f"If the edit cannot change what the tool does: {renew}")
        return CassetteMismatchError("\n".join(lines), cause=f"the tool `{tool}` is stale: {what}")

    def watch(self, use: ToolUse) -> Callable[[], str]:
        """Note the code that a live call runs. Returns a function that gives its `ToolRun.code`."""
        if use.mcp:
            return str
        from agentic_test.wire.code_watch import watching

        seen: dict[int, CodeType] = {}
        use.around.append(watching(seen, partial(self._assume_all_has_run, seen)))
        return partial(self._store, use, seen)

    def _assume_all_has_run(self, seen: dict[int, CodeType]) -> None:
        """We have lost sight of a tool, so an edit of any imported function makes it stale."""
        for file in filter(self._sources.is_own, self._sources.imported_files()):
            with suppress(OSError, SyntaxError, ValueError):
                seen |= {id(code): code for code in code_in_file(file)}

    def _store(self, use: ToolUse, seen: dict[int, CodeType]) -> str:
        found = _fingerprints_of(_own_functions(use), seen.copy().values(), self._sources)
        if not found:
            return ""
        # A function whose path is redacted is later found like one that has moved.
        redactor = self._recorder.redactor()
        lines = to_lines(one._replace(file=redactor.text(one.file)) for one in found)
        name = digest_of(*lines)[:12]
        self._new[name] = {"functions": lines}
        return name

    def finish(self) -> None:
        """Set the facts to save: the entries of this run's calls, whether live or replayed."""
        stored = self._lookup.stored_facts.get(KIND, {})
        kept = [call.recording for call in self._recorder.calls]
        if not self._lookup.stored or self._lookup.stored.incomplete:
            kept += self._lookup.index.recordings  # An unfinished run keeps the unused ones too.
        names = {one.code for one in kept if isinstance(one, ToolRun)}
        entries = {name: stored[name] for name in names & stored.keys()} | self._new
        if entries or stored:
            self._lookup.facts[KIND] = dict(sorted(entries.items()))
