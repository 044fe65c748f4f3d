"""Decide what a finished run may do to its cassette, and do it.

This is the one place that decides whether to overwrite. A recording is replaced only by a run that
is known to be whole: it ended normally, lost no call, and included all that shares the file.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentic_test.cassette.call_record import CallRecord, Lost
from agentic_test.cassette.interactions import (
    Contents,
    Durations,
    HttpExchange,
    Interaction,
    ToolRun,
    with_redacted_request,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.storage import file_format
from agentic_test.cassette.storage.cassette_file import CassetteFile, read_bytes
from agentic_test.cassette.storage.ordering import TimedCall, in_stable_order
from agentic_test.cassette.supervision import SharedUse, Supervisor
from agentic_test.errors import CassetteError, CassetteFormatError
from agentic_test.files import shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.redaction.redactor import Redactor
from agentic_test.wire.progress import tick

# Calls, each with the redacted interaction that is stored for it.
AnsweredCalls = Sequence[tuple[CallRecord, Interaction]]


@dataclass(frozen=True)
class FinishedRun:
    """A run whose cassette has closed.

    `stored` is what the file held when it was opened, unless the mode does not read it. A take is
    `all_or_nothing`: a run that is not whole leaves no file, and any other leaves one even if it
    made no call. Its `verdict_passed` is false if the trial failed although it ran to its end.
    """

    file: CassetteFile
    mode: CassetteMode
    stored: Contents | None
    index: RecordingIndex
    redactor: Redactor
    answered: AnsweredCalls
    lost: list[Lost]
    ignored_urls: list[str]
    supervisor: Supervisor
    succeeded: bool
    all_or_nothing: bool
    verdict_passed: bool
    when_empty: Literal["warn", "write", "ignore"]
    durations: Durations | None

    @property
    def new(self) -> AnsweredCalls:
        """The calls that went live and were answered."""
        return [(call, result) for call, result in self.answered if not call.replayed]


class Saved(NamedTuple):
    """How many calls were recorded, how many unused recordings were kept, and any warnings."""

    recorded: int = 0
    kept: int = 0
    warnings: Sequence[str] = ()
    # True if a take was not replaced because no model call succeeded.
    spared: bool = False


def save(run: FinishedRun) -> Saved:
    """Write the file as far as this run may."""
    whole = run.succeeded and not run.lost
    if run.all_or_nothing:
        return _save_take(run) if whole else Saved()
    if not (run.answered or run.lost or (whole and run.when_empty == "write")):
        warn = run.succeeded and run.when_empty == "warn"
        return Saved(warnings=[_no_call_warning(run.file, run.ignored_urls)] * warn)
    if not whole:
        return _save_unfinished(run)
    completing = run.mode is CassetteMode.AUTO and run.stored and not run.stored.incomplete
    if run.supervisor.may_be_partial() or (completing and run.index.unused()):
        return _add(run)
    return _replace(run)


def _replace(run: FinishedRun, *, incomplete: bool = False) -> Saved:
    unused = list(run.index.unused().values())
    outdated = run.stored is None or run.stored.incomplete or bool(unused)
    if not (run.new or (outdated and not incomplete)):
        return Saved()
    kept = unused if incomplete else []
    interactions = _to_store(run.answered, kept, run.index.matcher, run.redactor)
    contents = Contents(interactions, incomplete, run.durations)
    if run.all_or_nothing:  # A take is one attempt. Two attempts' calls together would be stale.
        run.file.replace(contents)
    else:
        run.file.save(contents, lambda theirs: _merge(contents, theirs, run.index))
    return Saved(len(run.new), warnings=list(_warnings_after_save(run.file, run.new, run.redactor)))


def _save_unfinished(run: FinishedRun) -> Saved:
    """Such a run may begin or extend an incomplete file, so that the next need not pay again."""
    resuming = run.stored is not None and run.stored.incomplete
    keep_file = not resuming and run.file.source.exists()
    saved = Saved() if keep_file else _replace(run, incomplete=True)
    if run.lost and run.succeeded:
        warning = _lost_call_warning(run.file, run.lost[0], keep_file, bool(run.answered))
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
            (call.replayed, result)
            for call, result in run.answered
            if isinstance(result, HttpExchange)
            and not (result.purpose or result.request.is_service_call)
        ]
        # A provider can word a bad key or a retired model in any way, so we do not read its words.
        live = [result for replayed, result in to_providers if not replayed]
        telling = live or [result for _, result in to_providers]
        telling = [call for call in telling if call.request.route.generates] or telling
        if not any(map(_succeeded, telling)) and _holds_a_call(run.file):
            return Saved(spared=True)
    saved = _replace(run)
    if run.ignored_urls and not run.answered:
        return saved._replace(warnings=[_empty_take_warning(run.file, run.ignored_urls)])
    return saved


def _holds_a_call(file: CassetteFile) -> bool:
    """Whether the file holds a call that a model answered."""
    with suppress(CassetteError):  # Recording again is the cure for a damaged file.
        if data := read_bytes(file.source):
            return any(map(_succeeded, file_format.read(data, file.source).interactions))
    return False


def _add(run: FinishedRun) -> Saved:
    """Add this run's new calls to a file that others may need, and drop nothing from it."""
    matcher = run.index.matcher
    ours = _to_store(run.answered, [], matcher, run.redactor)
    run.supervisor.note_use(SharedUse(run.file, ours, matcher, bool(run.new)))
    unfinished = run.stored is not None and run.stored.incomplete
    if not (run.new or unfinished) and run.file.source.exists():
        return Saved(kept=len(run.index.unused()))
    new, kept = _to_store(run.new, [], matcher, run.redactor), 0

    def combined() -> Contents:
        nonlocal kept
        try:
            theirs = run.file.read_target() or run.stored or Contents([])
        except CassetteFormatError:
            if run.stored is not None:
                raise
            theirs = Contents([])  # Recording again is the cure for a damaged file.
        # Mode record has asked again what the file may already answer.
        asked_again = run.mode is CassetteMode.RECORD
        interactions = _with_new(theirs.interactions, new, matcher, replace=asked_again)
        kept = max(len(interactions) - len(ours), 0)
        return Contents(interactions)

    run.file.rewrite(combined)
    return Saved(len(new), kept, list(_warnings_after_save(run.file, run.new, run.redactor)))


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


def drop_unneeded(uses: Sequence[SharedUse]) -> int:
    """Leave in a file only what these uses needed. They must be all its uses.

    Returns how many recordings were dropped.
    """
    file, dropped = uses[0].file, 0

    def needed() -> Contents | None:
        nonlocal dropped
        kept: list[Interaction] = []
        for use in uses:
            have = Counter(use.matcher.key(interaction.request) for interaction in kept)
            for interaction in use.interactions:
                have[key := use.matcher.key(interaction.request)] -= 1
                kept += [interaction] if have[key] < 0 else []
        contents = file.read_target()
        dropped = max(len(contents.interactions) - len(kept), 0) if contents else 0
        return Contents(kept) if dropped or any(use.recorded for use in uses) else None

    file.rewrite(needed)
    return dropped


def _still_runs(interaction: Interaction) -> bool:
    return isinstance(interaction, ToolRun) and interaction.ending == "runs"


def _to_store(
    calls: AnsweredCalls, kept: list[Interaction], matcher: Matcher, redactor: Redactor
) -> list[Interaction]:
    """This run's calls in a stable order, followed by the earlier recordings that are `kept`."""
    now = tick()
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
    return without_credentials(in_stable_order(timed) + kept, redactor)


def without_credentials(interactions: list[Interaction], redactor: Redactor) -> list[Interaction]:
    """Remove credentials once more: one may first have been seen after a call that mentions it."""
    credentials_only = Redactor(secrets=redactor.secrets)
    results = [interaction.with_redacted_result(credentials_only) for interaction in interactions]
    return [with_redacted_request(interaction, credentials_only) for interaction in results]


def _merge(ours: Contents, theirs: Contents, opened: RecordingIndex) -> Contents:
    """Our contents, plus what another process or thread has saved since we `opened` the file."""
    key_of = opened.matcher.key
    have = Counter(key_of(interaction.request) for interaction in ours.interactions)
    have |= Counter(opened.keys)  # What this run dropped stays dropped.
    extra = []
    for interaction in theirs.interactions:
        have[key := key_of(interaction.request)] -= 1
        if have[key] < 0:
            extra.append(interaction)
    return Contents(extra + ours.interactions, ours.incomplete or theirs.incomplete)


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


def _warnings_after_save(
    file: CassetteFile, new: AnsweredCalls, redactor: Redactor
) -> Iterator[str]:
    """Warnings about a file that was saved and may not replay as its author expects."""
    name = shown(file.source)
    if redactor.unstable:
        yield (
            f"redact= is not idempotent in {name}: redacting twice must equal redacting "
            "once, because replayed answers come back as history and would no longer match."
        )
    if tools := sorted({tool for pair in new for tool in _tools_with_redacted_arguments(*pair)}):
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
