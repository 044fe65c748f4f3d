"""Replace recordings that depend on each other together, or not at all.

The requests of a test hold the answers that its fixtures got. So once such a *base* has a new
answer, its file and the files of all that rests on it are saved as drafts. At the end of the run,
`commit` moves the drafts into place if every dependent was recorded whole.

All facts are kept in files, so that xdist workers share them and a killed run has changed nothing.
"""

import json
import os
import shutil
import signal
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from agentic_test.files import (
    STATE_FOLDER,
    Stamp,
    digest_of,
    lock_for,
    save_bytes,
    save_text,
    shown,
    stamp_of,
    state_folder,
)
from agentic_test.project.run import current_run
from agentic_test.text import counted

# After this time, what a run left in the state folder is no longer used.
KEPT_FOR_SECONDS = 7 * 24 * 3600
ADVICE = (
    "The recording of set-up and those that rest on it are replaced together, so the old ones "
    "stay. The answers that this run paid for are kept for the next. Delete the recordings that "
    "you no longer need, or that of the set-up to replace it anyway. Record the others in one run:"
)
# Each worker of xdist runs the set-up, and only one can record it.
WITHOUT_XDIST = "-n0"
_TRANSACTIONS = "transactions"
# Once it is written, the commit is certain. It lists the files to replace.
_DECISION = "commit"

# "cut short" means by an outage or a signal, and "failed" for any other reason.
Ending = Literal["whole", "cut short", "failed"]


class Dependents(NamedTuple):
    """What must be recorded again before a base may be replaced."""

    # The tests or attempts that have a recording now.
    names: Sequence[str]
    # The test modules that the run has not looked into, and that may have more of them.
    left_out: Sequence[str] = ()


class Use(NamedTuple):
    """How far a test or a fixture got with one file. `staged` holds the answers it paid for."""

    target: str
    name: str
    rests_on: list[str]
    staged: str
    ending: Ending
    # True if the file holds a whole recording, and so has something to lose.
    is_precious: bool
    used_staged: bool = False


class Transaction:
    """The drafts of one run. Its processes all give the same `id`."""

    def __init__(self, root: Path, id: str = "") -> None:
        self._root, self.id = root, id or f"{time.time_ns()}-{os.urandom(4).hex()}"
        self._started = int(self.id.partition("-")[0])
        self._folder = root / STATE_FOLDER / _TRANSACTIONS / self.id
        # For each base: its file as it was when this process used its answers.
        self._bases: dict[Path, Stamp] = {}
        if not id:
            self._recover()

    def _file(self, suffix: str, *names: object) -> Path:
        return self._folder / f"{digest_of(*names)}.{suffix}"

    def draft_of(self, target: Path) -> Path:
        """Where the new version of a file waits."""
        return self._file("draft", target)

    def holds(self, target: Path, rests_on: Sequence[Path]) -> bool:
        """Whether a file must be saved as a draft."""
        if not self._folder.exists():
            return False
        renewed = (self._file("base", path).exists() for path in (target, *rests_on))
        return any(renewed) or self.draft_of(target).exists()

    def has_saved(self, target: Path) -> bool:
        """Whether a file has a draft, or was written since the run began."""
        stamp = stamp_of(target)
        is_recent = stamp is not None and self._started < stamp[1] <= time.time_ns()
        return is_recent or self.draft_of(target).exists()

    def note_recorded(self, target: Path) -> None:
        """Tell the other workers that this run has recorded into a named file."""
        state_folder(self._root)
        save_text(self._file("recorded", target), "")

    def has_recorded(self, target: Path) -> bool:
        """Whether a worker has noted that. A file that a test has copied is new too."""
        return self._file("recorded", target).exists()

    def renew(self, base: Path, dependents: Dependents) -> None:
        """Note that a base has got a new answer."""
        state_folder(self._root)
        save_text(self._file("base", base), json.dumps([str(base), dependents]))

    def note_use(self, use: Use) -> None:
        """Note how far a test or a fixture has got."""
        save_text(self._file("use", use.target, use.name), json.dumps(use))

    def note_base(self, base: Path) -> None:
        """Note that what follows in this process rests on a file as it is now."""
        self._bases[base] = stamp_of(base)

    def changed_by_another(self, bases: Sequence[Path]) -> Path | None:
        """One of these bases that another run has replaced since this process used it."""
        known = (base for base in bases if base in self._bases)
        return next((base for base in known if stamp_of(base) != self._bases[base]), None)

    def _read(self, suffix: str) -> list[Any]:
        return [json.loads(path.read_bytes()) for path in sorted(self._folder.glob(f"*.{suffix}"))]

    def commit(self, passed: Collection[str] = ()) -> list[str]:
        """Move the drafts into place. Returns a line for each base that keeps its old file.

        The tests that have `passed` need no draft: they may turn out to use no base.
        """
        if not self._folder.exists():
            return []
        bases = {base: Dependents(*dependents) for base, dependents in self._read("base")}
        uses = [Use(*fields) for fields in self._read("use")]
        obstacles = {base: _obstacle(base, bases[base], uses, passed) for base in bases}
        kept = _with_all_that_they_touch({base for base in bases if obstacles[base]}, bases, uses)
        current_run().not_saved.update(kept)
        for base in kept & bases.keys():
            _forget_doubtful_answers(base, uses)
        moves = [[use.target, use.staged] for use in uses if use.target not in kept]
        with _signals_deferred():
            save_text(self._folder / _DECISION, json.dumps(moves))
            self._carry_out()
        return [
            f"{shown(Path(base))} has new answers that were not saved, because {obstacle}."
            for base, obstacle in obstacles.items()
            if obstacle
        ]

    def _carry_out(self) -> None:
        with lock_for(self._root, digits=2):
            if not (decision := self._folder / _DECISION).exists():
                return  # Another process has done it.
            for target, staged in json.loads(decision.read_bytes()):
                if (draft := self.draft_of(Path(target))).exists():
                    save_bytes(Path(target), draft.read_bytes())
                    draft.unlink()
                Path(staged).unlink(missing_ok=True)
            shutil.rmtree(self._folder)

    def _recover(self) -> None:
        """Finish any commit in which a run was killed, and clear away the drafts of old runs."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for folder in self._folder.parent.iterdir():
                if (folder / _DECISION).exists():
                    Transaction(self._root, folder.name)._carry_out()  # noqa: SLF001
                elif time.time() - folder.stat().st_mtime > KEPT_FOR_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)


def _obstacle(base: str, dependents: Dependents, uses: list[Use], passed: Collection[str]) -> str:
    """Why a base may not be replaced, or an empty text."""
    group = [use for use in uses if base == use.target or base in use.rests_on]
    broken = (use for use in group if use.is_precious and use.ending != "whole")
    names = [use.name or shown(Path(use.target)) for use in broken]
    names += sorted(set(dependents.names) - {use.name for use in group} - set(passed))
    if len(names) > 1:
        return (
            f"{names[0]} and {counted(len(names) - 1, 'other')} were not recorded again with them"
        )
    if names:
        return f"{names[0]} was not recorded again with them"
    if dependents.left_out:
        return f"the run left out {dependents.left_out[0]}, whose tests may rest on the old ones"
    return ""


def _with_all_that_they_touch(kept: set[str], bases: dict[str, Any], uses: list[Use]) -> set[str]:
    """These files, what rests on them, the other new bases of that, and so on."""
    groups = [{use.target} | (bases.keys() & use.rests_on) for use in uses]
    while touched := [group for group in groups if not (kept.isdisjoint(group) or group <= kept)]:
        kept = kept.union(*touched)
    return kept


def _forget_doubtful_answers(base: str, uses: list[Use]) -> None:
    """If tests have failed twice on the same answers of a base, the next run asks for new ones."""
    if any(base in use.rests_on and use.ending == "failed" for use in uses):
        for use in uses:
            if use.target == base and use.used_staged:
                Path(use.staged).unlink(missing_ok=True)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):  # On Windows, the next run finishes the commit.
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Dependencies(NamedTuple):
    """A cassette's place in a transaction. `name` is that of its test or attempt."""

    transaction: Transaction
    rests_on: Sequence[Path] = ()
    name: str = ""
    # For a base: it gives the dependents, or None once new answers no longer matter to them.
    dependents: Callable[[], Dependents | None] | None = None
