"""Paths as people write them."""

import pytest

from agentic_test.json_paths import compile_path

VALUE = {"user-id": 1, "a.b": 2, "rows": [{"id": 3, "x-y": 4}, {"id": 5, "name": "a].b-c"}]}


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("$.user-id", [1]),
        (" user-id ", [1]),
        ("$['a.b']", [2]),
        ("rows[*].id", [3, 5]),
        ("$..x-y", [4]),
        ("..id", [3, 5]),
        ("$.rows[?(@.id == 3)].x-y", [4]),
        ("$.rows[?@.name == 'a].b-c'].id", [5]),
    ],
)
def test_a_path_finds_its_values(path, found):
    assert compile_path(path).find(VALUE).values() == found


@pytest.mark.parametrize("path", ["$[", "$.a b", "$.a | $.b", "$.rows[?"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(ValueError, match=r"\w"):
        compile_path(path)
