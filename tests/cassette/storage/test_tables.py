"""A table is written a column at a time, which must give the bytes that a row at a time gives."""

import random

import pytest

from agentic_test.cassette.storage import layout

CELLS = [0, -7, 1e16, 2.5e-7, True, None, "", "%s", 'é"\n', "x" * 45, [], [1, 2], ["a"], {"b": {}}]
CELLS += [["y" * 60] * 2, [0.5] * 40]


def a_table(rng):
    keys = rng.sample(["id", "100%", "%s", 'a"', "k" * 30], rng.randint(1, 5))
    kinds = {key: rng.sample(CELLS, rng.choice([1, 1, 2, 5])) for key in keys}
    rows = [{key: rng.choice(kinds[key]) for key in keys} for _ in range(rng.choice([64, 70]))]
    if rng.random() < 0.2:
        rows[-1] = rng.choice([dict(reversed(rows[-1].items())), {}, None])
    return rows


def test_a_table_is_written_as_any_list_is(monkeypatch):
    rng = random.Random(0)
    tables = [(a_table(rng), rng.choice([0, 5, 21, 22, 23])) for _ in range(120)]
    assert 80 < sum(layout._is_table(rows) for rows, _ in tables) < 120
    quick = [layout.lay_out(*table) for table in tables]
    monkeypatch.setattr(layout, "_is_table", lambda _: False)
    assert quick == [layout.lay_out(*table) for table in tables]


@pytest.mark.slow
def test_a_table_may_have_any_number_of_columns():
    rows = [dict.fromkeys(map(str, range(40_000)), 0)] * 64
    assert layout._is_table(rows) and layout.lay_out(rows, 0).count(": 0") == 64 * 40_000
