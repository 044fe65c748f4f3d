"""The labels that a person gives to a judge's verdicts on a run's page."""

from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from agentic_test.analysis.labels import LabelFile, Question
from agentic_test.errors import InputError
from agentic_test.evals.results.records import Trial
from agentic_test.files import shown
from agentic_test.project.settings import Project
from agentic_test.reports.run_report import RunReport
from agentic_test.reports.store import attempt_in


class Label(BaseModel):
    """A person's opinion of one verdict in one check of one attempt. None withdraws it.

    `place` counts the check's judgements or, with a `sentence`, its lists of claims.
    """

    model_config = ConfigDict(extra="forbid", strict=True)

    thread: str
    check: int = Field(ge=0)
    place: int = Field(default=0, ge=0)
    sentence: int | None = Field(default=None, ge=0)
    agree: bool | None


def label_values(project: Project) -> dict[str, object]:
    """The labels given so far, their file and any problem with it, for navigation.html."""
    file, labels, problem = LabelFile(project), {}, ""
    try:
        labels = file.by_key()
    except InputError as error:
        problem = str(error)
    return {"labels": labels, "labels_file": shown(file.path), "problem": problem}


def _question(attempt: Trial, label: Label) -> Question | None:
    try:
        check = attempt.verdicts[label.check]
        if label.sentence is None:
            return Question.of_judgement(check.judgements[label.place])
        return Question.of_claim(check.claims[label.place], label.sentence)
    except IndexError:
        return None


def save_label(project: Project, run: RunReport, label: Label) -> dict[str, bool | None]:
    """Save a label. Returns whether the text should pass, by the key of its question."""
    found = attempt_in(run, label.thread)
    if not (found and (question := _question(found[1], label))):
        raise HTTPException(404, "This run has no such verdict of a judge.")
    should_pass = None if label.agree is None else question.accepted == label.agree
    LabelFile(project).save(question, should_pass)
    return {question.key: should_pass}
