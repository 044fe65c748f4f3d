"""Keep apart the tests that name one file, by a label that stands for each.

A tool, an MCP server or a service may read a test's own data, so its result has that test's label.
A result without a label is anyone's: the file has an owner, or an older release wrote it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from agentic_test.cassette.interactions import (
    FINISHED,
    Contents,
    Interaction,
    result_of,
    touches_state,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.supervision import Supervisor
from agentic_test.wire.jsontext import encode


def _numbers_by_label(recordings: Sequence[Interaction]) -> tuple[set[int], dict[str, set[int]]]:
    """The numbers of the recordings that touch state: all of them, and by label."""
    by_label: dict[str, set[int]] = {}
    for number, recording in enumerate(recordings):
        if touches_state(recording.request):
            by_label.setdefault(recording.label, set()).add(number)
    return set().union(*by_label.values()), by_label


def _common_calls(recordings: Sequence[Interaction]) -> list[tuple[dict[str, list[int]], set[int]]]:
    """The calls that several tests have made, and that the model's id does not tell apart.

    Each comes as its numbers by label, and the numbers of all equal calls under any id.
    """
    equal: dict[Hashable, set[int]] = defaultdict(set)
    calls: dict[tuple[Hashable, str], dict[str, list[int]]] = defaultdict(dict)
    for number, one in enumerate(recordings):
        if one.label:
            sent = one.request
            request = sent.route, getattr(sent, "url", ""), encode(sent.body.value)
            equal[request].add(number)
            calls[request, getattr(one, "call_id", "")].setdefault(one.label, []).append(number)
    return [(some, equal[request]) for (request, _), some in calls.items() if len(some) > 1]


def _results(recordings: Sequence[Interaction]) -> list[int]:
    return [hash(result_of(one)) if one.label else 0 for one in recordings]


def hidden_results(index: RecordingIndex, label: str, may_lend: Callable[[str], bool]) -> set[int]:
    """The numbers of the recordings that must not answer the test with this label.

    If it has no results of its own, it borrows from the labels that may lend, where those agree.
    """
    results, by_label = index.derived(_numbers_by_label)
    if own := by_label.get(label) or by_label.get(""):
        return results - own
    lenders = set(filter(may_lend, by_label))
    hidden = results.difference(*(by_label[lender] for lender in lenders))
    for numbers_of, equal in index.derived(_common_calls):
        offers = [numbers for lender, numbers in numbers_of.items() if lender in lenders]
        if len({tuple(index.derived(_results)[n] for n in offer) for offer in offers}) > 1:
            hidden |= equal
        hidden.update(*offers[1:])  # Of those that agree, one is enough.
    return hidden


def finished_in(contents: Contents | None, supervisor: Supervisor) -> dict[str, bool]:
    """For the tests of an incomplete file: whether each is whole. Deleted tests are left out."""
    if not (contents and contents.incomplete and (finished := contents.facts.get(FINISHED))):
        return {}
    return {label: finished[label] for label in finished if not supervisor.is_gone(label)}
