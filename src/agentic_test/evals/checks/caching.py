"""`StablePrefix`: whether the provider's prompt cache can work."""

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.check import Check, Finding, all_calls, quoted
from agentic_test.text import counted, shared_length
from agentic_test.trace.prefix import PrefixBreak, continuations, prefix_break


class StablePrefix(Check):
    """Each request extends the one before it in its conversation, as a prompt cache needs."""

    key = "stable_prefix"

    @property
    def description(self) -> str:
        return "each request extends the one before it"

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

    def window(text: str) -> str:
        return "..." * bool(start) + text[start : start + 80] + "..." * (len(text) > start + 80)

    return f"{window(was)} became {window(now)}"
