"""Write a finished run to its cassette: replace the file, add to it, or stage what was paid for."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from agentic_test.cassette.call_record import AnsweredCalls, CallRecord, Lost, Saved
from agentic_test.cassette.interactions import (
    Contents,
    HttpExchange,
    Interaction,
    ToolRun,
    with_redacted_request,
)
from agentic_test.cassette.lookup import Lookup
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.ownership import FileUse
from agentic_test.cassette.shared import belongs_in_shared
from agentic_test.cassette.storage import file_format
from agentic_test.cassette.storage.cassette_file import CassetteFile, read_bytes
from agentic_test.cassette.storage.ordering import TimedCall, in_stable_order
from agentic_test.cassette.transaction import Ending
from agentic_test.errors import CassetteError, CassetteFormatError
from agentic_test.files import shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.redaction.redactor import Redactor
from agentic_test.wire.progress import tick


@dataclass(frozen=True)
class FinishedRun:
    """A run whose cassette has closed. Its last two fields are those of its `SavePolicy`."""

    lookup: Lookup
    answered: AnsweredCalls
    ending: Ending
    # A call that was lost although the code under test succeeded.
    unnoticed_loss: Lost | None
    # False if an attempt failed although it ran to its end.
    verdict_passed: bool
    ignored_urls: list[str]
    all_or_nothing: bool
    expects_calls: bool

    @property
    def new(self) -> AnsweredCalls:
        """The answered calls that no cassette holds yet."""
        return [(call, result) for call, result in self.answered if call.is_new]

    def to_store(self, calls: AnsweredCalls, kept: Sequence[Interaction] = ()) -> list[Interaction]:
        """Some of its calls in a stable order, followed by earlier recordings that are `kept`."""
        matcher, now = self.lookup.index.matcher, tick()
        timed = [
            TimedCall(
                interaction,
                matcher.key(call.request),
                call.timing,
                call.progress.started,
                # A tool that still runs does not race with the calls that it makes.
                call.progress.started if _still_runs(interaction) else call.progress.ended or now,
            )
            for call, interaction in calls
        ]
        return _without_credentials([*in_stable_order(timed), *kept], self.lookup.redactor())


class _Needs(NamedTuple):
    """The interactions that one test or fixture needs from a file without an owner."""

    file: CassetteFile
    interactions: list[Interaction]
    matcher: Matcher


def save(run: FinishedRun) -> Saved:
    """Write the file as far as this run may, and stage the answers that it has not got."""
    lookup, dependencies = run.lookup, run.lookup.dependencies
    base = dependencies and dependencies.transaction.changed_by_another(dependencies.rests_on)
    if base and run.new and not lookup.file.is_held:
        raise CassetteError(
            f"{lookup.name} was not saved: it rests on {shown(base)}, which another run has "
            "replaced meanwhile. Record it again once that run has ended."
        )
    saved = _write(run)
    if saved.recorded and not lookup.file.is_held:
        lookup.stage.clear()
    elif run.ending == "failed" and any(call.is_staged for call, _ in run.new):
        lookup.stage.clear()  # An answer may be why it failed, so the next run asks again.
    elif run.ending != "failed" and run.new and not saved.earlier_take_kept:
        left = list(lookup.staged_index.unused().values())
        lookup.stage.save(run.to_store(run.new, left), lookup.durations)
    return saved


def _write(run: FinishedRun) -> Saved:
    lookup = run.lookup
    if run.all_or_nothing:
        return _save_take(run) if run.ending == "whole" else Saved()
    if run.ending != "whole":
        return _save_unfinished(run)
    # All the test's calls may have gone to the shared file, or to a cassette that it opened itself.
    has_calls_elsewhere = lookup.shared or (
        lookup.use.must_use_up and lookup.supervisor.saw_calls()
    )
    if not run.answered and not run.expects_calls:
        return Saved()
    if not run.answered and not has_calls_elsewhere:
        return Saved(warnings=[_no_call_warning(lookup.file, run.ignored_urls)])
    with lookup.file.locked():
        saved = _replace(run) if _may_replace(lookup) else _add(run)
        if saved.recorded:
            lookup.owners.note_saved(lookup.file.target)
    return saved


def _may_replace(lookup: Lookup) -> bool:
    if lookup.supervisor.saw_skip() or (lookup.replay_only and lookup.index.unused()):
        return False
    # Two blocks of one run share their file. Of two runs, the one that ends later counts.
    if lookup.file.was_saved_by_another and lookup.owners.saved_last(lookup.file.target):
        return False
    return lookup.owners.may_replace(lookup.use)


def _replace(run: FinishedRun, *, incomplete: bool = False) -> Saved:
    lookup = run.lookup
    unused = list(lookup.index.unused().values())
    outdated = lookup.stored is None or lookup.stored.incomplete or bool(unused)
    if not (run.new or (outdated and not incomplete)):
        return Saved()
    interactions = run.to_store(run.answered, unused if incomplete else [])
    lookup.file.write(Contents(interactions, incomplete, lookup.durations))
    if not (lookup.use.is_derived or lookup.use.must_use_up):
        lookup.use.recorded = interactions
    return Saved(len(run.new), warnings=list(_warnings_after_save(run)))


def _save_unfinished(run: FinishedRun) -> Saved:
    """Such a run may begin or extend an incomplete file, so that the next need not pay again."""
    file, stored = run.lookup.file, run.lookup.stored
    saved, is_kept = Saved(), file.source.exists()
    if run.new:
        with file.locked():
            is_resumed = stored is not None and stored.incomplete and not file.was_saved_by_another
            if not (is_kept := file.source.exists() and not is_resumed):
                saved = _replace(run, incomplete=True)
    if run.unnoticed_loss:
        warning = _lost_call_warning(file, run.unnoticed_loss, is_kept, bool(run.answered))
        if run.lookup.owners.is_replayed_later(file.target):  # This run must not pass, then.
            return saved._replace(error=warning)
        return saved._replace(warnings=[warning, *saved.warnings])
    return saved


def _succeeded(interaction: Interaction) -> bool:
    if not isinstance(interaction, HttpExchange):
        return False
    return (
        not (interaction.purpose or interaction.request.is_service_call)
        and interaction.observed().answered
    )


def _save_take(run: FinishedRun) -> Saved:
    if not run.verdict_passed:
        to_providers = [
            (not call.is_new, result)
            for call, result in run.answered
            if isinstance(result, HttpExchange)
            and not (result.purpose or result.request.is_service_call)
        ]
        # A provider can word a bad key or a retired model in any way, so we do not read its words.
        live = [result for replayed, result in to_providers if not replayed]
        telling = live or [result for _, result in to_providers]
        telling = [call for call in telling if call.request.route.generates] or telling
        if not any(map(_succeeded, telling)) and _holds_a_call(run.lookup.file):
            return Saved(earlier_take_kept=True)
    saved = _replace(run)
    if run.ignored_urls and not run.answered:
        return saved._replace(warnings=[_empty_take_warning(run.lookup.file, run.ignored_urls)])
    return saved


def _holds_a_call(file: CassetteFile) -> bool:
    """Whether the file holds a call that a model answered."""
    with suppress(CassetteError):  # Recording again is the cure for a damaged file.
        if data := read_bytes(file.source):
            return any(map(_succeeded, file_format.read(data, file.source).interactions))
    return False


def _add(run: FinishedRun) -> Saved:
    """Add this run's new calls to a file that others may need, and drop nothing from it."""
    lookup, file, matcher = run.lookup, run.lookup.file, run.lookup.index.matcher
    needed, new = run.to_store(run.answered), run.to_store(run.new)
    lookup.use.needs, lookup.use.recorded = _Needs(file, needed, matcher), new
    is_unfinished = lookup.stored is not None and lookup.stored.incomplete
    if not (new or is_unfinished) and file.source.exists():
        return Saved(kept=len(lookup.index.unused()))
    try:
        # Our file will hide one of vcrpy's, which other tests may need.
        theirs = file.read_target() or lookup.stored or lookup.source.read(lookup) or Contents([])
    except CassetteFormatError:
        if lookup.stored is not None:
            raise
        theirs = Contents([])  # Recording again is the cure for a damaged file.
    # Mode record has asked again what the file may already answer.
    asked_again = lookup.mode is CassetteMode.RECORD
    interactions = _with_new(theirs.interactions, new, matcher, replace=asked_again)
    file.write(Contents(interactions), for_many_tests=True)
    kept = max(len(interactions) - len(needed), 0)
    return Saved(len(new), kept, list(_warnings_after_save(run)))


def _with_new(
    old: list[Interaction], new: list[Interaction], matcher: Matcher, *, replace: bool
) -> list[Interaction]:
    """`old` followed by `new`. With `replace`, a new call takes the place of an equal old one."""
    places: dict[Key, deque[int]] = defaultdict(deque)
    for place, interaction in enumerate(old if replace else ()):
        places[matcher.key(interaction.request)].append(place)
    combined = list(old)
    for interaction in new:
        if equal := places[matcher.key(interaction.request)]:
            combined[equal.popleft()] = interaction
        else:
            combined.append(interaction)
    return combined


def drop_unneeded(uses: Sequence[FileUse], *, is_committed: bool) -> None:
    """Leave in a file only what these uses need. They must be all its uses."""
    all_needs: list[_Needs] = [use.needs for use in uses]
    kept: list[Interaction] = []
    for _, interactions, matcher in all_needs:
        have = Counter(matcher.key(interaction.request) for interaction in kept)
        for interaction in interactions:
            have[key := matcher.key(interaction.request)] -= 1
            if have[key] < 0:
                kept.append(interaction)
    file = all_needs[0].file
    file.is_held = file.is_held and not is_committed
    with file.locked():
        contents = file.read_target()
        has_more = contents is not None and len(contents.interactions) > len(kept)
        if has_more or any(use.recorded for use in uses):
            file.write(Contents(kept), for_many_tests=len(uses) > 1 or uses[0].test is None)


def add_to_shared(lookup: Lookup, calls: AnsweredCalls, *, is_whole: bool) -> int:
    """Add a run's shared calls to their file. Returns how many were new.

    One that the cassette's own file has answered moves there too.
    """
    shared = [
        (call, one)
        for call, one in calls
        if call.is_shared and belongs_in_shared(one)
        if call.is_new or call.recording in lookup.index.recordings
    ]
    if lookup.shared and shared:
        interactions = [replace(interaction, purpose="") for _, interaction in shared]
        anew = is_whole and lookup.mode is CassetteMode.RECORD
        lookup.shared.add(_without_credentials(interactions, lookup.redactor()), anew=anew)
    return sum(call.is_new for call, _ in shared)


def _still_runs(interaction: Interaction) -> bool:
    return isinstance(interaction, ToolRun) and interaction.ending == "runs"


def _without_credentials(interactions: list[Interaction], redactor: Redactor) -> list[Interaction]:
    """Remove credentials once more: one may first have been seen after a call that mentions it."""
    credentials_only = Redactor(secrets=redactor.secrets)
    results = [interaction.with_redacted_result(credentials_only) for interaction in interactions]
    return [with_redacted_request(interaction, credentials_only) for interaction in results]


def _no_call_warning(file: CassetteFile, ignored_urls: Sequence[str]) -> str:
    """The warning for a run that made no model call."""
    warning = f"No model call was seen, so {shown(file.target)} was not written."
    if ignored_urls:
        warning += f" These passed by: {', '.join(ignored_urls)}. Add any with include=."
    return warning


def _empty_take_warning(file: CassetteFile, ignored_urls: Sequence[str]) -> str:
    """The warning for a take with no model call, whose agent made other calls."""
    return (
        f"No model call was seen, so the take {shown(file.target)} is empty. These passed by, and "
        f"will go live in replay too: {', '.join(ignored_urls)}. If one is a model, add it with "
        "include= or with a plugin."
    )


def _lost_call_warning(file: CassetteFile, lost: Lost, file_kept: bool, any_answered: bool) -> str:
    """The warning for a run that succeeded although a call was lost."""
    if file_kept:
        state = "was left as it was"
    elif any_answered:
        state = "is incomplete"
    else:
        state = "was not written"
    return (
        f"A call ended in {lost.reason}, which is never recorded: "
        f"{shown(file.source if file_kept else file.target)} {state}. If the test is about that "
        "error, let a FakeChatModel give it."
    )


def _warnings_after_save(run: FinishedRun) -> Iterator[str]:
    """Warnings about a file that was saved and may not replay as its author expects."""
    file, name = run.lookup.file, run.lookup.name
    if run.lookup.redactor().unstable:
        yield (
            f"redact= is not idempotent in {name}: redacting twice must equal redacting "
            "once, because replayed answers come back as history and would no longer match."
        )
    if tools := sorted(
        {tool for pair in run.new for tool in _tools_with_redacted_arguments(*pair)}
    ):
        yield (
            f"Redaction changed the arguments of a call to {', '.join(tools)} in {name}. "
            "On replay the tool gets the redacted arguments."
        )
    if file.is_vcr and file.given.exists() and not file.is_expected_to_move:
        yield (
            f"Recorded to {shown(file.target)}, which is used from now on. {shown(file.given)} is "
            "vcrpy's and was left as it was."
        )


def _tools_with_redacted_arguments(call: CallRecord, stored: Interaction) -> list[str]:
    live = call.outcome()
    if not (isinstance(live, HttpExchange) and isinstance(stored, HttpExchange)):
        return []
    if live.request.is_service_call or live.response.body == stored.response.body:
        return []
    before, after = live.observed().reply, stored.observed().reply
    if not (before and after):
        return []
    return [old.name for old, new in zip(before.asks, after.asks, strict=False) if old != new]
