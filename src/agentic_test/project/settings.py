"""Find and read `[tool.agentic-test]` in the nearest pyproject.toml."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from agentic_test.errors import SettingsError
from agentic_test.files import shown
from agentic_test.tracebacks import error_location, user_frames
from agentic_test.validation_messages import cause_of

if TYPE_CHECKING:
    from agentic_test.project.schema import Settings


class Project:
    """A project's folder and its settings.

    `table` holds the settings unchecked, so that pytest can start without importing pydantic.
    `text` is the whole pyproject.toml, in which error messages look up line numbers.
    """

    def __init__(self, root: Path, table: Mapping[str, Any] | None = None, text: str = "") -> None:
        self.root, self.table, self.text = root, table or {}, text
        # True also if the table is empty.
        self.has_table = table is not None

    def place(self, *keys: str | int) -> str:
        """The file and line of a setting, found by searching the text for each key in turn."""
        found = re.search(r"^\s*\[\s*tool\.[\"']?agentic-test", self.text, re.M)
        position = found.end() if found else 0
        for key in keys:
            name = re.escape(str(key))
            pattern = re.compile(rf"(?:^|[.{{,])[ \t]*[\"']?{name}[\"']?[ \t]*[=.\]]", re.M)
            if found := pattern.search(self.text, position):
                position = found.end() - 1
        line = self.text.count("\n", 0, position) + 1
        return f"{shown(self.root / 'pyproject.toml')}:{line}"

    @cached_property
    def settings(self) -> "Settings":
        """The checked settings. Raises SettingsError with one line for each problem."""
        from pydantic import ValidationError

        from agentic_test.project.schema import Settings

        try:
            return Settings.model_validate(self.table)
        except ValidationError as error:
            schema = Settings.model_json_schema()
            lines = [f"{self.place(*e['loc'])}: {cause_of(e, schema)}" for e in error.errors()]
            raise SettingsError("\n".join(lines)) from None

    @property
    def exclude(self) -> tuple[str, ...]:
        """The setting `exclude`. Unless it is set, reading it does not check the settings."""
        return tuple(self.settings.exclude) if "exclude" in self.table else ()

    @property
    def placeholder_env(self) -> list[str]:
        """The setting `placeholder_env`, read in the same way."""
        if "placeholder_env" in self.table:
            return self.settings.placeholder_env
        return []

    def flag(self, name: Literal["strict", "vcr_marker"]) -> bool:
        """A setting that is off by default. Reading a valid one does not check the settings."""
        value = self.table.get(name, False)
        return value if isinstance(value, bool) else bool(getattr(self.settings, name))

    def _make_importable(self) -> None:
        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))

    def load(self, target: str) -> Any:
        """Import the object at `module:attribute`. The project's folder is searched first."""
        import pkgutil

        self._make_importable()
        try:
            return pkgutil.resolve_name(target)
        except (Exception, SystemExit) as error:
            where = f" (at {error_location(error)})" if user_frames(error) else ""
            cause = "it called sys.exit()" if isinstance(error, SystemExit) else str(error)
            raise SettingsError(
                f'Cannot import "{target}" from {self.root}: {type(error).__name__}: {cause}{where}'
            ) from error

    def load_plugins(self) -> list[ModuleType]:
        """Import the modules that the setting `plugins` names, and return them."""
        if "plugins" not in self.table:
            return []
        return [self._load_plugin(name) for name in self.settings.plugins]

    def _load_plugin(self, name: str) -> ModuleType:
        self._make_importable()
        try:
            return importlib.import_module(name)
        except (Exception, SystemExit) as error:
            missing = isinstance(error, ModuleNotFoundError) and name.startswith(str(error.name))
            remedy = "Install it, or correct its name." if missing else "Fix it, or remove it."
            where = f" (at {error_location(error)})" if user_frames(error) else ""
            raise SettingsError(
                f'{self.place("plugins")}: cannot import the plugin "{name}". {remedy}\n'
                f"{type(error).__name__}: {error}{where}"
            ) from error


# One Project for each version of the file, so that its settings are checked once.
@lru_cache(maxsize=16)
def _parse(folder: str, data: bytes) -> Project:
    path = Path(folder, "pyproject.toml")
    if b"agentic-test" not in data:  # Another project's broken file is not our problem.
        return Project(path.parent)
    import tomllib

    try:
        text = data.decode("utf-8-sig")
        table = tomllib.loads(text).get("tool", {}).get("agentic-test")
    except ValueError as error:
        raise SettingsError(f"{shown(path)} is not valid UTF-8 TOML: {error}") from None
    return Project(path.parent, table, text)


def find_project(start: Path | None = None) -> Project:
    """The project of the nearest pyproject.toml in or above `start`, or the working directory."""
    # Every cassette calls this, and os.path is several times quicker than pathlib.
    first = folder = os.path.abspath(start or os.getcwd())
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == (parent := os.path.dirname(folder)):
            return _parse(first, b"")
        folder = parent
    with open(path, "rb", buffering=0) as file:
        return _parse(folder, file.read())
