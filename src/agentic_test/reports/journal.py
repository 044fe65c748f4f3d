"""The journal of one saved run. docs/formats.md describes it.

A run is a journal of JSON lines, with one line for each finished attempt. The running process holds
a lock. So a journal with no last line and no lock belongs to a run that was killed.
"""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from agentic_test.errors import InputError
from agentic_test.evals.results import images
from agentic_test.evals.results.records import CaseResult, Trial
from agentic_test.files import save_text, shown, writing_to
from agentic_test.reports.run_report import RunReport

VERSION = 1
JOURNAL = "run.jsonl"
MAX_SIZE = 2**30


def _without_conversation(attempt: Trial) -> Trial:
    checks = [check.without_text() for check in attempt.checks]
    return attempt.model_copy(
        update={"history": [], "turns": [], "system_prompts": [], "checks": checks}
        | {"differences": []}
        | dict.fromkeys(("error", "cause", "exception", "traceback"))
    )


class Journal:
    """Writes a run to its folder while it goes on."""

    def __init__(self, folder: Path, run: RunReport, *, conversations: bool) -> None:
        self.folder, self._run, self._conversations = folder, run, conversations
        self._numbers = {id(case): number for number, case in enumerate(run.cases)}
        self._prompt_numbers: dict[str, int] = {}
        self._images = images.Images()
        later: Any = {"cases": {"__all__": {"attempts", "reason"}}, "images": True}
        head = run.model_dump(by_alias=True, exclude=later)
        save_text(folder / JOURNAL, json.dumps({"version": VERSION, "run": head}) + "\n")

    def _append(self, entry: dict[str, Any]) -> None:
        path = self.folder / JOURNAL
        with writing_to(path), path.open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def add(self, case: CaseResult, attempt: Trial) -> None:
        """Save one finished attempt."""
        kept = attempt if self._conversations else _without_conversation(attempt)
        stored = kept.model_dump(by_alias=True, exclude={"system_prompts"})
        entry = {"case": self._numbers[id(case)], "trial": stored}
        if kept.system_prompts:
            entry["prompts"] = list(map(self._text_or_number, kept.system_prompts))
        if new := self._images.add(kept):
            entry["images"] = images.stored(new)
        self._append(entry)

    def _text_or_number(self, prompt: str) -> str | int:
        """Most attempts share a system prompt. It is written once, and then by its number."""
        if prompt in self._prompt_numbers:
            return self._prompt_numbers[prompt]
        self._prompt_numbers[prompt] = len(self._prompt_numbers)
        return prompt

    def end(self) -> None:
        """Mark the run as ended."""
        late = {"interrupted", "stopped", "duration_ms", "spent", "comparison"}
        late |= {"objections", "objection_kinds", "known_failures"}
        self._append({"end": self._run.model_dump(by_alias=True, include=late)})


def is_running(folder: Path) -> bool:
    """Whether a process is still writing the run in this folder."""
    if not (folder / "lock").exists():
        return False
    try:
        with FileLock(folder / "lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return False


def _checked(entry: Any, path: Path) -> Any:
    version = entry.get("version") if isinstance(entry, dict) else None
    if version != VERSION:
        cause = "this is not a saved run"
        if isinstance(version, int) and version > VERSION:
            cause = f"its format version {version} is newer. Upgrade agentic-test"
        raise InputError(f"{shown(path)}:1: {cause}.")
    return entry


def _attempt_in(entry: dict[str, Any], earlier_prompts: list[str]) -> Trial:
    own = []
    for prompt in entry.get("prompts", ()):
        if isinstance(prompt, str):
            earlier_prompts.append(prompt)
            own.append(prompt)
        else:
            own.append(earlier_prompts[prompt])
    return Trial.model_validate(entry["trial"] | {"systemPrompts": own})


def read_run(path: Path) -> RunReport:
    """Read a run from its folder, its journal or a JSON report. Raises InputError."""
    if path.is_dir():
        path /= JOURNAL
    running, line = is_running(path.parent), 1  # Ask first: it may end while we read.
    try:
        if path.stat().st_size > MAX_SIZE:
            raise InputError(f"{shown(path)}:1: it is over the limit of {MAX_SIZE // 2**20} MB.")
        data = path.read_bytes()
        if path.suffix != ".jsonl":
            return RunReport.model_validate(_checked(json.loads(data), path))
        head, *entries = data.split(b"\n")[:-1]  # A last line with no line end is half written.
        top = _checked(json.loads(head), path)["run"]
        top |= {"interrupted": not running, "running": running}
        attempts: list[tuple[int, Trial]] = []
        prompts: list[str] = []
        stored_images: dict[str, str] = {}
        for line, entry in enumerate(map(bytes.decode, entries), 2):  # noqa: B007
            if "end" in (value := json.loads(entry)):
                top |= value["end"] | {"running": False}
            else:
                attempts.append((value["case"], _attempt_in(value, prompts)))
                stored_images |= value.get("images", {})
        run = RunReport.model_validate(top)
        for number, attempt in sorted(attempts, key=lambda pair: pair[1].attempt):
            run.cases[number].attempts.append(attempt)
        images.restore(run.trials, stored_images)
        return run
    except OSError as error:
        raise InputError(f"Cannot read the run {shown(path)}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        line = max(line, getattr(error, "lineno", 1))
        raise InputError(
            f"{shown(path)}:{line}: this run is damaged or incomplete. Run the evals again."
        ) from None
