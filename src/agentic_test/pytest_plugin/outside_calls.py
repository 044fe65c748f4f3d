"""Name the tests that call a model outside any cassette, and refuse such a call in replay."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.project.settings import Project
from agentic_test.pytest_plugin.cassette_use import opens_cassette
from agentic_test.pytest_plugin.collection import has_cassette
from agentic_test.pytest_plugin.mentions import MARKER, tests_mention
from agentic_test.pytest_plugin.watching import is_recorder_imported
from agentic_test.text import for_terminal

if TYPE_CHECKING:
    from agentic_test.cassette.guard import OutsideWatcher


class OutsideCalls:
    """Watches the tests of a run that uses cassettes. It costs any other run nothing."""

    def __init__(self, project: Project, root: Path, *, is_replay: bool) -> None:
        """`is_replay` is true if the mode is replay, and the project may be one that uses us."""
        self._project = project
        self._is_replay = is_replay
        # Whether the project has our settings or a marked test, so that replay refuses the calls.
        self._is_ours = project.has_table
        # A module is imported before we can see its marks.
        self._guards_imports = is_replay and (project.has_table or tests_mention(MARKER, root))
        # Whether the summary names the tests that make them.
        self._has_cassettes = project.flag("strict")
        self._watcher: OutsideWatcher | None = None
        self._while_watching = ExitStack()
        # For each test that called a model: the hosts.
        self._callers: dict[str, dict[str, None]] = {}

    def watch_if_needed(self, item: pytest.Item | None = None) -> None:
        """Start watching if there is any sign of cassettes, and decide whether to refuse."""
        is_loaded = is_recorder_imported()
        refusing = self._is_replay and self._is_ours
        if item is None:
            refusing = refusing or self._guards_imports
        elif self._is_replay and not refusing:
            refusing = opens_cassette(item)
        if not self._watcher and (refusing or self._has_cassettes or (item and is_loaded)):
            from agentic_test.cassette.guard import watching_outside

            watching = watching_outside(self._project.exclude, refusing=refusing)
            self._watcher = self._while_watching.enter_context(watching)
        if self._watcher:
            self._watcher.refusing = refusing

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Notice a test that asks for a cassette."""
        if not (self._has_cassettes and self._is_ours) and has_cassette(item):
            self._has_cassettes = self._is_ours = True
            self.watch_if_needed()

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        """Notice it also if only another test of its module is asked for."""
        made = yield
        for node in made if isinstance(made, list) else [made]:
            if isinstance(node, pytest.Item):
                self.pytest_itemcollected(node)
        return made

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        """Fail or name a module that calls a model while it is imported."""
        report = yield
        if self._watcher and (error := self._watcher.take_refusal()) and report.passed:
            report.outcome, report.longrepr = "failed", f"While it was imported: {error}"
        if self._watcher and (hosts := self._watcher.take_hosts()):
            self._callers[report.nodeid] = dict.fromkeys(hosts)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Decide for this test and its fixtures."""
        self.watch_if_needed(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        """Fail the test with its first refused call, even if the code under test swallowed it."""
        __tracebackhide__ = True
        try:
            result = yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as failure:
            self._raise_refusal(getattr(failure, "copy_of", None) or failure)
            raise
        self._raise_refusal(None)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        """The same for the test's teardown."""
        try:
            result = yield
        finally:
            self._raise_refusal(None)
        return result

    def _raise_refusal(self, failure: BaseException | None) -> None:
        __tracebackhide__ = True
        error = self._watcher and self._watcher.take_refusal()
        if error and error is not failure:
            raise error

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """Attach the calls to the report, because xdist workers send that to the controller."""
        report = yield
        if self._watcher and (hosts := self._watcher.take_hosts()):
            report.agentic_test_outside = {"hosts": hosts, "cassettes": self._has_cassettes}
        if self._watcher and report.failed:  # The test has failed already.
            self._watcher.take_refusal()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Read the calls from a report."""
        calls = getattr(report, "agentic_test_outside", None)
        if calls:
            self._callers.setdefault(report.nodeid, {}).update(dict.fromkeys(calls["hosts"]))
        if (calls and calls["cassettes"]) or hasattr(report, "agentic_test"):
            self._has_cassettes = True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Name the tests."""
        if not (self._callers and self._has_cassettes):
            return
        terminalreporter.section("model calls outside a cassette")
        for test, hosts in self._callers.items():
            terminalreporter.write_line(for_terminal(f"{test} called {', '.join(hosts)}"))
        remedy = (
            'Mark each with @pytest.mark.cassette, or with cassette(mode="live") to keep it live.'
        )
        if not self._is_replay:
            remedy += " Replay refuses such calls."
        terminalreporter.write_line(remedy)

    def close(self) -> None:
        """Stop watching."""
        self._while_watching.close()
