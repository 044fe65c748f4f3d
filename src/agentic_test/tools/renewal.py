"""Renew the fingerprints of recorded tools offline, after an edit that the user calls harmless."""

import builtins
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from agentic_test.cassette.interactions import Contents
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.errors import CassetteError
from agentic_test.files import shown
from agentic_test.project.code import (
    Definition,
    all_definitions_in,
    definitions_in,
    last_name,
    parses,
)
from agentic_test.project.settings import find_project
from agentic_test.project.sources import Fingerprint, Sources, sources_of
from agentic_test.tools.fingerprint_facts import KIND, entries_in_use, read_lines, to_lines

_GONE = "gone"


def _sources_for(path: Path, stored: list[Fingerprint]) -> Sources:
    """Of the cassette's project and the current one, that which has more of the functions."""
    both = [sources_of(find_project(start).root) for start in (None, path.parent)]
    return max(both, key=lambda sources: sum(bool(sources.in_place(one)) for one in stored))


def _successors(stored: Fingerprint, sources: Sources) -> list[tuple[str, Definition]]:
    """What a changed function may have become, each with its file."""
    file = sources.path_of(stored)
    if in_place := sources.in_place(stored):
        return [(file, definition) for definition in in_place]
    if Path(file).exists() and not parses(file):
        raise CassetteError(f"{stored.file} is not valid Python")
    named = list(sources.anywhere(stored))
    renamed = [(file, one) for one in all_definitions_in(file) if one.hash == stored.hash]
    return renamed or [pair for pair in named if pair[1].name == stored.name] or named


def _named_by(
    file: str, function: Definition, sources: Sources
) -> Iterator[tuple[str, Definition]]:
    """The project's functions that a function names, each with its file."""
    for name, attribute in function.reads:
        wanted = name
        if name in ("self", "cls"):
            wanted = f"{function.name.rpartition('.')[0]}.{attribute}"
        beside = [one for one in definitions_in(file, last_name(wanted)) if one.name == wanted]
        yield from ((file, one) for one in beside)
        if not (beside or hasattr(builtins, name)):  # It is imported, or it is a module's.
            imported = Fingerprint("", sources.fingerprint(file, function).file, attribute or name)
            yield from (
                pair for pair in sources.anywhere(imported) if pair[1].name == imported.name
            )


def _with_helpers(file: str, function: Definition, sources: Sources) -> Iterable[Fingerprint]:
    """A function, and those that it names: the edit may have made, moved or renamed one."""
    found, waiting = set[Fingerprint](), [(file, function)]
    for pair in waiting:
        if (fingerprint := sources.fingerprint(*pair)) not in found:
            found.add(fingerprint)
            waiting += _named_by(*pair, sources)
    return found


def _renewed(entry: object, changed: list[Fingerprint], sources: Sources) -> dict[str, list[str]]:
    kept = {one for one in read_lines(entry, "functions") if one not in changed}
    marks = {one for one in read_lines(entry, "renewed") if one not in changed}
    for old in changed:
        successors = _successors(old, sources)
        marks.update(sources.fingerprint(*pair) for pair in successors)
        if not successors:
            marks.add(old._replace(hash=_GONE))
        for file, function in successors:
            kept.update(_with_helpers(file, function, sources))
    if not kept:
        raise CassetteError(f"{changed[0].place} was not found, and nothing else of its tool")
    return {"functions": to_lines(kept), "renewed": to_lines(marks)}


def renew(path: Path) -> list[str]:
    """Renew one cassette, and return the functions that had changed. With none it is left alone."""
    file = CassetteFile(path.absolute())
    with file.locked():
        contents = file.read_target() or Contents([])
        entries, places = {}, set[str]()
        for name, entry in entries_in_use(contents).items():
            stored = read_lines(entry, "functions")
            sources = _sources_for(path, stored)
            if changed := [one for one in stored if not sources.is_unchanged(one)]:
                try:
                    entries[name] = _renewed(entry, changed, sources)
                except CassetteError as error:
                    raise CassetteError(
                        f"{shown(path)} was not renewed: {error}. Correct that, or run its test "
                        "with the mode update."
                    ) from None
                places.update(one.place for one in changed)
        if entries:
            facts = contents.facts | {KIND: contents.facts[KIND] | entries}
            file.write(replace(contents, facts=facts))
    return sorted(places)
