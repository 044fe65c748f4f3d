"""`[tool.agentic-test]` in the nearest pyproject.toml.

Every pytest run reads it, so the module imports nothing of ours until it has to.
"""

import os
import re
import stat
import sys
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentic_test.settings_schema import Settings


def _error(message: str) -> Exception:
    from agentic_test.errors import SettingsError

    return SettingsError(message)


def _shown(path: Path) -> str:
    from agentic_test.files import shown

    return shown(path)


class Project:
    """`table` is unchecked, so that pytest can start without importing pydantic."""

    def __init__(self, root: Path, table: Mapping[str, Any] | None = None, text: str = "") -> None:
        self.root, self.table, self.text = root, table or {}, text

    def place(self, *keys: str | int) -> str:
        """The file and the line of a setting, as near as a search for each key gets."""
        found = re.search(r"^\s*\[\s*tool\.[\"']?agentic-test", self.text, re.M)
        position = found.end() if found else 0
        for key in keys:
            name = re.escape(str(key))
            pattern = re.compile(rf"(?:^|[.{{,])[ \t]*[\"']?{name}[\"']?[ \t]*[=.\]]", re.M)
            if found := pattern.search(self.text, position):
                position = found.end() - 1
        return f"{_shown(self.root / 'pyproject.toml')}:{self.text.count(chr(10), 0, position) + 1}"

    @property
    def settings(self) -> "Settings":
        return _checked(self)

    def load(self, target: str) -> Any:
        """The object at `module:attribute`, imported from the project's folder."""
        import pkgutil

        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))
        try:
            return pkgutil.resolve_name(target)
        except Exception as error:
            raise _error(
                f'Cannot import "{target}" from {self.root}: {type(error).__name__}: {error}'
            ) from error


@lru_cache(maxsize=16)
def _checked(project: Project) -> "Settings":
    from pydantic import ValidationError

    from agentic_test.settings_schema import Settings
    from agentic_test.validation_messages import cause_of

    try:
        return Settings.model_validate(project.table)
    except ValidationError as error:
        schema = Settings.model_json_schema()
        lines = [f"{project.place(*e['loc'])}: {cause_of(e, schema)}" for e in error.errors()]
        raise _error("\n".join(lines)) from None


@lru_cache(maxsize=16)
def _parse(place: str, data: bytes) -> Project:
    path = Path(place)
    if b"agentic-test" not in data:
        return Project(path.parent)
    import tomllib

    try:
        text = data.decode("utf-8-sig")
        table = tomllib.loads(text).get("tool", {}).get("agentic-test", {})
    except ValueError as error:
        raise _error(f"{_shown(path)} is not valid UTF-8 TOML: {error}") from None
    return Project(path.parent, table, text)


@lru_cache(maxsize=16)
def _candidates(start: str | Path) -> list[str]:
    return [str(folder / "pyproject.toml") for folder in (Path(start), *Path(start).parents)]


def _read(path: str, *stamp: int) -> Project:
    return _parse(path, Path(path).read_bytes())


_read_once = lru_cache(maxsize=16)(_read)


def find_project(start: Path | None = None) -> Project:
    """Each cassette asks, so a file is read again only if it may have changed."""
    candidates = _candidates(start or os.getcwd())
    for path in candidates:
        try:
            status = os.stat(path)
        except OSError:
            continue
        if not stat.S_ISREG(status.st_mode):
            continue
        # A file that was written a moment ago could change again and keep its times.
        read = _read_once if time.time() - status.st_ctime > 3 else _read
        return read(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _parse(candidates[0], b"")
