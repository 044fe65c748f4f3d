"""Report each cause of a miss once, and report a test that got a stale answer as stale."""

import os
import shlex
from collections.abc import Generator
from itertools import chain
from pathlib import Path
from typing import Any, cast

import pytest

from agentic_test.errors import CassetteError, CassetteMismatchError, CassetteMissingError
from agentic_test.files import is_installed, relative
from agentic_test.project import run_stats
from agentic_test.project.run import current_run
from agentic_test.project.run_stats import Miss
from agentic_test.text import for_terminal

_PACKAGE = Path(__file__).parents[1]
# A command for more tests than this names their files. Mode update leaves the other tests alone.
_MAX_TESTS_IN_COMMAND = 20
UPDATE_ALL = "pytest --cassette-mode=update"


def update_command(config: pytest.Config, tests: list[str]) -> str:
    """The command that updates the recordings of these tests."""
    if len(tests) > _MAX_TESTS_IN_COMMAND:
        tests = sorted({test.partition("::")[0] for test in tests})
    root, here = config.rootpath, config.invocation_params.dir
    parts = (test.partition("::") for test in tests)
    ids = [relative(root / file, here) + sep + name for file, sep, name in parts]
    return f"{UPDATE_ALL} {shlex.join(ids)}"


def _is_users(entry: Any) -> bool:
    path = Path(entry.path)
    is_library = is_installed(path)
    return not (is_library or any(map(path.is_relative_to, (_PACKAGE, Path(os.__file__).parent))))


def _short_report(excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
    """The error under the user's own frames. Those of the SDK say nothing about a miss."""
    frames = excinfo.traceback.filter(_is_users) or excinfo.traceback[-1:]
    return excinfo.getrepr(style="short", tbfilter=lambda _: frames, chain=False)


def _is_stale(item: pytest.Item, error: BaseException) -> bool:
    """Whether a recording has failed the test, and the test's `xfail` does not name that error.

    A test that fails before its first call leaves no file, so a missing one does not count.
    """
    if not isinstance(error, CassetteError) or isinstance(error, CassetteMissingError):
        return False
    for mark in item.iter_markers("xfail"):
        named = mark.kwargs.get("raises")
        for kind in named if isinstance(named, tuple) else [named]:
            if isinstance(kind, type) and issubclass(kind, CassetteError):
                return False
    return True


class Misses:
    """Its facts are attached to test reports, because xdist workers send those on."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._in_full = config.getoption("fulltrace", False)
        self._pending: list[Miss] = []
        self._stale: dict[str, Miss] = {}
        self._hidden: dict[str, list[Any]] = {}
        # The wider fixtures that got a stale answer, by name.
        self._stale_fixtures: dict[str, Miss] = {}
        self._last_stale: pytest.Item | None = None
        current_run().on_stale.append(self._pending.append)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        """Every test that uses a stale fixture is stale."""
        before = len(self._pending)
        try:
            return (yield)
        finally:
            if fixturedef.scope != "function" and self._pending[before:]:
                self._stale_fixtures[fixturedef.argname] = self._pending[before]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, Any, Any]:
        """Note the miss for which a test failed, and any that was allowed."""
        raised = call.excinfo  # For a unittest case, pytest puts the case's own error in its place.
        options = self._config.option
        is_short = getattr(options, "tbstyle", "") == "auto" and not self._in_full
        if is_short and raised and isinstance(raised.value, CassetteMismatchError):
            # We replace this traceback, and the usual style would parse each module in it.
            options.tbstyle = "native"
            try:
                report = yield
            finally:
                options.tbstyle = "auto"
        else:
            report = yield
        if raised and hasattr(report, "wasxfail") and _is_stale(item, raised.value):
            del report.wasxfail  # It did not get as far as the failure that it expects.
            call.excinfo = raised
            report.outcome, report.longrepr = "failed", _short_report(raised)
        error = call.excinfo and call.excinfo.value
        if call.excinfo and report.failed and isinstance(error, CassetteMismatchError):
            report.agentic_test_miss = list(Miss.of(error))
            if is_short:
                report.longrepr = _short_report(call.excinfo)
        if call.when != "setup" or not report.passed:
            used = (
                m for n, m in self._stale_fixtures.items() if n in getattr(item, "fixturenames", ())
            )
            if item is not self._last_stale and (miss := next(chain(self._pending, used), None)):
                report.agentic_test_stale, self._last_stale = list(miss), item
            self._pending.clear()
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> Any:
        """A test that ran on stale answers has not passed."""
        if report.passed and hasattr(report, "agentic_test_stale"):
            return "stale", "S", ("STALE", {"yellow": True})
        return None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Collect the stale tests."""
        if stale := getattr(report, "agentic_test_stale", None):
            miss = self._stale.setdefault(report.nodeid, Miss(*stale))
            # JUnit's schema allows properties in a suite, and not in a test. This is the method
            # behind `record_testsuite_property`, a fixture that does nothing under xdist.
            for plugin in self._config.pluginmanager.get_plugins():
                if type(plugin).__name__ == "LogXML":
                    cast(Any, plugin).add_global_property("stale", f"{report.nodeid}: {miss.cause}")

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_around(self, terminalreporter: Any) -> Generator[None, Any, Any]:
        """Hide the repeats of a cause while pytest prints its sections of failures and errors."""
        seen = run_stats.ShownMisses()
        for kind in () if self._in_full else ("error", "failed"):
            if reports := terminalreporter.stats.get(kind):
                self._hidden[kind] = reports
                terminalreporter.stats[kind] = [r for r in reports if _shown_in_full(r, seen)]
        try:
            return (yield)
        finally:
            terminalreporter.stats.update(self._hidden)

    @pytest.hookimpl(tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Bring the repeats back for the short summary, and list the stale tests."""
        for kind, reports in self._hidden.items():
            shown = set(map(id, terminalreporter.stats[kind]))
            terminalreporter.stats[kind] = reports
            is_listed = terminalreporter.hasopt("f" if kind == "failed" else "E")
            for report in reports:
                miss = _miss_of(report)
                if miss and (crash := getattr(report.longrepr, "reprcrash", None)):
                    crash.message = for_terminal(f"CassetteMismatchError: {miss.cause}")
                if miss and id(report) not in shown and not is_listed:
                    terminalreporter.write_line(for_terminal(f"{report.nodeid}: {miss.cause}"))
        if self._stale:
            terminalreporter.section("stale recordings, by cause", yellow=True)
            misses = [(miss, test) for test, miss in self._stale.items()]
            lines = run_stats.grouped_causes(
                misses, "test", lambda tests: update_command(self._config, tests)
            )
            for line in (*lines, run_stats.STALE_NOTE):
                terminalreporter.write_line(for_terminal(line))


def _miss_of(report: Any) -> Miss | None:
    miss = getattr(report, "agentic_test_miss", None)
    return Miss(*miss) if miss and miss[0] else None


def _shown_in_full(report: Any, seen: run_stats.ShownMisses) -> bool:
    miss = _miss_of(report)
    return miss is None or seen.is_new(miss)
