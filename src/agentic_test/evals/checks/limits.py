"""Checks on what a run took: steps, tokens, money and time, and its use of the prompt cache."""

from typing import Annotated, ClassVar

from pydantic import Field

from agentic_test.errors import NoPriceError
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.check import Amount, Check, Finding
from agentic_test.evals.checks.evidence import NoEvidence, all_calls, quoted
from agentic_test.text import counted, shared_length, window
from agentic_test.trace.model import ModelCall
from agentic_test.trace.prefix import PrefixBreak, continuations, prefix_break

Count = Annotated[int, Field(ge=0)]


def _counted(run: AgentRun) -> list[ModelCall]:
    calls = all_calls(run)
    if uncounted := sum(call.usage is None for call in calls):
        raise NoEvidence(
            f"{uncounted} of {len(calls)} model calls reported no token usage "
            '(OpenAI streams do with stream_options={"include_usage": True})'
        )
    return calls


class MaxSteps(Check):
    """At most this many answered model calls."""

    key = "max_steps"
    limit: Count

    @property
    def description(self) -> str:
        return f"it takes at most {self.limit} steps"

    def examine(self, run: AgentRun) -> Finding:
        steps = len(all_calls(run)) + sum(calls.steps for calls in run.trace.hidden_calls)
        return Finding(steps <= self.limit, f"it took {steps}")


class MaxTokens(Check):
    """At most this many tokens, sent and received."""

    key = "max_tokens"
    limit: Count

    @property
    def description(self) -> str:
        return f"it uses at most {self.limit} tokens"

    def examine(self, run: AgentRun) -> Finding:
        _counted(run)
        hidden = [calls.tokens for calls in run.trace.hidden_calls]
        if "unknown" in hidden:
            raise NoEvidence("a model call inside a recorded tool reported no token usage")
        tokens = run.usage.total_tokens + sum(map(int, hidden))
        return Finding(tokens <= self.limit, f"it used {tokens}")


class MaxCost(Check):
    """At most this many US dollars."""

    key = "max_cost"
    dollars: Amount

    @property
    def description(self) -> str:
        return f"it costs at most ${self.dollars:g}"

    def examine(self, run: AgentRun) -> Finding:
        _counted(run)
        try:
            cost = run.trace.cost()
        except NoPriceError as error:
            raise NoEvidence(str(error)) from None
        return Finding(cost <= self.dollars, f"it cost ${cost:.6f}")


class MaxDuration(Check):
    """The agent took at most this many seconds."""

    key = "max_duration"
    seconds: Amount

    @property
    def description(self) -> str:
        return f"it takes at most {self.seconds:g} seconds"

    def examine(self, run: AgentRun) -> Finding:
        if run.duration is None:
            raise NoEvidence("the run was not timed")
        within = run.duration <= self.seconds
        # A replay is always quick, so the take stores whether the live run was within the limit.
        was_within = run.remember("duration", {"seconds": self.seconds}, lambda: within)
        if within and not was_within:
            return Finding(False, "it took longer when this take was recorded")
        return Finding(within, f"it took {run.duration:.2f}")


class StablePrefix(Check):
    """Each request extends the one before it in its conversation, as a prompt cache needs."""

    key = "stable_prefix"
    description: ClassVar[str] = "each request extends the one before it"

    def examine(self, run: AgentRun) -> Finding:
        calls = all_calls(run)
        pairs = continuations(calls)
        found = [(old, new, prefix_break(calls[old], calls[new])) for old, new in pairs]
        breaks = [(old, new, change) for old, new, change in found if change]
        if not breaks:
            return Finding(
                True, f"{len(pairs)} of {len(calls)} requests continue another, unchanged"
            )
        old, new, first = breaks[0]
        seen = (
            f"step {new + 1} differs from step {old + 1} at {first.path} ({_values(first)}), so "
            f"the cache loses about {counted(first.tokens, 'token')}"
        )
        if breaks[1:]:
            total = sum(change.tokens for *_, change in breaks)
            seen += f"; {len(breaks)} requests lose about {total:,} in all"
        return Finding(False, seen)


def _values(change: PrefixBreak) -> str:
    was, now = quoted(change.old, 10**9), quoted(change.new, 10**9)
    start = max(shared_length(was, now) - 30, 0)
    return f"{window(was, 80, start)} became {window(now, 80, start)}"
