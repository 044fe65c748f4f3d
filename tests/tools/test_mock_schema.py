import hashlib
from typing import Any

from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from agentic_test.tools.mock_schema import Mock


class MockAnswer(BaseModel):
    """The class whose repr was hashed when the first takes were recorded."""

    status: int | None = None
    body: Any = None
    no_response: bool = False
    output: Any = None
    error: str | None = None


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)
FIELDS = {"status": st.integers(100, 599), "body": VALUES, "output": VALUES, "error": st.text()}
ANSWERS = st.fixed_dictionaries({}, optional=FIELDS | {"noResponse": st.booleans()})


@given(st.lists(ANSWERS, min_size=1, max_size=3))
def test_the_hash_of_a_mock_is_the_one_that_takes_hold(answers):
    alike = [MockAnswer(**one, no_response=one.get("noResponse", False)) for one in answers]
    expected = hashlib.sha256(repr(alike).encode()).hexdigest()[:8]
    assert Mock.model_validate({"responses": answers}).digest() == expected
