"""What the pytest plugin and the command need to know, without importing any cassette code."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from agentic_test.cassette.cassette import Cassette


_VALUE_LINES = ("  recorded: ", "  actual:   ")


class CassetteStats(NamedTuple):
    """What one cassette did between opening and closing."""

    path: str
    replayed: int
    recorded: int
    live: int
    tokens_saved: int
    tokens_spent: int
    # The first miss, as a cause that others may share and as its first difference.
    cause: str = ""
    difference: str = ""


# Each is told of a cassette as it closes, and asks for the tally when it needs it.
listeners: list[Callable[[Callable[[], CassetteStats]], None]] = []
# Cassettes of `cassette_model` and `cassette_function`, which no block closes.
unclosed: list["Cassette"] = []
# Every file that was opened, while someone keeps the list.
opened: list[set[str]] = []


def summary_line(all_stats: Sequence[CassetteStats]) -> str:
    def total(figure: str) -> int:
        return sum(getattr(stats, figure) for stats in all_stats)

    line = f"cassettes: {total('replayed')} replayed, {total('recorded')} recorded"
    if unsaved := total("live") - total("recorded"):
        line += f", {unsaved} live and not saved"
    line += f", {total('tokens_saved'):,} tokens not spent"
    return f"{line}, {total('tokens_spent'):,} spent" if total("live") else line


def first_difference(message: str) -> str:
    """The lines of a miss that show its two values."""
    return "\n".join(line for line in message.splitlines() if line.startswith(_VALUE_LINES))


def grouped_causes(
    misses: Iterable[tuple[str, str, str]], noun: str, command: Callable[[list[str]], str]
) -> list[str]:
    """Each cause once. A miss is its cause, its difference and the name of who had it."""
    groups: dict[str, dict[str, str]] = {}
    for cause, difference, owner in misses:
        groups.setdefault(cause, {})[owner] = difference
    lines = []
    for cause, owners in sorted(groups.items(), key=lambda group: -len(group[1])):
        names = sorted(owners)
        lines.append(f"{len(names)} {noun}{'s' * (len(names) != 1)}: {cause}")
        lines += [*owners[names[0]].splitlines(), f"  update: {command(names)}"]
    return lines
