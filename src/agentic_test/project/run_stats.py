"""Collect what cassettes did during a run, for the summary of pytest or of the command."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentic_test.files import shown
from agentic_test.text import counted, word_edits

_VALUE_LINES = ("  recorded: ", "  actual:   ")
_EDITS_SHOWN = 3
_COPIES_SHOWN = 10
RERUN_TOOLS = "--rerun-tools"
# The cause of a miss that only that flag can cure.
MIXED_EFFECTS = "a tool would run for real after a replayed one"
STALE_NOTE = (
    "These ran on answers to an older prompt or model, and will fail in CI until a maintainer with "
    "a key runs the update command."
)


class CassetteStats(NamedTuple):
    """What one cassette did between opening and closing."""

    path: str
    replayed: int
    recorded: int
    live: int
    tokens_saved: int
    tokens_spent: int
    # The cause of the first miss, and the lines that show its first difference.
    cause: str = ""
    difference: str = ""
    # How many recordings it did not use and kept, because other tests may need them.
    kept: int = 0
    # The file of a renamed test from which it was copied.
    copied_from: str = ""
    # The tools of `run_tools` whose real result was not the recorded one, once for each call.
    differing_tools: Sequence[str] = ()


class Miss(NamedTuple):
    """The cause of a miss, and the lines that show its first difference."""

    cause: str
    difference: str

    @classmethod
    def of(cls, cause: str, message: str) -> "Miss":
        """The miss that an error's message describes."""
        return cls(cause, first_difference(message))

    @property
    def sides(self) -> tuple[str, str] | None:
        """The recorded and the actual value, if it shows them."""
        values = [line[len(_VALUE_LINES[0]) :] for line in self.difference.split("\n")[:2]]
        return (values[0], values[1]) if len(values) == 2 else None

    @property
    def edit(self) -> tuple[str, str]:
        """The first words that were removed and added. One edit gives the same in every test."""
        return next(iter(word_edits(*self.sides)), ("", "")) if self.sides else ("", "")


class ShownMisses:
    """Decides which misses are shown in full: each edit once, and a few edits for each cause."""

    def __init__(self) -> None:
        self._edits: dict[str, set[object]] = {}

    def is_new(self, miss: Miss) -> bool:
        """Whether to show this miss in full. If so, it counts as shown from now on."""
        return self.is_new_edit(miss.cause, miss.edit)

    def is_new_edit(self, cause: str, edit: object) -> bool:
        """The same for a cause, and a value that identifies its edits."""
        edits = self._edits.setdefault(cause, set())
        if len(edits) >= _EDITS_SHOWN or edit in edits:
            return False
        edits.add(edit)
        return True


def summary_line(all_stats: Sequence[CassetteStats], not_saved: Container[str]) -> str:
    """One line with the calls and tokens of all cassettes, after any about copied files."""
    all_stats = [one._replace(recorded=0) if one.path in not_saved else one for one in all_stats]

    def total(figure: str) -> int:
        return sum(getattr(stats, figure) for stats in all_stats)

    line = f"cassettes: {total('replayed')} replayed, {total('recorded')} recorded"
    if (unsaved := total("live") - total("recorded")) > 0:
        line += f", {unsaved} live and not saved"
    line += f", {total('tokens_saved'):,} tokens not spent"
    line += f", {total('tokens_spent'):,} spent" if total("live") else ""
    return "\n".join([*_copy_lines(all_stats), *_differing_lines(all_stats), line])


def _copy_lines(all_stats: Sequence[CassetteStats]) -> list[str]:
    copies = [stats for stats in all_stats if stats.copied_from]
    lines = [
        f"copied {shown(Path(stats.copied_from))} to {shown(Path(stats.path))}"
        for stats in copies[:_COPIES_SHOWN]
    ]
    if copies:
        lines.append(
            f"{counted(len(copies), 'recording')} copied after a rename. The old files stay until "
            "you run: agentic-test cassette prune --yes"
        )
    return lines


def _differing_lines(all_stats: Sequence[CassetteStats]) -> Iterator[str]:
    for stats in all_stats:
        for name, count in Counter(stats.differing_tools).items():
            yield (
                f"{shown(Path(stats.path))}: {name} gave another result than was recorded in "
                f"{counted(count, 'call')}. The agent got the recorded one."
            )


def first_difference(message: str) -> str:
    """The lines of a miss's message that show the recorded and the actual value."""
    return "\n".join(line for line in message.splitlines() if line.startswith(_VALUE_LINES))


def grouped_causes(
    misses: Iterable[tuple[str, str, str]], noun: str, command: Callable[[list[str]], str]
) -> list[str]:
    """Lines that show each cause once, with the command that updates its tests.

    Each miss is given as its cause, its first difference, and the name of the test that had it.
    """
    groups: dict[str, dict[str, str]] = {}
    for cause, difference, owner in misses:
        groups.setdefault(cause, {})[owner] = difference
    lines = []
    for cause, owners in sorted(groups.items(), key=lambda group: -len(group[1])):
        names = sorted(owners)
        lines.append(f"{len(names)} {noun}{'s' * (len(names) != 1)}: {cause}")
        seen = ShownMisses()
        differences = [owners[name] for name in names if seen.is_new(Miss(cause, owners[name]))]
        lines += [*"\n".join(differences).splitlines(), f"  update: {command(names)}"]
        if cause == MIXED_EFFECTS:
            lines[-1] += f" {RERUN_TOOLS}"
    return lines
