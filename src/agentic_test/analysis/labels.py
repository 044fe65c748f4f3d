"""The file in which `serve` keeps people's labels of a judge's verdicts. `calibrate` reads it."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from agentic_test.errors import InputError
from agentic_test.evals.results.records import Judgement
from agentic_test.files import decode_text, save_text, shown, state_folder
from agentic_test.project.settings import Project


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

    def save(self, judgement: Judgement, should_pass: bool | None) -> None:
        """Set the label of a question, in place of any earlier one. None removes it."""
        if not judgement.text.strip():
            raise InputError("The judged text is empty, so `calibrate` could not use its label.")
        row: dict[str, Any] = {"id": judgement.key, "label": "pass" if should_pass else "fail"}
        row |= {"rubric": judgement.rubric, "input": judgement.input, "text": judgement.text}
        if judgement.min_score is not None:
            row["min_score"] = judgement.min_score
        with FileLock(state_folder(self._root) / "labels.lock"):
            lines = [line for line, old in self._lines() if old.get("id") != judgement.key]
            if should_pass is not None:
                lines.append(json.dumps(row, ensure_ascii=False))
            save_text(self.path, "".join(f"{line}\n" for line in lines))
