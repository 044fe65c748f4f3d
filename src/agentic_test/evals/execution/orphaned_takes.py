"""`OrphanedTakes`: the takes of cases that no longer exist, for a case that was renamed."""

import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from agentic_test.cassette.renaming import Neighbours, Orphans


def subfolders(folder: Path) -> list[Path]:
    """The folders in a folder, which need not exist."""
    return sorted(path for path in folder.glob("*") if path.is_dir())


class OrphanedTakes:
    """For the cases whose folders are in `parent`.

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
        present, owned = subfolders(self._parent), set(self._owned())
        orphaned = [*(folder for folder in present if folder not in owned), *self._elsewhere()]
        if orphaned and orphaned[-1].parent != self._parent:  # Any file's case may have copied it.
            present = [one for file in subfolders(self._parent.parent) for one in subfolders(file)]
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
