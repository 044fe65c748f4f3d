"""Give each class, module or session fixture of a marked test a cassette of its own.

Such a fixture runs before whichever of its tests comes first, so its calls belong to none of them.
Its teardown has a second cassette.
"""

import hashlib
import inspect
import json
import re
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytest

from agentic_test.errors import AgenticTestError
from agentic_test.files import safe_name
from agentic_test.project.settings import find_project
from agentic_test.pytest_plugin.markers import has_cassette, marker_arguments
from agentic_test.pytest_plugin.renewed_fixtures import RenewedFixtures
from agentic_test.pytest_plugin.selection import is_filtered

_LISTS = ("mask", "ignore", "include", "exclude", "tools")


def _merged_arguments(tests: list[pytest.Item]) -> Any:
    """Arguments that serve all the tests: whatever any asks for, and a mode only if all agree."""
    each, merged = list(map(marker_arguments, tests)), dict[str, Any]()
    for arguments in each:
        for name, value in arguments.items():
            if name in _LISTS and value:
                values = [value] if isinstance(value, str | re.Pattern) else value
                merged[name] = list(dict.fromkeys([*merged.get(name, ()), *values]))
            elif name not in ("path", "allow_unused") and not merged.get(name):
                merged[name] = value
    if any(arguments.get("mode") != merged.get("mode") for arguments in each):
        del merged["mode"]
    return merged


def _needed_by(name: str, item: Any, seen: set[str]) -> set[str]:
    """A fixture's name, and those of the fixtures that it depends on."""
    seen.add(name)
    for definition in item._fixtureinfo.name2fixturedefs.get(name, ()):  # noqa: SLF001
        for inner in set(definition.argnames) - seen:
            _needed_by(inner, item, seen)
    return seen


def _parameters(name: str, item: Any) -> Iterator[str]:
    """The parameters that this set-up depends on, in a form that is the same in every run."""
    callspec = getattr(item, "callspec", None)
    for fixture in (
        sorted(_needed_by(name, item, set()) & callspec.params.keys()) if callspec else ()
    ):
        value = item.callspec.params[fixture]
        if isinstance(value, str | int | float | None):
            yield str(value)
            continue
        try:
            yield hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
        except (TypeError, ValueError):
            # Each test that parametrises a fixture itself counts its values from 0.
            definitions = item._fixtureinfo.name2fixturedefs.get(fixture, ())  # noqa: SLF001
            yield from () if definitions and definitions[-1].params else (item.originalname,)
            yield str(item.callspec.indices[fixture])


def _path(fixturedef: pytest.FixtureDef[Any], node: Any, item: pytest.Item) -> Path:
    root, name = item.config.rootpath, fixturedef.argname
    defined_in = Path(
        getattr(inspect.unwrap(fixturedef.func), "__globals__", {}).get("__file__", "")
    )
    home = item.path if fixturedef.scope in ("class", "module") else defined_in
    if not home.is_relative_to(root) or "site-packages" in home.parts:
        home = root / "plugins"
    classes = [n.name for n in node.listchain() if isinstance(n, pytest.Class)]
    if isinstance(node, pytest.Item):  # Outside a class, a class's fixture runs for each test.
        classes = []
    # A fixture may override, and use, another of its name.
    definitions = item._fixtureinfo.name2fixturedefs.get(name, ())  # type: ignore[attr-defined]  # noqa: SLF001
    depth = [str(definitions.index(fixturedef) + 1)] if fixturedef in definitions[1:] else []
    parts = ["fixture", *classes, name, *depth, *_parameters(name, item)]
    return home.parent / "cassettes" / safe_name(home.stem) / f"{safe_name('-'.join(parts))}.json"


@contextmanager
def _failing_with(fixturedef: Any, error: Exception) -> Iterator[None]:
    """Make the fixture itself raise. After an error from a hook, pytest cannot set it up again."""

    def fail(*args: object, **kwargs: object) -> None:
        raise error

    function, fixturedef.func = fixturedef.func, fail
    try:
        yield
    finally:
        fixturedef.func = function


class WideFixtures:
    """Opens the cassettes around the set-up and the teardown of such fixtures."""

    def __init__(self, renewed: RenewedFixtures) -> None:
        self._renewed = renewed
        self._started = time.time()
        self._collected = 0
        self._marked: list[pytest.Item] = []
        self._item: pytest.Item | None = None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Note the marked tests, even those that a filter will leave out."""
        self._collected += 1
        if has_cassette(item):
            self._marked.append(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Note which test is being set up."""
        self._item = item

    def _users(self, name: str, node: Any) -> list[pytest.Item]:
        return [
            test
            for test in self._marked
            if (test is self._item or name in getattr(test, "fixturenames", ()))
            and node in test.listchain()
        ]

    def _is_partial(self, fixturedef: pytest.FixtureDef[Any], session: pytest.Session) -> bool:
        config = session.config
        some_files = config.args_source is pytest.Config.ArgsSource.ARGS and any(
            a.endswith(".py") for a in config.args
        )
        is_wider_than_a_file = fixturedef.scope not in ("class", "module")
        return (
            is_filtered(config)
            or len(session.items) != self._collected
            or (some_files and is_wider_than_a_file)
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        """Record or replay the fixture, unless a cassette or a fake is open already."""
        __tracebackhide__ = True
        item = self._item
        users = (
            self._users(fixturedef.argname, request.node) if fixturedef.scope != "function" else []
        )
        if not (item and users and hasattr(item, "_fixtureinfo")):
            return (yield)
        from agentic_test.api.setup import cassette_or_fake_is_open, recording_setup
        from agentic_test.cassette.options import resolve_options

        if cassette_or_fake_is_open():
            return (yield)
        path, is_partial = (
            _path(fixturedef, request.node, item),
            self._is_partial(fixturedef, item.session),
        )
        project, setup, teardown = find_project(item.path.parent), ExitStack(), ExitStack()

        def recording(path: Path, tests: list[pytest.Item]) -> AbstractContextManager[None]:
            options = resolve_options(_merged_arguments(tests), project)
            return recording_setup(path, options, started=self._started, is_partial=is_partial)

        self._renewed.watch(path, users, is_partial=is_partial)
        # One test's wrong marker must fail only that test.
        choices: list[list[pytest.Item]] = [users, [item] if item in users else [], []]
        for tests in choices:
            try:
                setup.enter_context(recording(path, tests))
                break
            except (AgenticTestError, TypeError, ValueError) as error:
                if tests is choices[-1]:
                    with _failing_with(fixturedef, error):
                        return (yield)

        def begin_teardown() -> None:
            if not cassette_or_fake_is_open():
                teardown.enter_context(recording(path.with_suffix(".teardown.json"), tests))

        # Finalizers run in reverse, so these two come after and before the fixture's own.
        fixturedef.addfinalizer(teardown.close)
        with setup:
            result = yield
        fixturedef.addfinalizer(begin_teardown)
        return result
