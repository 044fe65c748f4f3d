"""How the commits of saved runs descend from each other. Git is asked once, for all of them."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from agentic_test.reports.store import Summary

# Commits further back than this count as unknown.
_MOST_COMMITS = 20_000
_GIT_SECONDS = 10
_COMMIT = re.compile(r"([0-9a-f]{4,64})(?:-dirty)?")


def hash_of(run: Summary) -> str | None:
    """The hash of a run's commit, which is safe to put in a command."""
    found = _COMMIT.fullmatch(run.commit or "")
    return found[1] if found else None


def is_dirty(run: Summary) -> bool:
    """Whether it ran with uncommitted changes."""
    return (run.commit or "").endswith("-dirty")


def _ask_git(root: Path, arguments: str, lines: Iterable[str] = ()) -> list[list[str]]:
    """The words of each line that git prints. There are none outside a repository."""
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            ["git", "-C", str(root), *arguments.split()],
            input="".join(f"{line}\n" for line in lines).encode(),
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
        return [line.split(" ") for line in done.stdout.decode(errors="replace").splitlines()]
    return []


class Ancestry:
    """What git knows of the commits of these runs, which are newest first."""

    def __init__(self, root: Path, runs: Sequence[Summary]) -> None:
        self._runs = runs
        # The full hash by a run's id, and the parents of each commit, with children first.
        self._commits: dict[str, str] = {}
        self._parents: dict[str, list[str]] = {}
        self._tips: dict[str | None, list[str]] = defaultdict(list)
        self._places: dict[str | None, dict[str, int]] = {}
        self._ranges: dict[tuple[str, str], set[str]] = {}
        self._read(root)
        self._ages = {commit: age for age, commit in enumerate(self._parents)}

    def _read(self, root: Path) -> None:
        hashes = {run.id: short for run in self._runs if (short := hash_of(run))}
        asked = list(set(hashes.values()))
        if len(asked) < 2:
            return
        answers = _ask_git(root, "cat-file --batch-check", asked)
        full = {s: words[0] for s, words in zip(asked, answers, strict=False) if "commit" in words}
        if not full:
            return
        branches, starts = {run.branch for run in self._runs}, set(full.values())
        for commit, name in _ask_git(root, "for-each-ref --format=%(objectname)%20%(refname)"):
            found = re.fullmatch("refs/(?:heads|remotes/[^/]+)/(.+)", name)
            if found and found[1] in branches:
                self._tips[found[1]].append(commit)
                starts.add(commit)
        listing = f"rev-list --parents --date-order --max-count={_MOST_COMMITS} --stdin"
        self._parents = {words[0]: words[1:] for words in _ask_git(root, listing, starts)}
        self._commits = {id: full[s] for id, s in hashes.items() if full.get(s) in self._parents}

    def _reach(self, starts: Iterable[str], seen: set[str]) -> set[str]:
        """These commits and their ancestors, except those in `seen`, to which it adds them."""
        reached, waiting = set(), list(starts)
        while waiting:
            if (commit := waiting.pop()) not in seen:
                seen.add(commit)
                reached.add(commit)
                waiting += self._parents.get(commit, ())
        return reached

    def places(self, branch: str | None) -> dict[str, int]:
        """The place of each run of a branch by its id, counted from the branch's newest state.

        Runs go by their time, but each comes before any run of a commit that descends from its own.
        """
        if branch not in self._places:
            ids = [run.id for run in self._runs if run.branch == branch]
            # A commit that a reset has dropped from the branch is not its newest state.
            kept = self._reach(self._tips[branch], set()) or self._parents
            overtaken: dict[str, str] = {}
            seen: set[str] = set()
            keys = {}
            for id in reversed(ids):
                commit = self._commits.get(id, "")
                keys[id] = overtaken.get(commit, id), -self._ages.get(commit, 0), id
                if commit in kept:
                    overtaken |= dict.fromkeys(self._reach(self._parents[commit], seen), id)
            ids.sort(key=keys.__getitem__, reverse=True)
            self._places[branch] = {id: place for place, id in enumerate(ids)}
        return self._places[branch]

    def _range(self, old: str, new: str) -> set[str]:
        """The commits that `git log old..new` lists."""
        if (old, new) not in self._ranges:
            self._ranges[old, new] = self._reach([new], self._reach([old], set()))
        return self._ranges[old, new]

    def descends(self, new: str, old: str) -> bool | None:
        """Whether the commit of the run `new` is that of `old`, or after it. None if unknown."""
        if new not in self._commits or old not in self._commits:
            return None
        return not self._range(self._commits[new], self._commits[old])

    def lies_between(self, id: str, old: str, new: str) -> bool:
        """Whether the commit of a run lies after that of `old` and before that of `new`."""
        own, start, end = map(self._commits.get, (id, old, new))
        if not (start and end) or own == end:
            return False
        return own in self._range(start, end) and bool(self.descends(id, old))
