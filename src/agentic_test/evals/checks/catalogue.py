"""`EvalCheck` and `require`: the checks as Python users write them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from agentic_test.cassette.redaction.credentials import Secrets
from agentic_test.evals.agent_run import AgentRun, Status, Turn
from agentic_test.evals.agents.adapters import text_of
from agentic_test.evals.checks import answer, judged, limits, tools
from agentic_test.evals.checks.base import Check
from agentic_test.evals.judging.judge import Judge, JudgeFunction, as_judge
from agentic_test.trace.model import Trace, observed_calls_of

Where = Mapping[str, Any] | Callable[[dict[str, Any]], Any] | None


def _where(where: Where) -> Any:
    return dict(where) if isinstance(where, Mapping) else where


class EvalCheck:
    """Makes checks. One that raises or lacks its evidence fails, and so does `~check` then."""

    @staticmethod
    def succeeded() -> Check:
        """No exception, cancellation, timeout or spent budget."""
        return answer.Succeeded()

    @staticmethod
    def status(status: Status) -> Check:
        return answer.HasStatus(status=status)

    @staticmethod
    def answer_contains(text: str, *, ignore_case: bool = False) -> Check:
        return answer.AnswerContains(text=text, ignore_case=ignore_case)

    @staticmethod
    def answer_matches(pattern: str | re.Pattern[str]) -> Check:
        """The expression is searched for anywhere in the answer."""
        if isinstance(pattern, str):
            return answer.AnswerMatches(pattern=pattern)
        return answer.AnswerMatches.model_construct(pattern=pattern.pattern, flags=pattern.flags)

    @staticmethod
    def answer_is(kind: Any) -> Check:
        """`kind` is a type that pydantic can validate, or a JSON Schema."""
        if isinstance(kind, dict):
            return answer.AnswerFits(json_schema=kind)
        return answer.AnswerIs(kind=kind)

    @staticmethod
    def called_tool(name: str, where: Where = None, times: int | None = None) -> Check:
        """`where` is a subset of the arguments or a function of them. `times` is exact."""
        return tools.CalledTool(name=name, where=_where(where), times=times)

    @staticmethod
    def did_not_call_tool(name: str, where: Where = None) -> Check:
        return tools.DidNotCallTool(name=name, where=_where(where))

    @staticmethod
    def tool_sequence(
        names: Sequence[str], order: Literal["exact", "in_order", "any_order"] = "exact"
    ) -> Check:
        """`in_order` and `any_order` allow other calls beside those named."""
        return tools.ToolSequence(
            names=[names] if isinstance(names, str) else list(names), order=order
        )

    @staticmethod
    def max_steps(limit: int) -> Check:
        return limits.MaxSteps(limit=limit)

    @staticmethod
    def max_tokens(limit: int) -> Check:
        return limits.MaxTokens(limit=limit)

    @staticmethod
    def max_cost(dollars: float) -> Check:
        return limits.MaxCost(dollars=dollars)

    @staticmethod
    def max_duration(seconds: float) -> Check:
        return limits.MaxDuration(seconds=seconds)

    @staticmethod
    def custom(description: str, fn: Callable[[AgentRun], Any]) -> Check:
        """`fn` returns None to pass. Anything else is the reason that it fails."""
        return answer.Custom(statement=description, function=fn)

    @staticmethod
    def judged_by(
        judge: Judge | str | JudgeFunction, rubric: str, min_score: float | None = None
    ) -> Check:
        return judged.Judged(judge=as_judge(judge), rubric=rubric, min_score=min_score)


_LAST_REPLY: Any = object()


def require(trace: Trace, *checks: Check, answer: Any = _LAST_REPLY) -> None:
    """Raise an AssertionError that lists each check that fails on this trace.

    Give `answer` where the agent returns something other than the model's last reply.
    """
    __tracebackhide__ = True
    if not checks:
        raise ValueError("require needs at least one check.")
    run, calls, observed_calls = AgentRun(trace), trace.calls, observed_calls_of(trace)
    if answer is _LAST_REPLY and observed_calls and not observed_calls[-1].answered:
        run.error = "its last model call failed"
    elif calls or answer is not _LAST_REPLY:
        output = trace.answer if answer is _LAST_REPLY else answer
        asked = [m.text for call in calls[-1:] for m in call.messages if m.role == "user"]
        reply = text_of(output)
        run.turns.append(
            Turn("".join(asked[-1:]), reply, "replied" if reply else "no_reply", output)
        )
    if failed := [result for check in checks if not (result := check.result(run)).passed]:
        lines = [
            f"{len(failed)} of {len(checks)} checks failed:",
            *(f"- {r.reason}" for r in failed),
        ]
        raise AssertionError(Secrets().scrub("\n".join(lines)))
