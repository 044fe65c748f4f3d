"""Escape users' and models' text, so that it stays text wherever we write it."""

import json
import re
from collections.abc import Sequence

# Control codes, lone surrogates, non-characters, and the marks that reverse or break a line.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u2028-\u202e\u2066-\u2069]"
)
_MARKDOWN = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
# GitHub's runner obeys "::" at the start of a line, and "##[" anywhere in one.
_WORKFLOW_COMMAND = re.compile(r"^(\s*:)(?=:)|(#)(?=#\[)", re.M)


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey or that XML would refuse."""
    text = text.replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def for_terminal(text: str) -> str:
    """Text that neither a terminal nor GitHub's runner takes as a command."""
    return _WORKFLOW_COMMAND.sub(lambda found: f"{found[0]}\\", printable(text))


def for_markdown(text: str) -> str:
    """One line of Markdown that renders as this text, also in a table cell."""
    escaped = _MARKDOWN.sub(lambda found: f"\\{found[0]}", printable(text))
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return escaped.replace("\n", "<br>")


def markdown_table(header: list[str], rows: list[list[str]]) -> list[str]:
    """The lines of a Markdown table, with every cell escaped."""
    cells = [[for_markdown(cell) for cell in row] for row in (header, *rows)]
    cells.insert(1, ["---"] * len(header))
    return [f"| {' | '.join(row)} |" for row in cells]


def two_places(number: float | None) -> str:
    """A number with two decimal places, or "-" for None."""
    return "-" if number is None else f"{number:.2f}"


def dollar_digits(amount: float) -> str:
    """A cost with four decimal places, or with six if four would make it look free."""
    return f"{amount:.6f}" if 0 < amount < 0.00005 else f"{amount:.4f}"


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 step" or "2 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def word_edits(old: str, new: str) -> list[tuple[str, str]]:
    """The words that were removed and added at each place where two texts differ."""
    from difflib import SequenceMatcher

    was, now = (re.findall(r"\w+|\s+|.", text) for text in (old, new))
    return [
        ("".join(was[i1:i2]).strip(), "".join(now[j1:j2]).strip())
        for tag, i1, i2, j1, j2 in SequenceMatcher(None, was, now).get_opcodes()
        if tag != "equal"
    ]


def shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    """How many characters or words two texts have in common at their start."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def sorted_json(value: object) -> str:
    """A value as one line of JSON with sorted keys, so that equal values read the same."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
