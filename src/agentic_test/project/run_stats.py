"""Collect what cassettes did during a run, for the summary of pytest or of the command."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentic_test.errors import CassetteMismatchError
from agentic_test.files import shown
from agentic_test.text import counted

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
    # The fields of the first `Miss`.
    cause: str = ""
    difference: str = ""
    edits: str = ""
    # How many recordings it did not use and kept, because other tests may need them.
    kept: int = 0
    # The file of a renamed test from which it was copied.
    copied_from: str = ""
    # The tools of `run_tools` whose real result was not the recorded one, once for each call.
    differing_tools: Sequence[str] = ()


class Miss(NamedTuple):
    """The cause of a miss, the lines that show all its differences, and a digest of its edits."""

    cause: str = ""
    difference: str = ""
    edits: str = ""

    @classmethod
    def of(cls, error: BaseException | None) -> "Miss":
        """The miss that an error describes. It is empty for any other error."""
        if not isinstance(error, CassetteMismatchError):
            return cls()
        from agentic_test.project.edits import digest_of, lines_of
        from agentic_test.project.word_diff import shortened

        places = [(path, shortened(old, new)) for path, old, new in error.texts]
        lines = [line for place in places for line in lines_of(*place)]
        return cls(error.cause, "\n".join(lines), "".join(digest_of(parts) for _, parts in places))


class ShownMisses:
    """Decides which misses are shown in full: each edit once, and a few edits for each cause."""

    def __init__(self) -> None:
        self._edits: dict[str, set[object]] = {}

    def is_new(self, miss: Miss) -> bool:
        """Whether to show this miss in full. If so, it counts as shown from now on."""
        return self.is_new_edit(miss.cause, miss.edits)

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


def grouped_causes(
    misses: Iterable[tuple[Miss, str]], noun: str, command: Callable[[list[str]], str]
) -> list[str]:
    """Lines that show each cause once, with the command that updates its tests.

    Each miss is given with the name of the test that had it.
    """
    groups: dict[str, dict[str, Miss]] = {}
    for miss, owner in misses:
        groups.setdefault(miss.cause, {})[owner] = miss
    lines = []
    for cause, owners in sorted(groups.items(), key=lambda group: -len(group[1])):
        names = sorted(owners)
        lines.append(f"{len(names)} {noun}{'s' * (len(names) != 1)}: {cause}")
        seen = ShownMisses()
        differences = [owners[name].difference for name in names if seen.is_new(owners[name])]
        lines += [line for text in differences if text for line in text.split("\n")]
        if more := len({miss.edits for miss in owners.values()}) - len(differences):
            lines.append(f"  and {counted(more, 'other change')}")
        lines.append(f"  update: {command(names)}")
        if cause == MIXED_EFFECTS:
            lines[-1] += f" {RERUN_TOOLS}"
    return lines
