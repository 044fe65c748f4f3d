"""Keep the tests' recordings in step with that of a fixture which was recorded anew."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from agentic_test.files import save_text, shown
from agentic_test.text import for_terminal


@dataclass
class _Fixture:
    """A fixture's cassette as the run found it, and the tests that rest on it."""

    before: bytes
    users: list[str]
    is_partial: bool
    has_changed: bool = field(default=False, init=False)


class RenewedFixtures:
    """Puts the old file back if no test was recorded on the new one, or names those left out."""

    def __init__(self) -> None:
        self._fixtures: dict[Path, _Fixture] = {}
        self._passed: set[str] = set()

    def watch(self, path: Path, users: list[pytest.Item], *, is_partial: bool) -> None:
        """Note a fixture's cassette before it is opened."""
        if path not in self._fixtures and path.exists():
            ids = [user.nodeid for user in users]
            self._fixtures[path] = _Fixture(path.read_bytes(), ids, is_partial)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note the tests that pass."""
        if report.when == "call" and report.passed:
            self._passed.add(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Restore the files. An xdist worker cannot, because it knows only its own tests."""
        for path, fixture in self._fixtures.items():
            fixture.has_changed = path.exists() and path.read_bytes() != fixture.before
            is_unused = self._passed.isdisjoint(fixture.users)
            if fixture.has_changed and is_unused and not hasattr(session.config, "workerinput"):
                save_text(path, fixture.before.decode(errors="surrogateescape"))
                fixture.has_changed = False

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Give the command for the tests that may still rest on a fixture's old answers."""
        for path, fixture in self._fixtures.items():
            left_out = [user for user in fixture.users if user not in self._passed]
            if fixture.has_changed and (left_out or fixture.is_partial):
                tests = [] if fixture.is_partial or len(left_out) > 5 else left_out
                command = shlex.join(["pytest", "--cassette-mode=update", *tests])
                terminalreporter.write_line(
                    for_terminal(
                        f"{shown(path)} has new answers, and not every test that uses it was "
                        f"recorded again. To do that: {command}"
                    )
                )
