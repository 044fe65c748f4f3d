"""`agentic-test calibrate`."""

import json
from pathlib import Path
from typing import Any

import click

from agentic_test.analysis import calibration
from agentic_test.cassette.options import resolve_options
from agentic_test.cli.flags import EXISTING_FILE, FILE, Amount, html_option, mode_option
from agentic_test.cli.live_calls import asking
from agentic_test.cli.output import FAILED, INTERRUPTED, echo_error, echo_report, raise_problems
from agentic_test.cli.reporting import check_targets
from agentic_test.cli.stopping import going_on_to_save, start_saving
from agentic_test.errors import InputError
from agentic_test.evals.judging.configured import configured_judge
from agentic_test.files import save_text, shown
from agentic_test.project.settings import find_project
from agentic_test.redaction.messages import redacting_with
from agentic_test.redaction.redactor import Redactor


@click.command()
@click.argument("labels", type=EXISTING_FILE, required=False)
@click.option(
    "--judge", "name", help="provider:model or module:attribute. The default is the setting."
)
@click.option("--rubric", help="The rubric for the rows that have none.")
@click.option("--min-score", type=Amount(0, 10), help="Ask for a score, and pass from this one up.")
@click.option(
    "--repeats", type=click.IntRange(1, 10), default=2, help="Times to ask; 2 by default."
)
@click.option("--concurrency", type=click.IntRange(1), default=4, help="Rows side by side.")
@click.option(
    "--min-kappa",
    type=Amount(-1, 1),
    help="Exit 1 if Cohen's kappa is lower, or there are too few rows to tell.",
)
@click.option("--cassette", type=FILE, help="Record the judge's answers here, and replay them.")
@mode_option
@click.option("--json", "json_to", type=FILE, help="Write JSON to this file.")
@html_option
def calibrate(
    labels: Path | None,
    name: str | None,
    rubric: str | None,
    min_kappa: float | None,
    cassette: Path | None,
    mode: str | None,
    json_to: Path | None,
    html: Path | None,
    **options: Any,
) -> None:
    """Measure how far a judge agrees with LABELS, a dataset with the columns text and label.

    The default is the file in which `serve` saves your labels.
    """
    project = find_project()
    labels = labels or project.root / project.settings.labels
    if not labels.exists():
        raise InputError(
            f"There are no labels in {shown(labels)}. Label some verdicts in `agentic-test serve`, "
            "or give a dataset with the columns text and label."
        )
    inputs = [labels, *filter(None, [cassette])]
    raise_problems(check_targets(project, {"--json": json_to, "--html": html}, inputs))
    if cassette and cassette.resolve() == labels.resolve():
        raise InputError("--cassette: that is the file of labels. Choose another path.")
    rows = calibration.read_labels(labels, rubric)
    with going_on_to_save(), asking(project, cassette, mode):
        settings = resolve_options({}, project)
        chosen, source, *_ = settings.resolved_mode
        if not cassette and chosen == "replay" and source != "CI":  # The guard deals with CI.
            raise InputError(f"The mode is replay (set by {source}), so give --cassette FILE.")
        with redacting_with(Redactor(settings.redact)):
            result = calibration.calibrate(configured_judge(project, name), rows, **options)
        start_saving()
        if result.not_judged:
            raise KeyboardInterrupt  # The judge's cassette must not take a part for the whole.
    if len(result.errors) == result.n:
        raise InputError(f"The judge gave no verdict at all: {result.errors[0].reason}")
    echo_report(result.blocks())
    if json_to:
        save_text(json_to, json.dumps(result.model_dump(by_alias=True), indent=1) + "\n")
    if result.not_judged:
        min_kappa = min_kappa or 0  # The page's gate then fails, and says why.
    if html:
        save_text(
            html, result.to_html(shown(labels), min_kappa, name or project.settings.judge or "")
        )
    if min_kappa is not None and (problem := result.shortfall(min_kappa)):
        echo_error(f"Gate: FAIL: {problem}.")
        raise SystemExit(INTERRUPTED if result.not_judged else FAILED)
