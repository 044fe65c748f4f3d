"""The ways to find a recording. `WAYS` lists them in the order in which they are tried.

A way takes the lookup and a request, and returns a match or None. What only a miss or a recording
run needs is imported on first use, because every test process would otherwise pay for it.
"""

from agentic_test.cassette.interactions import (
    Invocation,
    RecordedRequest,
    describes_server,
    is_shareable,
)
from agentic_test.cassette.lookup import Lookup, Match, Wanted, first_match
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.run_stats import Miss

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


def in_shared_file(lookup: Lookup, wanted: Wanted) -> Match | None:
    """An embedding or the like, in the file of `shared=`."""
    if lookup.shared is None or not is_shareable(wanted.request):
        return None
    recording = lookup.shared.find(wanted.redacted, lookup.options)
    return Match(wanted.redacted, recording) if recording else None


def same_bytes(lookup: Lookup, wanted: Wanted) -> Match | None:
    """A recording of exactly this request, which then needs no redaction and no key."""
    found = lookup.shortcut and lookup.shortcut.take(wanted.request, wanted.guess, wanted.call_id)
    return lookup.match(*found) if found else None


def same_key(lookup: Lookup, wanted: Wanted) -> Match | None:
    """An unused recording that is equal in all that counts."""
    return lookup.match(wanted.redacted, lookup.index.take(lookup.key_of(wanted), wanted.call_id))


def same_meaning(lookup: Lookup, wanted: Wanted) -> Match | None:
    """An unused recording that differs only by spelling, by redaction or by its allowances."""
    if lookup.index.first_unused == len(lookup.index.recordings):
        return None
    found = lookup.tolerant_search().take(wanted.request)
    if not found and wanted.sent and lookup.options.includes(wanted.sent):
        as_service_call = RecordedRequest.of(wanted.sent, None)
        found = lookup.tolerant_search().take(as_service_call, needs="other_kind")
    return lookup.match(*found) if found else None


def asked_again(lookup: Lookup, wanted: Wanted) -> Match | None:
    """A used recording that describes an MCP server, or that an earlier test has used."""
    index, key, request = lookup.index, lookup.key_of(wanted), wanted.request
    if (
        isinstance(request, Invocation)
        and request.method == "MCP"
        and describes_server(request.name)
    ):
        number = max((n for n in index.used if index.keys[n] == key), default=None)
    else:
        number = index.take_again(key)
    return lookup.match(wanted.redacted, number)


IN_OWN_FILE = (same_bytes, same_key, same_meaning, asked_again)


def in_renamed_file(lookup: Lookup, wanted: Wanted) -> Match | None:
    """A recording in a file whose owner is gone, if that holds this request and all before it."""
    orphans, mode = lookup.source.orphans, lookup.mode
    if not orphans or lookup.stored or mode in (CassetteMode.RECORD, CassetteMode.LIVE):
        return None
    if lookup.renamed is None:
        from agentic_test.cassette.renaming import RenamedRecording

        lookup.renamed = RenamedRecording(orphans, lookup.file.given, lookup.options)
    if lookup.replay_only or None in lookup.answers or lookup.is_shared(wanted.request):
        return None
    if not (found := lookup.renamed.copy(wanted.redacted, filter(None, lookup.answers))):
        return None
    contents, used = found
    lookup.answer_from(lookup.redacted_again(contents))
    for number in used:
        lookup.index.use(number)
    return first_match(IN_OWN_FILE, lookup, wanted)


def despite_new_prompt(lookup: Lookup, wanted: Wanted) -> Match | None:
    """If stale answers are allowed: a recording that differs only in its prompt or its model."""
    if not lookup.options.resolved_mode.allow_stale:
        return None
    from agentic_test.cassette.matching.tolerant import StaleSearch
    from agentic_test.cassette.mismatch.closest import closest

    index = lookup.index
    lookup.stale_search = lookup.stale_search or StaleSearch(index)
    if not (numbers := lookup.stale_search.candidates(wanted.redacted)):
        return None
    miss = lookup.wording.miss(wanted.redacted, index, lookup.name)
    lookup.stale = lookup.stale or miss
    for listener in lookup.run.on_stale:
        listener(Miss.of(miss))
    best = closest(lookup.key_of(wanted), [index.keys[number] for number in numbers])
    return lookup.match(wanted.redacted, index.use(numbers[best]))


def already_paid_for(lookup: Lookup, wanted: Wanted) -> Match | None:
    """An answer that an earlier run got and could not save."""
    if lookup.replay_only or lookup.mode is CassetteMode.LIVE:
        return None
    if (number := lookup.staged_index.take(lookup.key_of(wanted), wanted.call_id)) is None:
        return None
    # The test that got it may have redacted less than this one.
    answer = lookup.staged.interactions[number].with_redacted_result(lookup.redactor())
    return Match(wanted.redacted, answer, is_staged=True)


WAYS = (in_shared_file, *IN_OWN_FILE, in_renamed_file, despite_new_prompt, already_paid_for)
