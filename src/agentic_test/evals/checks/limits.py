"""Checks on what a run took: steps, tokens, money and time."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from agentic_test.dialects.routing import DIALECTS
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.base import Check, Finding, NoEvidence, all_calls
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


def cost_of(calls: Sequence[ModelCall]) -> float:
    """In US dollars, by the prices that genai-prices ships."""
    try:
        from genai_prices import Usage, calc_price
    except ImportError:
        raise NoEvidence('prices need the "cost" extra, which installs genai-prices') from None
    total = 0.0
    for call in calls:
        if call.usage is None:
            raise NoEvidence("a model call reported no token usage")
        usage = Usage(
            input_tokens=call.usage.input_tokens,
            output_tokens=call.usage.output_tokens,
            cache_read_tokens=call.usage.cache_read_tokens,
            cache_write_tokens=call.usage.cache_write_tokens,
        )
        provider = DIALECTS[call.dialect].price_provider
        try:
            total += float(calc_price(usage, call.model, provider_id=provider).total_price)
        except (LookupError, ValueError):
            raise NoEvidence(f'no price is known for the model "{call.model}"') from None
    return total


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
        cost = cost_of(_counted(run))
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
