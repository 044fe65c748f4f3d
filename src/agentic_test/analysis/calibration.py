"""Measure how far a judge agrees with labels."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError, computed_field

from agentic_test.analysis.labels import CLAIM_COLUMN
from agentic_test.errors import InputError, ModelError
from agentic_test.evals.checks.evidence import as_text
from agentic_test.evals.datasets.rows import (
    Row,
    columns_of,
    find_column,
    is_blank,
    read_rows,
    row_error,
)
from agentic_test.evals.executor import Executor
from agentic_test.evals.judging.judge import Judge, JudgeFunction, ask_judge, support_of
from agentic_test.evals.results import statistics
from agentic_test.evals.results.record import Record
from agentic_test.files import shown
from agentic_test.pages.document import Block, Detail
from agentic_test.pages.rendering import MAX_EAGER, render
from agentic_test.redaction.messages import redact_message
from agentic_test.text import counted, figure

_COLUMNS = ("text", "label", "input", "rubric", "min_score")
_LABELS = dict.fromkeys(("pass", "passed", "true", "yes", "y", "1", "1.0"), True)
_LABELS |= dict.fromkeys(("fail", "failed", "false", "no", "n", "0", "0.0"), False)
_CLAIM_RUBRIC = "faithful: the evidence supports the claim."
_SUPPORT = {True: "it is supported", False: "it is unsupported", None: "it makes no claim"}
_LISTED = 20
_DRAWS = 4000
# There are too few rows if kappa's interval reaches further than this from kappa.
_MAX_MARGIN = 0.3


class ClaimIn(NamedTuple):
    """What the judge of `faithful` sees with a claim, which is the sentence with this number."""

    number: int
    sentences: tuple[str, ...]
    evidence: str


class Labelled(NamedTuple):
    """A text, the message that it answers, and whether it meets the rubric or is supported."""

    row: int
    text: str
    label: bool
    input: str
    rubric: str
    min_score: float | None = None
    claim_in: ClaimIn | None = None


class JudgedRow(Record):
    """A row with the judge's `verdict`, which is None if it gave none."""

    row: int
    text: str
    label: bool
    verdict: bool | None
    reason: str
    rubric: str = ""
    input: str = ""


class Calibration(Record):
    """How a judge's first answers agree with the labels. No verdict is a fail, as in a check.

    `kappa` is None if the labels and the verdicts are all the same. `repeat_disagreement` is the
    share of rows whose repeats did not all agree.
    """

    n: int
    # The rows that only repeat another, and so count in no figure.
    duplicates: int = 0
    # The rows that had no answer yet when a signal stopped the command. They count in no figure.
    not_judged: int = 0
    accuracy: float
    interval: tuple[float, float]
    kappa: float | None
    kappa_interval: tuple[float, float] | None = None
    false_pass: int
    false_fail: int
    repeats: int
    repeat_disagreement: float | None
    wrong: list[JudgedRow]
    errors: list[JudgedRow]
    rows: list[JudgedRow] = Field(exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def too_few_rows(self) -> bool:
        """Whether kappa is undefined, or its interval is too wide to tell how good the judge is."""
        if self.kappa is None or self.kappa_interval is None:
            return True
        return any(abs(end - self.kappa) > _MAX_MARGIN for end in self.kappa_interval)

    @property
    def kappa_range(self) -> str:
        """Kappa's interval as text, or nothing."""
        if self.kappa_interval is None:
            return ""
        low, high = self.kappa_interval
        return f"95% interval {figure(low)} to {figure(high)}"

    @property
    def advice(self) -> str:
        """What to do if there are too few rows."""
        passes = sum(row.label for row in self.rows)
        return (
            f"There are too few rows to tell how good the judge is: {passes} labelled pass and "
            f"{self.n - passes} labelled fail. Label more, above all of the rarer kind."
        )

    def shortfall(self, min_kappa: float) -> str | None:
        """Why the judge does not meet this least kappa, or None if it does."""
        if self.not_judged:
            return f"it was interrupted with {counted(self.not_judged, 'row')} left to judge"
        if self.errors:
            return f"the judge gave no verdict for {counted(len(self.errors), 'row')}"
        if self.kappa is None or self.kappa_interval is None:
            return "kappa needs both rows that pass and rows that fail"
        if self.kappa < min_kappa:
            return f"kappa {self.kappa:.3f} < required {min_kappa:g}"
        if self.too_few_rows and self.kappa_interval[0] < min_kappa:
            return (
                f"there are too few rows to tell whether kappa reaches {min_kappa:g} "
                f"({self.kappa_range}). Label more rows"
            )
        return None

    def to_html(self, file: str, min_kappa: float | None, judge: str) -> str:
        """The report as a page. `file` names the labels."""
        rows = sorted(self.rows, key=lambda row: row.verdict == row.label)
        return render(
            "calibration.html",
            result=self,
            file=file,
            judge=judge,
            min_kappa=min_kappa,
            rows=rows,
            counts=Counter((row.label, bool(row.verdict)) for row in rows),
            lazy=len(rows) > MAX_EAGER,
        )

    def blocks(self) -> Iterator[Block]:
        """The report as text."""
        low, high = self.interval
        yield f"Rows: {self.n}"
        if self.not_judged:
            yield f"Interrupted: {counted(self.not_judged, 'more row')} not judged"
        if self.duplicates:
            yield f"Left out: {counted(self.duplicates, 'duplicate row')}"
        yield f"Accuracy: {figure(self.accuracy)} (95% interval {figure(low)} to {figure(high)})"
        kappa = f"Cohen's kappa: {figure(self.kappa)}"
        if self.kappa_range:
            kappa += f" ({self.kappa_range})"
        yield kappa
        if self.too_few_rows:
            yield self.advice
        yield f"False passes: {self.false_pass}"
        yield f"False fails: {self.false_fail}"
        if self.repeat_disagreement is not None:
            share = figure(self.repeat_disagreement, ".0%")
            yield f"Rows whose {self.repeats} repeats disagree: {share}"
        misjudged = [row for row in self.wrong if row.verdict is not None]
        for title, rows in (("Wrong", misjudged), ("No verdict, counted as a fail", self.errors)):
            if rows:
                yield from ("", f"{title}: {counted(len(rows), 'row')}")
            for row in rows[:_LISTED]:
                label = "pass" if row.label else "fail"
                yield f"  row {row.row}, labelled {label}: {row.text[:100]!r}"
                yield Detail(row.reason)
            if others := rows[_LISTED:]:
                yield f"  --json lists the other {len(others)}."


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))


def _claim_in(path: Path, row: Row, cell: Any, text: str) -> ClaimIn:
    with suppress(ValidationError):
        number, sentences, _ = found = TypeAdapter(ClaimIn).validate_python(cell)
        if 0 < number <= len(sentences) and sentences[number - 1] == text:
            return found
    raise row_error(
        path,
        row.number,
        f'its {CLAIM_COLUMN} needs the "evidence", the "sentences" of the reply, and the "number" '
        "of the one that is its text. Delete the row, and label the claim again.",
    )


def _labelled(path: Path, row: Row, columns: dict[str, str | None], rubric: str | None) -> Labelled:
    cells = {role: row.cells.get(column or "") for role, column in columns.items()}
    text, label, asked, own, least = (
        "" if is_blank(cells[c]) else as_text(cells[c]) for c in _COLUMNS
    )
    if label.lower() not in _LABELS:
        raise row_error(path, row.number, f'the label "{label[:40]}" is neither pass nor fail.')
    if not text:
        raise row_error(path, row.number, "its text is empty. Fill it in, or delete the row.")
    if not is_blank(cell := row.cells.get(CLAIM_COLUMN)):
        claim_in = _claim_in(path, row, cell, text)
        return Labelled(row.number, text, _LABELS[label.lower()], "", _CLAIM_RUBRIC, None, claim_in)
    if not (question := own or rubric):
        raise row_error(
            path, row.number, 'it has no rubric. Pass --rubric, or add a column "rubric".'
        )
    if least and not (re.fullmatch(r"\d+([.,]\d+)?", least) and _number(least) <= 10):
        raise row_error(path, row.number, "its min_score must be a number from 0 to 10.")
    min_score = _number(least) if least else None
    return Labelled(row.number, text, _LABELS[label.lower()], asked, question, min_score)


def read_labels(path: Path, rubric: str | None) -> list[Labelled]:
    """The labelled rows of a dataset. `rubric` is for those that have none. Raises InputError."""
    rows = read_rows(path, _COLUMNS)
    names = columns_of(rows)
    columns = {role: find_column(path, role, [role], names) for role in _COLUMNS}
    if missing := [role for role in ("text", "label") if columns[role] is None]:
        raise InputError(
            f'{shown(path)} needs a column "{missing[0]}". The columns are: {", ".join(names)}.'
        )
    return [_labelled(path, row, columns, rubric) for row in rows]


def _table(labels: Sequence[bool], verdicts: Sequence[bool]) -> list[int]:
    """How many true passes, false fails, false passes and true fails there are."""
    counts = Counter(zip(labels, verdicts, strict=True))
    return [counts[label, verdict] for label in (True, False) for verdict in (True, False)]


def _kappa_of(a: float, b: float, c: float, d: float) -> float | None:
    """The kappa of the four cells of a `_table`."""
    if possible := (a + b) * (b + d) + (a + c) * (c + d):
        return 2 * (a * d - b * c) / possible
    return None


def kappa(labels: Sequence[bool], verdicts: Sequence[bool]) -> float | None:
    """Cohen's kappa: the agreement beyond chance, as a share of the most that is possible."""
    return _kappa_of(*_table(labels, verdicts))


def kappa_interval(labels: Sequence[bool], verdicts: Sequence[bool]) -> tuple[float, float] | None:
    """Kappa's 95% Jeffreys interval, from seeded draws of the table's four shares.

    The usual standard error, and the bootstrap, claim certainty when a few rows all agree.
    """
    table = _table(labels, verdicts)
    if (seen := _kappa_of(*table)) is None:
        return None
    draw = random.Random(0).gammavariate
    drawn = sorted(_kappa_of(*(draw(n + 0.5, 1) for n in table)) or 0 for _ in range(_DRAWS))
    # Tails of 2.5% would miss the true kappa too often in small samples.
    tail = _DRAWS // 60
    return min(drawn[tail - 1], seen), max(drawn[-tail], seen)


def _judged(judge: Judge | JudgeFunction, row: Labelled, min_score: float | None) -> JudgedRow:
    if row.min_score is not None:
        min_score = row.min_score
    holds: bool | None
    try:
        holds, reason, _ = ask_judge(judge, row.rubric, row.text, min_score, row.input)
    except ModelError as error:
        holds, reason = None, f"the judge failed: {error}"
    return _with_verdict(row, holds, reason)


def _judged_claims(judge: Judge | JudgeFunction, rows: list[Labelled]) -> list[JudgedRow]:
    """Ask about the claims of one reply together, as `faithful` does."""
    claims = [row.claim_in for row in rows if row.claim_in]
    try:
        support = support_of(judge, claims[0].sentences, claims[0].evidence, Executor())
    except ModelError as error:
        return [_with_verdict(row, None, f"the judge failed: {error}") for row in rows]
    verdicts = zip(rows, (support[claim.number - 1] for claim in claims), strict=True)
    return [_with_verdict(row, holds is not False, _SUPPORT[holds]) for row, holds in verdicts]


def _with_verdict(row: Labelled, holds: bool | None, reason: str) -> JudgedRow:
    return JudgedRow(
        row=row.row,
        text=redact_message(row.text),
        label=row.label,
        verdict=holds,
        reason=redact_message(reason),
        rubric=redact_message(row.rubric),
        input=redact_message(row.input),
    )


def _distinct(rows: Sequence[Labelled]) -> list[Labelled]:
    """The first of the rows that differ only in white space. A copy is no further evidence."""
    first: dict[object, Labelled] = {}
    for row in rows:
        texts = (" ".join(text.split()) for text in (row.text, row.input, row.rubric))
        first.setdefault((*texts, row.label, row.min_score, row.claim_in), row)
    return list(first.values())


def calibrate(
    judge: Judge | JudgeFunction,
    rows: Sequence[Labelled],
    *,
    repeats: int,
    min_score: float | None,
    concurrency: int,
) -> Calibration:
    """Ask the judge about each distinct row, as its check would, `repeats` times."""
    # Equal questions stay in one thread, so that replay gives each row its own answers.
    equal: dict[object, list[Labelled]] = {}
    for row in _distinct(rows):
        question = row.claim_in[1:] if row.claim_in else (row.text, row.input, row.rubric)
        equal.setdefault(question, []).append(row)

    def judge_all(group: list[Labelled]) -> list[list[JudgedRow]]:
        if group[0].claim_in:
            rounds = [_judged_claims(judge, group) for _ in range(repeats)]
            return list(map(list, zip(*rounds, strict=True)))
        return [[_judged(judge, row, min_score) for _ in range(repeats)] for row in group]

    pool = ThreadPoolExecutor(concurrency)
    jobs: list[Future[list[list[JudgedRow]]]] = []
    try:
        jobs += (pool.submit(copy_context().run, judge_all, group) for group in equal.values())
        answers = [one for job in jobs for one in job.result()]
    except KeyboardInterrupt:
        done = (job for job in jobs if job.done() and not job.exception())
        if not (answers := [one for job in done for one in job.result()]):
            raise
    finally:
        pool.shutdown(cancel_futures=True)
    first = sorted((one[0] for one in answers), key=lambda row: row.row)
    wrong = [row for row in first if bool(row.verdict) != row.label]
    unsteady = sum(len({row.verdict for row in one}) > 1 for one in answers)
    labels, verdicts = [row.label for row in first], [bool(row.verdict) for row in first]
    distinct = sum(map(len, equal.values()))
    return Calibration(
        n=len(first),
        duplicates=len(rows) - distinct,
        not_judged=distinct - len(first),
        accuracy=1 - len(wrong) / len(first),
        interval=statistics.wilson(len(first) - len(wrong), len(first)),
        kappa=kappa(labels, verdicts),
        kappa_interval=kappa_interval(labels, verdicts),
        false_pass=sum(not row.label for row in wrong),
        false_fail=sum(row.label for row in wrong),
        repeats=repeats,
        repeat_disagreement=unsteady / len(first) if repeats > 1 else None,
        wrong=wrong,
        rows=first,
        errors=[row for row in first if row.verdict is None],
    )
