"""Which tests exist, which of them have a cassette or are in this run, and their paths."""

import glob
import hashlib
import inspect
import json
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.cassette import ownership
from agentic_test.cassette.transaction import Dependents
from agentic_test.files import files_under, is_installed, shown
from agentic_test.project.settings import find_project
from agentic_test.wire.patch_table import private_attribute


def marker_arguments(item: pytest.Item) -> dict[str, Any]:
    """The arguments of a test's markers. Those of a closer marker replace those of a wider one."""
    arguments: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("cassette"))):
        arguments |= dict(zip(["path"], marker.args, strict=False)) | dict(marker.kwargs)
    if arguments.get("shared"):
        arguments["shared"] = item.config.rootpath / arguments["shared"]
    return arguments


def fixture_definitions(item: pytest.Item) -> Mapping[str, Sequence[pytest.FixtureDef[Any]]]:
    """For each name of a fixture that a test needs: its definitions, the closest last."""
    if not isinstance(item, pytest.Function):
        return {}
    definitions: dict[str, Any] = private_attribute("pytest", item, "_fixtureinfo.name2fixturedefs")
    return definitions


def asks_for_fixture(item: pytest.Item) -> bool:
    """Whether a test that has the fixture `cassette` really asks for ours.

    cassetter has an autouse fixture with the same name, which makes every test seem to.
    """
    if not (
        isinstance(item, pytest.Function) and item.config.pluginmanager.has_plugin("cassetter")
    ):
        return True
    asked = list(private_attribute("pytest", item, "_fixtureinfo.argnames"))
    for definitions in fixture_definitions(item).values():
        asked += definitions[-1].argnames
    asked += [name for marker in item.iter_markers("usefixtures") for name in marker.args]
    return "cassette" in asked or item.get_closest_marker("cassette") is not None


def has_cassette(item: pytest.Item) -> bool:
    """Whether the test has the marker or the fixture."""
    if item.get_closest_marker("cassette"):
        return True
    return "cassette" in getattr(item, "fixturenames", ()) and asks_for_fixture(item)


if TYPE_CHECKING:
    from agentic_test.cassette.renaming import Orphans

_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
_DRY_RUNS = ("collectonly", "setuponly", "setupplan", "showfixtures")

Fixture = pytest.FixtureDef[Any]


def is_dry_run(config: pytest.Config) -> bool:
    """Whether the run calls no test."""
    return any(config.getoption(name, None) for name in _DRY_RUNS)


def is_filtered(config: pytest.Config) -> bool:
    """Whether the run may leave out some of the tests under the paths that it was given."""
    by_flag = any(config.getoption(name, None) for name in _FILTERS)
    return by_flag or is_dry_run(config) or "::" in "".join(config.args)


def paths_given(config: pytest.Config) -> list[Path]:
    """The files and folders that the run was given, or that it took from its configuration."""
    names = (argument.partition("::")[0] for argument in config.args)
    return [(config.invocation_params.dir / name).resolve() for name in names]


def _classes(node: pytest.Item | pytest.Collector) -> list[str]:
    return [one.name for one in node.listchain()[:-1] if isinstance(one, pytest.Class)]


def derived_path(item: pytest.Item) -> Path:
    """The default path of a test's cassette."""
    return ownership.path_of_test(item.path, ".".join([*_classes(item), item.name]))


def own_path(item: pytest.Item) -> Path:
    """The path of the cassette of a test that has the marker or the fixture."""
    path: Path = item.config.rootpath / marker_arguments(item).get("path", derived_path(item))
    return path


def needed_by(name: str, item: pytest.Item) -> set[str]:
    """A fixture's name, and those of the fixtures that it depends on."""
    names, pending = set(), [name]
    while pending:
        names.add(name := pending.pop())
        for definition in fixture_definitions(item).get(name, ()):
            pending += set(definition.argnames) - names
    return names


def may_use(item: pytest.Item, name: str) -> bool:
    """Whether a test needs a fixture, or could ask for it through `request.getfixturevalue`."""
    if not isinstance(item, pytest.Function):
        return False
    if name in item.fixturenames or "request" in inspect.signature(item.function).parameters:
        return True
    return any(
        "request" in fixture.argnames and not fixture.params and _is_of_project(fixture, item)
        for *_, fixture in fixture_definitions(item).values()
        if fixture.scope == "function"
    )


def _defined_in(fixture: Fixture) -> Path:
    return Path(getattr(inspect.unwrap(fixture.func), "__globals__", {}).get("__file__", ""))


def _is_of_project(fixture: Fixture, item: pytest.Item) -> bool:
    file = _defined_in(fixture)
    if is_installed(file) or file.is_relative_to(Path(__file__).parent):
        return False
    return file.is_relative_to(item.config.rootpath)


def _parameters(name: str, item: Any) -> Iterator[str]:
    """The parameters that a fixture depends on, in a form that is the same in every run."""
    if not hasattr(item, "callspec"):
        return
    for fixture in sorted(needed_by(name, item) & item.callspec.params.keys()):
        value = item.callspec.params[fixture]
        if isinstance(value, str | int | float | None):
            yield str(value)
            continue
        try:
            yield hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
        except (TypeError, ValueError):
            # Each test that parametrises a fixture itself counts its values from 0.
            definitions = fixture_definitions(item).get(fixture, ())
            if not (definitions and definitions[-1].params):
                yield item.originalname
            yield str(item.callspec.indices[fixture])


def _home(fixture: Fixture, item: pytest.Item) -> Path:
    """The module in whose folder of cassettes those of a fixture lie."""
    if fixture.scope in ("class", "module"):
        return item.path
    if _is_of_project(fixture, item):
        return _defined_in(fixture)
    return item.config.rootpath / "plugins"


def fixture_path(fixture: Fixture, item: pytest.Item) -> Path:
    """The cassette of a wide fixture's set-up, as this test uses it."""
    names = [*_classes(item), fixture.argname] if fixture.scope == "class" else [fixture.argname]
    # A fixture may override, and use, another of its name.
    definitions = fixture_definitions(item).get(fixture.argname, ())
    if fixture in definitions[1:]:
        names.append(str(definitions.index(fixture) + 1))
    names += _parameters(fixture.argname, item)
    return ownership.path_of_fixture(_home(fixture, item), names)


class Collection:
    """Notes every test of the modules that pytest reads, also one that a filter leaves out."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tests: dict[str, pytest.Item] = {}
        self._modules: set[Path] = set()
        # pytest does not look into a class if another test is asked for by its id.
        self._classes: dict[str, pytest.Class] = {}
        self._read_classes: set[str] = set()
        self._orphans: dict[tuple[Path, bool], Orphans] = {}
        # How many tests the given paths have. Not every plugin that leaves some out says so.
        self.collected = 0

    def _note(self, node: object) -> None:
        if isinstance(node, pytest.Item):
            self._tests[node.nodeid] = node
        elif isinstance(node, pytest.Class):
            self._classes[node.nodeid] = node

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Note the tests and classes of a module."""
        made = yield
        self._modules.add(collector.path)
        for node in made if isinstance(made, list) else [made]:
            self._note(node)
        return made

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Note the tests of a class. Those of unittest are made in another way."""
        report = yield
        if isinstance(collector, pytest.Class) and report.passed:
            self._read_classes.add(collector.nodeid)
            for node in report.result:
                self._note(node)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Note a test that a plugin has made."""
        self.collected += 1
        self._note(item)

    @property
    def tests(self) -> Iterable[pytest.Item]:
        """All that it has noted."""
        return self._tests.values()

    @cached_property
    def _marked(self) -> list[pytest.Item]:
        return list(filter(has_cassette, self._tests.values()))

    @cached_property
    def unread_classes(self) -> list[pytest.Class]:
        """The classes whose tests it has not seen."""
        return [node for id, node in self._classes.items() if id not in self._read_classes]

    @cached_property
    def left_out(self) -> list[Path]:
        """The project's test modules that this run has not read, and that may have cassettes."""
        config, root = self._config, self._config.rootpath
        given, patterns = paths_given(config), config.getini("python_files")
        testpaths = config.getini("testpaths")
        usual = [Path(path) for name in testpaths for path in glob.glob(str(root / name))] or [root]

        def may_have_cassettes(module: Path) -> bool:
            if ownership.folder_of(module).exists():
                return True
            # Under the given paths, pytest has left it out for a reason of its own.
            is_given = any(map(module.resolve().is_relative_to, given))
            return not is_given and any(map(module.is_relative_to, usual))

        modules = (path for path in files_under([root], (".py",)) if any(map(path.match, patterns)))
        return [
            module
            for module in modules
            if module not in self._modules and may_have_cassettes(module)
            if ownership.is_of_project(module, root)
        ]

    def _under(self, node: Any, tests: Iterable[pytest.Item]) -> Iterator[pytest.Item]:
        if isinstance(node, pytest.Item):  # A class fixture of tests that are in no class.
            node = node.parent
        return (
            test for test in tests if any(one.nodeid == node.nodeid for one in test.listchain())
        )

    def users(self, fixture: Fixture, node: Any, item: pytest.Item) -> list[pytest.Item]:
        """The tests with a cassette that use a fixture under `node`. `item` is being set up."""
        return [
            test
            for test in self._under(node, self._marked)
            if test.nodeid == item.nodeid or fixture.argname in getattr(test, "fixturenames", ())
        ]

    def dependents(self, fixture: Fixture, node: Any, item: pytest.Item, path: Path) -> Dependents:
        """What rests on the answers in a file that a fixture opens while set up for `item`."""
        from agentic_test.cassette.storage.cassette_file import is_complete

        def has_recording(test: pytest.Item) -> bool:
            if not has_cassette(test):  # If the fixture opens a block, its tests may do so too.
                return path != fixture_path(fixture, item)
            return is_complete(own_path(test))

        parameters = list(_parameters(fixture.argname, item))
        names = [
            test.nodeid
            for test in self._under(node, self._tests.values())
            if may_use(test, fixture.argname)
            if list(_parameters(fixture.argname, test)) == parameters and has_recording(test)
        ]
        under_node = (
            unread
            for unread in self.unread_classes
            if any(parent.nodeid == node.nodeid for parent in unread.listchain())
        )
        left_out = [unread.nodeid for unread in under_node]
        if (home := _home(fixture, item)) not in self._modules:
            folder = home.parent if home.name == "conftest.py" else self._config.rootpath
            left_out += [shown(module) for module in self.left_out if module.is_relative_to(folder)]
        return Dependents(names, left_out)

    def orphans(self, item: pytest.Item, fixture: Fixture | None = None) -> "Orphans | None":
        """The cassettes from which a test, or one of its wide fixtures, may copy."""
        if item.config.getoption("count", 1) not in (1, None):  # pytest-repeat renames every test.
            return None
        module, of_fixtures = _home(fixture, item) if fixture else item.path, fixture is not None
        if (module, of_fixtures) not in self._orphans:
            from agentic_test.cassette.renaming import Orphans

            root = find_project(item.path.parent).root
            self._orphans[module, of_fixtures] = Orphans(
                root, lambda: self._neighbours(module, of_fixtures)
            )
        return self._orphans[module, of_fixtures]

    @cached_property
    def _derived_paths(self) -> set[Path]:
        paths = set(map(derived_path, self._tests.values()))
        for test in self._marked:
            for definitions in fixture_definitions(test).values():
                wide = (fixture for fixture in definitions if fixture.scope != "function")
                for path in (fixture_path(fixture, test) for fixture in wide):
                    paths |= {path, ownership.path_of_teardown(path)}
        return paths

    def _neighbours(self, module: Path, of_fixtures: bool) -> ownership.Neighbours:
        unread = (".".join([*_classes(c), c.name]) for c in self.unread_classes if c.path == module)
        orphaned, owned = ownership.beside_module(module, self._derived_paths, unread)
        of_kind = [path for path in orphaned if ownership.is_fixtures(path) == of_fixtures]
        return ownership.Neighbours(of_kind, owned)
