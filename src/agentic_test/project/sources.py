"""Which Python files are a project's own, and where in them a function is now."""

import os
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from agentic_test.files import files_under, relative
from agentic_test.project.code import LAMBDA, Definition, definitions_in, last_name

_NOT_THE_USERS = (Path(os.__file__).resolve().parent, Path(__file__).resolve().parents[1])
# These hold copies of the project's files.
_BUILD_FOLDERS = ("build", "dist")


class Fingerprint(NamedTuple):
    """A function's hash, its file from the project's folder, and its name in that file."""

    hash: str
    file: str
    name: str

    @classmethod
    def parse(cls, line: str) -> "Fingerprint":
        """Read the stored form."""
        digest, _, place = line.partition(" ")
        file, _, name = place.rpartition(":")
        return cls(digest, file, name)

    @property
    def place(self) -> str:
        """The function, as messages name it."""
        return f"{self.file}:{self.name}"

    def __str__(self) -> str:
        return f"{self.hash} {self.place}"


class Sources:
    """The Python files of the project in a folder. Get one from `sources_of`."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._installed: dict[Path, bool] = {}
        self._paths: dict[str, Path | None] = {}
        self._names: dict[str, str] = {}
        # The file in which each function that has moved was last found.
        self._moved: dict[Fingerprint, str] = {}

    @cached_property
    def _repository(self) -> Path:
        folders = self._root, *self._root.parents
        return next((folder for folder in folders if (folder / ".git").exists()), self._root)

    def _is_installed(self, folder: Path) -> bool:
        if folder not in self._installed:
            self._installed[folder] = not self._root.is_relative_to(folder) and (
                folder in _NOT_THE_USERS
                or folder.name in ("site-packages", "dist-packages")
                or (folder != folder.parent and self._is_installed(folder.parent))
                or os.path.exists(folder / "pyvenv.cfg")
                or any(folder.glob("*.dist-info"))  # pip install --target
            )
        return self._installed[folder]

    def users_path(self, file: str) -> Path | None:
        """The path of a file of code, unless it is part of Python or of an installed package."""
        if file not in self._paths:
            path = Path(file)
            is_users = path.suffix == ".py" and not self._is_installed(path.parent.resolve())
            self._paths[file] = path.parent.resolve() / path.name if is_users else None
        return self._paths[file]

    def is_own(self, file: str) -> bool:
        """Whether a file is the user's, and lies in the project's folder or in its repository."""
        path = self.users_path(file)
        return path is not None and path.is_relative_to(self._repository)

    def fingerprint(self, file: str, definition: Definition) -> Fingerprint:
        """The fingerprint of a function in a file."""
        if file not in self._names:
            self._names[file] = relative(self.users_path(file) or Path(file), self._root)
        return Fingerprint(definition.hash, self._names[file], definition.name)

    def path_of(self, stored: Fingerprint) -> str:
        """The file in which the function was."""
        return os.path.join(self._root, stored.file)

    def in_place(self, stored: Fingerprint) -> list[Definition]:
        """The functions that now have its file and its name."""
        named = definitions_in(self.path_of(stored), last_name(stored.name))
        return [definition for definition in named if definition.name == stored.name]

    def imported_files(self) -> Iterator[str]:
        """The user's files that are imported."""
        for module in list(sys.modules.values()):
            # Any other way to read it would make a lazy module load.
            file = _attributes(module).get("__file__")
            if isinstance(file, str) and "site-packages" not in file and self.users_path(file):
                yield file

    def _files(self) -> Iterator[str]:
        """Those, and then all in the project's folder."""
        yield from self.imported_files()
        for path in files_under([self._root], (".py",)):
            is_copy = path.relative_to(self._root).parts[0] in _BUILD_FOLDERS
            if not is_copy and self.users_path(str(path)):
                yield str(path)

    def anywhere(self, stored: Fingerprint) -> Iterator[tuple[str, Definition]]:
        """Each function with its last name, and the file. The likely ones come first."""
        for files in ([self._moved.get(stored, ""), self.path_of(stored)], self._files()):
            for file in files:
                yield from ((file, one) for one in definitions_in(file, last_name(stored.name)))

    def is_unchanged(self, stored: Fingerprint) -> bool:
        """Whether the function is as it was, in its place or in another."""
        in_place = self.in_place(stored)
        if any(definition.hash == stored.hash for definition in in_place):
            return True
        if in_place and last_name(stored.name) != LAMBDA:
            return False
        for file, definition in self.anywhere(stored):
            if definition.hash == stored.hash and (definition.name == stored.name or not in_place):
                self._moved[stored] = file
                return True
        return False


def _attributes(module: object) -> dict[str, object]:
    try:
        attributes: dict[str, object] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return attributes


@lru_cache(maxsize=16)
def sources_of(root: Path) -> Sources:
    """The sources of a project. They remember which files are its own, but not what they hold."""
    return Sources(root)
