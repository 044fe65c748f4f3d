"""Tell a real change between two runs from noise."""

from fractions import Fraction
from typing import Final, Literal

from agentic_test.errors import InputError
from agentic_test.evals.results import statistics
from agentic_test.evals.results.records import CaseResult, Record, Trial, mean
from agentic_test.evals.results.report import EvalReport
from agentic_test.text import for_markdown, markdown_table

SIGNIFICANCE = 0.05
UNDECIDED: Final = "cannot tell with this many repeats"
Direction = Literal["better", "worse", "cannot tell with this many repeats"]
HEADER = ["Case", "Pass rate", "Score", "Steps", "Tokens", "Cost ($)"]


class Figures(Record):
    """The means over one case's attempts."""

    pass_rate: float | None
    score: float | None
    steps: float | None
    tokens: float | None
    cost: float | None


class CaseChange(Record):
    """One case's figures in both runs."""

    title: str
    advisory: bool
    before: Figures
    after: Figures

    @property
    def cells(self) -> list[str]:
        """Its row in the table of a comparison."""
        forms = {"pass_rate": ".2f", "score": ".2f", "steps": ".1f", "tokens": ".0f", "cost": ".5f"}
        pairs = [
            (getattr(self.before, k), getattr(self.after, k), form) for k, form in forms.items()
        ]
        return [self.title + " (advisory)" * self.advisory, *(_change(*pair) for pair in pairs)]


def _change(before: float | None, after: float | None, form: str) -> str:
    old, new = ("-" if value is None else format(value, form) for value in (before, after))
    return old if old == new else f"{old} -> {new}"


class Comparison(Record):
    """A run compared with a baseline. `change` is the gated cases' mean change in pass rate."""

    baseline: str
    verdict: Direction
    change: float
    interval: tuple[float, float] | None
    p_value: float
    paired: int
    cases: list[CaseChange]
    left_out: list[str]

    @property
    def sentence(self) -> str:
        """The verdict with its figures, in one sentence."""
        span = (
            f", 95% interval {self.interval[0]:+.2f} to {self.interval[1]:+.2f}"
            if self.interval
            else ""
        )
        return (
            f"Against {self.baseline}: {self.verdict}. The pass rate changed by {self.change:+.2f} "
            f"over {self.paired} cases{span}, p = {self.p_value:.3f}."
        )

    @property
    def remarks(self) -> list[str]:
        """What limits the comparison."""
        remarks = [f"Not compared: {', '.join(self.left_out)}"] if self.left_out else []
        changed = sum(c.before.pass_rate != c.after.pass_rate for c in self.cases if not c.advisory)
        if self.verdict == UNDECIDED and 0 < changed < 6:
            remarks.append(f"A verdict needs a change in at least 6 cases; {changed} changed.")
        return remarks

    def to_markdown(self) -> str:
        """The comparison as Markdown."""
        lines = ["### Comparison", "", for_markdown(self.sentence), ""]
        lines += markdown_table(HEADER, [case.cells for case in self.cases])
        return "\n".join(lines + [f"\n{for_markdown(remark)}" for remark in self.remarks]) + "\n"


def _decided_trials(case: CaseResult) -> list[Trial]:
    """The attempts that say something about the agent, unlike a stale take or an outage."""
    return [trial for trial in case.attempts if trial.outcome in ("passed", "failed")]


def _figures(case: CaseResult) -> Figures:
    trials = _decided_trials(case)
    names = {
        "pass_rate": "passed",
        "score": "score",
        "steps": "steps",
        "tokens": "tokens",
        "cost": "cost",
    }
    return Figures(**{k: mean(getattr(t, name) for t in trials) for k, name in names.items()})


def _rate(case: CaseResult) -> Fraction:
    return Fraction(case.passes, len(_decided_trials(case)))


def _verdict(change: float, p_value: float) -> Direction:
    if p_value >= SIGNIFICANCE:
        return UNDECIDED
    return "better" if change > 0 else "worse"


def compare(before: EvalReport, after: EvalReport, baseline: str) -> Comparison:
    """Compare two runs case by case, because attempts at one case are not independent."""
    old = {case.title: case for case in before.cases if _decided_trials(case)}
    pairs = [
        (old[case.title], case)
        for case in after.cases
        if case.title in old and _decided_trials(case)
    ]
    if not pairs:
        raise InputError(f"The run has no case with a result in common with {baseline}.")
    differences = [_rate(new) - _rate(was) for was, new in pairs if not new.advisory]
    change, p_value = float(mean(map(float, differences)) or 0), statistics.sign_flip_p(differences)
    compared = {case.title for _, case in pairs}
    titles = dict.fromkeys(case.title for case in (*before.cases, *after.cases))
    return Comparison(
        baseline=baseline,
        verdict=_verdict(change, p_value),
        change=change,
        interval=statistics.mean_interval(list(map(float, differences))),
        p_value=p_value,
        paired=len(differences),
        cases=[
            CaseChange(
                title=new.title, advisory=new.advisory, before=_figures(was), after=_figures(new)
            )
            for was, new in pairs
        ],
        left_out=[title for title in titles if title not in compared],
    )
