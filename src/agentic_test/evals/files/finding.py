"""Find eval files, and the mocks that they share."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agentic_test.errors import InputError
from agentic_test.files import decode_text, shown
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean

SUFFIXES = (".json", ".yaml", ".yml")
# Where `generate` leaves its proposals.
REVIEW = "_review"
_ALSO_SEARCHED = "resolido-tests"


def eval_folders(project: Project) -> list[Path]:
    """The folders in which eval files are looked for."""
    named = [project.root / folder for folder in project.settings.evals]
    also = project.root / _ALSO_SEARCHED
    if also.is_dir() and also not in named:
        named.append(also)
    return named


def is_eval_name(path: Path) -> bool:
    """Whether a file with this name can be an eval file."""
    other = path.stem == "mocks" or path.stem.endswith(".schema") or path.name.startswith(".")
    return path.suffix.lower() in SUFFIXES and not other


def is_json_list(path: Path) -> bool:
    """Whether a file holds a JSON list. A dataset may, and an eval file never does."""
    with suppress(OSError), path.open("rb") as file:
        return (
            path.suffix.lower() == ".json"
            and decode_text(file.read(256), "ignore").lstrip()[:1] == "["
        )
    return False


def is_skipped_folder(name: str) -> bool:
    """Whether a folder with this name is never searched."""
    return name in (REVIEW, "cassettes", "node_modules", "__pycache__") or name.startswith(".")


def is_eval_file(project: Project, path: Path) -> bool:
    """Whether `agentic-test run` would find this file."""
    return (
        is_eval_name(path)
        and not is_json_list(path)
        and any(
            path.is_relative_to(folder)
            and not any(map(is_skipped_folder, path.relative_to(folder).parts))
            for folder in eval_folders(project)
        )
    )


def _in_folder(folder: Path) -> Iterator[Path]:
    """The eval files under a folder. Links are followed, unless they lead in a circle."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise InputError(
                f"Cannot read the folder {shown(Path(error.filename))}: {error.strerror}."
            )

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents)}
        folders[:] = sorted(
            name
            for name in folders
            if not (is_skipped_folder(name) or (here / name).resolve() in above)
        )
        for link in (here / name for name in sorted(names) if not is_skipped_folder(name)):
            if link.suffix.lower() in ("", *SUFFIXES) and not link.exists():
                raise InputError(
                    f"{shown(link)} is a link that leads nowhere. Repair it or remove it."
                )
        yield from filter(is_eval_name, (Path(parent, name) for name in sorted(names)))


def _matching(pattern: str) -> list[Path]:
    if Path(pattern).is_file() and (is_eval_name(Path(pattern)) or Path(pattern).stem != "mocks"):
        return [Path(pattern)]
    if Path(pattern).is_dir():
        return list(_in_folder(Path(pattern)))
    found: list[Path] = []
    for path in map(Path, sorted(glob.glob(pattern, recursive=True))):
        if any(is_skipped_folder(part) and part not in pattern for part in path.parts):
            continue
        if path.is_dir():
            found += _in_folder(path)
        elif is_eval_name(path):
            found.append(path)
    return found


def _from_here(project: Project, pattern: str) -> str:
    """The pattern as it is, or from the project's root if nothing here fits it."""
    if os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True)) or not pattern:
        return pattern
    return os.path.join(os.path.relpath(project.root), pattern)


def from_root(project: Project, pattern: str) -> str:
    """The pattern as the project's root sees it, so that a saved run means one thing by it."""
    here = os.path.relpath(Path.cwd(), project.root)
    if here == os.curdir or _from_here(project, pattern) != pattern:
        return pattern
    if not os.path.lexists(pattern):
        here = glob.escape(here)
    return os.path.normpath(os.path.join(here, pattern))


def find_files(project: Project, patterns: Sequence[str], problems: list[str]) -> list[Path]:
    """The eval files that the patterns match, or all of them. It adds to `problems`.

    Each pattern must match something, or a misspelt one would silently test less.
    """
    found: list[Path] = []
    for pattern in patterns:
        located = _from_here(project, pattern)
        matched = _matching(located)
        # A shell expands evals/* to the mocks file and the review folder too.
        beside = Path(located).exists() and (Path(pattern).stem == "mocks" and len(patterns) > 1)
        if not matched and not beside:
            known = [shown(path) for folder in eval_folders(project) for path in _in_folder(folder)]
            hint = did_you_mean(pattern, known) if known else ""
            problems.append(f'No eval file matches "{pattern}".{hint if "?" in hint else ""}')
        found += matched
    if not patterns:
        folders = eval_folders(project)
        for folder in folders:
            if not (matched := _matching(str(folder))) and "evals" in project.table:
                problems.append(f"{project.place('evals')}: no eval file is in {shown(folder)}.")
            found += matched
        if not found and not problems:
            problems.append(
                f"No eval file is in {shown(folders[0]) if folders else 'any folder'}. "
                "`agentic-test init` writes an example."
            )
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in found))


def shared_mocks_path(project: Project, near: Path | None = None) -> Path | None:
    """The mocks file nearest above an eval file, or else the one in the evals folder."""
    above = []
    if near:
        above = [f for f in near.parents if f == near.parent or project.root in f.parents]
    for folder in (*above, *eval_folders(project)):
        found = [path for suffix in SUFFIXES if (path := folder / f"mocks{suffix}").is_file()]
        if len(found) > 1:
            raise InputError(
                f"{shown(found[0])}:1: {found[1].name} is in the same folder. Keep one."
            )
        if found:
            return found[0]
    return None
