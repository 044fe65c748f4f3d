"""`EvalReport`: the results of a suite."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, computed_field, model_validator

from agentic_test.dialects.conversation import Usage
from agentic_test.evals.results import statistics, summary, tables, totals
from agentic_test.evals.results.gate import (
    Bounds,
    Gate,
    decide,
    for_variant,
    format_below,
    missing_results,
)
from agentic_test.evals.results.images import Images, restore, stored
from agentic_test.evals.results.page import results_page
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult, Trial, mean, split_by_variant
from agentic_test.pages.document import Block, Bullets, Heading, Line, Strong, to_markdown
from agentic_test.pages.json_text import indented
from agentic_test.text import counted, figure

_LISTED = 20


class EvalReport(Record):
    """The results of a suite's cases. `skipped` holds the cases that are not enabled."""

    name: str
    cases: list[CaseResult]
    skipped: list[CaseResult] = Field(default_factory=list)
    interrupted: bool = False
    # Why some attempts were never started, such as a wrong key.
    stopped: str | None = None
    # What fails the gate besides its cases, such as a missing shard.
    objections: list[str] = Field(default_factory=list)
    duration_ms: float = 0
    # What the run's live calls cost, in US dollars. None if one of them has no price.
    spent: float | None = None
    bounds: Bounds = Field(default_factory=Bounds)

    @model_validator(mode="wrap")
    @classmethod
    def _with_images(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        report = validate(data)
        if isinstance(data, dict) and "images" in data:
            restore(report.trials, data["images"])
        return report

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def images(self) -> dict[str, str]:
        """The images of its messages in Base64, each once, by their digests."""
        return stored(Images(self.trials).kept.values())

    @property
    def trials(self) -> list[Trial]:
        """Every attempt at every case."""
        return [attempt for case in self.cases for attempt in case.attempts]

    @property
    def pass_rate(self) -> float | None:
        """The mean over the cases of the share of their attempts that passed.

        Attempts with no result do not count, and it is None if there are no others. Advisory cases
        count only if no case is gated.
        """
        return mean(totals.case_rates(self.cases))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `pass_rate`. It counts cases, and not their repeats or variants."""
        return statistics.bounded_interval(totals.case_rates(self.cases))

    @property
    def no_result(self) -> totals.NoResult:
        """How many attempts have no result, by the reason."""
        return totals.no_result_in(self.cases)

    @property
    def usage(self) -> Usage:
        """The agent's tokens, replayed ones included."""
        return sum((Usage(t.input_tokens, t.output_tokens) for t in self.trials), Usage())

    @property
    def gate(self) -> Gate:
        """Whether the results are within `bounds`, and nothing else speaks against the run."""
        bounds = self.bounds_in_force
        return decide(self.cases, bounds, interrupted=self.interrupted, objections=self._flaws)

    @property
    def bounds_in_force(self) -> Bounds:
        """The bounds that the gate applies."""
        return self.bounds

    @property
    def _flaws(self) -> list[str]:
        if self.stopped:
            return [f"the run stopped early: {self.stopped}", *self.objections]
        return self.objections

    @property
    def cost(self) -> float | None:
        """The agent's cost in US dollars, replayed calls included. None if a price is unknown."""
        return totals.agent_cost(self.trials)

    @property
    def total_cost(self) -> float | None:
        """`cost`, with that of judges, simulated users and embedders. None if it is unknown."""
        return totals.total_cost(self.trials)

    @property
    def metrics(self) -> dict[str, totals.MetricSummary]:
        """Each metric's mean and interval, by its name."""
        return totals.metrics_of(self.cases)

    @property
    def tags(self) -> dict[str, totals.Totals]:
        """The totals of each tag's cases."""
        return totals.by_tag(self.cases)

    @property
    def variants(self) -> dict[str, totals.Totals]:
        """The totals of each model or variant, each tested against the first."""
        return totals.by_variant(self.cases)

    def require_pass_rate(self, minimum: float = 1.0) -> None:
        """Raise an AssertionError that lists the failures. Advisory cases do not count.

        An outage, a stale or missing take, or a run that did not end, fails whatever the rate.
        Each model or variant must meet the rate by itself.
        """
        __tracebackhide__ = True
        if not 0 <= minimum <= 1:
            raise ValueError(f"A pass rate is from 0 to 1, not {minimum}.")
        gated = [case for case in self.cases if not case.advisory]
        problems: list[str] = []
        failed: list[tuple[CaseResult, Trial]] = []
        for variant, cases in split_by_variant(gated).items():
            if found := list(_problems(cases, minimum)):
                problems += [for_variant(problem, variant) for problem in found]
                failed += [(case, t) for case in cases for t in case.attempts if not t.passed]
        failed.sort(key=lambda pair: pair[1].has_result)
        if self.interrupted:
            problem = f"the run was interrupted after {counted(len(self.trials), 'attempt')}"
        elif self._flaws:
            problem = self._flaws[0]
        elif not gated:
            problem = "no case is gated"
        elif problems:
            problem = "; ".join(problems)
        else:
            return
        lines = [f"{self.name}: {problem}"]
        for case, attempt in failed[:_LISTED]:
            lines.append(
                f"- {case.title}, attempt {attempt.attempt} ({attempt.source}, {attempt.outcome}):"
            )
            lines += [f"    {line}" for reason in attempt.reasons for line in reason.splitlines()]
        if len(failed) > _LISTED:
            lines.append(f"- and {len(failed) - _LISTED} more")
        raise AssertionError("\n".join(lines))

    def to_markdown(self) -> str:
        """The report as Markdown, for a pull request or a job summary."""
        return to_markdown(report_blocks(self))

    def to_html(self) -> str:
        """The report as one HTML page that needs no other file."""
        return results_page(self.cases, report=self, gate_line=gate_line(self))

    def to_csv(self) -> str:
        """One row for each attempt."""
        return tables.to_csv(self.cases)

    def _dict_without_cases(self) -> dict[str, Any]:
        data = self.model_dump(by_alias=True, exclude={"cases"})
        for key in ("metrics", "tags", "variants"):
            data[key] = {n: v.model_dump(by_alias=True) for n, v in getattr(self, key).items()}
        usage, interval = self.usage, self.interval
        data |= {
            "cost": self.cost,
            "totalCost": self.total_cost,
            "version": 1,
            "passRate": self.pass_rate,
            "interval": interval and list(interval),
            "noResult": self.no_result.model_dump(by_alias=True),
            "bansNotOffered": summary.bans_not_offered(self.cases),
            "unusedMocks": summary.unused_mocks(self.cases),
            "tokens": {"input": usage.input_tokens, "output": usage.output_tokens},
            "gate": self.gate.model_dump(by_alias=True),
        }
        return {"name": self.name, "cases": []} | data  # The cases keep their place after the name.

    def to_dict(self) -> dict[str, Any]:
        """The data of the JSON report, which docs/formats.md describes."""
        return self._dict_without_cases() | {"cases": list(map(_case_as_dict, self.cases))}

    def to_json(self) -> str:
        """The JSON report as text."""
        # One case at a time is turned into data, because a dataset may have very many.
        cases = (_as_json(_case_as_dict(case)).replace("\n", "\n  ") for case in self.cases)
        text = _as_json(self._dict_without_cases())
        if self.cases:
            listed = ",\n  ".join(cases)
            text = text.replace('\n "cases": []', f'\n "cases": [\n  {listed}\n ]', 1)
        return text


def _as_json(data: dict[str, Any]) -> str:
    text = indented(data, 1, ensure_ascii=True)
    return text.replace("##[", "#\\u0023[")  # GitHub's runner would obey that.


def _problems(gated: list[CaseResult], minimum: float) -> Iterator[str]:
    """Why the gated cases of one variant do not meet a pass rate."""
    yield from missing_results(gated)
    if any(attempt.stale_allowed for case in gated for attempt in case.stale):
        yield "a stale take answered, which require_pass_rate never allows"
    rate = mean(totals.case_rates(gated))
    # A mean of floats may fall just short of a bound that it meets exactly.
    if rate is not None and rate < minimum - 1e-12:
        text = f"pass rate {format_below(rate, minimum)}"
        results = [len(case.decided) for case in gated if case.decided]
        if len(set(results)) == 1:  # Only then is it also the share of all their attempts.
            text += f" ({sum(case.passes for case in gated)}/{sum(results)})"
        yield f"{text} < required {minimum:g}"


def _case_as_dict(case: CaseResult) -> dict[str, Any]:
    counts = range(1, len(case.decided) + 1)
    return case.model_dump(by_alias=True) | {
        "passAtK": {str(k): case.pass_at(k) for k in counts},
        "passHatK": {str(k): case.pass_hat(k) for k in counts},
        "checkRates": [{"description": d, "rate": r} for d, r in case.check_rates],
        "metrics": case.metrics,
    }


def gate_word(report: EvalReport) -> Literal["PASS", "FAIL", "STALE"]:
    """The gate's verdict. It is STALE if it lets the run through only because that was allowed."""
    if not report.gate.passed:
        return "FAIL"
    if any(case.excused and not case.advisory for case in report.cases):
        return "STALE"
    return "PASS"


def gate_line(report: EvalReport) -> str:
    """The gate's verdict, as a line of text."""
    line = f"Gate: {gate_word(report)}"
    if excused := sum(case.excused and not case.advisory for case in report.cases):
        cases = counted(excused, "stale case")
        return f"{line} ({cases} allowed and not tested; CI will refuse them)"
    if all(case.advisory for case in report.cases):
        return f"{line} (nothing was gated)"
    return line


def report_blocks(report: EvalReport, *opening: Block) -> Iterator[Block]:
    """The report's title, then `opening`, and then its figures and tables."""
    parts: list[str | Strong] = [
        "Pass rate ",
        Strong(figure(report.pass_rate)),
        f" ({summary.basis_of_rate(report.cases)}), {report.usage.total_tokens:,} tokens.",
    ]
    if report.interrupted:
        parts += [" The run was ", Strong("interrupted"), "."]
    if report.stopped:
        parts += [" The run ", Strong("stopped early"), f": {report.stopped}."]
    yield from (Heading(f"Evals: {report.name}", level=2), *opening, Line(parts))
    yield Bullets(list(summary.lines(report.cases, report.spent)))
    yield from tables.summary_tables(report.cases)
    yield from tables.case_tables(report.cases, report.skipped)
