"""The summary of cassettes at the end of a pytest run."""

from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from agentic_test.cassette.ownership import LastPytestRun, is_fixtures
from agentic_test.files import shown
from agentic_test.project import run_stats
from agentic_test.project.run import current_run
from agentic_test.project.settings import find_project
from agentic_test.pytest_plugin.cassettes import REHEARSAL
from agentic_test.pytest_plugin.collection import is_dry_run, is_filtered, paths_given
from agentic_test.pytest_plugin.misses import UPDATE_ALL, update_command
from agentic_test.pytest_plugin.supervision import Supervision
from agentic_test.text import for_terminal


class Summary:
    """Collects each cassette's figures, prints them, and notes which cassettes were opened.

    The figures are attached to test reports, because xdist workers send those to the controller.
    """

    def __init__(self, config: pytest.Config, supervision: Supervision) -> None:
        self._config, self._supervision, self._owners = config, supervision, supervision.owners
        self._pending: list[Callable[[], run_stats.CassetteStats]] = []
        self._all_stats: list[run_stats.CassetteStats] = []
        self._misses: list[tuple[run_stats.Miss, str]] = []
        self._failed: set[str] = set()
        # The tests whose miss was in a wide fixture's cassette.
        self._with_stale_fixture: set[str] = set()
        self._opened: set[str] = set()
        self._owned: set[str] = set()
        self._doubt: str | None = None
        current_run().on_close.append(self._pending.append)

    def _take_update(self) -> dict[str, list[Any]]:
        update: dict[str, list[Any]] = {
            "stats": [stats()._asdict() for stats in self._pending],
            "opened": list(self._owners.opened),
            "owned": list(self._owners.owned),
        }
        self._pending.clear()
        self._owners.opened.clear()
        self._owners.owned.clear()
        return update

    def _add_update(self, update: dict[str, list[Any]], test: str) -> None:
        all_stats = [run_stats.CassetteStats(**stats) for stats in update["stats"]]
        self._all_stats += all_stats
        for stats in all_stats:
            if stats.cause:
                miss = run_stats.Miss(stats.cause, stats.difference, stats.edits)
                self._misses.append((miss, test))
            if stats.cause and is_fixtures(Path(stats.path)):
                self._with_stale_fixture.add(test)
        self._opened.update(update["opened"])
        self._owned.update(update["owned"])

    def _update_command(self, tests: list[str]) -> str:
        if self._with_stale_fixture.isdisjoint(tests):
            return update_command(self._config, tests)
        return UPDATE_ALL

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Attach the figures since the last report to this one, if it will be logged."""
        report = yield
        if REHEARSAL in item.stash:
            return report
        if self._pending or self._owners.opened or self._owners.owned:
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
        if is_filtered(config):
            self._doubt = "it was filtered"
        given = list(map(str, paths_given(config)))
        is_interrupted = self._supervision.events["interrupt"]
        doubt = "it failed or was interrupted" if exitstatus or is_interrupted else self._doubt
        with suppress(OSError):  # A read-only checkout can still run its tests.
            opened, owned = sorted(self._opened), sorted(self._owned)
            LastPytestRun(opened, given, self._owners.started, doubt, owned).save(root)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Print the misses grouped by cause, and the totals."""
        misses = [(miss, test) for miss, test in self._misses if test in self._failed]
        # An error's message has only the first difference.
        if len(misses) > 1 or any(miss.difference for miss, _ in misses):
            terminalreporter.section("cassette misses, by cause")
            for line in run_stats.grouped_causes(misses, "test", self._update_command):
                terminalreporter.write_line(for_terminal(line))
        untidy = {stats.path for stats in self._all_stats if stats.kept} - self._supervision.tidied
        for path in filter(self._owners.is_replayed_later, map(Path, sorted(untidy))):
            terminalreporter.write_line(
                for_terminal(
                    f"{shown(path)} keeps recordings that tests outside this run may need. "
                    "To drop the unused ones, run all tests with --cassette-mode=update, and "
                    "without xdist."
                )
            )
        if self._all_stats:
            line = run_stats.summary_line(self._all_stats, current_run().not_saved)
            terminalreporter.write_line(for_terminal(line))
