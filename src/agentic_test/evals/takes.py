"""Where the takes of eval cases lie, and which case owns them."""

import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from agentic_test.api.take import TakePath
from agentic_test.cassette.renaming import Neighbours, Orphans
from agentic_test.cassette.storage.upkeep import files_under
from agentic_test.evals.cases import EvalCase
from agentic_test.files import relative, safe_name, shown
from agentic_test.project.settings import Project, find_project

_STRING = re.compile(r"""(?=(["'])(.{1,200}?)\1)""")
# For each folder of takes that a suite has used: the suite's Python file, and the case's messages.
_take_owners: dict[Path, tuple[str, list[str]]] = {}


def _subfolders(folder: Path) -> list[Path]:
    """The folders in a folder, which need not exist."""
    return sorted(path for path in folder.glob("*") if path.is_dir())


class _OrphanedTakes:
    """The takes of cases that no longer exist, for a renamed case whose folder is in `parent`.

    `owned` gives the folders of all that exist, selected or not, and `elsewhere` those of the cases
    whose whole file is gone.
    """

    def __init__(
        self,
        root: Path,
        parent: Path,
        owned: Callable[[], Iterable[Path]],
        elsewhere: Callable[[], Iterable[Path]] = tuple,
    ) -> None:
        self._root, self._parent, self._owned, self._elsewhere = root, parent, owned, elsewhere
        self._by_name: dict[Path, Orphans] = {}
        self._lock = threading.Lock()

    @cached_property
    def _folders(self) -> tuple[list[Path], list[Path]]:
        present, owned = _subfolders(self._parent), set(self._owned())
        orphaned = [*(folder for folder in present if folder not in owned), *self._elsewhere()]
        if orphaned and orphaned[-1].parent != self._parent:  # Any file's case may have copied it.
            files = _subfolders(self._parent.parent)
            present = [one for file in files for one in _subfolders(file)]
        return orphaned, sorted(set(present) - set(orphaned))

    def for_take(self, take: Path) -> Orphans:
        """The orphaned takes of the same attempt and variant as this one."""
        name = Path(*take.relative_to(self._parent).parts[1:])

        def find() -> Neighbours:
            orphaned, owned = self._folders
            found = [folder / name for folder in orphaned if (folder / name).exists()]
            return Neighbours(found, [folder / name for folder in owned] if found else [])

        with self._lock:
            if name not in self._by_name:
                self._by_name[name] = Orphans(self._root, find)
            return self._by_name[name]


@dataclass(frozen=True)
class CaseTakes:
    """The takes of one case. One that is not in `folder` is looked for in `older`."""

    folder: Path
    orphans: _OrphanedTakes
    older: Path | None = None

    def of_variant(self, name: str) -> "CaseTakes":
        """The takes of the case under a variant."""
        return CaseTakes(self.folder / safe_name(name), self.orphans)

    def take(self, attempt: int) -> TakePath:
        """Where the take of an attempt is. The first attempt is number 1."""
        path = self.folder / f"take-{attempt}.json"
        older = self.older / path.name if self.older else None
        return TakePath(path, older, self.orphans.for_take(path))


class SuiteTakes:
    """The takes of a Python suite. `defined_in` is the Python file that made the suite."""

    def __init__(
        self, cassettes: Path, name: str, cases: Sequence[EvalCase], defined_in: str
    ) -> None:
        self._cassettes, self._name = cassettes.absolute(), name
        self._cases, self._defined_in = cases, defined_in
        self._orphans: dict[Path, _OrphanedTakes] = {}

    def of_setup(self, name: str) -> Path:
        """The cassette of a piece of set-up."""
        return self._cassettes / safe_name(self._name) / f"{safe_name(name)}.json"

    def of_case(self, case: EvalCase) -> CaseTakes:
        """The takes of a case. Raises ValueError if another suite's case has the same folder."""
        names = filter(None, (self._name, case.file, case.name))
        folder = self._cassettes.joinpath(*map(safe_name, names))
        messages = [step for step in case.steps if isinstance(step, str)]
        file, theirs = _take_owners.setdefault(folder, (self._defined_in, messages))
        if file != self._defined_in and theirs != messages:
            raise ValueError(
                f'{shown(Path(file))} also has a suite "{self._name}" with a case "{case.name}", '
                "and the two would share their takes. Rename one of the suites."
            )
        parent = folder.parent
        if parent not in self._orphans:
            self._orphans[parent] = _OrphanedTakes(
                find_project().root, parent, lambda: self._owned_folders(parent)
            )
        return CaseTakes(folder, self._orphans[parent], self._cassettes / safe_name(case.name))

    def _owned_folders(self, parent: Path) -> list[Path]:
        """The folders of takes whose case may still exist. Code can build a suite of some cases.

        So a case counts as gone only if names are written out in the code, and its name is not.
        """
        present = _subfolders(parent)
        if all(folder in _take_owners for folder in present):
            return present
        sources = [Path(self._defined_in), *files_under([find_project().root], (".py",))]
        texts = (path.read_text("utf-8", "replace") for path in sources if path.is_file())
        written = {found[2] for text in texts for found in _STRING.finditer(text)}
        if not written.issuperset(case.name for case in self._cases):
            return present
        return [*_take_owners, *(parent / safe_name(name) for name in written)]


class CaseInFile(Protocol):
    """What places the takes of a case from an eval file."""

    @property
    def file(self) -> str:
        """Its file, relative to the project."""

    @property
    def name(self) -> str:
        """Its name."""

    @property
    def names_in_file(self) -> Collection[str]:
        """The names of all cases in its file."""


class FileTakes:
    """The takes of a project's eval files, which are looked for in `eval_folders`."""

    def __init__(self, project: Project, eval_folders: Sequence[Path]) -> None:
        self._root, self._eval_folders = project.root, eval_folders
        self._cassettes = project.root / project.settings.cassettes
        self._orphans: dict[str, _OrphanedTakes] = {}

    def of_setup(self, name: str) -> Path:
        """The cassette of a piece of set-up: the import of an agent, or the setting `setup`."""
        return self._cassettes / "setup" / f"{safe_name(name)}.json"

    def of_case(self, case: CaseInFile) -> CaseTakes:
        """The takes of a case."""
        parent = self._cassettes / safe_name(case.file)
        if case.file not in self._orphans:
            self._orphans[case.file] = _OrphanedTakes(
                self._root,
                parent,
                lambda: (parent / safe_name(name) for name in case.names_in_file),
                lambda: self._of_missing_files,
            )
        return CaseTakes(parent / safe_name(case.name), self._orphans[case.file])

    def owned_folders(self, cases: Sequence[CaseInFile]) -> set[Path]:
        """The folders that these cases and their set-up own. A variant's are inside them."""
        folders = {self.of_case(case).folder for case in cases}
        if cases:
            folders.add(self._cassettes / "setup")
        return {folder.resolve() for folder in folders}

    @cached_property
    def _of_missing_files(self) -> list[Path]:
        """The folders of the cases whose eval file is gone from the evals folders."""
        folders = self._eval_folders

        def name(path: Path) -> str:
            return safe_name(relative(path, self._root))

        present = {name(path) for folder in folders for path in folder.rglob("*")}
        starts = tuple(name(folder / "file.yaml").partition("file-yaml")[0] for folder in folders)
        return [
            takes
            for of_file in _subfolders(self._cassettes)
            if of_file.name not in present
            and of_file.name.startswith(starts)
            and re.search(r"-(ya?ml|json)\.\w+$", of_file.name)
            for takes in _subfolders(of_file)
        ]
