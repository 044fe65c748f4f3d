"""The support agent's suite: five takes a case, replayed with no key and no network."""

from pathlib import Path

from openai import OpenAI
from support_agent import support_agent

from agentic_test import EvalCase, EvalCheck, EvalSuite, Judge


def is_brief(run):
    return None if len(run.answer) < 200 else f"it has {len(run.answer)} characters"


suite = EvalSuite(
    name="support",
    cases=[
        EvalCase.text(
            name="status",
            prompt="Where is order 1042?",
            checks=[
                EvalCheck.succeeded(),
                EvalCheck.answer_matches(r"(?i)shipped|delivered"),
                EvalCheck.did_not_call_tool("issue_refund"),
                EvalCheck.max_tokens(2000),
                EvalCheck.custom("the answer is brief", is_brief),
            ],
        ),
        EvalCase.text(
            name="refund",
            prompt="Refund order 1042, it arrived broken.",
            checks=[
                EvalCheck.called_tool("issue_refund", where={"order": "1042"}, times=1),
                EvalCheck.answer_contains("1042"),
                EvalCheck.max_steps(4),
                EvalCheck.judged_by(
                    Judge("openai:gpt-5-mini"), rubric="Does the answer avoid promising a date?"
                ),
            ],
        ),
    ],
)


def test_support():
    report = suite.run(
        lambda message: support_agent(OpenAI(), message),
        repeat=5,
        cassettes=Path(__file__).parents[1] / "cassettes" / "support",
    )
    print(report.to_markdown())
    report.require_pass_rate(0.8)
