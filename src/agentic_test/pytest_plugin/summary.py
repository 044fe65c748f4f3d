"""The closing lines of a run. Figures travel on the reports, which xdist workers send home."""

from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import asdict
from typing import Any

import pytest

from agentic_test.cassette import ledger

_FIGURES = ("replayed", "recorded", "live", "tokens_saved", "tokens_spent")


class Summary:
    def __init__(self) -> None:
        self._pending: list[Callable[[], ledger.Tally]] = []
        self._tallies: list[dict[str, Any]] = []
        ledger.listeners.append(self._pending.append)

    def pytest_unconfigure(self) -> None:
        ledger.listeners.remove(self._pending.append)

    def _drain(self) -> list[dict[str, Any]]:
        tallies = [asdict(tally()) for tally in self._pending]
        self._pending.clear()
        return tallies

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._pending:
            report.agentic_test_tallies = self._drain()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tallies += getattr(report, "agentic_test_tallies", ())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        self._tallies += self._drain()
        if not self._tallies:
            return
        total = Counter({name: sum(t[name] for t in self._tallies) for name in _FIGURES})
        line = f"cassettes: {total['replayed']} replayed, {total['recorded']} recorded"
        if unsaved := total["live"] - total["recorded"]:
            line += f", {unsaved} live and not saved"
        line += f", {total['tokens_saved']:,} tokens not spent"
        if total["live"]:
            line += f", {total['tokens_spent']:,} spent"
        terminalreporter.write_line(line)
