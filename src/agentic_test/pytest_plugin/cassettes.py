"""The `cassette` marker and fixture, and finishing each cassette with the test that owns it."""

from collections.abc import Container, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.api.expected_errors import marking_expected_errors
from agentic_test.project.run import current_run
from agentic_test.project.settings import find_project
from agentic_test.pytest_plugin.collection import (
    Collection,
    asks_for_fixture,
    derived_path,
    marker_arguments,
)

if TYPE_CHECKING:
    from agentic_test.api.cassette import Cassette
    from agentic_test.cassette.recorder import Recorder
    from agentic_test.errors import CassetteError

_TEARDOWN = "teardown"
# The marker's arguments that judge a run with faults.
SWEEP_ARGUMENTS = ("safe_to_repeat", "accept", "fail_on", "finding")
# While a test has a run that is not reported: its `Rehearsal`.
REHEARSAL = pytest.StashKey[Any]()


class _TestState:
    """The cassettes of one test, and how the test went."""

    def __init__(self) -> None:
        # The recorders of wider fixtures and of imports, which outlive this test.
        self.inherited = current_run().unclosed()
        # The test's own cassette, from the marker or the fixture.
        self.recorder: Recorder | None = None
        self.cassette: Cassette | None = None
        self.allow_unused = False
        self.passed = False
        # Misses that have already failed the test, or that the test expected.
        self.reported: list[CassetteError] = []

    def own_recorders(self) -> list["Recorder"]:
        """The open recorders that must be finished when this test ends."""
        bound = [
            recorder for recorder in current_run().unclosed() if recorder not in self.inherited
        ]
        return [*bound, self.recorder] if self.recorder and not self.recorder.closed else bound

    def verify_used(self, *, except_purpose: str | None = None) -> None:
        """Raise if the test's own cassette has an unused recording that nothing explains."""
        if self.recorder and not (self.allow_unused or self.reported):
            self.recorder.verify_used(except_purpose=except_purpose)


_TEST = pytest.StashKey[_TestState]()


def allows_unused(arguments: dict[str, Any]) -> bool:
    """Whether a marker's test may leave recordings unused. With faults it owns no named file."""
    return bool(arguments.get("allow_unused") or (arguments.get("faults") and "path" in arguments))


def _open(item: pytest.Item, collection: Collection) -> "Cassette":
    """The test's own cassette, which is opened on first use."""
    from agentic_test.api.cassette import Cassette, opened
    from agentic_test.cassette.lookup import Source
    from agentic_test.cassette.options import resolve_options
    from agentic_test.cassette.recorder import Recorder

    test = item.stash[_TEST]
    if test.cassette is None:
        arguments: Any = marker_arguments(item)
        test.allow_unused = allows_unused(arguments)
        safe_to_repeat = arguments.get("safe_to_repeat")
        for name in ("allow_unused", *SWEEP_ARGUMENTS):
            arguments.pop(name, None)
        if rehearsal := item.stash.get(REHEARSAL, None):
            arguments.pop("faults", None)
        if "path" in arguments:
            source = Source(item.config.rootpath / arguments.pop("path"))
        elif (path := derived_path(item)).exists():
            source = Source(path, is_derived=True)
        else:
            source = Source(path, is_derived=True, orphans=collection.orphans(item))
        options = resolve_options(arguments, find_project(item.path.parent))
        options = options.allowing_repeats(safe_to_repeat)
        if rehearsal:
            options = rehearsal.changed(options)
        elif source.is_derived:  # With faults too, the test records its own cassette.
            options = options._replace(remedy=None)
        test.recorder = opened(Recorder(source, options))
        if rehearsal:
            rehearsal.recorder = test.recorder
        if not test.allow_unused:
            test.recorder.saver.note_must_use_up()
        test.cassette = Cassette(test.recorder)
    return test.cassette


def recorder_of(item: pytest.Item) -> "Recorder | None":
    """The recorder of a running test's own cassette."""
    return item.stash[_TEST].recorder if _TEST in item.stash else None


def adopt(item: pytest.Item, recorder: "Recorder") -> None:
    """Make an open recorder the test's own. It may leave recordings unused, as in vcrpy."""
    from agentic_test.api.cassette import Cassette

    test = item.stash[_TEST]
    test.recorder, test.cassette, test.allow_unused = recorder, Cassette(recorder), True


def _raise_first_miss(test: _TestState, failure: BaseException | None) -> None:
    """Fail the test with its first miss, unless that is its `failure` or the test expected it."""
    misses = []
    for recorder in [*test.inherited, *test.own_recorders()]:
        if recorder.error and not recorder.closed:
            misses.append(recorder.error)
            if recorder in test.inherited:  # It outlives this test, and the next is not at fault.
                recorder.clear_errors()
    test.reported += misses
    for error in misses:
        if error in (failure, getattr(failure, "copy_of", None)):
            return
        if not error.expected:
            raise error


def _finish(
    recorders: list["Recorder"], *, succeeded: bool, reported: Container[BaseException | None] = ()
) -> None:
    with ExitStack() as stack:  # Each one is saved even if another raises.
        for recorder in recorders:
            raise_error = recorder.error not in reported
            stack.callback(recorder.finish, succeeded=succeeded, raise_error=raise_error)


class Cassettes:
    """Opens each cassette, and finishes it with its test or fixture."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection

    def cassette_for(self, request: pytest.FixtureRequest) -> Any:
        """The value of the fixture `cassette`."""
        item = request.node
        plugins, is_vcr = item.config.pluginmanager, item.get_closest_marker("vcr")
        if is_vcr and plugins.has_plugin("agentic_test_vcr_marker"):
            request.getfixturevalue("_agentic_test_vcr_marker")
        elif is_vcr and plugins.has_plugin("cassetter"):
            return request.getfixturevalue("cassette")
        return _open(item, self._collection) if asks_for_fixture(item) else None

    @contextmanager
    def around(self, item: pytest.Item) -> Iterator[None]:
        """Follow a test from before its function fixtures until after them."""
        if _TEST in item.stash:  # It began when the plugins did, and has now asked for the fixture.
            yield
            return
        test = item.stash[_TEST] = _TestState()
        if item.get_closest_marker("cassette"):
            try:
                _open(item, self._collection)
            except BaseException:
                del item.stash[_TEST]
                raise
        yield
        del item.stash[_TEST]
        _finish(test.own_recorders(), succeeded=test.passed, reported=test.reported)
        if test.passed:
            test.verify_used()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        """Finish the cassettes that a wider fixture made when that fixture is torn down."""
        if fixturedef.scope == "function":
            return (yield)
        before = current_run().unclosed()
        made: list[Recorder] = []
        # It is added before the fixture's own finalizers, and so runs after them.
        fixturedef.addfinalizer(lambda: _finish(made, succeeded=not request.session.shouldstop))
        try:
            return (yield)
        finally:
            made += [recorder for recorder in current_run().unclosed() if recorder not in before]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Fail a test that swallowed a miss or left a recording unused."""
        test = item.stash.get(_TEST, None)
        if test is None:
            return (yield)
        try:
            with marking_expected_errors():
                result = yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as failure:
            _raise_first_miss(test, failure)
            raise
        finally:
            if test.recorder:
                test.recorder.default_purpose = _TEARDOWN
        _raise_first_miss(test, None)
        test.verify_used(except_purpose=_TEARDOWN)
        test.passed = True
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Notice a failure that was reported without being raised, as unittest cases do."""
        report = yield
        if report.when == "call" and not report.passed and (test := item.stash.get(_TEST, None)):
            test.passed = False
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Finish the cassettes that were made during collection after the last test."""
        at_import, finished = current_run().unclosed(), False
        try:
            result = yield
            finished = True
            return result
        finally:
            _finish(at_import, succeeded=finished and not session.testsfailed)
