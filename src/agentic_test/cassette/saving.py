"""The parts of saving a cassette: what to store, how to merge, and what to warn about.

`Recorder` decides whether to save.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from agentic_test.cassette.call_record import CallRecord, Lost
from agentic_test.cassette.interactions import (
    Contents,
    HttpExchange,
    Interaction,
    with_redacted_request,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Matcher
from agentic_test.cassette.redaction.redactor import Redactor
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.storage.ordering import TimedCall, in_stable_order
from agentic_test.files import shown
from agentic_test.wire.progress import tick

# Calls, each with the redacted interaction that is stored for it.
AnsweredCalls = Sequence[tuple[CallRecord, Interaction]]


def to_store(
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
            call.progress.ended or now,
        )
        for call, interaction in calls
    ]
    # Remove credentials once more: one may first have been seen after a call that mentions it.
    credentials_only = Redactor(secrets=redactor.secrets)
    interactions = in_stable_order(timed) + kept
    results = [interaction.with_redacted_result(credentials_only) for interaction in interactions]
    return [with_redacted_request(interaction, credentials_only) for interaction in results]


def merge(ours: Contents, theirs: Contents, opened: RecordingIndex) -> Contents:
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


def no_call_warning(file: CassetteFile, ignored_urls: Sequence[str]) -> str:
    """The warning for a run that made no model call."""
    warning = f"No model call was seen, so {shown(file.target)} was not written."
    if ignored_urls:
        warning += f" These passed by: {', '.join(ignored_urls)}. Add any with include=."
    return warning


def empty_take_warning(file: CassetteFile, ignored_urls: Sequence[str]) -> str:
    """The warning for a take with no model call, whose agent made other calls."""
    return (
        f"No model call was seen, so the take {shown(file.target)} is empty. These passed by, and "
        f"will go live in replay too: {', '.join(ignored_urls)}. If one is a model, add it with "
        "include= or with a plugin."
    )


def lost_call_warning(file: CassetteFile, lost: Lost, file_kept: bool, any_answered: bool) -> str:
    """The warning for a run that succeeded although a call was lost."""
    if file_kept:
        state = "was left as it was"
    elif any_answered:
        state = "is incomplete"
    else:
        state = "was not written"
    return f"A call ended in {lost.reason}, which is never recorded: {shown(file.target)} {state}."


def warnings_after_save(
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
    if file.source != file.target:
        yield (
            f"Recorded to {shown(file.target)}, which is used from now on. {shown(file.given)} is "
            "vcrpy's and was left as it was."
        )


def _tools_with_redacted_arguments(call: CallRecord, stored: Interaction) -> list[str]:
    live = call.outcome()
    if not (isinstance(live, HttpExchange) and isinstance(stored, HttpExchange)):
        return []
    if live.response.body == stored.response.body:
        return []
    before, after = live.observed().reply, stored.observed().reply
    if not (before and after):
        return []
    return [old.name for old, new in zip(before.asks, after.asks, strict=False) if old != new]
