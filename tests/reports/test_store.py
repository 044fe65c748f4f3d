import random
from pathlib import Path

import pytest
from support.command import ROOT

from agentic_test.errors import InputError
from agentic_test.reports.journal import read_run

JOURNAL = (ROOT / "tests" / "frozen" / "run-1.jsonl").read_bytes()


def test_a_journal_cut_at_any_moment_keeps_its_whole_attempts():
    # The first line is saved in one step, and the others are appended.
    head, trial, _ = JOURNAL.splitlines(keepends=True)
    moments = random.Random(1).sample(range(len(head), len(JOURNAL)), 100)
    for size in [*moments, len(head + trial)]:
        Path("run.jsonl").write_bytes(JOURNAL[:size])
        run = read_run(Path("run.jsonl"))
        assert (run.state, len(run.trials)) == ("interrupted", size >= len(head + trial))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (JOURNAL.replace(b'"version": 1', b'"version": 2'), ":1: .*newer"),
        (JOURNAL.replace(b'"trial"', b'"trail"'), ":2: this run is damaged or incomplete"),
        (b"", ":1: this run is damaged or incomplete"),
    ],
    ids=["newer", "damaged", "empty"],
)
def test_a_journal_that_cannot_be_read_is_named_with_its_line(data, message):
    Path("run.jsonl").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_run(Path("run.jsonl"))
