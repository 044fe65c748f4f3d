"""Checks on what a run took: steps, tokens, money and time."""

from typing import Annotated

from pydantic import Field

from agentic_test.errors import NoPriceError
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.check import Check, Finding, NoEvidence, all_calls
from agentic_test.trace.model import ModelCall

Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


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
    shorthand = "limit"
    limit: Count

    @property
    def description(self) -> str:
        return f"it takes at most {self.limit} steps"

    def examine(self, run: AgentRun) -> Finding:
        steps = len(all_calls(run))
        return Finding(steps <= self.limit, f"it took {steps}")


class MaxTokens(Check):
    """At most this many tokens, sent and received."""

    key = "max_tokens"
    shorthand = "limit"
    limit: Count

    @property
    def description(self) -> str:
        return f"it uses at most {self.limit} tokens"

    def examine(self, run: AgentRun) -> Finding:
        _counted(run)
        return Finding(run.usage.total_tokens <= self.limit, f"it used {run.usage.total_tokens}")


class MaxCost(Check):
    """At most this many US dollars."""

    key = "max_cost"
    shorthand = "dollars"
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
    shorthand = "seconds"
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
