"""`EvalCheck` and `require`: the built-in checks, as they are written in Python."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from agentic_test.api.reading import checking
from agentic_test.evals.agent_run import AgentRun, Status, Turn, status_of
from agentic_test.evals.agents.conversation import text_of
from agentic_test.evals.checks import answer, judged, limits, metrics, tools
from agentic_test.evals.checks.check import Check, weight_of
from agentic_test.evals.checks.trajectory import Trajectory
from agentic_test.evals.judging.judge import Judge, JudgeFunction, as_judge
from agentic_test.evals.judging.models import as_embedder
from agentic_test.redaction.messages import redact_message
from agentic_test.trace.model import Trace

Where = Mapping[str, Any] | Callable[[dict[str, Any]], Any] | None


def _where(where: Where) -> Any:
    # An eval file may have it: `generate` writes it for a tool without arguments.
    if isinstance(where, Mapping) and not where:
        raise ValueError('An empty "where" fits every call. Name an argument, or leave it out.')
    return dict(where) if isinstance(where, Mapping) else where


def _as_list(given: Iterable[Any]) -> list[Any]:
    return [given] if isinstance(given, str) else list(given)


class EvalCheck:
    """Makes the built-in checks. A check that cannot decide fails, and so does its negation."""

    @staticmethod
    def succeeded() -> Check:
        """The agent did not raise, was not cancelled, and stayed within its timeout and budget."""
        return answer.Succeeded()

    @staticmethod
    def status(status: Status) -> Check:
        """The last turn ended with this status: replied, handed_off or no_reply."""
        return answer.HasStatus(status=status)

    @staticmethod
    def answer_contains(text: str, *, ignore_case: bool = False) -> Check:
        """The last reply contains this text."""
        return answer.AnswerContains(text=text, ignore_case=ignore_case)

    @staticmethod
    def answer_matches(pattern: str | re.Pattern[str]) -> Check:
        """The regular expression is found anywhere in the last reply."""
        if isinstance(pattern, str):
            return answer.AnswerMatches(pattern=pattern)
        if not pattern.flags & re.VERBOSE:  # Its text may not compile without the flag.
            answer.selective_pattern(pattern.pattern)
        return answer.AnswerMatches.model_construct(pattern=pattern.pattern, flags=pattern.flags)

    @staticmethod
    def answer_is(kind: Any) -> Check:
        """The last reply is valid for `kind`: a type that pydantic validates, or a JSON Schema."""
        if isinstance(kind, dict):
            return answer.AnswerFits(json_schema=kind)
        return answer.AnswerIs(kind=kind)

    @staticmethod
    def called_tool(
        name: str, where: Where = None, times: int | None = None, *, ran: bool | None = None
    ) -> Check:
        """The model asked for this tool: at least once, or exactly `times` times.

        `where` is a subset of the call's arguments, or a function that tests them. With
        `ran=True`, only the calls that the application went on to make are counted.
        """
        return tools.CalledTool(name=name, where=_where(where), times=times, ran=ran)

    @staticmethod
    def did_not_call_tool(name: str, where: Where = None, *, ran: bool | None = None) -> Check:
        """The model never asked for this tool, or never with arguments that fit `where`."""
        return tools.DidNotCallTool(name=name, where=_where(where), ran=ran)

    @staticmethod
    def tool_sequence(
        names: Sequence[str], order: Literal["exact", "in_order", "any_order"] = "exact"
    ) -> Check:
        """The model called these tools. `in_order` and `any_order` allow other calls too."""
        return tools.ToolSequence(names=_as_list(names), order=order)

    @staticmethod
    def max_steps(limit: int) -> Check:
        """The agent made at most this many answered model calls."""
        return limits.MaxSteps(limit=limit)

    @staticmethod
    def max_tokens(limit: int) -> Check:
        """The agent's model calls used at most this many tokens, sent and received."""
        return limits.MaxTokens(limit=limit)

    @staticmethod
    def max_cost(dollars: float) -> Check:
        """The agent's model calls cost at most this many US dollars. It needs the extra `cost`."""
        return limits.MaxCost(dollars=dollars)

    @staticmethod
    def max_duration(seconds: float) -> Check:
        """The agent took at most this many seconds, also when its take was recorded."""
        return limits.MaxDuration(seconds=seconds)

    @staticmethod
    def stable_prefix() -> Check:
        """Each request extends the one before it in its conversation, as a prompt cache needs."""
        return limits.StablePrefix()

    @staticmethod
    def custom(description: str, fn: Callable[[AgentRun], Any]) -> Check:
        """A check made of a function. `fn` returns None to pass, or the reason to fail."""
        return answer.Custom(statement=description, function=fn)

    @staticmethod
    def metric(name: str, fn: Callable[[AgentRun], Any], at_least: float = 1) -> Check:
        """`fn` gives a value from 0 to 1, whose mean the reports show under `name`."""
        return metrics.Metric(name=name, function=fn, at_least=at_least)

    @staticmethod
    def answer_equals(expected: Any = None, *, ignore_case: bool = False) -> Check:
        """The last reply is this text or JSON value. By default that is the case's reference."""
        expected = "true" if expected is True else expected  # In a file, true means the reference.
        return metrics.AnswerEquals(expected=expected, ignore_case=ignore_case)

    @staticmethod
    def similar(embedder: Any, at_least: float = 0.8, *, reference: str | None = None) -> Check:
        """The last reply and the reference have at least this cosine similarity.

        `embedder` is "provider:model", a function from a text to a vector, LangChain's embeddings
        or a model of sentence-transformers.
        """
        as_embedder(embedder)
        return metrics.Similar(embedder=embedder, at_least=at_least, reference=reference)

    @staticmethod
    def retrieved(
        ids: Iterable[str | int] | str, tool: str | None = None, *, at_least: float = 1
    ) -> Check:
        """Recall: the share of these ids that are in the results of `tool`, or of any tool."""
        given: Any = ids if isinstance(ids, str) else list(ids)
        return metrics.Retrieved(ids=given, tool=tool, at_least=at_least)

    @staticmethod
    def trajectory(
        calls: Iterable[Any],
        order: Literal["exact", "in_order", "any_order"] = "exact",
        arguments: Literal["exact", "subset", "ignore"] = "exact",
        *,
        ignore: Iterable[str] | str = (),
        tolerance: float = 0,
        at_least: float = 1,
    ) -> Check:
        """The model made these calls. Its value is the share that it made.

        A call is a name, a pair of a name and arguments, or a list of such alternatives. `ignore`
        has paths inside the arguments, and numbers may differ by `tolerance`.
        """
        return Trajectory(
            calls=_as_list(calls),
            order=order,
            arguments=arguments,
            ignore=_as_list(ignore),
            tolerance=tolerance,
            at_least=at_least,
        )

    @staticmethod
    def valid_tool_arguments() -> Check:
        """Each tool call names an offered tool, and fits that tool's schema in the same request."""
        return tools.ValidToolArguments()

    @staticmethod
    def no_repeated_calls(allow: Iterable[str] | str = ()) -> Check:
        """No tool is called twice with the same arguments, unless a glob in `allow` names it."""
        return tools.NoRepeatedCalls(allow=_as_list(allow))

    @staticmethod
    def judged_by(
        judge: Judge | str | JudgeFunction,
        rubric: str,
        min_score: float | None = None,
        *,
        sees: judged.Sees = "answer",
    ) -> Check:
        """A judge finds that the last reply meets the rubric, with `min_score` or more if set.

        With `sees="trace"` it is also shown the tool results and context that the model was given.
        """
        return judged.Judged(judge=as_judge(judge), rubric=rubric, min_score=min_score, about=sees)

    @staticmethod
    def faithful(judge: Judge | str | JudgeFunction, at_least: float = 1) -> Check:
        """The share of the last reply's claims that are supported by what the model was given."""
        return judged.Faithful(judge=as_judge(judge), at_least=at_least)

    @staticmethod
    def matches_reference(
        judge: Judge | str | JudgeFunction, reference: str | None = None
    ) -> Check:
        """A judge finds the reference's main facts in the last reply, and none contradicted."""
        return judged.MatchesReference(judge=as_judge(judge), reference=reference)

    @staticmethod
    def relevant(judge: Judge | str | JudgeFunction) -> Check:
        """A judge finds that the last reply addresses the user's last message."""
        return judged.Relevant(judge=as_judge(judge))


_LAST_REPLY: Any = object()


def require(trace: Trace | Sequence[Trace], *checks: Check, answer: Any = _LAST_REPLY) -> None:
    """Raise an AssertionError that lists each check that fails on this trace.

    Give `answer` where the agent returns something other than the model's last reply. With a list
    of traces, the checks must hold of each.
    """
    __tracebackhide__ = True
    if not any(map(weight_of, checks)):
        raise ValueError("require needs at least one check with a weight above 0.")
    if not isinstance(trace, Sequence):
        message = _failures(trace, checks, answer)
    elif not trace:
        raise ValueError("require needs at least one trace.")
    else:
        failures = ((n, _failures(one, checks, answer)) for n, one in enumerate(trace, 1))
        message = "\n".join(f"Trace {n} of {len(trace)}: {text}" for n, text in failures if text)
    if message:
        raise AssertionError(redact_message(message))


def _failures(trace: Trace, checks: Sequence[Check], answer: Any) -> str:
    run, calls = AgentRun(trace), trace.calls
    if answer is _LAST_REPLY and trace.last_call_failed:
        run.error = "its last model call failed"
    elif calls or answer is not _LAST_REPLY:
        output = trace.answer if answer is _LAST_REPLY else answer
        asked = [m.text for call in calls[-1:] for m in call.messages if m.role == "user"]
        reply = text_of(output)
        run.turns.append(Turn("".join(asked[-1:]), reply, status_of(reply), output))
    with checking(trace):
        results = (check.result(run) for check in checks)
        failed = [f"- {redact_message(r.reason)}" for r in results if r.weight and not r.passed]
    if not failed:
        return ""
    return "\n".join([f"{len(failed)} of {len(checks)} checks failed:", *failed])
