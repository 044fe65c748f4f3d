"""Collect what cassettes did during a run, for the summary of pytest or of the command."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

_VALUE_LINES = ("  recorded: ", "  actual:   ")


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


# Each listener is called when a cassette closes, with a function that returns the cassette's stats.
listeners: list[Callable[[Callable[[], CassetteStats]], None]] = []
# The path of every cassette that is opened is added to each of these sets.
opened: list[set[str]] = []


def summary_line(all_stats: Sequence[CassetteStats]) -> str:
    """One line with the calls and tokens of all cassettes."""

    def total(figure: str) -> int:
        return sum(getattr(stats, figure) for stats in all_stats)

    line = f"cassettes: {total('replayed')} replayed, {total('recorded')} recorded"
    if unsaved := total("live") - total("recorded"):
        line += f", {unsaved} live and not saved"
    line += f", {total('tokens_saved'):,} tokens not spent"
    return f"{line}, {total('tokens_spent'):,} spent" if total("live") else line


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
        lines += [*owners[names[0]].splitlines(), f"  update: {command(names)}"]
    return lines
