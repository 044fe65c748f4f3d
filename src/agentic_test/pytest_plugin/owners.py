"""Name each test's cassette, and find the cassettes whose test no longer exists."""

import re
from collections.abc import Callable, Generator, Iterator, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.files import safe_name
from agentic_test.project.settings import find_project

if TYPE_CHECKING:
    from agentic_test.cassette.renaming import Neighbours, Orphans


def _full_name(node: pytest.Item | pytest.Collector) -> str:
    classes = [one.name for one in node.listchain()[:-1] if isinstance(one, pytest.Class)]
    return ".".join([*classes, node.name])


def cassette_path(item: pytest.Item) -> Path:
    """The default path of a test's cassette."""
    name = safe_name(_full_name(item))
    return item.path.parent / "cassettes" / safe_name(item.path.stem) / f"{name}.json"


def _readable(name: str) -> str:
    """The part of a cassette's name that can be read."""
    return safe_name(f"{name}.").partition(".")[0]


class _Module:
    """What was found in one module, before any filter."""

    def __init__(self) -> None:
        self.cassettes: set[Path] = set()
        # The names of its tests without their parameters.
        self.functions: set[str] = set()
        self.classes: set[str] = set()
        # pytest does not look into a class if another test is asked for by its id.
        self.unread_classes: set[str] = set()


class Owners:
    """Knows which tests exist. `mentions` gives the source files that name a cassette."""

    def __init__(self, mentions: Callable[[Path], Sized]) -> None:
        self._mentions = mentions
        self._modules: dict[Path, _Module] = {}
        self._orphans: dict[Path, Orphans] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Note every test, also one that a filter will leave out."""
        made = yield
        module = self._modules.setdefault(collector.path, _Module())
        if module.unread_classes and isinstance(collector, pytest.Class):
            module.unread_classes.discard(_full_name(collector))
        for node in made if isinstance(made, list) else [made]:
            if isinstance(node, pytest.Item):
                self._note(node)
            elif isinstance(node, pytest.Class):
                module.classes.add(node.name)
                module.unread_classes.add(_full_name(node))
        return made

    def _note(self, item: pytest.Item) -> None:
        module = self._modules.setdefault(item.path, _Module())
        module.cassettes.add(cassette_path(item))
        module.functions.add(item.name.partition("[")[0])

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Note a test that a plugin or unittest has made."""
        self._note(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Note the tests of a unittest class, which are made in another way."""
        report = yield
        if isinstance(collector, pytest.Class) and report.passed and report.result:
            self._modules.setdefault(collector.path, _Module()).unread_classes.discard(
                _full_name(collector)
            )
            for node in report.result:
                if isinstance(node, pytest.Item):
                    self._note(node)
        return report

    def orphans(self, item: pytest.Item) -> "Orphans | None":
        """The cassettes from which this test may copy."""
        if item.config.getoption("count", 1) not in (1, None):  # pytest-repeat renames every test.
            return None
        if item.path not in self._orphans:
            from agentic_test.cassette.renaming import Orphans

            root, module = find_project(item.path.parent).root, item.path
            self._orphans[module] = Orphans(root, lambda: self._neighbours(module))
        return self._orphans[item.path]

    def _neighbours(self, module: Path) -> "Neighbours":
        from agentic_test.cassette.renaming import Neighbours

        folder = module.parent / "cassettes" / safe_name(module.stem)
        own = sorted(folder.glob("*.json"))
        unowned = [*self._unowned(module, own), *_of_missing_modules(folder)]
        orphaned = [p for p in unowned if _is_named_after_a_test(p) and not self._mentions(p)]
        others = set(folder.parent.glob("*/*.json") if orphaned else ())
        return Neighbours(orphaned, sorted(others - set(orphaned)))

    def _unowned(self, path: Path, cassettes: list[Path]) -> Iterator[Path]:
        module = self._modules.get(path, _Module())
        # A test may be defined only on some platforms, or be switched off.
        source = path.read_text("utf-8", "replace")
        written = set(re.findall(r"\bdef\s+(\w+)", source))
        classes = {name.rpartition(".")[2] for name in module.unread_classes}
        classes |= set(re.findall(r"\bclass\s+(\w+)", source)) - module.classes
        absent = {name for name in written - module.functions if name.startswith("test")}
        for cassette in sorted(set(cassettes) - module.cassettes):
            readable = cassette.name.partition(".")[0]
            in_unread_class = any(readable.startswith(f"{_readable(c)}-"[:50]) for c in classes)
            if not in_unread_class and absent.isdisjoint(readable.split("-")):
                yield cassette


def _is_named_after_a_test(cassette: Path) -> bool:
    return "test" in cassette.stem.lower() and not cassette.stem.startswith("fixture-")


def _of_missing_modules(own: Path) -> Iterator[Path]:
    """The cassettes in the folders beside `own` whose test module is gone."""
    modules = {safe_name(path.stem) for path in own.parent.parent.glob("*.py")}
    for folder in sorted(own.parent.glob("*test*")):
        if folder.name not in modules and re.match(r"test_|.*_test(\.|$)", folder.name):
            yield from sorted(folder.glob("*.json"))
