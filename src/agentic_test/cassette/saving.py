"""`Saver`: at the end of a run, replace its cassette, add to it, or stage what was paid for.

A recording is replaced only by a run that is known to be whole: it ended normally and lost no call.
`ownership` says whether it may also drop what it did not use, and `transaction` whether the new
file must wait for others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from agentic_test.cassette.call_log import AnsweredCalls, CallLog, CallRecord, Lost
from agentic_test.cassette.effects import Effects, keep_equal_recordings, name_of
from agentic_test.cassette.interactions import (
    FINISHED,
    Contents,
    HttpExchange,
    Interaction,
    ToolRun,
    belongs_in_shared,
    touches_state,
    with_label,
    with_redacted_request,
)
from agentic_test.cassette.lookup import Lookup
from agentic_test.cassette.ordering import TimedCall, in_stable_order
from agentic_test.cassette.ownership import HAS_SEVERAL_USERS, NEEDS_WHOLE_RUN
from agentic_test.cassette.storage.cassette_file import is_complete, read_if_sound
from agentic_test.cassette.traffic import Traffic
from agentic_test.cassette.transaction import Ending, Use
from agentic_test.cassette.verdicts import hash_if_redacted
from agentic_test.errors import CassetteError, CassetteFormatError
from agentic_test.files import shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.run_stats import CassetteStats
from agentic_test.wire.collector import ResponseCollector, tick


class SavePolicy(NamedTuple):
    """How a kind of cassette is saved."""

    # For a take: a run that is not whole leaves no file, and any other leaves one.
    all_or_nothing: bool = False
    # Given the calls and whether the run succeeded: those to store, or None to write nothing.
    select: Callable[[AnsweredCalls, bool], AnsweredCalls | None] = lambda calls, _: calls


class Saver:
    """Follows one cassette's run, and saves it at the end."""

    def __init__(
        self, lookup: Lookup, log: CallLog, traffic: Traffic, effects: Effects, policy: SavePolicy
    ) -> None:
        self._lookup, self._log, self._traffic, self._policy = lookup, log, traffic, policy
        self._file, self._supervisor = lookup.file, lookup.supervisor
        self._unittest_failed: Callable[[], bool] = lambda: False
        self._effects, self._has_changed = effects, False
        # The calls to store, and those of them that no cassette holds yet.
        self._answered: AnsweredCalls = ()
        self._new: AnsweredCalls = ()
        # How many calls were recorded, and how many unused recordings were kept.
        self._recorded = self._shared = self._kept = 0
        # True if a take was not replaced because no model call succeeded.
        self.earlier_take_kept = False
        # True if the run's verdict is known, so that a redacted answer cannot hide a failure.
        self.has_verdict = False
        # True if Ctrl-C or the limit on the cost has stopped the run.
        self.was_stopped = False
        # Why the run must fail although its code succeeded.
        self.error = ""
        # The version of the secrets before anything was redacted, if the run records.
        self._secrets_at_start = None
        if not lookup.replay_only:
            self._secrets_at_start = lookup.redactor().secrets.version
        self._note_use("cut short")  # That is how it has ended if the process is killed.

    @property
    def can_save(self) -> bool:
        """Whether the mode lets this run write the file."""
        if self._lookup.options.is_branch:
            return False
        if self._lookup.replay_only:  # A judge's unreadable answer may have been asked for again.
            has_new = any(call.is_new and not call.is_shared for call in self._log.calls)
            return has_new and not self._effects.is_rerun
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
        """Learn of a call."""
        self._supervisor.events["call"] += 1
        if not call.is_new:
            self._supervisor.note_replay(self._replay_note)
        elif not (call.is_shared or call.earlier or call.tool_scopes):
            self._note_change()

    def _replay_note(self) -> str:
        return self._lookup.wording.replayed(self._effects.replayed())

    def _note_change(self) -> None:
        """The first change to a base holds back all that rests on it."""
        dependencies = self._lookup.dependencies
        if self._has_changed or not dependencies or self._lookup.mode is CassetteMode.LIVE:
            return
        self._has_changed, find_dependents = True, dependencies.dependents
        if find_dependents and is_complete(self._file.source) and (dependents := find_dependents()):
            dependencies.transaction.renew(self._file.target, dependents)
            self._note_use("cut short")

    def _note_use(self, ending: Ending) -> None:
        """If the file is part of a transaction, hold it back and tell how far its run has got."""
        if self._lookup.dependencies is None:
            return
        file, (transaction, rests_on, name, _) = self._file, self._lookup.dependencies
        if self._policy.all_or_nothing and not rests_on:  # Nothing rests on a take either.
            return
        if transaction.holds(file.target, rests_on):
            file.is_held, file.draft = True, transaction.draft_of(file.target)
            use = Use(
                str(file.target),
                name,
                list(map(str, rests_on)),
                str(self._lookup.stage.path),
                ending,
                is_precious=ending != "whole" and is_complete(file.source),
                used_staged=any(call.is_staged for call in self._log.calls),
            )
            transaction.note_use(use)

    def lost_calls(self) -> list[Lost]:
        """The live calls that ended without a result, unless a retry succeeded."""
        return self._log.lost(self._lookup.index.matcher)

    def note_must_use_up(self) -> None:
        """Learn that the test must use every recording, and so owns the file."""
        if self._lookup.options.is_branch:
            return
        use = self._lookup.use
        self._lookup.owners.note_must_use_up(use)
        if not (use.needs and use.must_use_up):
            return
        from agentic_test.cassette.named_files import conflicts_with_another_test, drop_unneeded

        if conflicts_with_another_test(self._lookup, use.needs.interactions):
            raise CassetteError(f"{self._lookup.name} {HAS_SEVERAL_USERS}")
        # No other test may have results of its own in the file now, so it needs no labels.
        had_label = any(one.label for one in use.needs.interactions)
        use.needs.interactions[:] = [with_label(one, "") for one in use.needs.interactions]
        if (use.has_added or had_label) and not self._supervisor.saw("skip"):
            drop_unneeded([use], is_committed=False)

    def stats(self, error: CassetteError | None) -> CassetteStats:
        """The figures of the closed cassette."""
        renamed, use = self._lookup.renamed, self._lookup.use
        return self._log.stats(self._file.target, error)._replace(
            recorded=self._recorded + self._shared,
            kept=self._kept if use.existed and not use.must_use_up else 0,
            differing_tools=self._effects.differing,
            copied_from=str(renamed.source) if renamed and renamed.source else "",
        )

    def save(self, *, succeeded: bool, passed: bool) -> None:
        """Write the file as far as this run may. `passed` is an attempt's verdict."""
        lookup, saw = self._lookup, self._supervisor.saw
        if lookup.options.is_branch:
            return
        succeeded = succeeded and not (saw("failure") or self._unittest_failed())
        ending: Ending = "whole" if succeeded else "failed"
        if lookup.use.is_owner and saw("loss") and not self._policy.all_or_nothing:
            ending = "cut short"  # The outage was in a cassette that the test opened itself.
        keep_equal_recordings(self._log)
        may_write = self.can_save or any(call.is_new for call in self._log.calls)
        if may_write and lookup.mode is not CassetteMode.LIVE:
            is_stopped = self.was_stopped or saw("interrupt") or self._effects.is_stopped
            if (lost := self.lost_calls()) or is_stopped:
                ending = "cut short"
            if succeeded and (objection := self._traffic.objection()):
                ending, self.error = "cut short", objection
            self._supervisor.events["loss"] += len(lost)
            has_new = any(call.is_new and not call.is_shared for call, _ in self._log.answered())
            if self.can_save and (has_new or (self._log.calls and lookup.unused())):
                self._note_change()
            self._note_use("cut short")  # A base may have changed since this cassette opened.
            try:
                self._write_and_stage(ending, lost, succeeded=succeeded, passed=passed)
            except RecursionError:
                raise CassetteError(f"A response is nested too deeply for {lookup.name}.") from None
        self._note_use("failed" if self.earlier_take_kept else ending)
        if lookup.renamed and not (self._file.target.exists() or self._file.has_draft):
            lookup.renamed.release()
        if lookup.dependencies and lookup.source.is_setup and self._log.calls:
            lookup.dependencies.transaction.note_base(self._file.target)

    def _write_and_stage(
        self, ending: Ending, lost: list[Lost], *, succeeded: bool, passed: bool
    ) -> None:
        lookup, dependencies = self._lookup, self._lookup.dependencies
        own, lookup.use.label = self._add_to_shared(), lookup.label
        if not self.can_save or (selected := self._policy.select(own, succeeded)) is None:
            return
        verdict_follows = ending == "failed" and self._supervisor.test is not None
        if ending != "whole" and not verdict_follows:
            selected = self._safe_to_reuse(selected)
        self._answered, self._new = selected, [pair for pair in selected if pair[0].is_new]
        base = dependencies and dependencies.transaction.changed_by_another(dependencies.rests_on)
        if base and self._new and not self._file.is_held:
            raise CassetteError(
                f"{lookup.name} was not saved: it rests on {shown(base)}, which another run has "
                "replaced meanwhile. Record it again once that run has ended."
            )
        if dependencies and lookup.source.is_setup and dependencies.dependents:
            redone = [name_of(call.request) for call, _ in self._new if call.earlier]
            if redone and dependencies.transaction.has_saved(self._file.target):
                raise lookup.wording.setup_differs(redone[0])
        if self._policy.all_or_nothing:
            if ending == "whole":
                self._save_take(passed=passed)
        elif ending == "whole":
            self._save_whole()
        elif not self._effects.is_stopped:
            self._save_unfinished(lost if succeeded else [])
        if self._recorded and not self._file.is_held:
            lookup.stage.clear()
        elif ending == "failed" and any(call.is_staged for call, _ in self._new):
            lookup.stage.clear()  # An answer may be why it failed, so the next run asks again.
        elif ending != "failed" and self._new and not self.earlier_take_kept:
            self._stage(self._new)

    def stage_so_far(self) -> None:
        """Stage the new answers of a run that is still under way, and may never be saved."""
        if self.can_save and (new := [pair for pair in self._log.answered() if pair[0].is_new]):
            self._stage(new)

    def _stage(self, new: AnsweredCalls) -> None:
        lookup = self._lookup
        left = list(lookup.staged_index.unused().values())
        lookup.stage.save(self.to_store(self._safe_to_reuse(new), left), lookup.durations)

    def _safe_to_reuse(self, calls: AnsweredCalls) -> AnsweredCalls:
        """Without a verdict, the next run must ask again for an answer that redaction changed."""
        if self.has_verdict:
            return calls
        return [pair for pair in calls if not hash_if_redacted(pair[0], self._lookup.redactor)]

    def _add_to_shared(self) -> AnsweredCalls:
        """Add the shared calls to their file, also from the cassette's own. Returns the others."""
        lookup, own, shared = self._lookup, [], []
        for call, interaction in self._log.answered():
            if not (call.is_shared and belongs_in_shared(interaction)):
                own.append((call, interaction))
            elif call.is_new or call.recording in lookup.index.recordings:
                shared.append(replace(interaction, purpose=""))
                self._shared += call.is_new
        if lookup.shared and shared:
            lookup.shared.add(self._without_credentials(shared))
        return own

    def _save_whole(self) -> None:
        from agentic_test.cassette.named_files import conflicts_with_another_test

        lookup, file = self._lookup, self._file
        if not self._answered:
            if not lookup.source.is_required:
                return
            # All the test's calls may have gone to the shared file, or to a block of its own.
            if not (lookup.shared or (lookup.use.must_use_up and self._supervisor.saw("call"))):
                # Replay would fail for the unused recordings of an earlier run.
                is_outdated = lookup.use.must_use_up and file.source.exists()
                state = "is now empty" if is_outdated else "was not written"
                warning = f"No model call was seen, so {shown(file.target)} {state}."
                if urls := self._traffic.ignored_urls():
                    warning += f" These passed by: {urls}. Add any with include=."
                self._traffic.warn(warning)
                if not is_outdated:
                    return
        with file.locked():
            if conflicts_with_another_test(lookup, [answer for _, answer in self._answered]):
                self.error = f"{lookup.name} {HAS_SEVERAL_USERS}"
            elif self._may_replace():
                self._replace()
            else:
                self._add()
            if self._recorded:
                lookup.owners.note_saved(file.target)

    def _may_replace(self) -> bool:
        lookup = self._lookup
        if self._supervisor.saw("skip") or (lookup.replay_only and lookup.index.unused()):
            return False
        # Two blocks of one run share their file. Of two runs, the one that ends later counts.
        if self._file.was_saved_by_another and lookup.owners.saved_last(self._file.target):
            return False
        return lookup.owners.may_replace(lookup.use)

    def _replace(self, *, incomplete: bool = False) -> None:
        from agentic_test.cassette.named_files import Needs, finished_now

        lookup = self._lookup
        unused = list(lookup.index.unused().values())
        outdated = lookup.stored is None or lookup.stored.incomplete or bool(unused)
        finished = finished_now(lookup.stored, lookup) if incomplete and lookup.label else {}
        facts = lookup.stored_facts | lookup.facts | {FINISHED: finished}
        facts = {kind: some for kind, some in facts.items() if some}
        outdated = outdated or facts != lookup.stored_facts
        interactions = None
        if self._new or (outdated and not incomplete):
            interactions = self.to_store(self._answered, unused if incomplete else [])
            self._write(Contents(interactions, incomplete, lookup.durations, facts))
            if not lookup.use.is_derived:
                self._note_recorded(interactions)
        if not (lookup.use.is_derived or incomplete):
            needed = interactions or self.to_store(self._answered)
            lookup.use.needs = Needs(self._file, needed, lookup.index.matcher, lookup.facts)

    def _note_recorded(self, interactions: list[Interaction]) -> None:
        from agentic_test.cassette.staging import is_reusable

        use = self._lookup.use
        use.recorded, use.reusable = interactions, list(filter(is_reusable, interactions))

    def _add(self) -> None:
        """Add this run's new calls to a file that others may need, and drop nothing from it."""
        from agentic_test.cassette.named_files import (
            Needs,
            breaks_another_test,
            calls_to_add,
            finished_now,
            in_place_of_equals,
            joined_facts,
        )

        lookup, file, matcher = self._lookup, self._file, self._lookup.index.matcher
        use, needed = lookup.use, self.to_store(self._answered)
        new = self.to_store(calls_to_add(self._answered, use.label))
        use.needs = Needs(file, needed, matcher, lookup.facts)
        self._note_recorded(new)
        use.has_added, self._kept = True, len(lookup.index.unused())
        if file.source.exists() and not (new or use.found_incomplete or use.is_unfinished):
            return
        try:
            # Our file will hide one of vcrpy's, which other tests may need.
            theirs = file.read_target() or lookup.stored or lookup.source.read(lookup)
        except CassetteFormatError:
            if lookup.stored is not None:
                raise
            theirs = None  # Recording again is the cure for a damaged file.
        old = theirs.interactions if theirs else []
        is_record = lookup.mode is CassetteMode.RECORD
        redone = {matcher.key(call.request) for call, _ in self._new if is_record or call.earlier}
        interactions, replaced = in_place_of_equals(old, new, matcher, redone)
        if breaks_another_test(replaced, old, new):  # Only a whole run can replace that answer.
            if self._supervisor.may_be_whole_run():
                use.is_deferred, self._recorded = True, len(new)
            else:
                self.error = f"{lookup.name} {NEEDS_WHOLE_RUN}"
            return
        facts = joined_facts([theirs.facts if theirs else {}, lookup.facts])
        finished = finished_now(theirs, lookup)
        self._write(Contents(interactions, bool(finished), facts=facts | {FINISHED: finished}))
        self._kept = max(len(interactions) - len(needed), 0)

    def _save_unfinished(self, unnoticed: list[Lost]) -> None:
        """Such a run may begin or extend an incomplete file, so the next need not pay again."""
        lookup, file, stored = self._lookup, self._file, self._lookup.stored
        is_kept = file.source.exists()
        if self.error:  # The next run must really call a service, and so all tools before it too.
            self._answered = [one for one in self._answered if not touches_state(one[0].request)]
            self._new = [one for one in self._answered if one[0].is_new]
        lookup.use.is_unfinished = lookup.owners.began_incomplete(lookup.use)
        if lookup.use.is_unfinished and lookup.follows_other_tests and (self._new or is_kept):
            with file.locked():
                self._add()
            is_kept = False
        elif self._new:
            with file.locked():
                is_resumed = stored and stored.incomplete and not file.was_saved_by_another
                if not (is_kept := file.source.exists() and not is_resumed):
                    self._replace(incomplete=True)
        if not unnoticed:
            return
        state = f"{shown(file.target)} {'is incomplete' if self._answered else 'was not written'}"
        if is_kept:
            state = f"{shown(file.source)} was left as it was"
        problem = (
            f"A call ended in {unnoticed[0].reason}, which is never recorded: {state}. If the test "
            "is about that error, let a FakeChatModel give it."
        )
        if lookup.owners.is_replayed_later(file.target):
            self.error = problem
        else:
            self._traffic.warn(problem)

    def _save_take(self, *, passed: bool) -> None:
        if not passed:
            from agentic_test.cassette.named_files import to_providers

            # A provider can word a bad key or a retired model in any way, so we do not read it.
            live = to_providers([result for _, result in self._new])
            telling = live or to_providers([result for _, result in self._answered])
            telling = [one for one in telling if one.request.route.generates] or telling
            earlier = read_if_sound(self._file.source) or Contents([])
            if not _any_answered(telling) and _any_answered(to_providers(earlier.interactions)):
                self.earlier_take_kept = True
                return
        self._replace()
        if not self._answered and (urls := self._traffic.ignored_urls()):
            self._traffic.warn(
                f"No model call was seen, so the take {shown(self._file.target)} is empty. These "
                f"passed by, and will go live in replay too: {urls}. If one is a model, add it "
                "with include= or with a plugin."
            )

    def to_store(self, calls: AnsweredCalls, kept: Sequence[Interaction] = ()) -> list[Interaction]:
        """Some calls in a stable order, followed by earlier recordings that are `kept`."""
        from agentic_test.cassette.held_values import with_held_values

        matcher, now, timed = self._lookup.index.matcher, tick(), []
        is_redacted_for_good, label = self._knew_every_secret(calls), self._lookup.label
        keeps_labels = label and not any(c.is_new and touches_state(c.request) for c, _ in calls)
        for call, answer in calls:
            result = answer
            if not (is_redacted_for_good and _has_unchanged_body(call, answer)):
                result = with_held_values(call, answer, self._log, self._lookup.redactor().secrets)
            started, ended = call.progress.started, call.progress.ended or now
            if isinstance(result, ToolRun) and result.ending == "runs":
                ended = started  # A tool that still runs does not race with its own calls.
            if not keeps_labels:
                result = with_label(result, label)
            timed.append(TimedCall(result, call.timing, started, ended))
        interactions = [*in_stable_order(timed, matcher), *kept]
        if is_redacted_for_good and not kept:
            return interactions
        return self._without_credentials(interactions)

    def _knew_every_secret(self, calls: AnsweredCalls) -> bool:
        """Whether these are live HTTP calls, redacted with all the secrets that are known now."""
        lookup = self._lookup
        if lookup.options.redact or lookup.redactor().secrets.version != self._secrets_at_start:
            return False
        return all(
            isinstance(answer, HttpExchange) and not (call.replayed or call.earlier)
            for call, answer in calls
        )

    def _without_credentials(self, interactions: list[Interaction]) -> list[Interaction]:
        """Remove credentials once more: one may first be seen after a call that mentions it."""
        from agentic_test.redaction.redactor import Redactor

        credentials_only = Redactor(secrets=self._lookup.redactor().secrets)
        results = (one.with_redacted_result(credentials_only) for one in interactions)
        return [with_redacted_request(one, credentials_only) for one in results]

    def _write(self, contents: Contents) -> None:
        """Write the file, and warn if it may not replay as its author expects."""
        from agentic_test.cassette.held_values import tools_given_placeholders

        file, warn = self._file, self._traffic.warn
        lookup = self._lookup
        # This comes first: a worker that sees the file must not take it for an old one.
        if lookup.owners.shares_files and lookup.dependencies and not lookup.use.is_derived:
            lookup.dependencies.transaction.note_recorded(file.target)
        file.write(contents)
        self._recorded = len(self._new)
        if self._lookup.redactor().unstable:
            warn(
                f"redact= is not idempotent in {self._lookup.name}: redacting twice must equal "
                "redacting once, because replayed answers come back as history and would no "
                "longer match."
            )
        # Only an answer that redaction has changed can give a tool a placeholder.
        changed = [pair for pair in self._new if not _has_unchanged_body(*pair)]
        if tools := tools_given_placeholders(changed, self._log, lookup.redactor().secrets):
            warn(
                f"Redaction changed the arguments of a call to {', '.join(sorted(tools))} in "
                f"{self._lookup.name}, and the test does not hold the value. On replay the tool "
                "gets the redacted arguments."
            )
        if file.is_vcr and file.given.exists() and not file.is_expected_to_move:
            warn(
                f"Recorded to {shown(file.target)}, which is used from now on. "
                f"{shown(file.given)} is vcrpy's and was left as it was."
            )


def _has_unchanged_body(call: CallRecord, answer: Interaction) -> bool:
    """Whether redaction has left the body of a live HTTP answer as it was."""
    if not (isinstance(answer, HttpExchange) and isinstance(call.progress, ResponseCollector)):
        return False
    live = call.progress.response
    return live is not None and live.body == answer.response.body


def _any_answered(exchanges: Sequence[HttpExchange]) -> bool:
    return any(exchange.observed().answered for exchange in exchanges)
