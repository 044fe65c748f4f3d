"""JSON that is hard to store."""

import json

from hypothesis import strategies as st

_LOOKALIKES = ["$same", "$items", "$$same", "from", "to", "-1/request/json/messages", "a/b~c"]
# A round trip through JSON joins the surrogates that happen to form a pair.
texts = st.one_of(
    st.sampled_from([*_LOOKALIKES, "x" * 250, "\ud800", "\u2028\x85", "\x00", "[DONE]", ""]),
    st.text(st.characters(codec=None, exclude_categories=()), max_size=11),
).map(lambda text: json.loads(json.dumps(text)))
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.just(10**400)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)
