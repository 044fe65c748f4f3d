"""The file of `shared=` under masks, merges and many writers."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.calls import post
from support.loopback import as_json

from agentic_test import CassetteFormatError, masks, use_cassette
from agentic_test.cassette.storage import file_format, writing

SHARED = Path("shared.json")


@pytest.fixture(autouse=True)
def vectors(server):
    def answer(request):
        vector = [sum(text.encode()) for text in request.body.fields["input"]]
        return as_json({"data": [{"index": 0, "embedding": vector}]})

    server.answer = answer


def embed(server, *batches, mode="update", **arguments):
    with use_cassette("own.json", shared=SHARED, mode=mode, **arguments):
        sent = ({"model": "e", "input": batch} for batch in batches)
        return [post(server, one, "/v1/embeddings").json()["data"] for one in sent]


def test_one_tests_mask_drops_no_other_tests_recording(server):
    dates = ["Minutes of 2024-01-05"], ["Minutes of 2024-03-09"]
    live = embed(server, *dates)
    embed(server, ["hello"], mask=[masks.DATES])
    assert embed(server, *dates, mode="replay") == live
    assert embed(server, *dates, mode="replay", mask=[masks.DATES]) == live
    assert embed(server, ["Minutes of 2025-01-01"], mode="replay", mask=[masks.DATES])[0] in live


def test_the_mode_record_keeps_the_answers_on_which_other_tests_may_rest(server):
    first = embed(server, ["a"])
    assert embed(server, ["a"], mode="record") == first and len(server.requests) == 1


batches = st.lists(
    st.tuples(st.sampled_from("abcdefgh"), st.sampled_from(["x" * 300, "y" * 300])),
    min_size=1,
    max_size=4,
)


@settings(max_examples=25)
@given(batches, batches, batches)
@pytest.mark.slow
def test_a_clean_merge_replays_both_branches(server, base, ours, theirs):
    SHARED.unlink(missing_ok=True)
    embed(server, *base), shutil.copy(SHARED, "base")
    live = embed(server, *theirs)
    shutil.move(SHARED, "theirs"), shutil.copy("base", SHARED)
    live += embed(server, *ours)
    if not subprocess.run(["git", "merge-file", SHARED, "base", "theirs"]).returncode:
        assert embed(server, *theirs, *ours, mode="replay") == live


def test_adding_formats_and_parses_only_what_is_new(server, monkeypatch):
    embed(server, *([str(number)] for number in range(20)))
    shutil.copy(SHARED, "copy"), shutil.move("copy", SHARED)  # As if another worker had saved it.
    written, read = [], []
    write_part, read_file = writing.write_part, file_format.read
    monkeypatch.setattr(writing, "write_part", lambda one: written.append(one) or write_part(one))
    monkeypatch.setattr(
        file_format, "read", lambda data, name, **_: read.append(data) or read_file(data, name)
    )
    embed(server, ["new"])
    assert len(written) == 1 and not any(b"embedding" in data for data in read)
    assert SHARED.read_text().count('"id"') == 21


def test_damage_is_reported_with_its_line_and_nothing_is_overwritten(server):
    embed(server, ["a"], ["b"], ["c"])
    start, _, end = SHARED.read_text().rpartition('"status"')
    SHARED.write_text(text := f'{start}"state"{end}')
    line = start[: start.rindex("  {\n")].count("\n") + 1
    with pytest.raises(CassetteFormatError, match=f"shared.json, line {line}:"):
        embed(server, ["d"])
    assert SHARED.read_text() == text


def test_a_cassettes_own_embeddings_move_to_the_shared_file_for_free(server):
    with use_cassette("own.json"):
        post(server, {"model": "e", "input": ["a"]}, "/v1/embeddings")
    live = embed(server, ["a"], ["b"])
    assert (embed(server, ["a"], ["b"], mode="replay"), len(server.requests)) == (live, 2)
