"""Who owns a cassette file. Overwriting, renaming and pruning all ask here.

A file at the path that we derive from a test, a fixture or a case belongs to it, and so does a file
that a test must use up. Any other file may have users that we cannot see. It is never pruned, and
it loses its unused recordings only in a whole, unfiltered, passing run.
"""

import json
import re
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from agentic_test.files import STATE_FOLDER, Stamp, safe_name, save_text, stamp_of, state_folder

_FIXTURE = "fixture-"
# The branches that `inject` saves of take-1.json are in the folder take-1.inject.
BRANCHES_SUFFIX = ".inject"
# These are matched against names that `safe_name` has written.
_TEST_MODULE = re.compile(r"test_.*|.*_test(\.\w+)?")
_TEST = re.compile(r"(.*-)?test.*", re.IGNORECASE)
_LAST_RUN = "last-pytest-run"
NEEDS_WHOLE_RUN = (
    "was not saved: several tests go on from one of its answers. Only a passing run of all tests, "
    "without xdist, can replace that. To keep that answer and record the rest, use "
    "--cassette-mode=update."
)
HAS_SEVERAL_USERS = (
    "was not saved: another test makes other calls in it, or gets other results, and a test that "
    "names it in the marker or calls verify_exhausted() must use every recording. Give each test "
    "its own file. Or pass allow_unused=True to each marker, call no verify_exhausted(), and run: "
    "pytest --cassette-mode=update"
)


# The paths that we derive.


def folder_of(module: Path) -> Path:
    """The folder of the cassettes of a Python module's tests and fixtures."""
    return module.parent / "cassettes" / safe_name(module.stem)


def path_of_test(module: Path, name: str) -> Path:
    """A test's cassette. `name` starts with those of its classes."""
    return folder_of(module) / f"{safe_name(name)}.json"


def path_of_fixture(module: Path, names: Iterable[str]) -> Path:
    """The cassette of a fixture's set-up. `names` are its classes, its name and its parameters."""
    return folder_of(module) / f"{safe_name(_FIXTURE + '-'.join(names))}.json"


def path_of_teardown(fixture: Path) -> Path:
    """The cassette of a fixture's teardown, given that of its set-up."""
    return fixture.with_suffix(".teardown.json")


def is_fixtures(path: Path) -> bool:
    """Whether a path has the form of those that we derive from fixtures."""
    return path.parent.parent.name == "cassettes" and path.name.startswith(_FIXTURE)


def is_tests(path: Path) -> bool:
    """Whether a path has the form of those that we derive from tests."""
    if path.parent.parent.name != "cassettes" or is_fixtures(path):
        return False
    return bool(_TEST_MODULE.fullmatch(path.parent.name) and _TEST.fullmatch(path.stem))


def is_unasked_branch(path: Path, given: Iterable[Path]) -> bool:
    """Whether a file is a branch that `inject` saved, and no given path names it or its folder."""
    if path.parent.suffix != BRANCHES_SUFFIX:
        return False
    return not any(one.resolve().is_relative_to(path.parent.resolve()) for one in given)


# Overwriting.


@dataclass(eq=False)
class FileUse:
    """One opening of a file. `test` is None if the cassette outlives single tests."""

    path: Path
    test: object
    is_derived: bool
    # Whether the file is older than the run.
    existed: bool
    must_use_up: bool = False
    # For a named file, once it is saved: the interactions that this use has added, and all that it
    # needs together with what saving needs to drop the rest.
    recorded: list[Any] = field(default_factory=list)
    needs: Any = None
    # Those of `recorded` that may answer another test.
    reusable: list[Any] = field(default_factory=list)
    # True if it has only added to the file, which may so hold more than its users need.
    has_added: bool = False
    # True if its new interactions were not written, and wait for the end of a whole run.
    is_deferred: bool = False
    # Whether the file was incomplete when it was opened.
    found_incomplete: bool = False
    # True if this use has failed, and the file was missing or incomplete when the run began.
    is_unfinished: bool = False
    # Once it is saved: the label of its test in the file, if it has one.
    label: str = ""

    @property
    def is_owner(self) -> bool:
        """Whether the file is this use's alone."""
        return self.is_derived or self.must_use_up


class Owners:
    """The files that one run has opened.

    `root` is given if the run has a test runner. Without one, each block is a whole run. A worker
    of xdist `shares_files` with the other workers, and cannot see what they open.
    """

    def __init__(self, root: Path | None = None, *, shares_files: bool = False) -> None:
        self._root, self.shares_files = root, shares_files
        self.started = time.time()
        self.uses: dict[Path, list[FileUse]] = {}
        # The files that were opened, and those of them that have an owner. The runner empties both.
        self.opened: set[str] = set()
        self.owned: set[str] = set()
        # For each folder of takes that a suite has used: the suite's file, and the case's messages.
        self.cases: dict[Path, tuple[str, list[str]]] = {}
        self._saved: dict[Path, Stamp] = {}
        self._with_owner: set[Path] = set()

    def note_opened(self, paths: Iterable[Path]) -> None:
        """Note files that are in use, and so must not be pruned."""
        if self._root:
            self.opened.update(str(path.resolve()) for path in paths)

    def begin_use(self, path: Path, test: object, *, is_derived: bool, exists: bool) -> FileUse:
        """Note that a cassette opens a file. `exists` is true if it reads another in its place."""
        if not self._root:
            return FileUse(path, test, is_derived, existed=True)
        if earlier := self.uses.setdefault(path, []):
            existed = earlier[0].existed
        else:
            existed = exists or (path.exists() and path.stat().st_ctime < self.started)
        earlier.append(use := FileUse(path, test, is_derived, existed))
        if is_derived:
            self._with_owner.add(path)
            if not is_tests(path):
                self.owned.add(str(path.resolve()))
        return use

    def note_must_use_up(self, use: FileUse) -> None:
        """Note that a test fails unless it uses every recording of the file."""
        if use.test is not None and not use.must_use_up:
            use.must_use_up = True
            self._with_owner.add(use.path)
            if not use.is_derived:
                self.owned.add(str(use.path.resolve()))

    def other_uses(self, use: FileUse) -> list[FileUse]:
        """The openings of the same file by other tests of this run."""
        return [other for other in self.uses.get(use.path, ()) if other.test is not use.test]

    def needs_labels(self, use: FileUse) -> bool:
        """Whether a test opens a file that lasts, and that no test of this run owns."""
        if use.test is None or use.path in self._with_owner:
            return False
        return self.is_replayed_later(use.path)

    def is_reopened(self, use: FileUse) -> bool:
        """Whether another test of this run was the first to open the file."""
        return self.uses.get(use.path, [use])[0].test is not use.test

    def may_replace(self, use: FileUse) -> bool:
        """Whether a cassette that ran whole may drop from its file what it did not use."""
        if not self._root or use.must_use_up:
            return True
        if use.test is None:
            return use.is_derived
        if self.other_uses(use):
            return False
        if use.is_derived:
            return True
        # All that a new file holds is this test's, unless another worker has written it too.
        return not (use.existed or (self.shares_files and self.is_replayed_later(use.path)))

    def is_replayed_later(self, path: Path) -> bool:
        """Whether a test runner's later runs will need the file, unlike one in `tmp_path`."""
        if not self._root:
            return False
        path, temporary = path.resolve(), Path(tempfile.gettempdir()).resolve()
        return path.is_relative_to(self._root) or not path.is_relative_to(temporary)

    def to_tidy(self) -> list[list[FileUse]]:
        """After a whole, unfiltered, passing run: the uses of each file that may lose the rest."""
        added_to = (uses for uses in self.uses.values() if any(use.has_added for use in uses))
        return [uses for uses in added_to if all(use.needs for use in uses)]

    def began_incomplete(self, use: FileUse) -> bool:
        """Whether the file was missing or incomplete when the run began."""
        return not use.existed or self.uses.get(use.path, [use])[0].found_incomplete

    def note_saved(self, path: Path) -> None:
        """Note that this run has just written a file."""
        self._saved[path] = stamp_of(path)

    def saved_last(self, path: Path) -> bool:
        """Whether the file is as this run wrote it, and not as another run did."""
        return path in self._saved and self._saved[path] == stamp_of(path)


# Renaming.


class Neighbours(NamedTuple):
    """The recordings beside a test's own: those whose owner is gone, and the others."""

    orphaned: Collection[Path]
    owned: Collection[Path] = ()


def beside_module(module: Path, derived: Collection[Path], unread: Iterable[str]) -> Neighbours:
    """The cassettes from which a test or a fixture of a module may copy.

    `derived` are the paths of all that the module has, selected or not. `unread` are its classes
    that pytest has not looked into, whose tests may or may not exist.
    """
    folder = folder_of(module)
    starts = tuple(
        f"{safe_name(f'{prefix}{name}.').partition('.')[0]}-"[:50]
        for name in unread
        for prefix in ("", _FIXTURE)
    )
    unowned = [p for p in folder.glob("*.json") if not (p in derived or p.name.startswith(starts))]
    modules = {safe_name(path.stem) for path in module.parent.glob("*.py")}
    for other in subfolders(folder.parent):
        if other.name not in modules and _TEST_MODULE.fullmatch(other.name):
            unowned += other.glob("*.json")
    orphaned = sorted(path for path in unowned if _TEST.fullmatch(path.stem) or is_fixtures(path))
    if not orphaned:
        return Neighbours(())
    return Neighbours(orphaned, sorted(set(folder.parent.glob("*/*.json")) - set(orphaned)))


def subfolders(folder: Path) -> list[Path]:
    """The folders in a folder, which need not exist."""
    return sorted(path for path in folder.glob("*") if path.is_dir())


# Pruning.


class LastPytestRun(NamedTuple):
    """The cassettes that a run `opened`, and the paths that it was `given`.

    `doubt` is set if the run cannot show that other cassettes are unused, and says why. `owned` are
    the files that this or an earlier run has seen an owner of, where their paths do not show it.
    """

    opened: list[str]
    given: list[str]
    started: float
    doubt: str | None
    owned: Sequence[str] = ()
    version: int = 1

    def save(self, root: Path) -> None:
        """Write it to the project's state folder."""
        earlier = self.load(root)
        if not (self.opened or earlier):
            return
        fields = self._asdict()
        if earlier:
            still_there = (path for path in earlier.owned if Path(path).exists())
            fields["owned"] = sorted({*self.owned, *still_there})
        save_text(state_folder(root) / _LAST_RUN, json.dumps(fields))

    @classmethod
    def load(cls, root: Path) -> Self | None:
        """The last run, or None if there is no readable record of one."""
        try:
            return cls(**json.loads((root / STATE_FOLDER / _LAST_RUN).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


def is_of_project(path: Path, root: Path) -> bool:
    """Whether a file is under `root`, and not in another project there, which has its own runs."""
    starts = (
        folder for folder in path.parents if folder == root or (folder / "pyproject.toml").exists()
    )
    return next(starts, None) == root


def prunable(
    files: Iterable[Path], last_run: LastPytestRun | None, cases: set[Path], lost_cases: set[Path]
) -> Iterator[Path]:
    """The files whose owner is gone. The sets are the folders of the cases of eval files."""
    opened = set(map(Path, last_run.opened if last_run else ()))
    once_owned = set(map(Path, last_run.owned if last_run else ()))
    for path in files:
        take = path.parent if path.parent.suffix == BRANCHES_SUFFIX else path
        folders = take.parents[:2]  # A variant's takes are one folder down.
        if path in opened or not cases.isdisjoint(folders):
            continue
        if take.name.startswith("take-") and not lost_cases.isdisjoint(folders):
            yield path
        elif last_run and path.stat().st_mtime > last_run.started:
            continue  # Its owner may be newer than the run.
        elif is_tests(path) or is_fixtures(path) or path in once_owned:
            yield path
