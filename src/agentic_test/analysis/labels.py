"""The file in which `serve` keeps people's labels of a judge's verdicts. `calibrate` reads it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from agentic_test.errors import InputError
from agentic_test.evals.results.verdicts import JudgedClaims, Judgement, evidence_text
from agentic_test.files import decode_text, save_text, shown, state_folder
from agentic_test.project.settings import Project

# The column that holds what the judge of `faithful` saw with a claim.
CLAIM_COLUMN = "claim_in"


class Question(NamedTuple):
    """What a judge was asked, as the `cells` of a row, and whether it accepted the text."""

    key: str
    cells: dict[str, Any]
    accepted: bool

    @classmethod
    def of_judgement(cls, asked: Judgement) -> "Question":
        """The question of a rubric."""
        cells: dict[str, Any] = {"rubric": asked.rubric, "input": asked.input, "text": asked.text}
        if asked.min_score is not None:
            cells["min_score"] = asked.min_score
        return cls(asked.key, cells, asked.accepted)

    @classmethod
    def of_claim(cls, judged: JudgedClaims, place: int) -> "Question":
        """The question whether one sentence is supported. Raises InputError."""
        if (key := judged.keys[place]) is None:
            raise InputError("The claim or its evidence was not kept whole, so it takes no label.")
        claim, sentences = judged.sentences[place], [one.text for one in judged.sentences]
        seen = {"number": place + 1, "sentences": sentences}
        seen["evidence"] = evidence_text(judged.evidence)
        return cls(key, {"text": claim.text, CLAIM_COLUMN: seen}, claim.accepted)


class LabelFile:
    """JSON Lines, with one line for each question. Other lines are kept as they are."""

    def __init__(self, project: Project) -> None:
        self._root = project.root
        self.path: Path = project.root / project.settings.labels

    def _lines(self) -> list[tuple[str, dict[str, Any]]]:
        """Each line with its row. Raises InputError rather than lose a line that we cannot read."""
        try:
            text = decode_text(self.path.read_bytes()) if self.path.exists() else ""
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read the labels in {shown(self.path)}: {error}.") from None
        lines = []
        for number, line in enumerate(text.split("\n"), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise InputError(
                    f"{shown(self.path)}, line {number}: this is not a JSON object. Repair the "
                    "line, or name another file in the setting labels."
                )
            lines.append((line.rstrip("\r"), row))
        return lines

    def by_key(self) -> dict[str, bool]:
        """Whether each labelled text should pass, by the key of its question."""
        rows = (row for _, row in self._lines() if row.get("label") in ("pass", "fail"))
        return {str(row["id"]): row["label"] == "pass" for row in rows if "id" in row}

    def save(self, question: Question, should_pass: bool | None) -> None:
        """Set the label of a question, in place of any earlier one. None removes it."""
        if not question.cells["text"].strip():
            raise InputError("The judged text is empty, so `calibrate` could not use its label.")
        row = {"id": question.key, "label": "pass" if should_pass else "fail"} | question.cells
        with FileLock(state_folder(self._root) / "labels.lock"):
            lines = [line for line, old in self._lines() if old.get("id") != question.key]
            if should_pass is not None:
                lines.append(json.dumps(row, ensure_ascii=False))
            save_text(self.path, "".join(f"{line}\n" for line in lines))
