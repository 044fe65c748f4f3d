"""`EvalCheck` and `require`: the built-in checks, as they are written in Python."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from agentic_test.api.reading import checking
from agentic_test.evals.agent_run import AgentRun, Status, Turn, status_of
from agentic_test.evals.agents.conversation import text_of
from agentic_test.evals.checks import answer, judged, limits, metrics, pauses, retrieval, tools
from agentic_test.evals.checks.check import Check, checks_in, weight_of
from agentic_test.evals.checks.logic import AnyOf, all_of
from agentic_test.evals.checks.replies import Replies
from agentic_test.evals.checks.trajectory import Trajectory
from agentic_test.evals.judging.judge import Judge, JudgeFunction, as_judge
from agentic_test.evals.judging.models import as_embedder
from agentic_test.redaction.messages import redact_message
from agentic_test.trace.model import Trace
from agentic_test.trace.turns import turns_of

Where = Mapping[str, Any] | Callable[[dict[str, Any]], Any] | None


def _where(where: Where) -> Any:
    # An eval file may have it: `generate` writes it for a tool without arguments.
    if isinstance(where, Mapping) and not where:
        raise ValueError('An empty "where" fits every call. Name an argument, or leave it out.')
    return dict(where) if isinstance(where, Mapping) else where


def _as_list(given: Iterable[Any]) -> list[Any]:
    return [given] if isinstance(given, str) else list(given)


class EvalCheck:
    """Makes the built-in checks. A check that cannot decide fails, and so does its negation.

    A check with `replies` reads the "last" reply, or holds of "some" reply or of "each".
    """

    @staticmethod
    def succeeded() -> Check:
        """The agent did not raise, was not cancelled, and stayed within its timeout and budget."""
        return answer.Succeeded()

    @staticmethod
    def status(status: Status) -> Check:
        """The last turn ended with this status: replied, paused, handed_off or no_reply."""
        return answer.HasStatus(status=status)

    @staticmethod
    def not_(check: Check) -> Check:
        """The check could decide, and did not hold. This is `~check`."""
        return ~check

    @staticmethod
    def any_of(*checks: Check | Sequence[Check]) -> Check:
        """At least one of these holds. They may also be given as one list.

        A list among them is one alternative, which needs all of its checks.
        """
        given: Sequence[Any] = checks
        if len(checks) == 1 and isinstance(checks[0], Sequence):
            given = checks[0]
        return AnyOf(checks=[all_of(one) if isinstance(one, Sequence) else one for one in given])

    @staticmethod
    def contains(text: str) -> Check:
        """Some reply contains this text, in any letter case."""
        return answer.Contains(text=text)

    @staticmethod
    def not_contains(text: str) -> Check:
        """No reply contains this text in any letter case, nor does text beside a tool call."""
        return answer.NotContains(text=text)

    @staticmethod
    def answer_contains(
        text: str, *, ignore_case: bool = False, replies: Replies = "last"
    ) -> Check:
        """The last reply contains this text."""
        return answer.AnswerContains(text=text, ignore_case=ignore_case, replies=replies)

    @staticmethod
    def answer_matches(
        pattern: str | re.Pattern[str], *, flags: int = 0, replies: Replies = "last"
    ) -> Check:
        """The regular expression is found anywhere in the last reply."""
        if isinstance(pattern, str):
            return answer.AnswerMatches(pattern=pattern, flags=int(flags), replies=replies)
        if not pattern.flags & re.VERBOSE:  # Its text may not compile without the flag.
            answer.selective_pattern(pattern.pattern)
        check = answer.AnswerMatches(pattern=".", flags=int(pattern.flags | flags), replies=replies)
        return check.model_copy(update={"pattern": pattern.pattern})

    @staticmethod
    def answer_is(kind: Any, *, replies: Replies = "last") -> Check:
        """The last reply is valid for `kind`: a type that pydantic validates, or a JSON Schema."""
        if isinstance(kind, dict):
            return answer.AnswerFits(json_schema=kind, replies=replies)
        return answer.AnswerIs(kind=kind, replies=replies)

    @staticmethod
    def answer_has(subset: Mapping[str, Any], *, replies: Replies = "last") -> Check:
        """The last reply is a structured answer or a JSON object with these keys and values."""
        return metrics.AnswerHas(subset=dict(subset), replies=replies)

    @staticmethod
    def tools(text: str) -> Check:
        """A tool was used whose name contains this text, in any letter case."""
        return tools.UsedTool(text=text)

    @staticmethod
    def no_tools(text: str) -> Check:
        """No tool was used whose name contains this text, in any letter case."""
        return tools.UnusedTool(text=text)

    @staticmethod
    def only_tools(names: Iterable[str] | str) -> Check:
        """No tool was used apart from these, which may be globs. An empty list allows none."""
        return tools.OnlyTools(names=_as_list(names))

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
    def waits_for(name: str | None = None, *, question: str | None = None) -> Check:
        """The last turn is paused for this tool, on a question that holds this text, or both."""
        return pauses.WaitsFor(name=name, question=question)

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
    def python(function: Callable[[AgentRun], Any]) -> Check:
        """The same as `custom`, with the function's name as the description."""
        name = getattr(function, "__name__", type(function).__name__)
        return answer.Custom(statement=name, function=function)

    @staticmethod
    def metric(name: str, fn: Callable[[AgentRun], Any], at_least: float = 1) -> Check:
        """`fn` gives a value from 0 to 1, whose mean the reports show under `name`."""
        return metrics.Metric(name=name, function=fn, at_least=at_least)

    @staticmethod
    def answer_equals(
        expected: Any = None, *, ignore_case: bool = False, replies: Replies = "last"
    ) -> Check:
        """The last reply is this text or JSON value. By default that is the case's reference."""
        expected = "true" if expected is True else expected  # In a file, true means the reference.
        return metrics.AnswerEquals(expected=expected, ignore_case=ignore_case, replies=replies)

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
        replies: Replies = "last",
    ) -> Check:
        """A judge finds that the last reply meets the rubric, with `min_score` or more if set.

        With `sees="trace"` it is also shown the tool results and context that the model was given.
        """
        return judged.Judged(
            judge=as_judge(judge), rubric=rubric, min_score=min_score, about=sees, replies=replies
        )

    @staticmethod
    def judge(
        judge: Judge | str | JudgeFunction,
        rubric: str,
        min_score: float | None = None,
        *,
        sees: judged.Sees | None = None,
        replies: Replies = "last",
    ) -> Check:
        """The same as `judged_by`, but without `replies` the judge sees the whole conversation."""
        given: dict[str, Any] = {"sees": sees} if sees else {}
        criterion = judged.Criterion(rubric=rubric, min_score=min_score, replies=replies, **given)
        return criterion.asked_of(as_judge(judge))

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

    @staticmethod
    def evidence_relevant(
        judge: Judge | str | JudgeFunction,
        at_least: float = 1,
        *,
        tool: str | None = None,
        in_prompt: bool = False,
    ) -> Check:
        """The share of the passages retrieved in the last turn that bear on the user's message.

        They are in the results of `tool` or of any tool, or with `in_prompt` in the last prompt.
        """
        return retrieval.EvidenceRelevant(
            judge=as_judge(judge), at_least=at_least, tool=tool, in_prompt=in_prompt
        )

    @staticmethod
    def evidence_has_reference(
        judge: Judge | str | JudgeFunction,
        at_least: float = 1,
        *,
        reference: str | None = None,
        tool: str | None = None,
        in_prompt: bool = False,
    ) -> Check:
        """The share of the reference's facts that the retrieved passages hold."""
        return retrieval.EvidenceHasReference(
            judge=as_judge(judge),
            at_least=at_least,
            reference=reference,
            tool=tool,
            in_prompt=in_prompt,
        )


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


def _reads_every_reply(check: Check) -> bool:
    return any(
        isinstance(one, answer.Contains) or getattr(one, "replies", None) in ("some", "each")
        for one in checks_in(check)
    )


def _failures(trace: Trace, checks: Sequence[Check], answer: Any) -> str:
    run, calls = AgentRun(trace), trace.calls
    if answer is _LAST_REPLY and trace.last_call_failed:
        run.error = "its last model call failed"
    elif calls or answer is not _LAST_REPLY:
        output = trace.answer if answer is _LAST_REPLY else answer
        asked = [m.text for call in calls[-1:] for m in call.messages if m.role == "user"]
        reply = text_of(output)
        run.turns.append(Turn("".join(asked[-1:]), reply, status_of(reply), output))
    whole = run
    # The other checks get one turn: more would change what a judge is sent, which cassettes store.
    if run.turns and any(map(_reads_every_reply, checks)):
        earlier = [Turn(t.message, t.reply, status_of(t.reply), t.reply) for t in turns_of(calls)]
        whole = replace(run, turns=earlier[:-1] + run.turns)
    with checking(trace):
        results = (check.result(whole if _reads_every_reply(check) else run) for check in checks)
        failed = [f"- {redact_message(r.reason)}" for r in results if r.weight and not r.passed]
    if not failed:
        return ""
    return "\n".join([f"{len(failed)} of {len(checks)} checks failed:", *failed])
