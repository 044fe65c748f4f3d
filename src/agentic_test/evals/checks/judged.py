"""The check that asks a judge."""

from typing import Annotated, Any, Literal

from pydantic import Field

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.answer import Text
from agentic_test.evals.checks.base import Check, Finding, NoEvidence, answer_of, finished, quoted
from agentic_test.evals.checks.nodes import Address, as_text
from agentic_test.evals.judging.judge import ask_judge

MAX_JUDGED = 20_000
USUAL_MIN_SCORE = 7
Score = Annotated[float, Field(ge=0, le=10)]


class Judged(Check):
    """A judge accepts a text. It is asked for a score if `min_score` is set, or for yes or no."""

    judge: Any
    rubric: Text
    min_score: Score | None = None
    about: Literal["answer", "conversation"] | Address = "answer"

    @property
    def description(self) -> str:
        subject = self.about if isinstance(self.about, Address) else f"the {self.about}"
        how = "accepts" if self.min_score is None else f"gives at least {self.min_score:g} to"
        return f"the judge {how} {subject} for {quoted(self.rubric)}"

    def _text(self, run: AgentRun) -> str:
        if not isinstance(self.about, Address):
            finished(run)
            return answer_of(run) if self.about == "answer" else run.transcript()
        if len(text := as_text(self.about.value(run))) > MAX_JUDGED:
            raise NoEvidence(
                f"the value has {len(text):,} characters, over the limit of {MAX_JUDGED:,}; "
                "give a path to a smaller part"
            )
        return text

    def examine(self, run: AgentRun) -> Finding:
        text, scored = self._text(run), self.min_score is not None
        asked = run.turns[-1].message if self.about == "answer" else ""
        verdict = ask_judge(self.judge, self.rubric, text, scored=scored, asked=asked, caller=run)
        score = 10.0 * bool(verdict.passed) if scored and verdict.score is None else verdict.score
        if score is None or (not scored and verdict.passed is not None):
            holds, seen = bool(verdict.passed), f"it said {'yes' if verdict.passed else 'no'}"
        else:
            least = USUAL_MIN_SCORE if self.min_score is None else self.min_score
            holds, seen = score >= least, f"it gave {score:g}"
        return Finding(holds, f"{seen}: {verdict.reason}" if verdict.reason else seen, score)
