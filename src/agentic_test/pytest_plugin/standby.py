"""Stand in for the rest of the plugin until a run first uses a cassette or an eval.

Most runs never do, and should pay neither for our imports nor for our hooks around each test. The
first use may come at any time, even in the middle of a test. So `Standby` notes the hook calls that
the plugins would have seen, and takes the plugins through those calls when they start.
"""

import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.project.run import current_run
from agentic_test.pytest_plugin.watching import is_recorder_imported, watch_teardown

if TYPE_CHECKING:
    from pluggy import HookImpl

__tracebackhide__ = True

Wrapper = Generator[None, Any, Any]
_AUTOUSE = "_agentic_test_cassettes"


def is_marked(node: object) -> bool:
    """Whether it may be a test that has our marker or our fixture."""
    if not isinstance(node, pytest.Item):
        return False
    return "cassette" in node.keywords or "cassette" in getattr(node, "fixturenames", ())


def _end_wrappers(wrappers: list[Wrapper], result: Any, error: BaseException | None) -> Any:
    """Give the outcome of a hook to its wrappers, the innermost first, as pluggy does."""
    for wrapper in reversed(wrappers):
        try:
            if error is None:
                wrapper.send(result)
            else:
                wrapper.throw(error)
        except StopIteration as stop:
            result, error = stop.value, None
        except BaseException as raised:
            error = raised
    if error is not None:
        raise error
    return result


class Standby:
    """`register` adds the plugins, and returns them by name."""

    def __init__(self, config: pytest.Config, register: Callable[[], dict[str, Any]]) -> None:
        self._config, self._register, self._run = config, register, current_run()
        self._plugins: dict[str, Any] = {}
        # Our modules, as they were after a late start.
        self._modules: dict[str, ModuleType] = {}
        self._lock, self._is_awake = threading.RLock(), False
        # The hook calls that have ended, with their arguments and results.
        self._past: list[tuple[str, dict[str, Any], Any]] = []
        # Those that are under way, with the wrappers that have joined them.
        self._running: list[tuple[str, dict[str, Any], list[Wrapper]]] = []
        # The running test, if it goes without our autouse fixture.
        self._item: pytest.Function | None = None
        # It is closed where that fixture would have been torn down.
        self._test_end: ExitStack | None = None

    def stand_by(self) -> None:
        """Take the plugins' place, until the run first uses the package."""
        self._run.on_use = self.wake
        self._config.pluginmanager.register(self, "agentic_test_standby")

    def wake(self) -> dict[str, Any]:
        """Start the plugins, unless they have started. Returns them by name."""
        with self._lock:
            if not self._is_awake:
                self._is_awake = True
                self._plugins = self._register()
                if self._config.pluginmanager.is_registered(self):
                    self._config.pluginmanager.unregister(self)
                    self._catch_up()
                    modules = sys.modules.copy().items()
                    self._modules = {n: m for n, m in modules if n.startswith("agentic_test.")}
            self._keep_modules()
        return self._plugins

    def _keep_modules(self) -> None:
        """A start inside `patch.dict(sys.modules)` is followed by the loss of what it imported.

        Later cassettes would then get second copies of the classes that the plugins hold.
        """
        for name, module in self._modules.items():
            sys.modules.setdefault(name, module)

    def _catch_up(self) -> None:
        for hook, arguments, result in self._past:
            _end_wrappers(self._begin(hook, arguments), result, None)
        self._past.clear()
        if item := self._item:
            if self._running[-1][0] == "pytest_runtest_call":
                self._reserve_test_end(item)
            if self._test_end is None:  # It is not too late for pytest to set the fixture up.
                (item.funcargs or {}).pop(_AUTOUSE, None)
        for hook, arguments, wrappers in self._running:
            wrappers += self._begin(hook, arguments)
            if item and self._test_end and hook == "pytest_runtest_protocol":
                self._test_end.enter_context(self._plugins["cassettes"].around(item))

    def _begin(self, hook: str, arguments: dict[str, Any]) -> list[Wrapper]:
        """Call the plugins' methods for a hook. Returns the wrappers, which wait for its result."""
        methods: list[HookImpl] = getattr(self._config.hook, hook).get_hookimpls()
        wrappers = []
        for method in reversed(methods):
            if method.plugin in self._plugins.values():
                made: Any = method.function(*map(arguments.__getitem__, method.argnames))
                if method.wrapper:
                    next(made)
                    wrappers.append(made)
        return wrappers

    def _around(self, hook: str, arguments: dict[str, Any], *, is_needed: bool = False) -> Wrapper:
        """A wrapper that the plugins can join."""
        wrappers: list[Wrapper] = []
        self._running.append((hook, arguments, wrappers))
        try:
            if is_needed:
                self.wake()
            result = yield
        except BaseException as error:
            if not wrappers:
                raise
            self._keep_modules()
            return _end_wrappers(wrappers, None, error)
        finally:
            with self._lock:  # Another thread may be waking the plugins.
                self._running.pop()
                self._keep_modules()
        return _end_wrappers(wrappers, result, None) if wrappers else result

    def _reserve_test_end(self, item: pytest.Item) -> None:
        if self._test_end is None:
            self._test_end = stack = ExitStack()
            stack.callback(setattr, self, "_item", None)
            item.addfinalizer(stack.close)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, obj: object) -> Wrapper:
        """Wake for a module that has imported us, or has a test with a cassette."""
        made = yield
        if made or not self._past or self._past[-1][1].get("collector") is not collector:
            self._past.append(("pytest_pycollect_makeitem", {"collector": collector}, made))
        nodes = made if isinstance(made, list) else [made]
        if obj is sys.modules["agentic_test"] or (made and any(map(is_marked, nodes))):
            self.wake()
        return made

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Wrapper:
        """Note what was collected."""
        hook, arguments = "pytest_make_collect_report", {"collector": collector}
        report = yield from self._around(hook, arguments)
        if not self._is_awake:
            self._past.append((hook, arguments, report))
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Note a test."""
        self._past.append(("pytest_itemcollected", {"item": item}, None))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Note how a collector has ended."""
        self._past.append(("pytest_collectreport", {"report": report}, None))

    def pytest_deselected(self) -> None:
        """Note that not all tests run."""
        self._past.append(("pytest_deselected", {}, None))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note how a test has gone."""
        self._past.append(("pytest_runtest_logreport", {"report": report}, None))

    def pytest_keyboard_interrupt(self) -> None:
        """Note Ctrl-C."""
        self._past.append(("pytest_keyboard_interrupt", {}, None))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        """Run a test without our autouse fixture. pytest sets up none whose value it has."""
        is_needed = is_recorder_imported()
        self._item = self._test_end = None
        if isinstance(item, pytest.Function) and item.funcargs is not None:
            self._item, item.funcargs[_AUTOUSE] = item, None
        try:
            hook = "pytest_runtest_protocol"
            return (yield from self._around(hook, {"item": item}, is_needed=is_needed))
        finally:
            self._item = None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Wrapper:
        """A hook or a fixture may have marked the test since it was collected."""
        watch_teardown(request, self._note_teardown_error)
        is_needed = False
        if self._item and fixturedef.scope == "function":
            self._reserve_test_end(self._item)
            is_needed = "cassette" in self._item.keywords
        arguments = {"fixturedef": fixturedef, "request": request}
        return (yield from self._around("pytest_fixture_setup", arguments, is_needed=is_needed))

    def _note_teardown_error(self, error: BaseException) -> None:
        if self._plugins:
            self._plugins["supervision"].note_teardown_error(error)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        """Wake for a test that its last fixture has marked."""
        is_needed = "cassette" in item.keywords
        return (yield from self._around("pytest_runtest_call", {"item": item}, is_needed=is_needed))


class Fixtures:
    """Our fixtures, which must exist before any test is collected."""

    def __init__(self, standby: Standby) -> None:
        self._standby = standby

    @pytest.fixture
    def cassette(self, request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> Any:
        """This test's cassette, named after the test."""
        return self._standby.wake()["cassettes"].cassette_for(request)

    @pytest.fixture(autouse=True)
    def _agentic_test_cassettes(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Runs after wider fixtures and before the test's own, so that their calls belong to the
        test.
        """
        with self._standby.wake()["cassettes"].around(request.node):
            yield
