"""The marker and the fixture, and closing each cassette with the test that it belongs to."""

import ast
import linecache
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test import run_stats
from agentic_test.settings import find_project

if TYPE_CHECKING:
    from agentic_test.cassette.cassette import Cassette

_TEARDOWN = "teardown"


class _Test:
    def __init__(self, before: list["Cassette"]) -> None:
        self.before = before
        self.cassette: Cassette | None = None
        self.allow_unused = self.passed = False
        # Misses that the test has already failed of, or that it expected.
        self.settled: list[BaseException] = []


_TEST = pytest.StashKey[_Test]()


def cassette_path(item: pytest.Item) -> Path:
    from agentic_test.files import safe_name

    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    name = safe_name(".".join([*classes, item.name]))
    return item.path.parent / "cassettes" / safe_name(item.path.stem) / f"{name}.json"


def _open(item: pytest.Item) -> "Cassette":
    from agentic_test.cassette.cassette import Cassette
    from agentic_test.cassette.options import resolve_options

    test = item.stash[_TEST]
    if test.cassette is None:
        arguments: Any = {}
        for marker in reversed(list(item.iter_markers("cassette"))):
            arguments |= dict(zip(["path"], marker.args, strict=False)) | dict(marker.kwargs)
        test.allow_unused = arguments.pop("allow_unused", False)
        path = item.config.rootpath / arguments.pop("path", cassette_path(item))
        options = resolve_options(arguments, find_project(item.path.parent))
        test.cassette = Cassette(path, options, ambient=True)
    return test.cassette


def _asked_for(item: pytest.Item) -> bool:
    """cassetter's fixture of the same name is autouse, so every test seems to ask for ours."""
    info = getattr(item, "_fixtureinfo", None)
    if info is None or not item.config.pluginmanager.has_plugin("cassetter"):
        return True
    fixtures = [definitions[-1] for definitions in info.name2fixturedefs.values()]
    asked = [*info.argnames, *(name for fixture in fixtures for name in fixture.argnames)]
    asked += [name for marker in item.iter_markers("usefixtures") for name in marker.args]
    return "cassette" in asked or item.get_closest_marker("cassette") is not None


def _expected(error: BaseException) -> bool:
    """Whether `with pytest.raises(Cassette...Error)` caught it, and so no agent swallowed it."""
    caught = getattr(error, "twin", error).__traceback__
    if caught is None:
        return False
    source = "".join(linecache.getlines(caught.tb_frame.f_code.co_filename))
    return any(
        node.lineno <= caught.tb_lineno <= (node.end_lineno or 0)
        and "raises(" in (entered := ast.unparse(item.context_expr))
        and "Cassette" in entered
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.With)
        for item in node.items
    )


def _of_test(test: _Test) -> list["Cassette"]:
    bound = [cassette for cassette in run_stats.unclosed if cassette not in test.before]
    return [*bound, test.cassette] if test.cassette and not test.cassette.closed else bound


def _raise_first_miss(test: _Test, failure: BaseException | None) -> None:
    misses = []
    for cassette in [*test.before, *_of_test(test)]:
        if (error := cassette._recorder.error) and not cassette.closed:
            misses.append(error)
            if cassette in test.before:  # It outlives this test; the next is not to blame.
                cassette._recorder.error = None
    test.settled += misses
    for error in misses:
        if error is failure:
            return
        if not _expected(error):
            raise error


def _close(cassettes: list["Cassette"], *, clean: bool, settled: list[BaseException]) -> None:
    with ExitStack() as stack:  # Each is saved even if another raises.
        for cassette in cassettes:
            stack.callback(cassette._finish, clean=clean, quiet=cassette._recorder.error in settled)


class Plugin:
    def __dir__(self) -> list[str]:
        """pytest inspects every name for hooks and fixtures, which takes a while."""
        return [name for name in vars(type(self)) if not name.startswith("__")]


class Cassettes(Plugin):
    def __init__(self) -> None:
        self._stopped = False

    @pytest.fixture
    def cassette(self, request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> Any:
        """This test's cassette, named after the test."""
        item = request.node
        if item.config.pluginmanager.has_plugin("cassetter") and item.get_closest_marker("vcr"):
            return request.getfixturevalue("cassette")
        return _open(item) if _asked_for(item) else None

    @pytest.fixture(autouse=True)
    def _agentic_test_cassettes(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Runs after wider fixtures and before the test's own, whose calls belong to the test."""
        item = request.node
        test = item.stash[_TEST] = _Test(list(run_stats.unclosed))
        if item.get_closest_marker("cassette"):
            _open(item)
        yield
        del item.stash[_TEST]
        _close(_of_test(test), clean=test.passed, settled=test.settled)
        if test.cassette and test.passed and not (test.allow_unused or test.settled):
            test.cassette._verify_used()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        before, failures = list(run_stats.unclosed), request.session.testsfailed
        made: list[Cassette] = []

        def close() -> None:
            session = request.session
            clean = session.testsfailed == failures and not (session.shouldstop or self._stopped)
            _close(made, clean=clean, settled=[])

        fixturedef.addfinalizer(close)  # Before the fixture adds its own, so that it runs after.
        try:
            return (yield)
        finally:
            made += [cassette for cassette in run_stats.unclosed if cassette not in before]

    def pytest_keyboard_interrupt(self) -> None:
        self._stopped = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        test = item.stash.get(_TEST, None)
        if test is None:
            return (yield)
        try:
            result = yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as failure:
            _raise_first_miss(test, failure)
            raise
        finally:
            if test.cassette:
                test.cassette._recorder.phase = _TEARDOWN
        _raise_first_miss(test, None)
        if test.cassette and not (test.allow_unused or test.settled):
            test.cassette._verify_used(but=_TEARDOWN)
        test.passed = True
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        # unittest cases report a failure without raising it.
        if report.when == "call" and not report.passed and (test := item.stash.get(_TEST, None)):
            test.passed = False
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Models made while the tests were imported live until the last test has run."""
        at_import, finished = list(run_stats.unclosed), False
        try:
            result = yield
            finished = True
            return result
        finally:
            _close(at_import, clean=finished and not session.testsfailed, settled=[])
