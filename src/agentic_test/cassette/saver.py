"""`Saver`: decide what a finished run may do to its cassette.

A recording is replaced only by a run that is known to be whole: it ended normally and lost no call.
`ownership` says whether it may also drop what it did not use, and `transaction` whether the new
file must wait for others. The writing is in `saving`, which a plain replay never imports.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agentic_test.cassette.call_log import CallLog
from agentic_test.cassette.call_record import AnsweredCalls, CallRecord, Lost, Saved
from agentic_test.cassette.lookup import Lookup
from agentic_test.cassette.shared import belongs_in_shared
from agentic_test.cassette.storage.cassette_file import is_complete
from agentic_test.cassette.traffic import Traffic
from agentic_test.cassette.transaction import Ending
from agentic_test.errors import CassetteError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.run_stats import CassetteStats


class SavePolicy(NamedTuple):
    """How a kind of cassette is saved."""

    # For a take: a run that is not whole leaves no file, and any other leaves one.
    all_or_nothing: bool = False
    # Whether to warn of a whole run with no call to store.
    expects_calls: bool = True
    # Given the calls and whether the run succeeded: those to store, or None to write nothing.
    select: Callable[[AnsweredCalls, bool], AnsweredCalls | None] = lambda calls, _: calls


class Saver:
    """Follows one cassette's run, and saves it at the end."""

    def __init__(self, lookup: Lookup, log: CallLog, traffic: Traffic, policy: SavePolicy) -> None:
        self._lookup, self._log, self._traffic, self._policy = lookup, log, traffic, policy
        self._file, self._supervisor = lookup.file, lookup.supervisor
        self._unittest_failed: Callable[[], bool] = lambda: False
        self._has_new_call = False
        self.saved = Saved()
        self._note_use("cut short")  # That is how it has ended if the process is killed.

    @property
    def can_save(self) -> bool:
        """Whether the mode lets this run write the file."""
        if self._lookup.replay_only:  # A judge's unreadable answer may have been asked for again.
            return any(call.is_new and not call.is_shared for call in self._log.calls)
        return self._lookup.mode is not CassetteMode.LIVE

    @contextmanager
    def watching(self) -> Iterator[None]:
        """During a block, notice a failure that unittest would hide from the cassette."""
        if self._policy.all_or_nothing or not self.can_save:
            yield
            return
        from agentic_test.cassette.unittest_failures import watching_unittest

        with watching_unittest() as self._unittest_failed:
            yield

    def note_call(self, call: CallRecord) -> None:
        """Learn of a call. The first new answer of a base holds back all that rests on it."""
        lookup = self._lookup
        self._supervisor.note_call(None if call.is_new else lookup.wording.replayed)
        if call.is_shared or not call.is_new or self._has_new_call:
            return
        self._has_new_call = True
        if not lookup.dependencies or lookup.mode is CassetteMode.LIVE:
            return
        find_dependents = lookup.dependencies.dependents
        if find_dependents and is_complete(self._file.source) and (dependents := find_dependents()):
            lookup.dependencies.transaction.renew(self._file.target, dependents)
            self._note_use("cut short")

    def _note_use(self, ending: Ending) -> None:
        """If the file is part of a transaction, hold it back and tell how far its run has got."""
        file, dependencies = self._file, self._lookup.dependencies
        if not (
            dependencies and dependencies.transaction.holds(file.target, dependencies.rests_on)
        ):
            return
        file.is_held, file.draft = True, dependencies.transaction.draft_of(file.target)
        dependencies.note(
            file.target,
            self._lookup.stage.path,
            ending,
            is_precious=ending != "whole" and is_complete(file.source),
            used_staged=any(call.is_staged for call in self._log.calls),
        )

    @property
    def _is_tests_own(self) -> bool:
        use = self._lookup.use
        return (use.is_derived or use.must_use_up) and not self._policy.all_or_nothing

    def lost_calls(self) -> list[Lost]:
        """The live calls that ended without a result, unless a retry succeeded."""
        return self._log.lost(self._lookup.index.matcher)

    def save(self, *, succeeded: bool, passed: bool) -> None:
        """Write the file as far as this run may. `passed` is an attempt's verdict."""
        lookup = self._lookup
        succeeded = succeeded and not (self._supervisor.saw_failure() or self._unittest_failed())
        ending: Ending = "whole" if succeeded else "failed"
        if self._is_tests_own and self._supervisor.saw_loss():
            ending = "cut short"  # The outage was in a cassette that the test opened itself.
        if self.can_save or any(call.is_new for call in self._log.calls):
            lost = self.lost_calls()
            if lost or (not succeeded and self._supervisor.saw_interrupt()):
                ending = "cut short"
            if lookup.mode is not CassetteMode.LIVE:
                if lost:
                    self._supervisor.note_loss()
                self._write(ending, lost, succeeded=succeeded, passed=passed)
        self._note_use("failed" if self.saved.earlier_take_kept else ending)
        if lookup.renamed and not (self._file.target.exists() or self._file.has_draft):
            lookup.renamed.release()
        if lookup.dependencies and lookup.source.is_setup and self._log.calls:
            lookup.dependencies.transaction.note_base(self._file.target)

    def _write(self, ending: Ending, lost: list[Lost], *, succeeded: bool, passed: bool) -> None:
        from agentic_test.cassette import saving

        lookup, answered = self._lookup, self._log.answered()
        own = [pair for pair in answered if not (pair[0].is_shared and belongs_in_shared(pair[1]))]
        try:
            recorded = saving.add_to_shared(lookup, answered, is_whole=ending == "whole")
            if self.can_save and (selected := self._policy.select(own, succeeded)) is not None:
                run = saving.FinishedRun(
                    lookup=lookup,
                    answered=selected,
                    ending=ending,
                    unnoticed_loss=lost[0] if lost and succeeded else None,
                    verdict_passed=passed,
                    ignored_urls=list(self._traffic.ignored_urls(lookup.redactor().text)),
                    all_or_nothing=self._policy.all_or_nothing,
                    expects_calls=self._policy.expects_calls,
                )
                self.saved = saving.save(run)
        except RecursionError:
            raise CassetteError(f"A response is nested too deeply for {lookup.name}.") from None
        self.saved = self.saved._replace(recorded=self.saved.recorded + recorded)

    def note_must_use_up(self) -> None:
        """Learn that the test must use every recording, and so owns the file."""
        use = self._lookup.use
        self._lookup.owners.note_must_use_up(use)
        if use.needs and use.must_use_up and not self._supervisor.saw_skip():
            from agentic_test.cassette.saving import drop_unneeded

            drop_unneeded([use], is_committed=False)

    def stats(self, error: CassetteError | None) -> CassetteStats:
        """The figures of the closed cassette."""
        renamed = self._lookup.renamed
        return self._log.stats(self._file.target, error)._replace(
            recorded=self.saved.recorded,
            kept=0 if self._lookup.use.must_use_up else self.saved.kept,
            copied_from=str(renamed.source) if renamed and renamed.source else "",
        )
