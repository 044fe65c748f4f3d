"""Store in a cassette whether its test passed live, and let a live failure stand in replay.

What only a recording run or a stored failure needs is imported on first use.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.errors import CassetteError

if TYPE_CHECKING:
    from agentic_test.cassette.recorder import Recorder

_TESTS = "tests"


def _code_of(item: pytest.Function) -> str:
    from agentic_test.project.code import code_hash

    return code_hash(item.function)


def _name_of(item: pytest.Function, recorder: "Recorder") -> str:
    return recorder.redactor().text(item.nodeid)


def _failures_in(recorder: "Recorder") -> dict[str, dict[str, Any]]:
    stored = recorder.lookup.stored_facts.get(_TESTS, {})
    return {name: verdict for name, verdict in stored.items() if not verdict.get("passed", True)}


def _live_failure(item: pytest.Function, recorder: "Recorder") -> dict[str, Any] | None:
    """The stored failure of this test's code. A new name or file does not change a test."""
    if not (failures := _failures_in(recorder)):
        return None
    name, code = _name_of(item, recorder), _code_of(item)
    is_known = name in recorder.lookup.stored_facts[_TESTS]
    is_own = recorder.lookup.use.is_derived and recorder.lookup.supervisor.test is item
    for other, verdict in failures.items():
        is_renamed = is_own or other.partition("[")[2] == name.partition("[")[2]
        if verdict.get("code") == code and (other == name or (is_renamed and not is_known)):
            return verdict
    return None


def _store(item: pytest.Function, recorder: "Recorder", *, passed: bool) -> None:
    """Make the verdict a fact of the cassette, if the test had an answer from a live call."""
    from agentic_test.cassette import verdicts

    lookup, calls = recorder.lookup, verdicts.own_calls(recorder.calls)
    recorder.saver.has_verdict = True
    if not any(call.is_new for call in calls):
        return
    name, is_own = _name_of(item, recorder), lookup.supervisor.test is item
    tests = lookup.facts.get(_TESTS, lookup.stored_facts.get(_TESTS, {}))
    verdict: dict[str, Any] = {"code": _code_of(item), "passed": passed}
    if not passed:
        verdict |= verdicts.failure(calls, recorder.redactor, _live_failure(item, recorder))
    elif not (is_own or name in tests or _live_failure(item, recorder)):
        return  # A fixture's cassette need not list all its tests.
    if not (passed or is_own or "redacted" in verdict or verdicts.has_tools(calls)):
        return  # Nor those that will fail in replay for the same reason.
    if is_own and lookup.use.is_derived:
        tests = {}
    if tests.get(name) != verdict:
        lookup.facts[_TESTS] = tests | {name: verdict}
        if is_own:
            _amend(recorder, {name: verdict})


def _amend(recorder: "Recorder", new: dict[str, Any]) -> None:
    """Add verdicts to a file, if this run has saved it before their tests had ended."""
    from msgspec.structs import replace

    file, is_deferred = recorder.lookup.file, recorder.lookup.use.is_deferred
    if is_deferred or not (recorder.closed and (file.has_draft or file.was_saved_by_another)):
        return
    with file.locked():
        if recorder.saver.stats(None).recorded and (contents := file.read_target()):
            old = contents.facts.get(_TESTS, {})
            if old | new != old:
                file.write(replace(contents, facts=contents.facts | {_TESTS: old | new}))


class Verdicts:
    """`rests_on` gives the files of the running test's wider fixtures."""

    def __init__(self, rests_on: Callable[[], list[Path]]) -> None:
        self._rests_on = rests_on
        # The cassettes of the running test, and those that belong to no one test.
        self._own: list[Recorder] = []
        self._wide: list[Recorder] = []
        # How many calls each of the latter had when the test began.
        self._calls_before: dict[Recorder, int] = {}
        self._has_failed = self._lacks_verdict = False

    def note_open(self, recorder: "Recorder") -> None:
        """Learn of a cassette that has opened."""
        if recorder.lookup.supervisor.test:
            self._own.append(recorder)
        else:
            self._wide.append(recorder)

    def _recorders(self) -> list["Recorder"]:
        """The cassettes from which the running test may have had answers."""
        files = self._rests_on()
        wide = [
            recorder
            for recorder in self._wide
            if recorder.lookup.file.target in files or self._was_called(recorder)
        ]
        return [*self._own, *wide]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        """Begin a test, or another run of it."""
        self._own, self._has_failed, self._lacks_verdict = [], False, False
        self._calls_before = {recorder: len(recorder.calls) for recorder in self._wide}
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Fail a test that may pass only because it is replayed."""
        __tracebackhide__ = True
        result = yield
        if not isinstance(item, pytest.Function):
            return result
        for recorder in self._recorders():
            if verdict := _live_failure(item, recorder):
                from agentic_test.cassette import verdicts

                if why := verdicts.why_it_stands(verdict, verdicts.own_calls(recorder.calls)):
                    command = "pytest --cassette-mode=record"  # No one test renews a fixture.
                    if recorder in self._own:
                        command = recorder.wording.record_command()
                    raise AssertionError(
                        f"This test failed live, when {recorder.name} was recorded, and has not "
                        f"changed since. It may pass now only because {why}. If the fault is "
                        f"fixed, record it again: {command}"
                    )
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, Any, Any]:
        """Store the verdict so far. A skip, an outage or a cassette's own error gives none."""
        report = yield
        if not isinstance(item, pytest.Function):
            return report
        error = call.excinfo and call.excinfo.value
        if isinstance(error, CassetteError | pytest.skip.Exception):
            self._lacks_verdict = True
        elif error is not None:
            self._has_failed = True
        elif call.when != "call":
            return report
        writing = [recorder for recorder in self._recorders() if recorder.saver.can_save]
        if self._has_failed and any(self._was_called(r) and r.saver.lost_calls() for r in writing):
            self._lacks_verdict = True
        # pytest also blames this test for an outage in the teardown of a wider fixture.
        if call.when == "teardown" and any(r.lookup.supervisor.saw("loss") for r in self._own):
            self._lacks_verdict = True
        for recorder in writing:
            lookup = recorder.lookup
            if not self._lacks_verdict and lookup.owners.is_replayed_later(lookup.file.target):
                with suppress(CassetteError):  # `redact=` fails, and saving will report that.
                    _store(item, recorder, passed=not self._has_failed)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """Amend the fixtures' files. Until now, other recordings have rested on them."""
        for recorder in self._wide:
            if tests := recorder.lookup.facts.get(_TESTS):
                _amend(recorder, tests)

    def _was_called(self, recorder: "Recorder") -> bool:
        return len(recorder.calls) > self._calls_before.get(recorder, 0)
