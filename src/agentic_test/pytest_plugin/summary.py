"""The summary of cassettes at the end of a pytest run."""

import time
from collections.abc import Callable, Container, Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from agentic_test.files import shown
from agentic_test.project import run_stats
from agentic_test.project.settings import find_project
from agentic_test.pytest_plugin.misses import update_command
from agentic_test.pytest_plugin.selection import is_dry_run, is_filtered, paths_given
from agentic_test.text import for_terminal


class Summary:
    """Collects each cassette's figures, prints them, and notes which cassettes were opened.

    The figures are attached to test reports, because xdist workers send those to the controller.
    """

    def __init__(self, config: pytest.Config, tidied: Container[str]) -> None:
        # The files from which every recording that no test needs has been dropped.
        self._tidied = tidied
        self._config, self._started = config, time.time()
        self._pending: list[Callable[[], run_stats.CassetteStats]] = []
        self._all_stats: list[run_stats.CassetteStats] = []
        self._misses: list[tuple[str, str, str]] = []
        self._failed: set[str] = set()
        self._just_opened: set[str] = set()
        self._opened: set[str] = set()
        self._doubt: str | None = None
        run_stats.listeners.append(self._pending.append)
        run_stats.opened.append(self._just_opened)

    def pytest_unconfigure(self) -> None:
        """Stop listening."""
        run_stats.listeners.remove(self._pending.append)
        run_stats.opened[:] = [
            opened for opened in run_stats.opened if opened is not self._just_opened
        ]

    def _take_update(self) -> dict[str, list[Any]]:
        update: dict[str, list[Any]] = {
            "stats": [stats()._asdict() for stats in self._pending],
            "opened": list(self._just_opened),
        }
        self._pending.clear()
        self._just_opened.clear()
        return update

    def _add_update(self, update: dict[str, list[Any]], test: str) -> None:
        all_stats = [run_stats.CassetteStats(**stats) for stats in update["stats"]]
        self._all_stats += all_stats
        self._misses += [
            (stats.cause, stats.difference, test) for stats in all_stats if stats.cause
        ]
        self._opened.update(update["opened"])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """Attach the figures since the last report to this one."""
        report = yield
        if self._pending or self._just_opened:
            report.agentic_test = self._take_update()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Read the figures from a report."""
        if update := getattr(report, "agentic_test", None):
            self._add_update(update, report.nodeid)
        if report.failed:
            self._failed.add(report.nodeid)
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """Note a skip: the cassettes of skipped tests only look unused."""
        if report.skipped:
            self._doubt = f"it skipped {report.nodeid}"

    def pytest_deselected(self) -> None:
        """Note that not all tests ran."""
        self._doubt = "it was filtered"

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        """Save which cassettes were opened, for `cassette prune`."""
        config = self._config
        self._add_update(self._take_update(), "")
        if hasattr(config, "workerinput") or is_dry_run(config):
            return
        root = find_project(config.rootpath).root
        if not self._opened and not (root / ".agentic-test").exists():
            return
        from agentic_test.cassette.storage.last_pytest_run import LastPytestRun

        if is_filtered(config):
            self._doubt = "it was filtered"
        given = list(map(str, paths_given(config)))
        doubt = "it failed or was interrupted" if exitstatus else self._doubt
        with suppress(OSError):  # A read-only checkout can still run its tests.
            LastPytestRun(sorted(self._opened), given, self._started, doubt).save(root)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Print the misses grouped by cause, and the totals."""
        if len(misses := [miss for miss in self._misses if miss[2] in self._failed]) > 1:
            command = partial(update_command, self._config)
            terminalreporter.section("cassette misses, by cause")
            for line in run_stats.grouped_causes(misses, "test", command):
                terminalreporter.write_line(for_terminal(line))
        untidy = {s.path for s in self._all_stats if s.kept and s.path not in self._tidied}
        for path in sorted(untidy):
            terminalreporter.write_line(
                for_terminal(
                    f"{shown(Path(path))} keeps recordings that tests outside this run may need. "
                    "To drop the unused ones, run all tests with --cassette-mode=update, and "
                    "without xdist."
                )
            )
        if self._all_stats:
            terminalreporter.write_line(for_terminal(run_stats.summary_line(self._all_stats)))
