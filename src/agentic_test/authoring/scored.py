"""What `score` keeps beside a run, so that `generate` can turn its failures into cases."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from agentic_test.dialects.json_access import Json
from agentic_test.errors import InputError
from agentic_test.evals.files.source import Source
from agentic_test.evals.results.record import Record
from agentic_test.evals.results.records import CaseResult
from agentic_test.evals.results.verdicts import checks_pass
from agentic_test.files import save_text, shown
from agentic_test.redaction.redactor import Redactor
from agentic_test.reports.journal import read_run
from agentic_test.reports.store import Store
from agentic_test.text import first_few
from agentic_test.trace.importers.loading import MAX_FILE_SIZE

_FILE = "scored.json"


class _Inputs(Record):
    """What a run scored. `files` has the digest of each, under the name that its cases have."""

    files: dict[str, str]
    checks_file: str
    # The keys `expect` and `threshold` of a test, or None if they hold a secret.
    checks: dict[str, Any] | None


class Scored(NamedTuple):
    """The result of each conversation of a file, in the file's order."""

    run: str
    cases: Sequence[CaseResult]
    inputs: _Inputs

    def checks(self) -> Json:
        """The keys that give a test the same checks. Raises InputError."""
        if self.inputs.checks is None:
            raise InputError(
                f"{self.inputs.checks_file} holds a secret, which must not be copied into a case. "
                "Look for it with a pattern or a python check, and score again."
            )
        return self.inputs.checks


def digest_of(path: Path) -> str:
    """A value that changes when the file does.

    A pipe has none, as it can be read only once. Nor has a file that is too large to be scored.
    """
    if not path.is_file() or path.stat().st_size > MAX_FILE_SIZE:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def save_inputs(folder: Path, files: dict[str, str], checks: Path, redactor: Redactor) -> None:
    """Keep the digests of the files and the checks, as they are written, in a run's folder."""
    written = Source.read(checks).value
    if "expect" not in written:
        written = {"expect": written}
    safe = written if redactor.data(written) == written else None
    inputs = _Inputs(files=files, checks_file=shown(checks), checks=safe)
    save_text(folder / _FILE, inputs.model_dump_json(by_alias=True))


def has_failed(case: CaseResult) -> bool:
    """Whether a conversation fails even if each check that could not decide were to pass."""
    for attempt in case.attempts:
        at_best = [
            check.model_copy(update={"passed": True, "value": None, "undecided": None})
            if check.undecided
            else check
            for check in attempt.checks
        ]
        if not checks_pass(at_best, attempt.threshold):
            return True
    return False


def _inputs_of(folder: Path) -> _Inputs | None:
    try:
        return _Inputs.model_validate_json((folder / _FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def find_scored(store: Store, source: Path, run: str | None) -> Scored | str:
    """The results of a file in a run, or in the last run that has them. Or else why not."""
    folders = [store.find(run)] if run else [store.folder / id for id in reversed(store.ids())]
    digest, why = digest_of(source), ""
    for folder in folders:
        if not (inputs := _inputs_of(folder)):
            continue
        for name in (name for name, known in inputs.files.items() if known == digest != ""):
            cases = [case for case in read_run(folder).cases if case.file == name]
            return Scored(folder.name, cases, inputs)
        if shown(source) in inputs.files:
            why = f"{shown(source)} has changed since the run {folder.name} scored it."
            break
        others = first_few(list(inputs.files), 3)
        why = why or f"The run {folder.name} scored {others}, and not {shown(source)}."
    if run and not why:
        return f"{run} is not a finished run of `score` that is saved in this project."
    return why or f"No saved run has scored {shown(source)}."
