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


def _disagreements(recordings: Sequence[Interaction]) -> list[tuple[dict[str, int], set[int]]]:
    """The calls for which tests have different results, and the model's id tells none apart.

    Each comes as a hash of the results for each label, and the numbers of all equal calls.
    """
    numbers: dict[Hashable, set[int]] = defaultdict(set)
    results: dict[tuple[Hashable, str], dict[str, int]] = defaultdict(dict)
    for number, one in enumerate(recordings):
        if one.label:
            sent = one.request
            request = sent.route, getattr(sent, "url", ""), encode(sent.body.value)
            numbers[request].add(number)
            hashes = results[request, getattr(one, "call_id", "")]
            hashes[one.label] = hash((hashes.get(one.label), result_of(one)))
    differing = (pair for pair in results.items() if len(set(pair[1].values())) > 1)
    return [(hashes, numbers[request]) for (request, _), hashes in differing]


def hidden_results(index: RecordingIndex, label: str, may_lend: Callable[[str], bool]) -> set[int]:
    """The numbers of the recordings that must not answer the test with this label.

    If it has no results of its own, it borrows from the labels that may lend, where those agree.
    """
    results, by_label = index.derived(_numbers_by_label)
    if own := by_label.get(label) or by_label.get(""):
        return results - own
    lenders = set(filter(may_lend, by_label))
    hidden = results.difference(*(by_label[lender] for lender in lenders))
    for hashes, numbers in index.derived(_disagreements):
        if len({hashes[lender] for lender in lenders.intersection(hashes)}) > 1:
            hidden |= numbers
    return hidden


def finished_in(contents: Contents | None, supervisor: Supervisor) -> dict[str, bool]:
    """For the tests of an incomplete file: whether each is whole. Deleted tests are left out."""
    if not (contents and contents.incomplete and (finished := contents.facts.get(FINISHED))):
        return {}
    if not supervisor.has_all_tests():
        return finished
    return {label: finished[label] for label in finished.keys() & supervisor.labels_of_run()}
