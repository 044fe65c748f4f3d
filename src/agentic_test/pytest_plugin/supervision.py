"""Tell each cassette what only pytest knows, and finish the run's saving after the last test."""

from collections import Counter
from collections.abc import Callable, Generator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from agentic_test.cassette.ownership import NEEDS_WHOLE_RUN, FileUse, Owners
from agentic_test.cassette.supervision import Event, Runner, Supervisor
from agentic_test.cassette.transaction import (
    ADVICE,
    WITHOUT_XDIST,
    Dependencies,
    Dependents,
    Transaction,
)
from agentic_test.errors import CassetteError
from agentic_test.files import shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import resolve_mode
from agentic_test.project.run import current_run
from agentic_test.project.run_stats import MIXED_EFFECTS, RERUN_TOOLS
from agentic_test.project.settings import find_project
from agentic_test.pytest_plugin.cassettes import REHEARSAL
from agentic_test.pytest_plugin.collection import (
    Collection,
    Fixture,
    has_cassette,
    is_filtered,
    may_use,
    needed_by,
    own_path,
)
from agentic_test.pytest_plugin.labels import KnownLabels, label_of
from agentic_test.pytest_plugin.verdicts import Verdicts
from agentic_test.pytest_plugin.watching import watch_teardown
from agentic_test.text import for_terminal

TRANSACTION = pytest.StashKey[Transaction]()
_FOR_WORKERS = "agentic_test_transaction"


class _WideFixture(NamedTuple):
    """A class, module or session fixture, from its set-up until its teardown."""

    definition: Fixture
    dependents: Callable[[Path], Dependents]
    rests_on: list[Path]
    # The cassettes that were opened while it was set up.
    files: list[Path]


class _Supervisor(Supervisor):
    """Watches one cassette of a pytest run."""

    def __init__(self, run: "Supervision", path: Path) -> None:
        super().__init__(run.events, run.dependencies_of(path))
        self._run, self._path, self.test = run, path, run.item

    def label(self) -> str:
        return label_of(self.test, self._path.parent) if isinstance(self.test, pytest.Item) else ""

    def is_gone(self, label: str) -> bool:
        if not label:
            return self._run.has_all_tests()
        return self._run.labels_from(self._path.parent).is_gone(label)

    def may_be_whole_run(self) -> bool:
        return not self._run.is_worker and self._run.has_all_tests()

    def mode_for(self, mode: CassetteMode, use: FileUse) -> CassetteMode:
        if use.existed or mode not in (CassetteMode.AUTO, CassetteMode.UPDATE):
            return mode
        is_rerun = getattr(self.test, "execution_count", 1) > 1  # pytest-rerunfailures sets it.
        if is_rerun and not self._run.owners.other_uses(use):
            return CassetteMode.RECORD  # The answers of the failed run would only fail again.
        if self._run.is_worker and self.test is None and self._path.exists():
            return CassetteMode.UPDATE  # Another worker has saved only its own tests' calls.
        return mode

    def running_test(self) -> object:
        return None if self.test else self._run.item

    def note_replay(self, note: Callable[[], str]) -> None:
        self._run.replay_notes[self._path] = note


class Supervision(Runner):
    """Makes a supervisor for each cassette that is opened during the run."""

    def __init__(
        self, config: pytest.Config, collection: Collection, root: Path, started_ns: int
    ) -> None:
        self._config, self._collection = config, collection
        self.labels_from = cache(partial(KnownLabels, collection))
        from_controller = getattr(config, "workerinput", {})
        self.is_worker = bool(from_controller)
        self.owners = Owners(config.rootpath.resolve(), shares_files=self.is_worker)
        self.owners.started = started_ns / 1e9
        self.transaction = Transaction(root, from_controller.get(_FOR_WORKERS, ""))
        config.stash[TRANSACTION] = self.transaction
        self.events = Counter[Event]()
        self._passed: set[str] = set()
        # The files on which the running test rests. Its fixtures and its own blocks add to them.
        self._rests_on: list[Path] = []
        # The test that is running, unless a wider fixture is being set up.
        self.item: pytest.Item | None = None
        # The test that is running in any case.
        self.latest_item: pytest.Item | None = None
        # For each file that the running test has replayed from: what to say if the test fails.
        self.replay_notes: dict[Path, Callable[[], str]] = {}
        # The files from which every recording that no test needs has been dropped.
        self.tidied: set[str] = set()
        self._fixtures: list[_WideFixture] = []
        self.being_set_up: _WideFixture | None = None
        self._not_saved: list[str] = []
        self._has_mixed_effects = False
        self.verdicts = Verdicts(lambda: self._rests_on)
        current_run().set_part(Owners, self.owners)
        current_run().set_part(Runner, self)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Let an xdist worker join the transaction."""
        node.workerinput[_FOR_WORKERS] = self.transaction.id

    def supervise(self, path: Path) -> Supervisor:
        """The supervisor for a cassette that opens now."""
        return _Supervisor(self, path)

    def note_open(self, recorder: Any) -> None:
        """Follow a cassette's tests. An eval's takes and set-up do not belong to one."""
        if not (recorder.lookup.source.dependencies or (recorder.is_setup and self.item)):
            self.verdicts.note_open(recorder)

    def _files_of(self, is_used: Callable[[str], bool]) -> list[Path]:
        fixtures = (one for one in self._fixtures if one.files and is_used(one.definition.argname))
        return [path for fixture in fixtures for path in fixture.files]

    def dependencies_of(self, path: Path) -> Dependencies:
        """The place in the transaction of a cassette that opens now."""
        if fixture := self.being_set_up:
            fixture.files.append(path)

            def dependents() -> Dependents | None:
                """A cassette that stays open gets the tests' own calls too. None rests on those."""
                return fixture.dependents(path) if self.being_set_up is fixture else None

            return Dependencies(self.transaction, fixture.rests_on, dependents=dependents)
        if self.item is None:
            return Dependencies(self.transaction)
        test = self.item.nodeid
        is_inner = has_cassette(self.item) and path != own_path(self.item)
        if not (is_inner and self.owners.is_replayed_later(path)):
            return Dependencies(self.transaction, self._rests_on, test)
        self._rests_on.append(path)  # The test's own cassette may quote this block's answers.
        return Dependencies(self.transaction, self._rests_on, test, lambda: Dependents([test]))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Note which test is running."""
        self.item = self.latest_item = item
        self.replay_notes.clear()
        self._rests_on = self._files_of(partial(may_use, item))
        try:
            return (yield)
        finally:
            self.item = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: Fixture, request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        """What a wider fixture opens belongs to no one test, and its tests rest on it."""
        watch_teardown(request, self.note_teardown_error)
        if fixturedef.scope == "function" or not (item := self.latest_item):
            return (yield)
        node = request.node
        fixture = _WideFixture(
            fixturedef,
            partial(self._collection.dependents, fixturedef, node, item),
            self._files_of(lambda name: name in needed_by(fixturedef.argname, item)),
            files=[],
        )
        self._fixtures.append(fixture)
        fixturedef.addfinalizer(lambda: self._fixtures.remove(fixture))
        outer = self.item, self.being_set_up
        self.item, self.being_set_up = None, fixture
        try:
            return (yield)
        finally:
            self.item, self.being_set_up = outer
            self._rests_on += fixture.files

    def note_teardown_error(self, error: BaseException) -> None:
        """Count an error in a fixture's teardown."""
        rehearsal = self.item and self.item.stash.get(REHEARSAL, None)
        self.events["failure"] += not (rehearsal and rehearsal.excuses(error))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        """Count a failure, and say in its report which answers were replayed."""
        report = yield
        # pytest-rerunfailures logs a failure only after the teardown, which is too late for us.
        self.events["failure"] += report.failed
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
        self.events["failure"] += report.failed
        self.events["skip"] += report.skipped
        self._has_mixed_effects |= MIXED_EFFECTS in getattr(report, "agentic_test_miss", ())
        if not report.passed:
            self._passed.discard(report.nodeid)
        elif report.when == "call":
            self._passed.add(report.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Count a module that was skipped as a whole."""
        self.events["skip"] += report.skipped

    def pytest_keyboard_interrupt(self) -> None:
        """Count Ctrl-C and `pytest.exit` as a failure."""
        self.events.update(("failure", "interrupt"))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Commit the transaction. After a whole run, drop the recordings that no test needed."""
        if self.is_worker:
            return
        if lines := self.transaction.commit(self._passed):
            self._not_saved = [*lines, f"{ADVICE} {self._command_for_all()}"]
        has_failed = lines or session.exitstatus or self.events["skip"] or self.events["interrupt"]
        if (files := self.owners.to_tidy()) and not has_failed and self.has_all_tests():
            from agentic_test.cassette.named_files import drop_unneeded

            for uses in files:
                drop_unneeded(uses, is_committed=True)
                self.tidied.add(str(uses[0].path))
        for path, uses in self.owners.uses.items():
            if any(use.is_deferred for use in uses) and str(path) not in self.tidied:
                current_run().not_saved.add(str(path))
                self._not_saved.append(f"{shown(path)} {NEEDS_WHOLE_RUN}")
        if self._not_saved and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _command_for_all(self) -> str:
        """The command that records every test in the way that this run could not."""
        resolved = resolve_mode(None, find_project())
        mode = "record" if resolved.mode is CassetteMode.RECORD else "update"
        command = f"pytest --cassette-mode={mode}"
        if not (resolved.rerun_tools or self._has_mixed_effects):
            return command
        if self._config.getoption("numprocesses", None) is not None:  # `addopts` may set it.
            command += f" {WITHOUT_XDIST}"
        return f"{command} {RERUN_TOOLS}"

    def has_all_tests(self) -> bool:
        """Whether the run was started with every test of the project."""
        item, collection = self.latest_item, self._collection
        if item is None or is_filtered(self._config):
            return False
        return len(item.session.items) == collection.collected and not collection.left_out

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Say which recordings were not saved, and how to finish them."""
        if self._not_saved:
            terminalreporter.section("recordings that were not saved", red=True)
        for line in self._not_saved:
            terminalreporter.write_line(for_terminal(line))
