"""Searching a long text in pieces finds what a search of the whole would."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from agentic_test.redaction import credentials, key_forms

VALUE = "Zq8Lm3Xv9Rt2Wk7Pn4Bd"
PARTS = (
    *(", ", '",', ",", '"', "\\", " ", "\n", ": ", "=", "?key=", "api_key", "Bearer ", VALUE),
    *(f"ghp_{VALUE * 2}", f'"token": "{VALUE}', '"password": "', f"://u:{VALUE}", "@db"),
)


def found_in(text):
    return {*credentials.in_text(text), *key_forms.keys_in(text)}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=12).map("".join))
def test_no_secret_is_cut_in_two(text):
    with mock.patch.object(credentials, "PIECE_LENGTH", 0):
        assert "".join(credentials.pieces_of(text)) == text
        in_pieces = found_in(text)
    assert in_pieces == found_in(text)
