"""Tell each cassette whether its run was whole, and tidy shared files after the last test.

A filter, a shard or an xdist worker runs only some of the tests that use a file. So a cassette that
may be shared only adds to its file. What no test needed is dropped at the end of a whole run.
"""

import inspect
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from agentic_test.cassette import supervision
from agentic_test.cassette.supervision import SharedUse
from agentic_test.errors import CassetteError
from agentic_test.files import safe_name
from agentic_test.project.mode_names import CassetteMode
from agentic_test.pytest_plugin.selection import is_filtered, paths_given
from agentic_test.text import for_terminal


def _name_pattern(cassette: Path) -> re.Pattern[str]:
    """Matches the cassette's name where code would write it in a path."""
    return re.compile(rf"""["'/]{re.escape(cassette.stem)}(?:\.\w+)?["']""")


class _Supervisor(supervision.Supervisor):
    """Watches one cassette. `item` is its test, or None if it outlives any one test."""

    def __init__(self, run: "SharedFiles", path: Path, item: pytest.Item | None) -> None:
        self._run, self.path, self._item = run, path, item
        self._failures, self._skips = run.failures, run.skips
        self._existed = run.existed_before(path)
        self._exhaustive = False
        self.module = item.path if item else run.module
        self.use: SharedUse | None = None

    def mode_for(self, mode: CassetteMode) -> CassetteMode:
        is_rerun = getattr(self._item, "execution_count", 1) > 1  # pytest-rerunfailures sets it.
        if is_rerun and not self._existed and mode in (CassetteMode.AUTO, CassetteMode.UPDATE):
            # Replaying the answers of the failed attempt would only fail again.
            return mode if self._run.used_by_another(self, self._item) else CassetteMode.RECORD
        # Another worker has begun the file, and has saved only its own tests' calls.
        begun = self._run.is_worker and not self._item and not self._existed and self.path.exists()
        return CassetteMode.UPDATE if begun and mode is CassetteMode.AUTO else mode

    def running_test(self) -> object:
        return None if self._item else self._run.item

    def note_replay(self, note: Callable[[], str]) -> None:
        self._run.replay_notes[self.path] = note

    def saw_failure(self) -> bool:
        return self._run.failures > self._failures

    def may_be_partial(self) -> bool:
        run = self._run
        if run.skips > self._skips:
            return True
        path = self.path.resolve()
        if not (self._existed or path.is_relative_to(run.root)) and path.is_relative_to(
            Path(tempfile.gettempdir()).resolve()
        ):
            return False  # It is the test's scratch file.
        if self._item and (self._exhaustive or self._is_only_user(self._item)):
            return False
        if not self._item:
            return True
        return self._existed or run.is_worker or run.used_by_another(self, self._item)

    def _is_only_user(self, item: pytest.Item) -> bool:
        """Whether the file is named after the test, or only that test writes its name."""
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        stem, full_name = self.path.stem, ".".join([*classes, item.name])
        if self._run.used_by_another(self, item) or self._may_share_by_vcr_marker(item):
            return False
        if (
            stem in (full_name, safe_name(full_name))
            and safe_name(item.path.stem) in self.path.parts
        ):
            return True
        if self._run.names[item.name] > 1:  # Perhaps two classes inherit it.
            return False
        if stem.rpartition(".")[2] == item.name or stem in (item.name, safe_name(item.name)):
            return True
        if hasattr(item, "callspec"):
            return False
        with suppress(OSError, TypeError, AttributeError):
            own = _name_pattern(self.path).findall(inspect.getsource(vars(item)["_obj"]))
            return bool(own) and len(own) == sum(self._run.mentions(self.path).values())
        return False

    def _may_share_by_vcr_marker(self, item: pytest.Item) -> bool:
        """Another test may name the file. In pytest-vcr, tests with the same name share one."""
        if not item.get_closest_marker("vcr"):
            return False
        name = Path(self.path.name.replace(".agentic.", "."))
        if self._run.mentions(name):
            return True
        if item.path.stem in self.path.parts:
            return False
        return len(self._run.modules_that_define(item.name.partition("[")[0])) > 1

    def note_vcr_file(self) -> None:
        self._existed = True

    def note_exhaustive(self) -> None:
        self._exhaustive = True
        if self.use and self._item and self._run.skips == self._skips:
            self._run.drop_unneeded([self.use])

    def note_use(self, use: SharedUse) -> None:
        self.use = use


class SharedFiles:
    """Makes a supervisor for each cassette that is opened during the run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.root = config.rootpath.resolve()
        self.is_worker = hasattr(config, "workerinput")
        self.failures = self.skips = 0
        # The test that is running, unless a wider fixture is being set up, and its module.
        self.item: pytest.Item | None = None
        self.module: Path | None = None
        # For each file that the running test has replayed from: what to say if the test fails.
        self.replay_notes: dict[Path, Callable[[], str]] = {}
        self.started = time.time()
        self._existed: dict[Path, bool] = {}
        self.names: Counter[str] = Counter()
        # For each file: how many recordings were dropped at the end.
        self.dropped: dict[str, int] = {}
        self._modules_with_skips: set[Path] = set()
        self._opened: dict[Path, list[tuple[_Supervisor, pytest.Item | None]]] = {}
        supervision.supervisors.append(self._supervise)

    def pytest_unconfigure(self) -> None:
        """Stop supervising."""
        supervision.supervisors.remove(self._supervise)

    def _supervise(self, path: Path) -> supervision.Supervisor:
        supervisor = _Supervisor(self, path, self.item)
        self._opened.setdefault(path, []).append((supervisor, self.item))
        return supervisor

    def existed_before(self, path: Path) -> bool:
        """Whether the file is older than this run, as far as was seen when it was first opened."""
        if path not in self._existed:
            self._existed[path] = path.exists() and path.stat().st_ctime < self.started
        return self._existed[path]

    def _is_test_module(self, path: Path) -> bool:
        return any(map(path.match, self._config.getini("python_files")))

    def used_by_another(self, supervisor: _Supervisor, item: pytest.Item | None) -> bool:
        """Whether anything but this test has opened the supervisor's file in this run."""
        return any(opener is not item for _, opener in self._opened[supervisor.path])

    @cached_property
    def _sources(self) -> dict[Path, str]:
        from agentic_test.cassette.storage.upkeep import files_under

        files = filter(Path.is_file, files_under([self.root], (".py",)))
        return {path: path.read_text("utf-8", "replace") for path in files}

    def mentions(self, cassette: Path) -> dict[Path, int]:
        """The project's Python files that write the cassette's name, and how often."""
        pattern = _name_pattern(cassette)
        texts = ((path, text) for path, text in self._sources.items() if cassette.stem in text)
        return {path: count for path, text in texts if (count := len(pattern.findall(text)))}

    def modules_that_define(self, function: str) -> list[Path]:
        """The project's Python files that have a function with this name."""
        return [path for path, text in self._sources.items() if f"def {function}(" in text]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Count the tests, because not every plugin that leaves some out says so."""
        self.names[item.name] += 1

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Note which test is running."""
        self.item, self.module = item, item.path
        self.replay_notes.clear()
        try:
            return (yield)
        finally:
            self.item = None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        """What a wider fixture opens belongs to no one test."""
        item = self.item
        if fixturedef.scope != "function":
            self.item = None
        try:
            return (yield)
        finally:
            self.item = item

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        """Count a failure, and say in its report which answers were replayed."""
        report = yield
        # pytest-rerunfailures logs a failure only after the teardown, which is too late for us.
        self.failures += report.failed
        # A cassette's own error already has the command.
        if report.failed and not (call.excinfo and isinstance(call.excinfo.value, CassetteError)):
            for note in self.replay_notes.values():
                add = getattr(
                    report.longrepr, "addsection", lambda *section: report.sections.append(section)
                )
                add("replayed answers", for_terminal(note()))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Count the failures, and the tests that stopped early without failing."""
        self.failures += report.failed
        self.skips += report.skipped
        if report.skipped and self.module:
            self._modules_with_skips.add(self.module.resolve())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Note a module that was skipped as a whole."""
        if report.skipped:
            self._modules_with_skips.add((self.root / report.fspath).resolve())

    def pytest_keyboard_interrupt(self) -> None:
        """Count Ctrl-C and `pytest.exit` as a failure."""
        self.failures += 1

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        """Drop what no test needed from each file whose tests have all run and passed."""
        ran_all = len(getattr(session, "items", ())) == self.names.total()
        if exitstatus or self.is_worker or not ran_all or is_filtered(self._config):
            return
        for path, openers in self._opened.items():
            uses = [supervisor.use for supervisor, _ in openers if supervisor.use]
            modules = {s.module.resolve() for s, _ in openers if s.module}
            if len(uses) == len(openers) and self._all_users_ran(path, modules):
                self.drop_unneeded(uses)

    def _all_users_ran(self, cassette: Path, openers: set[Path]) -> bool:
        users = set(self.mentions(cassette))
        if len(openers) == 1 and next(iter(openers)).stem in (cassette.stem, cassette.parent.name):
            users |= openers
        if not users or not all(map(self._is_test_module, users)):  # Any test may reach it.
            users = set(filter(self._is_test_module, self._sources))
        given = paths_given(self._config)
        ran = (any(map(module.is_relative_to, given)) for module in users)
        return bool(users) and all(ran) and self._modules_with_skips.isdisjoint(users | openers)

    def drop_unneeded(self, uses: list[SharedUse]) -> None:
        """Leave in a file only what these uses needed."""
        from agentic_test.cassette.saving import drop_unneeded

        self.dropped[str(uses[0].file.given)] = drop_unneeded(uses)
