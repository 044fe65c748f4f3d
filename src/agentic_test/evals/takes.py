"""Where the takes of eval cases lie, which of them have lost their case, and what they rest on."""

import os
import re
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from agentic_test.cassette.lookup import Source
from agentic_test.cassette.ownership import Neighbours, Owners, subfolders
from agentic_test.cassette.renaming import Orphans
from agentic_test.cassette.storage.migrate import first_folder_of_takes
from agentic_test.cassette.transaction import ADVICE, Dependencies, Dependents, Transaction
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.messages import Said, text_of_said
from agentic_test.files import relative, safe_name, shown
from agentic_test.project.run import current_run
from agentic_test.project.settings import Project, find_project

# How `safe_name` ends the name of an eval file.
_OF_AN_EVAL_FILE = re.compile(r"-(ya?ml|json)\.\w+$")


class Takes:
    """The takes of one run, and the cassettes of its set-up, on which they all rest."""

    def __init__(self, root: Path, setup_folder: Path, transaction: Transaction | None) -> None:
        self._root, self._setup_folder = root, setup_folder
        self._transaction = transaction or Transaction(root)
        self._setup: list[Path] = []
        self._orphans: dict[tuple[Path, str], Orphans] = {}
        self._lock = threading.Lock()

    def _folders(self) -> Iterable[Path]:
        """The folders that hold a folder for each case."""
        raise NotImplementedError

    def _lost_cases(self, parent: Path) -> list[Path]:
        """The folders of cases that are gone, from which a case in `parent` may copy."""
        raise NotImplementedError

    def _in_use(self) -> Iterable[Path]:
        """The folders under which takes may still have a case."""
        return self._folders()

    def of_setup(self, name: str) -> tuple[Path, Dependencies]:
        """The cassette of a piece of set-up that begins now, and its place in the transaction."""
        path, earlier = self._setup_folder / f"{safe_name(name)}.json", list(self._setup)
        self._setup.append(path)
        return path, Dependencies(self._transaction, earlier, dependents=self._dependents)

    def _dependents(self) -> Dependents | None:
        takes = sorted(take for folder in self._in_use() for take in folder.rglob("take-*.json"))
        return Dependents([relative(take, self._root) for take in takes]) if takes else None

    def source(self, case: Path, name: str, fallback: Path | None) -> Source:
        """The source of the take that has this path in the folder of a case."""
        take = case / name
        dependencies = Dependencies(self._transaction, self._setup, relative(take, self._root))
        orphans = self._orphans_of(case.parent, name)
        return Source(
            take, is_derived=True, fallback=fallback, orphans=orphans, dependencies=dependencies
        )

    def _orphans_of(self, parent: Path, name: str) -> Orphans:
        """The takes of lost cases that have the same attempt and variant as `name`."""

        def find() -> Neighbours:
            lost = self._lost_cases(parent)
            if not (found := [case / name for case in lost if (case / name).exists()]):
                return Neighbours(())
            cases = {case for folder in {parent, *self._folders()} for case in subfolders(folder)}
            return Neighbours(found, [case / name for case in sorted(cases.difference(lost))])

        with self._lock:
            if (parent, name) not in self._orphans:
                self._orphans[parent, name] = Orphans(self._root, find)
            return self._orphans[parent, name]

    def commit(self) -> list[str]:
        """End the run's transaction. Returns why the run must fail, if it saved nothing."""
        return [
            f"{line} {ADVICE} use the mode update or record." for line in self._transaction.commit()
        ]


@dataclass(frozen=True)
class CaseTakes:
    """The takes of one case. One that is not in `folder` is looked for in `fallback`."""

    takes: Takes
    folder: Path
    variant: str = ""
    fallback: Path | None = None

    def of_variant(self, name: str) -> "CaseTakes":
        """The takes of the case under a variant."""
        return CaseTakes(self.takes, self.folder, safe_name(name))

    def take(self, attempt: int) -> Source:
        """Where the take of an attempt is. The first attempt is number 1."""
        name = _file_name(attempt)
        fallback = self.fallback / name if self.fallback else None
        return self.takes.source(self.folder, os.path.join(self.variant, name), fallback)

    def has_take(self, attempt: int) -> bool:
        """Whether the take of an attempt is in its own place."""
        return os.path.exists(os.path.join(self.folder, self.variant, _file_name(attempt)))

    def own(self) -> list[Path]:
        """The takes under its variant, or else those without a variant."""
        return _takes_in(self.folder / self.variant) or _takes_in(self.folder)

    def of_all_variants(self) -> list[Path]:
        """Every take of the case. Its own come first."""
        folders = self.folder / self.variant, self.folder, self.fallback, *subfolders(self.folder)
        return list({take: None for folder in folders if folder for take in _takes_in(folder)})


def _file_name(attempt: int) -> str:
    return f"take-{attempt}.json"


def _takes_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("take-*.json"), key=lambda take: (len(take.name), take.name))


class SuiteTakes(Takes):
    """The takes of a Python suite. `defined_in` is the Python file that made the suite."""

    def __init__(self, cassettes: Path, name: str, defined_in: str) -> None:
        self._cassettes, self._name, self._defined_in = cassettes.absolute(), name, defined_in
        self._folder = self._cassettes / safe_name(name)
        self._cases = current_run().part(Owners).cases
        super().__init__(find_project().root, self._folder, None)

    def of_case(self, case: EvalCase) -> CaseTakes:
        """The takes of a case. Raises ValueError if another suite's case has the same folder."""
        folder = self._folder.joinpath(*map(safe_name, filter(None, (case.file, case.name))))
        messages = [
            step if isinstance(step, str) else text_of_said(step)
            for step in case.steps
            if isinstance(step, str | Said)
        ]
        file, theirs = self._cases.setdefault(folder, (self._defined_in, messages))
        if file != self._defined_in and theirs != messages:
            raise ValueError(
                f'{shown(Path(file))} also has a suite "{self._name}" with a case "{case.name}", '
                "and the two would share their takes. Rename one of the suites."
            )
        return CaseTakes(self, folder, fallback=first_folder_of_takes(self._cassettes, case.name))

    def _folders(self) -> Iterable[Path]:
        return [self._folder]

    def _lost_cases(self, parent: Path) -> list[Path]:
        return [case for case in subfolders(parent) if case not in self._cases]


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


class FileTakes(Takes):
    """The takes of a project's eval files, which are looked for in `eval_folders`."""

    def __init__(
        self, project: Project, eval_folders: Sequence[Path], transaction: Transaction | None = None
    ) -> None:
        self._eval_folders = eval_folders
        self._cassettes = project.root / project.settings.cassettes
        self._names: dict[Path, Collection[str]] = {}
        super().__init__(project.root, self._cassettes / "setup", transaction)

    def of_case(self, case: CaseInFile) -> CaseTakes:
        """The takes of a case."""
        parent = self._cassettes / safe_name(case.file)
        self._names[parent] = case.names_in_file
        return CaseTakes(self, parent / safe_name(case.name))

    def owned_and_lost(self, cases: Sequence[CaseInFile]) -> tuple[set[Path], set[Path]]:
        """Given all cases: the folders that they and their set-up own, and those of lost cases."""
        owned = {self.of_case(case).folder.resolve() for case in cases}
        if cases:
            owned.add(self._setup_folder.resolve())
        lost = {case for parent in self._names for case in self._lost_cases(parent)}
        return owned, {case.resolve() for case in lost.union(self._of_missing_files)}

    def _folders(self) -> Iterable[Path]:
        missing = {case.parent for case in self._of_missing_files}
        return [folder for folder in self._of_eval_files() if folder not in missing]

    def _lost_cases(self, parent: Path) -> list[Path]:
        names = set(map(safe_name, self._names[parent]))
        return [
            case for case in subfolders(parent) if case.name not in names
        ] + self._of_missing_files

    def _in_use(self) -> Iterable[Path]:
        lost = {case for parent in self._names for case in self._lost_cases(parent)}
        return [case for file in self._folders() for case in subfolders(file) if case not in lost]

    def _of_eval_files(self) -> list[Path]:
        return [one for one in subfolders(self._cassettes) if _OF_AN_EVAL_FILE.search(one.name)]

    @cached_property
    def _of_missing_files(self) -> list[Path]:
        """The folders of the cases whose eval file is gone from the evals folders."""
        folders = self._eval_folders

        def name(path: Path) -> str:
            return safe_name(relative(path, self._root))

        present = {name(path) for folder in folders for path in folder.rglob("*")}
        starts = tuple(name(folder / "file.yaml").partition("file-yaml")[0] for folder in folders)
        return [
            case
            for of_file in self._of_eval_files()
            if of_file.name not in present and of_file.name.startswith(starts)
            for case in subfolders(of_file)
        ]
