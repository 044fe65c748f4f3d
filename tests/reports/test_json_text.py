"""The JSON report's text, which is put together one case at a time."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from agentic_test.evals.results.records import CaseResult, NodeRecord, Trial, TurnRecord
from agentic_test.evals.results.report import EvalReport
from agentic_test.pages.json_text import indented

VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)


def case_with(output):
    node = NodeRecord(id="tool", type="tool", status="ok", output=output)
    turn = TurnRecord(message="Hi", reply="Hello", status="replied", nodes=[node])
    attempt = Trial(attempt=1, outcome="passed", source="live", thread_id="t", turns=[turn])
    return CaseResult(name="case", attempts=[attempt])


@given(st.lists(VALUES, max_size=2))
@example([float("nan"), "\ud83d"])
@example([{"cases": []}, [{}, 10**30, 1e300, "##[error]"]])
def test_it_is_the_data_with_an_indent(outputs):
    report = EvalReport(name='\n "cases": []', cases=list(map(case_with, outputs)))
    plain = json.dumps(report.to_dict(), indent=1)
    assert report.to_json() == plain.replace("##[", "#\\u0023[")
    for output in outputs:  # As a page shows it.
        plain = json.dumps(output, indent=2, ensure_ascii=False)
        assert indented(output, 2, ensure_ascii=False) == plain
