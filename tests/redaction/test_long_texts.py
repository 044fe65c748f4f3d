"""A long text is searched for each form of key in turn, and must give what a short one gives."""

import pytest

from agentic_test.redaction.key_forms import keys_in, may_hold_key

BODY = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R"
PREFIXES = "sk- gsk_ xai- csk- pplx- AIza ghp_ ghs_ github_pat_ hf_ xoxb- ya29."
KEYS = [prefix + BODY for prefix in PREFIXES.split()]
PROSE = "The parcel is late. " * 50


@pytest.mark.parametrize(
    "key", [*KEYS, f"Bearer {BODY}", "AKIA" + "A1B2" * 4, f"eyJ{BODY}.eyJ{BODY}.{BODY}"]
)
def test_a_key_is_found_in_a_long_text_as_in_a_short_one(key):
    assert list(keys_in(f"{PROSE}{key} {PROSE}")) == list(keys_in(key)) != []


def test_long_prose_is_ruled_out():
    assert not may_hold_key(PROSE)
