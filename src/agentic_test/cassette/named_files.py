"""A file that several tests name: what each needs from it, and how their recordings combine."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from agentic_test.cassette.call_log import AnsweredCalls
from agentic_test.cassette.interactions import (
    FINISHED,
    Contents,
    HttpExchange,
    Interaction,
    result_of,
    touches_state,
)
from agentic_test.cassette.labels import finished_in
from agentic_test.cassette.lookup import Lookup
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.ownership import FileUse
from agentic_test.cassette.storage.cassette_file import CassetteFile, read_if_sound
from agentic_test.wire.jsontext import encode


class Needs(NamedTuple):
    """The interactions that one test or fixture needs from a named file."""

    file: CassetteFile
    interactions: list[Interaction]
    matcher: Matcher
    facts: dict[str, dict[str, Any]]


def conflicts_with_another_test(lookup: Lookup, ours: Sequence[Interaction]) -> bool:
    """Whether one of two tests would be left with a recording that it must use, and cannot."""
    use, owners, file = lookup.use, lookup.owners, lookup.file
    if use.is_derived or not owners.is_replayed_later(file.target):
        return False
    others = [
        (other.must_use_up, other.needs.interactions)
        for other in owners.other_uses(use)
        if other.needs and (use.must_use_up or other.must_use_up)
    ]
    # Of a test in another worker, we see only the file that it has saved during this run.
    if use.must_use_up and lookup.is_recorded_by_worker:
        saved = None if file.has_draft else read_if_sound(file.target)
        if saved and not (saved.incomplete or owners.saved_last(file.target)):
            others.append((False, saved.interactions))

    def keys(interactions: Sequence[Interaction]) -> Counter[Hashable]:
        return Counter((lookup.index.matcher.key(one.request), result(one)) for one in interactions)

    def result(one: Interaction) -> bytes:
        """The file holds one result for both tests. With a mask, it is expected to vary."""
        return result_of(one) if touches_state(one.request) and not lookup.options.masks else b""

    return any(
        (must_use_up and keys(ours) - keys(theirs))
        or (use.must_use_up and keys(theirs) - keys(ours))
        for must_use_up, theirs in others
    )


def calls_to_add(calls: AnsweredCalls, label: str) -> AnsweredCalls:
    """The new calls. With results of its own a test sees no others, so it copies those it used."""
    new = [(call, answer) for call, answer in calls if call.is_new]
    if not (label and any(touches_state(call.request) for call, _ in new)):
        return new
    return [
        (call, answer)
        for call, answer in calls
        if call.is_new or (touches_state(call.request) and answer.label != label)
    ]


def finished_now(contents: Contents | None, lookup: Lookup) -> dict[str, bool]:
    """The fact FINISHED for the next version of a file. It is empty if that one is complete."""
    # A test that pytest runs again counts by its last run.
    uses = {use.test: use for use in (*lookup.owners.other_uses(lookup.use), lookup.use)}.values()
    finished = finished_in(contents, lookup.supervisor)
    finished = finished | {use.label: True for use in uses if use.needs}
    finished |= {use.label: False for use in uses if use.is_unfinished}
    return {} if all(finished.values()) else finished


def joined_facts(all_facts: Sequence[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """The facts of several users of one file. Of two with one name, the later counts."""
    joined: dict[str, dict[str, Any]] = {}
    for facts in all_facts:
        for kind, some in facts.items():
            joined[kind] = joined.get(kind, {}) | some
    return joined


def to_providers(interactions: Sequence[Interaction]) -> list[HttpExchange]:
    """The agent's own calls to providers."""
    exchanges = (one for one in interactions if isinstance(one, HttpExchange))
    return [one for one in exchanges if not (one.purpose or one.request.is_service_call)]


def in_place_of_equals(
    old: list[Interaction],
    new: list[Interaction],
    matcher: Matcher,
    redone: set[Key],
) -> tuple[list[Interaction], list[tuple[Interaction, Interaction]]]:
    """`old` with the new calls, and the pairs in which a `redone` one has taken an old place."""
    places: dict[tuple[Key, str], list[int]] = defaultdict(list)
    for place, key in enumerate(RecordingIndex(old, matcher).keys if redone else ()):
        if key in redone:
            places[key, old[place].label].append(place)
    combined, replaced = list(old), []
    for interaction in new:
        if equal := places[matcher.key(interaction.request), interaction.label]:
            taken = equal.pop(0)
            replaced.append((old[taken], interaction))
            combined[taken] = interaction
        else:
            combined.append(interaction)
    return combined, replaced


def breaks_another_test(
    replaced: list[tuple[Interaction, Interaction]], old: list[Interaction], new: list[Interaction]
) -> bool:
    """Whether other tests go on from an answer that would be replaced by a different one."""
    changed = (pair for pair in replaced if result_of(pair[0]) != result_of(pair[1]))
    return any(_quotes(one, old) > max(_quotes(ours, new), 1) for one, ours in changed)


def _quotes(answered: Interaction, interactions: Sequence[Interaction]) -> int:
    """How many requests go on directly from a model's answer."""
    if not (isinstance(answered, HttpExchange) and (reply := answered.observed().reply)):
        return 0
    quote = encode(next((ask.id for ask in reply.asks), reply.text))[1:-1]
    lengths = [
        len(one.request.route.dialect.messages(one.request.body.fields))
        for one in to_providers(interactions)
        if quote and quote in encode(one.request.body.fields)
    ]
    return lengths.count(min(lengths, default=0))


def drop_unneeded(uses: Sequence[FileUse], *, is_committed: bool) -> None:
    """Leave in a file only what these uses need. They must be all its uses."""
    all_needs: list[Needs] = [use.needs for use in uses]
    kept: list[Interaction] = []
    # For each set of masks: the keys of the recordings that are kept so far, with their counts.
    counts: defaultdict[Hashable, Counter[Hashable]] = defaultdict(Counter)
    for _, interactions, matcher, _ in all_needs:
        have, used = counts[matcher.masking], Counter[Hashable]()
        have.update((matcher.key(one.request), one.label) for one in kept[have.total() :])
        for interaction in interactions:
            used[key := (matcher.key(interaction.request), interaction.label)] += 1
            if used[key] > have[key]:
                kept.append(interaction)
    file = all_needs[0].file
    file.is_held = file.is_held and not is_committed
    with file.locked():
        contents = file.read_target()
        has_more = contents is not None and len(contents.interactions) > len(kept)
        if has_more or any(use.recorded for use in uses):
            facts = [contents.facts if contents else {}, *(needs.facts for needs in all_needs)]
            file.write(Contents(kept, facts=joined_facts(facts) | {FINISHED: {}}))
