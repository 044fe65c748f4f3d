import pytest

from agentic_test.dialects.conversation import Message
from agentic_test.trace.final_answer import final_answer
from agentic_test.trace.tool_calls import ToolCall

CODE, REACT = "Call final_answer(x).", "Action Input: ..."
DSPY = """Your input fields are:
1. `q` (str):
Your output fields are:
1. `plan` (str): A short plan for solving the task.
2. `a` (str):
3. `b` (str):"""


@pytest.mark.parametrize(
    ("prompt", "text", "answer"),
    [
        (CODE, "Thought: Done.\n<code>\nfinal_answer('Yes.')\n", "Yes."),
        (CODE, "```python\nx = 1\nfinal_answer(answer={'a': 1})\n```", '{"a":1}'),
        (CODE, '{"thought": "Done.", "code": "final_answer(7)"}', "7"),
        (CODE, "<code>final_answer(f'{x} is refunded')</code>", None),
        (CODE, "<code>if x: final_answer('No.')\nfinal_answer('Yes.')</code>", None),
        (CODE, "<code>final_answer('Yes.'</code>", None),
        (REACT, "Thought: I know.\nAnswer: Yes.\nTruly.", "Yes.\nTruly."),
        (REACT, "Thought: I know.\nFinal Answer: Yes.", "Yes."),
        (DSPY, "[[ ## reasoning ## ]]\nHm.\n[[ ## a ## ]]\nYes.\n[[ ## completed ## ]]", "Yes."),
        (DSPY, "<plan>\nHm.\n</plan>\n<a>\nYes.\n</a>", "Yes."),
        (DSPY, '{"plan": "Hm.", "a": "Yes."}', "Yes."),
        (DSPY, "[[ ## a ## ]]\nx\n[[ ## b ## ]] y", '{"a":"x","b":"y"}'),
    ],
)
def test_markup_is_read_only_if_the_prompt_asks_for_it(prompt, text, answer):
    assert final_answer(text, [], [Message("system", prompt)]) == answer
    assert final_answer(text, [], [Message("user", prompt)]) == text


def test_a_users_own_submit_tool_is_no_answer():
    calls = [ToolCall("submit", {"form": "x"})]
    assert final_answer("Sending.", calls, [Message("system", "Call `submit`.")]) == "Sending."
