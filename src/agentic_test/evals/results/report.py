"""`EvalReport`: the results of a suite."""

import json
from typing import Any

from pydantic import Field

from agentic_test.dialects.conversation import Usage
from agentic_test.evals.results import statistics
from agentic_test.evals.results.gate import Bounds, Gate, decide
from agentic_test.evals.results.markdown import case_lines
from agentic_test.evals.results.records import CaseResult, Record, Trial
from agentic_test.text import for_markdown

_LISTED = 20


class EvalReport(Record):
    """The results of a suite's cases. `skipped` holds the cases that are not enabled."""

    name: str
    cases: list[CaseResult]
    skipped: list[CaseResult] = Field(default_factory=list)
    interrupted: bool = False
    duration_ms: float = 0
    bounds: Bounds = Field(default_factory=Bounds)

    @property
    def trials(self) -> list[Trial]:
        """Every attempt at every case."""
        return [trial for case in self.cases for trial in case.attempts]

    @property
    def pass_rate(self) -> float:
        """The share of all trials that passed."""
        trials = self.trials
        return sum(trial.passed for trial in trials) / len(trials) if trials else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `pass_rate`."""
        return statistics.wilson(sum(case.passes for case in self.cases), len(self.trials))

    @property
    def usage(self) -> Usage:
        """The agent's tokens, replayed ones included."""
        return sum((Usage(t.input_tokens, t.output_tokens) for t in self.trials), Usage())

    @property
    def gate(self) -> Gate:
        """Whether the results are within `bounds`."""
        return decide(self.cases, self.bounds, interrupted=self.interrupted)

    def require_pass_rate(self, minimum: float = 1.0) -> None:
        """Raise an AssertionError that lists the failures. Advisory cases do not count.

        A stale or missing take, or an interrupted run, fails whatever the rate.
        """
        __tracebackhide__ = True
        if not 0 <= minimum <= 1:
            raise ValueError(f"A pass rate is from 0 to 1, not {minimum}.")
        gated = [
            (case, trial) for case in self.cases if not case.advisory for trial in case.attempts
        ]
        failed = [(case, trial) for case, trial in gated if not trial.passed]
        stale = [(case, trial) for case, trial in failed if trial.outcome == "stale"]
        passes = len(gated) - len(failed)
        if self.interrupted:
            problem = f"the run was interrupted after {len(self.trials)} trials"
        elif not gated:
            problem = "no case is gated"
        elif stale:
            problem, failed = f"{len(stale)} of {len(gated)} takes are stale or missing", stale
        elif passes / len(gated) < minimum:
            rate = f"{passes / len(gated):.2f} ({passes}/{len(gated)})"
            problem = f"pass rate {rate} < required {minimum:g}"
        else:
            return
        lines = [f"{self.name}: {problem}"]
        for case, trial in failed[:_LISTED]:
            lines.append(
                f"- {case.title}, attempt {trial.attempt} ({trial.source}, {trial.outcome}):"
            )
            lines += [f"    {line}" for reason in trial.reasons for line in reason.splitlines()]
        if len(failed) > _LISTED:
            lines.append(f"- and {len(failed) - _LISTED} more")
        raise AssertionError("\n".join(lines))

    def to_markdown(self) -> str:
        """The report as Markdown, for a pull request or a job summary."""
        low, high = self.interval
        passes = sum(case.passes for case in self.cases)
        summary = (
            f"Pass rate **{self.pass_rate:.2f}** ({passes}/{len(self.trials)} trials, 95% interval "
            f"{low:.2f} to {high:.2f}), {self.usage.total_tokens:,} tokens."
        )
        if self.interrupted:
            summary += " The run was **interrupted**."
        title = f"## Evals: {for_markdown(self.name)}"
        return "\n".join([title, "", summary, *case_lines(self.cases, self.skipped)]) + "\n"

    def to_dict(self) -> dict[str, Any]:
        """The data of the JSON report, which docs/formats.md describes."""
        data = self.model_dump(by_alias=True)
        for case, written in zip(self.cases, data["cases"], strict=True):
            counts = range(1, len(case.attempts) + 1)
            written["passAtK"] = {str(k): case.pass_at(k) for k in counts}
            written["passHatK"] = {str(k): case.pass_hat(k) for k in counts}
            written["checkRates"] = [{"description": d, "rate": r} for d, r in case.check_rates]
        usage = self.usage
        return data | {
            "version": 1,
            "passRate": self.pass_rate,
            "interval": list(self.interval),
            "tokens": {"input": usage.input_tokens, "output": usage.output_tokens},
            "gate": self.gate.model_dump(by_alias=True),
        }

    def to_json(self) -> str:
        """The JSON report as text."""
        # GitHub's runner would obey "##[" wherever it is printed.
        return json.dumps(self.to_dict(), indent=1).replace("##[", "#\\u0023[")
