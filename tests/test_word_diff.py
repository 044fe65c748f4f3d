"""What is marked in two texts is exactly what changed."""

import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentic_test.project.edits import lines_of
from agentic_test.project.word_diff import compared, shortened

QUICK = settings(max_examples=200, derandomize=True, deadline=None)
TEXTS = st.text("ab .\n\r\t語", max_size=40)
WORDS = st.lists(st.sampled_from(["a", "an", "and", "the", "them"]), max_size=25)


def of_kind(parts, *kinds):
    return [text for kind, text in parts if kind in kinds]


def marked_words(parts, kind):
    return " ".join(of_kind(parts, kind)).split()


def most_shared(old, new):
    row = [0] * (len(new) + 1)
    for word in old:
        above, row = row, [0]
        for j, other in enumerate(new):
            row.append(above[j] + 1 if word == other else max(above[j + 1], row[j]))
    return row[-1]


def assert_is_both(parts, old, new):
    assert "".join(of_kind(parts, "same", "removed")) == old
    assert "".join(of_kind(parts, "same", "added")) == new


@QUICK
@given(TEXTS, TEXTS)
def test_no_change_is_left_unmarked(old, new):
    parts = compared(old, new)
    assert_is_both(parts, old, new)
    assert bool(of_kind(parts, "removed", "added")) == (old != new)


@QUICK
@given(WORDS, WORDS)
def test_no_word_is_marked_that_could_have_stayed(old, new):
    parts, shared = compared(" ".join(old), " ".join(new)), most_shared(old, new)
    assert len(marked_words(parts, "removed")) == len(old) - shared
    assert len(marked_words(parts, "added")) == len(new) - shared


@QUICK
@given(st.sets(st.integers(0, 599), max_size=8), st.sets(st.integers(0, 599), max_size=8))
def test_a_shortened_text_has_every_edit_and_no_other(removed, added):
    old = [f"w{n}" for n in range(600)]
    new = [w for n in range(600) for w in [f"x{n}"] * (n in added) + [old[n]] * (n not in removed)]
    parts = shortened(" ".join(old), " ".join(new))
    assert marked_words(parts, "removed") == [f"w{n}" for n in sorted(removed)]
    assert marked_words(parts, "added") == [f"x{n}" for n in sorted(added)]
    assert all(len(text) <= 300 for text in of_kind(parts, "same"))


@pytest.mark.parametrize(("vocabulary", "edits"), [(1, 3), (5, 50), (5000, 2000)])
def test_long_texts_are_compared_quickly_and_exactly(vocabulary, edits):
    lot = random.Random(1)
    old = [f"w{lot.randrange(vocabulary)}" for _ in range(30_000)]
    new = list(old)
    for _ in range(edits):
        new.insert(lot.randrange(len(new)), f"w{lot.randrange(vocabulary)}")
    began = time.process_time()
    parts = compared(" ".join(old), " ".join(new))
    assert time.process_time() - began < 5
    assert (marked_words(parts, "removed"), len(marked_words(parts, "added"))) == ([], edits)


def test_unrelated_long_texts_end_quickly_too():
    lot = random.Random(1)
    old, new = (" ".join(lot.choices("abcdefgh", k=30_000)) for _ in range(2))
    began = time.process_time()
    assert_is_both(compared(old, new), old, new)
    assert time.process_time() - began < 5


@pytest.mark.parametrize("added", ["Be fair. ", "Go and be kind. "])
def test_an_added_sentence_is_marked_as_one(added):
    parts = compared("A: be kind. Be brief.", f"B: be kind. {added}Be brief.")
    assert of_kind(parts, "added") == ["B", added]


def test_a_terminal_shows_line_breaks():
    assert lines_of("$.a", shortened("Be brief.\nBe kind.", "Be very brief.\nBe fair.")) == [
        "  at $.a:",
        "  | Be {+very +}brief.",
        "  | Be [-kind-]{+fair+}.",
    ]
